"""The fused CPU kernel: one pass over the residuals updates them and scores every candidate.

A token's loss is `log₂(1 + Σ 2^odds)`, over the odds in bits of each wrong value against the true one.
Odds are capped where float32 would overflow, and the rare cell that reaches the cap is put right in float64.
Every other inner loop runs along the candidates with no call or branch, so LLVM vectorises it.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from probing.probe.screen import CLEAR_ODDS, Step

Cells = NDArray[np.float32]

# Not "reassoc", which would fold the rounding in `_exp2` away.
_FLAGS = {"contract", "nnan", "ninf", "nsz"}
_compiled = numba.njit(cache=True, nogil=True, fastmath=_FLAGS, error_model="numpy")
_inlined = numba.njit(inline="always", fastmath=_FLAGS)
_f32 = np.float32

# Adding 1.5 × 2²³ rounds a float32 to an integer, which is left in the low bits.
_ROUNDER = _f32(12582912.0)
# 2^f on [−½, ½], to within 3e-6, and exactly 1 at 0.
_C1, _C2, _C3, _C4 = map(_f32, (0.69312419, 0.24024099, 0.05590643, 0.00958285))
# log₂((1 + s) / (1 − s)) as a series in s.
_L1, _L3, _L5, _L7 = (_f32(2 / np.log(2) / power) for power in (1, 3, 5, 7))
_ROOT_HALF_BITS = 0x3F3504F3
# Leaves room to add up 2¹⁶ values.
_ODDS_CAP = _f32(110)
_NEGLIGIBLE_ODDS = 30
_CAPPED_MASS = _f32(2.0**109)
_CLEAR_ODDS = _f32(CLEAR_ODDS)


@intrinsic
def _bits(typing_context: Any, value: Any) -> Any:
    return numba.int32(numba.float32), lambda _, builder, __, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def _from_bits(typing_context: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@_inlined
def _exp2(x: np.float32) -> np.float32:
    x = max(min(x, _ODDS_CAP), -_ODDS_CAP)
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    power = (_f32(1) + f * _C1) + f * f * ((_C2 + f * _C3) + f * f * _C4)
    return _from_bits(np.int32(_bits(power) + (_bits(rounded) << 23)))


@_inlined
def _log2(x: np.float32) -> np.float32:
    exponent = np.int32(np.int32(_bits(x) - _ROOT_HALF_BITS) >> 23)
    mantissa = _from_bits(np.int32(_bits(x) - (exponent << 23)))  # in [√½, √2)
    s = (mantissa - _f32(1)) / (mantissa + _f32(1))
    square = s * s
    return _f32(exponent) + s * (_L1 + square * (_L3 + square * (_L5 + square * _L7)))


@numba.njit(forceinline=True, fastmath=_FLAGS, error_model="numpy")
def _cost(gaussian: np.float32, softening: np.float32, tail: np.float32 | None) -> np.float32:
    # Numba compiles the two cases apart, so a Gaussian pays nothing for the logarithm.
    if tail is None:
        return gaussian
    return tail * _log2(_f32(1) + softening * gaussian)


@_compiled
def _add_losses(
    residuals: Cells,
    whitened: Cells,
    loadings: Cells,
    leads: Cells,
    offsets: Cells,
    curvatures: Cells,
    softenings: Cells,
    labels: NDArray[np.int64],
    weights: NDArray[np.float64],
    tail: np.float32 | None,
    count_mistakes: bool,
    start: int,
    stop: int,
    totals: NDArray[np.float64],
) -> None:
    values, _, width = residuals.shape
    true_cost = np.empty(width, np.float32)
    mass = np.empty(width, np.float32)
    # The product of the masses so far, as mantissa and exponent: one logarithm serves many tokens.
    mantissas = np.ones(width, np.float32)
    exponents = np.zeros(width, np.int32)
    for i in range(start, stop):
        true = labels[i]
        z, softening = whitened[true, i], softenings[true, i]
        for j in range(width):
            r = residuals[true, i, j] - z * loadings[true, j]
            residuals[true, i, j] = r
            true_cost[j] = offsets[true, j] + _cost(curvatures[true, j] * r * r, softening, tail)
        mass[:] = 1
        for v in range(values):
            if v == true:
                continue
            z, lead, softening = whitened[v, i], leads[v, i], softenings[v, i]
            for j in range(width):
                r = residuals[v, i, j] - z * loadings[v, j]
                residuals[v, i, j] = r
                odds = (
                    lead + true_cost[j] - (offsets[v, j] + _cost(curvatures[v, j] * r * r, softening, tail))
                )
                if count_mistakes:
                    mass[j] += _f32(odds > _CLEAR_ODDS)
                else:
                    mass[j] += _exp2(odds)
        if count_mistakes:
            for j in range(width):
                exponents[j] += mass[j] > 1
        else:
            capped = np.int32(0)
            for j in range(width):
                capped = np.int32(capped | (mass[j] > _CAPPED_MASS))
                product = _bits(mantissas[j] * mass[j])
                exponents[j] += np.int32((product >> 23) - 127)
                mantissas[j] = _from_bits(np.int32(product & 0x007FFFFF | 0x3F800000))
            for j in range(width if capped else 0):
                if mass[j] > _CAPPED_MASS:
                    loss = 0.0
                    for v in range(values):
                        cost = _cost(curvatures[v, j] * residuals[v, i, j] ** 2, softenings[v, i], tail)
                        uncapped = np.float64(leads[v, i] + true_cost[j] - (offsets[v, j] + cost))
                        if uncapped > loss - _NEGLIGIBLE_ODDS:
                            loss = np.logaddexp2(loss, uncapped)
                    totals[j] += weights[i] * (loss - np.log2(np.float64(mass[j])))
        if i + 1 == stop or weights[i + 1] != weights[i]:
            for j in range(width):
                totals[j] += weights[i] * (exponents[j] + np.log2(np.float64(mantissas[j])))
                mantissas[j], exponents[j] = 1, 0


@numba.njit(cache=True, nogil=True, parallel=True)
def _sweep(
    residuals: Cells,
    whitened: Cells,
    loadings: Cells,
    leads: Cells,
    offsets: Cells,
    curvatures: Cells,
    softenings: Cells,
    labels: NDArray[np.int64],
    weights: NDArray[np.float64],
    tail: np.float32 | None,
    count_mistakes: bool,
    totals: NDArray[np.float64],
) -> None:
    tokens, parts = len(labels), len(totals)
    for part in numba.prange(parts):
        start, stop = part * tokens // parts, (part + 1) * tokens // parts
        _add_losses(
            residuals, whitened, loadings, leads, offsets, curvatures, softenings,
            labels, weights, tail, count_mistakes, start, stop, totals[part],
        )  # fmt: skip


def _follow_torchs_threads() -> int:
    """The two share one OpenMP pool, and Numba's first use would raise its size to every core."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    return threads


def sweep(residuals: torch.Tensor, step: Step, count_mistakes: bool) -> torch.Tensor:
    """Apply the step's update to `residuals`, and return each candidate's total loss."""
    threads = _follow_torchs_threads()
    tail = _f32(step.tail) if step.tail else None
    totals = np.zeros((threads, residuals.shape[2]))
    _sweep(residuals.numpy(), *(part.numpy() for part in step.tensors()), tail, count_mistakes, totals)
    return torch.from_numpy(totals.sum(0))
