"""The fused CPU kernel: one pass over the residuals updates them and scores every candidate.

It visits only the rows of values that still rival an example's true one. A row that was passed over catches up
on its updates when it is next visited.

An example's loss is `log₂(1 + Σ 2^odds)`, over the odds in bits of each wrong value against the true one.
Odds are capped where float32 would overflow, and the rare cell that reaches the cap is put right in float64.
Every other inner loop runs along the candidates with no call or branch, so LLVM vectorises it.
"""

import pickle
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from probing.probe.gaussian.kernel import CLEAR_ODDS, Residuals, Step

# Not "reassoc", which would fold the rounding in `exp2` away.
FLAGS = {"contract", "nnan", "ninf", "nsz"}
inlined = numba.njit(forceinline=True, fastmath=FLAGS, error_model="numpy")
f32 = np.float32

# Adding 1.5 × 2²³ rounds a float32 to an integer, which is left in the low bits.
_ROUNDER = f32(12582912.0)
# 2^f on [−½, ½], to within 3e-6, and exactly 1 at 0.
_C1, _C2, _C3, _C4 = map(f32, (0.69312419, 0.24024099, 0.05590643, 0.00958285))


@intrinsic
def bits(typing_context: Any, value: Any) -> Any:
    return numba.int32(numba.float32), lambda _, builder, __, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def from_bits(typing_context: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start reading this address into the second-level cache. Only a hint, so any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, integer = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
        hint = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(hint, [builder.inttoptr(args[0], pointer), *map(integer, (0, 2, 1))])

    return numba.void(numba.intp), emit


@inlined
def exp2(x: np.float32) -> np.float32:
    """For `x` within ±125."""
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    power = f32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * _C4)))
    return from_bits(np.int32(bits(power) + (bits(rounded) << 23)))


Cells = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.integer]

_compiled = numba.njit(cache=True, nogil=True, fastmath=FLAGS, error_model="numpy")

# Leaves room to add up 2¹⁶ values.
_ODDS_CAP = f32(110)
_CAPPED_MASS = f32(2.0**109)
_NEGLIGIBLE_ODDS = 30
_CLEAR_ODDS = f32(CLEAR_ODDS)
# Arithmetic goes in strips of this many candidates, and fetches a strip of a later row from memory meanwhile.
_STRIP = 128
_CELL_BYTES, _LINE_BYTES = 4, 64


@inlined
def _fetch_strip(row_address: int, start: int) -> None:
    for line in range(0, _STRIP * _CELL_BYTES, _LINE_BYTES):
        prefetch(row_address + start * _CELL_BYTES + line)


@_compiled
def _rows_to_visit(leads: Cells, labels: Integers, least_lead: float, start: int, stop: int) -> Integers:
    """(value, example) pairs: an example's true value, then its rivals. Two of example −1 end the list."""
    rows, count = np.full(((stop - start) * len(leads) + 2, 2), -1), 0
    for i in range(start, stop):
        first = count
        for v in range(len(leads)):
            if v != labels[i] and leads[v, i] >= least_lead:
                if count == first:
                    rows[count, 0], rows[count, 1], count = labels[i], i, count + 1
                rows[count, 0], rows[count, 1], count = v, i, count + 1
    return rows[: count + 2]


