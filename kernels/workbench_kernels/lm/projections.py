"""Matrix-vector products of one decoding step, each fused with what comes before and after it:

    project:         out = rmsnorm(x) @ weights.T + bias
    project_gated:   out = activation(gate) * up,  where gate, up = split(rmsnorm(x) @ weights.T + bias)
    add_projection:  x += h @ weights.T + bias

Activations are float32 [B, width]. Weights are [outputs, width] in the model's type, and width is a multiple of 8. The
grid is (B, blocks): a warp owns one sequence and two rows of the weights, and a lane reads 8 columns at a time. Each
warp works out RMSNorm's sum of squares for itself on the way, so there is no barrier and no shared memory.

A step is some 150 kernels of a microsecond's work each, so latency is all that matters. Each kernel therefore starts
while earlier ones still run, and fetches its weights into L2 before it waits for its input.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.params import Array, Const, Count, Float32, In, Index, InOut, Out

F = TypeVar("F")
Rows = tuple[Index, Index]
Pair = tuple[Float32, Float32]

VECTOR = 8
WARPS = 4
LINE_BYTES = 128
LOG2_E = math.log2(math.e)


def _lane() -> Index:
    return np.uint32(cuda.threadIdx.x & 31)


def _warp_in_grid() -> Index:
    return np.int64(np.uint32(cuda.blockIdx.y * WARPS + (cuda.threadIdx.x >> 5)))


def _await_input(weights: Array, rows: Rows, width: Count) -> None:
    ptx.release_next_kernel()
    line = LINE_BYTES // ptx.item_bytes(weights)
    for step in ptx.unrolled(ceil_div(width, WARP * line)):
        column = (step * WARP + _lane()) * line
        if column < width:
            ptx.prefetch(ptx.address(weights, rows[0] * width + column))
            ptx.prefetch(ptx.address(weights, rows[1] * width + column))
    ptx.await_previous_kernel()


def _biases(bias: Array | None, rows: Rows) -> Pair:
    if bias is None:
        return np.float32(0), np.float32(0)
    return ptx.load_floats(bias, rows[0], 1)[0], ptx.load_floats(bias, rows[1], 1)[0]


def _products(
    x: Array, gain: Array | None, eps: Float32, weights: Array, bias: Array | None, rows: Rows, width: Count
) -> Pair:
    """This sequence's x, after RMSNorm if there is a gain, times two rows of the weights."""
    added = _biases(bias, rows)
    first = second = squares = np.float32(0)
    for step in ptx.unrolled(ceil_div(width, WARP * VECTOR)):
        # Lanes past the end read column 0 and drop it: a branch would make each step's loads wait for the last.
        wanted = (step * WARP + _lane()) * VECTOR
        inside = (step + 1) * WARP * VECTOR <= width or wanted < width
        column = wanted if inside else 0
        values = ptx.load_floats(x, cuda.blockIdx.x * width + column, VECTOR)
        upper = ptx.load_floats(weights, rows[0] * width + column, VECTOR)
        lower = ptx.load_floats(weights, rows[1] * width + column, VECTOR)
        if gain is not None:
            gains = ptx.load_floats(gain, column, VECTOR)
        for i in ptx.unrolled(VECTOR):
            value = values[i] if inside else np.float32(0)
            if gain is not None:
                squares += value * value
                value *= gains[i]
            first += value * upper[i]
            second += value * lower[i]
    scale = np.float32(1)
    if gain is not None:
        scale = ptx.reciprocal_root(warp_sum(squares) * np.float32(1 / width) + eps)
    return warp_sum(first) * scale + added[0], warp_sum(second) * scale + added[1]


def project(
    x: In[np.float32],
    gain: In[F],
    eps: np.float32,
    weights: In[F],
    bias: In[F] | None,
    out: Out[np.float32],
    width: Const[int],
) -> None:
    """With an odd number of outputs, the last warp takes one row twice."""
    row, outputs = 2 * _warp_in_grid(), out.shape[1]
    if row >= outputs:
        return
    rows = row, min(row + 1, outputs - 1)
    _await_input(weights, rows, width)
    products = _products(x, gain, eps, weights, bias, rows, width)
    if _lane() == 0:
        out[cuda.blockIdx.x, rows[0]], out[cuda.blockIdx.x, rows[1]] = products


def gated_kernel(activation: Callable[[float], float]) -> Callable[..., None]:
    def project_gated(
        x: In[np.float32],
        gain: In[F],
        eps: np.float32,
        weights: In[F],
        bias: In[F] | None,
        out: Out[np.float32],
        width: Const[int],
    ) -> None:
        """A warp's rows are a gate and its partner."""
        unit, units = _warp_in_grid(), out.shape[1]
        if unit >= units:
            return
        _await_input(weights, (unit, units + unit), width)
        gate, up = _products(x, gain, eps, weights, bias, (unit, units + unit), width)
        if _lane() == 0:
            out[cuda.blockIdx.x, unit] = activation(gate) * up

    return project_gated


def add_projection(
    h: In[np.float32], weights: In[F], bias: In[F] | None, x: InOut[np.float32], width: Const[int]
) -> None:
    row = 2 * _warp_in_grid()
    if row >= x.shape[1]:
        return
    _await_input(weights, (row, row + 1), width)
    at = cuda.blockIdx.x * x.shape[1] + row
    residual = ptx.load_floats(x, at, 2)
    first, second = _products(h, None, np.float32(0), weights, bias, (row, row + 1), width)
    if _lane() == 0:
        ptx.store_floats(x, at, (residual[0] + first, residual[1] + second))
