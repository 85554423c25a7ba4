"""Attention's forward pass for few queries and many keys, as in decoding, for float16 and bfloat16.

Such a call is bound by reading k and v, and has too few queries to keep a GPU busy. So the heads that share their keys
go through the tensor cores together, as the rows of one tile, and each sequence's keys are split among blocks, and a
block's among its warps. Each part gives an output and a log_sum_exp of its own, which merge exactly:

    log_sum_exp = log(exp(part_log_sum_exps).sum())
    out = (exp(part_log_sum_exps - log_sum_exp)[:, None] * part_outs).sum(axis=0)

To lose nothing when scores are huge, a part keeps its log_sum_exp as a shift and a row sum, and its sums undivided.
"""

import math

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import round_up
from workbench_kernels.params import Array, Const, Count, Float32, In, Index, Out, Pack, Shared, SharedAddress
from workbench_kernels.tensor.attention import masks, quads, score_tiles, variants
from workbench_kernels.tensor.attention import mma_tiles as tiles
from workbench_kernels.tensor.attention.heads import Heads, HeadsIn, HeadsOut, T, block_place, quotient, row_start
from workbench_kernels.tensor.attention.masks import Mask
from workbench_kernels.tensor.attention.mma_forward import softmax_step
from workbench_kernels.tensor.attention.mma_tiles import FRAGMENTS, SUMS, WARP_ROWS, Tiling
from workbench_kernels.tensor.attention.quads import LOG2_E, LOWEST
from workbench_kernels.tensor.attention.variants import TileList, Variant

# A part is a row of float32: the sums, the shift, the row sum, and two spare ones that keep rows aligned.
PART_EXTRA = 4
MERGE_THREADS = 512


def shared_bytes(t: Tiling, stages: int) -> int:
    return int((WARP_ROWS + 2 * stages * t.tile_rows) * tiles.pitch_bytes(t))


def _merged(
    parts: Array[np.float32], first: Index, stride: Count, count: Count, width: Count, column: Index
) -> tuple[Pack, Float32, Float32]:
    """Four columns of the sums, the shift and the row sum of `count` parts together."""
    shift, row_sum, a, b, c, d = LOWEST, np.float32(0), np.float32(0), np.float32(0), np.float32(0), np.float32(0)
    for i in range(count):
        part_shift, part_sum = ptx.load_floats(parts, first + i * stride + width, 2)
        sums, new_max = ptx.load_floats(parts, first + i * stride + column, 4), ptx.maximum(shift, part_shift)
        old, new, shift = ptx.exp2((shift - new_max) * LOG2_E), ptx.exp2((part_shift - new_max) * LOG2_E), new_max
        row_sum = old * row_sum + new * part_sum
        a, b, c, d = old * a + new * sums[0], old * b + new * sums[1], old * c + new * sums[2], old * d + new * sums[3]
    return (a, b, c, d), shift, row_sum


def _store_part(
    parts: Array[np.float32], first: Index, width: Count, column: Index, part: tuple[Pack, Float32, Float32]
) -> None:
    ptx.store_floats(parts, first + column, part[0])
    if column == 0:
        ptx.store_floats(parts, first + width, (part[1], part[2]))


def _store_result(
    out: Heads,
    log_sum_exp: Array[np.float32],
    place: tuple[Index, Index, Index],
    column: Index,
    whole: tuple[Pack, Float32, Float32],
    is_padding: bool,
) -> None:
    (b, h, query), (sums, shift, row_sum), zero = place, whole, np.float32(0)
    is_padding |= row_sum == 0  # a query that sees no key
    inverse = ptx.reciprocal(row_sum)
    values = sums[0] * inverse, sums[1] * inverse, sums[2] * inverse, sums[3] * inverse
    ptx.store_floats(out, row_start(out, b, h, query) + column, (zero, zero, zero, zero) if is_padding else values)
    if log_sum_exp.size and column == 0:
        value = zero if is_padding else shift + math.log(row_sum)
        ptx.store_floats(log_sum_exp, (b * out.shape[1] + h) * out.shape[2] + query, (value,))


