"""Ctrl-C and SIGTERM as a press of Stop: the step in hand ends, the artefacts are saved, and then the signal acts.

A handler that only sets a flag cannot cut a step in half, and cannot be swallowed as an exception can in a library's
callback or destructor.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from workbench.lab._recording import Recording

_TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ECHO_S = 0.3  # `make`, `uv run` and `timeout` pass on a signal that the process has already received
_PATIENCE_S = 30.0

in_background: set[Recording] = set()


@contextlib.contextmanager
def stopping(recording: Recording, farewell: str = "") -> Iterator[None]:
    """Within the block a signal stops the recording, and acts when the block ends. A second one does not wait.

    Before the first row there is nothing to keep, so the first signal does not wait either. A program's own handlers
    are left alone. `farewell` is printed if the signal ends the process.
    """
    received: dict[int, float] = {}

    def stop(number: int, frame: object) -> None:
        is_first = not received
        received.setdefault(number, time.monotonic())
        recording.stop_requested = recording.is_signalled = True
        if is_first and recording.has_begun:
            _say("\nStopping when this step ends. Interrupt again to stop at once, without saving.")
        elif (is_first and recording.is_in_a_step) or time.monotonic() - min(received.values()) > _ECHO_S:
            raise KeyboardInterrupt

    replaced = _take_over([signal.SIGINT, *_TERMINATIONS], stop)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        for number in received.keys() - {signal.SIGINT}:
            _say(farewell, end="\n" if farewell else "")
            signal.raise_signal(number)
            raise SystemExit(128 + number)  # the first process of a container outlives the signal
    if received:
        raise KeyboardInterrupt


def guard_background_runs() -> None:
    """From now on, SIGTERM lets the runs on other threads save before it ends the process."""
    _take_over(_TERMINATIONS, _terminate)


@atexit.register
def stop_background_runs() -> None:
    for recording in list(in_background):
        recording.stop_requested = True
    with contextlib.suppress(KeyboardInterrupt):
        wait_for_stopping_runs()


def wait_for_stopping_runs() -> None:
    deadline = time.monotonic() + _PATIENCE_S
    for recording in list(in_background):
        if recording.stop_requested:
            recording.has_ended.wait(deadline - time.monotonic())


def _terminate(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    stop_background_runs()
    signal.raise_signal(number)


def _take_over(numbers: list[int], handler: Any) -> dict[int, Any]:
    if threading.current_thread() is not threading.main_thread():
        return {}
    usual = signal.SIG_DFL, signal.default_int_handler, _terminate
    return {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) in usual}


def _say(text: str, end: str = "\n") -> None:
    with contextlib.suppress(Exception):  # the terminal may be gone, or in the midst of another print
        sys.stdout.flush()
        print(text, end=end, file=sys.stderr, flush=True)


def _leave_to_the_parent() -> None:
    """A forked worker must still die of the SIGTERM with which its pool ends it."""
    in_background.clear()
    for number in (signal.SIGINT, *_TERMINATIONS):
        if getattr(signal.getsignal(number), "__module__", None) == __name__:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
