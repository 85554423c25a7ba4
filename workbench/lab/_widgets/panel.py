"""The live panel: controls, Start and Stop, progress and a picture that follows the run."""

import base64
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench._files import PathLike
from workbench.lab import _figures, _wording
from workbench.lab._recording import Recording
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import as_directory
from workbench.lab._widgets import markup
from workbench.lab._widgets.controls import control_for
from workbench.lab._widgets.job import Job, Origin, stop_replaced
from workbench.lab._widgets.urgent_button import UrgentButton
from workbench.lab.definition import Experiment, summary_of
from workbench.lab.parameters import Signature
from workbench.lab.stored import Run, read_whole

_DRAW_EVERY_S = 0.3

# The newest panel of each experiment, by name, which is where the browser finds a function that is not importable.
latest_panels: "weakref.WeakValueDictionary[str, Panel]" = weakref.WeakValueDictionary()


def panel(experiment: Experiment, params: Mapping[str, Any] | None = None, *, directory: PathLike = "runs") -> "Panel":
    """Controls from the experiment's signature (set to `params` at first), Start, Stop, progress and a live plot.

    Show it as a cell's last value. Every run is stored in `directory`. Running the cell again stops its earlier job.
    """
    origin = Origin.here(Signature(experiment).name)
    made = Panel(experiment, params, as_directory(directory), origin)
    stop_replaced(origin)
    return made


