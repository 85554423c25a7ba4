"""A widget for looking through stored runs: filter them, overlay their curves, and load one into a panel."""

import base64
import contextlib
import importlib
import inspect
import operator
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from workbench._files import PathLike
from workbench.lab import _figures, _wording, plots, stored
from workbench.lab._storage import layout
from workbench.lab._storage.provenance import plain
from workbench.lab._storage.writer import as_directory
from workbench.lab._widgets import markup
from workbench.lab._widgets.panel import Panel, latest_panels
from workbench.lab.definition import Experiment
from workbench.lab.stored import Run

_MOST_LISTED = 500
_MOST_OVERLAID = 10  # as many as there are colours
_SELECTED_AT_FIRST = 5
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_SIGN = "|".join(_COMPARISONS)


def browser(directory: PathLike = "runs", *, panel: Panel | None = None) -> "Browser":
    """Filter the runs in `directory`, overlay their curves, and load one's parameters into `panel` or a new one."""
    if panel is not None and not isinstance(panel, Panel):
        raise TypeError(f"panel must be what lab.panel returned, or None, not {panel!r}")
    return Browser(as_directory(directory), panel)


class Browser(widgets.VBox):
    def __init__(self, directory: Path, panel: Panel | None) -> None:
        self._directory, self._panel = directory, panel
        self._runs: dict[str, Run] = {}
        self._unreadable: list[str] = []
        self._is_updating = False

        self._experiment = widgets.Dropdown(description="experiment")
        self._status = widgets.Dropdown(description="status", options=["any", *layout.STATUSES])
        self._filter = widgets.Text(description="filter", placeholder="seed=0 loss<2", continuous_update=False)
        self._metric = widgets.Dropdown(description="curve")
        self._list = widgets.SelectMultiple(rows=7, layout={"width": "100%"}).add_class("wb-list")
        self._log = widgets.Checkbox(description="log scale", indent=False, layout={"width": "100px"})
        self._load = widgets.Button(description="Load into a panel", button_style="primary", layout={"width": "auto"})
        refresh = widgets.Button(description="Refresh", icon="refresh", layout={"width": "auto"})
        self._note, self._problem = widgets.HTML(layout={"flex": "1"}), widgets.HTML()
        self._picture = widgets.Image(format="png").add_class("wb-picture")
        self._opened = widgets.VBox()
        controls = [self._experiment, self._status, self._filter, self._metric]
        for control in controls:
            control.layout.width = "auto"
        boxes = [widgets.VBox([control]).add_class("wb-control") for control in controls]
        super().__init__(
            [
                widgets.HTML(markup.heading("Stored runs", "Shift-click or Ctrl-click to overlay several.")),
                widgets.GridBox(boxes).add_class("wb-controls"),
                self._list,
                widgets.HBox([self._load, refresh, self._log, self._note]).add_class("wb-actions"),
                self._problem,
                self._picture,
                self._opened,
            ]
        )
        self.add_class("wb-card")

        self._read()
        for control in (self._experiment, self._status, self._filter):
            control.observe(lambda _: self._update(relist=True), "value")
        for control in (self._list, self._metric, self._log):
            control.observe(lambda _: self._update(relist=False), "value")
        refresh.on_click(lambda _: self._read())
        self._load.on_click(lambda _: self._load_selected())

    @property
    def selected(self) -> list[Run]:
        return [self._runs[name] for name in self._list.value]

    def _read(self) -> None:
        found, self._unreadable = stored.scan(self._directory)
        self._runs = {run.path.name: run for run in reversed(found)}
        self._is_updating = True
        _offer(self._experiment, list(dict.fromkeys(run.experiment for run in self._runs.values())))
        self._is_updating = False
        self._update(relist=True)

    def _update(self, relist: bool) -> None:
        if self._is_updating:  # changing one widget's options fires the others' observers
            return
        self._is_updating = True
        problems = [f"Left out: {problem}" for problem in self._unreadable[:3]]
        try:
            if relist:
                self._relist()
            with warnings.catch_warnings(record=True) as caught:
                self._overlay()
            problems += [str(each.message) for each in caught]
        except ValueError as error:
            problems.insert(0, str(error))
        finally:
            self._is_updating = False
        markup.put(self._problem, markup.problem("\n".join(problems)) if problems else "")

    def _relist(self) -> None:
        candidates = [run for run in self._runs.values() if run.experiment == self._experiment.value]
        shown = [run for run in _filtered(candidates, self._filter.value) if self._status.value in ("any", run.status)]
        count = f"{len(shown):,} of {len(self._runs):,} runs" + (f"; the newest {_MOST_LISTED} are listed") * (
            len(shown) > _MOST_LISTED
        )
        self._note.value = markup.element("span", "soft", count if self._runs else f"No runs in {self._directory} yet")
        shown = shown[:_MOST_LISTED]
        names, chosen = [run.path.name for run in shown], self._list.value
        self._list.value = ()
        self._list.options = list(zip(_listing(shown), names, strict=True))
        self._list.value = [name for name in chosen if name in names] or names[:_SELECTED_AT_FIRST]

    def _overlay(self) -> None:
        self._load.disabled = not self.selected
        chosen = self.selected[:_MOST_OVERLAID]
        _offer(self._metric, list(dict.fromkeys(name for run in chosen for name in _figures.y_columns(run.metrics))))
        metric = self._metric.value

        def draw(figure: Any, *_: object) -> None:
            ax = figure.add_subplot(yscale="log" if self._log.value else "linear")
            for run, settings in zip(chosen, _differences(chosen), strict=True):
                if metric in _figures.y_columns(run.metrics):
                    x_name, x = _figures.x_axis(run.metrics)
                    plots.curve(ax, x, run.metrics[metric], label=settings[:50] or _when(run))
                    plots.label(ax, x_name, metric)
            plots.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))

        markup.put(self._picture, b"" if metric is None else _figures.render(draw, None, {}))
        if len(self.selected) > _MOST_OVERLAID:
            raise ValueError(f"Only the first {_MOST_OVERLAID} of the selected runs are drawn.")

    def _load_selected(self) -> None:
        run = self.selected[0]
        target = self._panel if self._panel and self._panel._signature.name == run.experiment else self._open(run)
        if target is None:
            message = f"{run.experiment} is not defined in this kernel. Run the cell that defines it, then try again."
            markup.put(self._problem, markup.problem(message))
            return
        skipped = [name for name, value in run.params.items() if not _restore(target, name, value)]
        message = f"These no longer fit {run.experiment}, and were left as they are: {', '.join(skipped)}"
        markup.put(self._problem, markup.problem(message) if skipped else "")
        self._note.value = markup.element("span", "soft", f"Loaded the parameters of {run.path.name}")

    def _open(self, run: Run) -> Panel | None:
        """A panel under the picture. One that is replaced is stopped, since its Stop button goes with it."""
        if (experiment := _find_experiment(run)) is None:
            return None
        if not (self._opened.children and self._opened.children[0]._experiment is experiment):
            for earlier in self._opened.children:
                earlier.stop()
            self._opened.children = [Panel(experiment, None, self._directory, origin=None)]
        return self._opened.children[0]

    def _ipython_display_(self) -> None:
        picture = {"image/png": base64.b64encode(self._picture.value).decode()} if self._picture.value else {}
        display({**(self._repr_mimebundle_() or {}), **picture, "text/plain": repr(self)}, raw=True)

    def __repr__(self) -> str:
        return "<Browser of stored runs: run this cell in JupyterLab to use it>"


