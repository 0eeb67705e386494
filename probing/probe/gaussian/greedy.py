"""Greedy selection: add the dimension with the best held-out score, again and again."""

import math
from collections.abc import Iterator
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.errors import DimprobeError
from probing.probe.gaussian.conditional import Conditional
from probing.probe.gaussian.gaussians import Gaussians
from probing.probe.gaussian.screen import LossBounds
from probing.probe.gaussian.tokens import Tokens
from probing.schema.probe_options import Engine, ProbeOptions

# How far float32 rounding may lift an estimate: in bits per token, and as a share of the loss.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 3e-7, 1e-4
# Duplicate dimensions can differ in their last bits, and should still tie.
_TIE = 1e-12
# The gap between the runner-up and the candidate of this rank is the next step's slack.
_LEADERS = 16
# On a CPU, the fitted model and the kept residuals together stay within this.
_CPU_BYTES = 1_200_000_000


def choose(
    gaussians: Gaussians, dev: Tokens, candidates: NDArray[np.bool_], steps: int, options: ProbeOptions
) -> Iterator[int]:
    """Yield columns in the order selected, each for its loss on dev."""
    state = Conditional(gaussians, dev, steps)
    fast = _loss_bounds(state, options.engine, gaussians.moments.scatters.nbytes)
    remaining = torch.tensor(candidates, device=state.device)
    count_mistakes = options.criterion == "accuracy"
    tokens, slack = dev.weights.sum().item(), 0.0
    for _ in range(steps):
        if fast:
            # An estimate that overflowed says nothing, so its candidate is scored exactly.
            estimates = fast.losses(count_mistakes, slack).nan_to_num(0, 0, 0)
            bounds = estimates * (1 - _RELATIVE_ROUNDING) - _ABSOLUTE_ROUNDING * tokens
            slack = _slack(bounds[remaining]) / tokens
        else:
            bounds = torch.zeros_like(remaining, dtype=torch.float64)
        column = _best(state, bounds.masked_fill(~remaining, math.inf), count_mistakes)
        yield column
        remaining[column] = False
        state.add(column)


def _slack(bounds: Tensor) -> float:
    """How far the next estimates may fall short and still, most likely, leave few candidates to rescore."""
    leaders = bounds.topk(min(_LEADERS, len(bounds)), largest=False).values
    return float(leaders[-1] - leaders[:2].max())


def _best(state: Conditional, bounds: Tensor, count_mistakes: bool) -> int:
    """Score candidates exactly until no other's lower bound could beat the best. Ties go to the lowest."""
    losses = torch.full_like(bounds, math.inf)
    unscored = bounds == bounds.min()
    while len(batch := unscored.nonzero()[:, 0]):
        losses[batch] = state.losses(batch, count_mistakes)
        bounds[batch] = math.inf
        unscored = bounds <= losses.min()
    if not losses.min().isfinite():
        raise DimprobeError(
            "This estimator's arithmetic broke down: some vectors are many orders of magnitude larger than "
            "the rest. Use estimator 'blend', which withstands outliers.",
            field="estimator",
        )
    return int((losses <= losses.min() * (1 + _TIE)).nonzero()[0])


def _loss_bounds(state: Conditional, engine: Engine, model_bytes: int) -> LossBounds | None:
    """None where the engine is PyTorch, which scores every candidate exactly."""
    on_gpu = state.device.type == "cuda"
    if engine == "torch" or (engine == "auto" and on_gpu):
        return None
    kernel = import_module(
        f"probing.probe.gaussian.kernels.{'triton' if engine == 'triton' else 'numba'}_kernel"
    )
    budget = torch.cuda.mem_get_info(state.device)[0] // 2 if on_gpu else max(_CPU_BYTES - model_bytes, 0)
    return LossBounds(state, kernel.sweep, budget)
