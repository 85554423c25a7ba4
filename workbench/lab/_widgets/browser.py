"""A widget for looking through stored runs: filter them, overlay their curves, and load one into a panel."""

import dataclasses
import math
import typing
from pathlib import Path

import ipywidgets as widgets
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from workbench._files import PathLike
from workbench.lab import _figures, _fonts, _wording, plots, stored
from workbench.lab._storage.record import Status
from workbench.lab._storage.rows import axes_of
from workbench.lab._storage.writer import as_directory
from workbench.lab._widgets import listing, markup
from workbench.lab._widgets.cells import Origin
from workbench.lab._widgets.panel import Panel
from workbench.lab.definition import find_experiment, name_of
from workbench.lab.stored import Run

_MOST_LISTED = 500
_MOST_OVERLAID = 10  # as many as there are colours
_SELECTED_AT_FIRST = 5
_LEGEND_COLUMNS, _SIDE_LEGEND_COLUMNS = 110, 36
_TICKS_INCHES = 0.28


def browser(directory: PathLike = "runs", *, panel: Panel | None = None) -> "Browser":
    """Filter the runs in `directory`, overlay their curves, and load one's parameters into `panel` or a new one.

    Show it as a cell's last value. Its `selected` is the list of the runs that are selected.
    """
    if panel is not None and not isinstance(panel, Panel):
        raise TypeError(f"panel must be what lab.panel returned, or None, not {panel!r}")
    return Browser(as_directory(directory), panel)


