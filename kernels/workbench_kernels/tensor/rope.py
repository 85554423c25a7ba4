"""Rotary position embedding: x and out [B, heads, T, d] with any strides, table [positions, 2, d/2] (cos, sin).

    first, second = np.split(x, 2, axis=-1)
    cos, sin = table[start : start + T, 0], sign * table[start : start + T, 1]      # sign is -1 in the backward pass
    out = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

On a GPU a thread owns `vector` pairs. A block's x axis goes along a row, and its y axis over the heads, which thus
share their angles in the L1 cache. Each thread reads its pairs before it writes them, so out may be x.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, In
from workbench_kernels.tensor.attention.heads import HeadsIn, HeadsOut, T, row_start
from workbench_kernels.tensor.cpu_views import cpu_loop_for_views


def rotate(
    x: HeadsIn[T],
    out: HeadsOut[T],
    table: In[np.float32],
    start: int,
    sign: np.float32,
    vector: Const[int],
) -> None:
    """Rows must be contiguous, and each half of a row aligned to `vector` elements."""
    batch, heads, length, width = x.shape
    token = cuda.blockIdx.x * cuda.blockDim.z + cuda.threadIdx.z
    if token >= batch * length:
        return
    b = np.int64(np.uint64(token) // np.uint64(length))
    t, half = token - b * length, width >> 1
    low, high = cuda.local.array(vector, np.float32), cuda.local.array(vector, np.float32)
    j = cuda.threadIdx.x * vector
    while j < half:
        cos = ptx.load_floats(table, (start + t) * width + j, vector)
        sin = ptx.load_floats(table, (start + t) * width + half + j, vector)
        h = np.int64(cuda.threadIdx.y)
        while h < heads:
            source, target = row_start(x, b, h, t) + j, row_start(out, b, h, t) + j
            first, second = ptx.load_floats(x, source, vector), ptx.load_floats(x, source + half, vector)
            for i in ptx.unrolled(vector):
                low[i] = first[i] * cos[i] - second[i] * (sign * sin[i])
                high[i] = second[i] * cos[i] + first[i] * (sign * sin[i])
            ptx.store_floats(out, target, ptx.take(low, 0, vector))
            ptx.store_floats(out, target + half, ptx.take(high, 0, vector))
            h += cuda.blockDim.y
        j += cuda.blockDim.x * vector


@cpu_loop_for_views("out")
def rotate_on_cpu(
    first_token: int, stop: int, x: np.ndarray, out: np.ndarray, table: np.ndarray, start: int, sign: np.float32
) -> None:
    _, heads, length, width = x.shape
    half = width // 2
    for token in range(first_token, stop):
        b, t = divmod(token, length)
        for h in range(heads):
            for j in range(half):
                cos, sin = table[start + t, 0, j], sign * table[start + t, 1, j]
                first, second = x[b, h, t, j], x[b, h, t, half + j]
                out[b, h, t, j] = first * cos - second * sin
                out[b, h, t, half + j] = second * cos + first * sin
