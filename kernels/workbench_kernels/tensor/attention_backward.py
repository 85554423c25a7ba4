"""The gradients of causal attention on tensor cores, in two kernels; shapes are as in `attention.py`.

    P = exp(scale Q K^T - log_sum_exp);  dS = P (dO V^T - delta);  delta = sum(dO O) along each row
    dQ = scale dS K;  dK = scale dS^T Q;  dV = P^T dO

In the first a block owns queries, and sums dQ; in the second it owns keys, and sums dK and dV over every query head
that shares them. Each makes P and dS for itself. That is seven products where five would do, but no sum crosses
blocks: there are no atomics, no float32 copy of dQ to clear and convert, and the bits are the same every time.
"""

from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Const, In, Out, Shared
from workbench_kernels.tensor import attention_tiles as tiles
from workbench_kernels.tensor.attention_rows import HeadsIn, HeadsOut, T, block_place, quotient, row_start
from workbench_kernels.tensor.attention_tiles import FRAGMENTS, LOG2_E, ROW_VALUES, SUMS, Tiling


def _stage_bytes(t: Any) -> Any:
    """Two tiles, and two floats for each of their rows."""
    return t.tile_rows * (2 * tiles.pitch_bytes(t) + 8)


def shared_bytes(t: Tiling) -> int:
    return int(2 * _stage_bytes(t) + 2 * tiles.owned_rows(t) * tiles.pitch_bytes(t))


def _rotate_back(t: Any, sums: Any, table: Any, position: Any, keys: Any) -> None:
    """RoPE's backward pass, unless the table is empty. A thread holds both elements of each of its pairs."""
    if not table.size:
        return
    pairs = t.width // 16
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            angles = min(position + tiles.quad_row(m, half), keys - 1) * t.width + tiles.quad_column()
            for n in ptx.unrolled(pairs):
                cos = ptx.load_floats(table, angles + 8 * n, 2)
                sin = ptx.load_floats(table, angles + 8 * (pairs + n), 2)
                for i in ptx.unrolled(2):
                    low, high = sums[m, n, 2 * half + i], sums[m, pairs + n, 2 * half + i]
                    sums[m, n, 2 * half + i] = low * cos[i] + high * sin[i]
                    sums[m, pairs + n, 2 * half + i] = high * cos[i] - low * sin[i]


