"""What the tensor-core methods share: work on a warp's 16 rows of sums, in the layout that mma and wgmma give them.

A thread holds parts of two rows, eight apart, which are its *halves*. Its sum i is in half `half_of(i)`, at column
`first_column() + column_offset(i)`. So four neighbouring lanes, a *quad*, hold a row between them, and a thread has
N / 2 sums of N columns.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import sum_over_lanes
from workbench_kernels.params import Array, Count, Float32, Index, Pack, Registers, Word
from workbench_kernels.tensor.attention import scores
from workbench_kernels.tensor.attention.heads import Heads, row_start
from workbench_kernels.tensor.attention.masks import Band

LOG2_E = np.float32(1.4426950408889634)
# A row's first maximum is finite, so that a run of -inf scores gives weights of 0 and not NaN.
LOWEST = np.finfo(np.float32).min
any_in_warp = ptx.instruction(
    "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, 0xffffffff; }",
    "u32",
    "u32",
    volatile=True,
    plain=lambda vote: cuda.ballot_sync(ptx.FULL_WARP, vote != 0),
)
_swap_word = ptx.instruction(
    "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;",
    "u32",
    "u32 u32",
    volatile=True,
    plain=lambda word, lanes: cuda.shfl_xor_sync(ptx.FULL_WARP, np.int32(word), lanes),
)
load_shared_pair = ptx.instruction(
    "ld.shared.v2.f32 {$0, $1}, [$2];",
    "f32 f32",
    "u32",
    volatile=True,
    plain=lambda source: ptx.load_floats(ptx.at_shared_address(source, 2, np.float32), 0, 2),
)


class Tile(NamedTuple):
    """Where a thread's scores lie in their sequence's band."""

    band: Band
    heads: tuple[Index, Index]  # the query head of each half
    rows: tuple[Index, Index]
    start: Index  # the tile's first column
    columns: Count  # a constant


def half_of(i: Index) -> Index:
    return i >> 1 & 1


def column_offset(i: Index) -> Count:
    return 8 * (i >> 2) + (i & 1)


def first_column() -> Index:
    return np.int32(2 * (cuda.threadIdx.x & 3))


def thread_rows(warp_row: Index) -> tuple[Index, Index]:
    """The rows of this thread's halves, given the warp's first."""
    row = np.int32(warp_row + ((cuda.threadIdx.x & 31) >> 2))
    return row, np.int32(row + 8)


def clear(sums: Registers, columns: Count) -> None:
    for i in ptx.unrolled(columns // 2):
        sums[i] = 0


def adjust(products: Registers, slopes: Registers, tile: Tile, scale: Float32, owns_keys: bool) -> None:
    """Apply `scores.adjust`. The products stay unscaled, since the scale costs nothing as part of the exponential."""
    band = tile.band
    first_position = band.rows - band.columns if owns_keys else band.columns - band.rows
    for i in ptx.unrolled(tile.columns // 2):
        row, column = tile.rows[half_of(i)], np.int32(tile.start + first_column() + column_offset(i))
        query, key = (column, row) if owns_keys else (row, column)
        score, slope = scores.adjust(products[i] * scale, tile.heads[half_of(i)], np.int32(query + first_position), key)
        products[i], slopes[i] = np.float32(score) * (np.float32(1) / scale), slope


def hide_masked(products: Registers, tile: Tile) -> None:
    """Set what lies outside the band to -inf. Most tiles lie wholly inside, and skip both loops."""
    band, column = tile.band, np.int32(tile.start + first_column())
    last, also_last = _last_seen(band, tile.rows[0]), _last_seen(band, tile.rows[1])
    if any_in_warp(np.int32(tile.start + tile.columns - 1) > min(last, also_last)):
        for i in ptx.unrolled(tile.columns // 2):
            if np.int32(column_offset(i)) > np.int32((also_last if half_of(i) else last) - column):
                products[i] = -np.inf
    first, also_first = _first_seen(band, tile.rows[0]), _first_seen(band, tile.rows[1])
    if any_in_warp(tile.start < max(first, also_first)):
        for i in ptx.unrolled(tile.columns // 2):
            if np.int32(column_offset(i)) < np.int32((also_first if half_of(i) else first) - column):
                products[i] = -np.inf


def _first_seen(band: Band, row: Index) -> Index:
    return max(np.int32(row + band.low), np.int32(0))


def _last_seen(band: Band, row: Index) -> Index:
    return np.int32(min(np.int64(row) + band.high, band.columns - 1))


def total(value: Float32) -> Float32:
    return sum_over_lanes(value, 1, 4)


def maximum(value: Float32) -> Float32:
    value = ptx.maximum(value, ptx.shuffle_xor(value, 1))
    return ptx.maximum(value, ptx.shuffle_xor(value, 2))


def _trade(first: Word, second: Word, distance: Count) -> tuple[Word, Word]:
    """Transpose the 2 x 2 words that this lane and the one `distance` away hold."""
    is_upper = cuda.threadIdx.x & distance != 0
    received = _swap_word(first if is_upper else second, distance)
    return (received, second) if is_upper else (first, received)


def gather_pack(sums: Registers, part: Index, half: Index, factor: Float32, like: Heads) -> Pack:
    """A row's eight sums from column 32 * part + 4 * first_column(), times `factor`, as words of `like`'s type."""
    words = cuda.local.array(4, np.uint32)
    for n in ptx.unrolled(4):
        i = 16 * part + 4 * n + 2 * half
        words[n] = ptx.pack(like, (sums[i] * factor, sums[i + 1] * factor))[0]
    words[0], words[1] = _trade(words[0], words[1], 1)
    words[2], words[3] = _trade(words[2], words[3], 1)
    words[0], words[2] = _trade(words[0], words[2], 2)
    words[1], words[3] = _trade(words[1], words[3], 2)
    return ptx.take(words, 0, 4)


def row_dot(width: Count, left: Heads, right: Heads, b: Index, head: Index, row: Index) -> Float32:
    """The dot product of a row of each array."""
    part, left_row, right_row = np.float32(0), row_start(left, b, head, row), row_start(right, b, head, row)
    for piece in ptx.unrolled((width + 31) // 32):
        column = 32 * piece + 4 * first_column()
        if column < width:
            these, those = ptx.load_floats(left, left_row + column, 8), ptx.load_floats(right, right_row + column, 8)
            for i in ptx.unrolled(8):
                part += these[i] * those[i]
    return total(part)


def rotate_back(width: Count, sums: Registers, half: Index, table: Array[np.float32], position: Index) -> None:
    """RoPE's backward pass on sums[4 n + 2 half + e]. A lane holds both elements of each of its pairs."""
    angles = position * width + first_column()
    for n in ptx.unrolled(width // 16):
        cos, sin = ptx.load_floats(table, angles + 8 * n, 2), ptx.load_floats(table, angles + width // 2 + 8 * n, 2)
        for e in ptx.unrolled(2):
            i = 4 * n + 2 * half + e
            low, high = sums[i], sums[i + width // 4]
            sums[i], sums[i + width // 4] = low * cos[e] + high * sin[e], high * cos[e] - low * sin[e]
