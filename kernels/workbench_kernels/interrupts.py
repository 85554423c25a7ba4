"""Holding Ctrl-C back from work that must not be left half done, and from the compiler, which would swallow it."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_HELD_BACK = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block. Only handlers written in Python are held back."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda which, _: received.append(which))
        for number in _HELD_BACK
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for which in dict.fromkeys(received):
            signal.raise_signal(which)
