"""The probe's choices. Light, so that a request can be validated without torch."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from probing.errors import DimprobeError
from probing.schema.migrations import REMOVED_ESTIMATORS

Estimator = Literal["blend", "map", "mle"]
Criterion = Literal["likelihood", "mi", "accuracy"]
Engine = Literal["auto", "numba", "torch", "triton"]

DEFAULT_ESTIMATOR: Estimator = "blend"
DEFAULT_K = 50
_PRIOR_USERS = {"prior_strength": ("blend",), "prior_dof": ("map",)}


def refuse_removed_estimator(name: Any) -> Any:
    if name in REMOVED_ESTIMATORS:
        raise DimprobeError(
            f"The estimator {name} was removed. Use blend, which scores at least as well.", field="estimator"
        )
    return name


EstimatorField = Annotated[Estimator, BeforeValidator(refuse_removed_estimator)]


@dataclass(frozen=True)
class ProbeOptions:
    k: int = DEFAULT_K
    estimator: Estimator = DEFAULT_ESTIMATOR
    diagonal: bool = False
    prior_strength: float | None = None
    prior_dof: float | None = None
    criterion: Criterion = "likelihood"
    engine: Engine = "auto"
    device: str = "auto"
    imitate: bool = False
    """Whether `blend` may imitate a dense probe where labels are noisy. """

    @property
    def learns_from_dev(self) -> bool:
        """Whether train and dev are one pool, so that no dev split is needed."""
        return self.estimator == "blend"

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of a `DimensionProbe`. It has no `imitate`."""
        return {name: value for name, value in vars(self).items() if name != "imitate"}

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, Integral) or self.k < 1:
            raise DimprobeError(f"k must be a whole number of at least 1, not {self.k!r}.", field="k")
        refuse_removed_estimator(self.estimator)
        for field, choices in (("estimator", Estimator), ("criterion", Criterion), ("engine", Engine)):
            if getattr(self, field) not in get_args(choices):
                listed = ", ".join(get_args(choices))
                raise DimprobeError(
                    f"Unknown {field} {getattr(self, field)!r}. Choose from: {listed}.", field=field
                )
        for field, users in _PRIOR_USERS.items():
            value = getattr(self, field)
            if value is None:
                continue
            if self.estimator not in users:
                raise DimprobeError(
                    f"The {self.estimator} estimator has no {field}. It is a setting of: {', '.join(users)}.",
                    field=field,
                )
            if not isinstance(value, Real) or not 0 < float(value) < math.inf:
                raise DimprobeError(f"{field} must be a positive number, not {value!r}.", field=field)
