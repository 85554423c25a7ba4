"""Attention's backward pass through mma.sync, for float16 and bfloat16. The package's docstring has the formulas.

In `query_gradient` a warp owns 16 queries, and keys and values stream past. In `key_value_gradients` it owns 16 keys,
the queries of every head that shares them stream past, and all its matrices are the formulas' transposes. Both start
the product for ds from -delta, which saves a subtraction for each score.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Array, Const, Count, In, Index, Out, Shared, SharedAddress
from workbench_kernels.tensor.attention import masks, quads, score_tiles, variants
from workbench_kernels.tensor.attention import mma_tiles as tiles
from workbench_kernels.tensor.attention.heads import Heads, HeadsIn, HeadsOut, T, block_place, quotient, row_start
from workbench_kernels.tensor.attention.masks import Mask
from workbench_kernels.tensor.attention.mma_tiles import FRAGMENTS, SUMS, WARP_ROWS, Tiling
from workbench_kernels.tensor.attention.variants import Variant


def _stage_bytes(t: Tiling) -> Count:
    """Two tiles, and two floats for each of their rows."""
    return t.tile_rows * (2 * tiles.pitch_bytes(t) + 8)


def shared_bytes(t: Tiling) -> int:
    return int(2 * _stage_bytes(t) + 2 * tiles.owned_rows(t) * tiles.pitch_bytes(t))


def query_gradient(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_deltas: Out[np.float32],
    dq: HeadsOut[T],
    rope_table: In[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """Also leaves `minus_deltas` [B, H, Tq] for the other kernel. An empty `rope_table` rotates nothing."""
    b, h, number = block_place(q)
    band = masks.band_of(mask, lengths, b, q.shape[2], k.shape[2])
    block_first = tiles.first_query(t, number, q.shape[2])
    if block_first >= band.rows:
        return
    first = np.int32(block_first + tiles.warp_row())
    block_start, block_stop = masks.columns_visited(variant.documents, band, b, block_first, tiles.owned_rows(t))
    tile_list = variants.list_for(variant.tile_lists, b, h, block_first, tiles.owned_rows(t))
    at, stop_at = variants.steps_between(tile_list, block_start, block_stop, t.tile_rows)
    key, _ = variants.tile_at(tile_list, at, t.tile_rows)
    warp_stop = masks.columns_seen(band, first, WARP_ROWS)[1]

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    q_tile, owned_bytes = streamed + 2 * _stage_bytes(t), tiles.owned_rows(t) * pitch
    owned = q_tile + tiles.warp_row() * pitch
    group = quotient(h, quotient(q.shape[1], k.shape[1]))
    k_source, v_source = tiles.source_of(t, k, b, group, block_stop), tiles.source_of(t, v, b, group, block_stop)
    q_source, d_out_source = tiles.source_of(t, q, b, h, band.rows), tiles.source_of(t, d_out, b, h, band.rows)
    tiles.start_copy(t, q_tile, q_source, block_first, tiles.owned_rows(t))
    tiles.start_copy(t, q_tile + owned_bytes, d_out_source, block_first, tiles.owned_rows(t))
    tiles.start_copy(t, streamed, k_source, key, t.tile_rows)
    tiles.start_copy(t, streamed + tile_bytes, v_source, key, t.tile_rows)

    shift, minus_delta = cuda.local.array(2, np.float32), cuda.local.array(2, np.float32)
    head_start, rows = (b * q.shape[1] + h) * q.shape[2], quads.thread_rows(first)
    for half in ptx.unrolled(2):
        query = min(rows[half], band.rows - 1)
        shift[half] = score_tiles.shift_of(variant, ptx.load_floats(log_sum_exp, head_start + query, 1)[0])
        minus_delta[half] = -quads.row_dot(t.width, d_out, out, b, h, query)
    for half in ptx.unrolled(2):
        if rows[half] < band.rows and quads.first_column() == 0:
            ptx.store_floats(minus_deltas, head_start + rows[half], (minus_delta[half],))
    sums, slopes = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    own_rows = score_tiles.rows_of(variant, band, b, rows)
    scores, ds = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    q_rows, d_out_rows = cuda.local.array(FRAGMENTS, np.uint32), cuda.local.array(FRAGMENTS, np.uint32)
    quads.clear(sums, t.width)
    tiles.finish_copies()
    tiles.hold_rows(t, q_rows, owned)
    tiles.hold_rows(t, d_out_rows, owned + owned_bytes)

    stage = np.int32(0)
    while True:
        key, is_cut = variants.tile_at(tile_list, at, t.tile_rows)
        next_at, next_stage = np.int32(at + t.tile_rows), np.int32(_stage_bytes(t) - stage)
        if next_at < stop_at:
            next_key, _ = variants.tile_at(tile_list, next_at, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage, k_source, next_key, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage + tile_bytes, v_source, next_key, t.tile_rows)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            step_key, k_step = np.int32(key + step * t.step_rows), streamed + stage + step * t.step_rows * pitch
            if step_key < warp_stop:
                quads.clear(scores, t.step_rows)
                tiles.add_dot_products(t, scores, q_rows, owned, k_step)
                tile = score_tiles.Tile(own_rows, (h, h), step_key, t.step_rows, is_cut, False)
                score_tiles.set_to_one(slopes, t.step_rows)
                score_tiles.modify_and_mask(scores, slopes, tile, variant, scale)
                for i in ptx.unrolled(t.step_rows // 2):
                    ds[i] = minus_delta[quads.half_of(i)]
                tiles.add_dot_products(t, ds, d_out_rows, owned + owned_bytes, k_step + tile_bytes)
                for i in ptx.unrolled(t.step_rows // 2):
                    ds[i] *= score_tiles.weight(variant, scores[i], scale, shift[quads.half_of(i)]) * slopes[i]
                tiles.add_weighted_rows(t, sums, ds, k_step, k)
        if next_at >= stop_at:
            break
        tiles.finish_copies()
        at, stage = next_at, next_stage

    if rope_table.size:
        for half in ptx.unrolled(2):
            quads.rotate_back(t.width, sums, half, rope_table, masks.position_of(band, min(rows[half], band.rows - 1)))
    tiles.store_rows(t, sums, scale, owned, dq, row_start(dq, b, h, first), band.rows - first)


def _start_query_copies(
    t: Tiling,
    stage: SharedAddress,
    arrays: tuple[Heads, Heads, Array[np.float32], Array[np.float32]],
    b: Index,
    h: Index,
    query: Index,
    stop: Index,
) -> None:
    """A stage holds a tile of q, one of d_out, and then those queries' log_sum_exp and -delta."""
    q, d_out, log_sum_exp, minus_deltas = arrays
    tile_bytes, thread = t.tile_rows * tiles.pitch_bytes(t), cuda.threadIdx.x
    tiles.start_copy(t, stage, tiles.source_of(t, q, b, h, stop), query, t.tile_rows)
    tiles.start_copy(t, stage + tile_bytes, tiles.source_of(t, d_out, b, h, stop), query, t.tile_rows)
    if thread < t.tile_rows:
        index, target = (b * q.shape[1] + h) * q.shape[2] + query + thread, stage + 2 * tile_bytes + 4 * thread
        tiles.copy_4_bytes(target, ptx.address(log_sum_exp, index), query + thread, stop)
        tiles.copy_4_bytes(target + 4 * t.tile_rows, ptx.address(minus_deltas, index), query + thread, stop)


