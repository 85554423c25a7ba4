"""A recording on a thread of its own, and the list of those that are live."""

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.lab._recording import Recording, describe

_REFRESH_EVERY_S = 0.2
_COMPILER_MODULES = ("numba.core.compiler", "numba.cuda.compiler", "numba.cuda.core.compiler", "numba.core.caching")

_live: set["Job"] = set()


@dataclass(frozen=True)
class Origin:
    """Where a panel was made. The cell and its execution are known only to front ends that name their cells."""

    experiment: str
    cell: str | None = None
    execution: str | None = None

    @classmethod
    def here(cls, experiment: str) -> "Origin":
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        request: Any = shell.get_parent() if shell is not None and hasattr(shell, "get_parent") else {}
        return cls(experiment, request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id"))

    def replaces(self, other: "Origin") -> bool:
        if self.execution is not None and self.execution == other.execution:
            return False
        return self.cell == other.cell if self.cell and other.cell else self.experiment == other.experiment


class Job:
    """One thread plays the recording. Another calls `refresh`, so that the status moves however long a step takes."""

    def __init__(self, recording: Recording, origin: Origin | None, refresh: Callable[["Job"], None]) -> None:
        self.recording = recording
        self.origin = origin
        self.has_ended = threading.Event()
        self.is_shown = threading.Event()  # the last refresh is over
        self._refresh = refresh
        self._worker = threading.Thread(target=self._work, name="lab job", daemon=True)

    def start(self) -> None:
        _live.add(self)
        self._worker.start()
        threading.Thread(target=self._watch, name="lab display", daemon=True).start()

    def is_compiling(self) -> bool:
        """Read from the worker's stack, which needs no help from the experiment and no import of Numba."""
        frame = sys._current_frames().get(self._worker.ident or 0)
        while frame and frame.f_globals.get("__name__") not in _COMPILER_MODULES:
            frame = frame.f_back
        return frame is not None

    def _work(self) -> None:
        try:
            self.recording.play()
        except KeyboardInterrupt:
            pass
        except BaseException as error:
            if self.recording.error is None:  # the experiment went well, but its record could not be written
                self.recording.status, self.recording.error = "failed", describe(error)
        finally:
            _live.discard(self)
            self.has_ended.set()

    def _watch(self) -> None:
        try:
            while not self.has_ended.wait(_REFRESH_EVERY_S):
                self._refresh(self)
            self._refresh(self)
        finally:
            self.has_ended.wait()
            self.is_shown.set()


def stop_replaced(origin: Origin) -> None:
    for job in list(_live):
        if job.origin and origin.replaces(job.origin):
            job.recording.stop_requested = True


@atexit.register
def _stop_all() -> None:
    """Lets runs end as "stopped", with their figures, when Python exits under them."""
    jobs = list(_live)
    for job in jobs:
        job.recording.stop_requested = True
    with contextlib.suppress(KeyboardInterrupt):
        for job in jobs:
            job.has_ended.wait(3)
