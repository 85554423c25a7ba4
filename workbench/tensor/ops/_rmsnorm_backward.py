"""Launching RMSNorm's backward kernel, whose blocks all run at once and each work through many rows."""

import functools
import math
from typing import NamedTuple

from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._dtypes import ALIGNMENT, F32, Array
from workbench.tensor.operation import Operation
from workbench.tensor.rows import BLOCK_OVERHEAD_BYTES, LEAST_THREADS_PER_ROW, RowKernel, make_layout, power_of_two
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import rmsnorm as kernels
from workbench_kernels.tensor.rows import Layout

# A thread keeps two floats for each of its columns, which takes up to 128 registers. A multiprocessor holds 512 such.
_COLUMNS_PER_THREAD, _MAX_THREADS = (16, 24, 32), 512
_BUFFERED_ROWS = 2
_ELEMENTS_FOR_ONE_BLOCK = 1 << 15  # it is through these sooner than a second kernel could be launched

_backward = kernel(
    kernels.rmsnorm_backward, max_threads=_MAX_THREADS, min_blocks=1, early_start=True, boundscheck=False
)
_row_sums = RowKernel(kernels.row_sums, boundscheck=False)
_add_parts = kernel(kernels.add_parts, max_threads=WARP * WARP, early_start=True, boundscheck=False)


class _Tiling(NamedTuple):
    packs: int  # per thread
    layout: Layout
    block: tuple[int, int]  # threads per row, and rows
    blocks_per_row: int
    parts: int  # of dw
    buffer_length: int


def queue(
    op: Operation, dy: Array, x: Array, residual: Array, weight: Array, dx: Array, dweight: Array, eps: float
) -> None:
    """For [rows, D] arrays that are not empty; `residual` may be None."""
    rows, width = x.shape
    tiling = _tiling(op.device, rows, width, x.itemsize, 2 if residual is None else 3)
    parts, sums = dweight.reshape(1, width) if tiling.parts == 1 else op.empty((tiling.parts, width), F32), None
    if tiling.blocks_per_row > 1:
        sums = op.empty((rows, 2), F32)
        _row_sums.launch(op, dy, x, weight, sums)
    buffers = tiling.buffer_length, tiling.buffer_length, 0 if residual is None else tiling.buffer_length
    arguments = dy, x, residual, weight, sums, dx, parts, eps, tiling.packs, tiling.layout, *buffers
    _backward.launch_async(
        *arguments, grid=tiling.parts * tiling.blocks_per_row, block=tiling.block, allow_aliasing=True
    )
    if tiling.parts > 1:
        _add_parts.launch_async(parts, dweight, grid=ceil_div(width, WARP), block=(WARP, WARP))


@functools.lru_cache(maxsize=1024)
def _tiling(device: Device, rows: int, width: int, itemsize: int, inputs: int) -> _Tiling:
    vector = ALIGNMENT // itemsize
    unaligned = width % vector != 0
    spare = 1 if unaligned else 0  # a row that starts within a pack can reach into one more
    pack_bytes, room = _BUFFERED_ROWS * inputs * ALIGNMENT, device.max_shared_bytes - BLOCK_OVERHEAD_BYTES
    max_packs = min(_MAX_THREADS * max(_COLUMNS_PER_THREAD) // vector, room // pack_bytes) - spare
    blocks_per_row = power_of_two(ceil_div(width, max_packs * vector))
    segment_packs = ceil_div(width, blocks_per_row * vector)
    pitch_packs = segment_packs + spare
    packs, threads = _share_out(pitch_packs, vector)
    block_rows = 1
    is_tiny = threads <= WARP and rows * width <= _ELEMENTS_FOR_ONE_BLOCK
    if threads <= WARP:
        # Large blocks leave few parts to add up.
        fitting = min(
            _MAX_THREADS // threads,
            room // (pitch_packs * pack_bytes),
            rows if is_tiny else ceil_div(rows, device.processors),
        )
        block_rows = max(WARP // threads, power_of_two(fitting + 1) // 2)
    by_registers = _MAX_THREADS // (threads * block_rows)
    by_memory = device.max_shared_bytes // (block_rows * pitch_packs * pack_bytes + BLOCK_OVERHEAD_BYTES)
    resident = 1 if is_tiny else device.processors * max(1, min(by_registers, by_memory))
    # With a multiple of `step` parts, the rows that a thread works on are a whole number of packs apart.
    step = vector // math.gcd(vector, width * block_rows)
    groups = ceil_div(rows, block_rows)
    rounds = ceil_div(groups, max(step, resident // (blocks_per_row * step) * step))
    segment, pitch = segment_packs * vector, pitch_packs * vector
    return _Tiling(
        packs=packs,
        layout=make_layout(blocks_per_row, threads, segment, pitch, unaligned=unaligned, buffered=True),
        block=(threads, block_rows),
        blocks_per_row=blocks_per_row,
        parts=min(groups, round_up(ceil_div(groups, rounds), step)),
        buffer_length=_BUFFERED_ROWS * block_rows * pitch,
    )


def _share_out(row_packs: int, vector: int) -> tuple[int, int]:
    """Packs per thread, and threads per row: one warp if that is enough, and then as many busy threads as can be."""
    choices = []
    for columns in _COLUMNS_PER_THREAD:
        packs = columns // vector
        needed = ceil_div(row_packs, packs)
        threads = round_up(needed, WARP) if needed > WARP else max(LEAST_THREADS_PER_ROW, power_of_two(needed))
        if threads <= _MAX_THREADS:
            choices.append((packs, threads))

    def merit(choice: tuple[int, int]) -> tuple[bool, float]:
        packs, threads = choice
        return threads <= WARP, _MAX_THREADS // threads * row_packs / packs

    return max(choices, key=merit)
