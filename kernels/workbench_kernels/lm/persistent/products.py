"""The block's rows of `inputs @ matrix.T`, and what becomes of them.

A tile is 16 rows of the matrix, and a tile of the MLP's gate is followed by its partner. A tile passes through
the ring in chunks of columns. The warps share each chunk's columns, and add up their parts once per tile. Then a
thread owns two neighbouring rows of one sequence.
"""

import math

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.lm.persistent import mailboxes, ring
from workbench_kernels.lm.persistent.plan import (
    ABSENT,
    SUM_BUFFERS,
    TILE_ROWS,
    WARPS,
    WIDTH_MULTIPLE,
    Block,
    Plan,
    lane_index,
    load_matrices,
    mma,
    own_rows,
    quotient,
    sync_warps,
    warp_index,
)
from workbench_kernels.params import Array

LOG2_E = math.log2(math.e)
# The columns that all the warps cover with one ldmatrix of the inputs each.
STRIDE = WARPS * WIDTH_MULTIPLE
_MAX_STRIDES = ring.ROW_ELEMENTS // STRIDE

Pair = tuple[np.float32, np.float32]


def chunk_width(width: int) -> int:
    """Chunks are as equal as whole strides allow."""
    chunks = (width + ring.ROW_ELEMENTS - 1) // ring.ROW_ELEMENTS
    return (width + chunks * STRIDE - 1) // (chunks * STRIDE) * STRIDE


