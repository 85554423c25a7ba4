"""Dropout of a flat array.

    y = np.where(random_words < rate * 2**32, 0, x / (1 - rate))

A thread owns `vector` neighbouring elements.

Element i is dropped when word i % 4 of Philox(seed, counter, i // 4) is under a threshold, so the mask is the same on
every device and for every type, and need not be stored.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, In, Out
from workbench_kernels.tensor.cpu_math import STRIP, cpu_loop
from workbench_kernels.tensor.philox import philox

T = TypeVar("T")
Counter = TypeVar("Counter")


def dropout(
    x: In[T],
    y: Out[T],
    live_counter: In[Counter] | None,
    counter: np.uint64,
    seed: np.uint64,
    threshold: np.uint32,
    factor: np.float32,
    first: int,
    vector: Const[int],
) -> None:
    """x[0] is element `first` of the whole array, which is a multiple of `vector`."""
    position = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * vector
    if position >= x.size:
        return
    xs, ys = ptx.load_floats(x, position, vector), cuda.local.array(vector, np.float32)
    draw = counter
    if live_counter is not None:
        draw = np.uint64(live_counter[0])
    for four in ptx.unrolled((vector + 3) // 4):
        words = philox(seed, draw, (first + position >> 2) + four)
        for i in ptx.unrolled(min(vector, 4)):
            word = words[i if vector >= 4 else (first + position + i) & 3]
            ys[4 * four + i] = np.float32(0) if word < threshold else xs[4 * four + i] * factor
    ptx.store_floats(y, position, ptx.take(ys, 0, vector))


@cpu_loop
def dropout_on_cpu(
    x: np.ndarray,
    y: np.ndarray,
    counter: np.uint64,
    seed: np.uint64,
    threshold: np.uint32,
    factor: np.float32,
    first: int,
) -> None:
    """`first` is a multiple of 4."""
    words = np.empty(STRIP, np.uint32)
    for start in range(0, len(x), STRIP):
        xs, ys = x[start : start + STRIP], y[start : start + STRIP]
        for four in range((len(xs) + 3) // 4):
            bits = philox(seed, counter, (first + start) // 4 + four)
            words[4 * four], words[4 * four + 1], words[4 * four + 2], words[4 * four + 3] = bits
        for j in range(len(xs)):
            ys[j] = np.float32(0) if words[j] < threshold else xs[j] * factor
