"""Attention in plain float32 arithmetic, forward and backward, for any head width and float type.

The package's docstring has the formulas and the shapes, and hopper_forward's has the online softmax. A block of 16 x 16
threads owns TILE rows, and the TILE columns of their result that blockIdx.y picks. A thread keeps 4 x 4 sums.
Wider heads thus repeat the scores for each TILE columns, and need no more registers or shared memory.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import sum_over_lanes
from workbench_kernels.params import Array, Float32, In, Index, Out, Registers
from workbench_kernels.tensor.attention import masks, variants
from workbench_kernels.tensor.attention.heads import Heads, HeadsIn, HeadsOut, T, block_place, quotient, row_start
from workbench_kernels.tensor.attention.masks import Band, Mask
from workbench_kernels.tensor.attention.variants import Place, Variant

TILE, THREADS = 64, 256
_PITCH = TILE + 4
_TILE_FLOATS = TILE * _PITCH
_ENTRIES = (4, 4)
# Never fused with the subtraction that follows, so that all three kernels see the same scores.
_scaled = ptx.instruction("mul.rn.f32 $0, $1, $2;", "f32", "f32 f32", plain=lambda a, b: a * b)


class Rows(NamedTuple):
    """array[b, head, first:stop]"""

    array: Heads
    b: Index
    head: Index
    first: Index
    stop: Index


def _row(i: Index) -> Index:
    return 4 * (cuda.threadIdx.x >> 4) + i


def _other_row(j: Index) -> Index:
    """The streamed row of scores[:, j]. Neighbouring threads take neighbouring rows, and so different banks."""
    return (cuda.threadIdx.x & 15) + 16 * j


def _tiles() -> tuple[Array[np.float32], Array[np.float32]]:
    left = cuda.shared.array(_TILE_FLOATS, np.float32, alignment=16)
    right = cuda.shared.array(_TILE_FLOATS, np.float32, alignment=16)
    return left, right


def _clear(entries: Registers) -> None:
    for i in ptx.unrolled(4):
        for j in ptx.unrolled(4):
            entries[i, j] = 0


def _sum_along_row(value: Float32) -> Float32:
    return sum_over_lanes(value, 1, 16)


def _stage(tile: Array[np.float32], rows: Rows, first_column: Index) -> None:
    """Copy a square of `rows`, with zeros past their edges."""
    array, b, head, first, stop = rows
    row, column = cuda.threadIdx.x >> 6, cuda.threadIdx.x & (TILE - 1)
    index, step = row_start(array, b, head, first + row) + first_column + column, row_start(array, 0, 0, 4)
    left = np.int32(stop - first - row if first_column + column < array.shape[3] else 0)
    for i in ptx.unrolled(TILE // 4):
        value = ptx.load_floats(array, index, 1)[0] if 4 * i < left else np.float32(0)
        ptx.store_floats(tile, (row + 4 * i) * _PITCH + column, (value,))
        index += step


def _dot_products(products: Registers, owned: Rows, streamed: Rows) -> None:
    left, right = _tiles()
    _clear(products)
    for chunk in ptx.rolled(ceil_div(owned.array.shape[3], TILE)):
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
                        products[i, j] += own[c] * other[c]


def _add_weighted_rows(sums: Registers, weights: Registers, streamed: Rows) -> None:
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


def _store(sums: Registers, factor: Float32, rows: Rows) -> None:
    array, b, head, first, stop = rows
    column = cuda.blockIdx.y * TILE + 4 * (cuda.threadIdx.x & 15)
    for i in ptx.unrolled(4):
        start = row_start(array, b, head, first + _row(i)) + column
        for j in ptx.unrolled(4):
            if first + _row(i) < stop and column + j < array.shape[3]:
                ptx.store_floats(array, start + j, (sums[i, j] * factor,))


def _place_queries(q: Heads, k: Heads) -> tuple[Index, Index, Index, Index]:
    """The block's sequence, head, key/value head and first query. The last queries see the most, and go first."""
    b, h, number = block_place(q)
    return b, h, quotient(h, quotient(q.shape[1], k.shape[1])), ((q.shape[2] - 1) // TILE - number) * TILE


def attend(
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsOut[T],
    log_sum_exp: Out[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
) -> None:
    """An empty `log_sum_exp` is not written."""
    b, h, group, first = _place_queries(q, k)
    band = masks.band_of(mask, lengths, b, q.shape[2], k.shape[2])
    sums, p = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    row_max, row_sum = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
    _clear(sums)
    for i in ptx.unrolled(4):
        row_max[i], row_sum[i] = -np.inf, 0
    start, stop = masks.columns_visited(variant.documents, band, b, first, TILE)
    tile_list = variants.list_for(variant.tile_lists, b, h, first, TILE)
    first_step, stop_step = variants.steps_between(tile_list, start, stop, TILE)
    for step in range(first_step, stop_step, TILE):
        first_key, is_cut = variants.tile_at(tile_list, step, TILE)
        _dot_products(p, Rows(q, b, h, first, band.rows), Rows(k, b, group, first_key, stop))
        for i in ptx.unrolled(4):
            new_max, query = row_max[i], np.int32(first + _row(i))
            for j in ptx.unrolled(4):
                place = b, h, query, np.int32(first_key + _other_row(j))
                p[i, j] = variants.score_of(variant, band, place, is_cut, _scaled(p[i, j], scale))
                new_max = ptx.maximum(new_max, p[i, j])
            for bit in ptx.unrolled(4):
                new_max = ptx.maximum(new_max, ptx.shuffle_xor(new_max, 1 << bit))
            shift = new_max if new_max > np.float32(-np.inf) else np.float32(0)
            rescale = math.exp(row_max[i] - shift)
            row_max[i], row_sum[i] = new_max, row_sum[i] * rescale
            for j in ptx.unrolled(4):
                sums[i, j] *= rescale
                p[i, j] = math.exp(p[i, j] - shift)
                row_sum[i] += p[i, j]
        _add_weighted_rows(sums, p, Rows(v, b, group, first_key, stop))
    for i in ptx.unrolled(4):
        shift, whole = variants.finished_row(variant, row_max[i], _sum_along_row(row_sum[i]))
        for j in ptx.unrolled(4):
            sums[i, j] *= ptx.reciprocal(whole)
        if log_sum_exp.size and first + _row(i) < band.rows and _other_row(0) == 0 and cuda.blockIdx.y == 0:
            index = (b * q.shape[1] + h) * q.shape[2] + first + _row(i)
            ptx.store_floats(log_sum_exp, index, (shift + math.log(whole),))
    _store(sums, np.float32(1), Rows(out, b, h, first, band.rows))


def _weight_and_gradient(
    variant: Variant, band: Band, place: Place, is_cut: bool, score: Float32, shift: Float32, centred_dp: Float32
) -> tuple[Float32, Float32]:
    """p and ds of one score."""
    if not variants.sees(variant, band, place, is_cut):
        return np.float32(0), np.float32(0)
    score, slope = variants.modified(variant, band, place, score)
    p = math.exp(score - shift)
    return p, p * centred_dp * slope


def query_gradient(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsIn[T],
    log_sum_exp: In[np.float32],
    deltas: Out[np.float32],
    dq: HeadsOut[T],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
) -> None:
    """Also leaves `deltas` [B, H, Tq] for the other kernel."""
    b, h, group, first = _place_queries(q, k)
    band = masks.band_of(mask, lengths, b, q.shape[2], k.shape[2])
    if first >= band.rows:
        return
    shift, delta = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
    for i in ptx.unrolled(4):
        query, part = min(first + _row(i), band.rows - 1), np.float32(0)
        d_out_row, out_row = row_start(d_out, b, h, query), row_start(out, b, h, query)
        for j in ptx.rolled(ceil_div(q.shape[3] - _other_row(0), 16)):
            column = _other_row(j)
            part += ptx.load_floats(d_out, d_out_row + column, 1)[0] * ptx.load_floats(out, out_row + column, 1)[0]
        index = (b * q.shape[1] + h) * q.shape[2] + query
        shift[i], delta[i] = ptx.load_floats(log_sum_exp, index, 1)[0], _sum_along_row(part)
        if first + _row(i) < band.rows and _other_row(0) == 0 and cuda.blockIdx.y == 0:
            ptx.store_floats(deltas, index, (delta[i],))
    sums = cuda.local.array(_ENTRIES, np.float32)
    products, ds = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    _clear(sums)
    start, stop = masks.columns_visited(variant.documents, band, b, first, TILE)
    tile_list = variants.list_for(variant.tile_lists, b, h, first, TILE)
    first_step, stop_step = variants.steps_between(tile_list, start, stop, TILE)
    for step in range(first_step, stop_step, TILE):
        first_key, is_cut = variants.tile_at(tile_list, step, TILE)
        keys = Rows(k, b, group, first_key, stop)
        _dot_products(products, Rows(q, b, h, first, band.rows), keys)
        _dot_products(ds, Rows(d_out, b, h, first, band.rows), Rows(v, b, group, first_key, stop))
        for i in ptx.unrolled(4):
            for j in ptx.unrolled(4):
                place = b, h, np.int32(first + _row(i)), np.int32(first_key + _other_row(j))
                score = _scaled(products[i, j], scale)
                _, ds[i, j] = _weight_and_gradient(variant, band, place, is_cut, score, shift[i], ds[i, j] - delta[i])
        _add_weighted_rows(sums, ds, keys)
    _store(sums, scale, Rows(dq, b, h, first, band.rows))


def key_value_gradients(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    log_sum_exp: In[np.float32],
    deltas: In[np.float32],
    dk: HeadsOut[T],
    dv: HeadsOut[T],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
) -> None:
    """Scores are [key, query] here."""
    b, group, number = block_place(k)
    first, group_size = number * TILE, quotient(q.shape[1], k.shape[1])
    band = masks.band_of(mask, lengths, b, q.shape[2], k.shape[2])
    dk_sums, dv_sums = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    p, ds = cuda.local.array(_ENTRIES, np.float32), cuda.local.array(_ENTRIES, np.float32)
    _clear(dk_sums)
    _clear(dv_sums)
    start, stop = masks.columns_visited(variant.documents, masks.transposed(band), b, first, TILE)
    tile_list = variants.list_for(variant.tile_lists, b, group, first, TILE)
    first_step, stop_step = variants.steps_between(tile_list, start, stop, TILE)
    for h in range(group * group_size, (group + 1) * group_size):
        for step in range(first_step, stop_step, TILE):
            first_query, is_cut = variants.tile_at(tile_list, step, TILE)
            queries, d_outs = Rows(q, b, h, first_query, stop), Rows(d_out, b, h, first_query, stop)
            _dot_products(p, Rows(k, b, group, first, band.columns), queries)
            _dot_products(ds, Rows(v, b, group, first, band.columns), d_outs)
            for j in ptx.unrolled(4):
                query = np.int32(first_query + _other_row(j))
                index = (b * q.shape[1] + h) * q.shape[2] + max(min(query, stop - 1), 0)
                shift, delta = ptx.load_floats(log_sum_exp, index, 1)[0], ptx.load_floats(deltas, index, 1)[0]
                for i in ptx.unrolled(4):
                    place, score = (b, h, query, np.int32(first + _row(i))), _scaled(p[i, j], scale)
                    p[i, j], ds[i, j] = _weight_and_gradient(
                        variant, band, place, is_cut, score, shift, ds[i, j] - delta
                    )
            _add_weighted_rows(dv_sums, p, d_outs)
            _add_weighted_rows(dk_sums, ds, queries)
    _store(dk_sums, scale, Rows(dk, b, group, first, band.columns))
    _store(dv_sums, np.float32(1), Rows(dv, b, group, first, band.columns))
