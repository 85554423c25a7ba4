"""Saying so, in a notebook or a terminal, while the user has to wait for the compiler.

One call may compile twenty small kernels, so compilations that follow each other closely count as one wait. The notice
is taken away before the compiling thread goes on, and so never mixes with what the program prints.
"""

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from numba.core import event

TEXT = "Compiling. Later calls reuse the result."
_PATIENCE_S = 1.0
_PAUSE_S = 1.0  # a longer one ends a wait


class _Terminal:
    """The cursor is put back and the text does not wrap, so that a user's progress bar is kept."""

    def is_watched(self) -> bool:
        return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()

    def show(self) -> None:
        print(f"\x1b7\x1b[?7l{TEXT}\x1b[?7h\x1b8", end="", file=sys.stderr, flush=True)

    def hide(self) -> None:
        print("\x1b[K", end="", file=sys.stderr, flush=True)


class _Notebook:
    """One output of the running cell. Between cells only a panel can be compiling, and it says so itself."""

    def __init__(self, shell: Any) -> None:
        self._is_running, self._output = True, None
        shell.events.register("pre_run_cell", lambda _: self._turn(True))
        shell.events.register("post_run_cell", lambda _: self._turn(False))

    def _turn(self, is_running: bool) -> None:
        self.hide()
        self._is_running, self._output = is_running, None

    def is_watched(self) -> bool:
        return self._is_running

    def show(self) -> None:
        from IPython.display import display

        if self._output is None:
            self._output = display({"text/plain": TEXT}, raw=True, display_id=True)
        else:
            self._output.update({"text/plain": TEXT}, raw=True)

    def hide(self) -> None:
        if self._output is not None:
            self._output.update({}, raw=True)


class _Wait(event.Listener):
    """It hears of Numba's compilations for the CPU as a listener, and of all others from `compiling`."""

    def __init__(self, screen: _Terminal | _Notebook | None) -> None:
        self.depths: collections.Counter[int | None] = collections.Counter()  # by thread
        self._screen, self._lock = screen, threading.Lock()
        self._timer: threading.Timer | None = None
        self._waited_s, self._since, self._is_shown = 0.0, 0.0, False

    def on_start(self, _: object = None) -> None:
        with self._lock:
            self.depths[threading.get_ident()] += 1
            if self.depths.total() > 1 or not (self._screen and self._screen.is_watched()):
                return
            if time.monotonic() - self._since > _PAUSE_S:
                self._waited_s = 0.0
            self._since = time.monotonic()
            self._timer = threading.Timer(max(0.0, _PATIENCE_S - self._waited_s), self._show)
            self._timer.start()

    def on_end(self, _: object = None) -> None:
        with self._lock:
            self.depths -= collections.Counter([threading.get_ident()])
            if self.depths or not self._timer:
                return
            self._timer.cancel()
            self._waited_s += time.monotonic() - self._since
            self._since, self._timer = time.monotonic(), None
            if self._screen and self._is_shown:
                self._is_shown = False
                self._screen.hide()

    def _show(self) -> None:
        with self._lock:
            if self._screen and self._timer is threading.current_thread() and self._screen.is_watched():
                self._is_shown = True
                self._screen.show()

    def leave_to_parent(self) -> None:
        """After a fork, whose copy of the lock may be held by a thread that it lacks."""
        self._screen, self._lock = None, threading.Lock()


_shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
_wait = _Wait(_Notebook(_shell) if hasattr(_shell, "kernel") else _Terminal())
event.register("numba:compile", _wait)
os.register_at_fork(after_in_child=_wait.leave_to_parent)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The block is a wait for the compiler."""
    _wait.on_start()
    try:
        yield
    finally:
        _wait.on_end()


def is_compiling(thread: threading.Thread) -> bool:
    return _wait.depths[thread.ident] > 0
