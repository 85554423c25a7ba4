"""A recording on a thread of its own."""

import contextlib
import sys
import threading
from collections.abc import Callable

from workbench.lab import _signals
from workbench.lab._recording import Recording

_REFRESH_EVERY_S = 0.2
_COMPILER_MODULES = ("numba.core.compiler", "numba.cuda.compiler", "numba.cuda.core.compiler", "numba.core.caching")


class Job:
    """One thread plays the recording. Another calls `refresh`, so that the status moves however long a step takes."""

    def __init__(self, recording: Recording, refresh: Callable[["Job"], None]) -> None:
        self.recording = recording
        self.is_shown = threading.Event()  # the last refresh is over
        self.is_concluded = False  # whether its panel has shown how it ended
        self._refresh = refresh
        self._worker = threading.Thread(target=self._work, name="lab job", daemon=True)

    @property
    def has_ended(self) -> bool:
        return self.recording.has_ended.is_set()

    def start(self) -> None:
        _signals.in_background.add(self.recording)
        self._worker.start()
        threading.Thread(target=self._watch, name="lab display", daemon=True).start()

    def is_compiling(self) -> bool:
        """Read from the worker's stack, which needs no help from the experiment and no import of Numba."""
        frame = sys._current_frames().get(self._worker.ident or 0)
        while frame and frame.f_globals.get("__name__") not in _COMPILER_MODULES:
            frame = frame.f_back
        return frame is not None

    def _work(self) -> None:
        with contextlib.suppress(BaseException):  # the recording keeps the failure, and the panel shows it
            self.recording.play()
        _signals.in_background.discard(self.recording)

    def _watch(self) -> None:
        try:
            while not self.recording.has_ended.wait(_REFRESH_EVERY_S):
                self._refresh(self)
            self._refresh(self)
        finally:
            self.recording.has_ended.wait()
            self.is_shown.set()
