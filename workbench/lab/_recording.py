"""The one loop that drives an experiment and stores it. Panels, scripts, sweeps and the command line all watch it."""

import contextlib
import numbers
import reprlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.lab import definition
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.table import Table
from workbench.lab._storage.writer import RunWriter
from workbench.lab.definition import Artifact

_STORE_FIGURE_EVERY_S = 20.0
_METRIC_TYPES = frozenset((int, float, str, bool))


class Recording:
    """One run in the making. `play` does the work; any thread may read the attributes or set `stop_requested`."""

    def __init__(self, request: Request, directory: Path, draw_every_s: float | None = None) -> None:
        self.request = request
        self.path: Path | None = None
        self.place: dict[str, Any] = {}
        self.status = "running"
        self.message = ""  # what lab.status last said
        self.progress: float | None = None
        self.rows = 0
        self.last: dict[str, Any] = {}
        self.png: bytes | None = None
        self.error: str | None = None
        # Failures are kept as text, because an exception keeps its frames' device arrays alive.
        self.traceback: str | None = None
        self.figure_error: str | None = None
        self.stop_requested = False
        self._directory = directory
        self._draw_every_s = draw_every_s or _STORE_FIGURE_EVERY_S
        self._began = time.monotonic()
        self._ended: float | None = None
        self._next_draw = self._next_store = self._began + (0 if draw_every_s else _STORE_FIGURE_EVERY_S)
        self._is_drawn = True
        self._table = Table()
        self._latest: dict[str, Any] = {}
        self._last_artifacts: dict[str, Artifact] = {}

    @property
    def elapsed_s(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def play(self, on_change: Callable[[], object] = lambda: None) -> None:
        """Run to the end, calling `on_change` after each row and message. A failure is stored and then raised."""
        writer = None
        status = "failed"
        try:
            self.place = self.request.place()
            writer = RunWriter(self._directory, self.request.first_record() | self.place)
            self.path = writer.path
            status = self._consume(writer, on_change)
        except KeyboardInterrupt:
            status = "stopped"
            raise
        except BaseException as error:
            self.error, self.traceback = describe(error), _traceback(error)
            raise
        finally:
            self._ended = time.monotonic()
            try:
                if writer:
                    self._close(writer, status)
            finally:
                self._table, self._latest, self._last_artifacts = Table(), {}, {}
                self.status = status

    def play_point(self, on_change: Callable[[], object]) -> Path:
        """Play as one point of a sweep, where a failure is a result like any other, so long as it could be stored."""
        try:
            self.play(on_change)
        except (Exception, SystemExit):
            if self.path is None:
                raise
        assert self.path
        return self.path

    def _consume(self, writer: RunWriter, on_change: Callable[[], object]) -> str:
        def listen(message: str) -> None:
            self.message = message
            on_change()

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(definition.status_listener.reset, definition.status_listener.set(listen))
            rows = self._begin()
            cleanup.callback(getattr(rows, "close", lambda: None))
            status = "stopped"
            while not self.stop_requested:
                try:
                    row = next(rows)
                except StopIteration:
                    status = "finished"
                    break
                self._take(row, writer)
                on_change()
                if time.monotonic() >= self._next_draw and not self.stop_requested:
                    self._draw()
                    if time.monotonic() >= self._next_store:
                        self._store_figure(writer)
            for artifact in reversed(self._last_artifacts.values()):  # one that fails must not cost the others
                cleanup.callback(writer.save_artifact, artifact)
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
            writer.append(metrics)
            self._table.append(metrics)
            self.last = self.last | metrics  # a new dict, as another thread may be reading the old one
            self.rows += 1
        if progress is not None:
            self.progress = min(1.0, max(0.0, progress))
        for artifact in artifacts:
            if artifact.at_end:
                self._last_artifacts[artifact.filename] = artifact
            else:
                writer.save_artifact(artifact)
        self._latest.update(row)
        self.message, self._is_drawn = "", False

    def _draw(self) -> None:
        """A figure that fails does not end the run: the plain plot of the metrics stands in for it."""
        own = definition.figure_of(self.request.function)
        if self._is_drawn or not (self.rows or own):
            return
        from workbench.lab import _figures

        began, self.figure_error = time.monotonic(), None
        for draw in dict.fromkeys((own, None)):
            try:
                self.png = _figures.render(draw, self._table.frame(), dict(self._latest))
                break
            except Exception as error:
                self.figure_error = self.figure_error or _traceback(error)
        self._is_drawn = True
        self._next_draw = began + max(self._draw_every_s, (time.monotonic() - began) / _drawing_share(self.elapsed_s))

    def _store_figure(self, writer: RunWriter) -> None:
        self._next_store = time.monotonic() + _STORE_FIGURE_EVERY_S
        try:
            if self.png:
                writer.save_figure(self.png)
        except OSError as error:
            self.figure_error = describe(error)

    def _close(self, writer: RunWriter, status: str) -> None:
        try:
            self._draw()
            self._store_figure(writer)
        finally:
            details = {"traceback": self.traceback, "figure_error": self.figure_error}
            try:
                writer.close(status, self.error, self.elapsed_s, rows=self.rows, last=self.last, **details)
            except OSError:
                if self.error is None:  # otherwise the first failure is the one to report
                    raise


def _drawing_share(elapsed_s: float) -> float:
    """Drawing holds the experiment up. It may take half the time at first, when someone is watching; later, a tenth."""
    return max(0.1, 5 / max(elapsed_s, 10))


def _as_metric(value: Any) -> float | str | None:
    """Another library's scalar as Python's own; None for what is not a metric."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _traceback(error: BaseException) -> str:
    """The traceback from where the user's code begins."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
