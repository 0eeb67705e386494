"""The fused GPU kernel: each residual is read once and written once per step, so bandwidth is the limit."""

import torch
import triton
import triton.language as tl

from probing.probe.gaussian.kernel import CLEAR_ODDS, Residuals, Step

_EXAMPLE_TILE, _WIDTH_TILE, _WARPS = 16, 128, 4


@triton.jit
def _sweep(
    residuals: tl.tensor,
    whitened: tl.tensor,
    loadings: tl.tensor,
    leads: tl.tensor,
    offsets: tl.tensor,
    curvatures: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    examples: tl.tensor,
    width: tl.constexpr,
    values: tl.constexpr,
    count_mistakes: tl.constexpr,
    clear_odds: tl.constexpr,
    example_tile: tl.constexpr,
    width_tile: tl.constexpr,
) -> None:
    # Neighbouring programs take neighbouring columns, so together they stream whole rows.
    across = tl.cdiv(width, width_tile)
    tile = (tl.program_id(0) // across).to(tl.int64)
    i = tile * example_tile + tl.arange(0, example_tile)
    j = (tl.program_id(0) % across) * width_tile + tl.arange(0, width_tile)
    is_example, is_candidate = i < examples, j < width
    inside = is_example[:, None] & is_candidate[None, :]
    label = tl.load(labels + i, is_example, other=0)[:, None]

    # A running log-sum-exp over the values: `mass` is in units of 2^top.
    top = tl.full((example_tile, width_tile), -3e38, tl.float32)
    mass = tl.zeros((example_tile, width_tile), tl.float32)
    true_logit = tl.zeros((example_tile, width_tile), tl.float32)
    row, column = i, j
    for value in range(values):
        cells = residuals + row[:, None] * width + j[None, :]
        z = tl.load(whitened + row, is_example, other=0)[:, None]
        r = tl.load(cells, inside, other=0) - z * tl.load(loadings + column, is_candidate, other=0)[None, :]
        tl.store(cells, r, inside)
        offset = tl.load(offsets + column, is_candidate, other=0)[None, :]
        curvature = tl.load(curvatures + column, is_candidate, other=0)[None, :]
        cost = curvature * r * r
        logit = tl.load(leads + row, is_example, other=0)[:, None] - (offset + cost)
        true_logit = tl.where(label == value, logit, true_logit)
        ratio = tl.exp2(-tl.abs(logit - top))
        mass = tl.where(logit > top, mass * ratio + 1, mass + ratio)
        top = tl.maximum(top, logit)
        row, column = row + examples, column + width

    gap = top - true_logit
    loss = (gap > clear_odds).to(tl.float32) if count_mistakes else gap + tl.log2(mass)
    weight = tl.load(weights + i, is_example, other=0).to(tl.float32)[:, None]
    tl.store(totals + tile * width + j, tl.sum(loss * weight, 0), is_candidate)


def sweep(residuals: Residuals, step: Step, count_mistakes: bool) -> torch.Tensor:
    """Apply the step's update to `residuals`, and return each candidate's total loss.

    No row is left out, so none ever lacks more than the latest update.
    """
    cells, latest = residuals.cells, max(step.updates - 1, 0)
    values, examples, width = cells.shape
    update = step.whitened[:, latest].float().contiguous(), step.loadings[:, latest].contiguous()
    # A total per tile, added up afterwards: atomic additions would make the result vary between runs.
    totals = cells.new_empty((triton.cdiv(examples, _EXAMPLE_TILE), width))
    _sweep[(len(totals) * triton.cdiv(width, _WIDTH_TILE),)](
        cells, *update, *step.scoring_tensors(), totals, examples,
        width, values, count_mistakes, CLEAR_ODDS, _EXAMPLE_TILE, _WIDTH_TILE, num_warps=_WARPS,
    )  # fmt: skip
    return totals.sum(0, dtype=torch.float64)
