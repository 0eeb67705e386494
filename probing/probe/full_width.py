"""The probe on the whole vector."""

import torch

from probing.probe.estimators import Gaussians, log_density
from probing.probe.moments import Moments
from probing.probe.reading import Tokens


def full_accuracy(gaussians: Gaussians, tokens: Tokens) -> float | None:
    """Accuracy on every dimension that varies, or None if a covariance is singular there."""
    assert isinstance(gaussians.moments, Moments)
    scatters, varying = gaussians.moments.scatters, gaussians.total_variance > 0
    values, width = gaussians.means.shape
    pooled, size = scatters.sum(0), int(varying.sum())
    logits = scatters.new_empty((values, len(tokens)))
    # One value at a time: at a width of thousands, all the factors together would take gigabytes.
    for value, variances in enumerate(gaussians.variances().maximum(gaussians.floor)):
        factor = (gaussians.own[value] * scatters[value]).addcmul_(gaussians.shared[value], pooled)
        factor.diagonal().copy_(variances)
        factor, failed = torch.linalg.cholesky_ex(factor)
        if failed or (factor.diagonal() ** 2 < gaussians.floor / 2).any():
            return None
        log_determinant = 2 * factor.diagonal()[varying].log().sum()
        for span in tokens.spans(min(width, 768)):
            centred = tokens.block(span).sub_(gaussians.means[value]).mul_(varying)
            distances = torch.linalg.solve_triangular(factor, centred.T, upper=False).square_().sum(0)
            logits[value, span] = log_density(distances, log_determinant, size, gaussians.dof)
    correct = (logits + gaussians.log_priors[:, None]).max(0).indices == tokens.labels
    return float(tokens.weights[correct].sum() / tokens.weights.sum())
