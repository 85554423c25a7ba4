"""QK-norm and RoPE in one pass: x and out [B, heads, T, d] with any strides, weight [d], table [positions, 2, d/2].

    out = rope(rmsnorm(x, weight))
    dx, dweight = rmsnorm_backward(rope_backward(d_out), x, weight)

A row belongs to the `blockDim.x` threads of one y, which are a part of a warp. A thread owns a pack in the row's first
half and the pack that it pairs with, and reads both before it writes them, so a result may replace an input. Rows are
numbered token by token, so that a block's heads share their angles in the L1 cache.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import subwarp_sum
from workbench_kernels.params import Array, Float32, In, Index, Out, Registers
from workbench_kernels.tensor.attention.heads import Heads, HeadsIn, HeadsOut, T, quotient, row_start

W = TypeVar("W")
Place = tuple[Index, Index, Index]  # a sequence, a head and a position

THREADS = 256
_WORDS, _MOST_VALUES = 8, 16  # in two packs; a 16-bit type has the most
_BLOCK_VALUES = THREADS * _MOST_VALUES
_ZERO = np.float32(0)


def rmsnorm_rope(
    x: HeadsIn[T], weight: In[W], table: In[np.float32], out: HeadsOut[T], start: int, eps: np.float32
) -> None:
    vector = ptx.vector_length(x)
    xs, ws = cuda.local.array(_MOST_VALUES, np.float32), cuda.local.array(_MOST_VALUES, np.float32)
    place, is_busy = _locate(x, cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y)
    _load(x, row_start(x, *place), x, is_busy, xs)
    _load(weight, 0, x, is_busy, ws)
    c = ptx.reciprocal_root(_mean_product(xs, xs, x) + eps)
    if is_busy:
        for i in ptx.unrolled(2 * vector):
            xs[i] = xs[i] * c * ws[i]
        _rotate(xs, table, start + place[2], np.float32(1), x)
        _store(out, row_start(out, *place), x, xs)


def rmsnorm_rope_backward(
    d_out: HeadsIn[T],
    x: HeadsIn[T],
    weight: In[W],
    table: In[np.float32],
    dx: HeadsOut[T],
    dw_parts: Out[np.float32],
    start: int,
    eps: np.float32,
) -> None:
    """Each block works through many rows, and leaves its part of the weight's gradient in a row of `dw_parts`."""
    vector, (batch, heads, length, width) = ptx.vector_length(x), x.shape
    xs, gs = cuda.local.array(_MOST_VALUES, np.float32), cuda.local.array(_MOST_VALUES, np.float32)
    ws, dws = cuda.local.array(_MOST_VALUES, np.float32), cuda.local.array(_MOST_VALUES, np.float32)
    _load(weight, 0, x, _has_columns(x), ws)
    for i in ptx.unrolled(2 * vector):
        dws[i] = _ZERO
    x_words, d_words = cuda.local.array(_WORDS, np.uint32), cuda.local.array(_WORDS, np.uint32)
    first_row, stride = cuda.blockIdx.x * cuda.blockDim.y, cuda.gridDim.x * cuda.blockDim.y
    coming = _fetch(x, d_out, first_row + cuda.threadIdx.y, x_words, d_words)
    for first in range(first_row, batch * heads * length, stride):
        place, is_busy = coming
        _unpack(x_words, x, xs)
        _unpack(d_words, x, gs)
        coming = _fetch(x, d_out, first + stride + cuda.threadIdx.y, x_words, d_words)
        if is_busy:
            _rotate(gs, table, start + place[2], np.float32(-1), x)
        c = ptx.reciprocal_root(_mean_product(xs, xs, x) + eps)
        for i in ptx.unrolled(2 * vector):
            xs[i] = xs[i] * c if is_busy else _ZERO
            dws[i] += gs[i] * xs[i]
            gs[i] *= ws[i]
        mean = _mean_product(gs, xs, x)
        if is_busy:
            for i in ptx.unrolled(2 * vector):
                gs[i] = c * (gs[i] - xs[i] * mean)
            _store(dx, row_start(dx, *place), x, gs)

    shared = cuda.shared.array(_BLOCK_VALUES, np.float32, alignment=16)
    if _has_columns(x):
        _store(shared, cuda.threadIdx.y * width, x, dws)
    cuda.syncthreads()
    for column in range(cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x, width, THREADS):
        total = _ZERO
        for y in range(cuda.blockDim.y):
            total += shared[y * width + column]
        dw_parts[cuda.blockIdx.x, column] = total