def _place_of(row: Index, group: Index, group_size: Count) -> tuple[Index, Index]:
    """The head and the query of one of a group's rows."""
    query = quotient(row, group_size)
    return np.int32(group * group_size + row - query * group_size), np.int32(query)


def _start_stage(
    t: Tiling, stage: SharedAddress, k: tiles.Source, v: tiles.Source, tile_list: TileList, at: Index, stop_at: Index
) -> None:
    if at < stop_at:
        key, _ = variants.tile_at(tile_list, at, t.tile_rows)
        tiles.start_copy(t, stage, k, key, t.tile_rows)
        tiles.start_copy(t, stage + t.tile_rows * tiles.pitch_bytes(t), v, key, t.tile_rows)
    ptx.commit_copies()


def _await_stage(stages: Count) -> None:
    """For 2 or 3 stages. After this barrier the oldest stage has landed, and the one before it is free."""
    if stages == 2:
        ptx.await_copies()
    else:
        ptx.await_older_copies()
    cuda.syncthreads()


def attend(
    q: HeadsIn[T],
    k: HeadsIn[T],
    v: HeadsIn[T],
    out: HeadsOut[T],
    log_sum_exp: Out[np.float32],
    parts: Out[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    variant: Variant,
    scale: np.float32,
    shared: Shared[np.uint8],
    t: Const[Tiling],
    stages: Const[int],
) -> None:
    """blockIdx.y picks the share of the keys. With several, it writes `parts` [B, H, Tq, shares, d + 4] for `merge`."""
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    b, group, number = block_place(k)
    band = masks.band_of(mask, lengths, b, q.shape[2], k.shape[2])
    group_size, first_row = quotient(q.shape[1], k.shape[1]), number * WARP_ROWS
    start, stop = masks.columns_visited(variant.documents, band, b, 0, band.rows)
    tile_list = variants.list_for(variant.tile_lists, b, group, 0, q.shape[2])
    at, stop_at = variants.steps_between(tile_list, start, stop, t.tile_rows)
    share = quotient(max(stop_at - at, 0) + cuda.gridDim.y - 1, cuda.gridDim.y)
    share = round_up(share, t.tile_rows if variants.has_mask_mod(variant) else t.step_rows)
    at = np.int32(at + cuda.blockIdx.y * share)
    stop_at = np.int32(min(stop_at, at + share))
    stop = stop if variants.has_mask_mod(variant) else stop_at

    pitch, tile_bytes = tiles.pitch_bytes(t), t.tile_rows * tiles.pitch_bytes(t)
    streamed = ptx.shared_address(shared, 0)
    q_tile = streamed + 2 * stages * tile_bytes
    k_source, v_source = tiles.source_of(t, k, b, group, stop), tiles.source_of(t, v, b, group, stop)
    for piece in range(cuda.threadIdx.x, WARP_ROWS * t.width // 8, 32 * t.warps):
        row, column = divmod(piece, t.width // 8)
        h, query = _place_of(first_row + row, group, group_size)
        address = ptx.address(q, row_start(q, b, h, query) + 8 * column)
        tiles.copy_16_bytes(q_tile + row * pitch + 16 * column, address, query, band.rows)
    for i in ptx.unrolled(stages - 1):
        _start_stage(t, streamed + 2 * i * tile_bytes, k_source, v_source, tile_list, at + i * t.tile_rows, stop_at)

    sums, scores = cuda.local.array(SUMS, np.float32), cuda.local.array(SUMS, np.float32)
    shifts, row_sum = cuda.local.array(2, np.float32), cuda.local.array(2, np.float32)
    q_rows, softmax_scale = cuda.local.array(FRAGMENTS, np.uint32), score_tiles.softmax_scale(variant, scale)
    quads.clear(sums, t.width)
    shifts[0], shifts[1], row_sum[0], row_sum[1] = LOWEST, LOWEST, 0, 0
    rows = quads.thread_rows(first_row)
    upper, lower = _place_of(rows[0], group, group_size), _place_of(rows[1], group, group_size)
    own_rows = score_tiles.rows_of(variant, band, b, (upper[1], lower[1]))
    _await_stage(stages)
    tiles.hold_rows(t, q_rows, q_tile)

    stage, step_row = np.int32(0), (cuda.threadIdx.x >> 5) * t.step_rows
    last_stage = free_stage = np.int32(2 * (stages - 1) * tile_bytes)
    while at < stop_at:
        _start_stage(t, streamed + free_stage, k_source, v_source, tile_list, at + (stages - 1) * t.tile_rows, stop_at)
        key, is_cut = variants.tile_at(tile_list, at, t.tile_rows)
        step_key, k_step = np.int32(key + step_row), streamed + stage + step_row * pitch
        if step_key < stop:
            quads.clear(scores, t.step_rows)
            tiles.add_dot_products(t, scores, q_rows, q_tile, k_step)
            tile = score_tiles.Tile(own_rows, (upper[0], lower[0]), step_key, t.step_rows, is_cut, False)
            score_tiles.modify_and_mask(scores, None, tile, variant, scale)
            softmax_step(t, scores, sums, shifts, row_sum, softmax_scale)
            tiles.add_weighted_rows(t, sums, scores, k_step + tile_bytes, v)
        _await_stage(stages)
        at, free_stage = np.int32(at + t.tile_rows), stage
        stage = np.int32(0 if stage == last_stage else stage + 2 * tile_bytes)

    # The warps' parts meet in the memory that the tiles were in.
    part_length = t.width + PART_EXTRA
    warp_parts = ptx.view(shared, 0, t.warps * WARP_ROWS * part_length, np.float32)
    for half in ptx.unrolled(2):
        part = quads.thread_rows(tiles.warp_row())[half] * part_length
        for n in ptx.unrolled(t.width // 8):
            ptx.store_floats(warp_parts, part + 8 * n + quads.first_column(), ptx.take(sums, 4 * n + 2 * half, 2))
        whole = quads.total(row_sum[half])
        if quads.first_column() == 0:
            ptx.store_floats(warp_parts, part + t.width, (shifts[half] * softmax_scale, whole))
    cuda.syncthreads()
    for piece in range(
        cuda.threadIdx.x, min(WARP_ROWS, group_size * q.shape[2] - first_row) * t.width // 4, 32 * t.warps
    ):
        row, column = piece // (t.width // 4), 4 * (piece % (t.width // 4))
        h, query = _place_of(first_row + row, group, group_size)
        merged = _merged(warp_parts, row * part_length, WARP_ROWS * part_length, t.warps, t.width, column)
        if cuda.gridDim.y == 1:
            _store_result(out, log_sum_exp, (b, h, query), column, merged, query >= band.rows)
        else:
            part = (((b * q.shape[1] + h) * q.shape[2] + query) * cuda.gridDim.y + cuda.blockIdx.y) * part_length
            _store_part(parts, part, t.width, column, merged)


def merge(
    parts: In[np.float32],
    out: HeadsOut[T],
    log_sum_exp: Out[np.float32],
    lengths: In[np.int32],
    mask: Mask,
    keys: int,
    gathered: Shared[np.float32],
) -> None:
    """A block merges one query's parts. Its x axis goes along the row, and each y takes some of the parts first."""
    ptx.await_previous_kernel()
    ptx.release_next_kernel()
    _, heads, queries, shares, part_length = parts.shape
    width, column, y = part_length - PART_EXTRA, 4 * cuda.threadIdx.x, cuda.threadIdx.y
    first = (cuda.blockIdx.x * shares + y) * part_length
    count = quotient(shares - y + cuda.blockDim.y - 1, cuda.blockDim.y)
    _store_part(
        gathered,
        y * part_length,
        width,
        column,
        _merged(parts, first, cuda.blockDim.y * part_length, count, width, column),
    )
    cuda.syncthreads()
    if y == 0:
        head = quotient(cuda.blockIdx.x, queries)
        b, query = quotient(head, heads), cuda.blockIdx.x - head * queries
        is_padding = query >= masks.band_of(mask, lengths, b, queries, keys).rows
        merged = _merged(gathered, 0, part_length, cuda.blockDim.y, width, column)
        _store_result(out, log_sum_exp, (b, head - b * heads, query), column, merged, is_padding)
