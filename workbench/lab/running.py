"""Running an experiment to its end, with a progress bar."""

import functools
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from workbench import _checks
from workbench._files import PathLike
from workbench.lab import _continuing, _signals, _wording
from workbench.lab._continuing import Continuation, Resume
from workbench.lab._recording import Recording
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import as_directory
from workbench.lab.definition import Experiment, Params, labels_of, name_of
from workbench.lab.parameters import Signature
from workbench.lab.stored import Run, load


def run(
    experiment: Experiment,
    params: Params | None = None,
    *,
    directory: PathLike = "runs",
    progress: bool = True,
    figures: bool = True,
    resume: Resume = False,
) -> Run:
    """Run `experiment` with `params` to its end, storing it in `directory` as it goes, and return the Run.

    `progress=False` hides the progress bar, and `figures=False` draws no figure. A failure is stored and then raised.
    Ctrl-C and SIGTERM wait for the current step, save the artefacts as Stop does, and then take effect.

    `resume` continues an earlier run from its `lab.Checkpoint`: give the Run or its folder, or True for the newest
    one. The earlier run's parameters apply, except for those in `params`.

    >>> def decay(rate: float = 0.5):
    ...     for step in range(3):
    ...         yield {"step": step, "left": rate**step}
    >>> lab.run(decay, {"rate": 0.1}, progress=False).metrics["left"].round(3).tolist()
    [1.0, 0.1, 0.01]
    """
    recording = prepare(experiment, params, directory, figures=_checks.flag("figures", figures), resume=resume)
    try:
        with _signals.stopping(recording):
            path = play(recording, progress)
    except BaseException as error:
        if recording.path:
            advice = "; continue it with resume=True" if recording.has_checkpoint else ""
            error.add_note(f"The run so far is stored in {recording.path}{advice}")
        raise
    return load(path)


def prepare(
    experiment: Experiment, params: Params | None, directory: PathLike, *, figures: bool, resume: Resume
) -> Recording:
    signature, folder, earlier = Signature(experiment), as_directory(directory), None
    if resume is not False and resume is not None:
        earlier = Continuation(_continuing.find(experiment, resume, folder))
        params = _continuing.params_for(earlier.run, experiment, params, at_hand={})
    [request] = Request.of(experiment, signature.complete(params))
    return Recording(request, folder, earlier=earlier, figures=figures)


def play(recording: Recording, progress: bool = True) -> Path:
    with ProgressBar(name_of(recording.request.function), shown=progress) as bar:
        recording.play(lambda: bar.follow(recording))
        bar.show(1.0 if recording.status == "finished" else recording.progress or 0.0, latest_numbers(recording))
    if failure := recording.plotter.error:
        warnings.warn(f"the run is stored, but its figure failed:\n{failure}", stacklevel=3)
    assert recording.path
    return recording.path


def latest_numbers(recording: Recording) -> str:
    shown = _wording.labelled(recording.last, labels_of(recording.request.function))
    return ", ".join([f"{name} {_wording.number(value)}" for name, value in shown if type(value) is not str][:4])


class ProgressBar:
    """A bar from 0 to 1 with a note: a widget in a notebook, and text on standard error elsewhere.

    An experiment that refuses its parameters leaves no bar behind, so that its message stands alone.
    """

    def __init__(self, title: str, shown: bool) -> None:
        from tqdm.auto import tqdm

        in_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
        self._is_watched = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._every_s = 0.2 if self._is_watched else 5.0  # a log file keeps every update
        self._due = 0.0
        self._message = ""
        self._bar: Any = None
        self._open = functools.partial(
            tqdm,
            desc=_wording.printable(title),
            total=1.0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
            dynamic_ncols=not in_notebook,
            disable=not shown,
            leave=False,
        )

    def __enter__(self) -> "ProgressBar":
        if self._is_watched:
            self._bar = self._open()
            if widget := getattr(self._bar, "container", None):  # a long note would leave the bar no room beside it
                widget.layout.flex_flow = "row wrap"
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def follow(self, recording: Recording, done: int = 0, total: int = 1) -> None:
        """Show a recording that comes after `done` of `total` others, unless the bar has only just been drawn."""
        if not (self._is_watched or recording.rows or recording.progress):
            return
        if time.monotonic() >= self._due or recording.message != self._message:
            self._message = recording.message
            note = recording.message or latest_numbers(recording)
            self.show((done + (recording.progress or 0)) / total, f"{done}/{total}, {note}" if total > 1 else note)

    def show(self, fraction: float, note: str) -> None:
        self._due = time.monotonic() + self._every_s
        if self._bar is None:
            self._bar = self._open()
        self._bar.n, self._bar.leave = fraction, fraction > 0
        self._bar.set_postfix_str(_wording.printable(" ".join(note.split())))
