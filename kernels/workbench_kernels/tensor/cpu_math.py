"""Float32 arithmetic for CPU loops, in forms that LLVM turns into SIMD code."""

import math

import numpy as np

from workbench_kernels import cpu
from workbench_kernels.params import Float32, Word

# Loops over one piece of an array, which the caller runs on many threads. Only a `cpu_sum` may reorder its arithmetic,
# which a sum needs for SIMD. NaN and infinity keep their meaning in both.
cpu_loop = cpu.compiled(fastmath={"contract"}, boundscheck=False)
cpu_sum = cpu.compiled(fastmath={"contract", "reassoc"}, boundscheck=False)

# A loop whose output is its input stays scalar, so costly ones fill a buffer of this many elements and copy it.
STRIP = 1024

_ZERO, _ONE, _INFINITY = np.float32(0), np.float32(1), np.float32(np.inf)
_SMALLEST_NORMAL, _ROOT_OF_HALF_BITS = np.finfo(np.float32).smallest_normal, np.float32(math.sqrt(0.5)).view(np.int32)
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # adding it leaves the nearest integer in the low bits, as a biased exponent
_LOWEST, _HIGHEST = np.float32(-88), np.float32(88.5)  # whose exponents are those of 0 and of inf


@cpu.compiled(fastmath={"contract"}, inline=True, boundscheck=False)
def exp(x: Float32) -> Float32:
    """e^x within 3e-7. Results under about 1e-38 become 0 and those over about 2e38 become inf.

    The C library's exp is a call for each element, which keeps the whole loop scalar.
    """
    bounded = _LOWEST if x < _LOWEST else x
    bounded = _HIGHEST if bounded > _HIGHEST else bounded
    shifted = np.float32(bounded * np.float32(1.442695041) + _ROUNDER)
    whole = shifted - _ROUNDER
    r = bounded - whole * np.float32(0.693359375) + whole * np.float32(2.12194440e-4)
    # The polynomial of degree 5 with the least relative error for |r| <= ln(2) / 2, of those that begin 1 + r.
    series = np.float32(0.16667114) + r * (np.float32(0.0418902) + r * np.float32(0.008312515))
    series = _ONE + r * (_ONE + r * (np.float32(0.4999923) + r * series))
    return series * np.int32(shifted.view(np.int32) << 23).view(np.float32)


def expm1(x: Float32) -> Float32:
    """e^x - 1 within 2e-6, also near 0."""
    series = np.float32(1 / 120) + x * (np.float32(1 / 720) + x * np.float32(1 / 5040))
    series = x + x * x * (np.float32(0.5) + x * (np.float32(1 / 6) + x * (np.float32(1 / 24) + x * series)))
    far = exp(x) - _ONE
    return series if abs(x) < np.float32(0.35) else far


def tanh(x: Float32) -> Float32:
    shrink = expm1(np.float32(-2) * abs(x))
    return math.copysign(shrink / (shrink + np.float32(2)), x)


def log(x: Float32) -> Float32:
    """With x = m 2^e and m near 1, log x = e log 2 + 2 atanh((m - 1) / (m + 1))."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = np.float32(x * np.float32(2**23) if is_subnormal else x).view(np.int32)
    exponent = np.int32(bits - _ROOT_OF_HALF_BITS) >> 23
    m = np.int32(bits - (exponent << 23)).view(np.float32)
    s = (m - _ONE) / (m + _ONE)
    series = np.float32(2 / 5) + s * s * (np.float32(2 / 7) + s * s * np.float32(2 / 9))
    series = s * (np.float32(2) + s * s * (np.float32(2 / 3) + s * s * series))
    finite = np.float32(np.int32(exponent - 23 * is_subnormal)) * np.float32(math.log(2)) + series
    special = -_INFINITY if x == _ZERO else x if x > _ZERO else np.float32(np.nan)
    return finite if (x > _ZERO) & (x < _INFINITY) else special


def log1p(x: Float32) -> Float32:
    """The last factor makes up for the rounding of 1 + x (Kahan)."""
    rounded = _ONE + x
    corrected = log(rounded) * (x / (rounded - _ONE))
    return x if (rounded == _ONE) | (x == _INFINITY) else corrected


def erf(x: Float32) -> Float32:
    """Its Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun. Within 1e-6."""
    square, t = x * x, _ONE / (_ONE + np.float32(0.3275911) * abs(x))
    series = np.float32(-1 / 42) + square * (np.float32(1 / 216) + square * np.float32(-1 / 1320))
    series = _ONE + square * (np.float32(-1 / 3) + square * (np.float32(1 / 10) + square * series))
    tail = np.float32(1.421413741) + t * (np.float32(-1.453152027) + t * np.float32(1.061405429))
    tail = t * (np.float32(0.254829592) + t * (np.float32(-0.284496736) + t * tail)) * exp(-square)
    return (
        x * series * np.float32(2 / math.sqrt(math.pi)) if abs(x) < np.float32(0.5) else math.copysign(_ONE - tail, x)
    )


def copy(source: np.ndarray, target: np.ndarray) -> None:
    """As many elements as `target` has. Numba's slice assignment is several times slower."""
    for j in range(len(target)):
        target[j] = source[j]


def flip_negative(bits: Word) -> Word:
    """Between a float's bits and an integer in the same order, either way."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


def largest(x: np.ndarray) -> Float32:
    """The maximum of a row, or possibly a NaN in it. It compares integers, as a loop over floats would stay scalar."""
    best = np.int32(-(2**31))
    for j in range(len(x)):
        best = max(best, flip_negative(np.float32(x[j]).view(np.int32)))
    return np.int32(flip_negative(best)).view(np.float32)
