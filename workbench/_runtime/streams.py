"""CuPy streams: accepting other libraries', telling them apart, and making one current."""

import contextlib
import functools
import sys
import threading
from collections.abc import Hashable, Iterator
from types import SimpleNamespace
from typing import Any

from workbench.device import gpu_count

_LEGACY, _PER_THREAD = 1, 2


@functools.cache
def cupy() -> Any:
    import cupy

    return cupy


@functools.cache
def has_one_gpu() -> bool:
    return gpu_count() == 1


def is_current(device: int) -> bool:
    """Whether this GPU is the one that CuPy now uses."""
    return (device == 0 and has_one_gpu()) or cupy().cuda.runtime.getDevice() == device


def as_stream(stream: Any) -> Any:
    """The CuPy stream for a CuPy, PyTorch or Numba one. It keeps the original alive."""
    cuda = cupy().cuda
    if isinstance(stream, (cuda.Stream, cuda.ExternalStream)):
        return stream
    if hasattr(stream, "cuda_stream"):
        address = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        address = stream.__cuda_stream__()[1]
    else:
        raise TypeError(f"stream must be a CuPy, PyTorch or Numba stream, got {type(stream).__name__} {stream!r}")
    if address in (0, _LEGACY):
        return cuda.Stream.null
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address), owner=stream))


def identity(stream: Any, device: int) -> tuple[Hashable, bool]:
    """A key that no other stream has while this object lives, and whether the stream may vanish regardless."""
    if stream.ptr == _PER_THREAD:
        return (device, threading.current_thread()), True
    if type(stream) is cupy().cuda.ExternalStream:
        return id(stream), True
    return (device, stream.ptr), False


def is_capturing(stream: Any) -> bool:
    # An ExternalStream's timeline is sealed at each launch, so this is never asked of a destroyed one.
    return bool(stream.ptr) and stream.is_capturing()


def record_event(stream: Any, device: int) -> Any:
    cuda = cupy().cuda
    if cuda.runtime.getDevice() != device:
        with cuda.Device(device):
            return record_event(stream, device)
    event = cuda.Event(disable_timing=True)
    event.record(stream)
    return event


def follow_pytorch(stream: Any, device: int) -> None:
    """Make a stream wait for PyTorch's current one, on which its tensors are produced."""
    producer = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    if producer == stream.ptr or is_capturing(stream):
        return
    cuda = cupy().cuda
    if producer and cuda.runtime.streamIsCapturing(producer):
        raise RuntimeError(
            "PyTorch is recording a graph, which would miss this; give stream=torch.cuda.current_stream()"
        )
    with cuda.Device(device):
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, producer)
        stream.wait_event(event)


@contextlib.contextmanager
def using(device: int, stream: Any = None) -> Iterator[Any]:
    """Make a GPU and a stream current; None keeps that GPU's current stream. Yields the CuPy stream.

    CuPy arrays are produced on the current stream, so another stream first waits for what is queued there.
    """
    cuda = cupy().cuda
    with cuda.Device(device):
        current = cuda.get_current_stream()
        if stream is None:
            yield current
            return
        with _after_current(current, stream, device) as chosen:
            yield chosen


def choose(device: int, stream: Any = None) -> Any:
    """The stream that `using` would yield, at a fraction of the cost. It is None unless the GPU is already current."""
    if not is_current(device):
        return None
    current = cupy().cuda.get_current_stream(device)
    return current if stream is None else _after_current(current, stream, device)


def _after_current(current: Any, stream: Any, device: int) -> Any:
    stream = as_stream(stream)
    if stream.device_id not in (-1, device):
        raise ValueError(f"stream belongs to cuda:{stream.device_id}, but the work is on cuda:{device}")
    if not _already_ordered(current, stream) and not current.done:
        stream.wait_event(record_event(current, device))
    return stream


def _already_ordered(current: Any, stream: Any) -> bool:
    # Captures come first, because asking for a capturing stream's flags can ruin its capture.
    if stream.ptr == current.ptr or is_capturing(current) or is_capturing(stream):
        return True
    # The default stream and the blocking streams wait for each other.
    return not (current.ptr and stream.ptr) and not (stream if stream.ptr else current).is_non_blocking
