"""What the tensor-core attention kernels are made of: tiles of 16-bit rows in shared memory, and their products.

In all three kernels a warp *owns* some rows (queries, or keys) and keeps their sums in registers, while the rows of
the other kind *stream* past in tiles. Two tiles are in shared memory at a time: one in use, one on its way.

Sums have mma's layout: sums[m, n, e] is row 16 m + 8 (e // 2) + lane // 4, column 8 n + 2 (lane % 4) + e % 2. So four
neighbouring lanes, a quad, hold a row. Only the entries that a tiling uses become registers.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.collectives import sum_over_lanes
from workbench_kernels.tensor.attention_rows import row_start

MAX_WIDTH = 128
SUMS = (2, MAX_WIDTH // 8, 4)
FRAGMENTS = (2, MAX_WIDTH // 16, 4)
ROW_VALUES = (2, 2)
LOG2_E = np.float32(1.4426950408889634)


class Tiling(NamedTuple):
    is_bfloat16: bool
    width: int  # of a head; a multiple of 16
    warps: int
    row_tiles: int  # a warp owns 16 rows for each: 1 or 2
    tile_rows: int  # streamed between two barriers
    step_rows: int  # of those, how many are multiplied at a time
    holds_rows: bool  # whether owned rows stay in registers, or are read from shared memory at each step


_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, "
    "{$10, $11, $12, $13};"
)
_mma_f16 = ptx.instruction(_MMA.replace("TYPE", "f16"), "f32 " * 4, "u32 " * 6 + "f32 " * 4, volatile=True)
_mma_bf16 = ptx.instruction(_MMA.replace("TYPE", "bf16"), "f32 " * 4, "u32 " * 6 + "f32 " * 4, volatile=True)
_LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4FORM.shared.b16 {$0, $1, $2, $3}, [$4];"
_load_matrices = ptx.instruction(_LDMATRIX.replace("FORM", ""), "u32 " * 4, "u32", volatile=True)
_load_transposed = ptx.instruction(_LDMATRIX.replace("FORM", ".trans"), "u32 " * 4, "u32", volatile=True)
# (target, source, row, rows): copies zeros, and reads nothing, when the row is past the end.
_COPY = "{ .reg .pred p; setp.ge.s32 p, $2, $3; cp.async.CACHE.shared.global [$0], [$1], BYTES, p; }"
_copy_16_bytes = ptx.instruction(_COPY.replace("CACHE", "cg").replace("BYTES", "16"), "", "u32 u64 s32 s32")
copy_4_bytes = ptx.instruction(_COPY.replace("CACHE", "ca").replace("BYTES", "4"), "", "u32 u64 s32 s32")
_await_copies = ptx.instruction("cp.async.wait_all;", memory=True)
# Spelled out, so that the compiler does not keep a 64-bit offset in registers for every row.
_row_address = ptx.instruction("mad.wide.s32 $0, $1, $2, $3;", "u64", "s32 s32 u64")
_store_shared = ptx.instruction("st.shared.b32 [$0], $1;", "", "u32 u32")
_load_shared = ptx.instruction("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "u32 " * 4, "u32", volatile=True)
load_shared_pair = ptx.instruction("ld.shared.v2.f32 {$0, $1}, [$2];", "f32 f32", "u32", volatile=True)


def pitch_bytes(t: Any) -> Any:
    """The 16 spare bytes put eight rows in a column on different banks, with no swizzle to compute."""
    return 2 * t.width + 16


def owned_rows(t: Any) -> Any:
    """Of a block."""
    return t.warps * t.row_tiles * 16


def warp_row(t: Any) -> Any:
    """The first of the block's rows that this warp owns."""
    return np.int32((cuda.threadIdx.x >> 5) * t.row_tiles * 16)