@_compiled
def _add_losses(
    cells: Cells,
    updates: Integers,
    step: tuple[Any, ...],
    count_mistakes: bool,
    start: int,
    stop: int,
    totals: Doubles,
) -> None:
    # A plain tuple, in the order of `Step`: Numba cannot take tensors.
    whitened, loadings, leads, offsets, curvatures, labels, weights, due, least_lead = step
    values, examples, width = cells.shape
    latest, padded = max(due - 1, 0), -(-width // _STRIP) * _STRIP
    true_cost, odds, mass = np.zeros(padded, f32), np.full(padded, -_ODDS_CAP), np.ones(padded, f32)
    # The product of the masses so far, as mantissa and exponent: one logarithm serves many examples.
    mantissas, exponents = np.ones(padded, f32), np.zeros(padded, np.int32)
    rows = _rows_to_visit(leads, labels, least_lead, start, stop)
    addresses = np.intp(cells.ctypes.data) + (rows[:, 0] * examples + rows[:, 1]) * width * _CELL_BYTES

    for row in range(len(rows) - 2):
        v, i = rows[row, 0], rows[row, 1]
        for missed in range(updates[v, i], latest):
            z = f32(whitened[v, missed, i])
            for j in range(width):
                cells[v, i, j] -= z * loadings[v, missed, j]
        updates[v, i] = due

        z, lead = f32(whitened[v, latest, i]), leads[v, i]
        if v == labels[i]:
            for j in range(width):
                r = cells[v, i, j] = cells[v, i, j] - z * loadings[v, latest, j]
                true_cost[j] = offsets[v, j] + curvatures[v, j] * r * r
            continue
        for j in range(width):
            r = cells[v, i, j] = cells[v, i, j] - z * loadings[v, latest, j]
            cost = offsets[v, j] + curvatures[v, j] * r * r
            odds[j] = max(min(lead + true_cost[j] - cost, _ODDS_CAP), -_ODDS_CAP)
        if count_mistakes:
            for j in range(width):
                if odds[j] > _CLEAR_ODDS:
                    mass[j] = 2
        else:
            _add_powers(mass, odds, addresses[row + 1])

        next_example = rows[row + 1, 1]
        if next_example == i:
            continue
        if _multiply(mantissas, exponents, mass, addresses[row + 2]):
            for j in range(width):
                if mass[j] > _CAPPED_MASS:
                    loss = 0.0
                    for v in range(values):
                        cost = curvatures[v, j] * cells[v, i, j] ** 2
                        uncapped = np.float64(leads[v, i] + true_cost[j] - (offsets[v, j] + cost))
                        if leads[v, i] >= least_lead and uncapped > loss - _NEGLIGIBLE_ODDS:
                            loss = np.logaddexp2(loss, uncapped)
                    totals[j] += weights[i] * (loss - np.log2(np.float64(mass[j])))
        mass[:] = 1
        if next_example < 0 or weights[next_example] != weights[i]:
            for j in range(width):
                totals[j] += weights[i] * (exponents[j] + np.log2(np.float64(mantissas[j])))
            mantissas[:], exponents[:] = 1, 0


@inlined
def _add_powers(mass: Cells, odds: Cells, later_row: int) -> None:
    for start in range(0, len(mass), _STRIP):
        _fetch_strip(later_row, start)
        for offset in range(_STRIP):
            j = np.uintp(start + offset)  # Unsigned, so that no check for a negative index is compiled.
            mass[j] += exp2(odds[j])


@inlined
def _multiply(mantissas: Cells, exponents: Integers, mass: Cells, later_row: int) -> bool:
    """Multiply the running products by `mass`. Returns whether any odds in it reached the cap."""
    largest = np.int32(0)
    for start in range(0, len(mass), _STRIP):
        _fetch_strip(later_row, start)
        for offset in range(_STRIP):
            j = np.uintp(start + offset)
            product = bits(mantissas[j] * mass[j])
            largest = max(largest, product)
            exponents[j] += np.int32((product >> 23) - 127)
            mantissas[j] = from_bits(np.int32(product & 0x007FFFFF | 0x3F800000))
    return from_bits(largest) > _CAPPED_MASS


@numba.njit(cache=True, nogil=True, parallel=True)
def _sweep(
    residuals: Cells,
    updates: Integers,
    step: tuple[Any, ...],
    count_mistakes: bool,
    totals: Doubles,
) -> None:
    examples, parts = residuals.shape[1], len(totals)
    for part in numba.prange(parts):
        start, stop = part * examples // parts, (part + 1) * examples // parts
        _add_losses(residuals, updates, step, count_mistakes, start, stop, totals[part])


def _follow_torchs_threads() -> int:
    """The two share one OpenMP pool, and Numba's first use would raise its size to every core."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    return threads


def sweep(residuals: Residuals, step: Step, count_mistakes: bool) -> torch.Tensor:
    """Apply the step's update to `residuals`, and return each candidate's total loss."""
    threads = _follow_torchs_threads()
    totals = np.zeros((threads, residuals.cells.shape[2]))
    tensors = step.whitened, step.loadings, *step.scoring_tensors()
    fields = *(tensor.numpy() for tensor in tensors), step.updates, f32(step.least_lead)
    arguments = residuals.cells.numpy(), residuals.updates.numpy(), fields, count_mistakes, totals
    try:
        _sweep(*arguments)
    except (EOFError, pickle.UnpicklingError):
        # A cache file was cut short, as by a full disk. Recompiling forgets it.
        for function in (_rows_to_visit, _add_losses, _sweep):
            function.recompile()
        _sweep(*arguments)
    return torch.from_numpy(totals.sum(0))
