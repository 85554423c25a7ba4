"""Causal attention in plain float32 arithmetic, forward and backward, for any head width and float type.

The method and the shapes are those of `attention.py` and `attention_backward.py`. A block of 16 x 16 threads owns
TILE rows, and the TILE columns of their result that blockIdx.y picks; a thread keeps 4 x 4 entries of each product.
Wider heads thus repeat the scores for each TILE columns, and need no more registers or shared memory.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import sum_over_lanes
from workbench_kernels.params import In, Out
from workbench_kernels.tensor.attention_rows import HeadsIn, HeadsOut, T, block_place, quotient, row_start

TILE, THREADS = 64, 256
_PITCH = TILE + 4
_TILE_FLOATS = TILE * _PITCH
_ENTRIES = (4, 4)


def _row(i: Any) -> Any:
    return 4 * (cuda.threadIdx.x >> 4) + i


def _other_row(j: Any) -> Any:
    """The streamed row of scores[:, j]. Neighbouring threads take neighbouring rows, and so different banks."""
    return (cuda.threadIdx.x & 15) + 16 * j


def _tiles() -> Any:
    return cuda.shared.array(_TILE_FLOATS, np.float32, alignment=16), cuda.shared.array(
        _TILE_FLOATS, np.float32, alignment=16
    )


def _clear(entries: Any) -> None:
    for i in ptx.unrolled(4):
        for j in ptx.unrolled(4):
            entries[i, j] = 0


def _sum_along_row(value: Any) -> Any:
    return sum_over_lanes(value, 1, 16)


def _stage(tile: Any, rows: Any, first_column: Any) -> None:
    """Copy a square of `rows`, which are (array, b, head, first row), with zeros past the array's edges."""
    array, b, head, first = rows
    row, column = cuda.threadIdx.x >> 6, cuda.threadIdx.x & (TILE - 1)
    index, step = row_start(array, b, head, first + row) + first_column + column, row_start(array, 0, 0, 4)
    left = np.int32(array.shape[2] - first - row if first_column + column < array.shape[3] else 0)
    for i in ptx.unrolled(TILE // 4):
        value = ptx.load_floats(array, index, 1)[0] if 4 * i < left else np.float32(0)
        ptx.store_floats(tile, (row + 4 * i) * _PITCH + column, (value,))
        index += step


def _dot_products(scores: Any, owned: Any, streamed: Any) -> None:
    left, right = _tiles()
    _clear(scores)
    for chunk in ptx.rolled((owned[0].shape[3] + TILE - 1) // TILE):
        cuda.syncthreads()
        _stage(left, owned, chunk * TILE)
        _stage(right, streamed, chunk * TILE)
        cuda.syncthreads()
        for piece in ptx.rolled(TILE // 4):
            for j in ptx.unrolled(4):
                other = ptx.load_floats(right, _other_row(j) * _PITCH + 4 * piece, 4)
                for i in ptx.unrolled(4):
                    own = ptx.load_floats(left, _row(i) * _PITCH + 4 * piece, 4)
                    for c in ptx.unrolled(4):
                        scores[i, j] += own[c] * other[c]


def _add_weighted_rows(sums: Any, weights: Any, streamed: Any) -> None:
    left, right = _tiles()
    cuda.syncthreads()
    for i in ptx.unrolled(4):
        for j in ptx.unrolled(4):
            ptx.store_floats(left, _row(i) * _PITCH + _other_row(j), (weights[i, j],))
    _stage(right, streamed, cuda.blockIdx.y * TILE)
    cuda.syncthreads()
    for piece in ptx.rolled(TILE // 4):
        for c in ptx.unrolled(4):
            other = ptx.load_floats(right, (4 * piece + c) * _PITCH + 4 * (cuda.threadIdx.x & 15), 4)
            for i in ptx.unrolled(4):
                weight = ptx.load_floats(left, _row(i) * _PITCH + 4 * piece, 4)[c]
                for j in ptx.unrolled(4):
                    sums[i, j] += weight * other[j]


def _store(sums: Any, factor: Any, array: Any, b: Any, head: Any, first: Any) -> None:
    column = cuda.blockIdx.y * TILE + 4 * (cuda.threadIdx.x & 15)
    for i in ptx.unrolled(4):
        start = row_start(array, b, head, first + _row(i)) + column
        for j in ptx.unrolled(4):
            if first + _row(i) < array.shape[2] and column + j < array.shape[3]:
                ptx.store_floats(array, start + j, (sums[i, j] * factor,))


# Never fused with the subtraction that follows, so that all three kernels see the same scores.
_scaled = ptx.instruction("mul.rn.f32 $0, $1, $2;", "f32", "f32 f32")


def attend(
    q: HeadsIn[T], k: HeadsIn[T], v: HeadsIn[T], out: HeadsOut[T], log_sum_exp: Out[np.float32], scale: np.float32
) -> None:
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    b, h, number = block_place(q)
    first, group = ((queries - 1) // TILE - number) * TILE, quotient(h, quotient(heads, k.shape[1]))
    position = first + keys - queries
    sums, scores = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    largest, total = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
    _clear(sums)
    for i in ptx.unrolled(4):
        largest[i], total[i] = -np.inf, 0
    for key in range(0, min(keys, position + TILE), TILE):
        _dot_products(scores, (q, b, h, first), (k, b, group, key))
        for i in ptx.unrolled(4):
            top = largest[i]
            for j in ptx.unrolled(4):
                is_seen = np.int32(_other_row(j) - _row(i)) <= np.int32(position - key)
                scores[i, j] = _scaled(scores[i, j], scale) if is_seen else np.float32(-np.inf)
                top = ptx.maximum(top, scores[i, j])
            for step in ptx.unrolled(4):
                top = ptx.maximum(top, ptx.shuffle_xor(top, 1 << step))
            shift = top if top > np.float32(-np.inf) else np.float32(0)
            fade = math.exp(largest[i] - shift)
            largest[i], total[i] = top, total[i] * fade
            for j in ptx.unrolled(4):
                sums[i, j] *= fade
                scores[i, j] = math.exp(scores[i, j] - shift)
                total[i] += scores[i, j]
        _add_weighted_rows(sums, scores, (v, b, group, key))
    for i in ptx.unrolled(4):
        whole = _sum_along_row(total[i])
        for j in ptx.unrolled(4):
            sums[i, j] *= ptx.reciprocal(whole)
        if log_sum_exp.size and first + _row(i) < queries and _other_row(0) == 0 and cuda.blockIdx.y == 0:
            ptx.store_floats(log_sum_exp, (b * heads + h) * queries + first + _row(i), (largest[i] + math.log(whole),))
    _store(sums, np.float32(1), out, b, h, first)


def query_gradient(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_delta: Out[np.float32],
    dq: HeadsOut[T],
    scale: np.float32,
) -> None:
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    b, h, number = block_place(q)
    first, group = ((queries - 1) // TILE - number) * TILE, quotient(h, quotient(heads, k.shape[1]))
    position = first + keys - queries
    shift, delta = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
    for i in ptx.unrolled(4):
        query, part = min(first + _row(i), queries - 1), np.float32(0)
        d_out_row, out_row = row_start(d_out, b, h, query), row_start(out, b, h, query)
        for j in ptx.rolled((q.shape[3] - _other_row(0) + 15) // 16):
            column = _other_row(j)
            part += ptx.load_floats(d_out, d_out_row + column, 1)[0] * ptx.load_floats(out, out_row + column, 1)[0]
        index = (b * heads + h) * queries + query
        shift[i], delta[i] = ptx.load_floats(log_sum_exp, index, 1)[0], _sum_along_row(part)
        if first + _row(i) < queries and _other_row(0) == 0 and cuda.blockIdx.y == 0:
            ptx.store_floats(minus_delta, index, (-delta[i],))
    sums = cuda.local.array(_ENTRIES, np.float32)
    scores, ds = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    _clear(sums)
    for key in range(0, min(keys, position + TILE), TILE):
        _dot_products(scores, (q, b, h, first), (k, b, group, key))
        _dot_products(ds, (d_out, b, h, first), (v, b, group, key))
        for i in ptx.unrolled(4):
            for j in ptx.unrolled(4):
                is_seen = np.int32(_other_row(j) - _row(i)) <= np.int32(position - key)
                p = math.exp(_scaled(scores[i, j], scale) - shift[i])
                ds[i, j] = p * (ds[i, j] - delta[i]) if is_seen else np.float32(0)
        _add_weighted_rows(sums, ds, (k, b, group, key))
    _store(sums, scale, dq, b, h, first)


def key_value_gradients(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_delta: In[np.float32],
    dk: HeadsOut[T],
    dv: HeadsOut[T],
    scale: np.float32,
) -> None:
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    b, group, number = block_place(k)
    first, group_size = number * TILE, quotient(heads, k.shape[1])
    first_query = first - (keys - queries)
    dk_sums, dv_sums = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    p, ds = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    _clear(dk_sums)
    _clear(dv_sums)
    for h in range(group * group_size, (group + 1) * group_size):
        for query in range(max(0, first_query), queries, TILE):
            _dot_products(p, (k, b, group, first), (q, b, h, query))
            _dot_products(ds, (v, b, group, first), (d_out, b, h, query))
            for j in ptx.unrolled(4):
                index = (b * heads + h) * queries + min(query + _other_row(j), queries - 1)
                shift, start = ptx.load_floats(log_sum_exp, index, 1)[0], ptx.load_floats(minus_delta, index, 1)[0]
                for i in ptx.unrolled(4):
                    is_seen = first_query + _row(i) <= query + _other_row(j) < queries
                    p[i, j] = math.exp(_scaled(p[i, j], scale) - shift) if is_seen else np.float32(0)
                    ds[i, j] = p[i, j] * (ds[i, j] + start)
            _add_weighted_rows(dv_sums, p, (d_out, b, h, query))
            _add_weighted_rows(dk_sums, ds, (q, b, h, query))
    _store(dk_sums, scale, dk, b, group, first)
    _store(dv_sums, np.float32(1), dv, b, group, first)
