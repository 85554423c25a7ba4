"""Flags by which kernels report bad data, such as an id outside the vocabulary, without stopping."""

import threading

import numpy as np

from workbench._runtime import memory, streams
from workbench.tensor._dtypes import Array

_MAX_MESSAGES = 1024
_ANY_MESSAGE = "an operation met bad data"  # stands for those that do not fit


class DataErrors:
    """A set of error flags of its own, for code that must neither raise nor clear the errors of others.

    The operations that this thread calls or records inside `with errors:` report here, and not to `tensor.check`.

    >>> errors = tensor.DataErrors()
    >>> with errors:
    ...     rows = tensor.embedding(tensor.zeros((4, 8)), tensor.array([9]), check=False)
    >>> tensor.check()
    >>> errors.check()
    Traceback (most recent call last):
    ValueError: embedding: ids must be from 0 to 3, and one is not
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._flags: dict[int | None, Array] = {}  # for each GPU, and None for the host: one flag per message
        self._places = {_ANY_MESSAGE: 0}

    def __enter__(self) -> "DataErrors":
        _entered.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.stack.pop()

    def check(self) -> None:
        """Wait, then raise ValueError with every error that has been reported here since the last check."""
        found = []
        with self._lock:
            for gpu, flags in self._flags.items():
                raised = memory.to_host(flags)
                for message, place in self._places.items():
                    if raised[place]:
                        found.append(message)
                        # Only this flag: another thread's kernel may be setting a different one.
                        _clear_now(flags[place : place + 1], gpu)
        if found:
            raise ValueError("; ".join(dict.fromkeys(found)))

    def _flag(self, message: str, gpu: int | None) -> Array:
        with self._lock:
            if len(self._places) < _MAX_MESSAGES:
                self._places.setdefault(message, len(self._places))
            place = self._places.get(message, 0)
        return self._flags_on(gpu)[place : place + 1]

    def _flags_on(self, gpu: int | None) -> Array:
        with self._lock:
            if gpu not in self._flags:
                self._flags[gpu] = np.zeros(_MAX_MESSAGES, np.int32) if gpu is None else _zeros_outside_capture(gpu)
            return self._flags[gpu]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack = [_shared]


_shared = DataErrors()
_entered = _Entered()


def check() -> None:
    """Wait, then raise ValueError if an operation run with `check=False`, or in a graph, has met bad data.

    Each error is raised once.

    >>> rows = tensor.embedding(tensor.zeros((4, 8)), tensor.array([9]), check=False)
    >>> tensor.check()
    Traceback (most recent call last):
    ValueError: embedding: ids must be from 0 to 3, and one is not
    """
    _shared.check()


def current() -> DataErrors:
    return _entered.stack[-1]


def new_flag(gpu: int | None) -> Array:
    if gpu is None:
        return np.zeros(1, np.int32)
    flag = memory.empty((1,), np.int32, gpu)
    memory.clear(flag)
    return flag


def _clear_now(flag: Array, gpu: int | None) -> None:
    if gpu is None:
        flag.fill(0)
    else:
        memory.clear(flag).wait()


def _zeros_outside_capture(gpu: int) -> Array:
    """A graph that recorded the clearing would forget earlier errors at every replay."""
    with streams.cupy().cuda.Stream(non_blocking=True) as stream:
        flags = memory.persistent_empty(_MAX_MESSAGES, np.int32, gpu)
        flags.data.memset_async(0, flags.nbytes, stream)
        stream.synchronize()
    return flags
