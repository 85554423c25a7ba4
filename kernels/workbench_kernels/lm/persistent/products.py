"""The block's rows of `inputs @ matrix.T`, and what becomes of them.

A tile is 16 rows of the matrix, and a tile of the MLP's gate is followed by its partner. A tile passes through
the ring in chunks of columns. The warps share each chunk's columns, and add up their parts once per tile. Then a
thread owns two neighbouring rows of one sequence.

RMSNorm is folded into the product that follows it, so that the inputs are used just as they arrive. The weights are
multiplied by its gains, the squares are summed beside the products, and the totals are scaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.lm.persistent import mailboxes, ring
from workbench_kernels.lm.persistent.layout import (
    ABSENT,
    PART_FLOATS,
    SUM_BUFFERS,
    SUMS_PITCH,
    THREADS,
    TILE_ROWS,
    TILE_SEQUENCES,
    TILES_DONE,
    WARPS,
    WIDTH_MULTIPLE,
    Block,
    Dims,
    Pair,
    lane_index,
    load_float,
    load_pair,
    mma,
    own_rows,
    qkv_width,
    quotient,
    store_floats,
    sync_warps,
    thread_index,
)
from workbench_kernels.lm.persistent.mailboxes import VECTOR
from workbench_kernels.params import Address, Array, Count, Float32, Index, Registers, SharedAddress

# The columns that all the warps cover with one ldmatrix of the inputs each.
STRIDE = WARPS * WIDTH_MULTIPLE
_MAX_STRIDES = ring.ROW_ELEMENTS // STRIDE
_CHUNK_WORDS = _MAX_STRIDES, 8
# The kinds of tile. An up projection's needs the gains, but has the same squares as its gate.
_PLAIN, _NORMALISED, _UP = np.arange(3)

# A lane's four products, as in mma, and its sum of squares.
Part = tuple[Float32, ...]

# Being volatile keeps these before the wait for the inputs.
_multiply_bf16 = ptx.instruction("mul.rn.bf16x2 $0, $1, $2;", "u32", "u32 u32", volatile=True)
_multiply_f16 = ptx.instruction("mul.rn.f16x2 $0, $1, $2;", "u32", "u32 u32", volatile=True)


def chunk_width(width: Count) -> int:
    """Chunks are as equal as whole strides allow."""
    chunks = ceil_div(width, ring.ROW_ELEMENTS)
    return ceil_div(width, chunks * STRIDE) * STRIDE


def whole_chunks(width: Count) -> int:
    return round_up(width, chunk_width(width))


class Tiles(NamedTuple):
    """A block's share of a matrix."""

    first: Index
    stop: Index
    width: Count
    chunk: Count
    partner_rows: Count  # from a gate to its up projection, or 0


def tiles_of(dims: Dims, rows: Count, width: Count, partner_rows: Count) -> Tiles:
    first, stop = own_rows(dims, rows)
    return Tiles(first, stop, width, chunk_width(width), partner_rows)


def feed(block: Block, weights: Array, matrix: Index, tiles: Tiles) -> None:
    """Pass the block's rows of the matrix at weights[matrix] through the ring."""
    lane, row, offset = lane_index(), tiles.first, np.int64(0)
    while row < tiles.stop:
        count, column = min(TILE_ROWS, tiles.stop - row), np.int64(0)
        while column < tiles.width:
            columns = min(tiles.chunk, tiles.width - column)
            source = ptx.address(weights, matrix + (offset + row + lane) * tiles.width + column)
            ring.fill(block, source, columns if lane < count else 0, columns * count)
            column += tiles.chunk
        offset = tiles.partner_rows - offset
        if not offset:
            row += TILE_ROWS


def fetch_gains(dims: Dims, block: Block, weights: Array, gain: Index) -> None:
    """Start to copy the warp's columns of the next RMSNorm's gains, which are at weights[gain]."""
    ptx.await_copies()
    for round_ in ptx.unrolled(ceil_div(dims.width, 8 * STRIDE)):
        column = (8 * round_ + (lane_index() >> 2)) * STRIDE + block.warp * WIDTH_MULTIPLE + VECTOR * (lane_index() & 3)
        if column < dims.width:
            ptx.start_copy(block.gains + 2 * column, ptx.address(weights, gain + column))


