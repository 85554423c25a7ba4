"""Attention's forward pass through mma.sync, for float16 and bfloat16. The package's docstring has the formula.

A warp owns 16 queries. Each step's scores live only in registers: a running maximum and sum for each query turn them
into a softmax piece by piece, as in FlashAttention-2 (Dao, 2023). The maximum may lag a little, which spares most steps
from rescaling their sums.
"""

import math

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, Float32, In, Out, Registers, Shared
from workbench_kernels.tensor.attention import masks, quads, score_tiles, variants
from workbench_kernels.tensor.attention import mma_tiles as tiles
from workbench_kernels.tensor.attention.heads import HeadsIn, HeadsOut, T, block_place, quotient, row_start
from workbench_kernels.tensor.attention.masks import Mask
from workbench_kernels.tensor.attention.mma_tiles import FRAGMENTS, SUMS, WARP_ROWS, Tiling
from workbench_kernels.tensor.attention.quads import LOG2_E, LOWEST
from workbench_kernels.tensor.attention.variants import Variant

# Weights are exp(score - shift), so they stay under e^4, far inside float16's range.
_MOST_EXCESS = np.float32(4)


def shared_bytes(t: Tiling) -> int:
    return int((tiles.owned_rows(t) + 4 * t.tile_rows) * tiles.pitch_bytes(t))


def softmax_step(
    t: Tiling, scores: Registers, sums: Registers, shifts: Registers, row_sum: Registers, scale: Float32
) -> None:
    """Turn a step's scores into weights, in place.

    Once a score passes its row's shift by too much, each shift becomes its row's maximum, and the sums are rescaled.
    """
    thread_max, is_needed = cuda.local.array(2, np.float32), False
    for half in ptx.unrolled(2):
        new_max = shifts[half]
        for n in ptx.unrolled(t.step_rows // 8):
            new_max = ptx.maximum(new_max, ptx.maximum(scores[4 * n + 2 * half], scores[4 * n + 2 * half + 1]))
        thread_max[half] = new_max
        is_needed |= (new_max - shifts[half]) * scale > _MOST_EXCESS
    if quads.any_in_warp(is_needed):
        for half in ptx.unrolled(2):
            new_max = quads.maximum(thread_max[half])
            rescale = ptx.exp2((shifts[half] - new_max) * (scale * LOG2_E))
            shifts[half] = new_max
            row_sum[half] *= rescale
            for n in ptx.unrolled(t.width // 8):
                sums[4 * n + 2 * half] *= rescale
                sums[4 * n + 2 * half + 1] *= rescale
    for i in ptx.unrolled(t.step_rows // 2):
        scores[i] = ptx.exp2((scores[i] - shifts[quads.half_of(i)]) * (scale * LOG2_E))
        row_sum[quads.half_of(i)] += scores[i]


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
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """An empty `log_sum_exp` is not written."""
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
    q_tile = streamed + 4 * tile_bytes
    owned = q_tile + tiles.warp_row() * pitch
    group = quotient(h, quotient(q.shape[1], k.shape[1]))
    k_source, v_source = tiles.source_of(t, k, b, group, block_stop), tiles.source_of(t, v, b, group, block_stop)
    tiles.start_copy(t, q_tile, tiles.source_of(t, q, b, h, band.rows), block_first, tiles.owned_rows(t))
    tiles.start_copy(t, streamed, k_source, key, t.tile_rows)
    tiles.start_copy(t, streamed + tile_bytes, v_source, key, t.tile_rows)

    sums, scores = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    shifts, row_sum = cuda.local.array(2, np.float32), cuda.local.array(2, np.float32)
    q_rows, softmax_scale = cuda.local.array(FRAGMENTS, np.uint32), score_tiles.softmax_scale(variant, scale)
    rows = score_tiles.rows_of(variant, band, b, quads.thread_rows(first))
    quads.clear(sums, t.width)
    shifts[0], shifts[1], row_sum[0], row_sum[1] = LOWEST, LOWEST, 0, 0
    tiles.finish_copies()
    tiles.hold_rows(t, q_rows, owned)

    stage = np.int32(0)
    while True:
        key, is_cut = variants.tile_at(tile_list, at, t.tile_rows)
        next_at, next_stage = np.int32(at + t.tile_rows), np.int32(2 * tile_bytes - stage)
        if next_at < stop_at:
            next_key, _ = variants.tile_at(tile_list, next_at, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage, k_source, next_key, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage + tile_bytes, v_source, next_key, t.tile_rows)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            step_key, k_step = np.int32(key + step * t.step_rows), streamed + stage + step * t.step_rows * pitch
            if step_key < warp_stop:
                quads.clear(scores, t.step_rows)
                tiles.add_dot_products(t, scores, q_rows, owned, k_step)
                tile = score_tiles.Tile(rows, (h, h), step_key, t.step_rows, is_cut, False)
                score_tiles.modify_and_mask(scores, None, tile, variant, scale)
                softmax_step(t, scores, sums, shifts, row_sum, softmax_scale)
                tiles.add_weighted_rows(t, sums, scores, k_step + tile_bytes, v)
        if next_at >= stop_at:
            break
        tiles.finish_copies()
        at, stage = next_at, next_stage

    for half in ptx.unrolled(2):
        shift, whole = variants.finished_row(variant, shifts[half], quads.total(row_sum[half]))
        inverse, query = ptx.reciprocal(whole), quads.thread_rows(first)[half]
        for n in ptx.unrolled(t.width // 8):
            sums[4 * n + 2 * half] *= inverse
            sums[4 * n + 2 * half + 1] *= inverse
        if log_sum_exp.size and query < band.rows and quads.first_column() == 0:
            index = (b * q.shape[1] + h) * q.shape[2] + query
            ptx.store_floats(log_sum_exp, index, (shift * softmax_scale + math.log(whole),))
    tiles.store_rows(t, sums, np.float32(1), owned, out, row_start(out, b, h, first), band.rows - first)