def _row_dot(t: Any, d_out: Any, out: Any, b: Any, h: Any, query: Any) -> Any:
    """delta of one query, by its quad."""
    total, d_out_row, out_row = np.float32(0), row_start(d_out, b, h, query), row_start(out, b, h, query)
    for piece in ptx.unrolled((t.width + 31) // 32):
        column = 32 * piece + 4 * tiles.quad_column()
        if column < t.width:
            left, right = ptx.load_floats(d_out, d_out_row + column, 8), ptx.load_floats(out, out_row + column, 8)
            for i in ptx.unrolled(8):
                total += left[i] * right[i]
    return tiles.quad_sum(total)


def query_gradient(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_delta: Out[np.float32],
    dq: HeadsOut[T],
    rope_table: In[np.float32],
    scale: np.float32,
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """Also leaves `minus_delta` [B, H, Tq] for the other kernel."""
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    b, h, number = block_place(q)
    block_first, first, position, block_keys, warp_keys = tiles.place_queries(t, number, queries, keys)

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    q_tile, owned_bytes = streamed + 2 * _stage_bytes(t), tiles.owned_rows(t) * pitch
    owned = q_tile + tiles.warp_row(t) * pitch
    group = quotient(h, quotient(heads, k.shape[1]))
    k_source, v_source = tiles.source_of(t, k, b, group), tiles.source_of(t, v, b, group)
    tiles.start_copy(t, q_tile, tiles.source_of(t, q, b, h), block_first, tiles.owned_rows(t))
    tiles.start_copy(t, q_tile + owned_bytes, tiles.source_of(t, d_out, b, h), block_first, tiles.owned_rows(t))
    tiles.start_copy(t, streamed, k_source, 0, t.tile_rows)
    tiles.start_copy(t, streamed + tile_bytes, v_source, 0, t.tile_rows)

    shift, start = cuda.local.array(ROW_VALUES, np.float32), cuda.local.array(ROW_VALUES, np.float32)
    head_start = (b * heads + h) * queries
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            query = min(first + tiles.quad_row(m, half), queries - 1)
            shift[m, half] = ptx.load_floats(log_sum_exp, head_start + query, 1)[0] * LOG2_E
            start[m, half] = -_row_dot(t, d_out, out, b, h, query)
    for m in ptx.unrolled(t.row_tiles):
        for half in ptx.unrolled(2):
            if first + tiles.quad_row(m, half) < queries and tiles.quad_column() == 0:
                ptx.store_floats(minus_delta, head_start + first + tiles.quad_row(m, half), (start[m, half],))
    sums = cuda.local.array(SUMS, np.float32)
    scores, ds = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    q_rows, d_out_rows = cuda.local.array(FRAGMENTS, np.uint32), cuda.local.array(FRAGMENTS, np.uint32)
    tiles.fill(t, sums, t.width, 0)
    tiles.finish_copies()
    tiles.hold_rows(t, q_rows, owned)
    tiles.hold_rows(t, d_out_rows, owned + owned_bytes)

    key, stage = np.int32(0), np.int32(0)
    while True:
        next_key, next_stage = np.int32(key + t.tile_rows), np.int32(_stage_bytes(t) - stage)
        if next_key < block_keys:
            tiles.start_copy(t, streamed + next_stage, k_source, next_key, t.tile_rows)
            tiles.start_copy(t, streamed + next_stage + tile_bytes, v_source, next_key, t.tile_rows)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            step_key, k_step = np.int32(key + step * t.step_rows), streamed + stage + step * t.step_rows * pitch
            if step_key < warp_keys:
                tiles.fill(t, scores, t.step_rows, 0)
                tiles.add_dot_products(t, scores, q_rows, owned, k_step)
                tiles.hide_future(t, scores, position - step_key, True)
                # Starting the product from -delta saves a subtraction for each score.
                for m in ptx.unrolled(t.row_tiles):
                    for n in ptx.unrolled(t.step_rows // 8):
                        for e in ptx.unrolled(4):
                            ds[m, n, e] = start[m, e >> 1]
                tiles.add_dot_products(t, ds, d_out_rows, owned + owned_bytes, k_step + tile_bytes)
                for m in ptx.unrolled(t.row_tiles):
                    for n in ptx.unrolled(t.step_rows // 8):
                        for e in ptx.unrolled(4):
                            ds[m, n, e] *= ptx.exp2(scores[m, n, e] * (scale * LOG2_E) - shift[m, e >> 1])
                tiles.add_weighted_rows(t, sums, ds, k_step, k)
        if next_key >= block_keys:
            break
        tiles.finish_copies()
        key, stage = next_key, next_stage

    _rotate_back(t, sums, rope_table, position, keys)
    tiles.store_rows(t, sums, scale, owned, dq, b, h, first)


def _start_query_copies(t: Any, stage: Any, arrays: Any, b: Any, h: Any, query: Any) -> None:
    """A stage holds a tile of Q, one of dO, and then those queries' log_sum_exp and -delta."""
    q, d_out, log_sum_exp, minus_delta = arrays
    tile_bytes, thread = t.tile_rows * tiles.pitch_bytes(t), cuda.threadIdx.x
    tiles.start_copy(t, stage, tiles.source_of(t, q, b, h), query, t.tile_rows)
    tiles.start_copy(t, stage + tile_bytes, tiles.source_of(t, d_out, b, h), query, t.tile_rows)
    if thread < t.tile_rows:
        index, target = (b * q.shape[1] + h) * q.shape[2] + query + thread, stage + 2 * tile_bytes + 4 * thread
        tiles.copy_4_bytes(target, ptx.address(log_sum_exp, index), query + thread, q.shape[2])
        tiles.copy_4_bytes(target + 4 * t.tile_rows, ptx.address(minus_delta, index), query + thread, q.shape[2])


def key_value_gradients(
    d_out: HeadsIn[T],
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    log_sum_exp: In[np.float32],
    minus_delta: In[np.float32],
    dk: HeadsOut[T],
    dv: HeadsOut[T],
    rope_table: In[np.float32],
    scale: np.float32,
    shared: Shared[np.uint8],
    t: Const[Tiling],
) -> None:
    """Scores are [key, query] here. Queries past the end are copied as zeros, and so add nothing."""
    queries, keys, group_size = np.int32(q.shape[2]), k.shape[2], quotient(q.shape[1], k.shape[1])
    b, group, number = block_place(k)
    block_first = number * tiles.owned_rows(t)
    first = np.int32(block_first + tiles.warp_row(t))
    block_query = np.int32(max(0, block_first - (keys - queries)))
    warp_query = np.int32(first - (keys - queries))  # the first that sees one of the warp's keys

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    k_tile, owned_bytes = streamed + 2 * _stage_bytes(t), tiles.owned_rows(t) * pitch
    owned = k_tile + tiles.warp_row(t) * pitch
    h, last_h = np.int32(group * group_size), np.int32(group * group_size + group_size - 1)
    query_arrays = q, d_out, log_sum_exp, minus_delta
    tiles.start_copy(t, k_tile, tiles.source_of(t, k, b, group), block_first, tiles.owned_rows(t))
    tiles.start_copy(t, k_tile + owned_bytes, tiles.source_of(t, v, b, group), block_first, tiles.owned_rows(t))
    _start_query_copies(t, streamed, query_arrays, b, h, block_query)

    dk_sums, dv_sums = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    p, ds = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    k_rows, v_rows = cuda.local.array(FRAGMENTS, np.uint32), cuda.local.array(FRAGMENTS, np.uint32)
    tiles.fill(t, dk_sums, t.width, 0)
    tiles.fill(t, dv_sums, t.width, 0)
    tiles.finish_copies()
    tiles.hold_rows(t, k_rows, owned)
    tiles.hold_rows(t, v_rows, owned + owned_bytes)

    query, stage = block_query, np.int32(0)
    while True:
        next_query, next_stage = np.int32(query + t.tile_rows), np.int32(_stage_bytes(t) - stage)
        if next_query >= queries:
            next_query, h = block_query, np.int32(h + 1)
        if h <= last_h:
            _start_query_copies(t, streamed + next_stage, query_arrays, b, h, next_query)
        for step in ptx.rolled(t.tile_rows // t.step_rows):
            lead = np.int32(query + step * t.step_rows - warp_query)
            q_step = streamed + stage + step * t.step_rows * pitch
            row_values = streamed + stage + 2 * tile_bytes + 4 * (step * t.step_rows + tiles.quad_column())
            if lead > -t.step_rows:
                tiles.fill(t, p, t.step_rows, 0)
                tiles.add_dot_products(t, p, k_rows, owned, q_step)
                tiles.hide_future(t, p, lead, False)
                for n in ptx.unrolled(t.step_rows // 8):
                    shift = tiles.load_shared_pair(row_values + 32 * n)
                    start = tiles.load_shared_pair(row_values + 32 * n + 4 * t.tile_rows)
                    for m in ptx.unrolled(t.row_tiles):
                        for e in ptx.unrolled(4):
                            p[m, n, e] = ptx.exp2(p[m, n, e] * (scale * LOG2_E) - shift[e & 1] * LOG2_E)
                            ds[m, n, e] = start[e & 1]
                tiles.add_dot_products(t, ds, v_rows, owned + owned_bytes, q_step + tile_bytes)
                for m in ptx.unrolled(t.row_tiles):
                    for n in ptx.unrolled(t.step_rows // 8):
                        for e in ptx.unrolled(4):
                            ds[m, n, e] *= p[m, n, e]
                tiles.add_weighted_rows(t, dv_sums, p, q_step + tile_bytes, q)
                tiles.add_weighted_rows(t, dk_sums, ds, q_step, q)
        if h > last_h:
            break
        tiles.finish_copies()
        query, stage = next_query, next_stage

    tiles.store_rows(t, dv_sums, np.float32(1), owned + owned_bytes, dv, b, group, first)
    _rotate_back(t, dk_sums, rope_table, first, keys)
    tiles.store_rows(t, dk_sums, scale, owned, dk, b, group, first)
