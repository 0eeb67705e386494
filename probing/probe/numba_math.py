"""Float32 `exp2` and `log2` with no call or branch, so that a Numba loop around them vectorises.

Numba does not see a change to this file in its cache of the kernel: touch `numba_kernel.py` after one.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

# Not "reassoc", which would fold the rounding in `exp2` away.
FLAGS = {"contract", "nnan", "ninf", "nsz"}
inlined = numba.njit(forceinline=True, fastmath=FLAGS, error_model="numpy")
f32 = np.float32

# Adding 1.5 × 2²³ rounds a float32 to an integer, which is left in the low bits.
_ROUNDER = f32(12582912.0)
# 2^f on [−½, ½], to within 3e-6, and exactly 1 at 0.
_C1, _C2, _C3, _C4 = map(f32, (0.69312419, 0.24024099, 0.05590643, 0.00958285))
# log₂((1 + s) / (1 − s)) as a series in s.
_L1, _L3, _L5, _L7 = (f32(2 / np.log(2) / power) for power in (1, 3, 5, 7))
_ROOT_HALF_BITS = 0x3F3504F3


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
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(args[0], cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))])

    return numba.void(numba.intp), emit


@inlined
def exp2(x: np.float32) -> np.float32:
    """For `x` within ±125."""
    rounded = x + _ROUNDER
    f = x - (rounded - _ROUNDER)
    power = f32(1) + f * (_C1 + f * (_C2 + f * (_C3 + f * _C4)))
    return from_bits(np.int32(bits(power) + (bits(rounded) << 23)))


@inlined
def log2(x: np.float32) -> np.float32:
    exponent = np.int32(np.int32(bits(x) - _ROOT_HALF_BITS) >> 23)
    mantissa = from_bits(np.int32(bits(x) - (exponent << 23)))  # in [√½, √2)
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    square = s * s
    return f32(exponent) + s * (_L1 + square * (_L3 + square * (_L5 + square * _L7)))
