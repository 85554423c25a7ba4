"""Device memory: allocating it, copying to and from it, and taking part in the order from outside a launch."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench import device as devices
from workbench._runtime import arrays, order, pieces, streams
from workbench._runtime.order import Handle
from workbench._runtime.work import MovableWork, Region, Span, Work, conflict
from workbench._tracebacks import short_traceback

# Queued work may hold this share of the card's memory before an allocation waits for some of it to end.
_HELD_SHARE = 1 / 32
_LARGE_BYTES = 1 << 20
# A large copy goes through a page-locked buffer, which several threads fill or empty. The driver would use one
# thread, and spend most of its time on the first touch of each page.
_BUFFER_BYTES = 64 << 20
_THREAD_BYTES = 2 << 20  # less is not worth a thread
_MOST_THREADS = 8

pending_host_writes: set[Any] = set()


def empty(shape: int | tuple[int, ...], dtype: Any, device: int) -> Any:
    """An uninitialised CuPy array on GPU number `device`. Raises MemoryError, after which the GPU still works."""
    cupy = streams.cupy()
    if not streams.is_current(device):
        with cupy.cuda.Device(device):
            return empty(shape, dtype, device)
    nbytes = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    if nbytes >= _LARGE_BYTES and not streams.is_capturing(cupy.cuda.get_current_stream()):
        order.limit_held_memory(int(devices.gpu(device).memory_bytes * _HELD_SHARE))
    for _ in range(2):
        try:
            return cupy.ndarray(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            order.wait_on_host()
    free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
    raise MemoryError(
        f"cuda:{device} is out of memory: {nbytes / 2**20:,.0f} MiB were asked for, and {free_bytes / 2**20:,.0f} of "
        f"{total_bytes / 2**20:,.0f} MiB are free. Use a smaller size or delete some arrays; the GPU still works"
    )


def persistent_empty(shape: int | tuple[int, ...], dtype: Any, device: int) -> Any:
    """Like `empty`, for an array that outlives any graph being recorded, and so must not come from that one's pool."""
    cupy = streams.cupy()
    with cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        return empty(shape, dtype, device)


def pinned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A page-locked NumPy array, which the GPU can copy to and from while the host goes on."""
    count = math.prod(shape)
    buffer = streams.cupy().cuda.alloc_pinned_memory(max(1, count * np.dtype(dtype).itemsize))
    return np.frombuffer(buffer, dtype, count).reshape(shape)


def _spans(values: Iterable[Any], written: bool) -> list[Span]:
    spans = []
    for value in values:
        if arrays.on_gpu(value) and value.flags.c_contiguous:
            spans.append((value.data.ptr, value.data.ptr + value.nbytes, written))
        elif (info := arrays.inspect(value)) is not None:
            spans.append((*info.span, written))
        else:
            raise TypeError(f"expected an array, got {type(value).__name__}")
    return spans


def wait_for_host_writes(spans: Sequence[Span] | None) -> None:
    for pending in list(pending_host_writes):
        if spans is None or conflict(pending.spans, spans):
            pending.wait()


@short_traceback
def synchronize(*arrays: Any, write: bool = True) -> None:
    """Wait until the host may use these arrays, or, with none given, until every launch has ended.

    With `write=False` the host only means to read, so launches that only read are not waited for.
    """
    spans = _spans(arrays, write) if arrays else None
    order.wait_on_host(spans)
    wait_for_host_writes(spans)
    order.raise_failures(of_any_thread=not arrays)


def move(array: Any, stream: Any) -> Handle:
    """Hand a device array to a stream, which then waits for every launch that uses the array. Counts as a write.

    Do this before another library uses the array on that stream, which may be CuPy's, PyTorch's or Numba's.
    """
    info = arrays.inspect(array)
    if info is None or info.device is None:
        raise TypeError(f"array must be on a GPU, got {type(array).__name__}")
    with streams.using(info.device, stream) as chosen:
        return order.submit(Work("move", info.device, [(*info.span, True)]), chosen, array)


class _Action(Work):
    def __init__(self, name: str, device: int, spans: Iterable[Span], action: Callable[[Any], Any]) -> None:
        super().__init__(name, device, spans)
        self._action = action

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        self._action(stream)


def ordered(name: str, action: Callable[[Any], Any], *, reads: Sequence[Any] = (), writes: Sequence[Any]) -> Handle:
    """Let `action(stream)` queue cuBLAS or CuPy work on the current stream, ordered and kept alive like a launch."""
    device = next(filter(arrays.on_gpu, (*writes, *reads))).data.device_id
    work = _Action(name, device, _spans(reads, False) + _spans(writes, True), action)
    return submit(work, (reads, writes))


def submit(work: Work, keep: Any, values: Sequence[Any] = (), stream: Any = None) -> Handle:
    """`order.submit` on a stream of any library, or else on the current one of the work's GPU."""
    if (chosen := streams.choose(work.device, stream)) is not None:
        return order.submit(work, chosen, keep, values)
    with streams.using(work.device, stream) as chosen:
        return order.submit(work, chosen, keep, values)


