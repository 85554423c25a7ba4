"""The state of a network of neuron models on one device."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from workbench.device import Device
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating import layout
from workbench.spiking._engine.floating.currents import Currents
from workbench.spiking._engine.floating.loops import Loop, Tables
from workbench.spiking._engine.floating.noise import NoiseSources
from workbench.spiking._engine.floating.synapses import Wires
from workbench.spiking._engine.simulation import Outcome, Run, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import FloatProjection
from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.errors import DivergenceError
from workbench.spiking.network import Network
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.floating import stdp, tables
from workbench_kernels.spiking.floating.tables import Chunk, State


class Snapshot(NamedTuple):
    """The state before `step`, with the cells numbered as in `Circuit`."""

    step: int
    values: dict[str, dict[str, np.ndarray]]  # each population's parameters and state: [n], or [B, n]
    rates_hz: list[np.ndarray]
    spikes: np.ndarray  # rows of [trial, step, cell, count] that may still be in flight
    learned: np.ndarray  # see `Wires.learned`
    post_traces: np.ndarray  # [B, R, N, 2]


class FloatSimulation(Simulation):
    potential_name = "v"

    def __init__(self, network: Network, device: Device, batch: int | None) -> None:
        super().__init__(device, batch)
        self.circuit = circuit = Circuit(network)
        store, trials = self.store, self.trials
        described = {cls: models.describe(cls) for cls in dict.fromkeys(e.model for e in network.populations.values())}
        self.models = {name: described[each.model] for name, each in network.populations.items()}
        self._kinds = sorted(described.values(), key=lambda each: each.name)
        rows = tables.FIRST_FIELD + max((len(each.fields) for each in self._kinds), default=0)

        self._wires = wires = Wires(circuit, store)
        what = f"{trials:,} trials of {circuit.sources:,} neurons and input lines, with {circuit.synapses:,} synapses,"
        needed = wires.needed_bytes(trials) + 4 * trials * rows * circuit.sources
        store.require(needed, what)
        delays = wires.delays(is_plastic=False), wires.delays(is_plastic=True)
        self.plan = plan = layout.choose(circuit, rows, *delays, trials, device)
        tiles, index = int(plan.layout.tiles), plan.segments(plan.layout.static) + plan.segments(plan.layout.plastic)
        per_trial = tiles * plan.ring_size + (plan.slots + len(wires.rules)) * plan.cells
        store.require(needed + 4 * index + 8 * trials * per_trial, what)

        self._state = State(
            values=store.zeros((trials, rows, plan.cells), np.float32),
            rings=store.zeros((trials, tiles, plan.ring_size), np.int64),
            history=store.zeros((trials, plan.slots, plan.cells), np.uint64),
            lengths=store.zeros((trials, plan.slots, tiles), np.uint64),
            clock=self.status[:1],
            failure=self.status[1:],
        )
        self._noise = NoiseSources(circuit, store, plan.cells, wires.quanta)
        self.tables = Tables(plan.layout, *wires.pack(plan, trials), self._noise.tables, self._state)
        self._loop = Loop(self._kinds, plan, self.tables, store, circuit.neurons, self.status)
        self._parameters: dict[str, dict[str, np.ndarray]] = {}  # in float64, as they were given
        self._refill = 0

    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> Currents:
        for name in filter(self._noise.is_poisson, self.circuit.lines if inputs.sources.size else ()):
            span = self.circuit.lines[name]
            if ((span.start <= inputs.sources) & (inputs.sources < span.stop)).any():
                raise ValueError(f"inputs[{name!r}]: that input has a rate_hz, and draws its own spikes")
        return Currents(currents, self.circuit, self.models, self.plan.cells, self.batch, steps)

    def worst_step_work(self) -> int:
        return super().worst_step_work() + 8 * self.trials * self._wires.plastic_count

    def processors_used(self) -> int:
        return min(self.store.device.processors, self.trials * int(self.plan.layout.tiles))

    def probe_row(self, population: str, variable: str) -> int:
        model = self.models[population]
        limits.named(variable, model.states, f"state variable of {model.name}")
        return model.row(variable)

    def reset(self) -> None:
        self._wires.forget()
        self._noise.reset()
        self._restart(0, {name: each.parameters for name, each in self.circuit.network.populations.items()})

    def state(self, population: str, variable: str | None) -> np.ndarray:
        if population in self._noise.numbers:
            rates = {"rate_hz": self._noise.rates_hz[self._noise.numbers[population]]}
            return self.by_trial(limits.named(variable, rates, "parameter of a Poisson source"), np.float64)
        span, model, name = self.circuit.span(population), self.models[population], variable or "v"
        limits.named(name, model.states | model.parameters, f"state variable or parameter of {model.name}")
        if name in model.parameters:
            return self.by_trial(self._parameters[population][name], np.float64)
        return self.by_trial(self.store.read(self._state.values[:, model.row(name), span]), np.float32)

    def set_state(self, name: str, given: Mapping[str, Any]) -> None:
        if name in self._noise.numbers:
            self._noise.change(name, given)
            return
        span, model = self.circuit.span(name), self.models[name]
        values.refuse_unknown(model, given)
        new = {key: self._checked(f"{key} of {name!r}", value, span.stop - span.start) for key, value in given.items()}
        parameters = {key: new.get(key, old) for key, old in self._parameters[name].items()}
        if new.keys() & parameters.keys():
            new |= self._prepared(name, parameters)
        table = self.store.read(self._state.values).copy()
        self._fill(table, name, new)
        self.store.write(self._state.values, table)
        self._parameters[name] = parameters

    def synapses(self, number: int) -> dict[str, np.ndarray]:
        projection = cast(FloatProjection, self.circuit.network.projections[number])
        if projection in self._wires.spans:
            weights = self._wires.learned(self._wires.spans[projection])[..., stdp.WEIGHT].view(np.float32)
        else:
            weights = projection.weights
        sources, targets = projection.pairs()
        return {"source": sources, "target": targets, "weight": weights, "delay": projection.delays}

    def drawn_spikes(self, name: str, steps: range) -> np.ndarray | None:
        return self._noise.spikes(name, self.trials, steps) if self._noise.is_poisson(name) else None

    def snapshot(self) -> Snapshot:
        step, table, current = self.progress()[0], self.store.read(self._state.values), {}
        for name, span in self.circuit.populations.items():
            states = {key: table[:, self.models[name].row(key), span].copy() for key in self.models[name].states}
            current[name] = self._parameters[name] | states
        post_traces = self.store.read(self._wires.plastic.post_traces)[:, :, : self.circuit.neurons].copy()
        spikes = self._spikes_in_flight(step)
        return Snapshot(step, current, list(self._noise.rates_hz), spikes, self._wires.learned(), post_traces)

    def restore(self, snapshot: Snapshot) -> None:
        self._wires.forget()
        self._wires.set_learned(snapshot.learned)
        post_traces = np.zeros(self._wires.plastic.post_traces.shape, np.uint32)
        post_traces[:, :, : self.circuit.neurons] = snapshot.post_traces
        self.store.write(self._wires.plastic.post_traces, post_traces)
        self._noise.set_rates(snapshot.rates_hz)
        self._restart(snapshot.step, snapshot.values, snapshot.spikes)

    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        steps = self._loop.most_steps(run.wanted, run.currents.most_steps(most))
        given = (
            *run.inputs.indexed(step, step + steps, self.trials),
            run.currents.columns,
            run.currents.table(step, steps),
        )
        numbers = np.int64(step), np.int32(steps), np.int32(self._refill), np.bool_(run.learns)
        result = self._loop.advance(Chunk._make([*numbers, *given, run.wanted.probe_rows]), run.wanted)
        self._refill = 0
        return result

    def _failure(self, failure: int) -> tuple[int, Exception]:
        row, cell = divmod(failure, self.plan.cells)
        step, trial = divmod(row, self.trials)
        return step, DivergenceError(*self.circuit.locate(cell), step, None if self.batch is None else trial)

    def _checked(self, label: str, value: Any, size: int) -> np.ndarray:
        if not isinstance(value, Normal | Uniform) and np.shape(value) in ((self.batch, size), (self.batch, 1)):
            return np.broadcast_to(values.reals(label, value), (self.trials, size))
        return values.for_each_neuron(label, value, size, self.circuit.network.seed, self.progress()[0])

    def _prepared(self, population: str, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return values.prepared(self.models[population], repr(population), parameters, self.circuit.network.dt_ms or 0)

    def _fill(self, table: np.ndarray, population: str, given: Mapping[str, np.ndarray]) -> None:
        model, span = self.models[population], self.circuit.populations[population]
        for name in given.keys() & set(model.fields):
            table[:, model.row(name), span] = given[name]

    def _restart(
        self, step: int, given: Mapping[str, Mapping[str, np.ndarray]], spikes: np.ndarray | None = None
    ) -> None:
        table = np.zeros(self._state.values.shape, np.float32)
        table[:, tables.KIND] = tables.UNUSED
        table[:, tables.KIND, self.circuit.neurons : self.circuit.sources] = tables.LINE
        for name, span in self.circuit.populations.items():
            model = self.models[name]
            table[:, tables.KIND, span], table[:, tables.QUANTUM, span] = (
                self._kinds.index(model),
                self._wires.quanta[name],
            )
            self._parameters[name] = {key: given[name][key] for key in model.parameters}
            self._fill(table, name, {**given[name], **self._prepared(name, given[name])})
        self.store.write(self._state.values, table)
        self.store.clear(self._state.rings)
        self._set_spikes_in_flight(step, np.empty((0, 4), np.int64) if spikes is None else spikes)
        self.set_step(step)

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        steps, size = np.arange(max(0, step - int(self.plan.layout.longest_delay)), step), self.plan.layout.tile_size
        slots = steps % self.plan.slots
        lengths = self.store.read(self._state.lengths)[:, slots].astype(np.uint32)
        trial, age, tile, place = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[..., None])
        local, count = tables.read_entry(self.store.read(self._state.history)[trial, slots[age], tile * size + place])
        return np.unique(np.column_stack([trial, steps[age], tile * size + local, count]), axis=0)

    def _set_spikes_in_flight(self, step: int, spikes: np.ndarray) -> None:
        """The rows must be sorted."""
        state, slots = self._state, self.plan.slots
        trial, sent, cell, count = spikes[spikes[:, 1] >= step - int(self.plan.layout.longest_delay)].T
        tile, local = np.divmod(cell, int(self.plan.layout.tile_size))
        lists = np.ravel_multi_index((trial, sent % slots, tile), state.lengths.shape)
        lengths = np.bincount(lists, minlength=state.lengths.size).reshape(state.lengths.shape)
        step_in_slot = step - 1 - (step - 1 - np.arange(slots)) % slots
        self.store.write(state.lengths, tables.stamped(step_in_slot[:, None], lengths))
        self.store.clear(state.history)
        if lists.size:
            _, firsts, owner = np.unique(lists, return_index=True, return_inverse=True)
            history, place = np.zeros(state.history.shape, np.uint64), np.arange(lists.size) - firsts[owner]
            history[trial, sent % slots, cell - local + place] = tables.spike_entry(sent, local, count)
            self.store.write(state.history, history)
        self._refill = int(self.plan.layout.static.window) - 1 if lists.size else 0
