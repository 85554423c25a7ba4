"""Input spikes: checking what a caller passes, and queueing it in the order that the kernels read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench_kernels.spiking.tables import Stretch

_ANY_INDEX = limits.Range(-limits.MAX_STEP, limits.MAX_STEP, np.int64)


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
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs must be a dict from an input's name to its spikes, got {type(inputs).__name__}")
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

    def between(self, first_step: int, end_step: int, trials: int) -> "InputQueue":
        start, end = self.rows.searchsorted([first_step * trials, end_step * trials])
        return InputQueue(self.rows[start:end], self.sources[start:end], self.repeats if start < end else 0)

    def then(self, later: "InputQueue") -> "InputQueue":
        rows, sources = np.concatenate([self.rows, later.rows]), np.concatenate([self.sources, later.sources])
        return InputQueue(rows, sources, max(self.repeats, later.repeats))

    def stretch(self, first_step: int, steps: int, longest_delay: int, trials: int) -> Stretch:
        oldest, end = first_step - longest_delay, first_step + steps
        part = self.between(oldest, end, trials)
        starts = part.rows.searchsorted(np.arange(oldest * trials, end * trials + 1)) if part.rows.size else part.rows
        return Stretch._make([np.int64(first_step), np.int32(steps), starts, part.sources])

    def by_input(self, circuit: Circuit, trials: int) -> dict[str, np.ndarray]:
        """Rows of [trial, step, line] for each input."""
        rows = np.column_stack([self.rows % trials, self.rows // trials, self.sources])
        return {
            name: rows[(span.start <= self.sources) & (self.sources < span.stop)] - [0, 0, span.start]
            for name, span in circuit.lines.items()
        }


def _check_within(name: str, column: str, values: np.ndarray, allowed: range, reason: str) -> None:
    if (outside := (values < allowed.start) | (values >= allowed.stop)).any():
        row = int(outside.argmax())
        extent = f"{allowed.start:,} to {allowed.stop - 1:,}" if allowed else "(none)"
        raise ValueError(f"inputs[{name!r}] has {column} {values[row]:,} in row {row}; {reason} {extent}")
