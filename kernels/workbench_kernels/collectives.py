"""Float32 sums and maxima over a warp or a block. Every thread must take part, and every thread gets the result."""

from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx

WARP = 32


def warp_sum(value: Any) -> Any:
    total = np.float32(value)
    for step in ptx.unrolled(5):
        total += ptx.shuffle_xor(total, 16 >> step)
    return total


def warp_max(value: Any) -> Any:
    """The largest value that is not NaN."""
    largest = np.float32(value)
    for step in ptx.unrolled(5):
        largest = ptx.maximum(largest, ptx.shuffle_xor(largest, 16 >> step))
    return largest


def sum_over_lanes(value: Any, nearest: Any, stop: Any) -> Any:
    """The sum over the lanes whose numbers differ only in the bits from `nearest` up to, but without, `stop`."""
    for step in ptx.unrolled(5):
        if nearest <= 1 << step < stop:
            value += ptx.shuffle_xor(value, 1 << step)
    return value


def _one_from_each_warp(value: Any, neutral: Any) -> Any:
    partials = cuda.shared.array(WARP, np.float32)
    lane = cuda.threadIdx.x & 31
    if lane == 0:
        partials[cuda.threadIdx.x >> 5] = value
    cuda.syncthreads()
    mine = partials[lane] if lane < cuda.blockDim.x >> 5 else neutral
    # The next reduction uses the same array.
    cuda.syncthreads()
    return mine


def block_sum(value: Any) -> Any:
    """For one-dimensional blocks of whole warps."""
    return warp_sum(_one_from_each_warp(warp_sum(value), np.float32(0)))


def block_max(value: Any) -> Any:
    """For one-dimensional blocks of whole warps."""
    return warp_max(_one_from_each_warp(warp_max(value), np.float32(-np.inf)))
