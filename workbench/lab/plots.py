"""Plots of plain data. Each takes a DataFrame or a dict of columns and an optional `ax`, and returns its Axes."""

import bisect
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from workbench._checks import integer
from workbench.lab import _fonts, _wording
from workbench.lab._wording import printable
from workbench_kernels.arithmetic import ceil_div

__all__ = [
    "curve",
    "drawable",
    "hash_rate",
    "label",
    "legend",
    "loss_curve",
    "printable",
    "raster",
    "styled",
    "use_style",
    "wrapped",
]

_CURVE_BINS = 1000
_MOST_SPIKES = 100_000
_X_LABEL_COLUMNS, _Y_LABEL_COLUMNS = 80, 36
_MOST_DOTS = 25
_INK, _FRAME, _GRID = "#444b54", "#aab1ba", "#e9ecf0"

# A DataFrame, a dict of equal columns, or a plain sequence where the function says so.
Data = Any


def use_style() -> None:
    """Make pyplot's figures match the laboratory's, for the rest of this session.

    They get a light frame, a layout in which labels do not overlap, and any installed fonts that are needed
    for Chinese and other scripts. In `workbench lab` they then follow the dark theme, and scroll in a narrow window.
    """
    matplotlib.rcParams.update(
        {
            "figure.figsize": (7, 3.2),
            "figure.constrained_layout.use": True,
            "figure.facecolor": (1, 1, 1, 0),  # IPython then marks the picture as one that is drawn for white paper
            "savefig.facecolor": "white",
            "font.family": ["sans-serif", *_fonts.fallback_families()],
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.edgecolor": _FRAME,
            "axes.axisbelow": True,
            "axes.formatter.useoffset": False,
            "axes.titlesize": 11,
            "grid.color": _GRID,
            "legend.frameon": False,
            **dict.fromkeys(("xtick.color", "ytick.color"), _FRAME),
            **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), _INK),
            **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), 9),
        }
    )


def raster(
    spikes: Data,
    ax: Axes | None = None,
    *,
    step_ms: float | None = None,
    neurons: int | None = None,
    color: ColorType = "C0",
) -> Axes:
    """A dot for each spike, from columns `step` and `neuron` or an [n, 2] array of them.

    `step_ms` puts the x-axis in milliseconds, and `neurons` fixes the y-axis. More than 100,000 spikes are
    drawn as an image of their density, in which even a lone spike shows.
    """
    if not isinstance(spikes, pd.DataFrame | Mapping):
        pairs = np.asarray(spikes)
        if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2):
            raise ValueError(f"spikes must have columns step and neuron, or the shape [n, 2], not {list(pairs.shape)}")
        spikes = dict(zip(("step", "neuron"), pairs.reshape(-1, 2).T, strict=True))
    table = _as_table(spikes, "spikes", "step", "neuron")
    ax = _axes(ax)
    steps, rows = table["step"].to_numpy(), table["neuron"].to_numpy()
    if len(table) > _MOST_SPIKES:
        _density(ax, steps, rows, step_ms or 1, color)
    else:
        row_points = ax.bbox.height * 72 / ax.figure.dpi / (neurons or table["neuron"].nunique() or 1)
        size = float(np.clip(200 / np.sqrt(len(table) + 1), 0.8, np.clip(row_points, 2.2, 5)))
        ax.plot(steps * (step_ms or 1), rows, "o", markersize=size, markeredgewidth=0, color=color)
    if neurons is not None:
        ax.set_ylim(-0.5, neurons - 0.5)
    ax.yaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.grid(False)
    return label(ax, "time (ms)" if step_ms else "step", "neuron")


