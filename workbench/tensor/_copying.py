"""Copying and clearing arrays of either device, in order with other work and as part of a recording."""

import numpy as np

from workbench._runtime import memory, streams
from workbench._runtime.executors import current
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.tensor._dtypes import Array
from workbench_kernels.tensor import strided

_WORD_BYTES = 8
_copy_strided = kernel(strided.copy_strided, boundscheck=False)


def address(array: Array) -> int:
    """Of the first element."""
    pointer: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return pointer


def copy(source: Array, target: Array) -> None:
    """Between arrays of one device, shape and type that do not overlap, whatever their strides."""
    if isinstance(source, np.ndarray) and current.executor.pretended_gpu is None:
        run_on_host(lambda: np.copyto(target, source))
    elif source.size:
        if source.flags.c_contiguous and target.flags.c_contiguous:
            source, target = source.reshape(-1), target.reshape(-1)
        bits = f"u{_widest_unit(source, target)}"
        source, target = source.view(bits), target.view(bits)
        _copy_strided.launch_async(source, target, over=source.size)


def fill_rows(matrix: Array, row: Array) -> None:
    library = np if isinstance(row, np.ndarray) else streams.cupy()
    copy(library.broadcast_to(row, matrix.shape), matrix)


def fill_zeros(x: Array) -> None:
    """For a C-contiguous array."""
    if isinstance(x, np.ndarray):
        run_on_host(lambda: x.fill(0))
    elif x.size:
        memory.clear(x)


def _widest_unit(*views: Array) -> int:
    """The most bytes that a thread can copy at once."""
    itemsize = int(views[0].itemsize)
    if any(each.strides[-1] != itemsize for each in views):
        return itemsize
    offsets = [offset for each in views for offset in (address(each), *each.strides[:-1], each.shape[-1] * itemsize)]
    return _WORD_BYTES if all(offset % _WORD_BYTES == 0 for offset in offsets) else itemsize
