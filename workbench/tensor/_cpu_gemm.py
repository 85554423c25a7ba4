"""Sharing a matrix product among the CPU's threads. Its bits do not depend on how many there are.

NumPy's BLAS would not do: it has no 16-bit types, its sums depend on its number of threads, and those threads spin for
so long after a product that they take the cores from every other operation.
"""

import functools
import itertools
import os
import threading

import numpy as np

from workbench._runtime import pieces, threads
from workbench._runtime.recording import run_on_host
from workbench.tensor._dtypes import BF16, F16, F32
from workbench.tensor._widening import round_into, widened
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.tensor import cpu_blocks, cpu_gemm, cpu_gemv
from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS, BLOCK_ROWS, DOT_COLUMNS

_STORAGE = {F32: cpu_blocks.FLOAT32, BF16: cpu_blocks.BFLOAT16}
if cpu_blocks.CONVERTS_FLOAT16:
    _STORAGE[F16] = cpu_blocks.FLOAT16

_FEW_ROWS = 48  # with more, it pays to rearrange b
_TASK_BYTES, _LEAST_THREAD_BYTES = 64 << 10, 256 << 10
_MOST_THREADS = 8  # so many read as fast as a desktop's memory can deliver
_NO_JOB = np.empty(0, np.int64)

_LEAST_TILE_PRODUCTS = 1 << 23  # for less, waking a thread costs more than it saves
_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 96, 1024  # each tile copies its part of b, which enough rows make up for
_TILES_PER_THREAD = 4


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratch, self.board = cpu_gemm.tile_scratch(), np.zeros(cpu_gemv.BOARD_SIZE, np.int64)
        self.helpers: list[threads.Job] = []


_own = _PerThread()


def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    """c = a @ b, or c += a @ b, summed in float32. The matrices have any float types; c is contiguous."""
    has_whole_rows = a.flags.c_contiguous and b.flags.f_contiguous and len(b) % cpu_blocks.LANES == 0
    if len(a) > _FEW_ROWS or not has_whole_rows or b.dtype not in _STORAGE:
        run_on_host(functools.partial(_in_tiles, a, b, c, add), cpu_gemm.multiply_tile)
    elif a.dtype == c.dtype == F32:
        run_on_host(_FewRows(a, b, c, add), cpu_gemv.gemv)
    else:
        run_on_host(functools.partial(_few_widened, a, b, c, add), cpu_gemv.gemv)


class _FewRows:
    """A product for `cpu_gemv`, worked out so far that a graph's replay costs only a few microseconds more."""

    def __init__(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
        self._arrays = a, b, c  # the job has only their addresses
        columns = round_up(ceil_div(_TASK_BYTES, len(b) * b.itemsize), DOT_COLUMNS)
        self._threads = min(pieces.thread_count(), b.nbytes // _LEAST_THREAD_BYTES, _MOST_THREADS)
        addresses, sharing = [each.ctypes.data for each in self._arrays], (self._threads, ceil_div(b.shape[1], columns))
        job = cpu_gemv.Job._make([*addresses, *c.shape, len(b), _STORAGE[b.dtype], add, columns, *sharing])
        self._job, self._gemv = np.array(job, np.int64), cpu_gemv.gemv.dispatcher

    def __call__(self) -> None:
        board, helpers = _own.board, _own.helpers
        helpers[:] = [helper for helper in helpers if not helper.done()]
        for _ in range(len(helpers), self._threads - 1):
            helpers.append(threads.start(functools.partial(self._gemv, board, _NO_JOB)))
        self._gemv(board, self._job)


def _few_widened(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    sums = widened(c)
    _FewRows(widened(a), b, sums, add)()
    if sums is not c:
        round_into(c, sums)


def _in_tiles(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: bool) -> None:
    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        results = sums = c[tile]
        height, width = results.shape
        if c.dtype != F32 or width % BLOCK_COLUMNS:
            sums = np.zeros((height, round_up(width, BLOCK_COLUMNS)), F32)
            if add:
                sums[:, :width] = widened(results)
        cpu_gemm.multiply_tile(sums, widened(a[rows]), widened(b[:, columns]), add, _own.scratch)
        if sums is not results:
            round_into(results, sums[:, :width])

    height, width = c.shape
    across = ceil_div(width, cpu_gemm.TILE_COLUMNS)
    wanted = min(_TILES_PER_THREAD * pieces.thread_count(), c.size * len(b) // _LEAST_TILE_PRODUCTS)
    down = max(ceil_div(height, _MOST_TILE_ROWS), min(ceil_div(wanted, across), height // _LEAST_TILE_ROWS))
    tiles = itertools.product(_slices(height, down, BLOCK_ROWS), _slices(width, across, BLOCK_COLUMNS))
    pieces.in_threads(fill, list(tiles), stays_awake=True)


def _slices(size: int, count: int, multiple: int) -> list[slice]:
    length = round_up(ceil_div(size, count), multiple)
    return [slice(start, start + length) for start in range(0, size, length)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _own.helpers.clear())