def _density(ax: Axes, steps: np.ndarray, rows: np.ndarray, step_ms: float, color: ColorType) -> None:
    def binned(values: np.ndarray, pixels: float) -> tuple[np.ndarray, int, np.ndarray]:
        """Bins of whole numbers, no smaller than a pixel: each value's, their number, and the outer edges."""
        low, span = values.min(), int(np.ptp(values)) + 1
        width = ceil_div(span, max(1, int(0.9 * pixels)))
        count = ceil_div(span, width)
        return ((values - low) // width).astype(np.int64), count, low - 0.5 + np.array([0, count * width])

    (x, columns, x_edges), (y, lines, y_edges) = binned(steps, ax.bbox.width), binned(rows, ax.bbox.height)
    counts = np.bincount(y * columns + x, minlength=lines * columns).reshape(lines, columns)
    pixels = np.tile(to_rgba(color), (lines, columns, 1))
    pixels[..., 3] = (counts > 0) * (0.15 + 0.85 * np.minimum(counts / np.percentile(counts[counts > 0], 99.5), 1))
    ax.imshow(pixels, extent=(*x_edges * step_ms, *y_edges), origin="lower", aspect="auto", interpolation="nearest")


def loss_curve(metrics: Data, ax: Axes | None = None, *, unit: str = "nats a token") -> Axes:
    """Every column with "loss" in its name, against the first column. A plain sequence is one loss per step.

    `unit` goes on the y-axis.
    """
    table = _as_table(_as_columns(metrics, "step", "loss"), "metrics")
    names = [name for name in table if "loss" in str(name).lower()]
    if not names and len(table):
        raise ValueError(f"metrics must have a column with 'loss' in its name, but has {list(table)}")
    ax = _axes(ax)
    x_name, x = _first_column(table, names, "step")
    for name in names:
        curve(ax, x, table[name], label="training" if name == "loss" and len(names) > 1 else _spaced(name))
    if len(names) > 1:
        legend(ax)
    return label(ax, x_name, f"loss ({unit})" if unit else "loss")


def hash_rate(metrics: Data, ax: Axes | None = None) -> Axes:
    """The column `hashes_per_s` against the first column, from zero and in a fitting unit, with its median."""
    table = _as_table(_as_columns(metrics, "batch", "hashes_per_s"), "metrics", "hashes_per_s")
    rates = table["hashes_per_s"].to_numpy(float)
    known = rates[np.isfinite(rates) & (rates > 0)]
    median = float(np.median(known)) if known.size else 1.0
    scaled, prefix = _wording.with_prefix(median)
    ax = _axes(ax)
    x_name, x = _first_column(table, ["hashes_per_s"], "batch")
    line = curve(ax, x, rates * scaled / median)
    ax.fill_between(*line.get_data(), color=line.get_color(), alpha=0.12, linewidth=0)
    if known.size:
        ax.axhline(scaled, color=_INK, linewidth=0.8, linestyle="--", label=f"median {scaled:.4g} {prefix}H/s")
        ax.set_ylim(0, 1.2 * known.max() * scaled / median)
        legend(ax, loc="lower right")
    return label(ax, "time (s)" if x_name == "seconds" else x_name, f"hash rate ({prefix}H/s)")


def styled(ax: Axes) -> Axes:
    """Give `ax` the laboratory's light frame and grid, and return it. The axes of a run's figure have them already."""
    if ax.name == "rectilinear":
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(_FRAME)
        ax.tick_params(color=_FRAME, labelcolor=_INK, labelsize=9)
        ax.grid(color=_GRID, linewidth=0.8)
        ax.set_axisbelow(True)
    return ax


def drawable(text: str) -> str:
    """`printable(text)`, with a code such as [U+4E2D] for each letter that no installed font has.

    Matplotlib would draw a box for such a letter, and warn of each one.

    >>> lab.plots.drawable("Привет\\U0010fffd")
    'Привет[U+10FFFD]'
    """
    return _fonts.with_codes(printable(text))


def wrapped(text: str, columns: int, most_lines: int = 4) -> str:
    """`drawable(text)` in lines about `columns` wide, with an ellipsis if `most_lines` do not hold it all.

    A Chinese letter takes two columns, and a code is never cut in two.

    >>> lab.plots.wrapped("the loss on text that it has never seen", 16, most_lines=2)
    'the loss on text\\nthat it has…'
    """
    columns, most_lines = integer("columns", columns, 1), integer("most_lines", most_lines, 1)
    paragraphs = printable(text).expandtabs().rstrip().split("\n")
    lines = list(itertools.islice((line for each in paragraphs for line in _lines(each, columns)), most_lines + 1))
    return _fonts.with_codes("\n".join(lines[:most_lines]) + "…" * (len(lines) > most_lines))


def _lines(paragraph: str, columns: int) -> Iterator[str]:
    # textwrap would count letters, whatever their width.
    while paragraph:
        ends = list(itertools.accumulate(map(_fonts.columns_of, paragraph[:columns])))
        cut = max(1, bisect.bisect_right(ends, columns))
        if cut < len(paragraph) and (space := paragraph.rfind(" ", 1, cut + 1)) > 0:
            cut = space
        yield paragraph[:cut].rstrip()
        paragraph = paragraph[cut:].lstrip()


def label(ax: Axes, x: str, y: str) -> Axes:
    """Label the axes of `ax` with the texts `x` and `y`, in which a dollar sign is not mathematics, and return it.

    A long text is wrapped, and cut after four lines.
    """
    ax.set_xlabel(wrapped(str(x), _X_LABEL_COLUMNS), parse_math=False)
    ax.set_ylabel(wrapped(str(y), _Y_LABEL_COLUMNS), parse_math=False)
    return ax


def legend(ax: Axes, **options: Any) -> None:
    """A legend of the labelled lines in `ax`, with their labels as plain text. `options` go to `ax.legend`."""
    # Named lines are passed by hand: Matplotlib would hide a user's name that begins with an underscore.
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    options = {"frameon": False, "fontsize": 9, "loc": "upper right", **options}
    box = ax.legend(lines, [" "] * len(lines), **options)
    for text, line in zip(box.get_texts(), lines, strict=True):
        text.set(text=drawable(str(line.get_label())), parse_math=False)


def curve(ax: Axes, x: ArrayLike, y: ArrayLike, **style: Any) -> Line2D:
    """Draw a line in `ax` through the finite points of `x` and `y` (both [n]), and return it.

    Few points get dots. Many are thinned to about 2,000, keeping the peaks. `style` goes to `ax.plot`.

    >>> from matplotlib.figure import Figure
    >>> lab.plots.curve(Figure().subplots(), [0, 1, 2], [5, np.nan, 3], color="C1").get_ydata()
    array([5., 3.])
    """
    x, y = thinned(np.asarray(x, float), np.asarray(y, float))
    style = {"marker": "o" if len(y) <= _MOST_DOTS else "", "markersize": 3.5, "linewidth": 1.5} | style
    return ax.plot(x, y, **style)[0]


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finite points; of many, the ends and each bin's lowest and highest, which draw the same picture."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(y) <= 2 * _CURVE_BINS:
        return x, y
    width = ceil_div(len(y), _CURVE_BINS)
    bins = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    kept = np.unique(np.concatenate([[0, len(y) - 1], starts + bins.argmin(1), starts + bins.argmax(1)]))
    return x[kept], y[kept]


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        return styled(pyplot.subplots(figsize=(7, 3.2), layout="constrained")[1])
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be Matplotlib Axes or None, not {reprlib.repr(ax)}; pass the data as one table")
    return ax


def _as_columns(data: Data, x_name: str, y_name: str) -> Data:
    if isinstance(data, pd.Series):
        return {x_name: data.index, y_name: data.to_numpy()}
    if isinstance(data, list | tuple | np.ndarray) and np.ndim(data) == 1 and np.asarray(data).dtype != object:
        return {x_name: np.arange(len(data)), y_name: data}
    return data


def _as_table(data: Data, argument: str, *needed: str) -> pd.DataFrame:
    try:
        table = pd.DataFrame(data)
    except (ValueError, TypeError) as error:
        message = f"{argument} must be a DataFrame or a dict of equal columns, not {reprlib.repr(data)} ({error})"
        raise ValueError(message) from None
    if missing := [name for name in needed if name not in table]:
        if table.empty:
            return pd.DataFrame({name: [] for name in needed})
        raise ValueError(f"{argument} must have a column {missing[0]!r}, but has {list(table)}")
    return table


def _first_column(table: pd.DataFrame, plotted: list[str], otherwise: str) -> tuple[str, Any]:
    if table.columns.empty or table.columns[0] in plotted or pd.api.types.is_string_dtype(table.iloc[:, 0].dropna()):
        return otherwise, table.index
    return table.columns[0], table.iloc[:, 0]


def _spaced(name: object) -> str:
    return str(name).removesuffix("_loss").replace("_", " ")