class Browser(widgets.VBox):
    """What `lab.browser` returns."""

    def __init__(self, directory: Path, panel: Panel | None) -> None:
        self._directory, self._panel = directory, panel
        self._origin = Origin.here("")
        self._numbers: dict[str, int] = {}  # of the listed runs, by folder
        self._runs: dict[str, Run] = {}
        self._unreadable: dict[Path, str] = {}
        self._filter_problem = ""
        self._is_updating = False

        self._experiment = widgets.Dropdown(description="experiment")
        self._status = widgets.Dropdown(description="status", options=["any", *typing.get_args(Status)])
        self._filter = widgets.Text(description="filter", placeholder="seed=0 loss<2", continuous_update=False)
        self._metric = widgets.Dropdown(description="curve")
        self._list = widgets.SelectMultiple(rows=7, layout={"width": "100%"}).add_class("wb-list")
        self._log = widgets.Checkbox(description="log scale", indent=False, layout={"width": "100px"})
        self._load = widgets.Button(description="Load into a panel", button_style="primary", layout={"width": "auto"})
        refresh = widgets.Button(description="Refresh", icon="refresh", layout={"width": "auto"})
        self._note, self._problem = widgets.HTML(layout={"flex": "1 1 200px"}), widgets.HTML()
        self._common = widgets.HTML()
        self._picture = markup.Picture()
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
                self._common,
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
        """The selected runs, newest first."""
        return [self._runs[name] for name in self._list.value]

    def _read(self) -> None:
        found, self._unreadable = stored.listed(self._directory)
        self._runs = {run.path.name: run for run in reversed(found)}
        self._is_updating = True
        _offer(self._experiment, list(dict.fromkeys(run.experiment for run in self._runs.values())))
        self._is_updating = False
        self._update(relist=True)

    def _update(self, relist: bool) -> None:
        if self._is_updating:  # changing one widget's options fires the others' observers
            return
        if gone := [name for name, run in self._runs.items() if not run.path.exists()]:
            self._runs, relist = {name: run for name, run in self._runs.items() if name not in gone}, True
        self._is_updating = True
        problems = [f"Left out: {problem}" for problem in list(self._unreadable.values())[:3]]
        try:
            if relist:
                self._relist()
            problems = [*filter(None, [self._filter_problem]), *problems, *self._overlay()]
        except ValueError as error:
            problems.insert(0, str(error))
        finally:
            self._is_updating = False
        markup.put(self._problem, markup.problem("\n".join(problems)) if problems else "")

    def _relist(self) -> None:
        candidates = [run for run in self._runs.values() if run.experiment == self._experiment.value]
        self._numbers = {run.path.name: number for number, run in enumerate(reversed(candidates), 1)}
        try:
            matching, self._filter_problem = listing.filtered(candidates, self._filter.value), ""
        except ValueError as error:
            matching, self._filter_problem = [], str(error)
        shown = [run for run in matching if self._status.value in ("any", run.status)]
        count = f"{len(shown):,} of {_wording.counted(len(self._runs), 'run')}"
        if len(shown) > _MOST_LISTED:
            count += f"; the newest {_MOST_LISTED} are listed"
        self._note.value = markup.element("span", "soft", count if self._runs else f"No runs in {self._directory} yet")
        shown = shown[:_MOST_LISTED]
        common = listing.in_common(shown)
        markup.put(self._common, markup.element("div", "help", f"In every run listed: {common}") if common else "")
        names, chosen = [run.path.name for run in shown], self._list.value
        self._list.value = ()
        self._list.options = list(zip(listing.lines(shown, self._numbers), names, strict=True))
        self._list.value = [name for name in chosen if name in names] or names[:_SELECTED_AT_FIRST]

    def _overlay(self) -> list[str]:
        """Draw the selected runs, and return what the picture leaves out."""
        self._load.disabled = not self.selected
        columns, problems = {}, []
        for run in self.selected[:_MOST_OVERLAID]:
            try:
                *_, columns[run] = axes_of(run.metrics)
            except (OSError, ValueError) as error:
                problems.append(f"Run #{self._numbers[run.path.name]} is not drawn: {error}")
        chosen = list(columns)
        _offer(self._metric, list(dict.fromkeys(name for run in chosen for name in columns[run])))
        metric = self._metric.value
        settings = dict(zip(chosen, listing.differences(chosen), strict=True))
        curves = {run: run.metrics[metric] for run in chosen if metric in columns[run]}
        is_log = self._log.value and any(y.between(0, math.inf, inclusive="neither").any() for y in curves.values())
        if self._log.value and curves and not is_log:
            problems.append(f"The scale is linear, because {metric} has no values above zero.")

        def draw(figure: Figure, *_: object) -> None:
            ax = figure.add_subplot(yscale="log" if is_log else "linear")
            for run, y in curves.items():
                (x_name, x, _names), labels = axes_of(run.metrics), run._record.labels
                entry = f"#{self._numbers[run.path.name]}  {settings[run] or listing.when(run)}"
                if any(each.changed for each in run._record.continued):
                    entry += f", {_wording.continued(run._record.continued)}"
                plots.curve(ax, x, y, label=plots.wrapped(entry, _LEGEND_COLUMNS, 3))
                plots.label(ax, labels.get(x_name) or x_name, labels.get(metric) or metric)
            _place_legend(figure, ax)

        self._picture.show(b"" if metric is None else _figures.render(draw, None, {}))
        if len(self.selected) > _MOST_OVERLAID:
            problems.append(f"Only the first {_MOST_OVERLAID} of the selected runs are drawn.")
        return problems

    def _load_selected(self) -> None:
        run = self.selected[0]
        given = self._panel._tracker.current_panel() if self._panel else None
        target = given if given and name_of(given._experiment) == run.experiment else self._open(run)
        if target is None:
            message = f"{run.experiment} is not defined in this kernel. Run the cell that defines it, then try again."
            markup.put(self._problem, markup.problem(message))
            return
        refused = target._load(run)
        message = f"These controls were left as they are: {', '.join(refused)}.\n" + "\n".join(refused.values())
        markup.put(self._problem, markup.problem(message) if refused else "")
        loaded = f"{'some' if refused else 'all'} of the parameters of run #{self._numbers[run.path.name]}"
        where = "its panel" if target is given else "the panel below"
        self._note.value = markup.element("span", "soft", f"Loaded {loaded} into {where}")

    def _open(self, run: Run) -> Panel | None:
        """A panel under the picture. One that is replaced is stopped, since its Stop button goes with it."""
        if (experiment := find_experiment(run._record.module, run.experiment)) is None:
            return None
        if not (self._opened.children and self._opened.children[0]._experiment is experiment):
            for earlier in self._opened.children:
                earlier._tracker.replace()
            # Running the browser's cell again stops this panel's job, but this panel replaces no other.
            origin = dataclasses.replace(self._origin, experiment=f"{run.experiment} in a browser")
            self._opened.children = [Panel(experiment, None, self._directory, origin)]
        return self._opened.children[0]

    def _ipython_display_(self) -> None:
        bundle = {**(self._repr_mimebundle_() or {}), **self._picture.saved_copy(), "text/plain": repr(self)}
        display(bundle, metadata=_figures.DISPLAY_METADATA, raw=True)

    def __repr__(self) -> str:
        return "<Browser of stored runs: run this cell in JupyterLab to use it>"


def _place_legend(figure: Figure, ax: Axes) -> None:
    """Beside the plot if its entries are short, and otherwise under it, where there is room for them whole."""
    entries = [str(line.get_label()) for line in ax.get_lines()]
    if max(sum(map(_fonts.columns_of, entry)) for entry in entries) <= _SIDE_LEGEND_COLUMNS:
        plots.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
        return
    legend_lines = sum(entry.count("\n") + 1 for entry in entries)
    figure.set_figheight(figure.get_figheight() + _figures.LINE_INCHES * legend_lines)
    label_inches = _TICKS_INCHES + _figures.LINE_INCHES * (ax.get_xlabel().count("\n") + 1)
    under_label = offset_copy(ax.transAxes, figure, y=-label_inches)
    plots.legend(ax, loc="upper left", bbox_to_anchor=(0, 0), bbox_transform=under_label)


def _offer(dropdown: widgets.Dropdown, options: list[str]) -> None:
    """Change the options, keeping the choice if it is still among them."""
    chosen = dropdown.value
    dropdown.options = options
    dropdown.value = chosen if chosen in options else next(iter(options), None)