class Panel(widgets.VBox):
    """What `lab.panel` returns. `start`, `stop`, `wait` and `params` do from code what its widgets do."""

    def __init__(
        self, experiment: Experiment, params: Mapping[str, Any] | None, directory: Path, origin: Origin | None
    ) -> None:
        self._experiment, self._directory, self._origin = experiment, directory, origin
        self._signature = signature = Signature(experiment)
        values = {name: each.default for name, each in signature.parameters.items()} | signature.check(params)
        self._controls = {name: control_for(signature[name], value) for name, value in values.items()}
        self._job: Job | None = None
        self._outputs: list[Any] = []
        self._showing = threading.RLock()

        self._start = widgets.Button(description="Start", icon="play", button_style="primary", layout={"width": "96px"})
        self._stop = UrgentButton(self.stop, description="Stop", icon="stop", disabled=True, layout={"width": "96px"})
        self._start.on_click(self._on_start)
        self._status = widgets.HTML(markup.status_line("ready", []), layout={"flex": "1"})
        self._progress = widgets.FloatProgress(min=0, max=1)
        self._empty = widgets.HTML(markup.element("div", "empty", "Press Start, and the picture appears here"))
        self._picture = widgets.Image(format="png", layout={"display": "none"}).add_class("wb-picture")
        self._problem, self._values, self._footer = (widgets.HTML(layout={"display": "none"}) for _ in range(3))
        super().__init__(
            [
                widgets.HTML(markup.heading(signature.name, summary_of(experiment))),
                widgets.GridBox([each.box for each in self._controls.values()]).add_class("wb-controls"),
                widgets.HBox([self._start, self._stop, self._status]).add_class("wb-actions"),
                self._progress,
                self._problem,
                self._empty,
                self._picture,
                self._values,
                self._footer,
            ]
        )
        self.add_class("wb-card")
        latest_panels[signature.name] = self
        _figures.warm_up()

    @property
    def params(self) -> dict[str, Any]:
        """The controls' values. Assign a dict to change some of them."""
        return {name: control.get() for name, control in self._controls.items()}

    @params.setter
    def params(self, params: Mapping[str, Any]) -> None:
        checked = self._signature.check(params)
        if extra := checked.keys() - self._controls.keys():
            raise ValueError(f"this panel has no control {min(extra)!r}; choose from {', '.join(self._controls)}")
        for name, value in checked.items():
            self._controls[name].set(value)

    def start(self) -> None:
        """Begin a run with the controls' values and return at once. Does nothing while one is going."""
        with self._showing:
            if self._job and not self._job.has_ended.is_set():
                return
            [request] = Request.of(self._experiment, self._signature.complete(self.params))
            self._job = Job(Recording(request, self._directory, _DRAW_EVERY_S), self._origin, self._refresh)
            self._refresh(self._job)
            self._job.start()

    def stop(self) -> None:
        """Ask for no more rows and return at once. The run is stored as "stopped" when its current step ends."""
        if self._job and not self._job.has_ended.is_set():
            self._job.recording.stop_requested = True
            self._refresh(self._job)

    def wait(self, timeout: float | None = None) -> Run:
        """The panel's latest run, once it has ended; starts one if none was started. Interrupting this stops the run.

        Raises RuntimeError if the run or its figure failed, and TimeoutError after `timeout` seconds.
        """
        if self._job is None:
            self.start()
        assert self._job
        job, recording = self._job, self._job.recording
        try:
            if not job.is_shown.wait(timeout):
                raise TimeoutError(f"{self._signature.name} is still running after {timeout} s")
        except KeyboardInterrupt:
            self.stop()
            raise
        self._update_outputs()  # programs that execute notebooks hear only the cell that is running
        if recording.error:
            raise RuntimeError(f"{self._signature.name} failed: {recording.error}\n\n{recording.traceback or ''}")
        if recording.figure_error:
            raise RuntimeError(
                f"the run is stored in {recording.path}, but its figure failed:\n{recording.figure_error}"
            )
        assert recording.path
        return read_whole(recording.path)

    def close(self) -> None:
        if getattr(self, "_job", None):
            self.stop()
        super().close()

    def _on_start(self, button: object) -> None:
        try:
            self.start()
        except (ValueError, TypeError) as error:
            markup.put(self._problem, markup.problem(str(error)))

    def _refresh(self, job: Job) -> None:
        with self._showing:
            if job is not self._job:
                return
            recording, has_ended = job.recording, job.has_ended.is_set()
            if recording.png:
                markup.put(self._picture, recording.png)
            elif has_ended:
                markup.put(self._picture, b"")
            self._picture.layout.visibility = None if recording.png else "hidden"  # the last run's keeps its room
            waiting = not (has_ended or self._picture.value)
            markup.put(self._empty, markup.element("div", "empty", "Waiting for the first row") if waiting else "")
            markup.put(self._values, markup.latest_values(recording.last))
            markup.put(self._problem, _problems(recording))
            markup.put(self._footer, _whereabouts(recording))
            self._progress.value = 1.0 if recording.status == "finished" else recording.progress or 0.0
            self._start.disabled, self._stop.disabled = not has_ended, has_ended or recording.stop_requested
            self._status.value = _status_line(job, has_ended)
            if has_ended:
                self._update_outputs()

    def _ipython_display_(self) -> None:
        if handle := display(self._bundle(), raw=True, display_id=True):
            self._outputs.append(handle)

    def _update_outputs(self) -> None:
        for handle in self._outputs:
            handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, Any]:
        """The widget, with its picture beside it: all that a saved notebook can show without this kernel."""
        bundle = {**(self._repr_mimebundle_() or {}), "text/plain": repr(self)}
        if self._picture.value:
            bundle["image/png"] = base64.b64encode(self._picture.value).decode()
        return bundle

    def __repr__(self) -> str:
        return f"<Panel for {self._signature.name}: run this cell in JupyterLab to use it>"


def _status_line(job: Job, has_ended: bool) -> str:
    recording = job.recording
    facts = [_wording.duration(recording.elapsed_s)]
    if "device" in recording.place:
        facts.append(f"{recording.place['device']} ({recording.place['device_model']})")
    if has_ended:
        return markup.status_line(recording.status, facts)
    is_compiling = job.is_compiling()
    if recording.stop_requested:
        return markup.status_line("stopping", [f"when {'compiling' if is_compiling else 'this step'} ends", *facts])
    if recording.progress is not None:
        facts.insert(0, f"{recording.progress:.0%}")
    return markup.status_line("compiling" if is_compiling else "running", [*filter(None, [recording.message]), *facts])


def _problems(recording: Recording) -> str:
    if recording.error:
        return markup.problem(recording.error, recording.traceback)
    if recording.figure_error:
        reason = recording.figure_error.strip().splitlines()[-1]
        return markup.problem(f"The figure failed, which does not harm the run. {reason}", recording.figure_error)
    return ""


def _whereabouts(recording: Recording) -> str:
    if recording.path is None:
        return ""
    path = recording.path
    try:
        path = path.relative_to(Path.cwd())
    except (ValueError, OSError):
        path = recording.path
    return markup.element("div", "help", f"{recording.rows:,} row{'s' * (recording.rows != 1)} stored in {path}")
