"""A recording on a thread of its own, and what a panel says about it."""

import collections
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from numba.core import event

from workbench.lab import _signals, _wording
from workbench.lab._recording import Recording
from workbench.lab._widgets import markup

_REFRESH_EVERY_S = 0.2


class _Compilations(event.Listener):
    """Counts how deep each thread is in Numba's compiler, whose lock Numba-CUDA takes too."""

    def __init__(self) -> None:
        self.depth: collections.Counter[int | None] = collections.Counter()

    def on_start(self, _: event.Event) -> None:
        self.depth[threading.get_ident()] += 1

    def on_end(self, _: event.Event) -> None:
        self.depth[threading.get_ident()] -= 1


_compilations = _Compilations()
event.register("numba:compiler_lock", _compilations)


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

    def status_html(self, has_ended: bool) -> str:
        recording, record = self.recording, self.recording.record
        facts = [_wording.duration(recording.elapsed_s)]
        if record.device:
            facts.append(f"{record.device} ({record.device_model})")
        if has_ended:
            return markup.status_line(recording.status, facts)
        is_compiling = _compilations.depth[self._worker.ident] > 0
        if recording.stop_requested:
            return markup.status_line("stopping", [f"when {'compiling' if is_compiling else 'this step'} ends", *facts])
        if recording.progress is not None:
            facts.insert(0, f"{recording.progress:.0%}")
        if recording.message:
            facts.insert(0, recording.message)
        return markup.status_line("compiling" if is_compiling else "running", facts)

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
