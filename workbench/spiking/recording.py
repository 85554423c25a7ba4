"""What a run keeps, and the tables and statistics made from it."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking._engine.base import Outcome
from workbench.spiking._engine.circuit import Circuit

if TYPE_CHECKING:
    import pandas as pd


class Selection:
    """The `record` and `potentials` arguments of a run, checked."""

    def __init__(self, circuit: Circuit, record: Any, potentials: Any) -> None:
        self.spans, self.neurons = circuit.populations, circuit.neurons
        kinds = record if isinstance(record, Mapping) else dict.fromkeys(self.spans, record)
        for name, kind in kinds.items():
            circuit.span(name)
            if not (kind is None or (isinstance(kind, str) and kind in ("spikes", "counts"))):
                raise ValueError(
                    f'record must be "spikes", "counts" or None, or a dict of those by population, got {kind!r}'
                )
        self.listed = {name for name, kind in kinds.items() if kind == "spikes"}
        self.counted = {name for name, kind in kinds.items() if kind == "counts"}

        if not isinstance(potentials, Mapping | None):
            raise TypeError(f'potentials must be a dict like {{"population": [0, 5]}}, got {type(potentials).__name__}')
        self.probed: dict[str, slice] = {}
        self.probes = np.empty(0, np.int32)
        for name, chosen in (potentials or {}).items():
            span, label = circuit.span(name), f"potentials[{name!r}]"
            limits.refuse_mask(label, chosen, "list the neurons, as in [0, 5] or range(10)")
            indices = limits.integers(label, chosen, limits.indices_of(span.stop - span.start)).ravel()
            self.probed[name] = slice(self.probes.size, self.probes.size + indices.size)
            self.probes = np.concatenate([self.probes, indices + span.start])

    def narrow(self, outcome: Outcome) -> Outcome:
        """Without the spikes of populations that were not asked for."""
        if not self.listed or len(self.listed) == len(self.spans):
            return outcome
        kept = self._is_listed[outcome.neurons]
        kept_by_row = np.concatenate([[0], kept.cumsum()])[outcome.totals.cumsum()]
        totals = np.diff(kept_by_row, prepend=0).reshape(outcome.totals.shape)
        return outcome._replace(totals=totals, neurons=outcome.neurons[kept])

    @functools.cached_property
    def _is_listed(self) -> np.ndarray:
        mask = np.zeros(self.neurons, bool)
        for name in self.listed:
            mask[self.spans[name]] = True
        return mask


class Recording:
    """The result of `Simulator.run`, on the host. `steps` is the range of steps that it covers."""

    def __init__(
        self, selection: Selection, batch: int | None, steps: range, outcomes: list[Outcome], counts: np.ndarray
    ) -> None:
        self.steps = steps
        self._selection, self._batch, self._outcomes, self._counts = selection, batch, outcomes, counts

    def __repr__(self) -> str:
        spikes = f", {sum(each.neurons.size for each in self._outcomes):,} spikes" * bool(self._selection.listed)
        return f"<Recording of {len(self.steps):,} steps from step {self.steps.start:,}{spikes}>"

    def spikes(self, population: str) -> "pd.DataFrame":
        """A row for each spike: `step` and `neuron`, after `trial` in a batch, and sorted in that order."""
        trial, step, neuron = self._spikes(population)
        if self._batch is None:
            return _frame({"step": step, "neuron": neuron})
        order = trial.argsort(kind="stable")
        return _frame({"trial": trial[order], "step": step[order], "neuron": neuron[order]})

    def counts(self, population: str) -> np.ndarray:
        """How often each neuron fired: [neuron], or [trial, neuron] in a batch."""
        span, shape = self._span(population), self._shape(population)
        if population in self._selection.counted:
            counts = self._counts[:, span].astype(np.int64)
        else:
            trial, _, neuron = self._spikes(population)
            counts = np.bincount(trial * shape[1] + neuron, minlength=math.prod(shape)).reshape(shape)
        return counts[0] if self._batch is None else counts

    def rates(self, population: str, step_ms: float | None = None) -> "pd.DataFrame":
        """A row for each neuron: its `spikes` and its `rate`, in spikes a step, or in Hz if `step_ms` is given."""
        counts = self.counts(population).ravel()
        duration = len(self.steps) * (1 if step_ms is None else checks.positive("step_ms", step_ms) / 1000)
        return self._by_neuron(population, {"spikes": counts, "rate": counts / (duration or np.nan)})

    def intervals(self, population: str, step_ms: float | None = None) -> "pd.DataFrame":
        """A row for each neuron: its number of inter-spike `intervals`, their `mean` and `std`, and `cv` = std / mean.

        They are in steps, or in ms if `step_ms` is given. The mean is NaN without an interval, the rest without two.
        """
        trial, step, neuron = self._spikes(population)
        trials, size = self._shape(population)
        owner = trial * size + neuron
        order = owner.argsort(kind="stable")
        follows = np.diff(owner[order]) == 0
        gaps = np.diff(step[order])[follows] * (1.0 if step_ms is None else checks.positive("step_ms", step_ms))
        owner = owner[order][1:][follows]
        count = np.bincount(owner, minlength=trials * size)
        mean = np.bincount(owner, gaps, count.size) / np.where(count > 0, count, np.nan)
        std = np.sqrt(np.bincount(owner, (gaps - mean[owner]) ** 2, count.size) / np.where(count > 1, count, np.nan))
        return self._by_neuron(population, {"intervals": count, "mean": mean, "std": std, "cv": std / mean})

    def potentials(self, population: str) -> "pd.DataFrame":
        """The potential after each step: a column for each chosen neuron, indexed by `step`, or `trial` and `step`."""
        import pandas as pd

        span, selection = self._span(population), self._selection
        if population not in selection.probed:
            raise ValueError(
                f"no potentials of {population!r} were recorded; run with potentials={{{population!r}: [0]}}"
            )
        columns, trials = selection.probed[population], self._batch or 1
        neurons = pd.Index(selection.probes[columns] - span.start, dtype=np.int64, name="neuron")
        parts = [np.empty((0, trials, neurons.size), np.int64), *(each.traces[..., columns] for each in self._outcomes)]
        values = np.concatenate(parts).swapaxes(0, 1).reshape(trials * len(self.steps), neurons.size)
        index = pd.MultiIndex.from_product([range(trials), self.steps], names=["trial", "step"])
        return pd.DataFrame(values, index.droplevel("trial") if self._batch is None else index, neurons)

    def _span(self, population: str) -> slice:
        return limits.named(population, self._selection.spans, "population")

    def _shape(self, population: str) -> tuple[int, int]:
        span = self._span(population)
        return self._batch or 1, span.stop - span.start

    def _spikes(self, population: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Trials, steps and neurons, ordered by step, trial and neuron."""
        span, trials = self._span(population), self._batch or 1
        if population not in self._selection.listed:
            raise ValueError(f'the spikes of {population!r} were not recorded; run with record="spikes"')
        none = [np.empty(0, np.int64)]
        totals = np.concatenate(none + [each.totals.ravel() for each in self._outcomes])
        rows, neurons = (
            np.arange(totals.size).repeat(totals),
            np.concatenate(none + [each.neurons for each in self._outcomes]),
        )
        if len(self._selection.listed) > 1:
            own = (span.start <= neurons) & (neurons < span.stop)
            rows, neurons = rows[own], neurons[own]
        steps, trial = (rows, np.zeros(rows.size, np.int64)) if trials == 1 else np.divmod(rows, trials)
        steps += self.steps.start
        neurons -= span.start
        return trial, steps, neurons

    def _by_neuron(self, population: str, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        trial, neuron = (each.ravel() for each in np.indices(self._shape(population)))
        return _frame(({} if self._batch is None else {"trial": trial}) | {"neuron": neuron} | columns)


def _frame(columns: dict[str, np.ndarray]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, copy=False)
