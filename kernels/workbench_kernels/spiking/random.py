"""Random numbers that are a function of a key and a position, so any thread on any device can draw any of them.

A key names a stream of SplitMix64 (Steele, Lea and Flood, 2014), and `bits(key, n)` is its nth output.
"""

import math
from typing import NamedTuple

import numpy as np

from workbench_kernels.params import Count, Float32, Index, Word64

CONSTANT, NORMAL, UNIFORM = 0, 1, 2
# The polar method cannot go further from the mean than this many standard deviations, given 53-bit numbers.
NORMAL_REACH = 12.1
# exp(-mean) must stay well above _NEGLIGIBLE, so a larger mean is drawn as a sum of several counts.
LARGEST_POISSON_MEAN = 16

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_NEGLIGIBLE = np.float32(1e-9)
_FEISTEL_ROUNDS = 6
_FEWEST_HALF_BITS = 4  # with narrower halves, six rounds leave pairs of outputs measurably dependent


class Distribution(NamedTuple):
    kind: np.int32
    key: np.uint64
    mean: np.float64
    deviation: np.float64
    low: np.float64
    high: np.float64


def bits(key: Word64, position: Index) -> Word64:
    x = np.uint64(key) + np.uint64(position) * _GOLDEN_RATIO
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(key: Word64, position: Index) -> float:
    """From 0 up to, but without, 1."""
    return np.int64(bits(key, position) >> np.uint64(11)) * 2.0**-53


def below(key: Word64, position: Index, count: Count) -> Index:
    return np.int64(uniform(key, position) * count)


def sample(distribution: Distribution, position: Index) -> float:
    if distribution.kind == CONSTANT:
        return distribution.mean
    if distribution.kind == UNIFORM:
        return distribution.low + uniform(distribution.key, position) * (distribution.high - distribution.low)
    # Marsaglia's polar method, on a stream of this position's own, since the number of attempts varies.
    stream, drawn = bits(distribution.key, position), 0
    while True:
        x, y = 2 * uniform(stream, drawn) - 1, 2 * uniform(stream, drawn + 1) - 1
        drawn += 2
        square = x * x + y * y
        if 0 < square < 1:
            value = distribution.mean + distribution.deviation * x * math.sqrt(-2 * math.log(square) / square)
            if distribution.low <= value <= distribution.high:
                return value


def unit(word: Word64) -> Float32:
    """From 0 up to, but without, 1, by the top 24 bits."""
    return np.float32(np.int32(word >> np.uint64(40))) * np.float32(2.0**-24)


def standard_normal(word: Word64, low: Float32, high: Float32) -> Float32:
    """By Box and Muller's method, drawn again outside the bounds. The radius gets 40 bits, which reach 7.5."""
    while True:
        tail = (np.float32(np.int64(word & np.uint64(2**40 - 1))) + np.float32(0.5)) * np.float32(2.0**-40)
        angle = np.float32(math.pi) * (unit(word) - np.float32(0.5 - 2.0**-25))
        value = math.sqrt(np.float32(-2) * math.log(tail)) * math.sin(angle)
        if low <= value <= high:
            return value  # type: ignore[return-value]
        word = bits(word, -1)


def shuffled(key: Word64, position: Index, count: Count) -> Index:
    """The number at `position` in a random order of the numbers below `count`.

    A Feistel network shuffles a range of whole bits, and is applied again until the result is small enough.
    """
    half = _FEWEST_HALF_BITS
    while 1 << (2 * half) < count:
        half += 1
    mask, number = (1 << half) - 1, np.int64(position)
    while True:
        left, right = number >> half, number & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (np.int64(bits(key, right * _FEISTEL_ROUNDS + turn)) & mask)
        number = (left << half) | right
        if number < count:
            return number


def poisson(word: Word64, mean: Float32, chance_of_none: Float32, chance_of_some: Float32) -> Count:
    """A count from 64 random bits. It walks down the upper tail, where float32 keeps small chances exact.

    No product here feeds a sum, so nothing can be fused and every device rounds alike.
    """
    drawn = np.float32(np.int64(word >> np.uint64(1))) * np.float32(2.0**-63)
    count, chance, chance_of_more = np.float32(0), chance_of_none, chance_of_some
    while drawn < chance_of_more and chance > _NEGLIGIBLE:
        count += np.float32(1)
        chance = chance * mean / count
        chance_of_more -= chance
    return np.int32(count)
