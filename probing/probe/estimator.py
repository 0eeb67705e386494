"""The probes as scikit-learn estimators: a classifier and a regressor, each a feature selector too."""

# ruff: noqa: N803 (scikit-learn calls the vectors X)

import json
import warnings
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    OneToOneFeatureMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probing.errors import DimprobeError
from probing.probe import saved
from probing.probe.classes.target import Classes, cautions
from probing.probe.examples import Examples
from probing.probe.folds import grouped_folds
from probing.probe.numbers.fitting import Numbers
from probing.probe.numbers.regression import Regression
from probing.probe.selection import readable
from probing.schema.probe_request import (
    DEFAULT_ESTIMATOR,
    DEFAULT_K,
    Criterion,
    Engine,
    Estimator,
    ProbeOptions,
)
from probing.stats.quantiles import ranges_of

_DEV_ONE_IN = 5
_BLOCK = 1024


class _Selector(TransformerMixin, BaseEstimator):
    """What the classifier and the regressor share: selecting columns, saving and loading."""

    random_state: int | np.random.RandomState | None

    @property
    def options(self) -> ProbeOptions:
        return ProbeOptions(**self._settings())

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.get_params().items() if name != "random_state"}

    def transform(self, X: Any) -> Any:
        """The selected columns, in the order selected."""
        return self._selected(X)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        check_is_fitted(self)
        if input_features is None and not hasattr(self, "n_features_in_"):
            return np.array([f"x{dimension}" for dimension in self.dimensions_], object)
        if not hasattr(self, "n_features_in_"):
            return np.array(input_features, object)[self.dimensions_]
        return OneToOneFeatureMixin.get_feature_names_out(self, input_features)[self.dimensions_]

    def save(self, path: str | PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write a safetensors file. `metadata` goes into its header, beside the probe's own."""
        check_is_fitted(self)
        values = np.array(getattr(self, "classes_", [])).tolist()
        width = getattr(self, "n_features_in_", None)
        saved.to_file(path, self.probe_, self._settings(), values, width, metadata or {})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read what `save` wrote, or a result's `probe.safetensors`."""
        if not isinstance(found := load_estimator(path), _kind_of(cls)):
            name = type(found).__name__
            raise DimprobeError(f"{path} holds a {name}. Read it with {name}.load.")
        self = cls(**found.get_params())
        self.__setstate__(found.__getstate__())
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the saved form, and so names no class that a later release might move."""
        state = dict(super().__getstate__())
        if probe := state.pop("probe_", None):
            state["saved_probe"] = probe.format_version, saved.as_bytes(probe, {})
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved_probe" in (state := dict(state)):
            version, content = state.pop("saved_probe")
            dimensions, arrays = state["dimensions_"].tolist(), safetensors.numpy.load(content)
            state["probe_"] = saved.from_arrays("This pickle", version, dimensions, arrays)
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32", "float16"]
        return tags

    def _holding(self, probe: Any) -> Self:
        self.probe_, self.dimensions_ = probe, np.array(probe.dimensions)
        return self

    def _examples(self, vectors: Any, labels: Any, groups: Any, numbers: Any = None) -> Examples:
        rows = np.arange(len(labels))
        if groups is not None and np.shape(groups) != rows.shape:
            raise DimprobeError(
                f"groups has shape {np.shape(groups)}. Give one for each of {len(rows)} rows."
            )
        codes = rows if groups is None else np.unique(groups, return_inverse=True)[1]
        codes = check_random_state(self.random_state).permutation(codes.max() + 1)[codes]
        return Examples(readable(vectors), rows, labels, groups=codes, numbers=numbers)

    def _validated(self, X: Any, **checks: Any) -> Any:
        try:
            return validate_data(self, X, accept_sparse="csr", **checks)
        except ValueError as error:
            raise DimprobeError(str(error)) from None

    def _selected(self, X: Any) -> Any:
        """As `transform`, whose output `set_output` may turn into a DataFrame."""
        check_is_fitted(self)
        vectors = self._validated(X, reset=False)
        # Early probe files record no width, so scikit-learn's own check of it may not have run.
        if vectors.shape[1] <= self.dimensions_.max():
            raise DimprobeError(
                f"The probe reads dimension {self.dimensions_.max()}, and these vectors have only "
                f"{vectors.shape[1]}. Use the model and layer that it was fitted on."
            )
        return vectors[:, self.dimensions_]


class DimensionProbe(ClassifierMixin, _Selector):
    """Selects the `k` dimensions that best predict a label, and classifies from those alone.

    Once fitted, it has `dimensions_`, in the order selected, and `classes_`.

    Args:
        k: How many dimensions to select.
        estimator: "blend", or the paper's Gaussian probe with "map" or "mle" estimates.
        diagonal: Give the Gaussians no covariance between dimensions.
        prior_strength: For "blend", the weight in examples of the covariance that the values share.
        prior_dof: For "map", the prior's degrees of freedom. Default: the width plus 2.
        criterion: What a Gaussian probe's selection maximises on the dev split.
        engine: Which kernel scores a Gaussian probe's candidates.
        device: "cpu", "cuda", or "auto" for a GPU where there is one.
        random_state: Seeds the folds and the dev split that `fit` draws.
    """

    def __init__(
        self,
        k: int = DEFAULT_K,
        *,
        estimator: Estimator = DEFAULT_ESTIMATOR,
        diagonal: bool = False,
        prior_strength: float | None = None,
        prior_dof: float | None = None,
        criterion: Criterion = "likelihood",
        engine: Engine = "auto",
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.k, self.estimator, self.diagonal = k, estimator, diagonal
        self.prior_strength, self.prior_dof, self.criterion = prior_strength, prior_dof, criterion
        self.engine, self.device, self.random_state = engine, device, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`X` may be memory-mapped or sparse. Rows of one group are always held out together."""
        options = self.options
        vectors, y = self._validated(X, y=y, ensure_min_samples=2)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        examples = self._examples(vectors, labels, groups)
        folds = grouped_folds(labels, np.asarray(examples.groups), _DEV_ONE_IN)
        in_dev = (folds == _DEV_ONE_IN - 1) & (not options.learns_from_dev)
        train, dev = examples.take(~in_dev), examples.take(in_dev)
        _, probe = Classes(classes.tolist()).learn(train, dev, options)
        for message in cautions([train, dev], probe.dimensions, options):
            warnings.warn(message, stacklevel=2)
        self.classes_ = classes
        return self._holding(probe)

    def prefix_log_proba(self, X: Any) -> NDArray[np.float64]:
        """On the first 1, 2, … of the selected dimensions: (prefixes, examples, values)."""
        return np.hstack([self.probe_.prefix_log_proba(block) for block in _blocks(self._selected(X))])

    def predict_log_proba(self, X: Any) -> NDArray[np.float64]:
        return self._from_selected(self._selected(X))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> NDArray[Any]:
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def _from_selected(self, selected: Any) -> NDArray[np.float64]:
        return np.concatenate([self.probe_.prefix_log_proba(block)[-1].copy() for block in _blocks(selected)])


class DimensionRegressor(RegressorMixin, _Selector):
    """Selects the `k` dimensions that best predict a number, and predicts it from those alone.

    Once fitted, it has `dimensions_`, in the order selected.

    Args:
        k: How many dimensions to select.
        random_state: Seeds the folds that `fit` draws.
    """

    def __init__(self, k: int = DEFAULT_K, *, random_state: int | np.random.RandomState | None = 0) -> None:
        self.k, self.random_state = k, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`X` may be memory-mapped or sparse. Rows of one group are always held out together."""
        options = self.options
        vectors, y = self._validated(X, y=y, ensure_min_samples=2, y_numeric=True)
        if y.dtype.kind not in "biuf" or not (abs(numbers := y.astype(np.float64)) < 1e100).all():
            raise DimprobeError("y must be finite numbers. For classes, use DimensionProbe.")
        train = self._examples(vectors, ranges_of(numbers, among=numbers), groups, numbers)
        _, probe = Numbers().learn(train, train.take(slice(0)), options)
        for message in cautions([train], probe.dimensions, options):
            warnings.warn(message, stacklevel=2)
        return self._holding(probe)

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The expected label, which lies within the range of those that were learnt from."""
        return self._from_selected(self._selected(X))

    def _from_selected(self, selected: Any) -> NDArray[np.float64]:
        return np.concatenate([self.probe_.predict(block) for block in _blocks(selected)])


AnyEstimator = DimensionProbe | DimensionRegressor


def estimator_around(
    probe: saved.AnyProbe, options: Mapping[str, Any], values: Any, width: int | None
) -> AnyEstimator:
    """Wrap a fitted probe, from `select` or from a file, as a scikit-learn estimator."""
    estimator: AnyEstimator
    if isinstance(probe, Regression):
        estimator = DimensionRegressor(options["k"])
    else:
        estimator = DimensionProbe(**options)
        estimator.classes_ = np.array(values)
    if width:
        estimator.n_features_in_ = width
    return estimator._holding(probe)


def load_estimator(path: str | PathLike[str]) -> AnyEstimator:
    """Load a saved probe as a classifier or a regressor, whichever it is."""
    with saved.refusing_damage(path):
        probe, header = saved.from_file(path)
        options = {"k": len(probe.dimensions), "estimator": header["estimator"]}
        options |= json.loads(header.get("options", "{}"))
        values, width = json.loads(header["values"]), json.loads(header.get("width", "null"))
        estimator = estimator_around(probe, options, values, width)
        trial = estimator._from_selected(np.zeros((1, len(probe.dimensions))))
        if trial.size != max(len(values), 1) or np.isnan(trial).any():
            raise ValueError("its arrays do not match its values and dimensions")
    return estimator


def answers(estimator: AnyEstimator, selected: Any) -> list[tuple[Any, dict[str, float]]]:
    """Predict from the selected columns alone: (likeliest value, all probabilities), or (number, {}), per example."""
    found = estimator._from_selected(selected) if selected.shape[0] else np.zeros(0)
    if isinstance(estimator, DimensionRegressor):
        return [(number, {}) for number in found.tolist()]
    chances = (dict(zip(estimator.classes_.tolist(), row, strict=True)) for row in np.exp(found).tolist())
    return [(max(each, key=each.__getitem__), each) for each in chances]


def _kind_of(subclass: type) -> type[AnyEstimator]:
    return DimensionRegressor if issubclass(subclass, DimensionRegressor) else DimensionProbe


def _blocks(selected: Any) -> Iterator[NDArray[np.float64]]:
    for start in range(0, selected.shape[0], _BLOCK):
        block = selected[start : start + _BLOCK]
        yield (block if isinstance(block, np.ndarray) else block.toarray()).astype(np.float64)
