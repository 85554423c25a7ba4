"""The state of a network of neuron models on one device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.device import Device
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating import layout
from workbench.spiking._engine.floating.currents import Currents
from workbench.spiking._engine.floating.loops import Loop, Tables
from workbench.spiking._engine.floating.poisson import PoissonTables
from workbench.spiking._engine.floating.synapses import SynapseTables
from workbench.spiking._engine.simulation import Outcome, Run, SavedState, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import Projection
from workbench.spiking.errors import DivergenceError
from workbench.spiking.network import Network
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.floating import tables
from workbench_kernels.spiking.floating.tables import Chunk, State


class FloatSimulation(Simulation):
    potential_name = "v"

    def __init__(self, network: Network, device: Device, batch: int | None) -> None:
        circuit = Circuit(network)
        super().__init__(circuit, device, batch)
        store, trials = self.store, self.trials
        described = {cls: models.describe(cls) for cls in dict.fromkeys(e.model for e in network.populations.values())}
        self.models = {name: described[each.model] for name, each in network.populations.items()}
        self._kinds = sorted(described.values(), key=lambda each: each.name)
        rows = tables.FIRST_FIELD + max((len(each.fields) for each in self._kinds), default=0)

        self._synapses = synapses = SynapseTables(circuit, store)
        what = f"{trials:,} trials of {circuit.sources:,} neurons and input lines, with {circuit.synapses:,} synapses,"
        needed = synapses.needed_bytes(trials) + 4 * trials * rows * circuit.sources
        store.require(needed, what)
        delays = synapses.delays(is_plastic=False), synapses.delays(is_plastic=True)
        self.tiling = tiling = layout.choose(circuit, rows, *delays, trials, device)
        tiles, index = (
            int(tiling.layout.tiles),
            tiling.segments(tiling.layout.static) + tiling.segments(tiling.layout.plastic),
        )
        per_trial = tiles * tiling.ring_size + (tiling.slots + len(synapses.rules)) * tiling.cells
        store.require(needed + 4 * index + 8 * trials * per_trial, what)

        self._state = State(
            values=store.zeros((trials, rows, tiling.cells), np.float32),
            rings=store.zeros((trials, tiles, tiling.ring_size), np.int64),
            history=store.zeros((trials, tiling.slots, tiling.cells), np.uint64),
            lengths=store.zeros((trials, tiling.slots, tiles), np.uint64),
            clock=self.status[:1],
            failure=self.status[1:],
        )
        self._poisson = PoissonTables(circuit, store, tiling.cells, synapses.quanta)
        self.tables = Tables(tiling.layout, *synapses.pack(tiling, trials), self._poisson.tables, self._state)
        self._loop = Loop(self._kinds, tiling, self.tables, store, circuit.neurons, self.status)
        self._refill = 0

    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> Currents:
        for name in filter(self._poisson.is_poisson, self.circuit.lines if inputs.sources.size else ()):
            span = self.circuit.lines[name]
            if ((span.start <= inputs.sources) & (inputs.sources < span.stop)).any():
                raise ValueError(f"inputs[{name!r}]: that input has a rate_hz, and draws its own spikes")
        return Currents(currents, self.circuit, self.models, self.tiling.cells, self.batch, steps)

    def worst_step_work(self) -> int:
        return super().worst_step_work() + 8 * self.trials * self._synapses.plastic_count

    def processors_used(self) -> int:
        return min(self.store.device.processors, self.trials * int(self.tiling.layout.tiles))

    def probe_row(self, population: str, variable: str) -> int:
        model = self.models[population]
        limits.named(variable, model.states, f"state variable of {model.name}")
        return model.row(variable)

    def state(self, population: str, variable: str) -> np.ndarray:
        if population not in self._poisson.numbers:
            return super().state(population, variable)
        rates = {"rate_hz": self._poisson.rates_hz[self._poisson.numbers[population]]}
        return self.by_trial(limits.named(variable, rates, "parameter of a Poisson source"))

    def set_state(self, population: str, given: Mapping[str, Any]) -> None:
        if population in self._poisson.numbers:
            self._poisson.change(population, given)
        else:
            super().set_state(population, given)

    def weights(self, projection: Projection) -> np.ndarray:
        return self._synapses.weights(projection) if projection in self._synapses.spans else super().weights(projection)

    def drawn_spikes(self, name: str, steps: range) -> np.ndarray | None:
        return self._poisson.spikes(name, self.trials, steps) if self._poisson.is_poisson(name) else None

    def saved_state(self) -> SavedState:
        return super().saved_state()._replace(rates_hz=list(self._poisson.rates_hz), learned=self._synapses.learned())

    def _read(self, population: str, variable: str) -> np.ndarray:
        row, span = self.models[population].row(variable), self.circuit.populations[population]
        return self.store.read(self._state.values[:, row, span])

    def _assign(self, population: str, new: dict[str, np.ndarray]) -> None:
        parameters = {key: new.get(key, old) for key, old in self._parameters[population].items()}
        if new.keys() & parameters.keys():
            new = new | self._prepared(population, parameters)
        table = self.store.read(self._state.values).copy()
        self._fill(table, population, new)
        self.store.write(self._state.values, table)
        self._parameters[population] = parameters

    def _restore(self, saved: SavedState) -> None:
        table = np.zeros(self._state.values.shape, np.float32)
        table[:, tables.KIND] = tables.UNUSED
        table[:, tables.KIND, self.circuit.neurons : self.circuit.sources] = tables.LINE
        for name, span in self.circuit.populations.items():
            table[:, tables.KIND, span] = self._kinds.index(self.models[name])
            table[:, tables.QUANTUM, span] = self._synapses.quanta[name]
            self._fill(table, name, saved.values[name] | self._prepared(name, self._parameters[name]))
        self.store.write(self._state.values, table)
        self.store.clear(self._state.rings)
        self._set_spikes_in_flight(saved.step, saved.spikes)
        self._poisson.set_rates(saved.rates_hz)
        self._synapses.forget()
        if saved.learned is not None:
            self._synapses.set_learned(saved.learned)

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

    def _error(self, failure: int) -> DivergenceError:
        return DivergenceError(*self._locate_failure(failure, self.tiling.cells))

    def _prepared(self, population: str, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return values.prepared(self.models[population], repr(population), parameters, self.circuit.network.dt_ms or 0)

    def _fill(self, table: np.ndarray, population: str, given: Mapping[str, np.ndarray]) -> None:
        model, span = self.models[population], self.circuit.populations[population]
        for name in given.keys() & set(model.fields):
            table[:, model.row(name), span] = given[name]

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        steps, size = (
            np.arange(max(0, step - int(self.tiling.layout.longest_delay)), step),
            self.tiling.layout.tile_size,
        )
        slots = steps % self.tiling.slots
        lengths = self.store.read(self._state.lengths)[:, slots].astype(np.uint32)
        trial, age, tile, place = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[..., None])
        local, count = tables.read_entry(self.store.read(self._state.history)[trial, slots[age], tile * size + place])
        return np.column_stack([trial, steps[age], tile * size + local, count])

    def _set_spikes_in_flight(self, step: int, spikes: np.ndarray) -> None:
        """The rows must be sorted."""
        state, slots = self._state, self.tiling.slots
        trial, sent, cell, count = spikes[spikes[:, 1] >= step - int(self.tiling.layout.longest_delay)].T
        tile, local = np.divmod(cell, int(self.tiling.layout.tile_size))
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
        self._refill = int(self.tiling.layout.static.window) - 1 if lists.size else 0
