"""One Gaussian per value, by maximum likelihood or as the paper's MAP estimate.

With `S` the scatter matrix of a value's vectors, both covariances have the form `scale × S + diag(ridge)`. Rows
are computed on demand, since selection reads few of them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from probing.probe.gaussian.moments import Moments

_RELATIVE_FLOOR = 1e-10


@dataclass(frozen=True)
class Gaussians:
    moments: Moments
    scale: Tensor  # (values,)
    ridge: Tensor  # (values, width)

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
        return self.scale[:, None] * self.moments.diagonals + self.ridge

    def covariance_rows(self, dimensions: Tensor) -> Tensor:
        """(values, dimensions, width)"""
        rows = self.moments.rows(dimensions).mul_(self.scale[:, None, None])
        rows[:, torch.arange(len(dimensions), device=rows.device), dimensions] += self.ridge[:, dimensions]
        return rows

    def diagonal(self) -> "Gaussians":
        """The same Gaussians without the covariances between dimensions."""
        return replace(self, scale=torch.zeros_like(self.scale), ridge=self.variances())


def maximum_likelihood(moments: Moments) -> Gaussians:
    """`S / n`."""
    n = moments.counts
    return Gaussians(moments, scale=1 / n, ridge=torch.zeros_like(moments.means))


def posterior_mode(moments: Moments, prior_dof: float) -> Gaussians:
    """The paper's `(diag(S / n) + S) / (ν₀ + n + d + 2)`, with `d` the full width whatever the subset."""
    n, width = moments.counts, moments.means.shape[1]
    scale = 1 / (prior_dof + n + width + 2)
    return Gaussians(moments, scale, ridge=(scale / n)[:, None] * moments.diagonals)
