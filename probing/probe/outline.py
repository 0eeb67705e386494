"""What a fit looks like on a few dimensions."""

from collections.abc import Callable
from dataclasses import dataclass

from probing.stats.metrics import Floats


@dataclass(frozen=True)
class Outline:
    """Each value's distribution. It is for drawing, so nothing is spent on calibrating it."""

    means: Floats  # (values, dimensions)
    covariances: Floats  # (values, dimensions, dimensions)
    dof: float | None = None
    """A Student-t's degrees of freedom, or None for a Gaussian."""
    unmap: Callable[[Floats], Floats] | None = None
    """The way back to the model's own units, where the fit is to mapped dimensions."""
