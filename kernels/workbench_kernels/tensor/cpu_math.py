"""Float32 arithmetic for CPU loops, in forms that LLVM turns into SIMD code."""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import register_jitable

# Sums may be reordered, which SIMD needs, but NaN and infinity keep their meaning.
REORDER = {"reassoc", "contract"}
# Loops over one piece of an array, which the caller runs on many threads. Only a `cpu_sum` may reorder its arithmetic.
cpu_loop = njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
cpu_sum = njit(cache=True, nogil=True, fastmath=REORDER, error_model="numpy")

# A loop whose output is its input stays scalar, so costly ones fill a buffer of this many elements and copy it.
STRIP = 1024

_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_LOWEST, _HIGHEST = np.float32(-87.6), np.float32(88.5)


@register_jitable(fastmath={"contract"}, forceinline=True)
def exp(x: Any) -> Any:
    """e^x within 3e-7. Results under about 1e-38 become 0 and those over about 2e38 become inf.

    The C library's exp is a call for each element, which keeps the whole loop scalar.
    """
    bounded = _LOWEST if x < _LOWEST else x
    bounded = _HIGHEST if bounded > _HIGHEST else bounded
    shifted = np.float32(bounded * np.float32(1.442695041) + _ROUNDER)
    whole = shifted - _ROUNDER
    r = bounded - whole * np.float32(0.693359375) + whole * np.float32(2.12194440e-4)
    series = np.float32(1 / 120) + r * np.float32(1 / 720)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
    series = np.float32(1) + r * (np.float32(1) + r * (np.float32(0.5) + r * series))
    power = np.int32((shifted.view(np.int32) + 127) << 23).view(np.float32)
    return np.float32(0) if x < _LOWEST else series * power


@register_jitable(forceinline=True)
def copy(source: Any, target: Any) -> None:
    """As many elements as `target` has. Numba's slice assignment is several times slower."""
    for j in range(len(target)):
        target[j] = source[j]


@register_jitable(forceinline=True)
def _flip_negative(bits: Any) -> Any:
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@register_jitable
def largest(x: Any) -> Any:
    """The maximum of a row, or possibly a NaN in it. It compares integers, as a loop over floats would stay scalar."""
    best = np.int32(-(2**31))
    for j in range(len(x)):
        best = max(best, _flip_negative(np.float32(x[j]).view(np.int32)))
    return np.int32(_flip_negative(best)).view(np.float32)
