"""Keeping other threads, and Ctrl-C, out of work that must not be entered twice or left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Every call into a `parallel=True` CPU kernel holds this. Where neither OpenMP nor TBB loads, Numba falls back to a
# thread pool that aborts the process when two threads enter it.
parallel_lock = threading.RLock()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that a step is either taken and counted or not taken at all."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
