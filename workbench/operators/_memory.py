"""The runtime's tensors and allocations as arrays, uncopied.

Each array rests on a base object of its own. Every slice and view of the array keeps that base alive, so a weak
reference to it tells whether anybody still has a way to the memory (see `_borrowed`).
"""

import ctypes
import functools
import math
import operator
import struct
from ctypes import PYFUNCTYPE, byref, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench import device as devices
from workbench.operators import _types
from workbench.operators._native.api import ApiError, Owned, api, check, fetch

Shape = tuple[int, ...]

_MAX_RANK = 64  # NumPy's limit
_READ_ONLY, _WRITABLE = 0x100, 0x200  # PyBUF_READ and PyBUF_WRITE
_NOWHERE = c_void_p(64)  # stands in for the null pointer of an empty tensor, which is never read
_memory_view = PYFUNCTYPE(py_object)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_Dimensions = ctypes.POINTER(c_int64)


class Base(SimpleNamespace):
    """A base object that can be referred to weakly, and can hold the allocation that it stands for."""


class Memory:
    """Where one node's tensors live, and the allocator of its provider."""

    def __init__(self, info: int) -> None:
        self._allocator = Owned(api.ReleaseAllocator, api.KernelInfoGetAllocator, info, 0)
        index = _gpu_index(fetch(c_void_p, api.AllocatorGetInfo, self._allocator))
        self.device = devices.resolve("cpu") if index is None else devices.gpu(index)
        self.is_gpu = self.device.is_gpu

    def view(self, value: c_void_p | Owned, shape: Shape, dtype: np.dtype, is_writable: bool) -> tuple[Any, Any]:
        """An array on an OrtValue's data, and its base. Even a node on a GPU can have some values on the host."""
        data = c_void_p()
        if status := api.GetTensorMutableData(value, byref(data)):
            check(status)
        if self.is_gpu and (index := _gpu_index(fetch(c_void_p, api.GetTensorMemoryInfo, value))) is not None:
            base: Any = Base()
            return _on_gpu(data.value or 0, shape, dtype, index, base), base
        nbytes = c_ssize_t(math.prod(shape) * dtype.itemsize)
        base = _memory_view(data or _NOWHERE, nbytes, _WRITABLE if is_writable else _READ_ONLY)
        return np.ndarray(shape, dtype, base), base

    def allocate(self, shape: Any, dtype: Any) -> tuple[Any, Base]:
        """An uninitialised array and its base, whose `block` goes back to the allocator when the last holder goes."""
        dtype = _types.as_dtype(dtype, "dtype")
        shape, _ = self.checked_shape(shape, dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        free = functools.partial(api.AllocatorFree, self._allocator)
        try:
            block = Owned(free, api.AllocatorAlloc, self._allocator, max(nbytes, 1))
        except ApiError as error:
            raise MemoryError(f"the runtime cannot allocate {nbytes:,} bytes on {self.device}: {error}") from None
        base = Base(block=block)
        if self.is_gpu:
            return _on_gpu(block.address, shape, dtype, self.device.index, base), base
        base.__array_interface__ = {"data": (block.address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        return np.asarray(base).view(dtype).reshape(shape), base

    def checked_shape(self, shape: Any, dtype: np.dtype) -> tuple[Shape, bytes]:
        """The shape as a tuple, and as the runtime's array of int64."""
        try:
            extents = tuple(map(operator.index, shape if type(shape) is tuple or np.iterable(shape) else (shape,)))
        except TypeError:
            raise TypeError(f"shape must be an integer or a sequence of integers, got {shape!r}") from None
        return extents, _packed(extents, dtype.itemsize, self.device.memory_bytes)


@functools.lru_cache(maxsize=256)
def _packed(shape: Shape, itemsize: int, memory_bytes: int) -> bytes:
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise ValueError(f"shape must have at most {_MAX_RANK} extents, none of them negative; got {shape}")
    # Linux grants more than it has, and kills the process that goes on to use it.
    if (nbytes := math.prod(shape) * itemsize) > memory_bytes:
        raise MemoryError(f"shape {shape} takes {nbytes:,} bytes, and the device has {memory_bytes:,}")
    if math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise ValueError(f"shape {shape} is too large for an array, even an empty one")
    return struct.pack(f"{len(shape)}q", *shape)


def layout(value: c_void_p | Owned) -> tuple[int, Shape]:
    """The element type's code and the shape of an OrtValue. The code of what is not a tensor is `_types.ANY`."""
    if (read := api.GetTensorElementTypeAndShapeDataReference) is None:
        try:
            return read_layout(Owned(api.ReleaseTensorTypeAndShapeInfo, api.GetTensorTypeAndShape, value))
        except ApiError:
            return _types.ANY, ()
    code, dimensions, rank = c_int(), _Dimensions(), c_size_t()
    if status := read(value, byref(code), byref(dimensions), byref(rank)):
        api.ReleaseStatus(status)
        return _types.ANY, ()
    return code.value, tuple(dimensions[: rank.value])


def read_layout(type_and_shape: Any) -> tuple[int, Shape]:
    dimensions = (c_int64 * fetch(c_size_t, api.GetDimensionsCount, type_and_shape))()
    check(api.GetDimensions(type_and_shape, dimensions, len(dimensions)))
    return fetch(c_int, api.GetTensorElementType, type_and_shape), tuple(dimensions)


def _gpu_index(memory_info: int) -> int | None:
    is_gpu = fetch(c_char_p, api.MemoryInfoGetName, memory_info) == b"Cuda"
    return fetch(c_int, api.MemoryInfoGetId, memory_info) if is_gpu else None


def _on_gpu(address: int, shape: Shape, dtype: np.dtype, index: int, base: Base) -> Any:
    import cupy

    if 0 in shape:
        with cupy.cuda.Device(index):
            return cupy.empty(shape, dtype)
    memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, base, index)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
