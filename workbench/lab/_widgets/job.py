"""A recording on a thread of its own, and what a panel says about it."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from pathlib import Path

from workbench._compile_notice import is_compiling
from workbench.lab import _signals, _wording
from workbench.lab._recording import Recording
from workbench.lab._widgets import markup
from workbench_kernels import interrupts

_REFRESH_EVERY_S = 0.2
_PATIENCE_S = 2.0  # before Stop becomes Stop now, so that a double click does not cost the artefacts


class Job:
    """One thread plays the recording. Another calls `refresh`, so that the status moves however long a step takes."""

    def __init__(self, recording: Recording, refresh: Callable[["Job"], None]) -> None:
        self.recording = recording
        self.is_shown = threading.Event()  # the last refresh is over
        self.is_concluded = False  # whether its panel has shown how it ended
        self._refresh = refresh
        self._stopped_at: float | None = None
        self._owes_interrupt = False
        self._worker = threading.Thread(target=self._work, name="lab job", daemon=True)

    @property
    def has_ended(self) -> bool:
        return self.recording.has_ended.is_set()

    def start(self) -> None:
        _signals.in_background.add(self.recording)
        self._worker.start()
        threading.Thread(target=self._watch, name="lab display", daemon=True).start()

    @property
    def is_slow_to_stop(self) -> bool:
        return not self.has_ended and self._stopped_at is not None and time.monotonic() > self._stopped_at + _PATIENCE_S

    @property
    def can_be_stopped(self) -> bool:
        return self.is_slow_to_stop or not (self.has_ended or self.recording.stop_requested)

    def stop(self, now: bool) -> None:
        self.recording.stop_requested = True
        self._stopped_at = self._stopped_at or time.monotonic()
        if now:
            self.recording.is_signalled = self._owes_interrupt = True

    def status_html(self, has_ended: bool) -> str:
        recording, record = self.recording, self.recording.record
        facts = [_wording.duration(recording.elapsed_s)]
        if record.device:
            facts.append(f"{record.device} ({record.device_model})")
        if has_ended:
            return markup.status_line(recording.status, facts)
        activity = "compiling" if is_compiling(self._worker) else "running"
        if recording.stop_requested:
            when = f"when {'compiling' if activity == 'compiling' else 'this step'} ends"
            return markup.status_line("stopping", [when, *["Stop now does not save"] * self.is_slow_to_stop, *facts])
        if recording.progress is not None:
            facts.insert(0, f"{recording.progress:.0%}")
        if recording.message:
            facts.insert(0, recording.message)
        return markup.status_line(activity, facts)

    def problem_html(self) -> str:
        if self.recording.error:
            return markup.problem(self.recording.error, self.recording.traceback)
        if failure := self.recording.plotter.error:
            reason = failure.strip().splitlines()[-1]
            return markup.problem(f"The figure failed, which does not harm the run. {reason}", failure)
        return ""

    def footer_html(self) -> str:
        if (path := self.recording.path) is None:
            return ""
        with contextlib.suppress(ValueError, OSError):
            path = path.relative_to(Path.cwd())
        facts = [f"{_wording.counted(self.recording.rows, 'row')} stored in {path}"]
        if self.recording.continued:
            facts.append(_wording.continued(self.recording.continued))
        return markup.element("div", "help", ", ".join(facts))

    def _work(self) -> None:
        # The recording keeps any failure, and the panel shows it.
        with contextlib.suppress(BaseException), interrupts.stopping(lambda: self.recording.is_signalled):
            self.recording.play()
        _signals.in_background.discard(self.recording)

    def _interrupt_if_owed(self) -> None:
        """Python sends Ctrl-C only to its main thread. A compiler that was interrupted might not work again."""
        if self._owes_interrupt and self.recording.is_in_a_step and not is_compiling(self._worker):
            self._owes_interrupt = False
            thread = ctypes.c_ulong(self._worker.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(KeyboardInterrupt))

    def _watch(self) -> None:
        try:
            while not self.recording.has_ended.wait(_REFRESH_EVERY_S):
                self._interrupt_if_owed()
                self._refresh(self)
            self._refresh(self)
        finally:
            self.recording.has_ended.wait()
            self.is_shown.set()