def key_value_gradients(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_deltas: In[np.float32],
    dk: HeadsOut[T],
    dv: HeadsOut[T],
    rope_table: In[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
    makes_dk: Const[bool],
    makes_dv: Const[bool],
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """With heads over 128 a thread has registers for only one of the two gradients, so this is launched for each."""
    b, group, number = block_place(k)
    band = masks.transposed(masks.band_of(mask, lengths, b, q.shape[2], k.shape[2]))
    block_first, group_size = np.int32(number * tiles.owned_rows(t)), quotient(q.shape[1], k.shape[1])
    if block_first >= band.rows:
        return
    first = np.int32(block_first + tiles.warp_row())
    block_start, block_stop = masks.columns_visited(variant.documents, band, b, block_first, tiles.owned_rows(t))
    tile_list = variants.list_for(variant.tile_lists, b, group, block_first, tiles.owned_rows(t))
    start_at, stop_at = variants.steps_between(tile_list, block_start, block_stop, t.tile_rows)
    query, _ = variants.tile_at(tile_list, start_at, t.tile_rows)
    warp_start = np.int32(first + band.low)

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    k_tile, owned_bytes = streamed + 2 * _stage_bytes(t), tiles.owned_rows(t) * pitch
    owned = k_tile + tiles.warp_row() * pitch
    h, last_h = np.int32(group * group_size), np.int32(group * group_size + group_size - 1)
    query_arrays = q, d_out, log_sum_exp, minus_deltas
    tiles.start_copy(t, k_tile, tiles.source_of(t, k, b, group, band.rows), block_first, tiles.owned_rows(t))
    tiles.start_copy(
        t, k_tile + owned_bytes, tiles.source_of(t, v, b, group, band.rows), block_first, tiles.owned_rows(t)
    )
    _start_query_copies(t, streamed, query_arrays, b, h, query, block_stop)

    dk_sums, dv_sums = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    p, ds = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    slopes, rows = cuda.local.array(SUMS, np.float32), score_tiles.rows_of(variant, band, b, quads.thread_rows(first))
    k_rows, v_rows = cuda.local.array(FRAGMENTS, np.uint32), cuda.local.array(FRAGMENTS, np.uint32)
    quads.clear(dk_sums, t.width)
    quads.clear(dv_sums, t.width)
    tiles.finish_copies()
    tiles.hold_rows(t, k_rows, owned)
    tiles.hold_rows(t, v_rows, owned + owned_bytes)

    at, stage = start_at, np.int32(0)
    while True:
        query, is_cut = variants.tile_at(tile_list, at, t.tile_rows)
        next_at, next_h, next_stage = np.int32(at + t.tile_rows), h, np.int32(_stage_bytes(t) - stage)
        if next_at >= stop_at:
            next_at, next_h = start_at, np.int32(h + 1)
        if next_h <= last_h:
            next_query, _ = variants.tile_at(tile_list, next_at, t.tile_rows)
            _start_query_copies(t, streamed + next_stage, query_arrays, b, next_h, next_query, block_stop)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            step_query, q_step = np.int32(query + step * t.step_rows), streamed + stage + step * t.step_rows * pitch
            row_values = streamed + stage + 2 * tile_bytes + 4 * (step * t.step_rows + quads.first_column())
            if np.int32(step_query + t.step_rows) > warp_start:
                quads.clear(p, t.step_rows)
                tiles.add_dot_products(t, p, k_rows, owned, q_step)
                score_tiles.set_to_one(slopes, t.step_rows)
                tile = score_tiles.Tile(rows, (h, h), step_query, t.step_rows, is_cut, True)
                score_tiles.modify_and_mask(p, slopes, tile, variant, scale)
                for n in ptx.unrolled(t.step_rows // 8):
                    shift = quads.load_shared_pair(row_values + 32 * n)
                    minus_delta = quads.load_shared_pair(row_values + 32 * n + 4 * t.tile_rows)
                    for e in ptx.unrolled(4):
                        p[4 * n + e] = score_tiles.weight(
                            variant, p[4 * n + e], scale, score_tiles.shift_of(variant, shift[e & 1])
                        )
                        ds[4 * n + e] = minus_delta[e & 1]
                if makes_dk:
                    tiles.add_dot_products(t, ds, v_rows, owned + owned_bytes, q_step + tile_bytes)
                    for i in ptx.unrolled(t.step_rows // 2):
                        ds[i] *= p[i] * slopes[i]
                if makes_dv:
                    tiles.add_weighted_rows(t, dv_sums, p, q_step + tile_bytes, q)
                if makes_dk:
                    tiles.add_weighted_rows(t, dk_sums, ds, q_step, q)
        if next_h > last_h:
            break
        tiles.finish_copies()
        at, h, stage = next_at, next_h, next_stage

    count = band.rows - first
    if makes_dv:
        tiles.store_rows(t, dv_sums, np.float32(1), owned + owned_bytes, dv, row_start(dv, b, group, first), count)
    if makes_dk:
        if rope_table.size:
            for half in ptx.unrolled(2):
                quads.rotate_back(
                    t.width, dk_sums, half, rope_table, min(quads.thread_rows(first)[half], band.rows - 1)
                )
        tiles.store_rows(t, dk_sums, scale, owned, dk, row_start(dk, b, group, first), count)