def _has_columns(x: Heads) -> bool:
    """A row's threads are a power of two, so some may be spare. They must still take part in its sums."""
    return 2 * cuda.threadIdx.x * ptx.vector_length(x) < x.shape[3]


def _locate(x: Heads, row: Index) -> tuple[Place, bool]:
    """Where a row is, and whether this thread has any of it."""
    batch, heads, length, _ = x.shape
    token = quotient(row, heads)
    b = quotient(token, length)
    return (b, row - token * heads, token - b * length), (b < batch) & _has_columns(x)


def _load(array: Array, start: Index, x: Heads, is_busy: bool, values: Registers) -> None:
    """This thread's two packs of the row at `start`, or zeros."""
    vector = ptx.vector_length(x)
    for i in ptx.unrolled(2 * vector):
        values[i] = _ZERO
    if is_busy:
        first = start + cuda.threadIdx.x * vector
        low, high = ptx.load_floats(array, first, vector), ptx.load_floats(array, first + (x.shape[3] >> 1), vector)
        for i in ptx.unrolled(vector):
            values[i], values[vector + i] = low[i], high[i]


def _fetch(x: Heads, d_out: Heads, row: Index, x_words: Registers, d_words: Registers) -> tuple[Place, bool]:
    """Like `_locate`, and asks for both arrays' packs, or gives zeros. They arrive while the row before is used."""
    place, is_busy = _locate(x, row)
    for i in ptx.unrolled(_WORDS):
        x_words[i] = d_words[i] = 0
    if is_busy:
        for half in ptx.unrolled(2):
            column = cuda.threadIdx.x * ptx.vector_length(x) + half * (x.shape[3] >> 1)
            of_x = ptx.load_words(x, row_start(x, *place) + column, 4)
            of_d = ptx.load_words(d_out, row_start(d_out, *place) + column, 4)
            for i in ptx.unrolled(4):
                x_words[4 * half + i], d_words[4 * half + i] = of_x[i], of_d[i]
    return place, is_busy


def _unpack(words: Registers, x: Heads, values: Registers) -> None:
    floats = ptx.unpack(x, ptx.take(words, 0, _WORDS))
    for i in ptx.unrolled(len(floats)):
        values[i] = floats[i]


def _store(array: Array, start: Index, x: Heads, values: Registers) -> None:
    vector = ptx.vector_length(x)
    first = start + cuda.threadIdx.x * vector
    ptx.store_floats(array, first, ptx.take(values, 0, vector))
    ptx.store_floats(array, first + (x.shape[3] >> 1), ptx.take(values, vector, vector))


def _mean_product(a: Registers, b: Registers, x: Heads) -> Float32:
    total = _ZERO
    for i in ptx.unrolled(2 * ptx.vector_length(x)):
        total += a[i] * b[i]
    return subwarp_sum(total, cuda.blockDim.x) * ptx.reciprocal(np.uint32(x.shape[3]))


def _rotate(values: Registers, table: Array, position: Index, sign: Float32, x: Heads) -> None:
    vector, width = ptx.vector_length(x), x.shape[3]
    first = position * width + cuda.threadIdx.x * vector
    cos, sin = ptx.load_floats(table, first, vector), ptx.load_floats(table, first + (width >> 1), vector)
    for i in ptx.unrolled(vector):
        low, high = values[i], values[vector + i]
        values[i] = low * cos[i] - high * (sign * sin[i])
        values[vector + i] = high * cos[i] + low * (sign * sin[i])
