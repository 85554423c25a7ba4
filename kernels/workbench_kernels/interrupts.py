"""Holding Ctrl-C back from work that must not be left half done, and bringing it to a user's loop that has no end.

A user's compiled loop asks `should_stop` about once a second. Python gives signals only to its main thread, so whoever
hands work to another thread says with `stopping` when that work is no longer wanted.
"""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

Conditions: TypeAlias = tuple[Callable[[], bool], ...]
R = TypeVar("R")

_HELD_BACK = signal.SIGINT, signal.SIGTERM
_PATIENCE_S = 1.0

_thread = threading.local()
_signals: socket.socket | None = None  # has the signals that came while the main thread waits in native code


class Stopped(KeyboardInterrupt):
    """A user's compiled loop was left in the middle."""


def conditions() -> Conditions:
    """Those under which this thread stops, and so should any that work for it."""
    return getattr(_thread, "conditions", ())


def should_stop() -> bool:
    # Another handler, such as a run's, may take the first Ctrl-C as a request to stop later.
    presses = 1 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 2
    if (signals := _signals) and _received(signals, socket.MSG_PEEK).count(signal.SIGINT) >= presses:
        return True
    return any(is_met() for is_met in conditions())


@contextlib.contextmanager
def stopping(*when: Callable[[], bool]) -> Iterator[None]:
    """In this block, a user's compiled loop raises `Stopped` once any of these functions is true."""
    before = conditions()
    _thread.conditions = *before, *when
    try:
        yield
    finally:
        _thread.conditions = before


def with_native_threads(call: Callable[[], R]) -> R:
    """Bring Ctrl-C to another library's threads, for which `call` waits where no signal handler can run.

    It is no context manager, as the pending interrupt would be raised on entering its `__exit__`.
    """
    global _signals
    if _signals or threading.current_thread() is not threading.main_thread():
        return call()
    reader, writer = _wakeup_sockets(os.getpid())
    earlier = signal.set_wakeup_fd(writer.fileno())
    try:
        _signals = reader
        return call()
    finally:
        _signals = None
        try:
            signal.set_wakeup_fd(earlier)
        finally:
            if (received := _received(reader)) and earlier >= 0:  # such as asyncio's
                with contextlib.suppress(OSError):
                    os.write(earlier, received)


def _received(reader: socket.socket, flags: int = 0) -> bytes:
    try:
        return reader.recv(4096, flags)
    except BlockingIOError:
        return b""


@functools.cache
def _wakeup_sockets(process: int) -> tuple[socket.socket, socket.socket]:
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    return reader, writer


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block. Only handlers written in Python are held back.

    A user's compiled loop that is still running a second later is stopped, as it may have no end.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: dict[int, float] = {}
    handlers = {
        number: signal.signal(number, lambda which, _: received.setdefault(which, time.monotonic()))
        for number in _HELD_BACK
        if callable(signal.getsignal(number))
    }
    try:
        with stopping(lambda: any(time.monotonic() - since > _PATIENCE_S for since in tuple(received.values()))):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for which in received:
            signal.raise_signal(which)