def feed(plan: Plan, block: Block, weights: Array, matrix: int, rows: int, width: int, gated: bool) -> None:
    """Pass the block's rows of the matrix at weights[matrix] through the ring. A gated one has twice `rows`."""
    (first, stop), lane, chunk = own_rows(plan, rows), lane_index(), chunk_width(width)
    tiles = quotient(stop - first + TILE_ROWS - 1, TILE_ROWS)
    for tile in ptx.rolled(2 * tiles if gated else tiles):
        row = first + (tile >> 1 if gated else tile) * TILE_ROWS
        count = min(TILE_ROWS, stop - row)
        start = matrix + (row + lane + (rows if gated and tile & 1 else 0)) * width
        for number in ptx.rolled((width + chunk - 1) // chunk):
            columns = min(chunk, width - number * chunk)
            source = ptx.address(weights, start + number * chunk)
            ring.fill(plan, block, source, columns if lane < count else 0, columns * count)


def _multiply_tile(plan: Plan, block: Block, width: int) -> int:
    """Leaves each warp's part in block.sums, and returns where. Rows that the tile lacks get meaningless sums."""
    lane, first_column = lane_index(), warp_index() * WIDTH_MULTIPLE
    in_slot = (lane & 15) * ring.ROW_BYTES + 16 * (lane >> 4) + 2 * first_column
    inputs = ptx.shared_address(block.inputs, min(lane & 7, plan.sequences - 1) * plan.input_pitch)
    inputs += 16 * (lane >> 3) + 2 * first_column
    zero = np.float32(0)
    even = odd = zero, zero, zero, zero
    loaded = cuda.local.array((_MAX_STRIDES, 3, 4), np.uint32)
    strides, column = chunk_width(width) // STRIDE, 0
    while column < width:
        slot = ring.take(plan, block)
        for i in ptx.unrolled(strides):
            for part in ptx.unrolled(3):
                start = inputs + 2 * column if part == 2 else slot + in_slot + 32 * part
                words = load_matrices(start + 2 * STRIDE * i)
                loaded[i, part, 0], loaded[i, part, 1], loaded[i, part, 2], loaded[i, part, 3] = words
        for i in ptx.unrolled(strides):
            if width % chunk_width(width) == 0 or column + STRIDE * i + first_column < width:
                even = mma(plan, ptx.take(loaded, 12 * i, 4), loaded[i, 2, 0], loaded[i, 2, 1], even)
                odd = mma(plan, ptx.take(loaded, 12 * i + 4, 4), loaded[i, 2, 2], loaded[i, 2, 3], odd)
        ring.release(slot)
        column += chunk_width(width)

    parts = (block.tiles_done[0] & (SUM_BUFFERS - 1)) * WARPS * plan.sequences * TILE_ROWS
    block.tiles_done[0] += 1
    for i in ptx.unrolled(4):
        sequence, row = 2 * (lane & 3) + (i & 1), (lane >> 2) + 8 * (i >> 1)
        if sequence < plan.sequences:
            at = parts + (warp_index() * plan.sequences + sequence) * TILE_ROWS + row
            ptx.store_floats(block.sums, at, (even[i] + odd[i],))
    return parts


def _own_pair() -> tuple[int, int]:
    """The sequence, and the first of the two rows of a tile, that this thread finishes."""
    thread = np.int64(np.uint32(cuda.threadIdx.x))
    return thread >> 3, 2 * (thread & 7)


def _total(plan: Plan, block: Block, parts: int, sequence: int, row: int, bias: Pair) -> Pair:
    first, second = bias
    for warp in ptx.unrolled(WARPS):
        part = ptx.load_floats(block.sums, parts + (warp * plan.sequences + sequence) * TILE_ROWS + row, 2)
        first, second = first + part[0], second + part[1]
    return first, second


def _bias(weights: Array, bias: int, row: int, rows: int) -> Pair:
    if bias == ABSENT:
        return np.float32(0), np.float32(0)
    return ptx.load_floats(weights, bias + min(row, rows - 2), 2)


def _post(weights: Array, mailbox: int, index: int, pair: Pair) -> None:
    mailboxes.post(mailbox + 2 * index, ptx.pack(weights, pair)[0])


def project(plan: Plan, block: Block, weights: Array, bias: int, rows: int, mailbox: int) -> None:
    """Post the products."""
    (first, stop), (sequence, within) = own_rows(plan, rows), _own_pair()
    while first < stop:
        row = first + within
        added = _bias(weights, bias, row, rows)
        parts = _multiply_tile(plan, block, plan.width)
        sync_warps()
        if sequence < plan.sequences and row < stop:
            _post(weights, mailbox, sequence * rows + row, _total(plan, block, parts, sequence, within, added))
        first += TILE_ROWS


def start_residual(plan: Plan, block: Block, weights: Array, mailbox: int) -> None:
    """Take the block's rows of the embeddings, which were posted before the kernel began."""
    (start, stop), (sequence, row) = own_rows(plan, plan.width), _own_pair()
    while sequence < plan.sequences and start + row < stop:
        pair = ptx.unpack(weights, (mailboxes.peek(mailbox + 2 * (sequence * plan.width + start + row)),))
        ptx.store_floats(block.residual, row * plan.sequences + 2 * sequence, pair)
        row += TILE_ROWS


def add_to_residual(plan: Plan, block: Block, weights: Array, bias: int, width: int, mailbox: int) -> None:
    """Add the products to the residual stream, which stays in float32, and post it."""
    (start, stop), (sequence, within) = own_rows(plan, plan.width), _own_pair()
    first = start
    while first < stop:
        row = first + within
        added = _bias(weights, bias, row, plan.width)
        parts = _multiply_tile(plan, block, width)
        sync_warps()
        if sequence < plan.sequences and row < stop:
            at = (row - start) * plan.sequences + 2 * sequence
            old = ptx.load_floats(block.residual, at, 2)
            new = _total(plan, block, parts, sequence, within, (old[0] + added[0], old[1] + added[1]))
            _post(weights, mailbox, sequence * plan.width + row, new)
            ptx.store_floats(block.residual, at, new)
        first += TILE_ROWS


def _swiglu(gate: np.float32, up: np.float32) -> np.float32:
    return gate * up * ptx.reciprocal(np.float32(1) + ptx.exp2(gate * np.float32(-LOG2_E)))


def project_swiglu(plan: Plan, block: Block, weights: Array, bias: int, mailbox: int) -> None:
    units = plan.mlp_width
    (first, stop), (sequence, within) = own_rows(plan, units), _own_pair()
    while first < stop:
        unit = first + within
        gate_bias, up_bias = _bias(weights, bias, unit, units), _bias(weights, bias, units + unit, 2 * units)
        gates, ups = _multiply_tile(plan, block, plan.width), _multiply_tile(plan, block, plan.width)
        sync_warps()
        if sequence < plan.sequences and unit < stop:
            gate = _total(plan, block, gates, sequence, within, gate_bias)
            up = _total(plan, block, ups, sequence, within, up_bias)
            _post(weights, mailbox, sequence * units + unit, (_swiglu(gate[0], up[0]), _swiglu(gate[1], up[1])))
        first += TILE_ROWS


def project_logits(plan: Plan, block: Block, logits: Array[np.float32]) -> None:
    (first, stop), (sequence, within) = own_rows(plan, plan.vocabulary), _own_pair()
    while first < stop:
        parts = _multiply_tile(plan, block, plan.width)
        sync_warps()
        if sequence < plan.sequences:
            pair = _total(plan, block, parts, sequence, within, (np.float32(0), np.float32(0)))
            for i in ptx.unrolled(2):
                if first + within + i < stop:
                    ptx.store_floats(logits, sequence * plan.vocabulary + first + within + i, (pair[i],))
        first += TILE_ROWS
