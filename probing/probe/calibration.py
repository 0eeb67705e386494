"""The temperature that makes held-out labels most likely."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LOWEST, _HIGHEST = 0.5, 1000.0
_MAX_STEPS, _TOLERANCE = 30, 1e-3


@dataclass(frozen=True)
class Calibration:
    inverse_temperatures: Tensor  # (prefixes,)
    standard_errors: Tensor  # (prefixes,) from the likelihood's curvature


def calibrate(odds: Tensor, prior_odds: Tensor, weights: Tensor) -> Calibration:
    """From log-odds against the true value: (values, prefixes, tokens).

    A temperature divides the evidence and leaves the prior, so that where the evidence is worthless the
    probe falls back on the label frequencies. The loss is convex in its inverse, which Newton's method finds,
    with bisection wherever a step would leave the bracket.
    """
    evidence = odds - prior_odds
    inverse = odds.new_ones(odds.shape[1])
    low, high = inverse / _HIGHEST, inverse / _LOWEST
    for _ in range(_MAX_STEPS):
        weighted = torch.addcmul(prior_odds, evidence, inverse[:, None]).softmax(0).mul_(evidence)
        mean = weighted.sum(0)
        slope, curvature = mean @ weights, (weighted.mul_(evidence).sum(0) - mean**2) @ weights
        low, high = torch.where(slope < 0, inverse, low), torch.where(slope > 0, inverse, high)
        newton = inverse - slope / curvature.clamp(min=1e-300)
        previous, inverse = (
            inverse,
            torch.where((low <= newton) & (newton <= high), newton, (low * high).sqrt()),
        )
        if ((inverse - previous).abs() < _TOLERANCE).all():
            break
    return Calibration(inverse, curvature.clamp(min=1e-300).rsqrt())
