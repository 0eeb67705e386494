"""The probe on the whole vector."""

import torch
from torch import Tensor

from probing.probe.gaussian.gaussians import Gaussians
from probing.probe.gaussian.moments import panels
from probing.probe.gaussian.tokens import Tokens, block_length

# Twenty times float32's relative error in a distance, where no dimension is explained by the others.
_ROUNDING = 1e-6


def full_accuracy(gaussians: Gaussians, tokens: Tokens) -> float | None:
    """Accuracy on every dimension that varies, or None if a covariance is singular there."""
    try:
        logits, errors = _logits(gaussians, tokens, torch.arange(len(tokens)), torch.float32)
        # Float32 takes half the time, and settles all but the close calls.
        best = logits.max(0).indices[None]
        rivals = (logits + errors).scatter(0, best, -torch.inf).amax(0)
        close = ~((logits - errors).gather(0, best)[0] > rivals)
        if close.any():
            logits[:, close] = _logits(gaussians, tokens, close.nonzero()[:, 0].cpu(), torch.float64)[0]
    except torch.linalg.LinAlgError:
        return None
    correct = logits.max(0).indices == tokens.labels
    return float(tokens.weights[correct].sum() / tokens.weights.sum())


def _logits(
    gaussians: Gaussians, tokens: Tokens, chosen: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """These tokens' logits, and how far float32 may be from each: (values, chosen) both."""
    scatters, varying, spread = gaussians.moments.scatters, gaussians.total_variance > 0, gaussians.spread
    values, width = gaussians.means.shape
    size = int(varying.sum())
    logits, errors = scatters.new_empty((2, values, len(chosen)))
    parts = chosen.split(block_length(min(width, 768), tokens.device))
    # One matrix, factorised in place for each value: at a width of thousands, more would take gigabytes.
    factor = torch.empty_like(scatters[0]).T
    for value, variances in enumerate(gaussians.variances().maximum(gaussians.floor)):
        torch.mul(scatters[value], gaussians.scale[value], out=factor.T)
        factor.diagonal().copy_(variances)
        torch.linalg.cholesky(factor, out=factor)
        if (factor.diagonal() ** 2 < gaussians.floor / 2).any():
            raise torch.linalg.LinAlgError
        # In units of each dimension's spread, so that float32 serves whatever the vectors' scale.
        scaled = factor.div_(spread[:, None]).to(dtype)
        centred = (tokens.block(part).sub_(gaussians.means[value]) for part in parts)
        distances = torch.cat([_distances(rows.mul_(varying / spread).to(dtype), scaled) for rows in centred])
        pivots = factor.diagonal()[varying]
        logits[value] = -0.5 * distances - pivots.log().sum()
        errors[value] = _ROUNDING * (distances + size) / pivots.min().clamp(max=1)
    return logits + gaussians.log_priors[:, None], errors


def _distances(rows: Tensor, factor: Tensor) -> Tensor:
    """Each `‖factor⁻¹ row‖²`; overwrites the rows. By panels, most of the solve is a faster matrix product."""
    for panel in panels(rows):
        earlier = slice(panel.start)
        rest = rows[:, panel].addmm_(rows[:, earlier], factor[panel, earlier].T, alpha=-1)
        torch.linalg.solve_triangular(factor[panel, panel], rest.T, upper=False, out=rest.T)
    return rows.square_().sum(1).double()
