"""Launching a kernel that works on rows. `workbench_kernels.tensor.rows` is the kernel's side of it."""

import functools
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench import _checks, _driver
from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._dtypes import ALIGNMENT
from workbench.tensor.operation import Operation
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import MAX_CLUSTER, WARP
from workbench_kernels.params import Kind
from workbench_kernels.tensor.rows import Layout

MAX_WIDTH = 2**31 - 1
BLOCK_OVERHEAD_BYTES = 1536  # of shared memory, for the driver and the reductions
LEAST_THREADS_PER_ROW = 8  # their packs then make a whole cache line
_LEAST_THREADS, _USUAL_MAX_THREADS, _MAX_THREADS = 128, 512, 1024  # of a block
_LEAST_BLOCKS = 2  # on a multiprocessor, so that one loads while another computes
# On an H100 in bfloat16, softmax is then within 2% of its best layout at each width tried from 384 to 131,072.
_PACKS_PER_THREAD = 5
_FIRST_CLUSTER_CAPABILITY = 90


class _Choice(NamedTuple):
    layout: Layout
    block: tuple[int, int]  # threads per row, and rows
    cluster: int
    buffer_length: int


class RowKernel:
    """A kernel written with `intrinsics.rows`, together with the choice of how many threads share each row.

    Args:
        function: The annotated kernel. Its last parameters are a `rows.Layout` and then one or more `Shared` buffers,
            which `launch` supplies. Its first parameters are the [rows, D] arrays to fetch, one for each buffer and all
            of one type; any but the first may be None.
        packs_per_thread: How many packs of 16 bytes a thread takes before the row is given more threads.
        options: Passed on to `launch.kernel`.
    """

    def __init__(
        self, function: Callable[..., None], packs_per_thread: int = _PACKS_PER_THREAD, **options: Any
    ) -> None:
        self._packs_per_thread = _checks.integer("packs_per_thread", packs_per_thread, 1)
        sizes = [1 << bits for bits in range(MAX_CLUSTER.bit_length())]
        self._by_cluster = {
            size: kernel(function, max_threads=_MAX_THREADS, cluster=size if size > 1 else None, **options)
            for size in sizes
        }
        self._name, self._buffers = function.__name__, _count_buffers(function)

    def __repr__(self) -> str:
        return f"<row kernel {self._name}>"

    def launch(self, op: Operation, *arguments: Any) -> None:
        """Queue the kernel for `op`, with all its `arguments` up to the layout. The arrays must not be empty."""
        x = arguments[0]
        if x.ndim != 2:
            raise ValueError(f"{op.name}: a row kernel takes [rows, D] arrays, got shape {x.shape}; use tensor.as_rows")
        count, width = x.shape
        if width > MAX_WIDTH:
            raise ValueError(f"{op.name}: on a GPU a row holds at most {MAX_WIDTH:,} elements, got {width:,}")
        used = [each is not None for each in arguments[: self._buffers]]
        choice = _choose(op.device, _largest_cluster(op), width, x.itemsize, sum(used), self._packs_per_thread)
        layout, block, cluster, length = choice
        lengths, grid = [length if each else 0 for each in used], ceil_div(count, block[1]) * cluster
        self._by_cluster[cluster].launch_async(
            *arguments, layout, *lengths, grid=grid, block=block, allow_aliasing=True
        )


def _count_buffers(function: Callable[..., None]) -> int:
    hints = [hint for name, hint in typing.get_type_hints(function, include_extras=True).items() if name != "return"]
    buffers = hints[hints.index(Layout) + 1 :] if Layout in hints else []
    if not buffers or not all(Kind.SHARED in typing.get_args(each) for each in buffers):
        raise TypeError(f"{function.__name__}: a row kernel's last parameters must be a rows.Layout and Shared buffers")
    return len(buffers)


def _largest_cluster(op: Operation) -> int:
    """A power of two, for blocks that each fill a multiprocessor."""
    if op.device.capability < _FIRST_CLUSTER_CAPABILITY:
        return 1
    if op.gpu is None:  # a dry run
        return MAX_CLUSTER
    allowed = _driver.largest_cluster(op.gpu, _MAX_THREADS, op.device.max_shared_bytes)
    return min(MAX_CLUSTER, power_of_two(max(allowed, 1) + 1) // 2)


@functools.lru_cache(maxsize=1024)
def _choose(
    device: Device, max_cluster: int, width: int, itemsize: int, buffers: int, packs_per_thread: int
) -> _Choice:
    vector, column_bytes = ALIGNMENT // itemsize, buffers * itemsize
    unaligned = width % vector != 0
    block_bytes = device.max_shared_bytes // _LEAST_BLOCKS - BLOCK_OVERHEAD_BYTES
    cluster = min(max_cluster, power_of_two(ceil_div(width * column_bytes, block_bytes)))
    packs = ceil_div(width, cluster * vector)
    # A row that starts within a pack can reach into one more.
    pitch = (packs + 1 if unaligned else packs) * vector
    buffered = pitch * column_bytes <= device.max_shared_bytes - BLOCK_OVERHEAD_BYTES
    if unaligned:
        # A row's ends cost a warp the same however little else it has to do.
        packs_per_thread = max(packs_per_thread, _PACKS_PER_THREAD)
    threads = max(min(LEAST_THREADS_PER_ROW, power_of_two(packs)), power_of_two(ceil_div(packs, packs_per_thread)))
    threads = min(threads, _USUAL_MAX_THREADS if pitch * column_bytes <= block_bytes else _MAX_THREADS)
    rows = 1
    if threads <= WARP and cluster == 1 and buffered:
        rows = max(1, min(_LEAST_THREADS // threads, block_bytes // (pitch * column_bytes)))
    layout = make_layout(cluster, threads, packs * vector, pitch, unaligned=unaligned, buffered=buffered)
    return _Choice(layout, (threads, rows), cluster, rows * pitch if buffered else 0)


def make_layout(blocks: int, threads: int, segment: int, pitch: int, *, unaligned: bool, buffered: bool) -> Layout:
    """For rows that `blocks` blocks share, with `threads` threads each."""
    fields: tuple[Any, ...] = blocks.bit_length() - 1, segment, pitch, ceil_div(2**32, threads), unaligned, buffered
    return Layout(*fields)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