def place_queries(t: Any, number: Any, queries: Any, keys: Any) -> Any:
    """For a kernel whose blocks own queries; the last see the most keys, so they are block number 0.

    Gives the block's first query, the warp's, that one's position, and how many keys the block and the warp see.
    """
    block_first = ((queries - 1) // owned_rows(t) - number) * owned_rows(t)
    first = np.int32(block_first + warp_row(t))
    position = np.int32(first + keys - queries)
    block_keys = np.int32(min(keys, block_first + owned_rows(t) + keys - queries))
    warp_keys = np.int32(min(keys, position + 16 * t.row_tiles) if first < queries else 0)
    return block_first, first, position, block_keys, warp_keys


def quad_row(m: Any, half: Any) -> Any:
    """Which of the warp's rows sums[m, :, 2 * half] is in."""
    return np.int32(16 * m + 8 * half + ((cuda.threadIdx.x & 31) >> 2))


def quad_column() -> Any:
    return np.int32(2 * (cuda.threadIdx.x & 3))


def quad_sum(value: Any) -> Any:
    return sum_over_lanes(value, 1, 4)


def quad_max(value: Any) -> Any:
    value = ptx.maximum(value, ptx.shuffle_xor(value, 1))
    return ptx.maximum(value, ptx.shuffle_xor(value, 2))


def _copy_lanes(t: Any) -> Any:
    """How many threads share a row when it is copied, 16 bytes each."""
    return 8 if t.width <= 64 else 16


def source_of(t: Any, array: Any, b: Any, head: Any) -> Any:
    """What `start_copy` needs to know about array[b, head]."""
    column = 8 * (cuda.threadIdx.x & (_copy_lanes(t) - 1))
    return ptx.address(array, row_start(array, b, head, 0) + column), np.int32(array.strides[2]), array.shape[2]


def start_copy(t: Any, tile: Any, source: Any, first: Any, count: Any) -> None:
    """The whole block starts to copy `count` rows, from row `first`, to the shared address `tile`."""
    address, stride, length = source
    lanes = _copy_lanes(t)
    row, piece = np.uint32(cuda.threadIdx.x) // lanes, cuda.threadIdx.x & (lanes - 1)
    rows_at_once = t.warps * 32 // lanes
    if piece < t.width // 8:
        for i in ptx.unrolled(count // rows_at_once):
            at = row + i * rows_at_once
            target = tile + at * pitch_bytes(t) + 16 * piece
            _copy_16_bytes(target, _row_address(first + at, stride, address), first + at, length)


def finish_copies() -> None:
    """After this barrier the copied tile is whole, and no warp still reads the other."""
    _await_copies()
    cuda.syncthreads()


def fill(t: Any, sums: Any, columns: Any, value: Any) -> None:
    for m in ptx.unrolled(t.row_tiles):
        for n in ptx.unrolled(columns // 8):
            for e in ptx.unrolled(4):
                sums[m, n, e] = value


def _accumulate(t: Any, sums: Any, m: Any, n: Any, a: Any, b0: Any, b1: Any) -> None:
    c = sums[m, n, 0], sums[m, n, 1], sums[m, n, 2], sums[m, n, 3]
    if t.is_bfloat16:
        c = _mma_bf16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    else:
        c = _mma_f16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    sums[m, n, 0], sums[m, n, 1], sums[m, n, 2], sums[m, n, 3] = c


def _square(t: Any, rows: Any, i: Any, j: Any) -> Any:
    """This lane's address for ldmatrix in the 16 x 16 square (i, j), whose quarters come column by column."""
    lane = cuda.threadIdx.x & 31
    return rows + (16 * i + (lane & 15)) * pitch_bytes(t) + 32 * j + 16 * (lane >> 4)


def hold_rows(t: Any, fragments: Any, owned: Any) -> None:
    if t.holds_rows:
        for m in ptx.unrolled(t.row_tiles):
            for k in ptx.unrolled(t.width // 16):
                a = _load_matrices(_square(t, owned, m, k))
                fragments[m, k, 0], fragments[m, k, 1], fragments[m, k, 2], fragments[m, k, 3] = a


def add_dot_products(t: Any, sums: Any, fragments: Any, owned: Any, streamed: Any) -> None:
    """sums[owned row, streamed row] += their dot product, for one step. The last two arguments are addresses."""
    lane = cuda.threadIdx.x & 31
    # Here the quarters of a square come row by row.
    corner = streamed + ((lane & 7) + 8 * (lane >> 4)) * pitch_bytes(t) + 2 * (lane & 8)
    for k in ptx.unrolled(t.width // 16):
        if not t.holds_rows:
            for m in ptx.unrolled(t.row_tiles):
                a = _load_matrices(_square(t, owned, m, k))
                fragments[m, k, 0], fragments[m, k, 1], fragments[m, k, 2], fragments[m, k, 3] = a
        for n in ptx.unrolled(t.step_rows // 16):
            b = _load_matrices(corner + 16 * n * pitch_bytes(t) + 32 * k)
            for m in ptx.unrolled(t.row_tiles):
                a = fragments[m, k, 0], fragments[m, k, 1], fragments[m, k, 2], fragments[m, k, 3]
                _accumulate(t, sums, m, 2 * n, a, b[0], b[1])
                _accumulate(t, sums, m, 2 * n + 1, a, b[2], b[3])


def add_weighted_rows(t: Any, sums: Any, weights: Any, streamed: Any, like: Any) -> None:
    """sums[owned row] += weights[owned row, streamed row] * streamed row. Weights are rounded to `like`'s type."""
    for k in ptx.unrolled(t.step_rows // 16):
        for n in ptx.unrolled(t.width // 16):
            b = _load_transposed(_square(t, streamed, k, n))
            for m in ptx.unrolled(t.row_tiles):
                # Two neighbouring tiles of sums have just the layout of mma's left operand.
                a = ptx.pack(like, ptx.take(weights, (m * SUMS[1] + 2 * k) * 4, 8))
                _accumulate(t, sums, m, 2 * n, a, b[0], b[1])
                _accumulate(t, sums, m, 2 * n + 1, a, b[2], b[3])


def hide_future(t: Any, scores: Any, lead: Any, owns_queries: Any) -> None:
    """Set masked scores to -inf. `lead` is the first query's position less the first key's."""
    sign = 1 if owns_queries else -1
    if np.int32(lead) < (t.step_rows if owns_queries else 16 * t.row_tiles) - 1:
        slack = np.int32(lead + sign * (quad_row(0, 0) - quad_column()))
        for m in ptx.unrolled(t.row_tiles):
            for n in ptx.unrolled(t.step_rows // 8):
                for e in ptx.unrolled(4):
                    if slack < np.int32(sign * (8 * n + (e & 1) - 16 * m - 8 * (e >> 1))):
                        scores[m, n, e] = -np.inf


def store_rows(t: Any, sums: Any, factor: Any, owned: Any, array: Any, b: Any, head: Any, first: Any) -> None:
    """Write the warp's sums times `factor` to array[b, head, first:]. Passing through `owned` makes whole rows."""
    cuda.syncwarp()
    for m in ptx.unrolled(t.row_tiles):
        for n in ptx.unrolled(t.width // 8):
            for half in ptx.unrolled(2):
                word = ptx.pack(array, (sums[m, n, 2 * half] * factor, sums[m, n, 2 * half + 1] * factor))[0]
                _store_shared(owned + quad_row(m, half) * pitch_bytes(t) + 16 * n + 2 * quad_column(), word)
    cuda.syncwarp()
    lanes = _copy_lanes(t)
    piece, start = cuda.threadIdx.x & (lanes - 1), row_start(array, b, head, first)
    for i in ptx.unrolled(t.row_tiles * lanes // 2):
        row = (cuda.threadIdx.x & 31) // lanes + i * (32 // lanes)
        if piece < t.width // 8 and np.int32(first + row) < np.int32(array.shape[2]):
            words = _load_shared(owned + row * pitch_bytes(t) + 16 * piece)
            ptx.store_words(array, start + row * (array.strides[2] >> 1) + 8 * piece, words)
