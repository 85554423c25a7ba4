"""The arguments of a run that say what it records, checked."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking._engine.simulation import Outcome, Simulation, Wanted
from workbench.spiking._inputs import spike_rows
from workbench.spiking._parts import Projection

_NOTHING, _NO_ROWS = np.empty(0, np.int32), np.empty(0, np.int64)


class Trace(NamedTuple):
    """The record of one variable."""

    columns: slice  # among the probes
    dtype: np.dtype
    indices: np.ndarray
    element: str  # "neuron" or "synapse"


class Selection:
    def __init__(self, simulation: Simulation, record: Any, potentials: Any, states: Any, every: Any) -> None:
        circuit = simulation.circuit
        self.spans, self.neurons, self.dt_ms = circuit.populations, circuit.neurons, circuit.network.dt_ms
        self.inputs = dict(circuit.network.inputs)
        kinds = record if isinstance(record, Mapping) else dict.fromkeys(self.spans, record)
        for name, kind in kinds.items():
            limits.named(name, circuit.spans, "population or input")
            if not (kind is None or (isinstance(kind, str) and kind in ("spikes", "counts"))):
                raise ValueError(
                    f'record must be "spikes", "counts" or None, or a dict of those by population, got {kind!r}'
                )
        self.listed = {name for name, kind in kinds.items() if kind == "spikes" and name in self.spans}
        self.counted = {name for name, kind in kinds.items() if kind == "counts" and name in self.spans}
        self._recorded_inputs = [name for name, kind in kinds.items() if kind and name in self.inputs]

        self.probed: dict[tuple[str, str], Trace] = {}
        self.potential_name, self.every = simulation.potential_name, checks.integer("every", every, 1, limits.MAX_INDEX)
        cells, rows, count = [_NOTHING], [_NO_ROWS], 0
        for label, name, variable, chosen in self._requests(potentials, states):
            owner = circuit.network._owner(name, [variable])
            if isinstance(owner, Projection):
                element, size = "synapse", len(owner)
            else:
                element, size = "neuron", circuit.span(name).stop - circuit.span(name).start
            limits.refuse_mask(label, chosen, f"list the {element}s, as in [0, 5] or range(10)")
            indices = limits.integers(label, chosen, limits.Range(0, size - 1, np.int64)).ravel()
            if (name, variable) in self.probed:
                raise ValueError(f"{label} asks for what potentials[{name!r}] already records; keep one of them")
            probes = simulation.probes(owner, variable, indices)
            self.probed[name, variable] = Trace(slice(count, count + probes.cells.size), probes.dtype, indices, element)
            cells.append(probes.cells.astype(np.int32))
            rows.append(probes.rows)
            count += probes.cells.size
        probed = np.concatenate(cells), np.concatenate(rows), self.every if simulation.skips_steps else 1
        self.wanted = Wanted(bool(self.listed), bool(self.counted), *probed)

    def probed_steps(self, steps: range) -> range:
        return steps[(-steps.start - 1) % self.every :: self.every]

    def narrowed(self, outcome: Outcome, first_step: int) -> Outcome:
        """Without its counts, which the caller sums, and without the spikes and the steps that were not asked for."""
        traces = outcome.traces
        if self.every > 1:
            steps = self.probed_steps(range(first_step, first_step + outcome.steps))
            traces = (
                traces[: len(steps)] if self.wanted.every > 1 else traces[steps.start - first_step :: self.every].copy()
            )
        outcome = Outcome(outcome.steps, outcome.totals, outcome.neurons, _NOTHING, traces)
        if self.listed and len(self.listed) < len(self.spans):
            kept = self._is_listed[outcome.neurons]
            kept_by_row = np.concatenate([[0], kept.cumsum()])[outcome.totals.cumsum()]
            totals = np.diff(kept_by_row, prepend=0).reshape(outcome.totals.shape)
            outcome = outcome._replace(totals=totals, neurons=outcome.neurons[kept])
        return outcome

    def input_spikes(self, simulation: Simulation, given: Any, steps: range) -> dict[str, np.ndarray]:
        """Rows of [trial, step, line] for each recorded input, ordered by step, trial and line."""
        found = {}
        for name in self._recorded_inputs:
            if (rows := simulation.drawn_spikes(name, steps)) is None:
                rows = spike_rows(name, (given or {}).get(name, []), batched=simulation.batch is not None)
                rows = np.pad(rows, ((0, 0), (3 - rows.shape[1], 0)))[rows[:, -2] < steps.stop]
            found[name] = rows[np.lexsort(rows.T[[2, 0, 1]])]
        return found

    def _requests(self, potentials: Any, states: Any) -> list[tuple[str, str, str, Any]]:
        if not isinstance(potentials, Mapping | None):
            raise TypeError(f'potentials must be a dict like {{"population": [0, 5]}}, got {type(potentials).__name__}')
        requests = [(f"potentials[{n!r}]", n, self.potential_name, each) for n, each in (potentials or {}).items()]
        if states is not None:
            if not isinstance(states, Mapping) or not all(isinstance(each, Mapping) for each in states.values()):
                raise TypeError('states must be a dict of dicts, like {"population": {"w": [0, 5]}}')
            for name, variables in states.items():
                requests += [(f"states[{name!r}][{key!r}]", name, key, each) for key, each in variables.items()]
        return requests

    @functools.cached_property
    def _is_listed(self) -> np.ndarray:
        mask = np.zeros(self.neurons, bool)
        for name in self.listed:
            mask[self.spans[name]] = True
        return mask
