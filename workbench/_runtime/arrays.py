"""Arrays of any library as NumPy or CuPy arrays, uncopied, and the facts about them that a launch needs."""

import functools
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench._runtime import streams

_DLPACK_HOST = (1, 3)  # plain and page-locked memory
_DLPACK_CUDA = (2, 13)  # plain and managed memory
_TENSOR_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


class ArrayInfo(NamedTuple):
    array: Any
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    device: int | None  # None on the host
    writable: bool

    @property
    def span(self) -> tuple[int, int]:
        return byte_span(self.pointer, self.shape, self.strides, self.dtype.itemsize)


def byte_span(pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The first byte that an array touches and the one after its last."""
    start, end = pointer, pointer + itemsize
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 0:
            return 0, 0
        if stride < 0:
            start += (extent - 1) * stride
        else:
            end += (extent - 1) * stride
    return start, end


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def on_gpu(array: Any) -> bool:
    """Whether this is a CuPy array. Never imports CuPy."""
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_gpu_tensor(value: Any) -> bool:
    """Whether this is a PyTorch tensor on a GPU whose memory holds its values as they are."""
    return _is_plain_tensor(value) and value.is_cuda


def is_tensor(value: Any) -> bool:
    """Whether this is a PyTorch tensor of any kind. Never imports PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_plain_tensor(value: Any) -> bool:
    kind: type = type(value)
    is_dense = _is_tensor_type(kind) and (value.is_cuda or value.is_cpu) and not value.is_sparse
    return is_dense and not (value.is_neg() or value.is_conj())


@functools.cache
def _is_tensor_type(kind: type) -> bool:
    """Other subclasses may stand for anything."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def gpu_index(value: Any) -> int | None:
    """The GPU that an array of any library is on; None for the host, and for what is not an array."""
    if isinstance(value, np.ndarray | type):
        return None
    if on_gpu(value):
        return int(value.data.device_id)
    if is_gpu_tensor(value):
        return int(value.get_device())
    if hasattr(value, "__dlpack_device__"):
        return _dlpack_gpu(value)
    if hasattr(value, "__cuda_array_interface__") and (pointer := value.__cuda_array_interface__["data"][0]):
        import cupy

        return int(cupy.cuda.runtime.pointerGetAttributes(pointer).device)
    return None


def _dlpack_gpu(value: Any) -> int | None:
    kind, index = value.__dlpack_device__()
    if kind not in (*_DLPACK_HOST, *_DLPACK_CUDA):
        place = getattr(value, "device", f"a device of DLPack's kind {int(kind)}")
        raise TypeError(
            f"this array is on {place}, which the workbench cannot use; move it to the CPU or an NVIDIA GPU"
        )
    return None if kind in _DLPACK_HOST else int(index)


def as_array(value: Any) -> Any:
    """A NumPy or CuPy array on the same memory, or None for what is not an array.

    CuPy's current stream is made to wait for the stream that produced a foreign device array.
    """
    if isinstance(value, np.ndarray) or on_gpu(value):
        return value
    if _is_plain_tensor(value) and (dtype := _numpy_dtype(value.dtype)) is not None:
        if value.is_cpu:
            return _from_cpu_tensor(value, dtype)
        if value.numel():
            return _from_gpu_tensor(value, dtype)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.generic | type):
        if is_tensor(value) and value.is_neg():  # DLPack would drop the sign
            raise TypeError("this tensor is a negated view, whose memory does not hold its values; call resolve_neg()")
        # PyTorch does not export a tensor that autograd tracks.
        value = value.detach() if getattr(value, "requires_grad", False) else value
        if _dlpack_gpu(value) is not None:
            import cupy

            return cupy.from_dlpack(value)
        return np.from_dlpack(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_interface(value)
    return None


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype | None:
    name = str(torch_dtype).removeprefix("torch.")
    return np.dtype(ml_dtypes.bfloat16) if name == "bfloat16" else np.dtype(name) if name in _TENSOR_TYPES else None


def _from_cpu_tensor(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """DLPack has no bfloat16 in NumPy, and with older versions of either library it gives a read-only array."""
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    interface = {**layout, "data": (tensor.data_ptr(), False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.untyped_storage())).view(dtype)


def _from_gpu_tensor(tensor: Any, dtype: np.dtype) -> Any:
    """Like `cupy.from_dlpack`, in a tenth of the time."""
    cupy, device, storage = streams.cupy(), tensor.get_device(), tensor.untyped_storage()
    cuda = cupy.cuda
    streams.follow_pytorch(cuda.get_current_stream(device), device)
    address, size = tensor.data_ptr(), dtype.itemsize
    memory = cuda.UnownedMemory(address, storage.nbytes() - tensor.storage_offset() * size, storage, device)
    strides = None if tensor.is_contiguous() else tuple([step * size for step in tensor.stride()])
    return cupy.ndarray(tuple(tensor.shape), dtype, cuda.MemoryPointer(memory, 0), strides)


def _from_interface(value: Any) -> Any:
    """Like `cupy.asarray`, which would make the host wait for the producer's stream."""
    import cupy

    interface = value.__cuda_array_interface__
    dtype = value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
    shape, pointer = tuple(interface["shape"]), interface["data"][0]
    if 0 in shape:
        return cupy.empty(shape, dtype)
    strides = tuple(interface.get("strides") or c_strides(shape, dtype.itemsize))
    start, end = byte_span(pointer, shape, strides, dtype.itemsize)
    memory = cupy.cuda.UnownedMemory(start, end - start, value)
    if (producer := interface.get("stream")) is not None:
        with cupy.cuda.Device(memory.device_id):
            event = cupy.cuda.Event(disable_timing=True)
            cupy.cuda.runtime.eventRecord(event.ptr, producer)
            cupy.cuda.get_current_stream().wait_event(event)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, pointer - start), strides)


def inspect(value: Any) -> ArrayInfo | None:
    array = as_array(value)
    if array is None:
        return None
    if isinstance(array, np.ndarray):
        return ArrayInfo(array, array.ctypes.data, array.shape, array.strides, array.dtype, None, array.flags.writeable)
    writable = array is value or hasattr(value, "__dlpack__") or not value.__cuda_array_interface__["data"][1]
    return ArrayInfo(array, array.data.ptr, array.shape, array.strides, array.dtype, array.data.device_id, writable)
