"""Device memory: allocating it, and taking part in the order from outside a launch."""

import gc
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from workbench import device as devices
from workbench._runtime import arrays, order, streams
from workbench._runtime.order import Handle, Span, Work

# Queued work may hold this share of the card's memory before an allocation waits for some of it to end.
_HELD_SHARE = 1 / 32
_LARGE_BYTES = 1 << 20

pending_host_writes: set[Any] = set()


def empty(shape: int | tuple[int, ...], dtype: Any, device: int) -> Any:
    """An uninitialised CuPy array on GPU number `device`. Raises MemoryError, after which the GPU still works."""
    cupy = streams.cupy()
    if cupy.cuda.runtime.getDevice() != device:
        with cupy.cuda.Device(device):
            return empty(shape, dtype, device)
    nbytes = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    if nbytes >= _LARGE_BYTES and not streams.is_capturing(cupy.cuda.get_current_stream()):
        order.limit_held_memory(int(devices.gpu(device).memory_bytes * _HELD_SHARE))
    for _ in range(2):
        try:
            return cupy.empty(shape, dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            order.wait_on_host()
    free_bytes, total_bytes = cupy.cuda.runtime.memGetInfo()
    raise MemoryError(
        f"cuda:{device} is out of memory: {nbytes / 2**20:,.0f} MiB were asked for, and {free_bytes / 2**20:,.0f} of "
        f"{total_bytes / 2**20:,.0f} MiB are free. Use a smaller size or delete some arrays; the GPU still works"
    )


def lasting_empty(shape: int | tuple[int, ...], dtype: Any, device: int) -> Any:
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
        if (info := arrays.inspect(value)) is None:
            raise TypeError(f"expected an array, got {type(value).__name__}")
        spans.append((*info.span, written))
    return spans


def wait_for_host_writes(spans: Sequence[Span] | None) -> None:
    for pending in list(pending_host_writes):
        if spans is None or pending.conflicts(spans):
            pending.wait()


def synchronize(*arrays: Any, write: bool = True) -> None:
    """Wait until the host may use these arrays, or, with none given, until every launch has ended.

    With `write=False` the host only means to read, so launches that only read are not waited for.
    """
    spans = _spans(arrays, write) if arrays else None
    order.wait_on_host(spans)
    wait_for_host_writes(spans)


def move(array: Any, stream: Any) -> Handle:
    """Hand a device array to a stream, which then waits for every launch that uses the array. Counts as a write."""
    info = arrays.inspect(array)
    if info is None or info.device is None:
        raise TypeError(f"array must be on a GPU, got {type(array).__name__}")
    with streams.using(info.device, stream) as chosen:
        return order.submit(Work("move", info.device, [(*info.span, True)]), chosen, array)


class _LibraryCall(Work):
    def __init__(self, name: str, device: int, spans: Iterable[Span], action: Callable[[Any], Any]) -> None:
        super().__init__(name, device, spans)
        self._action = action

    def queue(self, stream: Any, scalars: Sequence[Any]) -> None:
        self._action(stream)


def ordered(name: str, action: Callable[[Any], Any], *, reads: Sequence[Any] = (), writes: Sequence[Any]) -> Handle:
    """Let `action(stream)` queue cuBLAS or CuPy work on the current stream, ordered and kept alive like a launch."""
    device = (*writes, *reads)[0].data.device_id
    work = _LibraryCall(name, device, _spans(reads, False) + _spans(writes, True), action)
    with streams.using(device) as stream:
        return order.submit(work, stream, (reads, writes))


def clear(array: Any) -> Handle:
    """Queue the zeroing of a contiguous CuPy array."""
    return ordered("zeros", lambda stream: array.data.memset_async(0, array.nbytes, stream), writes=[array])


def release_cached(device: int) -> None:
    """Give the driver back the memory that no array uses, so that other libraries can have it."""
    synchronize()
    gc.collect()
    with streams.using(device):
        streams.cupy().get_default_memory_pool().free_all_blocks()
