"""The block's rows of `inputs @ matrix.T`, and what becomes of them.

A tile is 16 rows of the matrix, and a tile of the MLP's gate is followed by its partner. A tile passes through
the ring in chunks of columns. The warps share each chunk's columns, and add up their parts once per tile. Then a
thread owns two neighbouring rows of one sequence.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.lm.persistent import mailboxes, ring
from workbench_kernels.lm.persistent.layout import (
    ABSENT,
    SUM_BUFFERS,
    TILE_ROWS,
    WARPS,
    WIDTH_MULTIPLE,
    Block,
    Dims,
    lane_index,
    load_matrices,
    mma,
    own_rows,
    quotient,
    sync_warps,
)
from workbench_kernels.lm.projections import swiglu
from workbench_kernels.params import Address, Array, Count, Float32, Index, Registers

# The columns that all the warps cover with one ldmatrix of the inputs each.
STRIDE = WARPS * WIDTH_MULTIPLE
_MAX_STRIDES = ring.ROW_ELEMENTS // STRIDE
CHUNK_WORDS = _MAX_STRIDES, 2, 4

Pair = tuple[Float32, Float32]


def chunk_width(width: Count) -> int:
    """Chunks are as equal as whole strides allow."""
    chunks = ceil_div(width, ring.ROW_ELEMENTS)
    return ceil_div(width, chunks * STRIDE) * STRIDE


def feed(dims: Dims, block: Block, weights: Array, matrix: Index, rows: Count, width: Count, gated: bool) -> None:
    """Pass the block's rows of the matrix at weights[matrix] through the ring. A gated one has twice `rows`."""
    (first, stop), lane, chunk = own_rows(dims, rows), lane_index(), chunk_width(width)
    tiles = quotient(stop - first + TILE_ROWS - 1, TILE_ROWS)
    for tile in ptx.rolled(2 * tiles if gated else tiles):
        row = first + (tile >> 1 if gated else tile) * TILE_ROWS
        count = min(TILE_ROWS, stop - row)
        start = matrix + (row + lane + (rows if gated and tile & 1 else 0)) * width
        for number in ptx.rolled(ceil_div(width, chunk)):
            columns = min(chunk, width - number * chunk)
            source = ptx.address(weights, start + number * chunk)
            ring.fill(dims, block, source, columns if lane < count else 0, columns * count)


