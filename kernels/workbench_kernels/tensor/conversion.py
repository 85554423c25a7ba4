"""Conversions between float32 and the 16-bit floats on the CPU, where Numba sees those only as uint16.

They round to nearest, ties to even, like NumPy's casts, but are SIMD code. Arrays are flat.
"""

import numpy as np

from workbench_kernels.params import Float32, Word
from workbench_kernels.tensor.cpu_math import cpu_loop

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_REBIAS = (127 - 15) << 23
# Float16's range, as float32 bits: its least normal number, and the first that it rounds to infinity.
_LEAST_NORMAL, _TOO_LARGE = 0x38800000, 0x477FF000


def _bits(value: Float32) -> Word:
    return np.float32(value).view(np.uint32)


def _float(bits: Word) -> Float32:
    return np.uint32(bits).view(np.float32)


@cpu_loop
def widen_bfloat16(narrow: np.ndarray, wide: np.ndarray) -> None:
    for j in range(len(wide)):
        wide[j] = _float(narrow[j] << 16)


@cpu_loop
def round_to_bfloat16(wide: np.ndarray, narrow: np.ndarray) -> None:
    for j in range(len(wide)):
        bits = _bits(wide[j])
        rounded = np.uint32(bits + 0x7FFF + (bits >> 16 & 1))
        narrow[j] = (np.uint32(bits | 0x400000) if wide[j] != wide[j] else rounded) >> 16


@cpu_loop
def widen_float16(narrow: np.ndarray, wide: np.ndarray) -> None:
    for j in range(len(wide)):
        magnitude = np.int32(narrow[j] & 0x7FFF)
        normal = np.uint32((magnitude << 13) + (2 * _REBIAS if magnitude >= 0x7C00 else _REBIAS))
        subnormal = _bits(np.float32(magnitude) * np.float32(2**-24))
        wide[j] = _float((subnormal if magnitude < 0x400 else normal) | (narrow[j] & 0x8000) << 16)


@cpu_loop
def round_to_float16(wide: np.ndarray, narrow: np.ndarray) -> None:
    for j in range(len(wide)):
        bits = _bits(wide[j])
        magnitude = np.int32(bits & _MAGNITUDE)
        normal = np.int32(magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13
        # Floats near 0.5 are 2^-24 apart, as float16's subnormal numbers are, so this sum does the rounding.
        subnormal = np.int32(_bits(_float(magnitude) + np.float32(0.5)) - _bits(0.5))
        finite = subnormal if magnitude < _LEAST_NORMAL else normal
        special = 0x7E00 if magnitude > _INFINITY else 0x7C00
        narrow[j] = (finite if magnitude < _TOO_LARGE else special) | bits >> 16 & 0x8000
