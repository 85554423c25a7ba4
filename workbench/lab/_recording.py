"""The one loop that drives an experiment and stores it. Panels, scripts, sweeps and the command line all watch it."""

import contextlib
import numbers
import reprlib
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.lab import _wording, definition
from workbench.lab._continuing import Continuation
from workbench.lab._plotter import STORED_EVERY_S, Plotter
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.rows import Table
from workbench.lab._storage.writer import RunWriter
from workbench.lab.definition import Artifact, Checkpoint, Params, Row
from workbench_kernels.interrupts import uninterrupted

_METRIC_TYPES = frozenset((int, float, str, bool))


class Recording:
    """One run in the making. `play` does the work; any thread may read the attributes or set `stop_requested`."""

    def __init__(
        self,
        request: Request,
        directory: Path,
        *,
        earlier: Continuation | None = None,
        figures: bool = True,
        is_live: bool = False,
    ) -> None:
        self.request = request
        self.earlier = earlier
        self.plotter = Plotter(request.function, is_live)
        self.path: Path | None = None
        self.record = request.record
        self.continued = earlier.history(request) if earlier else []
        self.status = "running"
        self.message = ""  # what lab.status last said
        self.progress: float | None = None
        self.rows = 0
        self.last: Row = {}
        self.has_begun = False  # whether the experiment has yielded anything
        self.is_in_a_step = False  # whether the experiment's own code is running
        self.has_checkpoint = False
        self.has_ended = threading.Event()
        # Failures are kept as text, because an exception keeps its frames' device arrays alive.
        self.error: str | None = None
        self.traceback: str | None = None
        self.stop_requested = False
        self.is_signalled = False  # whether Ctrl-C, SIGTERM or Stop now requested the stop
        self._directory = directory
        self._draws = figures
        self._on_change: Callable[[], object] = lambda: None
        self._began = time.monotonic()
        self._ended: float | None = None
        self._figure_due = self._began + STORED_EVERY_S
        self._was_asked_for_checkpoint = False
        self._is_refused = False
        self._table = Table()
        self._latest: Row = {}
        self._deferred: dict[str, Artifact] = {}  # those to write at the end, and some of them periodically
        self._saved_at: dict[str, float] = {}
        self._saved_since_step: set[str] = set()

    @property
    def elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def play(self, on_change: Callable[[], object] = lambda: None) -> None:
        """Run to the end, calling `on_change` after each row and message. A failure is stored and then raised."""
        self._on_change = on_change
        writer, status = None, "failed"
        try:
            self.record = self.request.record_here()
            self.record.continued = self.continued
            writer = RunWriter(self._directory, self.record)
            self.path = writer.path
            status = self._consume(writer)
        except KeyboardInterrupt:
            status = "stopped"
            raise
        except BaseException as error:
            self.traceback = _wording.users_traceback(error)
            if self.is_signalled and self.is_in_a_step:  # libraries turn an interrupt into errors of their own
                status = "stopped"
                raise KeyboardInterrupt from error
            self.error = _wording.error_line(error)
            if note := _note_on_paths(error, self.request.params):
                self.error += f"\n{note}"
                error.add_note(note)
            raise
        finally:
            self._ended, self.is_in_a_step = time.monotonic(), False
            try:
                if writer:
                    self._close(writer, status)
            except Exception as error:
                if self.error is None:  # otherwise the first failure is the one to report
                    status, self.error = "failed", _wording.error_line(error)
                    raise
            finally:
                self._table, self._latest, self._deferred = Table(), {}, {}
                self.status = status
                self.has_ended.set()

    def play_point(self, on_change: Callable[[], object]) -> Path:
        """Play as one point of a sweep, where a failure is a result like any other, so long as it could be stored."""
        try:
            self.play(on_change)
        except (Exception, SystemExit):
            if self.path is None:
                raise
        assert self.path
        return self.path

    def set_status(self, message: str) -> None:
        self.message = message
        self._on_change()

    def last_checkpoint(self) -> Path | None:
        self._was_asked_for_checkpoint = True
        return self.earlier.checkpoint if self.earlier else None

    def _refuse_unused_changes(self) -> None:
        """A finished run must not show parameters with which it took no step."""
        if unused := {name for each in self.continued if each.rows == self.rows for name in each.changed}:
            self._is_refused = True
            raise ValueError(
                f"the run has no step left, so the new {' and '.join(sorted(unused))} would have no effect. "
                "To take it further, raise the parameter that sets its length"
            )

    def _consume(self, writer: RunWriter) -> str:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(definition.current_run.reset, definition.current_run.set(self))
            self.is_in_a_step = True
            rows = self._begin()
            cleanup.callback(getattr(rows, "close", lambda: None))
            status = "stopped"
            while not self.stop_requested:
                self._saved_since_step.clear()
                self.is_in_a_step = True
                try:
                    row = next(rows)
                except StopIteration:
                    status = "finished"
                    break
                self.is_in_a_step = False
                self._join_earlier_run(writer)
                self._take(row, writer)
                self._on_change()
                if self._draws and self.plotter.is_due and not self.stop_requested:
                    self._draw(writer)
            self.is_in_a_step = False
            if status == "finished":
                self._join_earlier_run(writer)
                self._refuse_unused_changes()
            for artifact in reversed(self._deferred.values()):
                if artifact.filename not in self._saved_since_step:
                    cleanup.callback(self._save, artifact, writer)  # one that fails must not cost the others
        return status

    def _begin(self) -> Iterator[Any]:
        # A sweep's points share the grid's values, and one that changes its list must not change the next one's.
        params = {
            name: value.copy() if type(value) in (list, dict, set) else value
            for name, value in self.request.params.items()
        }
        rows = self.request.function(**params | self.request.stand_ins)
        if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
            name = definition.name_of(self.request.function)
            raise TypeError(f"an experiment must `yield` dicts, but {name} returned {reprlib.repr(rows)}")
        return iter(rows)

    def _join_earlier_run(self, writer: RunWriter) -> None:
        """This waits for the first new row, so that an experiment that refuses to continue leaves no copies."""
        is_first, self.has_begun = not self.has_begun, True
        if not (is_first and self.earlier):
            return
        if not self._was_asked_for_checkpoint:
            name = definition.name_of(self.request.function)
            raise ValueError(f"{name} cannot continue a run: it must call lab.last_checkpoint() before its first row")
        for metrics in self.earlier.rows():
            self._append(metrics, writer)
        for artifact in self.earlier.artifacts():
            writer.save_artifact(artifact)
        self.has_checkpoint = True

    def _take(self, row: Any, writer: RunWriter) -> None:
        if type(row) is not dict and not isinstance(row, Mapping):
            raise TypeError(f"an experiment must yield dicts such as {{'step': 1}}, not {reprlib.repr(row)}")
        metrics, artifacts = {}, []
        for name, value in row.items():
            if not isinstance(name, str):
                raise TypeError(f"a row's keys must be text, not {name!r}")
            if isinstance(value, Artifact):
                artifacts.append(value)
            elif type(value) in _METRIC_TYPES or (value := _as_metric(value)) is not None:
                metrics[name] = value
        progress = metrics.pop("progress", None)
        if isinstance(progress, str):
            raise TypeError(f"progress is reserved for a number from 0 to 1, not {progress!r}")
        if metrics:
            self._append(metrics, writer)
        if progress is not None:
            self.progress = min(1.0, max(0.0, progress))
        if artifacts or self._deferred:
            self._save_those_due(artifacts, writer)
        self._latest.update(row)
        self.message = ""

    def _append(self, metrics: Row, writer: RunWriter) -> None:
        writer.append(metrics)
        self._table.append(metrics)
        self.last = self.last | metrics  # a new dict, as another thread may be reading the old one
        self.rows += 1

    def _save_those_due(self, yielded: list[Artifact], writer: RunWriter) -> None:
        for artifact in yielded:
            if isinstance(artifact, Checkpoint):  # a run has one state, whatever it was called before
                self._deferred = {name: old for name, old in self._deferred.items() if not isinstance(old, Checkpoint)}
            if artifact.at_end or artifact.every_s is not None:
                self._deferred[artifact.filename] = artifact
            else:
                self._save(artifact, writer)
        for name, artifact in self._deferred.items():
            if artifact.every_s is not None and (
                name not in self._saved_at or time.monotonic() - self._saved_at[name] >= artifact.every_s
            ):
                self._save(artifact, writer)
                self._saved_since_step.add(name)

    def _save(self, artifact: Artifact, writer: RunWriter) -> None:
        writer.save_artifact(artifact)
        self._saved_at[artifact.filename] = time.monotonic()
        if isinstance(artifact, Checkpoint):
            self.has_checkpoint = True

    def _draw(self, writer: RunWriter, *, is_last: bool = False) -> None:
        if self._latest and (self.rows or definition.figure_of(self.request.function)):
            self.plotter.draw(self._table.frame, self._latest, is_last=is_last)
        if self.plotter.png and (is_last or time.monotonic() >= self._figure_due):
            self._figure_due = time.monotonic() + STORED_EVERY_S
            try:
                writer.save_figure(self.plotter.png)
            except OSError as error:
                self.plotter.error = _wording.error_line(error)

    def _close(self, writer: RunWriter, status: str) -> None:
        try:
            if self._draws and not self._is_refused:
                self._draw(writer, is_last=True)
            if self.record.has_own_figure and self._latest:
                with contextlib.suppress(OSError):  # a full disk must not cost the run
                    writer.save_figure_data(self._latest | self.last)
        finally:
            with uninterrupted():
                writer.close(
                    status=status,
                    error=self.error,
                    duration_s=round(self.elapsed_s, 3),
                    last=self.last,
                    traceback=self.traceback,
                    figure_error=self.plotter.error,
                )
                if self._is_refused:  # it holds nothing but copies
                    self.path, self.has_checkpoint, self.rows, self.last, self.traceback = None, False, 0, {}, None
                    shutil.rmtree(writer.path)


def _note_on_paths(error: BaseException, params: Params) -> str:
    """A notebook's folder is often not the one that its user has in mind."""
    relative = [value for value in params.values() if isinstance(value, Path) and not value.is_absolute()]
    with contextlib.suppress(OSError):
        if isinstance(error, FileNotFoundError) or not all(path.exists() for path in relative):
            return f"Relative paths start in {Path.cwd()}"
    return ""


def _as_metric(value: Any) -> float | str | None:
    """Another library's scalar as Python's own; None for what is not a metric."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None
