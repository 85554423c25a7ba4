"""Float32 functions made of the GPU's approximate instructions.

A kernel that is to keep up with memory has about 20 instructions for each 16-bit element, and the correctly rounded
forms take up to that many each. These keep at least five digits, and treat subnormal numbers as 0.
"""

import math

import numpy as np

from workbench_kernels import ptx
from workbench_kernels.params import Float32

_ONE, _TWO = np.float32(1), np.float32(2)
_NEAR, _ERF_SLOPE = np.float32(0.05), np.float32(2 / math.sqrt(math.pi))
_LOG2_E, _LOG_2 = np.float32(math.log2(math.e)), np.float32(math.log(2))


def exp(x: Float32) -> Float32:
    """e^x of a float32 in two instructions. The relative error grows from 2e-7 near 0 to 5e-6 at the ends of the range.

    >>> @launch.kernel
    ... def example(y: launch.Out[np.float32]):
    ...     y[0] = launch.intrinsics.fast_exp(np.float32(1))
    >>> y = np.zeros(1, np.float32)
    >>> example.launch(y, grid=1, block=1)
    >>> y.round(4)
    array([2.7183], dtype=float32)
    """
    return ptx.exp2(x * _LOG2_E)


# Each of the rest would lose its digits to a subtraction near its zero, where a short Taylor series takes over.


def expm1(x: Float32) -> Float32:
    series, far = x * (_ONE + x * (np.float32(1 / 2) + x * np.float32(1 / 6))), exp(x) - _ONE
    return series if abs(x) < _NEAR else far


def tanh(x: Float32) -> Float32:
    series = x * (_ONE + x * x * np.float32(-1 / 3))
    far = _ONE - _TWO * ptx.reciprocal(ptx.exp2(x * (_TWO * _LOG2_E)) + _ONE)
    return series if abs(x) < _NEAR else far


def _log_near_one(d: Float32) -> Float32:
    return d * (_ONE + d * (np.float32(-1 / 2) + d * (np.float32(1 / 3) + d * np.float32(-1 / 4))))


def log(x: Float32) -> Float32:
    series, far = _log_near_one(x - _ONE), ptx.log2(x) * _LOG_2
    return series if abs(x - _ONE) < _NEAR else far


def log1p(x: Float32) -> Float32:
    series, far = _log_near_one(x), ptx.log2(_ONE + x) * _LOG_2
    return series if abs(x) < _NEAR else far


def erf(x: Float32) -> Float32:
    """The polynomial is a minimax fit of log2(erfc(t)) / t, with which erf is within 8e-7."""
    t = abs(x)
    fit = np.float32(-0.14893707) + t * (np.float32(0.0297973955) + t * np.float32(-0.00299614447))
    fit = np.float32(-1.62790821) + t * (np.float32(-0.918376453) + t * fit)
    series, far = (
        x * (_ERF_SLOPE + x * x * (_ERF_SLOPE * np.float32(-1 / 3))),
        math.copysign(_ONE - ptx.exp2(t * fit), x),
    )
    return series if t < _NEAR else far
