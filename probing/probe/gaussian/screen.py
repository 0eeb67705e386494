"""Fast lower bounds on every candidate's loss, from a fused float32 kernel.

A bound exceeds the true loss only by rounding, so selection needs exact scores for just the few candidates whose
bound is near the best. Every wrong value adds to a token's loss, so a kernel may skip the values that are already
improbable and still give a lower bound.
"""

import math

import numpy as np
import torch
from torch import Tensor

from probing.probe.gaussian.conditional import Conditional
from probing.probe.gaussian.kernels.contract import Kernel, Residuals, Step
from probing.probe.gaussian.tokens import block_length

# Not infinite, since the CPU kernel is compiled on the promise that nothing is.
_NO_LEAST = -3e38


class LossBounds:
    """Keeps the residuals of as many tokens as fit in `budget` bytes, and rebuilds the rest at each step."""

    def __init__(self, state: Conditional, kernel: Kernel, budget: int) -> None:
        self._state, self._kernel = state, kernel
        values, width = state.variances.shape
        # In units of each dimension's spread, so that float32 serves whatever the vectors' scale.
        self._scale = state.gaussians.spread.reciprocal()
        self._block = block_length(values * width // 2, state.device)
        kept = min(len(state.tokens), budget // (4 * values * width))
        self._loadings = torch.zeros_like(state.loadings, dtype=torch.float32)
        self._kept = _with_updates(_uninitialised((values, kept, width), state.device), 0)
        for start in range(0, kept, self._block):
            tokens = slice(start, min(start + self._block, kept))
            self._centre(tokens, out=self._kept.cells[:, tokens])

    def losses(self, count_mistakes: bool, slack: float = 0.0) -> Tensor:
        """Each candidate's total, in bits or mistakes. Call once after each `Conditional.add`.

        `slack` is about the most that a token's loss may fall short by.
        """
        state, kept = self._state, self._kept.cells.shape[1]
        step = self._step(slack)
        totals = torch.zeros_like(self._scale)
        if kept:
            totals += self._kernel(self._kept, step.of_tokens(slice(kept)), count_mistakes)
        # The kernel applies the latest update itself.
        earlier = max(state.size - 1, 0)
        for start in range(kept, len(state.tokens), self._block):
            tokens = slice(start, start + self._block)
            cells = self._centre(tokens)
            cells.baddbmm_(
                step.whitened[:, :earlier, tokens].float().mT, step.loadings[:, :earlier], alpha=-1
            )
            totals += self._kernel(_with_updates(cells, earlier), step.of_tokens(tokens), count_mistakes)
        return totals

    def _centre(self, tokens: slice, out: Tensor | None = None) -> Tensor:
        means = self._state.gaussians.means
        # A common offset goes in float64, before it can cost float32 its digits.
        vectors = self._state.tokens.block(tokens).sub_(means[0]).mul_(self._scale).float()
        return torch.sub(vectors, ((means - means[0]) * self._scale).float()[:, None], out=out)

    def _step(self, slack: float) -> Step:
        state = self._state
        to_bits = 1 / math.log(2)
        # Before the first choice this row is still zero, and the update changes nothing.
        latest = max(state.size - 1, 0)
        self._loadings[:, latest] = state.loadings[:, latest] * self._scale
        variances = state.variances * self._scale**2
        log_joint = state.log_joint()
        leads = ((log_joint - log_joint.gather(0, state.tokens.labels[None])) * to_bits).float()
        return Step(
            whitened=state.whitened,
            loadings=self._loadings,
            leads=leads,
            offsets=((variances / variances[0]).log() * (to_bits / 2)).float(),
            curvatures=(to_bits / 2 / variances).float(),
            labels=state.tokens.labels,
            weights=state.tokens.weights,
            updates=state.size,
            least_lead=math.log2(slack / (len(leads) - 1)) if slack else _NO_LEAST,
        )


def _with_updates(cells: Tensor, updates: int) -> Residuals:
    return Residuals(cells, torch.full(cells.shape[:2], updates, dtype=torch.int32, device=cells.device))


def _uninitialised(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=torch.float32, device=device)
    # NumPy asks for huge pages, which are faster to touch for the first time, but starts within a cache line.
    cells = np.empty(math.prod(shape) + 16, np.float32)
    return torch.from_numpy(cells[-cells.ctypes.data % 64 // 4 :][: len(cells) - 16].reshape(shape))
