"""Timing everything that runs on a GPU with NVIDIA's CUPTI, which sees inside graphs and libraries too."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from ctypes import (
    CFUNCTYPE,
    POINTER,
    byref,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, NamedTuple

from workbench._extras import install_command
from workbench._runtime import streams
from workbench.device import DeviceError

_COPY, _FILL, _KERNEL = 1, 2, 10  # of CUpti_ActivityKind
_NAMES = {_COPY: "memory copy", _FILL: "memory fill"}
_FLUSH_ALL = 1
_BUFFER_WORDS = 1 << 19


class Activity(NamedTuple):
    name: str
    seconds: float
    registers: int | None  # None for what is not a kernel


class _Record(ctypes.Structure):
    """The start that all versions of a kernel's record share. Copies and fills have their times in the same place."""

    _fields_ = (
        ("kind", c_uint32),
        ("configuration", c_uint8 * 2),
        ("registers", c_uint16),
        ("caching", c_uint32 * 2),
        ("start_ns", c_uint64),
        ("end_ns", c_uint64),
        ("completed_ns", c_uint64),
        ("place_and_shape", c_int32 * 14),
        ("grid_id", c_uint64),
        ("name", c_char_p),
    )


_lock = threading.Lock()
_buffers: dict[int, Any] = {}
_finished: list[tuple[int, Activity]] = []


@contextlib.contextmanager
def tracing(device: int) -> Iterator[list[Activity]]:
    """Gives a list which, once the block has ended, holds what the process ran on its GPUs, in order."""
    library = _library()
    activities: list[Activity] = []
    if not _lock.acquire(blocking=False):
        raise RuntimeError("a profile is already under way; profiles do not nest")
    try:
        with streams.using(device):
            wait = streams.cupy().cuda.runtime.deviceSynchronize
            wait()
            _call("cuptiActivityRegisterCallbacks", _lend_buffer, _read_buffer)
            for kind in (_COPY, _FILL, _KERNEL):
                _call("cuptiActivityEnable", kind)
            yield activities
            wait()
    finally:
        for kind in (_COPY, _FILL, _KERNEL):
            library.cuptiActivityDisable(kind)
        library.cuptiActivityFlushAll(_FLUSH_ALL)
        activities += [activity for _, activity in sorted(_finished, key=lambda each: each[0])]
        _finished.clear()
        _lock.release()


@CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
def _lend_buffer(address: Any, size: Any, most_records: Any) -> None:
    buffer = (c_uint64 * _BUFFER_WORDS)()
    _buffers[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), ctypes.sizeof(buffer), 0


@CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
def _read_buffer(context: int, stream: int, address: int, size: int, used: int) -> None:
    pointer = POINTER(_Record)()
    while not _library().cuptiActivityGetNextRecord(c_void_p(address), c_size_t(used), byref(pointer)):
        record = pointer.contents
        if record.kind == _KERNEL:
            name, registers = (record.name or b"unnamed").decode(errors="replace"), record.registers
        elif record.kind in _NAMES:
            name, registers = _NAMES[record.kind], None
        else:
            continue
        _finished.append((record.start_ns, Activity(name, (record.end_ns - record.start_ns) / 1e9, registers)))
    _buffers.pop(address, None)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = c_char_p()
        _library().cuptiGetResultString(status, byref(text))
        raise DeviceError(f"cannot profile: {name} gave {(text.value or b'?').decode()}. Is another profiler running?")


@functools.cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cupti").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        extra = f"cu{streams.cupy().cuda.runtime.runtimeGetVersion() // 1000}"
        raise ModuleNotFoundError(
            f"a profile needs NVIDIA's CUPTI. Install it with: {install_command(extra)}"
        ) from None
