"""Float32 functions made of the GPU's approximate instructions.

A kernel that is to keep up with memory has under 30 instructions for each 16-bit element, and the correctly rounded
forms take up to that many each. These are within a few units in the last place, but treat subnormal numbers as 0.
"""

import math

import numpy as np

from workbench_kernels import ptx
from workbench_kernels.params import Float32

_ONE, _TWO = np.float32(1), np.float32(2)
_LOG2_E, _LOG_2 = np.float32(math.log2(math.e)), np.float32(math.log(2))


def exp(x: Float32) -> Float32:
    return ptx.exp2(x * _LOG2_E)


def tanh(x: Float32) -> Float32:
    """Near 0 the usual form would lose its digits to a subtraction, and the Taylor series takes over."""
    square = x * x
    series = x + x * square * (np.float32(-1 / 3) + square * np.float32(2 / 15))
    far = _ONE - _TWO * ptx.reciprocal(ptx.exp2(x * (_TWO * _LOG2_E)) + _ONE)
    return series if abs(x) < np.float32(0.15) else far


def log1p(x: Float32) -> Float32:
    """The instruction's error is absolute near 1, so there this is 2 atanh(x / (2 + x)) as a series."""
    s = x * ptx.reciprocal(_TWO + x)
    series = s * (_TWO + s * s * (np.float32(2 / 3) + s * s * np.float32(2 / 5)))
    far = ptx.log2(_ONE + x) * _LOG_2
    return series if abs(x) < np.float32(0.25) else far
