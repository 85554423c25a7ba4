"""What the author of an experiment uses: the decorator, artefacts and status messages."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, overload

from workbench.lab._storage.layout import OWN_FILES

Experiment = Callable[..., Iterable[Mapping[str, Any]]]
Draw = Callable[[Any, Any, dict[str, Any]], object]
E = TypeVar("E", bound=Experiment)

status_listener: ContextVar[Callable[[str], None] | None] = ContextVar("status_listener", default=None)


@dataclass(frozen=True)
class Artifact:
    """A file to keep with the run. `write(path)` makes a file or a folder at `path` as soon as the row is yielded.

    With `at_end`, it is called once instead, when the run finishes or Stop is pressed. After a failure or Ctrl-C it is
    not called, since a step that was cut short may have left half a state.
    """

    filename: str
    write: Callable[[Path], object]
    at_end: bool = field(default=False, kw_only=True)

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


@overload
def experiment(function: E, /) -> E: ...
@overload
def experiment(*, figure: Draw | None = None) -> Callable[[E], E]: ...
def experiment(function: Any = None, /, *, figure: Draw | None = None) -> Any:
    """Give a generator function its own figure, drawn by `figure(figure, metrics, latest_row)`.

    That receives an empty Matplotlib Figure, the rows so far as a DataFrame, and the newest value of every key.
    """
    if figure is not None and not callable(figure):
        raise TypeError(f"figure must be a function draw(figure, metrics, latest_row), not {figure!r}")

    def attach(function: Any) -> Any:
        check_experiment(function)
        function._lab_figure = figure
        return function

    return attach if function is None else attach(function)


def status(message: str) -> None:
    """Say what the experiment is busy with, until its next row. Outside a run this does nothing."""
    if listener := status_listener.get():
        listener(str(message))


def check_experiment(function: object) -> None:
    if inspect.isgenerator(function):
        raise TypeError(f"experiment must be the function itself: pass {function.__name__}, not {function.__name__}()")
    if not callable(function):
        raise TypeError(f"experiment must be a generator function that yields dicts, not {function!r}")


def underlying(function: Any) -> Any:
    """The function inside any `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def name_of(function: Experiment) -> str:
    function = underlying(function)
    return getattr(function, "__name__", type(function).__name__)


def summary_of(function: Experiment) -> str:
    return " ".join((inspect.getdoc(underlying(function)) or "").partition("\n\n")[0].split())


def figure_of(function: Experiment) -> Draw | None:
    return getattr(function, "_lab_figure", None) or getattr(underlying(function), "_lab_figure", None)
