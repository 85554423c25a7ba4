"""Drawing synapses from their numbers: a GPU thread, or a turn of a CPU loop, for each.

Synapse i of a projection is a function of i and a key. So a projection is drawn piece by piece on the device that
needs it, is the same on every device, and can be drawn again instead of being stored.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import cpu
from workbench_kernels.params import Array, Count, In, Index, Out
from workbench_kernels.spiking import random
from workbench_kernels.spiking.random import Distribution

Float = TypeVar("Float", np.float32, np.float64)

ALL_TO_ALL, FIXED_TOTAL, FIXED_OUT_DEGREE, FIXED_IN_DEGREE, LISTED_OUT_DEGREES = range(5)
# 0.15 / 0.1 is 1.4999999999999998, and must round up as 1.5 does.
HALF_STEP = 0.5 + 1e-9


class Wiring(NamedTuple):
    """Each synapse has an *owner*, which is its source except with a fixed in-degree, and a partner."""

    kind: np.int32
    key: np.uint64
    owners: np.int64
    choices: np.int64  # how many partners an owner may have
    degree: np.int64
    skips_self: np.bool_
    owner_ends: In[np.int64]  # for listed degrees, their running sum


def _owner_of(ends: Array, i: Index) -> Index:
    low, high = 0, ends.size - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if i < ends[middle] else (middle + 1, high)
    return low


def _pair(wiring: Wiring, i: Index) -> tuple[Index, Index]:
    if wiring.kind == FIXED_TOTAL:
        owner, partner = (
            random.below(wiring.key, 2 * i, wiring.owners),
            random.below(wiring.key, 2 * i + 1, wiring.choices),
        )
    elif wiring.kind == ALL_TO_ALL:
        owner, partner = i // wiring.choices, i % wiring.choices
    else:
        if wiring.kind == LISTED_OUT_DEGREES:
            owner = _owner_of(wiring.owner_ends, i)
            rank = i - (wiring.owner_ends[owner - 1] if owner else 0)
        else:
            owner, rank = i // wiring.degree, i % wiring.degree
        partner = random.shuffled(random.bits(wiring.key, owner), rank, wiring.choices)
    if wiring.skips_self and partner >= owner:
        partner += 1
    return (partner, owner) if wiring.kind == FIXED_IN_DEGREE else (owner, partner)


def _value(distribution: Distribution, i: Index, step: float) -> float:
    """With a `step`, as a whole number of those."""
    value = random.sample(distribution, i)
    return float(math.floor(min(max(value / step, -1e9), 1e9) + HALF_STEP)) if step else value


def draw_pairs(wiring: Wiring, first: np.int64, sources: Out[np.int32], targets: Out[np.int32]) -> None:
    i = cuda.grid(1)
    if i < sources.size:
        sources[i], targets[i] = _pair(wiring, first + i)


def draw_values(distribution: Distribution, first: np.int64, step: np.float64, values: Out[Float]) -> None:
    i = cuda.grid(1)
    if i < values.size:
        values[i] = _value(distribution, first + i, step)


@cpu.compiled(boundscheck=False)
def draw_pairs_on_cpu(wiring: Wiring, first: Count, sources: np.ndarray, targets: np.ndarray) -> None:
    for i in range(sources.size):
        sources[i], targets[i] = _pair(wiring, first + i)


@cpu.compiled(boundscheck=False)
def draw_values_on_cpu(distribution: Distribution, first: Count, step: float, values: np.ndarray) -> None:
    for i in range(values.size):
        values[i] = _value(distribution, first + i, step)
