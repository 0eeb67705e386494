"""What a kernel takes, and what it returns: each candidate's total loss."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# Odds closer to even than this many bits may be rounding, so a kernel does not count them as a mistake.
CLEAR_ODDS = 1e-3


class Step(NamedTuple):
    """A kernel's input. Each chosen dimension calls for one update, `r -= whitened × loadings`.

    After them all, a value's logit in bits on adding a candidate is `lead − offset − curvature × r²`.
    """

    whitened: Tensor  # (values, steps, examples)
    loadings: Tensor  # (values, steps, width)
    leads: Tensor  # (values, examples) 0 for the true value
    offsets: Tensor  # (values, width)
    curvatures: Tensor  # (values, width)
    labels: Tensor  # (examples,)
    weights: Tensor  # (examples,)
    updates: int
    """How many dimensions have been chosen."""
    least_lead: float
    """A value whose lead is below this may be left out."""

    def scoring_tensors(self) -> list[Tensor]:
        parts = self.leads, self.offsets, self.curvatures, self.labels, self.weights
        return [part.contiguous() for part in parts]

    def of_examples(self, examples: slice) -> "Step":
        return self._replace(
            whitened=self.whitened[..., examples],
            leads=self.leads[:, examples],
            labels=self.labels[examples],
            weights=self.weights[examples],
        )


class Residuals(NamedTuple):
    cells: Tensor  # (values, examples, width)
    updates: Tensor  # (values, examples) how many each row has had: one that was left out falls behind


Kernel = Callable[[Residuals, Step, bool], Tensor]
