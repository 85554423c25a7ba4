"""Keeping a run's picture up to date without holding up its work.

The experiment's draw function runs between two rows, when the data stand still. That is about a seventh of the cost of
a picture. For a panel, the rest (layout, pixels and PNG) is done by another process while the experiment goes on. A
thread would not do: Matplotlib holds the interpreter's lock, so it would slow the very steps that are being timed.
"""

import atexit
import contextlib
import functools
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import TYPE_CHECKING

from workbench.lab import _wording
from workbench.lab.definition import Experiment, Row, figure_of, labels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

LIVE_EVERY_S = 0.3
STORED_EVERY_S = 20.0
_DRAWING_SHARE = 0.05  # of the experiment's time, at most


class Plotter:
    """Any thread may read `png` and `error`. If the experiment's own figure fails, the plain plots stand in."""

    def __init__(self, experiment: Experiment, is_live: bool) -> None:
        self.error: str | None = None
        self._own, self._labels = figure_of(experiment), labels_of(experiment)
        self._every_s = LIVE_EVERY_S if is_live else STORED_EVERY_S
        self._due = time.monotonic() + (0 if is_live else STORED_EVERY_S)
        self._uses_worker = is_live
        self._png: bytes | None = None
        self._pending: Future[bytes] | None = None

    @property
    def png(self) -> bytes | None:
        pending = self._pending
        return pending.result() if pending and pending.done() and not pending.exception() else self._png

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due and (self._pending is None or self._pending.done())

    def draw(self, metrics: Callable[[], "DataFrame"], latest_row: Row, *, is_last: bool = False) -> None:
        """Begin a new picture. The last one is finished before this returns."""
        from workbench.lab import _figures  # Matplotlib takes a second to import

        began, error = time.monotonic(), None
        if is_last or (self._pending and self._pending.exception()):  # rendering here shows the error, if any
            self._uses_worker = False
        self._png, self._pending = self.png, None
        for draw in filter(None, (self._own, _figures.plain_drawing(self._labels))):
            try:
                figure = _figures.compose(draw, metrics(), dict(latest_row))
                if self._uses_worker:
                    self._pending = render_in_worker(figure)
                if self._pending is None:
                    self._png, self._uses_worker = _figures.to_png(figure), False
                break
            except Exception as failure:
                error = error or _wording.users_traceback(failure)
        self.error = error
        self._due = began + max(self._every_s, (time.monotonic() - began) / _DRAWING_SHARE)


def render_in_worker(figure: "Figure") -> "Future[bytes] | None":
    """None if the figure cannot be pickled, or there is no worker. One that has died is replaced next time."""
    from workbench.lab import _figures

    try:
        return _worker().submit(_figures.pickled_to_png, _figures.pickled(figure))
    except BrokenExecutor:
        _worker.cache_clear()
    except Exception:
        pass
    return None


def start_worker() -> None:
    """The worker takes a second to start, so a panel starts it when it is shown."""
    from workbench.lab import _figures

    with contextlib.suppress(OSError, RuntimeError):
        _worker().submit(_figures.warm_up)


@functools.cache
def _worker() -> Executor:
    """Unlike the standard library's, loky's processes neither fork a threaded parent nor run its script again."""
    import loky

    return loky.ProcessPoolExecutor(1, initializer=_set_up_worker, initargs=[os.getpid()], env={"MPLBACKEND": "agg"})


atexit.register(_worker.cache_clear)  # loky prints an error if a pool is still there when modules are torn down


def _set_up_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent or os.name == "nt":  # Windows goes on reporting a parent that has died
            time.sleep(1)
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    threading.Thread(target=end_with_parent, daemon=True).start()
