"""Matrix-vector products of one decoding step, each fused with what comes before and after it.

Activations are float32 [B, width], one row for each sequence. Weights are [outputs, width] in the model's type, and
width is a multiple of 8. The grid is (B, blocks): a warp takes one sequence and two rows of the weights, chosen so that
what follows needs no other warp: the two halves of a rotation, or a gate and its partner. A lane reads 8 columns at a
time. Each warp works out RMSNorm's sum of squares for itself on the way, so there is no barrier and no shared memory.

A step is some 150 kernels of a microsecond's work each, so latency is all that matters. Each kernel therefore starts
while earlier ones still run, and fetches its weights into L2 before it waits for its input.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import WARP, warp_sum
from workbench_kernels.params import Const, In, InOut, Out

F = TypeVar("F")

VECTOR = 8
WARPS = 4
LINE_BYTES = 128
LOG2_E = math.log2(math.e)

prefetch = ptx.instruction("prefetch.global.L2 [$0];", takes="u64")


def _lane() -> Any:
    return np.uint32(cuda.threadIdx.x & 31)


def _pair() -> Any:
    return np.uint32(cuda.blockIdx.y * WARPS + (cuda.threadIdx.x >> 5))


def _await_input(weights: Any, first: Any, second: Any, width: Any) -> None:
    ptx.release_next_kernel()
    line = LINE_BYTES // ptx.item_bytes(weights)
    for step in ptx.unrolled((width + WARP * line - 1) // (WARP * line)):
        column = (step * WARP + _lane()) * line
        if column < width:
            prefetch(ptx.address(weights, first * width + column))
            prefetch(ptx.address(weights, second * width + column))
    ptx.await_previous_kernel()


def _products(x: Any, gain: Any, weights: Any, first: Any, second: Any, width: Any) -> Any:
    """This sequence's x * gain against two rows of the weights, and its sum of squares."""
    one = two = squares = np.float32(0)
    for step in ptx.unrolled((width + WARP * VECTOR - 1) // (WARP * VECTOR)):
        # Lanes past the end read column 0 and drop it: a branch would make each step's loads wait for the last.
        wanted = (step * WARP + _lane()) * VECTOR
        inside = (step + 1) * WARP * VECTOR <= width or wanted < width
        column = wanted if inside else 0
        values = ptx.load_floats(x, cuda.blockIdx.x * width + column, VECTOR)
        upper = ptx.load_floats(weights, first * width + column, VECTOR)
        lower = ptx.load_floats(weights, second * width + column, VECTOR)
        if gain is not None:
            gains = ptx.load_floats(gain, column, VECTOR)
        for i in ptx.unrolled(VECTOR):
            value = values[i] if inside else np.float32(0)
            if gain is not None:
                squares += value * value
                value *= gains[i]
            one += value * upper[i]
            two += value * lower[i]
    return warp_sum(one), warp_sum(two), squares


def _normalised_products(x: Any, gain: Any, eps: Any, weights: Any, first: Any, second: Any, width: Any) -> Any:
    one, two, squares = _products(x, gain, weights, first, second, width)
    scale = ptx.reciprocal(math.sqrt(warp_sum(squares) * np.float32(1 / width) + eps))
    return one * scale, two * scale


def project_qkv(
    x: In[np.float32],
    gain: In[F],
    eps: np.float32,
    weights: In[F],
    rotations: In[np.float32],
    positions: In[np.int32],
    queries: Out[np.float32],
    keys: InOut[F],
    values: InOut[F],
    width: Const[int],
    head_width: Const[int],
) -> None:
    """RMSNorm, the query, key and value projections, and RoPE. Keys and values go into the cache.

    rotations is [positions, 2, d/2], queries [B, H, d], and keys and values [B, G, capacity, d].
    """
    half = head_width // 2
    head, element = np.int64(_pair() // np.uint32(half)), np.int64(_pair() % np.uint32(half))
    heads, groups, capacity = queries.shape[1], keys.shape[1], keys.shape[2]
    if head >= heads + 2 * groups:
        return
    first = head * head_width + element
    _await_input(weights, first, first + half, width)
    sequence = cuda.blockIdx.x
    position = positions[sequence]
    cos = ptx.load_floats(rotations, position * head_width + element, 1)[0]
    sin = ptx.load_floats(rotations, position * head_width + element + half, 1)[0]
    one, two = _normalised_products(x, gain, eps, weights, first, first + half, width)
    if _lane() != 0:
        return
    if head < heads + groups:
        one, two = one * cos - two * sin, two * cos + one * sin
    if head < heads:
        queries[sequence, head, element] = one
        queries[sequence, head, element + half] = two
        return
    is_key = head < heads + groups
    cache = keys if is_key else values
    group = head - heads if is_key else head - heads - groups
    slot = ((sequence * groups + group) * capacity + position) * head_width + element
    ptx.store_floats(cache, slot, (one,))
    ptx.store_floats(cache, slot + half, (two,))


def add_projection(h: In[np.float32], weights: In[F], x: InOut[np.float32], width: Const[int]) -> None:
    """x += h @ weights.T: attention's output projection, and the MLP's."""
    first = 2 * np.int64(_pair())
    if first >= x.shape[1]:
        return
    _await_input(weights, first, first + 1, width)
    slot = cuda.blockIdx.x * x.shape[1] + first
    residual = ptx.load_floats(x, slot, 2)
    one, two, _ = _products(h, None, weights, first, first + 1, width)
    if _lane() == 0:
        ptx.store_floats(x, slot, (residual[0] + one, residual[1] + two))


def project_swiglu(
    x: In[np.float32], gain: In[F], eps: np.float32, weights: In[F], h: Out[np.float32], width: Const[int]
) -> None:
    """RMSNorm, the gate and up projections (the two halves of the weights), and SwiGLU."""
    unit, units = np.int64(_pair()), h.shape[1]
    if unit >= units:
        return
    _await_input(weights, unit, units + unit, width)
    gate, up = _normalised_products(x, gain, eps, weights, unit, units + unit, width)
    if _lane() == 0:
        h[cuda.blockIdx.x, unit] = gate * up * ptx.reciprocal(np.float32(1) + ptx.exp2(gate * np.float32(-LOG2_E)))


def project_logits(
    x: In[np.float32], gain: In[F], eps: np.float32, weights: In[F], logits: Out[np.float32], width: Const[int]
) -> None:
    """The last RMSNorm and the output projection. With an odd vocabulary the last warp takes one row twice."""
    first, vocabulary = 2 * np.int64(_pair()), logits.shape[1]
    if first >= vocabulary:
        return
    second = min(first + 1, vocabulary - 1)
    _await_input(weights, first, second, width)
    one, two = _normalised_products(x, gain, eps, weights, first, second, width)
    if _lane() == 0:
        logits[cuda.blockIdx.x, first] = one
        logits[cuda.blockIdx.x, second] = two
