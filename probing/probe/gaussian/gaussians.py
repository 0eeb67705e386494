"""One Gaussian per value, from a Gaussian–inverse-Wishart prior centred on the value's own mean.

With `S` a value's scatter over `n` tokens, and `W` and `N` their sums over values, every estimator's
covariance has the form `own × S + shared × W + diag(ridge)`. Rows are made on demand, since selection
reads few of them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from probing.probe.gaussian.moments import Statistics

DEFAULT_PRIOR_STRENGTH = 4000.0
_RELATIVE_FLOOR = 1e-10


@dataclass(frozen=True)
class Gaussians:
    moments: Statistics
    own: Tensor  # (values,)
    shared: Tensor  # (values,)
    ridge: Tensor  # (values, width)
    dof: float | None = None
    """If set, each value is a Student-t with this many degrees of freedom, and the same covariance."""

    @property
    def means(self) -> Tensor:
        return self.moments.means

    @cached_property
    def log_priors(self) -> Tensor:
        return (self.moments.counts / self.moments.counts.sum()).log()

    @cached_property
    def total_variance(self) -> Tensor:
        """Each dimension's variance over all training tokens: exactly 0 where it is constant."""
        counts = self.moments.counts
        shares = counts / counts.sum()
        offsets = self.means - self.means[0]
        return self.moments.diagonals.sum(0) / counts.sum() + shares @ (offsets - shares @ offsets) ** 2

    @cached_property
    def spread(self) -> Tensor:
        """Standard deviations over all training tokens, or 1 for a constant dimension."""
        return torch.where(self.total_variance > 0, self.total_variance.sqrt(), 1)

    @cached_property
    def floor(self) -> Tensor:
        """The least that a conditional variance may be."""
        return _RELATIVE_FLOOR * self.spread**2

    def variances(self) -> Tensor:
        """(values, width)"""
        scatter = self.moments.diagonals
        return self.own[:, None] * scatter + self.shared[:, None] * scatter.sum(0) + self.ridge

    def covariance_rows(self, dimensions: Tensor) -> Tensor:
        """(values, dimensions, width)"""
        rows = self.moments.rows(dimensions)
        pooled = rows.sum(0)
        rows = rows.mul_(self.own[:, None, None]).addcmul_(self.shared[:, None, None], pooled)
        rows[:, torch.arange(len(dimensions), device=rows.device), dimensions] += self.ridge[:, dimensions]
        return rows

    def decorrelated(self, share: float) -> "Gaussians":
        """Take this share off every covariance between two dimensions. At 1 the covariances are diagonal."""
        kept = 1 - share
        ridge = kept * self.ridge + share * self.variances()
        return replace(self, own=kept * self.own, shared=kept * self.shared, ridge=ridge)


def maximum_likelihood(moments: Statistics) -> Gaussians:
    """`S / n`."""
    n = moments.counts
    return Gaussians(moments, own=1 / n, shared=torch.zeros_like(n), ridge=torch.zeros_like(moments.means))


def posterior_mode(moments: Statistics, prior_dof: float) -> Gaussians:
    """The paper's `(diag(S / n) + S) / (ν₀ + n + d + 2)`, with `d` the full width whatever the subset."""
    n, width = moments.counts, moments.means.shape[1]
    own = 1 / (prior_dof + n + width + 2)
    return Gaussians(moments, own, shared=torch.zeros_like(n), ridge=(own / n)[:, None] * moments.diagonals)


def pooled(moments: Statistics, prior_strength: float) -> Gaussians:
    """The posterior mean `(m P + S) / (m + n)`, around the shared `P = (W + diag(W / N)) / N`."""
    n, total = moments.counts, moments.counts.sum()
    own = 1 / (prior_strength + n)
    shared = own * prior_strength / total
    return Gaussians(moments, own, shared, ridge=shared[:, None] * moments.diagonals.sum(0) / total)


def log_density(distances: Tensor, log_determinants: Tensor, size: Tensor | int, dof: float | None) -> Tensor:
    """From squared Mahalanobis distances in `size` dimensions, up to a constant that all values share."""
    if dof is None:
        return (distances + log_determinants).mul_(-0.5)
    return ((distances / (dof - 2)).log1p_().mul_(dof + size) + log_determinants).mul_(-0.5)
