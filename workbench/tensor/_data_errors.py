"""Flags by which kernels report bad data, such as an id outside the vocabulary, without stopping."""

import threading
from typing import Any

import numpy as np

from workbench._runtime import memory, streams

_MAX_MESSAGES = 1024
_lock = threading.Lock()
_flags: dict[int | None, Any] = {}  # for each GPU, and None for the host: one flag a message
_places = {"an operation met bad data": 0}  # of each message's flag; the first stands for any that do not fit


def cleared(count: int, gpu: int | None) -> Any:
    if gpu is None:
        return np.zeros(count, np.int32)
    flags = memory.empty(count, np.int32, gpu)
    memory.clear(flags)
    return flags


def read(flags: Any) -> np.ndarray:
    if isinstance(flags, np.ndarray):
        return flags.copy()
    memory.synchronize(flags, write=False)
    return np.asarray(flags.get())


def lasting_flags(gpu: int | None) -> Any:
    """The flags that `check` looks at."""
    with _lock:
        if gpu not in _flags:
            _flags[gpu] = cleared(_MAX_MESSAGES, None) if gpu is None else _made_outside_capture(gpu)
        return _flags[gpu]


def lasting_flag(message: str, gpu: int | None) -> Any:
    with _lock:
        if len(_places) < _MAX_MESSAGES:
            _places.setdefault(message, len(_places))
        place = _places.get(message, 0)
    return lasting_flags(gpu)[place : place + 1]


def _made_outside_capture(gpu: int) -> Any:
    """A graph that recorded the clearing would forget earlier errors at every replay."""
    with streams.cupy().cuda.Stream(non_blocking=True) as stream:
        flags = memory.lasting_empty(_MAX_MESSAGES, np.int32, gpu)
        flags.data.memset_async(0, flags.nbytes, stream)
        stream.synchronize()
    return flags


def check() -> None:
    """Wait, then raise ValueError if an operation run with `check=False`, or in a graph, has met bad data.

    Each error is raised once.
    """
    found = []
    with _lock:
        for gpu, flags in _flags.items():
            raised = [message for message, flag in zip(_places, read(flags), strict=False) if flag]
            if raised and gpu is None:
                flags.fill(0)
            elif raised:
                memory.clear(flags).wait()
            found += raised
    if found:
        raise ValueError("; ".join(dict.fromkeys(found)))