def _load_chunk(block: Block, width: Count, chunk: Registers) -> None:
    """Move the warp's columns of the next slot to `chunk`."""
    lane, slot = lane_index(), ring.take(block)
    start = slot + (lane & 15) * ring.ROW_BYTES + 16 * (lane >> 4) + 2 * block.warp * WIDTH_MULTIPLE
    for i in ptx.unrolled(chunk_width(width) // STRIDE):
        for half in ptx.unrolled(2):
            words = ptx.load_matrices(start + 2 * STRIDE * i + 32 * half)
            for j in ptx.unrolled(4):
                chunk[i, 4 * half + j] = words[j]
    ring.release(slot)


def _apply_gains(dims: Dims, block: Block, column: Index, chunk: Registers) -> None:
    start = block.gains + 2 * (column + block.warp * WIDTH_MULTIPLE + (lane_index() & 24))
    for i in ptx.unrolled(chunk_width(dims.width) // STRIDE):
        gains = ptx.load_matrices(start + 2 * STRIDE * i)
        for j in ptx.unrolled(8):
            weights, gain = chunk[i, j], gains[j >> 1]
            chunk[i, j] = _multiply_bf16(weights, gain) if dims.is_bfloat16 else _multiply_f16(weights, gain)


def _multiply(dims: Dims, width: Count, column: Index, chunk: Registers, start: SharedAddress, pitch: Count) -> Part:
    """The warp's products of a chunk with eight sequences, whose columns are `pitch` bytes apart."""
    strides, zero, none = chunk_width(width) // STRIDE, np.float32(0), np.uint32(0)
    inputs = cuda.local.array((_MAX_STRIDES, 4), np.uint32)
    for i in ptx.unrolled(strides):
        inputs[i, 0], inputs[i, 1], inputs[i, 2], inputs[i, 3] = ptx.load_matrices(start + STRIDE * i * pitch)
    even = odd = even_squares = odd_squares = zero, zero, zero, zero
    for i in ptx.unrolled(strides):
        is_always_inside = whole_chunks(width) - (strides - i - 1) * STRIDE <= width
        if is_always_inside or np.int32(column + STRIDE * i) < np.int32(width):
            x = ptx.take(inputs, 4 * i, 4)
            even = mma(dims, ptx.take(chunk, 8 * i, 4), x[0], x[1], even)
            odd = mma(dims, ptx.take(chunk, 8 * i + 4, 4), x[2], x[3], odd)
            # The squares are on the diagonal of x @ x.T. The compiler drops them where nothing reads them.
            even_squares = mma(dims, (x[0], none, x[1], none), x[0], x[1], even_squares)
            odd_squares = mma(dims, (x[2], none, x[3], none), x[2], x[3], odd_squares)
    squares = even_squares[1] + odd_squares[1] if lane_index() & 4 else even_squares[0] + odd_squares[0]
    return even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3], squares


def _part(sequence: Index, buffer: Index, warp: Index) -> Index:
    return sequence * SUMS_PITCH + (buffer * WARPS + warp) * PART_FLOATS


def _part_places(block: Block, buffer: Index, first_sequence: Index) -> tuple[Index, ...]:
    """Where in block.sums a lane's `Part` goes. What is of no use goes to a spare sequence, which saves a branch."""
    row, pair, spare = lane_index() >> 2, lane_index() & 3, np.int32(block.sequences)
    even = _part(np.int64(min(np.int32(first_sequence + 2 * pair), spare)), buffer, block.warp) + row
    odd = _part(np.int64(min(np.int32(first_sequence + 2 * pair + 1), spare)), buffer, block.warp) + row
    diagonal = min(np.int32(first_sequence + row), spare) if row >> 1 == pair else spare
    return even, odd, even + 8, odd + 8, _part(np.int64(diagonal), buffer, block.warp) + TILE_ROWS


def _multiply_tile(
    dims: Dims, block: Block, width: Count, source: Address, receives: bool | np.bool_, kind: Index
) -> Index:
    """Leaves each warp's part in block.sums, and returns in which buffer. Rows that the tile lacks are meaningless.

    If it `receives` its inputs from the mailbox `source`, they come in pieces that fit the block's memory. All that
    can be done is done before they are awaited.
    """
    chunk, earlier = cuda.local.array(_CHUNK_WORDS, np.uint32), cuda.local.array(5, np.float32)
    lane, pitch, kept = lane_index(), 2 * block.sequences, 5 if kind == _NORMALISED else 4
    step, first_held, buffer = chunk_width(width), np.int64(0), block.counters[TILES_DONE] & (SUM_BUFFERS - 1)
    block.counters[TILES_DONE] += 1
    if kind == _NORMALISED:
        ptx.await_copies()
        cuda.syncwarp()
    for number in ptx.rolled(ceil_div(width, step)):
        _load_chunk(block, width, chunk)
        if kind != _PLAIN:
            _apply_gains(dims, block, number * step, chunk)
        is_beyond = kind == _PLAIN and np.int32((number + 1) * step) > np.int32(first_held + block.held_columns)
        if receives if number == 0 else is_beyond:
            if number:
                sync_warps()
            first_held = number * step
            columns = min(block.held_columns, width - first_held) if kind == _PLAIN else width
            mailboxes.receive(block, source, first_held, columns)
        column = number * step + block.warp * WIDTH_MULTIPLE
        start = block.inputs + (column - first_held + (lane & 24)) * pitch + 2 * VECTOR * (lane & 7)
        # Unrolled, this slows the 135M model's step by 9% at batch 1, although only its first round runs (H200).
        for group in ptx.rolled(quotient(block.sequences - 1, TILE_SEQUENCES) + 1):
            places = _part_places(block, buffer, group * TILE_SEQUENCES)
            for i in ptx.unrolled(kept):
                earlier[i] = load_float(block.sums, places[i]) if number else np.float32(-0.0)
            part = _multiply(dims, width, column, chunk, start + 2 * VECTOR * TILE_SEQUENCES * group, pitch)
            for i in ptx.unrolled(kept):
                store_floats(block.sums, places[i], (earlier[i] + part[i],))
    return buffer


def _own_pair() -> tuple[Index, Index]:
    """The sequence, and the first of the two rows of a tile, that this thread finishes."""
    thread = thread_index()
    return thread >> 3, 2 * (thread & 7)


def _total(block: Block, buffer: Index, row: Index) -> Pair:
    """Of all the warps' parts, for the thread's sequence."""
    at = _part(_own_pair()[0], buffer, np.int64(0)) + row
    first, second = load_pair(block.sums, at)
    for warp in ptx.unrolled(WARPS - 1):
        part = load_pair(block.sums, at + (warp + 1) * PART_FLOATS)
        first, second = first + part[0], second + part[1]
    return first, second


def _rms_scale(dims: Dims, block: Block, buffer: Index) -> Float32:
    squares = _total(block, buffer, np.int64(TILE_ROWS))[0]
    return ptx.reciprocal_root(squares * np.float32(1 / dims.width) + block.eps)


def _result(block: Block, buffer: Index, scale: Float32, added: Pair) -> Pair:
    first, second = _total(block, buffer, _own_pair()[1])
    return first * scale + added[0], second * scale + added[1]


def _bias(weights: Array, bias: Index, row: Index, rows: Count) -> Pair:
    if bias == ABSENT:
        return np.float32(0), np.float32(0)
    return ptx.load_floats(weights, bias + min(row, rows - 2), 2)


def _target(block: Block, row: Index, stop: Index) -> Index:
    """Where in a mailbox the thread's pair goes, or -1 if it has none."""
    sequence = _own_pair()[0]
    offset = mailboxes.place(block, np.int64(0), sequence, row) if sequence < block.sequences and row < stop else -1
    # A shuffle keeps the compiler from putting this off until the results are waiting for it.
    return np.int32(cuda.shfl_xor_sync(ptx.FULL_WARP, np.int32(offset), 0))


def _post(weights: Array, mailbox: Address, target: Index, pair: Pair) -> None:
    mailboxes.post(mailbox + np.uint32(target), ptx.pack(weights, pair)[0])


def project(dims: Dims, block: Block, weights: Array, bias: Index, source: Address, mailbox: Address) -> None:
    """Post the queries, keys and values of the RMSNorm of the mailbox `source`."""
    (start, stop), within = own_rows(dims, qkv_width(dims)), _own_pair()[1]
    first = start
    while first < stop:
        row = first + within
        added = _bias(weights, bias, row, qkv_width(dims))
        target = _target(block, row, stop)
        buffer = _multiply_tile(dims, block, dims.width, source, first == start, _NORMALISED)
        sync_warps()
        if target >= 0:
            _post(weights, mailbox, target, _result(block, buffer, _rms_scale(dims, block, buffer), added))
        first += TILE_ROWS


def _residual_index(row: Index) -> Index:
    return 2 * (quotient(row, TILE_ROWS) * THREADS + thread_index())


def start_residual(dims: Dims, block: Block, weights: Array, mailbox: Address) -> None:
    """Take the block's rows of the embeddings, which were posted before the kernel began."""
    (start, stop), (sequence, within) = own_rows(dims, dims.width), _own_pair()
    for tile in ptx.rolled(ceil_div(dims.width, dims.blocks * TILE_ROWS)):
        row = within + tile * TILE_ROWS
        if sequence < block.sequences and start + row < stop:
            pair = ptx.unpack(weights, (mailboxes.peek(mailboxes.place(block, mailbox, sequence, start + row)),))
            store_floats(block.residual, _residual_index(row), pair)


def add_to_residual(
    dims: Dims, block: Block, weights: Array, bias: Index, width: Count, source: Address, mailbox: Address
) -> None:
    """Add the products of the mailbox `source` to the residual stream, which stays in float32, and post it."""
    (start, stop), within = own_rows(dims, dims.width), _own_pair()[1]
    first, comes_in_pieces = start, whole_chunks(width) > block.held_columns
    while first < stop:
        row, at = first + within, _residual_index(first - start)
        added, old = _bias(weights, bias, row, dims.width), load_pair(block.residual, at)
        target = _target(block, row, stop)
        buffer = _multiply_tile(dims, block, width, source, first == start or comes_in_pieces, _PLAIN)
        sync_warps()
        if target >= 0:
            new = _result(block, buffer, np.float32(1), (old[0] + added[0], old[1] + added[1]))
            _post(weights, mailbox, target, new)
            store_floats(block.residual, at, new)
        first += TILE_ROWS


def project_gated(
    dims: Dims, block: Block, weights: Array, bias: Index, activation: Callable, source: Address, mailbox: Address
) -> None:
    """Post the MLP's hidden units for the RMSNorm of the mailbox `source`."""
    (start, stop), within = own_rows(dims, dims.mlp_width), _own_pair()[1]
    first, units = start, dims.mlp_width
    while first < stop:
        unit = first + within
        gate_bias, up_bias = _bias(weights, bias, unit, units), _bias(weights, bias, units + unit, 2 * units)
        target = _target(block, unit, stop)
        gates = _multiply_tile(dims, block, dims.width, source, first == start, _NORMALISED)
        ups = _multiply_tile(dims, block, dims.width, source, np.bool_(False), _UP)
        sync_warps()
        if target >= 0:
            scale = _rms_scale(dims, block, gates)
            gate, up = _result(block, gates, scale, gate_bias), _result(block, ups, scale, up_bias)
            _post(weights, mailbox, target, (activation(gate[0]) * up[0], activation(gate[1]) * up[1]))
        first += TILE_ROWS


def project_logits(dims: Dims, block: Block, source: Address, logits: Array[np.float32]) -> None:
    (start, stop), (sequence, within) = own_rows(dims, dims.vocabulary), _own_pair()
    first = start
    while first < stop:
        buffer = _multiply_tile(dims, block, dims.width, source, first == start, _NORMALISED)
        sync_warps()
        if sequence < block.sequences:
            pair = _result(block, buffer, _rms_scale(dims, block, buffer), (np.float32(0), np.float32(0)))
            for i in ptx.unrolled(2):
                if first + within + i < stop:
                    ptx.store_floats(logits, sequence * dims.vocabulary + first + within + i, (pair[i],))
        first += TILE_ROWS
