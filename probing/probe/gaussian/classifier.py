"""The fitted probe on a few dimensions, which is a classifier for every prefix of them too."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from probing.probe.gaussian.gaussians import Gaussians
from probing.schema import migrations
from probing.stats.bootstrap import Floats


@dataclass(frozen=True)
class GaussianProbe:
    format_version: ClassVar[int] = 1

    dimensions: list[int]
    log_priors: Floats  # (values,)
    means: Floats  # (values, dimensions)
    factors: Floats  # (values, dimensions, dimensions) lower Cholesky factors
    temperatures: Floats  # (dimensions,) what divides the log-densities on each prefix
    dof: float | None = None
    """A Student-t's degrees of freedom. Only stored probes have these, or temperatures other than 1."""

    @property
    def covariances(self) -> Floats:
        return self.factors @ self.factors.transpose(0, 2, 1)

    @property
    def temperature(self) -> float:
        return float(self.temperatures[-1])

    def arrays(self) -> dict[str, Floats]:
        arrays = {
            "log_priors": self.log_priors,
            "means": self.means,
            "covariances": self.covariances,
            "factors": self.factors,
            "temperatures": self.temperatures,
        }
        return arrays if self.dof is None else {**arrays, "dof": np.array([self.dof])}

    @classmethod
    def from_arrays(cls, dimensions: list[int], arrays: dict[str, Floats]) -> "GaussianProbe":
        arrays = migrations.gaussian_arrays(arrays)
        dof = arrays["dof"].item() if "dof" in arrays else None
        return cls(
            dimensions, arrays["log_priors"], arrays["means"], arrays["factors"], arrays["temperatures"], dof
        )

    def prefix_log_proba(self, points: Floats) -> Floats:
        """(prefixes, examples, values). A prefix's factor is a corner of the whole one, so one solve serves all."""
        log_priors, means, factors, temperatures = map(
            torch.from_numpy, (self.log_priors, self.means, self.factors, self.temperatures)
        )
        centred = torch.from_numpy(points).T - means[..., None]
        distances = torch.linalg.solve_triangular(factors, centred, upper=False).square_().cumsum(1)
        if self.dof is not None:
            sizes = torch.arange(1, len(self.dimensions) + 1)[:, None]
            distances = (distances / (self.dof - 2)).log1p_() * (self.dof + sizes)
        log_determinants = 2 * factors.diagonal(dim1=1, dim2=2).log().cumsum(1)[..., None]
        logits = -0.5 * (distances + log_determinants) / temperatures[:, None] + log_priors[:, None, None]
        return logits.log_softmax(0).permute(1, 2, 0).numpy()


def marginal(gaussians: Gaussians, dimensions: list[int]) -> GaussianProbe:
    """A marginal is a part of each mean and covariance, so nothing is fitted again."""
    chosen = torch.tensor(dimensions, device=gaussians.means.device)
    rest = gaussians.covariance_rows(chosen)[..., chosen].cpu().numpy()
    floors = gaussians.floor[chosen].cpu().numpy()
    # Cholesky by hand, to hold each conditional variance to its floor as selection does.
    factors = np.zeros_like(rest)
    for step, floor in enumerate(floors):
        column = rest[:, step:, step] - np.einsum(
            "vij,vj->vi", factors[:, step:, :step], factors[:, step, :step]
        )
        column[:, 0] = column[:, 0].clip(min=floor)
        factors[:, step:, step] = column / np.sqrt(column[:, :1])
    return GaussianProbe(
        dimensions=dimensions,
        log_priors=gaussians.log_priors.cpu().numpy(),
        means=gaussians.means[:, chosen].cpu().numpy(),
        factors=factors,
        temperatures=np.ones(len(dimensions)),
    )
