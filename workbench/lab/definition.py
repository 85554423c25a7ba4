"""What the author of an experiment uses: the decorator, artefacts, checkpoints and status messages."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from workbench import _checks
from workbench.lab._storage.record import OWN_FILES

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Row = dict[str, Any]
Params = Mapping[str, Any]
Labels = Mapping[str, str | None]
Experiment = Callable[..., Iterable[Mapping[str, Any]]]
Draw = Callable[["Figure", "DataFrame", Row], object]
E = TypeVar("E", bound=Experiment)


class ActiveRun(Protocol):
    """The run that is driving the experiment on this thread."""

    def set_status(self, message: str) -> None: ...

    def last_checkpoint(self) -> Path | None: ...


current_run: ContextVar[ActiveRun | None] = ContextVar("current_run", default=None)
_used: "weakref.WeakValueDictionary[tuple[str, str], Experiment]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Artifact:
    """A file or folder to keep with the run. Yield it as a value in a row.

    `write(path)` must make the file or folder at `path`. It is called as soon as the row is yielded, and the result
    replaces any earlier artefact of the same `filename` in one step.

    With `at_end=True` it is called once instead, when the run finishes or is stopped (by Stop, Ctrl-C or SIGTERM).
    With `every_s` it is called at once, then between rows whenever that many seconds have passed, and at the end.
    Nothing is written after a failure, since a step that was cut short may have left half a state.

    >>> def count():
    ...     yield {"step": 0, "notes": lab.Artifact("notes.txt", lambda path: path.write_text("hello"))}
    >>> lab.run(count, progress=False, figures=False).artifact("notes.txt").read_text()
    'hello'
    """

    filename: str
    write: Callable[[Path], object]
    at_end: bool = field(default=False, kw_only=True)
    every_s: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        name = self.filename
        if not isinstance(name, str):
            raise TypeError(f"filename must be text such as 'spikes.csv', not {name!r}")
        if not name or name.startswith(".") or set(name) & set("/\\:\0") or len(name.encode()) > 200:
            raise ValueError(f"filename must be a short, plain name such as 'spikes.csv', with no folder, not {name!r}")
        if name.lower() in OWN_FILES:
            raise ValueError(f"filename cannot be {name!r}: every run has its own {', '.join(OWN_FILES)}")
        if not callable(self.write):
            raise TypeError(f"write must be a function that takes a path, not a {type(self.write).__name__}")
        if self.every_s is not None:
            _checks.real("every_s", self.every_s, low=0)


@dataclass(frozen=True)
class Checkpoint(Artifact):
    """An artefact from which a stopped or killed run can continue. Yielding it once is enough.

    `write(path)` saves the experiment's state as it is at that moment. It is called with the row that holds it, then
    between rows every `every_s` seconds, and at the end. The experiment reads it back through `lab.last_checkpoint`.

    >>> def count(to: int = 3):
    ...     saved = lab.last_checkpoint()
    ...     done = int(saved.read_text()) if saved else 0
    ...     while done < to:
    ...         done += 1
    ...         yield {"done": done, "state": lab.Checkpoint("done.txt", lambda path: path.write_text(str(done)))}
    >>> first = lab.run(count, progress=False, figures=False)
    >>> lab.run(count, {"to": 5}, resume=first, progress=False, figures=False).metrics["done"].tolist()
    [1, 2, 3, 4, 5]
    """

    every_s: float | None = field(default=30.0, kw_only=True)


@overload
def experiment(function: E, /) -> E: ...
@overload
def experiment(*, figure: Draw | None = None, labels: Labels | None = None) -> Callable[[E], E]: ...
def experiment(function: Any = None, /, *, figure: Draw | None = None, labels: Labels | None = None) -> Any:
    """Give a generator function its own figure, and readable names for its metrics.

    `figure(figure, metrics, latest_row)` receives an empty Matplotlib Figure, the rows so far as a DataFrame, and the
    newest value of every key. `labels` maps a metric to the words, with its unit, that tiles and axes show for it; a
    metric labelled None is stored but gets no tile or plot.

    >>> @lab.experiment(labels={"t": "time (s)", "h": "height (m)"})
    ... def fall():
    ...     for t in range(3):
    ...         yield {"t": t, "h": 20 - 4.9 * t**2}
    """
    if figure is not None and not callable(figure):
        raise TypeError(f"figure must be a function draw(figure, metrics, latest_row), not {figure!r}")
    if labels is not None and not (
        isinstance(labels, Mapping)
        and all(isinstance(name, str) and isinstance(text, str | None) for name, text in labels.items())
    ):
        raise TypeError(f"labels must be a dict such as {{'t': 'time (s)'}}, not {_checks.describe(labels)}")

    def attach(function: Any) -> Any:
        check_experiment(function)
        function._lab_figure, function._lab_labels = figure, dict(labels or {})
        return function

    return attach if function is None else attach(function)


def status(message: str) -> None:
    """Show `message` as what the experiment is busy with, until its next row. Outside a run this does nothing."""
    if run := current_run.get():
        run.set_status(str(message))


def last_checkpoint() -> Path | None:
    """The file or folder that this run continues from, or None if the run is new. See `lab.Checkpoint`.

    An experiment calls this before its first row, and yields only the rows that come after the checkpoint.
    """
    run = current_run.get()
    return run.last_checkpoint() if run else None


def check_experiment(function: object) -> None:
    if inspect.isgenerator(function):
        raise TypeError(f"experiment must be the function itself: pass {function.__name__}, not {function.__name__}()")
    if not callable(function):
        raise TypeError(f"experiment must be a generator function that yields dicts, not {function!r}")


def remember(function: Experiment) -> None:
    """Let `find_experiment` find a function that has no name in its module."""
    with contextlib.suppress(TypeError):  # not every callable can be referred to weakly
        _used[module_of(function), name_of(function)] = function


def find_experiment(module: str, name: str) -> Experiment | None:
    """A stored run's function, if this process has it. Only this package's modules are imported on a file's word."""
    if re.fullmatch(r"workbench\.experiments\.[a-z]\w*", module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for home in (module, "__main__"):
        found = getattr(sys.modules.get(home), name, None)
        if callable(found) and inspect.isgeneratorfunction(inspect.unwrap(found)):
            return found
    return _used.get((module, name))


def underlying(function: Experiment) -> Experiment:
    """The function inside any `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Experiment) -> str:
    function = underlying(function)
    return getattr(function, "__name__", type(function).__name__)


def module_of(function: Experiment) -> str:
    return getattr(underlying(function), "__module__", None) or ""


def summary_of(function: Experiment) -> str:
    return " ".join((inspect.getdoc(underlying(function)) or "").partition("\n\n")[0].split())


def figure_of(function: Experiment) -> Draw | None:
    return getattr(function, "_lab_figure", None) or getattr(underlying(function), "_lab_figure", None)


def labels_of(function: Experiment) -> Labels:
    return getattr(function, "_lab_labels", None) or getattr(underlying(function), "_lab_labels", {})
