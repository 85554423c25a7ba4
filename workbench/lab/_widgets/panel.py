"""The live panel: controls, Start and Stop, progress and a picture that follows the run."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from workbench._files import PathLike
from workbench.lab import _continuing, _figures, _plotter, _signals, _wording, stored
from workbench.lab._continuing import Continuation
from workbench.lab._recording import Recording
from workbench.lab._storage import values
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import as_directory, name_in_folders
from workbench.lab._widgets import markup
from workbench.lab._widgets.cells import Origin, PanelTracker
from workbench.lab._widgets.controls import Form
from workbench.lab._widgets.definitions import Definitions
from workbench.lab._widgets.job import Job
from workbench.lab._widgets.urgent import UrgentButton
from workbench.lab.definition import Experiment, Params, figure_of, labels_of, name_of, remember, summary_of
from workbench.lab.parameters import Signature, has_literal
from workbench.lab.stored import Run

_RECENT_RUNS = 20  # that a new panel looks through for a checkpoint


def panel(experiment: Experiment, params: Params | None = None, *, directory: PathLike = "runs") -> "Panel":
    """A live panel for `experiment`: a control for each parameter (set to `params` at first), Start, Stop and a plot.

    Show it as a cell's last value. Every run is stored in `directory`. Running the cell again stops its earlier job.
    The panel's `start`, `stop`, `resume`, `wait` and `params` do from code what its widgets do.
    """
    return Panel(experiment, params, as_directory(directory), Origin.here(Signature(experiment).name))


class Panel(widgets.VBox):
    """What `lab.panel` returns. `start`, `stop`, `resume`, `wait` and `params` do from code what its widgets do."""

    def __init__(self, experiment: Experiment, params: Params | None, directory: Path, origin: Origin) -> None:
        self._experiment, self._directory = experiment, directory
        self._form = Form(Signature(experiment), params, self._show_notes)
        self._definitions = Definitions()
        self._is_redefined = False  # since the latest run began
        self._refusal = ""  # of the latest press of a button
        self._job: Job | None = None
        self._outputs: list[DisplayHandle] = []
        self._showing = threading.RLock()
        self._continuable: Run | None = None
        self._when_offered: Params = {}  # the controls' values when Continue was offered

        wide = {"width": "108px"}
        self._start = widgets.Button(description="Start", icon="play", button_style="primary", layout=wide)
        self._stop = UrgentButton(self._press_stop, description="Stop", icon="stop", disabled=True, layout=wide)
        self._continue = widgets.Button(description="Continue", icon="step-forward", layout=wide)
        self._start.on_click(lambda _: self._press(self.start))
        self._continue.on_click(lambda _: self._press(self.resume))
        self._status = widgets.HTML(markup.status_line("ready", []), layout={"flex": "1 1 200px"})
        self._progress = widgets.FloatProgress(min=0, max=1)
        self._empty = widgets.HTML(markup.element("div", "empty", "Press Start, and the picture appears here"))
        self._picture = markup.Picture()
        self._offer, self._hint, self._problem, self._values, self._footer = (
            widgets.HTML(layout={"display": "none"}) for _ in range(5)
        )
        self._heading = widgets.HTML(markup.heading(name_of(experiment), summary_of(experiment)))
        actions = widgets.HBox([self._start, self._stop, self._continue, self._status]).add_class("wb-actions")
        self._parts = [
            self._heading,
            self._form.box,
            actions,
            self._progress,
            self._offer,
            self._hint,
            self._problem,
            self._empty,
            self._picture,
            self._values,
            self._footer.add_class("wb-kept"),
        ]
        super().__init__()
        self._show_itself()
        # What `workbench lab` shows above the notebook while a job runs and nothing on the page has this class.
        self._own_class = f"wb-panel-{id(self)}"
        actions.add_class(self._own_class)
        self._reminder = widgets.HBox([widgets.HTML(markup.reminder(name_of(experiment))), self._stop, self._status])
        self._reminder.add_class("wb-card").add_class("wb-reminder")
        self._tracker = PanelTracker(self, origin)
        self._view_count = 0  # asks the front end to count its views
        self.observe(self._tracker.note_view_count, "_view_count")
        self._offer_to_continue(self._newest_with_checkpoint())
        self._show_notes()
        remember(experiment)
        _signals.guard_background_runs()
        _figures.warm_up()

    @property
    def params(self) -> dict[str, Any]:
        """The controls' values. Assign a dict to change some of them."""
        return self._form.get()

    @params.setter
    def params(self, params: Params) -> None:
        self._form.set(params)

    def start(self) -> None:
        """Begin a run with the controls' values and return at once. Does nothing while one is going."""
        with self._showing:
            if not self._is_running:
                self._catch_up()
                self._begin(self.params, earlier=None)

    def resume(self) -> None:
        """Continue the latest run from its checkpoint and return at once. Does nothing while a run is going.

        The controls take that run's values, except for those that you have changed since.
        """
        with self._showing:
            if self._is_running:
                return
            if self._job:
                self._refresh(self._job)
            self._catch_up()
            if (offered := self._continuable) and not offered.path.exists():
                self._offer_to_continue(self._newest_with_checkpoint())
                raise FileNotFoundError(f"{_which(offered)} cannot be continued: it has been moved or deleted")
            run = _continuing.find(self._experiment, self._continuable or True, self._directory)
            changes = {name: self.params[name] for name in self._form.changed_since(self._when_offered)}
            params = _continuing.params_for(run, self._experiment, changes, at_hand=self.params)
            earlier = Continuation(run)
            self.params = {name: value for name, value in params.items() if name in self._form.controls}
            self._begin(self.params | params, earlier)

    def stop(self, *, now: bool = False) -> None:
        """Ask for no more rows and return at once. The run is stored as "stopped" when its current step ends.

        With `now`, the step is interrupted, and no artefact is saved.
        """
        if self._job and self._is_running:
            self._job.stop(now)
            self._refresh(self._job)

    def wait(self, timeout: float | None = None, *, reuse: bool = False) -> Run:
        """The panel's latest run, once it has ended. Interrupting this stops the run.

        It starts one if none was started, or if the function has been edited since the latest one ended.

        With `reuse`, a panel that was not started gives a stored run instead, so that a notebook goes on with your work
        after a restart: the newest that did not fail and has the parameters that you gave or typed. Its other
        parameters go into the controls.

        Raises RuntimeError if the run or its figure failed, and TimeoutError after `timeout` seconds.
        """
        self._catch_up()
        if self._job is None and reuse and (run := self._reuse()):
            return run
        if self._job is None or (self._is_redefined and self._job.recording.record.code_digest != self._code_digest()):
            self.start()
        assert self._job
        job, recording = self._job, self._job.recording
        try:
            if not job.is_shown.wait(timeout):
                raise TimeoutError(f"{name_of(self._experiment)} is still running after {timeout} s")
        except KeyboardInterrupt:
            self.stop()
            try:
                if recording.has_begun:  # so that the next cell finds the artefacts
                    job.is_shown.wait()
            except KeyboardInterrupt:
                self.stop(now=True)
            raise
        self._update_outputs()  # programs that execute notebooks hear only the cell that is running
        if recording.error:
            raise RuntimeError(f"{name_of(self._experiment)} failed: {recording.error}\n\n{recording.traceback or ''}")
        if failure := recording.plotter.error:
            raise RuntimeError(f"the run is stored in {recording.path}, but its figure failed:\n{failure}")
        assert recording.path
        return stored.load(recording.path)

    def close(self) -> None:
        """Stop any run, and take the panel off the page."""
        if getattr(self, "_job", None):
            self.stop()
        super().close()

    @property
    def _is_running(self) -> bool:
        return self._job is not None and not self._job.has_ended

    @property
    def _can_be_stopped(self) -> bool:
        return self._job is not None and self._job.can_be_stopped

    def _begin(self, params: Params, earlier: Continuation | None) -> None:
        [request] = Request.of(self._experiment, self._form.signature.complete(params))
        self._job = Job(Recording(request, self._directory, earlier=earlier, is_live=True), self._refresh)
        self._is_redefined = False
        self._show_itself()
        self._job.start()
        self._refresh(self._job)

    def _code_digest(self) -> str | None:
        return Request.of(self._experiment, {})[0].record.code_digest

    def _reuse(self) -> Run | None:
        _signals.wait_for_stopping_runs()  # running this panel's cell again may have stopped one a moment ago
        params, wanted, code_digest = self._form.readings(), self._form.chosen(), self._code_digest()

        def fits(run: Run) -> bool:
            record = run._record
            if run.status in ("failed", "running") or record.code_digest not in (None, code_digest):
                return False
            if not all(values.is_same(record, name, value) for name, value in wanted.items()):
                return False
            restored, refused = values.restore(record, self._experiment, params)
            can_be_shown = not refused and restored.keys() <= params.keys()
            return can_be_shown and bool(record.artifacts or stored.last_values(run))

        if (found := stored.newest(self._directory, name_of(self._experiment), fits)) is None:
            return None
        run = stored.load(found.path)
        self._load(run)
        continued = f", {_wording.continued(run._record.continued)}" if run.continued else ""
        print(f"Using {_which(run)}{continued}. Press Start for a new one.")
        return run

    def _newest_with_checkpoint(self) -> Run | None:
        name = name_of(self._experiment)
        found, _ = stored.scan(sorted(self._directory.glob(f"*-{name_in_folders(name)}-*"))[-_RECENT_RUNS:])
        return next((run for run in found[::-1] if run.experiment == name and _continuing.checkpoint_name(run)), None)

    def _press(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (ValueError, TypeError, OSError) as error:
            self._refusal = str(error)
            self._show_notes(keeps_refusal=True)

    def _press_stop(self) -> None:
        self.stop(now=self._job is not None and self._job.is_slow_to_stop)

    def _load(self, run: Run) -> dict[str, str]:
        """Set the controls to a stored run's values, and return the reason for each that could not be set."""
        restored, refused = values.restore(run._record, self._experiment, at_hand=self._form.readings())
        for name, value in restored.items():
            if name in self._form.controls:
                self._form.controls[name].set(value)
            else:
                refused[name] = f"this panel has no control {name!r}"
        self._offer_to_continue(run)
        return refused

    def _offer_to_continue(self, run: Run | None, when_offered: Params | None = None) -> None:
        if run is not None and _continuing.checkpoint_name(run) is None:
            run = None
        self._continuable, self._when_offered = run, self._form.readings() if when_offered is None else when_offered
        offer = _offer(run) if run and run.status != "running" and not self._is_running else ""
        markup.put(self._offer, offer)
        self._continue.layout.display = None if offer else "none"

    def _catch_up(self) -> None:
        """Take the function's newer definition, if there is one."""
        with self._showing:
            if Origin.here("").shares_execution(self._tracker.origin):  # one cell may make a panel of each version
                self._definitions = Definitions()
            if newer := self._definitions.newer(self._experiment):
                with contextlib.suppress(TypeError):  # it is no experiment, and a hint says that it is not used
                    self._form.adapt(Signature(newer))
                    self._experiment, self._is_redefined = newer, True
                    self._heading.value = markup.heading(name_of(newer), summary_of(newer))
            self._show_notes(keeps_refusal=True)

    def _show_itself(self) -> None:
        self.children = self._parts
        self.add_class("wb-card")

    def _give_way_to(self, successor: "Panel") -> None:
        self.children = [successor]
        self.remove_class("wb-card")

    def _show_notes(self, keeps_refusal: bool = False) -> None:
        """Show the hints, and the error that still applies."""
        with self._showing:
            self._show_hints()
            job, self._refusal = self._job, self._refusal if keeps_refusal else ""
            # A run that failed before its first row most likely refused the values that have been changed since.
            applies = job and (job.recording.rows or not self._form.changed_since(job.recording.request.params))
            problem = job.problem_html() if job and applies else ""
            markup.put(self._problem, markup.problem(self._refusal) if self._refusal else problem)

    def _show_hints(self) -> None:
        """Say where the screen, the run below and the next run differ."""
        job, readings = self._job, self._form.readings()
        objects = [value for value in readings.values() if not (has_literal(value) or isinstance(value, float | Path))]
        hints = self._definitions.warnings([self._experiment, *filter(None, [figure_of(self._experiment)]), *objects])
        if self._is_redefined:
            below = " The run below is of the earlier one." if job else ""
            hints.append(f"{name_of(self._experiment)} was defined again, and Start runs the new definition.{below}")
        used = job.recording.request.params if job else {}
        if was := ", ".join(f"{name} = {_wording.setting(used[name])}" for name in self._form.changed_since(used)):
            advice = "Press Stop and then Start" if self._is_running else "Press Start"
            hints.append(f"Not applied yet: the run below has {was}. {advice} to use the new values.")
        markup.put(self._hint, "".join(markup.element("div", "hint", hint) for hint in hints))

    def _refresh(self, job: Job) -> None:
        with self._showing:
            if job is not self._job or job.is_concluded:
                return
            recording, has_ended, png = job.recording, job.has_ended, job.recording.plotter.png
            if png or has_ended:
                self._picture.show(png or b"")
            self._picture.layout.visibility = None if png else "hidden"  # the last run's keeps its room
            is_waiting = not (has_ended or self._picture.png)
            markup.put(self._empty, markup.element("div", "empty", "Waiting for the first row") if is_waiting else "")
            markup.put(self._values, markup.latest_values(recording.last, labels_of(self._experiment)))
            markup.put(self._footer, job.footer_html())
            self._show_notes()
            self._progress.value = 1.0 if recording.status == "finished" else recording.progress or 0.0
            if has_ended:
                self._offer_what_is_left(recording)
            else:
                self._offer_to_continue(None)
            self._start.disabled = not has_ended
            self._stop.disabled = has_ended or not job.can_be_stopped
            self._stop.description = "Stop now" if job.is_slow_to_stop else "Stop"
            self._status.value = job.status_html(has_ended)
            self._reminder.send({"workbench_reminder": {"panel_class": self._own_class, "has_ended": has_ended}})
            if has_ended:
                job.is_concluded = True
                self._update_outputs()

    def _offer_what_is_left(self, recording: Recording) -> None:
        if recording.has_checkpoint and recording.path:
            with contextlib.suppress(OSError, ValueError):
                self._offer_to_continue(Run(recording.path), recording.request.params)
        elif recording.earlier:  # it was refused or stopped before its first row, so the user may try again
            run = recording.earlier.run
            self._offer_to_continue(run, values.restore(run._record, self._experiment, self._form.readings())[0])
        else:
            self._offer_to_continue(self._newest_with_checkpoint())

    def _ipython_display_(self) -> None:
        self._show_itself()
        self._tracker.note_display()
        _plotter.start_worker()
        if handle := display(self._bundle(), metadata=_figures.DISPLAY_METADATA, raw=True, display_id=True):
            self._outputs.append(handle)

    def _update_outputs(self) -> None:
        for handle in self._outputs:
            handle.update(self._bundle(), metadata=_figures.DISPLAY_METADATA, raw=True)

    def _bundle(self) -> dict[str, Any]:
        return {**(self._repr_mimebundle_() or {}), **self._picture.saved_copy(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Panel for {name_of(self._experiment)}: run this cell in JupyterLab to use it>"


def _which(run: Run) -> str:
    return f"the {run.status} run of {run._record.started:%d %b %H:%M}"


def _offer(run: Run) -> str:
    """What the Continue button would do."""
    if run.status == "finished":
        return markup.element("div", "help", f"To take {_which(run)} further, make it longer above and press Continue.")
    return markup.element("div", "help", f"Continue takes up {_which(run)} at its checkpoint.")
