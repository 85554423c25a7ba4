"""What the mma.sync kernels are made of: tiles of 16-bit rows in shared memory, and their products.

A warp owns 16 rows, whose sums have the layout that `quads` describes. Two streamed tiles of each array are in shared
memory at a time: one in use, one on its way. Local arrays have room for the widest head, but only the entries that a
tiling uses become registers.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.params import Address, Count, Float32, Index, Pack, Registers, SharedAddress, Word
from workbench_kernels.tensor.attention import quads
from workbench_kernels.tensor.attention.heads import Heads, row_start

MAX_WIDTH, WARP_ROWS = 256, 16
SUMS, FRAGMENTS = MAX_WIDTH // 2, MAX_WIDTH // 4


class Tiling(NamedTuple):
    is_bfloat16: bool
    width: int  # of a head; a multiple of 16
    warps: int
    tile_rows: int  # streamed between two barriers
    step_rows: int  # of those, how many a warp multiplies at a time
    holds_rows: bool  # whether owned rows stay in registers, or are read from shared memory at each step
    is_memory_bound: bool = False  # streamed rows are read only once, and little is done with them


class Source(NamedTuple):
    """The rows of one head, as a thread that copies them sees them."""

    address: Address  # of the thread's 16 bytes of row 0
    stride_bytes: Count
    stop: Index


def _copy_16_bytes_now(target: SharedAddress, source: Address, row: Index, stop: Index) -> None:
    zero = np.uint32(0)
    words = ptx.load_words(ptx.at_address(source, 4, np.uint32), 0, 4) if row < stop else (zero, zero, zero, zero)
    ptx.store_words(ptx.at_shared_address(target, 4, np.uint32), 0, words)


def _copy_4_bytes_now(target: SharedAddress, source: Address, row: Index, stop: Index) -> None:
    word = ptx.at_address(source, 1, np.uint32)[0] if row < stop else np.uint32(0)
    ptx.at_shared_address(target, 1, np.uint32)[0] = word


def _store_word(target: SharedAddress, word: Word) -> None:
    ptx.at_shared_address(target, 1, np.uint32)[0] = word


def _load_four_words(source: SharedAddress) -> Pack:
    return ptx.load_words(ptx.at_shared_address(source, 4, np.uint32), 0, 4)


# (target, source, row, stop): copies zeros, and reads nothing, when the row is past the end.
_COPY = "{{ .reg .pred p; setp.ge.s32 p, $2, $3; cp.async.{}.shared.global{} [$0], [$1], {}, p; }}"
copy_16_bytes = ptx.instruction(
    _COPY.format("cg", ".L2::128B", 16), "", "u32 u64 s32 s32", since=80, plain=_copy_16_bytes_now
)
# The same, for bytes that should be the first to leave the L2 cache.
_copy_16_bytes_once = ptx.instruction(
    "{ .reg .pred p; .reg .b64 policy; setp.ge.s32 p, $2, $3; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    "cp.async.cg.shared.global.L2::cache_hint.L2::128B [$0], [$1], 16, p, policy; }",
    "",
    "u32 u64 s32 s32",
    since=80,
    plain=_copy_16_bytes_now,
)
copy_4_bytes = ptx.instruction(_COPY.format("ca", "", 4), "", "u32 u64 s32 s32", since=80, plain=_copy_4_bytes_now)
# Spelled out, so that the compiler does not keep a 64-bit offset in registers for every row.
_row_address = ptx.instruction(
    "mad.wide.s32 $0, $1, $2, $3;",
    "u64",
    "s32 s32 u64",
    plain=lambda row, stride, start: np.int64(start) + row * stride,
)
_store_shared = ptx.instruction("st.shared.b32 [$0], $1;", "", "u32 u32", plain=_store_word)
_load_shared = ptx.instruction(
    "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "u32 " * 4, "u32", volatile=True, plain=_load_four_words
)


def pitch_bytes(t: Tiling) -> Count:
    """16 spare bytes put eight rows in a column on different banks, with no swizzle to compute.

    32 make two rows share a bank, but keep copies aligned to memory's sectors: on an H200 they then run 4% faster.
    """
    return 2 * t.width + (32 if t.is_memory_bound else 16)


def owned_rows(t: Tiling) -> Count:
    """Of a block."""
    return t.warps * WARP_ROWS


def warp_row() -> Index:
    """The first of the block's rows that this warp owns."""
    return np.int32((cuda.threadIdx.x >> 5) * WARP_ROWS)


