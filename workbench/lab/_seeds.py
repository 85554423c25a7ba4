"""A table of runs as variants, each with the runs that differ only in their seed, and the statistics of those."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from workbench.lab import _wording, stored
from workbench.lab._storage.record import RECORD
from workbench.lab._storage.rows import axes_of

Names = str | Sequence[str]
Spread = Literal["std", "sem", "range"]

_SPREAD_WORDS = {"std": "mean ± standard deviation", "sem": "mean ± standard error", "range": "mean and range"}


@dataclass(frozen=True)
class Variant:
    name: str
    finished: pd.DataFrame  # its rows of the table
    runs: int  # whether they finished or not
    has_repeats: bool  # whether any point in the whole table has several runs

    def label(self, *counts: int) -> str:
        """With how many runs are behind each of its points."""
        least, most = min(counts, default=0), max(counts, default=0)
        drawn = _wording.counted(most, "run") if least == most else f"{least} to {most} runs"
        facts = [f"{drawn} a point" if len(counts) > 1 else drawn] if self.has_repeats else []
        if left_out := self.runs - sum(counts):
            facts.append(f"{left_out} left out")
        return f"{self.name} ({'; '.join(facts)})" if self.name and facts else self.name or "; ".join(facts)


class Comparison:
    """`against` is a column that the plot itself shows, and that therefore makes no variant."""

    def __init__(self, table: Any, by: Names | None, over: Names, spread: Spread, against: str | None = None) -> None:
        if not isinstance(table, pd.DataFrame):
            raise TypeError(f"table must be the DataFrame that lab.sweep returns, not {reprlib.repr(table)}")
        if spread not in _SPREAD_WORDS:
            raise ValueError(f"spread must be one of {', '.join(_SPREAD_WORDS)}, not {spread!r}")
        self.table = table = table.reset_index(drop=True)
        shown = [] if against is None else self.columns("against", against)
        seeds = [] if over == "seed" and over not in table else self.columns("over", over)
        runs = [stored.Run(path) for path in table.get("path", ()) if Path(str(path), RECORD).exists()]
        self.labels = {name: text for run in runs for name, text in run._record.labels.items() if text}
        names = dict.fromkeys(["experiment", *(stored.column_of(name) for run in runs for name in run.params)])
        settings = [name for name in names if name in table and name not in (*seeds, *shown)]
        varying = [name for name in settings if texts(table[name]).nunique() > 1]
        by = varying if by is None else self.columns("by", by)

        keys = pd.DataFrame({name: texts(table[name]) for name in (*by, *shown, *varying, *seeds)}, table.index)
        everything = np.zeros(len(table))  # pandas cannot group by no column at all
        points = keys.groupby([everything, *by, *shown])
        if mixed := [name for name in varying if (points[name].nunique() > 1).any()]:
            raise ValueError(
                f"different values of {mixed[0]} would be averaged; add it to by=, or to over= if it is a seed"
            )
        is_finished = table["status"] == "finished" if "status" in table else pd.Series(True, table.index)
        if not is_finished.any():
            raise ValueError("table has no finished run; its columns status and error say why")
        if seeds and keys[is_finished].duplicated().any():
            raise ValueError(
                f"table has several runs of one variant with the same {' and '.join(seeds)}; keep one of each, "
                "or name what tells them apart in by="
            )
        has_repeats = bool(points.size().max() > 1)
        self.spread, self.words = spread, _SPREAD_WORDS[spread] if has_repeats else None
        self.variants = [
            Variant(_name(own[by].astype(object).iloc[0]), own[is_finished[own.index]], len(own), has_repeats)
            for _, own in table.groupby([everything, *(keys[name] for name in by)], sort=False)
        ]

    def columns(self, argument: str, names: Names) -> list[str]:
        listed = [names] if isinstance(names, str) else list(names)
        if missing := [name for name in listed if name not in self.table]:
            raise ValueError(f"{argument} must name a column, not {missing[0]!r}; choose from {list(self.table)}")
        return listed

    def summary(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean and the spread's two ends, from `values` [runs, ...]. One run has no spread."""
        if not len(values):
            return (np.empty(0),) * 3
        mean, count = values.mean(0), len(values)
        if self.spread == "range" or count == 1:
            return mean, values.min(0), values.max(0)
        half = values.std(0, ddof=1) / (math.sqrt(count) if self.spread == "sem" else 1)
        return mean, mean - half, mean + half


def curves(paths: Sequence[str], metric: str) -> tuple[str, np.ndarray, np.ndarray]:
    """The x-axis's name, its values [points] as far as all the runs go, and the metric there [runs, points].

    A run is interpolated where it has no row of its own, since rows may come by the clock.
    """
    x_name, known = "", []
    for path in paths:
        metrics = stored.load(path).metrics
        x_name, x, names = axes_of(metrics)
        if metric not in names:
            raise ValueError(f"metric must be one of the numbers that the runs yield, {names}, not {metric!r}")
        y = pd.Series(metrics[metric].to_numpy(float), np.asarray(x, float))
        if len(y := y[np.isfinite(y) & np.isfinite(y.index)].groupby(level=0).mean()):
            known.append(y)
    if not known:
        return x_name, np.empty(0), np.empty((0, 0))
    x = np.unique(np.concatenate([y.index for y in known]))
    x = x[(max(y.index[0] for y in known) <= x) & (x <= min(y.index[-1] for y in known))]
    return x_name, x, np.array([np.interp(x, y.index, y) for y in known])


def texts(column: pd.Series) -> pd.Series:
    """Values of any type, in a form that can be grouped and shown. pandas has made NaN of None."""
    return column.astype(object).map(
        lambda value: getattr(value, "__name__", None) or _wording.setting(None if pd.isna(value) is True else value)
    )


def _name(settings: pd.Series) -> str:
    if len(settings) == 1 and isinstance(settings.iloc[0], str):
        return settings.iloc[0]
    return ", ".join(f"{name} = {text}" for name, text in texts(settings).items())
