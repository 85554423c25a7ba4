"""Drawing a run's figure as a PNG, from any thread and without pyplot."""

import functools
import io
import math
import pickle
import threading
from typing import Any

import cloudpickle
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from workbench.lab import _fonts, _plot_parts
from workbench.lab._storage.rows import axes_of
from workbench.lab.definition import Draw, Labels, Row

SIZE_INCHES = (9.0, 3.6)
LINE_INCHES = 0.19  # of a label or a legend
_DOTS_PER_INCH = 110
_MOST_PLOTS = 9
# The letters of a label that fit under all the plots of a row, and beside a plot in one row or in several.
_ROW_COLUMNS, _TALL_COLUMNS, _SHORT_COLUMNS = 72, 36, 22
# Tells JupyterLab that a picture is drawn for white paper, which lets `workbench lab` adapt it to the dark theme.
DISPLAY_METADATA = {"needs_background": "light"}

# Matplotlib's text layout keeps state that two threads must not share.
_drawing = threading.RLock()


class _StyledFigure(Figure):
    """Styles axes as they are added, because rcParams are shared with the user's own plots on other threads."""

    def add_subplot(self, *args: Any, **kwargs: Any) -> Any:
        return _plot_parts.styled(super().add_subplot(*args, **kwargs))

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        return to_png(self), DISPLAY_METADATA


def compose(draw: Draw, metrics: pd.DataFrame, latest_row: Row) -> Figure:
    with _drawing:
        figure = _StyledFigure(SIZE_INCHES, dpi=_DOTS_PER_INCH, layout="constrained", facecolor="white")
        FigureCanvasAgg(figure)
        draw(figure, metrics, latest_row)
        _fonts.cover(figure)
        return figure


def to_png(figure: Figure) -> bytes:
    with _drawing:
        _fonts.cover(figure)
        png = io.BytesIO()
        FigureCanvasAgg(figure).print_png(png, pil_kwargs={"compress_level": 2})
        return png.getvalue()


def pickled(figure: Figure) -> bytes:
    """The figure and this process's settings, for `pickled_to_png` in another process."""
    settings = {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if not name.startswith("backend")}
    return cloudpickle.dumps((figure, settings))


def pickled_to_png(data: bytes) -> bytes:
    figure, settings = pickle.loads(data)
    with matplotlib.rc_context(settings):
        return to_png(figure)


def render(draw: Draw, metrics: pd.DataFrame, latest_row: Row) -> bytes:
    return to_png(compose(draw, metrics, latest_row))


@functools.cache
def warm_up() -> None:
    """Load fonts and the PNG writer now, or the first frame would take longer than Stop may."""
    render(plain_drawing({}), pd.DataFrame(), {})


def plain_drawing(labels: Labels) -> Draw:
    return functools.partial(_draw_metrics, labels=labels)


def _draw_metrics(figure: Figure, metrics: pd.DataFrame, latest_row: Row, labels: Labels) -> None:
    """One plot per metric, since their scales have nothing to do with each other."""
    x_name, x, y_names = axes_of(metrics)
    names = [name for name in y_names if labels.get(name, name) is not None][:_MOST_PLOTS]
    if not names:
        figure.text(0.5, 0.5, "No numbers to plot", ha="center", color="grey")
        return
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    x_label = _plot_parts.wrapped(labels.get(x_name) or x_name, _ROW_COLUMNS // columns)
    figure.set_figheight(max(SIZE_INCHES[1], 2.1 * rows) + rows * LINE_INCHES * x_label.count("\n"))
    for index, name in enumerate(names):
        ax = figure.add_subplot(rows, columns, index + 1)
        line = _plot_parts.curve(ax, x, metrics[name], color=f"C{index}")
        y_label = _plot_parts.wrapped(labels.get(name) or name, _TALL_COLUMNS if rows == 1 else _SHORT_COLUMNS)
        _plot_parts.label(ax, x_label, y_label)
        if not np.size(line.get_xydata()):
            ax.set(xticks=[], yticks=[])
            ax.text(0.5, 0.5, "No finite values", ha="center", color="grey", transform=ax.transAxes)
        elif columns == 3:
            ax.locator_params(axis="x", nbins=4)
