"""Input spikes: checking what a caller passes, and queueing it in the order that the kernels read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit

_ANY_INDEX = limits.Range(-limits.MAX_STEP, limits.MAX_STEP, np.int64)
_FEW_SPIKES, _INTEGERS, _ROWS = 64, {int, np.int64, np.int32}, {list, tuple}


def spike_rows(name: str, spikes: Any, *, batched: bool) -> np.ndarray:
    """Rows of [step, line], or [trial, step, line], from such rows or from a DataFrame with those columns."""
    columns = ["trial"] * batched + ["step", "line"]
    if hasattr(spikes, "columns"):
        present = ["line" if each == "neuron" else each for each in spikes.columns]
        if any(present.count(each) != 1 for each in columns) or ("trial" in present) != batched:
            raise ValueError(
                f"{name} must have the columns {', '.join(columns)} (or neuron), got {list(spikes.columns)}"
            )
        spikes = spikes.iloc[:, [present.index(each) for each in columns]].to_numpy()
    spikes = limits.as_array(name, spikes)
    limits.refuse_mask(name, spikes, f"np.argwhere turns a raster into rows of [{', '.join(columns)}]")
    rows = limits.integers(name, spikes, _ANY_INDEX)
    if rows.size and (rows.ndim != 2 or rows.shape[1] != len(columns)):
        raise ValueError(f"{name} must be rows of [{', '.join(columns)}], got the shape {list(rows.shape)}")
    return rows.reshape(-1, len(columns))


class InputQueue(NamedTuple):
    """Input spikes, from those still in flight to the end of the current run."""

    rows: np.ndarray  # step * trials + trial, ascending
    sources: np.ndarray
    repeats: int  # no line spikes more often in one step

    @classmethod
    def empty(cls) -> "InputQueue":
        return cls(np.empty(0, np.int64), np.empty(0, np.uint32), 0)

    @classmethod
    def of(cls, circuit: Circuit, batch: int | None, steps: range, inputs: Any) -> "InputQueue":
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must be a dict from an input's name to its spikes, got {type(inputs).__name__}")
        if (few := cls._of_a_few(circuit, batch, steps, inputs)) is not None:
            return few
        trials, lines = batch or 1, max(1, circuit.sources - circuit.neurons)
        keys = [np.empty(0, np.int64)]
        for name, spikes in inputs.items():
            if name in circuit.populations:
                raise ValueError(f"inputs names the population {name!r}; spikes enter only through a connected input")
            size, span = limits.named(name, circuit.network.inputs, "input"), circuit.lines[name]
            rows = spike_rows(f"inputs[{name!r}]", spikes, batched=batch is not None)
            trial, step, line = rows[:, 0] * (batch is not None), rows[:, -2], rows[:, -1]
            _check_within(name, "trial", trial, range(trials), "the batch has trials")
            _check_within(name, "step", step, steps, "steps count from the simulator's start, and this run has steps")
            _check_within(name, "line", line, range(size), "the input has lines")
            used = line < span.stop - span.start
            places = step[used] - steps.start, trial[used], line[used] + span.start - circuit.neurons
            if used.any():
                keys.append(np.ravel_multi_index(places, (places[0].max() + 1, trials, lines)))
        ordered = np.sort(np.concatenate(keys))
        if not ordered.size:
            return cls.empty()
        firsts = np.flatnonzero(np.diff(ordered, prepend=-1))
        repeats = np.diff(firsts, append=ordered.size)
        queue = cls(
            ordered // lines + steps.start * trials,
            (ordered % lines + circuit.neurons).astype(np.uint32),
            int(repeats.max()),
        )
        if queue.repeats > limits.MAX_REPEATS:
            worst = firsts[repeats.argmax()]
            name, span = next(each for each in circuit.lines.items() if queue.sources[worst] < each[1].stop)
            raise ValueError(
                f"inputs[{name!r}] repeats line {queue.sources[worst] - span.start} {queue.repeats:,} times in step "
                f"{queue.rows[worst] // trials}; the limit is {limits.MAX_REPEATS:,}"
            )
        return queue

    @classmethod
    def _of_a_few(cls, circuit: Circuit, batch: int | None, steps: range, inputs: Any) -> "InputQueue | None":
        """For a closed loop's handful of valid spikes, where NumPy's calls would cost more than the step. Else None."""
        found, trials, width = [], batch or 1, 2 if batch is None else 3
        for name, spikes in inputs.items():
            if type(spikes) is np.ndarray and spikes.ndim == 2 and len(spikes) <= _FEW_SPIKES:
                spikes = spikes.tolist()
            if name not in circuit.lines or type(spikes) is not list or len(spikes) > _FEW_SPIKES:
                return None
            span = circuit.lines[name]
            for row in spikes:
                if type(row) not in _ROWS or len(row) != width or not _INTEGERS.issuperset(map(type, row)):
                    return None
                trial, step, line = 0 if batch is None else int(row[0]), int(row[-2]), int(row[-1])
                if not (0 <= trial < trials and step in steps and 0 <= line < span.stop - span.start):
                    return None
                found.append((step * trials + trial, span.start + line))
        if not found:
            return _NO_INPUTS
        found.sort()
        rows, sources = zip(*found, strict=True)
        return cls(np.array(rows, np.int64), np.array(sources, np.uint32), len(found) - len(set(found)) + 1)

    def between(self, first_step: int, end_step: int, trials: int) -> "InputQueue":
        if not self.rows.size:
            return self
        start, end = self.rows.searchsorted((first_step * trials, end_step * trials)).tolist()
        return InputQueue(self.rows[start:end], self.sources[start:end], self.repeats if start < end else 0)

    def then(self, later: "InputQueue") -> "InputQueue":
        if not later.rows.size:
            return self
        rows, sources = np.concatenate([self.rows, later.rows]), np.concatenate([self.sources, later.sources])
        return InputQueue(rows, sources, max(self.repeats, later.repeats))

    def indexed(self, first_step: int, end_step: int, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the spikes of each step and trial begin (nothing if there are none), and their sources."""
        if not self.rows.size:
            return self.rows, self.sources
        starts = self.rows.searchsorted(np.arange(first_step * trials, end_step * trials + 1))
        first, end = starts.item(0), starts.item(-1)
        if first == end:
            return _NO_INPUTS.rows, _NO_INPUTS.sources
        return starts - first if first else starts, self.sources[first:end]

    def counted(self, trials: int) -> np.ndarray:
        """Rows of [trial, step, source, count]."""
        spikes = np.column_stack([self.rows % trials, self.rows // trials, self.sources])
        return np.column_stack(np.unique(spikes, axis=0, return_counts=True))

    @classmethod
    def from_counted(cls, spikes: np.ndarray, trials: int) -> "InputQueue":
        trial, step, source, count = spikes[np.lexsort((spikes[:, 0], spikes[:, 1]))].T
        return cls(
            (step * trials + trial).repeat(count), source.astype(np.uint32).repeat(count), int(count.max(initial=0))
        )


_NO_INPUTS = InputQueue.empty()


def _check_within(name: str, column: str, values: np.ndarray, allowed: range, reason: str) -> None:
    if (outside := (values < allowed.start) | (values >= allowed.stop)).any():
        row = int(outside.argmax())
        extent = f"{allowed.start:,} to {allowed.stop - 1:,}" if allowed else "(none)"
        raise ValueError(f"inputs[{name!r}] has {column} {values[row]:,} in row {row}; {reason} {extent}")
