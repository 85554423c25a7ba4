"""Plots of plain data. Each takes a DataFrame or a dict of columns and an optional `ax`, and returns its Axes."""

import reprlib
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from workbench.lab import _fonts, _seeds, _wording
from workbench.lab._plot_parts import FRAME, GRID, INK, X_LABEL_COLUMNS, curve, drawable, label, legend, styled, wrapped
from workbench.lab._seeds import Names, Spread
from workbench.lab._wording import printable
from workbench_kernels.arithmetic import ceil_div

__all__ = [
    "curve",
    "drawable",
    "hash_rate",
    "label",
    "legend",
    "loss_curve",
    "mean_curve",
    "mean_final",
    "printable",
    "raster",
    "styled",
    "use_style",
    "wrapped",
]

_MOST_SPIKES = 100_000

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
            "axes.edgecolor": FRAME,
            "axes.axisbelow": True,
            "axes.formatter.useoffset": False,
            "axes.titlesize": 11,
            "grid.color": GRID,
            "legend.frameon": False,
            **dict.fromkeys(("xtick.color", "ytick.color"), FRAME),
            **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), INK),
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
        ax.axhline(scaled, color=INK, linewidth=0.8, linestyle="--", label=f"median {scaled:.4g} {prefix}H/s")
        ax.set_ylim(0, 1.2 * known.max() * scaled / median)
        legend(ax, loc="lower right")
    return label(ax, "time (s)" if x_name == "seconds" else x_name, f"hash rate ({prefix}H/s)")


def mean_curve(
    table: pd.DataFrame,
    metric: str,
    ax: Axes | None = None,
    *,
    by: Names | None = None,
    over: Names = "seed",
    spread: Spread = "std",
) -> Axes:
    """The mean of `metric` along the runs of a sweep's `table`, with a band for its spread over the seeds.

    Each combination of the columns in `by` gets a curve; by default these are all the parameters that vary, except
    for those in `over`. `spread` is the standard deviation, the standard error ("sem") or the "range". A curve goes as
    far as all its runs have finite values. Runs that did not finish are left out, as the legend says.
    """
    comparison = _seeds.Comparison(table, by, over, spread)
    comparison.columns("table", "path")
    found = [_seeds.curves(variant.finished["path"], metric) for variant in comparison.variants]
    ax = _axes(ax)
    for variant, (_, x, values) in zip(comparison.variants, found, strict=True):
        mean, low, high = comparison.summary(values)
        line = curve(ax, x, mean, label=variant.label(len(values)))
        kept = np.isin(x, line.get_xdata())
        ax.fill_between(x[kept], low[kept], high[kept], color=line.get_color(), alpha=0.2, linewidth=0)
    x_name = next(name for name, *_ in found if name)
    _explain(ax, comparison)
    return label(ax, comparison.labels.get(x_name, x_name), comparison.labels.get(metric, metric))


def mean_final(
    table: pd.DataFrame,
    metric: str,
    ax: Axes | None = None,
    *,
    against: str,
    by: Names | None = None,
    over: Names = "seed",
    spread: Spread = "std",
) -> Axes:
    """The mean of the runs' last `metric` against a parameter, with a bar for its spread and a dot for each seed.

    `against` may hold numbers or names, and the other arguments are those of `mean_curve`. Runs that did not finish,
    or whose last value is not finite, are left out, as the legend says.
    """
    comparison = _seeds.Comparison(table, by, over, spread, against)
    comparison.columns("metric", metric)
    if not pd.api.types.is_numeric_dtype(comparison.table[metric]):
        raise TypeError(f"metric must be a column of numbers, but {metric!r} is not")
    ax, x = _axes(ax), comparison.table[against]
    is_numeric = x.dtype.kind in "iuf" and np.isfinite(x).all()
    if not is_numeric:
        positions, names = pd.factorize(_seeds.texts(x))
        x = pd.Series(positions)
        ax.set_xticks(range(len(names)), [wrapped(name, X_LABEL_COLUMNS // len(names) or 1) for name in names])
        ax.set_xlim(-0.5, len(names) - 0.5)
        for text in ax.get_xticklabels():
            text.set_parse_math(False)
    for number, variant in enumerate(comparison.variants):
        y = variant.finished[metric].astype(float)
        y = y[np.isfinite(y)]
        at = x[y.index] + (0 if is_numeric else 0.5 * ((number + 0.5) / len(comparison.variants) - 0.5))
        points = [(place, *comparison.summary(own.to_numpy())) for place, own in y.groupby(at)]
        places, mean, low, high = np.reshape(points, (-1, 4)).T
        style = {"marker": "o", "markersize": 5, "linestyle": "-" if is_numeric else ""}
        color = curve(ax, places, mean, label=variant.label(*at.value_counts()), **style).get_color()
        ax.vlines(places, low, high, color=color, linewidth=1.5)
        ax.scatter(at, y, s=10, color=color, alpha=0.45, linewidth=0)
    _explain(ax, comparison, frameon=True)  # or its dots would pass for results
    return label(ax, against, comparison.labels.get(metric, metric))


def _explain(ax: Axes, comparison: _seeds.Comparison, **options: Any) -> None:
    if not all(str(line.get_label()).startswith("_child") for line in ax.get_lines()):  # Matplotlib's name for none
        legend(ax, loc="best", title=comparison.words, title_fontsize=9, alignment="left", **options)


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
