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
from workbench.spiking._engine.floating.history import SpikeHistory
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
        history = tiling.slots * tiles + 4 * tiling.cells
        per_trial = tiles * tiling.ring_size + history + len(synapses.rules) * tiling.cells
        store.require(needed + 4 * index + 8 * trials * per_trial, what)

        self._values = store.zeros((trials, rows, tiling.cells), np.float32)
        self._rings = store.zeros((trials, tiles, tiling.ring_size), np.int64)
        self._history = SpikeHistory(tiling, trials, circuit.synapses, store)
        self._poisson = PoissonTables(circuit, store, tiling.cells, synapses.quanta)
        self._packed = synapses.pack(tiling, trials)
        self._clock, self._failure = self.status[:1], self.status[1:]
        self._loop = Loop(self._kinds, tiling, trials, store, circuit.neurons, self.status)
        self._refill_step: int | None = None  # where the rings are empty although spikes are in flight

    @property
    def tables(self) -> Tables:
        history = self._history
        spikes = history.entries, history.lists, history.crowded, history.tile_clocks
        state = State(self._values, self._rings, *spikes, self._clock, self._failure)
        return Tables(self.tiling.layout, *self._packed, self._poisson.tables, state)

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
        return self.store.read(self._values[:, row, span])

    def _assign(self, population: str, new: dict[str, np.ndarray]) -> None:
        parameters = {key: new.get(key, old) for key, old in self._parameters[population].items()}
        if new.keys() & parameters.keys():
            new = new | self._prepared(population, parameters)
            values.check_sensible(self.models[population].cls, parameters, self.circuit.network.dt_ms or 0)
        table = self.store.read(self._values).copy()
        self._fill(table, population, new)
        self.store.write(self._values, table)
        self._parameters[population] = parameters

    def _restore(self, saved: SavedState) -> None:
        table = np.zeros(self._values.shape, np.float32)
        table[:, tables.KIND] = tables.UNUSED
        table[:, tables.KIND, self.circuit.neurons : self.circuit.sources] = tables.LINE
        for name, span in self.circuit.populations.items():
            table[:, tables.KIND, span] = self._kinds.index(self.models[name])
            table[:, tables.QUANTUM, span] = self._synapses.quanta[name]
            self._fill(table, name, saved.values[name] | self._prepared(name, self._parameters[name]))
        self.store.write(self._values, table)
        self.store.clear(self._rings)
        self._history.write(saved.step, saved.spikes)
        self._refill_step = saved.step if saved.spikes.size else None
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
        refill = int(self.tiling.layout.static.window) - 1 if step == self._refill_step else 0
        numbers = np.int64(step), np.int32(steps), np.int32(refill), np.bool_(run.learns)
        chunk = Chunk._make([*numbers, *given, run.wanted.probe_rows])
        return self._loop.advance(chunk, run.wanted, lambda: self.tables, self._history.make_room)

    def _error(self, failure: int) -> DivergenceError:
        return DivergenceError(*self._locate_failure(failure, self.tiling.cells))

    def _prepared(self, population: str, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return values.prepared(self.models[population], repr(population), parameters, self.circuit.network.dt_ms or 0)

    def _fill(self, table: np.ndarray, population: str, given: Mapping[str, np.ndarray]) -> None:
        model, span = self.models[population], self.circuit.populations[population]
        for name in given.keys() & set(model.fields):
            table[:, model.row(name), span] = given[name]

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        return self._history.read(step)
