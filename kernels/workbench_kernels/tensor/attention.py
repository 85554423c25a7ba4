"""Causal attention on tensor cores: q and out [B, H, Tq, d], k and v [B, G, Tk, d], float16 or bfloat16.

A block owns a run of one head's queries. Keys and values stream past (see `attention_tiles`), and each step's scores
live only in registers: a running maximum and total for each query turn them into a softmax piece by piece, as in
FlashAttention-2 (Dao, 2023). The maximum may lag a little, which spares most steps from rescaling their sums.
log_sum_exp, float32 [B, H, Tq], lets the backward pass make the probabilities again.
"""

import math
from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, Out, Shared
from workbench_kernels.tensor import attention_tiles as tiles
from workbench_kernels.tensor.attention_rows import HeadsIn, HeadsOut, T, block_place, quotient
from workbench_kernels.tensor.attention_tiles import FRAGMENTS, LOG2_E, ROW_VALUES, SUMS, Tiling

# Weights are exp(score - shift), so they stay under e^4, far inside float16's range.
_MOST_EXCESS = np.float32(4)
# The first shift is finite, so that a run of -inf scores gives weights of 0 and not NaN.
_LOWEST = np.finfo(np.float32).min
_any_in_warp = ptx.instruction(
    "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, 0xffffffff; }", "u32", "u32", volatile=True
)


def shared_bytes(t: Tiling) -> int:
    return int((tiles.owned_rows(t) + 4 * t.tile_rows) * tiles.pitch_bytes(t))


def _raise_shifts(t: Any, scores: Any, sums: Any, shifts: Any, total: Any, scale: Any) -> None:
    """Once a score passes its row's shift by too much, make each shift its row's maximum, and rescale the sums."""
    tops, is_needed = cuda.local.array(ROW_VALUES, np.float32), False
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            top = shifts[m, half]
            for n in ptx.unrolled(t.step_rows // 8):
                top = ptx.maximum(top, ptx.maximum(scores[m, n, 2 * half], scores[m, n, 2 * half + 1]))
            tops[m, half] = top
            is_needed |= (top - shifts[m, half]) * scale > _MOST_EXCESS
    if not _any_in_warp(is_needed):
        return
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            top = tiles.quad_max(tops[m, half])
            fade = ptx.exp2((shifts[m, half] - top) * (scale * LOG2_E))
            shifts[m, half] = top
            total[m, half] *= fade
            for n in ptx.unrolled(t.width // 8):
                sums[m, n, 2 * half] *= fade
                sums[m, n, 2 * half + 1] *= fade


def _to_weights(t: Any, scores: Any, shifts: Any, total: Any, scale: Any) -> None:
    for m in ptx.unrolled(t.row_tiles):
        for n in ptx.unrolled(t.step_rows // 8):
            for e in ptx.unrolled(4):
                scores[m, n, e] = ptx.exp2((scores[m, n, e] - shifts[m, e >> 1]) * (scale * LOG2_E))
                total[m, e >> 1] += scores[m, n, e]


def attend(
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsOut[T],
    log_sum_exp: Out[np.float32],
    scale: np.float32,
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """An empty `log_sum_exp` is not written."""
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    b, h, number = block_place(q)
    block_first, first, position, block_keys, warp_keys = tiles.place_queries(t, number, queries, keys)

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    q_tile = streamed + 4 * tile_bytes
    owned = q_tile + tiles.warp_row(t) * pitch
    group = quotient(h, quotient(heads, k.shape[1]))
    k_source, v_source = tiles.source_of(t, k, b, group), tiles.source_of(t, v, b, group)
    tiles.start_copy(t, q_tile, tiles.source_of(t, q, b, h), block_first, tiles.owned_rows(t))
    tiles.start_copy(t, streamed, k_source, 0, t.tile_rows)
    tiles.start_copy(t, streamed + tile_bytes, v_source, 0, t.tile_rows)

    sums, scores = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    shifts, total = cuda.local.array(ROW_VALUES, np.float32), cuda.local.array(ROW_VALUES, np.float32)
    q_rows = cuda.local.array(FRAGMENTS, np.uint32)
    tiles.fill(t, sums, t.width, 0)
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            shifts[m, half], total[m, half] = _LOWEST, 0
    tiles.finish_copies()
    tiles.hold_rows(t, q_rows, owned)

    key, stage = np.int32(0), np.int32(0)
    while True:
        next_key, next_stage = np.int32(key + t.tile_rows), np.int32(2 * tile_bytes - stage)
        if next_key < block_keys:
            tiles.start_copy(t, streamed + next_stage, k_source, next_key, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage + tile_bytes, v_source, next_key, t.tile_rows)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            step_key, k_step = np.int32(key + step * t.step_rows), streamed + stage + step * t.step_rows * pitch
            if step_key < warp_keys:
                tiles.fill(t, scores, t.step_rows, 0)
                tiles.add_dot_products(t, scores, q_rows, owned, k_step)
                tiles.hide_future(t, scores, position - step_key, True)
                _raise_shifts(t, scores, sums, shifts, total, scale)
                _to_weights(t, scores, shifts, total, scale)
                tiles.add_weighted_rows(t, sums, scores, k_step + tile_bytes, v)
        if next_key >= block_keys:
            break
        tiles.finish_copies()
        key, stage = next_key, next_stage

    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            whole, query = tiles.quad_sum(total[m, half]), first + tiles.quad_row(m, half)
            inverse = ptx.reciprocal(whole)
            for n in ptx.unrolled(t.width // 8):
                sums[m, n, 2 * half] *= inverse
                sums[m, n, 2 * half + 1] *= inverse
            if log_sum_exp.size and query < queries and tiles.quad_column() == 0:
                value = shifts[m, half] * scale + math.log(whole)
                ptx.store_floats(log_sum_exp, (b * heads + h) * queries + query, (value,))
    tiles.store_rows(t, sums, np.float32(1), owned, out, b, h, first)