def load_chunk(dims: Dims, block: Block, width: Count, chunk: Registers) -> None:
    """Move the warp's columns of the next slot to `chunk`, whose shape is CHUNK_WORDS.

    A product's first chunk is loaded before its inputs are awaited, so that less remains to do when they come.
    """
    lane, slot = lane_index(), ring.take(dims, block)
    start = slot + (lane & 15) * ring.ROW_BYTES + 16 * (lane >> 4) + 2 * block.warp * WIDTH_MULTIPLE
    for i in ptx.unrolled(chunk_width(width) // STRIDE):
        for half in ptx.unrolled(2):
            words = load_matrices(start + 2 * STRIDE * i + 32 * half)
            chunk[i, half, 0], chunk[i, half, 1], chunk[i, half, 2], chunk[i, half, 3] = words
    ring.release(slot)


def _multiply_tile(dims: Dims, block: Block, width: Count, chunk: Registers, has_next: bool) -> Index:
    """Leaves each warp's part in block.sums, and returns where. Rows that the tile lacks get meaningless sums.

    `chunk` holds the tile's first chunk, and afterwards the next tile's if there is one.
    """
    lane, first_column = lane_index(), block.warp * WIDTH_MULTIPLE
    start = ptx.shared_address(block.inputs, min(lane & 7, dims.sequences - 1) * dims.input_pitch)
    start += 16 * (lane >> 3) + 2 * first_column
    zero = np.float32(0)
    even = odd = zero, zero, zero, zero
    inputs = cuda.local.array((_MAX_STRIDES, 4), np.uint32)
    strides, chunks = chunk_width(width) // STRIDE, ceil_div(width, chunk_width(width))
    for number in ptx.rolled(chunks):
        column = number * chunk_width(width)
        for i in ptx.unrolled(strides):
            inputs[i, 0], inputs[i, 1], inputs[i, 2], inputs[i, 3] = load_matrices(start + 2 * (column + STRIDE * i))
        for i in ptx.unrolled(strides):
            is_always_inside = (chunks - 1) * chunk_width(width) + STRIDE * (i + 1) <= width
            if is_always_inside or np.int32(column + STRIDE * i + first_column) < np.int32(width):
                even = mma(dims, ptx.take(chunk, 8 * i, 4), inputs[i, 0], inputs[i, 1], even)
                odd = mma(dims, ptx.take(chunk, 8 * i + 4, 4), inputs[i, 2], inputs[i, 3], odd)
        if number + 1 < chunks or has_next:
            load_chunk(dims, block, width, chunk)

    parts = (block.tiles_done[0] & (SUM_BUFFERS - 1)) * WARPS * dims.sequences * TILE_ROWS
    block.tiles_done[0] += 1
    for i in ptx.unrolled(4):
        sequence, row = 2 * (lane & 3) + (i & 1), (lane >> 2) + 8 * (i >> 1)
        if sequence < dims.sequences:
            at = parts + (block.warp * dims.sequences + sequence) * TILE_ROWS + row
            ptx.store_floats(block.sums, at, (even[i] + odd[i],))
    return parts


def _own_pair() -> tuple[Index, Index]:
    """The sequence, and the first of the two rows of a tile, that this thread finishes."""
    thread = np.int64(np.uint32(cuda.threadIdx.x))
    return thread >> 3, 2 * (thread & 7)


def _total(dims: Dims, block: Block, parts: Index, sequence: Index, row: Index, bias: Pair) -> Pair:
    first, second = bias
    for warp in ptx.unrolled(WARPS):
        part = ptx.load_floats(block.sums, parts + (warp * dims.sequences + sequence) * TILE_ROWS + row, 2)
        first, second = first + part[0], second + part[1]
    return first, second


def _bias(weights: Array, bias: Index, row: Index, rows: Count) -> Pair:
    if bias == ABSENT:
        return np.float32(0), np.float32(0)
    return ptx.load_floats(weights, bias + min(row, rows - 2), 2)


def _post(weights: Array, mailbox: Address, index: Index, pair: Pair) -> None:
    mailboxes.post(mailbox + 2 * index, ptx.pack(weights, pair)[0])


def project(
    dims: Dims, block: Block, chunk: Registers, weights: Array, bias: Index, rows: Count, mailbox: Address
) -> None:
    """Post the products."""
    (first, stop), (sequence, within) = own_rows(dims, rows), _own_pair()
    while first < stop:
        row = first + within
        added = _bias(weights, bias, row, rows)
        parts = _multiply_tile(dims, block, dims.width, chunk, first + TILE_ROWS < stop)
        sync_warps()
        if sequence < dims.sequences and row < stop:
            _post(weights, mailbox, sequence * rows + row, _total(dims, block, parts, sequence, within, added))
        first += TILE_ROWS


def start_residual(dims: Dims, block: Block, weights: Array, mailbox: Address) -> None:
    """Take the block's rows of the embeddings, which were posted before the kernel began."""
    (start, stop), (sequence, row) = own_rows(dims, dims.width), _own_pair()
    while sequence < dims.sequences and start + row < stop:
        pair = ptx.unpack(weights, (mailboxes.peek(mailbox + 2 * (sequence * dims.width + start + row)),))
        ptx.store_floats(block.residual, row * dims.sequences + 2 * sequence, pair)
        row += TILE_ROWS


def add_to_residual(
    dims: Dims, block: Block, chunk: Registers, weights: Array, bias: Index, width: Count, mailbox: Address
) -> None:
    """Add the products to the residual stream, which stays in float32, and post it."""
    (start, stop), (sequence, within) = own_rows(dims, dims.width), _own_pair()
    first = start
    while first < stop:
        row = first + within
        added = _bias(weights, bias, row, dims.width)
        parts = _multiply_tile(dims, block, width, chunk, first + TILE_ROWS < stop)
        sync_warps()
        if sequence < dims.sequences and row < stop:
            at = (row - start) * dims.sequences + 2 * sequence
            old = ptx.load_floats(block.residual, at, 2)
            new = _total(dims, block, parts, sequence, within, (old[0] + added[0], old[1] + added[1]))
            _post(weights, mailbox, sequence * dims.width + row, new)
            ptx.store_floats(block.residual, at, new)
        first += TILE_ROWS


def project_swiglu(dims: Dims, block: Block, chunk: Registers, weights: Array, bias: Index, mailbox: Address) -> None:
    units = dims.mlp_width
    (first, stop), (sequence, within) = own_rows(dims, units), _own_pair()
    while first < stop:
        unit = first + within
        gate_bias, up_bias = _bias(weights, bias, unit, units), _bias(weights, bias, units + unit, 2 * units)
        gates = _multiply_tile(dims, block, dims.width, chunk, True)
        ups = _multiply_tile(dims, block, dims.width, chunk, first + TILE_ROWS < stop)
        sync_warps()
        if sequence < dims.sequences and unit < stop:
            gate = _total(dims, block, gates, sequence, within, gate_bias)
            up = _total(dims, block, ups, sequence, within, up_bias)
            _post(weights, mailbox, sequence * units + unit, (swiglu(gate[0], up[0]), swiglu(gate[1], up[1])))
        first += TILE_ROWS


def project_logits(dims: Dims, block: Block, chunk: Registers, logits: Array[np.float32]) -> None:
    (first, stop), (sequence, within) = own_rows(dims, dims.vocabulary), _own_pair()
    while first < stop:
        parts = _multiply_tile(dims, block, dims.width, chunk, first + TILE_ROWS < stop)
        sync_warps()
        if sequence < dims.sequences:
            pair = _total(dims, block, parts, sequence, within, (np.float32(0), np.float32(0)))
            for i in ptx.unrolled(2):
                if first + within + i < stop:
                    ptx.store_floats(logits, sequence * dims.vocabulary + first + within + i, (pair[i],))
        first += TILE_ROWS
