"""The L2 norm of flat arrays, and scaling them down to a limit.

    norm = np.sqrt(sum((x * x).sum() for x in arrays))
    x *= min(1, limit / (norm + 1e-6))

The grid strides over an array, a pack of 16 bytes per thread at a time, and each block leaves one partial sum. A single
block then adds those up, so the order of the sum is fixed.
"""

import math
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import block_sum
from workbench_kernels.params import Const, Float32, In, InOut, Out
from workbench_kernels.tensor.cpu_math import cpu_sum

T = TypeVar("T")


def clip_factor(norm: Float32, limit: Float32) -> Float32:
    """NaN for a norm that is NaN, as in PyTorch."""
    factor = limit / (norm + np.float32(1e-6))
    return np.float32(1) if factor > np.float32(1) else factor


def add_squares(x: In[T], parts: Out[np.float32]) -> None:
    vector = ptx.vector_length(x)
    thread, packs = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x, x.size // vector
    # A sum for each element of a pack keeps the sums short.
    sums = cuda.local.array(vector, np.float32)
    for i in ptx.unrolled(vector):
        sums[i] = 0
    for pack in range(thread, packs, cuda.gridDim.x * cuda.blockDim.x):
        xs = ptx.load_floats(x, pack * vector, vector)
        for i in ptx.unrolled(vector):
            sums[i] += xs[i] * xs[i]
    total = np.float32(0)
    if packs * vector + thread < x.size:
        last = ptx.load_floats(x, packs * vector + thread, 1)[0]
        total = last * last
    for i in ptx.unrolled(vector):
        total += sums[i]
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        parts[cuda.blockIdx.x] = total


def root_of_sum(parts: In[np.float32], norm: Out[np.float32]) -> None:
    total = np.float32(0)
    for i in range(cuda.threadIdx.x, parts.size, cuda.blockDim.x):
        total += parts[i]
    total = block_sum(total)
    if cuda.threadIdx.x == 0:
        norm[0] = math.sqrt(total)


def clip(x: InOut[T], norm: In[np.float32], limit: np.float32, vector: Const[int]) -> None:
    """A thread takes `vector` elements, and touches none when the norm is within the limit."""
    position = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * vector
    factor = clip_factor(norm[0], limit)
    if position < x.size and factor != np.float32(1):
        xs, ys = ptx.load_floats(x, position, vector), cuda.local.array(vector, np.float32)
        for i in ptx.unrolled(vector):
            ys[i] = xs[i] * factor
        ptx.store_floats(x, position, ptx.take(ys, 0, vector))


@cpu_sum
def add_squares_on_cpu(x: np.ndarray) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j] * x[j]
    return total


def clip_on_cpu(x: np.ndarray, norm: np.ndarray, limit: np.float32) -> None:
    if (factor := clip_factor(norm[0], limit)) != 1:
        x *= factor
