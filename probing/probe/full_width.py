"""The probe on the whole vector."""

import torch
from torch import Tensor

from probing.probe.estimators import Gaussians, log_density
from probing.probe.moments import Moments, panels
from probing.probe.reading import Tokens


def full_accuracy(gaussians: Gaussians, tokens: Tokens) -> float | None:
    """Accuracy on every dimension that varies, or None if a covariance is singular there."""
    assert isinstance(gaussians.moments, Moments)
    scatters, varying = gaussians.moments.scatters, gaussians.total_variance > 0
    values, width = gaussians.means.shape
    shares, size = gaussians.own.diag() + gaussians.shared[:, None], int(varying.sum())
    logits = scatters.new_empty((values, len(tokens)))
    # One matrix, factorised in place for each value: at a width of thousands, more would take gigabytes.
    factor, failed = torch.empty_like(scatters[0]).T, scatters.new_empty((), dtype=torch.int32)
    for value, variances in enumerate(gaussians.variances().maximum(gaussians.floor)):
        torch.mm(shares[value, None], scatters.flatten(1), out=factor.T.view(1, -1))
        factor.diagonal().copy_(variances)
        torch.linalg.cholesky_ex(factor, out=(factor, failed))
        if failed or (factor.diagonal() ** 2 < gaussians.floor / 2).any():
            return None
        log_determinant = 2 * factor.diagonal()[varying].log().sum()
        for span in tokens.spans(min(width, 768)):
            centred = tokens.block(span).sub_(gaussians.means[value]).mul_(varying)
            distances = _whiten(centred, factor).square_().sum(1)
            logits[value, span] = log_density(distances, log_determinant, size, gaussians.dof)
    correct = (logits + gaussians.log_priors[:, None]).max(0).indices == tokens.labels
    return float(tokens.weights[correct].sum() / tokens.weights.sum())


def _whiten(rows: Tensor, factor: Tensor) -> Tensor:
    """Multiply each row by `factor⁻¹`, in place. By panels, most of the solve is a faster matrix product."""
    for panel in panels(rows):
        earlier = slice(panel.start)
        rest = rows[:, panel].addmm_(rows[:, earlier], factor[panel, earlier].T, alpha=-1)
        rest.copy_(torch.linalg.solve_triangular(factor[panel, panel], rest.T, upper=False).T)
    return rows
