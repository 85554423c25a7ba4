"""Launching the row kernels that sum over the rows. `workbench_kernels.tensor.column_sums` is their side of it."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._dtypes import ALIGNMENT, Array
from workbench.tensor.operation import Operation
from workbench.tensor.rows import BLOCK_OVERHEAD_BYTES, LEAST_THREADS_PER_ROW, make_layout, power_of_two
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import column_sums as kernels
from workbench_kernels.tensor.rows import Layout

# A thread has up to 128 registers, half of which may hold sums. A multiprocessor holds 512 such threads.
MAX_THREADS, _SUM_REGISTERS = 512, 64
_COLUMNS_PER_THREAD, _FEWEST_COLUMNS = (16, 24, 32), 8
_BUFFERED_ROWS = 2
_ELEMENTS_FOR_ONE_BLOCK = 1 << 15  # it is through these sooner than a second kernel could be launched

_add_parts = kernel(kernels.add_parts, max_threads=WARP * WARP, early_start=True, boundscheck=False)
_add_all = kernel(kernels.add_all, max_threads=WARP * WARP, boundscheck=False)


class Tiling(NamedTuple):
    packs: int  # per thread
    columns: int  # per thread
    is_full: bool  # whether every thread has that many in every round, so that a kernel need not test for it
    layout: Layout
    block: tuple[int, int]  # threads per row, and rows
    blocks_per_row: int
    parts: int  # of each sum
    buffer_length: int

    @property
    def shape(self) -> dict[str, Any]:
        """The keywords of the launch."""
        return {"grid": self.parts * self.blocks_per_row, "block": self.block, "allow_aliasing": True}


def add_parts(parts: Array, out: Array) -> None:
    """out = parts.sum(0), on a GPU."""
    _add_parts.launch_async(parts, out, grid=ceil_div(out.size, WARP), block=(WARP, WARP))


def add_all(op: Operation, terms: Array, out: Array) -> None:
    """out[0] = terms.sum(), in a fixed order."""
    if op.on_gpu:
        _add_all.launch_async(terms, out, grid=1, block=WARP * WARP)
    else:
        op.on_cpu(_add_all_on_cpu, terms, out)


def _add_all_on_cpu(terms: np.ndarray, out: np.ndarray) -> None:
    out[0] = terms.sum(dtype=np.float64)


@functools.lru_cache(maxsize=1024)
def tiling(device: Device, rows: int, width: int, itemsize: int, inputs: int, sums: int) -> Tiling:
    """For a kernel that fetches `inputs` arrays, and keeps `sums` sums for each column."""
    choices = [each for each in _COLUMNS_PER_THREAD if each * sums <= _SUM_REGISTERS] or [_FEWEST_COLUMNS]
    vector = ALIGNMENT // itemsize
    unaligned = width % vector != 0
    spare = 1 if unaligned else 0  # a row that starts within a pack can reach into one more
    pack_bytes, room = _BUFFERED_ROWS * inputs * ALIGNMENT, device.max_shared_bytes - BLOCK_OVERHEAD_BYTES
    max_packs = min(MAX_THREADS * max(choices) // vector, room // pack_bytes) - spare
    blocks_per_row = power_of_two(ceil_div(width, max_packs * vector))
    segment_packs = ceil_div(width, blocks_per_row * vector)
    pitch_packs = segment_packs + spare
    packs, threads = _share_out(pitch_packs, vector, choices)
    block_rows = 1
    is_tiny = threads <= WARP and rows * width <= _ELEMENTS_FOR_ONE_BLOCK
    if threads <= WARP:
        # Large blocks leave few parts to add up.
        fitting = min(
            MAX_THREADS // threads,
            room // (pitch_packs * pack_bytes),
            rows if is_tiny else ceil_div(rows, device.processors),
        )
        block_rows = max(WARP // threads, power_of_two(fitting + 1) // 2)
    by_registers = MAX_THREADS // (threads * block_rows)
    by_memory = device.max_shared_bytes // (block_rows * pitch_packs * pack_bytes + BLOCK_OVERHEAD_BYTES)
    resident = 1 if is_tiny else device.processors * max(1, min(by_registers, by_memory))
    # With a multiple of `step` parts, the rows that a thread works on are a whole number of packs apart.
    step = vector // math.gcd(vector, width * block_rows)
    groups = ceil_div(rows, block_rows)
    rounds = ceil_div(groups, max(step, resident // (blocks_per_row * step) * step))
    segment, pitch = segment_packs * vector, pitch_packs * vector
    return Tiling(
        packs=packs,
        columns=packs * vector,
        is_full=blocks_per_row * threads * packs * vector == width and rows % block_rows == 0,
        layout=make_layout(blocks_per_row, threads, segment, pitch, unaligned=unaligned, buffered=True),
        block=(threads, block_rows),
        blocks_per_row=blocks_per_row,
        parts=min(groups, round_up(ceil_div(groups, rounds), step)),
        buffer_length=_BUFFERED_ROWS * block_rows * pitch,
    )


def _share_out(row_packs: int, vector: int, columns_per_thread: list[int]) -> tuple[int, int]:
    """Packs per thread, and threads per row: one warp if that is enough, and then as many busy threads as can be."""
    choices = []
    for columns in columns_per_thread:
        packs = columns // vector
        needed = ceil_div(row_packs, packs)
        threads = round_up(needed, WARP) if needed > WARP else max(LEAST_THREADS_PER_ROW, power_of_two(needed))
        if threads <= MAX_THREADS:
            choices.append((packs, threads))

    def merit(choice: tuple[int, int]) -> tuple[bool, float]:
        packs, threads = choice
        return threads <= WARP, MAX_THREADS // threads * row_packs / packs

    return max(choices, key=merit)
