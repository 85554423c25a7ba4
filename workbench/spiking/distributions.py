"""Distributions for weights, delays and neurons' parameters. They are drawn on the device that runs the network."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench_kernels.spiking import random

_LEAST_ACCEPTED_SHARE = 1e-3


@dataclass(frozen=True)
class Normal:
    """A normal distribution with this `mean` and standard deviation `std`, drawn again outside `low` and `high`.

    Without a `seed`, each use gets its own stream from the network's seed.
    """

    mean: float
    std: float
    _: KW_ONLY
    low: float = -math.inf
    high: float = math.inf
    seed: int | None = None

    def __post_init__(self) -> None:
        mean, std = checks.real("mean", self.mean), checks.real("std", self.std, 0)
        low, high = (checks.real(name, getattr(self, name), -math.inf, math.inf) for name in ("low", "high"))
        limits.seed(self.seed)
        if std:
            share = (math.erf((high - mean) / std / math.sqrt(2)) - math.erf((low - mean) / std / math.sqrt(2))) / 2
        else:
            share = low <= mean <= high
        if share < _LEAST_ACCEPTED_SHARE:
            raise ValueError(f"{self} has less than a thousandth of its values between low and high; check their signs")

    def _keyed(self, key: int) -> random.Distribution:
        reach = random.NORMAL_REACH * self.std
        low, high = max(self.low, self.mean - reach), min(self.high, self.mean + reach)
        return _distribution(random.NORMAL, key, self.mean, self.std, low, high)


@dataclass(frozen=True)
class Uniform:
    """Real numbers, evenly spread from `low` to `high`.

    Without a `seed`, each use gets its own stream from the network's seed.
    """

    low: float
    high: float
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        if checks.real("low", self.low) > checks.real("high", self.high):
            raise ValueError(f"low must be at most high, got {self.low} and {self.high}")
        limits.seed(self.seed)

    def _keyed(self, key: int) -> random.Distribution:
        return _distribution(random.UNIFORM, key, (self.low + self.high) / 2, 0, self.low, self.high)


def _distribution(kind: int, key: int, *numbers: float) -> random.Distribution:
    return random.Distribution(np.int32(kind), np.uint64(key), *map(np.float64, numbers))
