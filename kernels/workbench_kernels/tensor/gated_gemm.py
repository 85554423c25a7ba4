"""A gated MLP's matrix products on Hopper, with the gate applied to the sums while they are still in registers.

    gate_up = a @ b.T;  hidden = f(gate) * up                       # forward: a [M, K], b [2 D, K], gate_up [M, 2 D]
    d = dc @ b;  d_gate_up = [d * up * f'(gate), d * f(gate)]       # backward: dc [M, K], b [K, D]

Arrays are float16 or bfloat16, D is a multiple of 32, and products are rounded to that type before the gate, as
separate kernels would round them. The work is shared out as `hopper_matmul` describes.

The tensor cores never wait for the gate. A consumer rounds a finished tile into spare registers and starts the next
one. Between that one's steps it finishes the kept tile, a *piece* at a time: eight columns of one of its two rows.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx, rings
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.hopper import BOX_ROW_BYTES
from workbench_kernels.params import Address, Array, Count, In, Index, Out, Pack, Registers, SharedAddress, TensorMap
from workbench_kernels.rings import Ring
from workbench_kernels.tensor.attention import quads
from workbench_kernels.tensor.hopper_matmul import (
    COLUMNS,
    DEPTH,
    PART_COLUMNS,
    Slices,
    consume,
    load_b,
    make_ring,
    produce,
    thread_place,
    tile_count,
)

T = TypeVar("T")
Formula: TypeAlias = Callable[..., Any]  # from a tuple of elements, and one of numbers, to a tuple of results
Place: TypeAlias = tuple[Index, Index]  # a row, and the first of eight columns

GATES = COLUMNS // 2  # a forward tile has this many gates, and then their ups
_KEPT_WORDS, _ONE = COLUMNS // 4, np.float32(1)
_NO_WORDS = (np.uint32(0),) * 8
_PIECES_AHEAD = 3  # of the requests to the L2 cache, which save a tenth at a depth of 576 (H200)


def forward_kernel(formula: Formula) -> Callable[..., None]:
    def finish(kept: Registers, _: Pack, row: Index, column: Index, gate_up: Array[Any], hidden: Array[Any]) -> None:
        width, results = hidden.shape[1], cuda.local.array(8, np.float32)
        ptx.store_words(gate_up, 2 * row * width + column, ptx.take(kept, 0, 4))
        ptx.store_words(gate_up, (2 * row + 1) * width + column, ptx.take(kept, 4, 4))
        both = ptx.unpack(gate_up, ptx.take(kept, 0, 8))
        for i in ptx.unrolled(8):
            results[i] = formula((both[i], both[8 + i]), ())[0]
        ptx.store_floats(hidden, row * width + column, ptx.take(results, 0, 8))

    def gemm_swiglu(
        a: In[TensorMap], b: In[TensorMap], gate_up: Out[T], hidden: Out[T], depth: int, shared: Slices
    ) -> None:
        ring, (rows, width) = make_ring(shared), hidden.shape
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            hopper.release_registers(24)
            if cuda.threadIdx.x == 0:
                produce(ring, a, b, (rows, width, depth), GATES, _load_gates_and_ups)
            return
        hopper.claim_registers(240)
        _consume_tiles(ring, depth, GATES, finish, None, gate_up, hidden)

    return gemm_swiglu


def backward_kernel(formula: Formula, forward_formula: Formula) -> Callable[..., None]:
    def finish(
        kept: Registers, loaded: Pack, row: Index, column: Index, d_gate_up: Array[Any], hidden: Array[Any] | None
    ) -> None:
        width, results = d_gate_up.shape[1] >> 1, cuda.local.array(24, np.float32)
        d_hidden, both = ptx.unpack(d_gate_up, ptx.take(kept, 0, 4)), ptx.unpack(d_gate_up, loaded)
        for i in ptx.unrolled(8):
            results[i], results[8 + i] = formula((d_hidden[i], both[i], both[8 + i]), ())
            if hidden is not None:
                results[16 + i] = forward_formula((both[i], both[8 + i]), ())[0]
        ptx.store_floats(d_gate_up, 2 * row * width + column, ptx.take(results, 0, 8))
        ptx.store_floats(d_gate_up, (2 * row + 1) * width + column, ptx.take(results, 8, 8))
        if hidden is not None:
            ptx.store_floats(hidden, row * width + column, ptx.take(results, 16, 8))

    def swiglu_gemm_backward(
        dc: In[TensorMap],
        b: In[TensorMap],
        gate_up: In[T],
        d_gate_up: Out[T],
        hidden: Out[T] | None,
        depth: int,
        shared: Slices,
    ) -> None:
        """`d_gate_up` may be `gate_up`, since a thread reads each pack before it writes it.

        It can also make `hidden` again, for a caller that has not kept it.
        """
        ring, rows, width = make_ring(shared), gate_up.shape[0], gate_up.shape[1] >> 1
        if hopper.warp_uniform(cuda.threadIdx.x >> 7) == 0:
            hopper.release_registers(24)
            if cuda.threadIdx.x == 0:
                produce(ring, dc, b, (rows, width, depth), COLUMNS, load_b)
            return
        hopper.claim_registers(240)
        _consume_tiles(ring, depth, COLUMNS, finish, gate_up, d_gate_up, hidden)

    return swiglu_gemm_backward


def _load_gates_and_ups(
    target: SharedAddress, b: Address, k: Index, column: Index, width: Count, full: SharedAddress
) -> None:
    hopper.load_box(target, b, (column, k), full)
    hopper.load_box(target + GATES * BOX_ROW_BYTES, b, (width + column, k), full)


def _consume_tiles(
    ring: Ring,
    depth: Count,
    tile_width: Count,
    finish: Callable[..., None],
    source: Array[Any] | None,
    target: Array[Any],
    hidden: Array[Any] | None,
) -> None:
    """`finish` gets a piece's rounded sums at the front of `kept`, and its gates and ups from any `source`."""
    rows, width, parts = target.shape[0], target.shape[1] >> 1, tile_width // PART_COLUMNS
    tiles, pieces, piece_words = tile_count(rows, width, tile_width), 2 * parts, _KEPT_WORDS // (2 * parts)
    sums, kept = hopper.accumulator(COLUMNS), cuda.local.array(_KEPT_WORDS, np.uint32)
    n, corner, loaded = np.int32(0), (np.int32(rows), np.int32(0)), _NO_WORDS  # nothing is kept yet
    # One more round, with no steps, finishes the last tile.
    for tile in range(cuda.blockIdx.x, tiles + cuda.gridDim.x, cuda.gridDim.x):
        steps = np.uint32(ceil_div(depth, DEPTH) if tile < tiles else 0)
        own_rows, first_column = thread_place(min(tile, tiles - 1), rows, width, tile_width)
        corners = corner, (own_rows[0], first_column)
        for piece in ptx.rolled(pieces):
            coming = _load_piece(source, corners, piece + 1, parts)
            share = ceil_div(piece * steps, pieces), ceil_div((piece + 1) * steps, pieces)
            n = consume(ring, n, sums, share, target, tile_width == GATES)
            row, column = _place(corners, piece, parts)
            if row < rows and column < width:
                finish(kept, loaded, row, column, target, hidden)
            loaded = coming
            for i in ptx.unrolled(_KEPT_WORDS - piece_words):  # registers cannot be indexed by the piece
                kept[i] = kept[i + piece_words]
        hopper.wgmma_wait(0)
        hopper.pin(sums)
        if steps:
            rings.release(ring, n - 1)
        for half in ptx.unrolled(2):
            for part in ptx.unrolled(COLUMNS // PART_COLUMNS):
                i = piece_words * (half * parts + part % parts) + 4 * (part // parts)  # ups go behind their gates
                kept[i], kept[i + 1], kept[i + 2], kept[i + 3] = quads.gather_pack(sums, part, half, _ONE, target)
        corner = corners[1]


def _place(corners: tuple[Place, Place], piece: Index, parts: Count) -> Place:
    """Pieces are counted through the kept tile, and on into the next."""
    row, column = corners[0] if piece < 2 * parts else corners[1]
    return np.int32(row + 8 * (piece // parts & 1)), np.int32(column + PART_COLUMNS * (piece % parts))


def _load_piece(gate_up: Array[Any] | None, corners: tuple[Place, Place], piece: Index, parts: Count) -> Pack:
    """The words of a pack of gates, and then of its ups."""
    if gate_up is None:
        return _NO_WORDS
    start, width = _start(gate_up, _place(corners, piece, parts)), gate_up.shape[1] >> 1
    words = ptx.load_words(gate_up, start, 4) + ptx.load_words(gate_up, start + width, 4)
    later = _start(gate_up, _place(corners, piece + _PIECES_AHEAD, parts))
    ptx.prefetch(ptx.address(gate_up, later))
    ptx.prefetch(ptx.address(gate_up, later + width))
    return words


def _start(gate_up: Array[Any], place: Place) -> Index:
    """Past the array's edges, any pack will do."""
    rows, width = gate_up.shape[0], gate_up.shape[1] >> 1
    return 2 * min(place[0], np.int32(rows - 1)) * width + min(place[1], np.int32(width - 8))
