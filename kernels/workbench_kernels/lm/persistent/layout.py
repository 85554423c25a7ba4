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
TILE_ROWS = 16
# Two tiles can be added up while the next two are multiplied, so that one barrier for each result is enough.
SUM_BUFFERS = 4
MAX_SEQUENCES = 8
MAX_HEADS_PER_GROUP = 8
MAX_HEAD_WIDTH = 128
WIDTH_MULTIPLE = 32

# The columns of the layer table, which says where in the flat weights each of a layer's arrays starts. One that the
# model lacks is ABSENT. The last row describes the output projection, in the columns QKV and ATTENTION_NORM.
COLUMNS = (
    *("qkv", "output", "gate_up", "down", "attention_norm", "mlp_norm"),
    *("qkv_bias", "output_bias", "gate_up_bias", "down_bias", "query_norm", "key_norm", "window"),
)
QKV, OUTPUT, GATE_UP, DOWN, ATTENTION_NORM, MLP_NORM = range(6)
QKV_BIAS, OUTPUT_BIAS, GATE_UP_BIAS, DOWN_BIAS, QUERY_NORM, KEY_NORM, WINDOW = range(6, 13)
TABLE_WIDTH = len(COLUMNS)
ABSENT = -1


class Dims(NamedTuple):
    """The sizes that the kernel is compiled for."""

    is_bfloat16: bool
    sequences: int
    width: int
    mlp_width: int
    heads: int
    groups: int  # key/value heads
    head_width: int
    vocabulary: int
    blocks: int
    slots: int  # of the ring
    input_pitch: int  # 32-bit words from one sequence's input to the next's, in shared memory
    unsplit_keys: int  # a longer context is split among blocks


class Block(NamedTuple):
    """A block's shared memory, and what a thread keeps for its place in the work."""

    warp: Index  # known to the compiler to be the same for all lanes, which makes branches on it cheap
    ring: SharedAddress
    inputs: Array[np.uint32]  # the vectors that the weights are multiplied by, in pairs; attention borrows the space
    sums: Array[np.float32]  # [SUM_BUFFERS, WARPS, sequences, TILE_ROWS]: each warp's part of a tile's products
    residual: Array[np.float32]  # [rows, sequences]: the block's own rows of the residual stream
    small: Array[np.float32]  # what the warps exchange for RMSNorm and for softmax
    table: Array[np.int64]
    slots_used: Array[np.uint32]
    tiles_done: Array[np.uint32]


sync_warps = ptx.instruction(f"bar.sync 1, {THREADS};", memory=True)
"""A barrier for the warps that compute."""

_LDMATRIX = "ldmatrix.sync.aligned.m8n8.x4FORM.shared.b16 {$0, $1, $2, $3}, [$4];"
load_matrices = ptx.instruction(_LDMATRIX.replace("FORM", ""), "u32 " * 4, "u32", memory=True)
load_transposed = ptx.instruction(_LDMATRIX.replace("FORM", ".trans"), "u32 " * 4, "u32", memory=True)

Sums = tuple[Float32, Float32, Float32, Float32]


def mma(dims: Dims, a: tuple[Word, ...], b0: Word, b1: Word, c: Sums) -> Sums:
    if dims.is_bfloat16:
        return ptx.mma_bf16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    return ptx.mma_f16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])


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
    return block.table[np.uint32(layer * TABLE_WIDTH + column)]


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


def has_rows(dims: Dims, rows: Count) -> bool:
    first, stop = own_rows(dims, rows)
    return first < stop
