"""What a run keeps, and the tables and statistics made from it."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench._extras import require
from workbench.spiking import _limits as limits
from workbench.spiking._engine.selection import Selection
from workbench.spiking._engine.simulation import Outcome

if TYPE_CHECKING:
    import pandas as pd


class _Spikes(NamedTuple):
    """Ordered by step, trial and neuron."""

    trial: np.ndarray
    step: np.ndarray
    neuron: np.ndarray


class Recording:
    """The result of `Simulator.run`, on the host.

    `steps` is the range of steps that it covers. `dt_ms` is the network's, and `batch` the simulator's. With `dt_ms`,
    step k ends at the time (k + 1) * dt_ms, which is the time of its spikes and of its recorded state.

    >>> net = spiking.Network(dt_ms=0.5)
    >>> net.population("p", 2, model=spiking.LIF, I_e=[0, 1000])
    >>> recording = spiking.Simulator(net).run(30, potentials={"p": [1]})
    >>> recording.spikes("p")
       step  neuron  time_ms
    0     9       1      5.0
    1    23       1     12.0
    >>> recording.potentials("p").shape
    (30, 1)
    """

    def __init__(
        self,
        selection: Selection,
        batch: int | None,
        steps: range,
        outcomes: list[Outcome],
        counts: np.ndarray,
        input_spikes: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.steps, self.batch, self.dt_ms = steps, batch, selection.dt_ms
        self._selection, self._outcomes, self._counts = selection, outcomes, counts
        self._input_spikes = input_spikes or {}

    def __repr__(self) -> str:
        spikes = f", {sum(each.neurons.size for each in self._outcomes):,} spikes" if self._selection.listed else ""
        return f"<Recording of {len(self.steps):,} steps from step {self.steps.start:,}{spikes}>"

    @property
    def spike_sources(self) -> dict[str, int]:
        """The size of each population and input whose spikes were recorded."""
        names = [*(name for name in self._selection.spans if name in self._selection.listed), *self._input_spikes]
        return {name: self._shape(name)[1] for name in names}

    @property
    def state_variables(self) -> list[tuple[str, str]]:
        """The population or projection, and the variable, of everything that `state` can give."""
        return list(self._selection.probed)

    def spikes(self, population: str) -> "pd.DataFrame":
        """A row for each spike of a `population` or an input: `step`, `neuron` and, with `dt_ms`, `time_ms`.

        A batch has `trial` first. The rows are sorted in the order of the columns.
        """
        trial, step, neuron = self._spikes(population)
        columns = {"step": step, "neuron": neuron}
        if self.batch is not None:
            order = trial.argsort(kind="stable")
            columns = {"trial": trial[order], "step": step[order], "neuron": neuron[order]}
        if self.dt_ms is not None:
            columns["time_ms"] = (columns["step"] + 1) * self.dt_ms
        return _frame(columns)

    def counts(self, population: str) -> np.ndarray:
        """How often each neuron of a `population` fired: [neuron], or [trial, neuron] in a batch."""
        shape, selection = self._shape(population), self._selection
        if population in selection.counted:
            counts = self._counts[:, selection.spans[population]].astype(np.int64)
        else:
            trial, _, neuron = self._spikes(population)
            counts = np.bincount(trial * shape[1] + neuron, minlength=math.prod(shape)).reshape(shape)
        return counts[0] if self.batch is None else counts

    def rates(self, population: str, step_ms: float | None = None) -> "pd.DataFrame":
        """A row for each neuron of a `population`: its `spikes` and its `rate`.

        The rate is in Hz if the network has `dt_ms` or `step_ms` is given, and otherwise in spikes per step.
        """
        counts, step_ms = self.counts(population).ravel(), self._step_ms(step_ms)
        duration = len(self.steps) * (1 if step_ms is None else step_ms / 1000)
        return self._by_neuron(population, {"spikes": counts, "rate": counts / (duration or np.nan)})

    def population_rate(self, population: str, bin_ms: float = 1.0, step_ms: float | None = None) -> "pd.DataFrame":
        """The mean `rate_hz` of a `population`'s neurons, in bins of `bin_ms` that start at `time_ms`.

        A batch has `trial` first. A last, shorter bin counts for its own length. Without `dt_ms`, give `step_ms`.
        """
        step_ms = self._known_step_ms(step_ms)
        width = round(checks.positive("bin_ms", bin_ms) / step_ms)
        if not math.isclose(width * step_ms, bin_ms, rel_tol=1e-6):
            raise ValueError(f"bin_ms must be a whole number of steps of {step_ms:g} ms, got {bin_ms:g}")
        (trials, size), (trial, step, _) = self._shape(population), self._spikes(population)
        starts = np.array(self.steps[::width], np.int64)
        counts = np.bincount(trial * starts.size + (step - self.steps.start) // width, minlength=trials * starts.size)
        seconds = np.minimum(width, self.steps.stop - starts) * step_ms / 1000
        columns = {
            "time_ms": np.tile(starts * step_ms, trials),
            "rate_hz": counts / np.tile(seconds * (size or np.nan), trials),
        }
        return _frame(columns if self.batch is None else {"trial": np.arange(trials).repeat(starts.size)} | columns)

    def intervals(self, population: str, step_ms: float | None = None) -> "pd.DataFrame":
        """A row for each neuron of a `population`: its number of inter-spike `intervals`, their `mean`, `std` and `cv`.

        `cv` is std / mean. Times are in ms if the network has `dt_ms` or `step_ms` is given, and otherwise in steps.
        The mean is NaN without an interval, and the rest without two. As in NumPy, `std` divides by their number, so
        `cv` reads low for a neuron with few spikes.
        """
        trial, step, neuron = self._spikes(population)
        trials, size = self._shape(population)
        owner = trial * size + neuron
        order = owner.argsort(kind="stable")
        follows = np.diff(owner[order]) == 0
        gaps = np.diff(step[order])[follows] * (self._step_ms(step_ms) or 1.0)
        owner = owner[order][1:][follows]
        count = np.bincount(owner, minlength=trials * size)
        mean = np.bincount(owner, gaps, count.size) / np.where(count > 0, count, np.nan)
        std = np.sqrt(np.bincount(owner, (gaps - mean[owner]) ** 2, count.size) / np.where(count > 1, count, np.nan))
        cv = std / np.where(mean > 0, mean, np.nan)
        return self._by_neuron(population, {"intervals": count, "mean": mean, "std": std, "cv": cv})

    def potentials(self, population: str) -> "pd.DataFrame":
        """The potential after each recorded step, with a column for each chosen neuron of a `population`.

        It is indexed by `step`, or in a batch by `trial` and `step`.
        """
        return self.state(population, self._selection.potential_name)

    def state(self, population: str, variable: str) -> "pd.DataFrame":
        """A `population`'s or a projection's state `variable` after each recorded step, laid out like `potentials`."""
        import pandas as pd

        selection = self._selection
        if (population, variable) not in selection.probed:
            if variable == selection.potential_name:
                limits.named(population, selection.spans, "population")
                what, how = "potentials", f"potentials={{{population!r}: [0]}}"
            else:
                what, how = f"values of {variable!r}", f"states={{{population!r}: {{{variable!r}: [0]}}}}"
            raise ValueError(f"no {what} of {population!r} were recorded; run with {how}")
        trace, trials = selection.probed[population, variable], self.batch or 1
        parts = [each.traces[..., trace.columns] for each in self._outcomes] or [np.empty(0, trace.dtype)]
        values = (
            np.concatenate(parts).ravel().view(trace.dtype)
            if trace.dtype.kind == "f"
            else np.concatenate(parts, dtype=np.int64)
        )
        steps, columns = selection.probed_steps(self.steps), pd.Index(trace.indices, name=trace.element)
        index = pd.MultiIndex.from_product([range(trials), steps], names=["trial", "step"])
        table = values.reshape(len(steps), trials, columns.size).swapaxes(0, 1).reshape(len(index), columns.size)
        return pd.DataFrame(table, index.droplevel("trial") if self.batch is None else index, columns)

    def to_neo(self, step_ms: float | None = None, units: Mapping[str, str] | None = None) -> Any:
        """A `neo.Block`, for Elephant and other tools. It needs `step_ms` if the network has no `dt_ms`.

        Each trial is a segment, with a spike train for each neuron and an analog signal for each recorded variable.
        `units` names the units of the variables; by default `v` is in mV, and the rest have none.
        """
        return _neo_block(self, self._known_step_ms(step_ms), {"v": "mV"} if units is None else units)

    def _known_step_ms(self, given: float | None) -> float:
        if (step_ms := self._step_ms(given)) is None:
            raise ValueError("times in ms need the length of a step; pass step_ms, or make a Network(dt_ms=...)")
        return step_ms

    def _step_ms(self, given: float | None) -> float | None:
        return self.dt_ms if given is None else checks.positive("step_ms", given)

    def _shape(self, name: str) -> tuple[int, int]:
        if isinstance(name, str) and name in self._selection.inputs:
            return self.batch or 1, self._selection.inputs[name]
        span = limits.named(name, self._selection.spans, "population")
        return self.batch or 1, span.stop - span.start

    def _spikes(self, name: str) -> _Spikes:
        trials, _ = self._shape(name)
        if name in self._input_spikes:
            return _Spikes(*self._input_spikes[name].T.copy())
        if name not in self._selection.listed:
            how = f'{{{name!r}: "spikes"}}' if name in self._selection.inputs else '"spikes"'
            raise ValueError(f"the spikes of {name!r} were not recorded; run with record={how}")
        rows, neurons = self._by_population[name] if len(self._selection.listed) > 1 else self._all_spikes()
        steps, trial = (rows, np.zeros(rows.size, np.int64)) if trials == 1 else np.divmod(rows, trials)
        return _Spikes(
            trial, steps + self.steps.start, np.subtract(neurons, self._selection.spans[name].start, dtype=np.int64)
        )

    def _all_spikes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each spike's step * trials + trial, and its neuron among all populations."""
        none = [np.empty(0, np.int32)]
        totals = np.concatenate(none + [each.totals.ravel() for each in self._outcomes])
        return np.arange(totals.size).repeat(totals), np.concatenate(none + [each.neurons for each in self._outcomes])

    @functools.cached_property
    def _by_population(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Sorted once, so that reading every population costs about one pass over the spikes."""
        (rows, neurons), spans = self._all_spikes(), self._selection.spans
        sizes = [span.stop - span.start for span in spans.values()]
        owner = np.arange(len(spans), dtype=np.min_scalar_type(len(spans))).repeat(sizes)[neurons]
        order, ends = owner.argsort(kind="stable"), np.bincount(owner, minlength=len(spans)).cumsum()[:-1]
        return dict(
            zip(spans, zip(np.split(rows[order], ends), np.split(neurons[order], ends), strict=True), strict=True)
        )

    def _by_neuron(self, population: str, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        trial, neuron = (each.ravel() for each in np.indices(self._shape(population)))
        return _frame(({} if self.batch is None else {"trial": trial}) | {"neuron": neuron} | columns)


def _neo_block(recording: Recording, step_ms: float, units: Mapping[str, str]) -> Any:
    """A segment for each trial. `units` gives those of the state variables; any other is dimensionless."""
    neo, ms = require("neo", "spiking"), require("quantities", "spiking").ms
    start_ms, stop_ms = recording.steps.start * step_ms, recording.steps.stop * step_ms
    segments = [neo.Segment(name=f"trial {trial}", index=trial) for trial in range(recording.batch or 1)]
    for name, size in recording.spike_sources.items():
        spikes = recording.spikes(name)
        owner = spikes["neuron"].to_numpy() + (spikes["trial"].to_numpy() * size if recording.batch else 0)
        times_ms = (spikes["step"].to_numpy()[owner.argsort(kind="stable")] + 1) * step_ms
        trains = np.split(times_ms, np.bincount(owner, minlength=len(segments) * size).cumsum()[:-1])
        for trial, segment in enumerate(segments):
            # Neo searches its list at every append, so the trains are handed over together.
            segment.spiketrains.extend(
                [
                    neo.SpikeTrain(times, stop_ms, ms, t_start=start_ms, population=name, neuron=neuron)
                    for neuron, times in enumerate(trains[trial * size : (trial + 1) * size])
                ]
            )
    steps = recording._selection.probed_steps(recording.steps)
    for name, variable in recording.state_variables:
        table = recording.state(name, variable)
        by_trial = table.to_numpy(float).reshape(len(segments), len(steps), table.shape[1])
        for segment, values in zip(segments, by_trial, strict=True):
            signal = neo.AnalogSignal(
                values,
                units.get(variable, "dimensionless"),
                t_start=(steps.start * step_ms + step_ms) * ms,
                sampling_period=steps.step * step_ms * ms,
                name=variable,
                array_annotations={table.columns.name: table.columns.to_numpy()},
                population=name,
            )
            segment.analogsignals.append(signal)
    block = neo.Block()
    block.segments.extend(segments)
    return block


def _frame(columns: dict[str, np.ndarray]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns, copy=False)
