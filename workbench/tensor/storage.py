"""Making arrays, and bringing them back to the host."""

import math
from typing import Any

import numpy as np

from workbench import _checks
from workbench._checks import describe
from workbench._runtime import arrays, memory, streams
from workbench._runtime.recording import run_on_host
from workbench.device import DeviceLike, resolve
from workbench.tensor._operation import BF16, F32, FLOATS, I32, copy
from workbench.tensor.ops.elementwise import cast

_NARROWED = {np.dtype(np.float64): F32, np.dtype(np.int64): I32}


def array(data: Any, dtype: Any = None, device: DeviceLike = "auto") -> Any:
    """A C-contiguous copy of `data`: a NumPy array on the CPU, a CuPy array on a GPU.

    Without `dtype` it keeps the data's, except that float64 becomes float32 and int64 becomes int32.
    """
    target = resolve(device)
    source = arrays.as_array(data)
    source = _from_python(data) if source is None else source
    if not _is_real(source.dtype):
        raise TypeError(f"data must hold real numbers, got {source.dtype}")
    native = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
    wanted = _NARROWED.get(native, native) if dtype is None else as_dtype(dtype)
    if arrays.gpu_index(source) == target.index and wanted == source.dtype:
        return _copy_on_gpu(source)
    if arrays.gpu_index(source) == target.index and wanted in FLOATS and source.dtype in FLOATS:
        return cast(source, wanted)
    host = _converted(to_numpy(source) if arrays.on_gpu(source) else source, wanted)
    if not target.is_gpu:
        return host
    with streams.using(target.index) as stream:
        made = memory.empty(host.shape, wanted, target.index)
        made.set(host)
        stream.synchronize()
    return made


def zeros(shape: int | tuple[int, ...], dtype: Any = "float32", device: DeviceLike = "auto") -> Any:
    target, wanted = resolve(device), as_dtype(dtype)
    extents = tuple(_checks.integer("shape", each, 0) for each in (shape if np.iterable(shape) else [shape]))
    if not target.is_gpu:
        return np.zeros(extents, wanted)
    if math.prod(extents) * wanted.itemsize > target.memory_bytes:
        raise MemoryError(f"shape {extents} of {wanted} needs more than the {target.memory_bytes:,} bytes of {target}")
    made = memory.empty(extents, wanted, target.index)
    fill_zeros(made)
    return made


def to_numpy(x: Any) -> np.ndarray:
    """A NumPy copy of an array from any device, once the work that writes it has ended."""
    source = arrays.as_array(x)
    if source is None:
        raise TypeError(f"x must be an array, got {describe(x)}")
    if not arrays.on_gpu(source):
        memory.wait_for_host_writes(None)
        return np.array(source, order="C")
    source = source if source.flags.c_contiguous else _copy_on_gpu(source)
    memory.synchronize(source, write=False)
    return np.asarray(source.get())


def as_dtype(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    try:
        found = BF16 if name == "bfloat16" else np.dtype(name if str(dtype).startswith("torch.") else dtype)
    except (TypeError, ValueError):
        found = np.dtype(object)
    if dtype is None or not (_is_real(found) and found.isnative):
        raise TypeError(f'dtype must be "float32", "float16", "bfloat16", "int32" or the like, got {dtype!r}')
    return found


def fill_zeros(x: Any) -> None:
    """For a C-contiguous array."""
    if isinstance(x, np.ndarray):
        run_on_host(lambda: x.fill(0))
    elif x.size:
        memory.clear(x)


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


def _copy_on_gpu(source: Any) -> Any:
    made = memory.empty(source.shape, source.dtype, source.data.device_id)
    copy(source, made)
    return made


def _converted(source: np.ndarray, wanted: np.dtype) -> np.ndarray:
    memory.wait_for_host_writes(None)
    if wanted.kind in "iu" and source.size and not np.can_cast(source.dtype, wanted):
        limits = np.iinfo(wanted)
        for extreme in (source.min().item(), source.max().item()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"data holds {extreme}, but {wanted} holds {limits.min} to {limits.max}")
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(source, wanted, order="C")
