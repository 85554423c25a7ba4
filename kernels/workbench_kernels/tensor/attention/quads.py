"""What the tensor-core methods share: work on a warp's 16 rows of sums, in the layout that mma and wgmma give them.

A thread holds parts of two rows, eight apart, which are its *halves*. Its sum i is in half `half_of(i)`, at column
`first_column() + column_offset(i)`. So four neighbouring lanes, a *quad*, hold a row between them, and a thread has
N / 2 sums of N columns.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import sum_over_lanes
from workbench_kernels.params import Array, Count, Float32, Index, Pack, Registers, Word
from workbench_kernels.tensor.attention.heads import Heads, row_start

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
        i = min(16 * part + 4 * n, sums.size - 4) + 2 * half  # the last part may be short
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