def _offer(dropdown: Any, options: list[str]) -> None:
    """Change the options, keeping the choice if it is still among them."""
    chosen = dropdown.value
    dropdown.options = options
    dropdown.value = chosen if chosen in options else next(iter(options), None)


def _filtered(runs: list[Run], text: str) -> list[Run]:
    """The runs that meet every term: a comparison with a parameter or last value, or a word to look for."""
    facts = {run: stored.last_values(run) | run.params for run in runs}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    for term in re.sub(rf"\s*({_SIGN})\s*", r"\1", text).split():
        if comparison := re.fullmatch(rf"(.+?)({_SIGN})(.*?),?", term):
            name, sign, wanted = comparison.groups()
            if name not in names and names:
                raise ValueError(f"These runs have no {name!r}; choose from {', '.join(names)}")
            runs = [run for run in runs if name in facts[run] and _holds(facts[run][name], sign, wanted)]
        else:
            runs = [
                run for run in runs if term.lower() in f"{run.path.name} {run.device} {run.error} {run.params}".lower()
            ]
    return runs


def _holds(value: Any, sign: str, wanted: str) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return _COMPARISONS[sign](value, kind(wanted))
        raise ValueError(f"The filter compares a number with {wanted!r}; write it like loss<0.5")
    return _COMPARISONS[sign](str(value).lower(), wanted.strip("'\"").lower())


def _differences(runs: list[Run]) -> list[str]:
    """For each run, the parameters in which these runs differ."""
    names = dict.fromkeys(name for run in runs for name in run.params)
    varying = [name for name in names if len({repr(run.params.get(name)) for run in runs}) > 1]
    return [" ".join(f"{name}={_brief(run.params.get(name))}" for name in varying) for run in runs]


def _listing(runs: list[Run]) -> list[str]:
    settings = _differences(runs)
    width = min(max(map(len, settings), default=0), 60)
    lines = []
    for run, differences in zip(runs, settings, strict=True):
        numbers = [
            f"{name} {_brief(value)}" for name, value in stored.last_values(run).items() if type(value) is not str
        ]
        outcome = run.error or ", ".join(numbers[:4])
        line = f"{_when(run)}  {run.status:<11} {differences:<{width}}  {' '.join(outcome.split())}"
        lines.append(_wording.printable(line[:200]))
    return lines


def _brief(value: Any) -> str:
    return "auto" if value is None else " ".join(_wording.number(value).split())[:30]


def _when(run: Run) -> str:
    return f"{stored.started_at(run):%d %b %H:%M:%S}"


def _find_experiment(run: Run) -> Experiment | None:
    """A stored run names its module, but only this package's own are imported on a file's word."""
    name = stored.detail(run, "module") or ""
    if re.fullmatch(r"workbench(\.[a-z]\w*)+", name):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for module in (name, "__main__"):
        found = getattr(sys.modules.get(module), run.experiment, None)
        if callable(found) and inspect.isgeneratorfunction(inspect.unwrap(found)):
            return found
    return latest_panels[run.experiment]._experiment if run.experiment in latest_panels else None


def _restore(panel: Panel, name: str, value: Any) -> bool:
    """Set one control from its stored form, in which a tuple is a list and an object only a description."""
    try:
        parameter = panel._signature[name]
        if plain(parameter.default) == value:
            value = parameter.default
        elif isinstance(value, list) and isinstance(parameter.default, tuple):
            value = tuple(value)
        elif isinstance(value, str) and parameter.kind is object and parameter.annotated and not parameter.choices:
            return False
        panel.params = {name: value}
    except (ValueError, TypeError):
        return False
    return True