def clear(array: Any) -> Handle:
    """Queue the zeroing of a contiguous CuPy array."""
    return submit(_Clearing(array.data.device_id, array.nbytes), array, [array.data.ptr])


class _Clearing(MovableWork):
    def __init__(self, device: int, nbytes: int) -> None:
        super().__init__("zeros", device, [Region(0, 0, nbytes, True)])
        self._nbytes = nbytes

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        if self._nbytes:
            streams.cupy().cuda.runtime.memsetAsync(values[0], 0, self._nbytes, stream.ptr)


def to_device(values: Any, device: int | None, dtype: Any = None) -> Any:
    """A new C-contiguous copy of host data on GPU number `device`, or for None on the host."""
    values = np.asarray(values, dtype)
    made = np.empty(values.shape, values.dtype) if device is None else empty(values.shape, values.dtype, device)
    copy_into(made, values)
    return made


def to_host(array: Any) -> np.ndarray:
    """A new C-contiguous NumPy copy of a NumPy or CuPy array."""
    made = np.empty(array.shape, array.dtype)
    copy_into(made, array)
    return made


def copy_into(target: Any, source: Any) -> None:
    """`target[...] = source`, where at most one of them is on a GPU. A target there must be C-contiguous.

    It waits for the launches that use either array, and for the copy itself, so it cannot be part of a graph.
    """
    if arrays.on_gpu(target):
        values = np.asarray(source, target.dtype)
        _upload(target, values if values.shape == target.shape else np.broadcast_to(values, target.shape))
    elif not arrays.on_gpu(source):
        wait_for_host_writes(None)
        target[...] = source
    elif target.flags.c_contiguous and (target.shape, target.dtype) == (source.shape, source.dtype):
        _download(target, source)
    else:
        target[...] = to_host(source)


def copy_async(target: Any, source: Any) -> Handle:
    """Queue a copy between a `pinned_empty` array and a CuPy array, in either direction. A graph can record it."""
    if target.nbytes != source.nbytes or not (target.flags.c_contiguous and source.flags.c_contiguous):
        raise ValueError("an asynchronous copy needs two C-contiguous arrays of one size")
    # CuPy's arrays refuse to copy themselves during a capture, in case the host's memory is not page-locked.
    runtime = streams.cupy().cuda.runtime
    to, origin = (each.data.ptr if arrays.on_gpu(each) else each.ctypes.data for each in (target, source))

    def queue(stream: Any) -> None:
        runtime.memcpyAsync(to, origin, source.nbytes, runtime.memcpyDefault, stream.ptr)

    return ordered("upload" if arrays.on_gpu(target) else "download", queue, reads=[source], writes=[target])


def _upload(target: Any, values: np.ndarray) -> None:
    if not target.flags.c_contiguous:
        raise ValueError(f"a copy to a GPU needs a C-contiguous target, got strides {target.strides}")
    with _copying(target, is_written=True) as stream:
        for offset, part, buffer in _parts(np.ascontiguousarray(values)):
            _copy_in_threads(buffer, part)
            (target.data + offset).copy_from_host_async(buffer.ctypes.data, buffer.nbytes, stream)
            stream.synchronize()


def _download(target: np.ndarray, source: Any) -> None:
    with _copying(source, is_written=False) as stream:
        if not source.flags.c_contiguous:
            # CuPy's own kernels do not know every type.
            source = source.view(f"u{source.itemsize}").copy() if source.itemsize in (1, 2, 4, 8) else source.copy()
        for offset, part, buffer in _parts(target):
            (source.data + offset).copy_to_host_async(buffer.ctypes.data, buffer.nbytes, stream)
            stream.synchronize()
            _copy_in_threads(part, buffer)


@contextlib.contextmanager
def _copying(array: Any, is_written: bool) -> Iterator[Any]:
    with streams.using(array.data.device_id) as stream:
        if streams.is_capturing(stream):
            raise RuntimeError("a copy between the host and a GPU cannot be recorded; make it outside the capture")
        wait_for_host_writes(None)
        order.wait_on_host(_spans([array], is_written))
        yield stream
    order.raise_failures()


def _parts(host: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A contiguous array's bytes in parts: the offset, the part, and the memory that the driver is to see."""
    whole = np.asarray(host).reshape(-1).view(np.uint8)
    pinned = pinned_empty((min(whole.size, _BUFFER_BYTES),), np.uint8) if whole.size >= 2 * _THREAD_BYTES else None
    for offset in range(0, whole.size, _BUFFER_BYTES):
        part = whole[offset : offset + _BUFFER_BYTES]
        yield offset, part, part if pinned is None else pinned[: part.size]


def _copy_in_threads(target: np.ndarray, source: np.ndarray) -> None:
    if target is not source:
        count = max(1, min(source.size // _THREAD_BYTES, _MOST_THREADS))
        pairs = zip(np.array_split(target, count), np.array_split(source, count), strict=True)
        pieces.in_threads(lambda pair: np.copyto(*pair), list(pairs))


def release_cached(device: int) -> None:
    """Give the driver back the memory that no array uses, so that other libraries can have it."""
    synchronize()
    gc.collect()
    with streams.using(device):
        streams.cupy().get_default_memory_pool().free_all_blocks()
