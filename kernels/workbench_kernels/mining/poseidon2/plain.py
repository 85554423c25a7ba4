"""What the carry chains in `field` compute, in plain Python. The simulator runs these in their place."""

from typing import TypeAlias

import numpy as np
from numba.cuda import libdevice

from workbench_kernels.mining.poseidon2.constants import LIMB_BIAS

Product: TypeAlias = tuple[np.uint32, ...]

_ZERO, _HALF = np.uint64(0), np.uint64(32)
_LOW = np.uint64(2**32 - 1)  # a mask, and also 2^64 mod p


def words(x: np.uint64) -> tuple[np.uint32, np.uint32]:
    return np.uint32(x), np.uint32(x >> _HALF)


def join(low: np.uint32, high: np.uint32) -> np.uint64:
    return np.uint64(high) << _HALF | np.uint64(low)


def swap_bytes(x: np.uint32) -> np.uint32:
    return np.uint32(x << 24 | (x & 0xFF00) << 8 | x >> 8 & 0xFF00 | x >> 24)


def product_plus(a: np.uint64, b: np.uint64, low: np.uint64, high: np.uint64) -> Product:
    first = a * b + low
    second = first + (high << _HALF)
    carries = np.uint64(first < low) + np.uint64(second < first)
    return words(second) + words(np.uint64(libdevice.umul64hi(a, b)) + (high >> _HALF) + carries)


def product(a: np.uint64, b: np.uint64) -> Product:
    return product_plus(a, b, _ZERO, _ZERO)


def square(a: np.uint64) -> Product:
    return product(a, a)


def _add(a: np.uint64, b: np.uint64) -> np.uint64:
    """For `b` below p."""
    return a + b + (_LOW if a + b < b else _ZERO)


def reduce(w0: np.uint32, w1: np.uint32, w2: np.uint32, w3: np.uint32) -> tuple[np.uint64, np.uint32]:
    element = _add(join(w0, w1), w2 * _LOW) - np.uint64(w3)
    return element, words(element)[1]


def reduce_limbs(low: np.uint64, high: np.uint64) -> np.uint64:
    return _add(high << _HALF, low + (high >> _HALF) * _LOW)


def product_limbs(a: np.uint64, b: np.uint64) -> tuple[np.uint64, np.uint64]:
    w0, w1, w2, w3 = product(a, b)
    return np.uint64(LIMB_BIAS) + w0 - w2 - w3, np.uint64(w1) + w2


def scale_plus(a: np.uint64, factor: np.uint64, shifted: np.uint64, low: np.uint64, high: np.uint64) -> np.uint64:
    w0, w1, w2, w3 = product_plus(a, factor, low, high)
    element = _add(join(w0, w1), w2 * _LOW)
    return element - np.uint64(w3) - (_LOW if element < w3 else _ZERO)
