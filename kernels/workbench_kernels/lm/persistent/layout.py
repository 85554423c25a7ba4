"""What the parts of the persistent kernel agree on: the model's sizes, the block's memory, and who does which work."""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.params import Array, Count, Float32, Index, SharedAddress, Word

# The warps that compute. One more feeds them through the ring, and another takes each layer's new key and value.
WARPS = 8
THREADS = WARPS * WARP
PRODUCER_WARP, KEY_WARP = WARPS, WARPS + 1
BLOCK_THREADS = THREADS + 2 * WARP
# mma multiplies 16 rows of weights by 8 columns, which are sequences; in attention, its 8 rows are query heads.
TILE_ROWS, TILE_SEQUENCES = 16, 8
# A warp's part of a tile, for one sequence: the products, and then RMSNorm's sum of squares.
PART_FLOATS = TILE_ROWS + 2
# Two tiles can be added up while the next two are multiplied, so that one barrier for each result is enough.
SUM_BUFFERS = 4
# Four spare floats put neighbouring sequences on different banks.
SUMS_PITCH = SUM_BUFFERS * WARPS * PART_FLOATS + 4
# A thread finishes two rows of a tile for one sequence.
MAX_SEQUENCES = 2 * THREADS // TILE_ROWS
MAX_HEADS_PER_GROUP = 8
MAX_HEAD_WIDTH = 128
WIDTH_MULTIPLE = 32

# The columns of the layer table, which says where in the flat weights each of a layer's arrays starts. One that the
# model lacks is ABSENT. The matrices come first, in the order of their use. The last row describes the output
# projection, in the columns QKV and ATTENTION_NORM.
COLUMNS = (
    *("qkv", "output", "gate_up", "down", "attention_norm", "mlp_norm"),
    *("qkv_bias", "output_bias", "gate_up_bias", "down_bias", "query_norm", "key_norm", "window"),
)
QKV, OUTPUT, GATE_UP, DOWN, ATTENTION_NORM, MLP_NORM = range(6)
QKV_BIAS, OUTPUT_BIAS, GATE_UP_BIAS, DOWN_BIAS, QUERY_NORM, KEY_NORM, WINDOW = range(6, 13)
TABLE_WIDTH = len(COLUMNS)
ABSENT = -1
NEXT_SLOT, LAP_PARITY, TILES_DONE = range(3)  # a thread's counters

Pair = tuple[Float32, Float32]
Sums = tuple[Float32, Float32, Float32, Float32]


class Dims(NamedTuple):
    """The sizes that the kernel is compiled for. One kernel serves every size of batch."""

    is_bfloat16: bool
    width: int
    mlp_width: int
    heads: int
    groups: int  # key/value heads
    head_width: int
    vocabulary: int
    blocks: int
    unsplit_keys: int  # a longer context is split among blocks


class Block(NamedTuple):
    """A block's shared memory, and what a thread keeps for its place in the work.

    Nearly every helper takes one. An array is seven values to pass, which slows the compiler, so these are addresses.
    """

    warp: Index  # known to the compiler to be the same for all lanes, which makes branches on it cheap
    sequences: Count
    most_splits: Count  # how many blocks may share a task of attention
    eps: Float32
    ring: tuple[SharedAddress, SharedAddress]  # where it starts and stops
    inputs: SharedAddress  # what the weights are multiplied by, laid out as a mailbox; attention borrows the space
    held_columns: Count  # of the inputs, for each sequence
    gains: SharedAddress  # RMSNorm's
    sums: SharedAddress  # float32 [sequences + 1, SUM_BUFFERS, WARPS, PART_FLOATS]
    residual: SharedAddress  # float32 [tiles, THREADS, 2]: the block's own rows of the residual stream
    small: SharedAddress  # what the warps exchange for softmax
    table: SharedAddress  # int64: the layer table
    positions: SharedAddress  # uint32 [sequences]
    counters: Array[np.uint32]


def load_word(array: SharedAddress, index: Index) -> Word:
    return ptx.load_words(ptx.at_shared_address(array, 0, np.uint32), index, 1)[0]


def load_float(array: SharedAddress, index: Index) -> Float32:
    return ptx.load_floats(ptx.at_shared_address(array, 0, np.float32), index, 1)[0]


def load_pair(array: SharedAddress, index: Index) -> Pair:
    return ptx.load_floats(ptx.at_shared_address(array, 0, np.float32), index, 2)


def store_words(array: SharedAddress, index: Index, words: tuple[Word, ...]) -> None:
    ptx.store_words(ptx.at_shared_address(array, 0, np.uint32), index, words)


def store_floats(array: SharedAddress, index: Index, floats: tuple[Float32, ...]) -> None:
    ptx.store_floats(ptx.at_shared_address(array, 0, np.float32), index, floats)


sync_warps = ptx.instruction(f"bar.sync 1, {THREADS};", memory=True)
"""A barrier for the warps that compute."""


def mma(dims: Dims, a: tuple[Word, ...], b0: Word, b1: Word, c: Sums) -> Sums:
    if dims.is_bfloat16:
        return ptx.mma_bf16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    return ptx.mma_f16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])


def thread_index() -> Index:
    return np.int64(np.uint32(cuda.threadIdx.x))


def lane_index() -> Index:
    return np.int64(cuda.threadIdx.x & 31)


def quotient(dividend: Count, divisor: Count) -> Index:
    """Division in 32 bits without a sign, which takes a fraction of the instructions of Python's `//`."""
    return np.int64(np.uint32(dividend) // np.uint32(divisor))


def qkv_width(dims: Dims) -> int:
    return (dims.heads + 2 * dims.groups) * dims.head_width


def attended_width(dims: Dims) -> int:
    return dims.heads * dims.head_width


def entry(block: Block, layer: Index, column: Index) -> Index:
    return ptx.at_shared_address(block.table, 0, np.int64)[np.uint32(layer * TABLE_WIDTH + column)]


def row_unit(dims: Dims, rows: Count) -> int:
    """Results travel in pairs. A small matrix goes to fewer blocks in whole tiles, whose results arrive sooner."""
    return TILE_ROWS if rows <= TILE_ROWS * dims.blocks else 2


def own_rows(dims: Dims, rows: Count) -> tuple[Index, Index]:
    """The block's share of a matrix, which may be empty."""
    unit, number = row_unit(dims, rows), cuda.blockIdx.x
    units = ceil_div(rows, unit)
    if units <= dims.blocks:
        # Attention runs on the first blocks, so these are the last.
        first = unit * (number - (dims.blocks - units))
        return max(first, 0), max(0, min(rows, first + unit))
    return unit * quotient(number * units, dims.blocks), min(rows, unit * quotient((number + 1) * units, dims.blocks))