def first_query(t: Tiling, number: Index, queries: Count) -> Index:
    """Of a block that owns queries. The last ones see the most keys, so they are block number 0."""
    return np.int32(((queries - 1) // owned_rows(t) - number) * owned_rows(t))


def copy_lanes(t: Tiling) -> Count:
    """How many threads share a row when it is copied, 16 bytes each."""
    return 8 if t.width <= 64 else 16 if t.width <= 128 else 32


def source_of(t: Tiling, array: Heads, b: Index, head: Index, stop: Index) -> Source:
    column = 8 * (cuda.threadIdx.x & (copy_lanes(t) - 1))
    return Source(ptx.address(array, row_start(array, b, head, 0) + column), np.int32(array.strides[2]), np.int32(stop))


def start_copy(t: Tiling, tile: SharedAddress, source: Source, first: Index, count: Count) -> None:
    """The whole block starts to copy `count` rows, from row `first`. Those past the source's stop become zeros."""
    lanes = copy_lanes(t)
    row, piece = np.uint32(cuda.threadIdx.x) // lanes, cuda.threadIdx.x & (lanes - 1)
    rows_at_once = t.warps * 32 // lanes
    if piece < t.width // 8:
        for i in ptx.unrolled(count // rows_at_once):
            at = row + i * rows_at_once
            address = _row_address(first + at, source.stride_bytes, source.address)
            target = tile + at * pitch_bytes(t) + 16 * piece
            if t.is_memory_bound:
                _copy_16_bytes_once(target, address, first + at, source.stop)
            else:
                copy_16_bytes(target, address, first + at, source.stop)


def finish_copies() -> None:
    """After this barrier the copied tile is whole, and no warp still reads the other."""
    ptx.await_copies()
    cuda.syncthreads()


def _square(t: Tiling, rows: SharedAddress, i: Index, j: Index) -> SharedAddress:
    """This lane's address for ldmatrix in the 16 x 16 square (i, j), whose quarters come column by column."""
    lane = cuda.threadIdx.x & 31
    return rows + (16 * i + (lane & 15)) * pitch_bytes(t) + 32 * j + 16 * (lane >> 4)


def hold_rows(t: Tiling, fragments: Registers, owned: SharedAddress) -> None:
    if t.holds_rows:
        for k in ptx.unrolled(t.width // 16):
            a = ptx.load_matrices(_square(t, owned, 0, k))
            fragments[4 * k], fragments[4 * k + 1], fragments[4 * k + 2], fragments[4 * k + 3] = a


def add_dot_products(
    t: Tiling, sums: Registers, fragments: Registers, owned: SharedAddress, streamed: SharedAddress
) -> None:
    """sums += owned @ streamed.T, for one step."""
    lane = cuda.threadIdx.x & 31
    # Here the quarters of a square come row by row.
    corner = streamed + ((lane & 7) + 8 * (lane >> 4)) * pitch_bytes(t) + 2 * (lane & 8)
    for k in ptx.unrolled(t.width // 16):
        a = ptx.take(fragments, 4 * k, 4) if t.holds_rows else ptx.load_matrices(_square(t, owned, 0, k))
        for n in ptx.unrolled(t.step_rows // 16):
            b = ptx.load_matrices(corner + 16 * n * pitch_bytes(t) + 32 * k)
            ptx.accumulate(t.is_bfloat16, sums, 2 * n, a, b[0], b[1])
            ptx.accumulate(t.is_bfloat16, sums, 2 * n + 1, a, b[2], b[3])


def add_weighted_rows(t: Tiling, sums: Registers, weights: Registers, streamed: SharedAddress, like: Heads) -> None:
    """sums += weights @ streamed, for one step. The weights are rounded to `like`'s type."""
    for k in ptx.unrolled(t.step_rows // 16):
        # The sums of 16 columns have just the layout of mma's left operand.
        a = ptx.pack(like, ptx.take(weights, 8 * k, 8))
        for n in ptx.unrolled(t.width // 16):
            b = ptx.load_transposed(_square(t, streamed, k, n))
            ptx.accumulate(t.is_bfloat16, sums, 2 * n, a, b[0], b[1])
            ptx.accumulate(t.is_bfloat16, sums, 2 * n + 1, a, b[2], b[3])


def store_rows(
    t: Tiling, sums: Registers, factor: Float32, owned: SharedAddress, array: Heads, start: Index, count: Count
) -> None:
    """Write up to `count` of the warp's rows, times `factor`, from index `start`. Through `owned` they become whole."""
    cuda.syncwarp()
    for i in ptx.unrolled(t.width // 4):
        word = ptx.pack(array, (sums[2 * i] * factor, sums[2 * i + 1] * factor))[0]
        column = quads.first_column() + quads.column_offset(2 * i)
        _store_shared(owned + quads.thread_rows(0)[quads.half_of(2 * i)] * pitch_bytes(t) + 2 * column, word)
    cuda.syncwarp()
    lanes = copy_lanes(t)
    piece = cuda.threadIdx.x & (lanes - 1)
    for i in ptx.unrolled(lanes // 2):
        row = (cuda.threadIdx.x & 31) // lanes + i * (32 // lanes)
        if piece < t.width // 8 and np.int32(row) < np.int32(count):
            words = _load_shared(owned + row * pitch_bytes(t) + 16 * piece)
            ptx.store_words(array, start + row * (array.strides[2] >> 1) + 8 * piece, words)
