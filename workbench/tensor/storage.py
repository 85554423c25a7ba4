"""Making arrays, and bringing them back to the host."""

import math
from typing import Any

import numpy as np

from workbench import _checks
from workbench._checks import describe
from workbench._runtime import arrays, memory, streams
from workbench._runtime.executors import current
from workbench._runtime.recording import run_on_host
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve
from workbench.tensor import _copying
from workbench.tensor._copying import fill_zeros
from workbench.tensor._dtypes import BF16, F32, FLOATS, I32, Array, DTypeLike, Stream
from workbench.tensor.operation import Operation
from workbench.tensor.ops.arithmetic import cast

__all__ = ["array", "as_dtype", "copy", "fill_zeros", "to_numpy", "zeros"]

_NARROWED = {np.dtype(np.float64): F32, np.dtype(np.int64): I32}


def array(data: Any, dtype: DTypeLike = None, device: DeviceLike = "auto") -> Array:
    """A C-contiguous copy of `data`: a NumPy array on the CPU, a CuPy array on a GPU.

    Args:
        data: An array of any library and device, a number, or nested lists of numbers.
        dtype: By default the data's, except that float64 becomes float32 and int64 becomes int32.
        device: Where the copy is to be.

    A graph makes the copy again at each replay. It reads `data` anew if that is an array on the graph's device, and
    otherwise uses the values that it had when it was recorded.
    """
    target = resolve(device)
    given = arrays.as_array(data)
    source = _from_python(data) if given is None else given
    if not _is_real(source.dtype):
        raise TypeError(f"data must hold real numbers, got {source.dtype}")
    native = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    wanted = _NARROWED.get(native, native) if dtype is None else as_dtype(dtype)
    if arrays.gpu_index(source) == target.index and wanted == source.dtype:
        return _copy_on_gpu(source)
    if arrays.gpu_index(source) == target.index and wanted in FLOATS and source.dtype in FLOATS:
        return cast(source, wanted)
    host = to_numpy(source) if arrays.on_gpu(source) else source
    if target.is_gpu:
        return _uploaded(_converted(host, wanted), target.index)
    if not current.executor.is_capturing:
        return _converted(host, wanted)
    # An earlier step of the graph may not have written the source yet, so its range is checked only at replays.
    made = _converted(host, wanted, check=given is None)
    run_on_host(lambda: np.copyto(made, _converted(host, wanted)))
    current.executor.after_use([] if given is None else [host], [made])
    return made


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = "float32", device: DeviceLike = "auto") -> Array:
    """A new array of zeros with this `shape` and `dtype`, on `device`. A graph clears it again at each replay."""
    target, wanted = resolve(device), as_dtype(dtype)
    extents = tuple(_checks.integer("shape", each, 0) for each in (shape if np.iterable(shape) else [shape]))
    _refuse_excess(extents, wanted, target)
    made = memory.empty(extents, wanted, target.index) if target.is_gpu else np.zeros(extents, wanted)
    if target.is_gpu or current.executor.is_capturing:
        fill_zeros(made)
        current.executor.after_use([], [made])
    return made


@short_traceback
def to_numpy(x: Array) -> np.ndarray:
    """A NumPy copy of the array `x` from any device, once the work that writes it has ended."""
    source = arrays.as_array(x)
    if source is None:
        raise TypeError(f"x must be an array, got {describe(x)}")
    return memory.to_host(_copy_on_gpu(source) if arrays.on_gpu(source) and not source.flags.c_contiguous else source)


def copy(source: Array, target: Array, *, stream: Stream = None) -> None:
    """Copy `source` to `target`, which has its device, shape and type. The two may have any strides, and may overlap.

    Unlike an assignment, this is ordered with other operations, and a graph records it on the CPU too.

    >>> target = tensor.zeros((2, 2))
    >>> tensor.copy(tensor.array([1.0, 2.0]), target[:, 0])
    >>> tensor.to_numpy(target).tolist()
    [[1.0, 0.0], [2.0, 0.0]]
    """
    with Operation("copy", source, stream) as op:
        dtypes = (getattr(arrays.as_array(source), "dtype", F32),)
        source = op.input("source", source, dtypes, usable=lambda _: True)
        _copying.copy(source, op.output("target", target, source.shape, source.dtype, usable=lambda _: True))


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """The NumPy dtype for a name such as "bfloat16", or for a NumPy or PyTorch dtype."""
    if isinstance(dtype, np.dtype) and dtype in FLOATS:
        return dtype
    name = str(dtype).removeprefix("torch.")
    try:
        found = BF16 if name == "bfloat16" else np.dtype(name if str(dtype).startswith("torch.") else dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if dtype is None or not (_is_real(found) and found.isnative):
        raise TypeError(f'dtype must be "float32", "float16", "bfloat16", "int32" or the like, got {dtype!r}')
    return found


def _refuse_excess(shape: tuple[int, ...], dtype: np.dtype, device: Device) -> None:
    if device.is_gpu and math.prod(shape) * dtype.itemsize > device.memory_bytes:
        raise MemoryError(f"shape {shape} of {dtype} needs more than the {device.memory_bytes:,} bytes of {device}")


def _uploaded(values: np.ndarray, gpu: int) -> Array:
    if not current.executor.is_capturing:
        return memory.to_device(values, gpu)
    # On a stream of its own the upload is no part of the capture. What is recorded is a copy of it.
    with streams.using(gpu), streams.cupy().cuda.Stream(non_blocking=True) as stream:
        constant = memory.persistent_empty(values.shape, values.dtype, gpu)
        constant.data.copy_from_host_async(values.ctypes.data, values.nbytes, stream)
        stream.synchronize()
    return _copy_on_gpu(constant)


def _is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" or dtype == BF16


def _from_python(data: Any) -> np.ndarray:
    found = np.asarray(data)
    # NumPy makes floats of integers on both sides of 2^63, which would round a seed.
    if found.dtype.kind == "f" and found.size and 2**63 <= found.max() <= 2**64:
        exact = np.asarray(data, object)
        if all(isinstance(each, int | np.integer) and each >= 0 for each in exact.flat):
            return exact.astype(np.uint64)
    return found


def _copy_on_gpu(source: Array) -> Array:
    made = memory.empty(source.shape, source.dtype, source.data.device_id)
    _copying.copy(source, made)
    return made


def _converted(source: np.ndarray, wanted: np.dtype, check: bool = True) -> np.ndarray:
    memory.wait_for_host_writes(None)
    if check and wanted.kind in "iu" and source.size and not np.can_cast(source.dtype, wanted):
        limits = np.iinfo(wanted)
        for extreme in (source.min().item(), source.max().item()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"data holds {extreme}, but {wanted} holds {limits.min} to {limits.max}")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(source, wanted, order="C")
