"""The state of a network of neuron models on one device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.device import Device
from workbench.spiking import _limits as limits
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating import layout, loops, scales, words
from workbench.spiking._engine.floating.currents import Currents
from workbench.spiking._engine.floating.graded import GradedTables
from workbench.spiking._engine.floating.history import SpikeHistory
from workbench.spiking._engine.floating.loops import Kinds, SynapseKind, Tables
from workbench.spiking._engine.floating.plastic import PlasticTables
from workbench.spiking._engine.floating.poisson import PoissonTables
from workbench.spiking._engine.floating.synapses import Packer
from workbench.spiking._engine.simulation import LAST_EVENT, Changes, Outcome, Probes, Run, SavedState, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import Projection
from workbench.spiking.errors import DivergenceError, LimitError, NeuronError
from workbench.spiking.network import Network
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.floating import tables
from workbench_kernels.spiking.floating.tables import Chunk, State
from workbench_kernels.spiking.model import WEIGHT


class FloatSimulation(Simulation):
    potential_name = "v"
    skips_steps = True

    def __init__(self, network: Network, device: Device, batch: int | None) -> None:
        circuit = Circuit(network)
        super().__init__(circuit, device, batch)
        store, trials, self._dt_ms = self.store, self.trials, network.dt_ms or 0
        self._packer = packer = Packer(circuit, store)
        self._plastic, self._graded = plastic, graded = (
            PlasticTables(circuit, store, trials),
            GradedTables(circuit, store),
        )
        self._kinds, synapse_kinds = self._find_kinds()
        rows = tables.FIRST_FIELD + max((each.shape.width for each in self._kinds.neurons), default=0)
        inputs = max([1, *(each.shape.inputs for each in self._kinds.neurons)])

        what = f"{trials:,} trials of {circuit.sources:,} neurons and input lines, with {circuit.synapses:,} synapses,"
        needed = 8 * (circuit.synapses - plastic.count) + plastic.needed_bytes() + 4 * trials * rows * circuit.sources
        store.require(needed, what)
        delays = packer.delays(packer.static), packer.delays(plastic.models), packer.delays(graded.projections)
        needs = layout.Needs(rows, inputs, *delays, len(plastic.models), len(graded.strictest), graded.signals)
        self.tiling = tiling = layout.choose(circuit, needs, trials, device)
        index = tiling.segments(tiling.layout.static) + tiling.segments(tiling.layout.plastic)
        per_trial = int(tiling.layout.tiles) * (tiling.ring_size + tiling.slots) + 4 * tiling.cells
        store.require(needed + 4 * index + 8 * trials * per_trial, what)

        self._values = store.zeros((trials, rows, tiling.cells), np.float32)
        self._rings = store.zeros((trials, int(tiling.layout.tiles), tiling.ring_size + tiling.ring_gap), np.int64)
        self._history = SpikeHistory(tiling, trials, circuit.synapses, store)
        self._poisson = PoissonTables(circuit, store, tiling.cells, batch)
        plastic.pack(packer, tiling, synapse_kinds)
        graded.allocate(tiling, needs.graded, trials, self.models)
        self._clock, self._failure = self.status[:1], self.status[1:]
        parts = self._kinds, tiling, self._history, self.status, trials, circuit.neurons
        self._loop = loops.CpuLoop(*parts) if store.gpu is None else loops.GpuLoop(*parts, store)
        self._refill_step: int | None = None  # where the rings are empty although spikes are in flight
        self._changes: Changes = {}  # the plain weights and the synapses' parameters that were set
        # The quanta and the weights with which the static and the graded synapses were packed.
        self._packed_with: tuple[dict[str, float], dict[Projection, Any]] = {"": 0}, {}

    @property
    def tables(self) -> Tables:
        history, (static, graded) = self._history, self._packed
        spikes = history.entries, history.lists, history.crowded, history.tile_clocks
        state = State(self._values, self._rings, *spikes, self._clock, self._failure)
        return Tables(self.tiling.layout, static, self._plastic.tables, graded, self._poisson.tables, state)

    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> Currents:
        for name in filter(self._poisson.is_poisson, self.circuit.lines if inputs.sources.size else ()):
            span = self.circuit.lines[name]
            if ((span.start <= inputs.sources) & (inputs.sources < span.stop)).any():
                raise ValueError(f"inputs[{name!r}]: that input has a rate_hz, and draws its own spikes")
        return Currents(currents, self.circuit, self.models, self.tiling.cells, self.batch, steps)

    def worst_step_work(self) -> int:
        return super().worst_step_work() + 8 * self.trials * self._plastic.count

    def processors_used(self) -> int:
        return min(self.store.device.processors, self.trials * int(self.tiling.layout.tiles))

    def probes(self, owner: str | Projection, variable: str, indices: np.ndarray) -> Probes:
        if isinstance(owner, Projection) and owner.plasticity is None:
            return super().probes(owner, variable, indices)
        model = self.models[owner] if isinstance(owner, str) else self._plastic.models[owner]
        limits.named(variable, model.states, f"state variable of {model.name}")
        offsets = np.arange(model.dtype.itemsize // 4)
        if isinstance(owner, str):
            cells, row = indices + self.circuit.populations[owner].start, tables.FIRST_FIELD + model.words[variable]
            rows = np.tile(row + offsets, indices.size)
        else:
            cells, first_words = self._plastic.locate(owner, variable, indices)
            rows = ~(first_words[:, None] + offsets).ravel()
        return Probes(cells.repeat(offsets.size), rows, model.dtype)

    def state(self, owner: str | Projection, variable: str) -> np.ndarray:
        if owner not in self._poisson.numbers:
            return super().state(owner, variable)
        rates = {"rate_hz": self._poisson.rates_hz[self._poisson.numbers[str(owner)]]}
        return self.by_trial(limits.named(variable, rates, "parameter of a Poisson source"))

    def set_state(self, owner: str | Projection, given: Mapping[str, Any]) -> None:
        if isinstance(owner, Projection):
            self._set_synapses(owner, given)
        elif owner in self._poisson.numbers:
            self._poisson.change(owner, given)
        else:
            super().set_state(owner, given)

    def synapse_state(self, projection: Projection, variable: str) -> np.ndarray:
        given = projection.values | self._changes.get(projection, {})
        value = limits.named(variable, given, f"state variable or parameter of {projection.label}")
        if (model := self._plastic.models.get(projection)) is not None and variable in model.states:
            return self._plastic.read(projection, variable)
        found = synapse_values.piece(value, slice(0, len(projection))).astype(
            np.float32 if variable == WEIGHT else float
        )
        return np.broadcast_to(found, (*found.shape[:-1], len(projection)))

    def drawn_spikes(self, name: str, steps: range) -> np.ndarray | None:
        return self._poisson.spikes(name, self.trials, steps) if self._poisson.is_poisson(name) else None

    def saved_state(self) -> SavedState:
        saved, synapses = super().saved_state(), dict(self._changes)
        for each, model in self._plastic.models.items():
            states = {name: self._plastic.read(each, name) for name in (*model.states, LAST_EVENT)}
            synapses[each] = synapses.get(each, {}) | states
        signals = self._graded.read(saved.step)
        return saved._replace(rates_hz=list(self._poisson.rates_hz), synapses=synapses, signals=signals)

    def _find_kinds(self) -> tuple[Kinds, dict[Projection, int]]:
        """Sets `models`. Kinds are sorted by name, so that networks of the same models share their compiled loop."""
        populations = self.circuit.network.populations
        described = {cls: models.describe(cls) for cls in dict.fromkeys(each.model for each in populations.values())}
        pairs = {each: (model, populations[each.post].model) for each, model in self._plastic.models.items()}
        reads = {(model, target): model.reads_of(described[target]) for model, target in dict.fromkeys(pairs.values())}
        for (_, target), names in reads.items():
            described[target] = described[target].also_read(names)
        self.models = {name: described[each.model] for name, each in populations.items()}
        neurons, of_pair = sorted(described.values(), key=lambda each: each.name), {}
        for (model, target), names in reads.items():
            post = tuple((name, described[target].words[name]) for name in names)
            of_pair[model, target] = SynapseKind(model, post, described[target].dtype if post else np.dtype(np.float32))
        synapses = sorted(dict.fromkeys(of_pair.values()), key=lambda each: each.model.name)
        stretches: list[list[int]] = []
        for name, span in self.circuit.populations.items():
            kind = neurons.index(self.models[name])
            if stretches and stretches[-1][2] == kind:
                stretches[-1][1] = span.stop
            elif span.start < span.stop:
                stretches.append([span.start, span.stop, kind])
        kinds = Kinds(neurons, synapses, np.array(stretches, np.int64).reshape(-1, 3))
        return kinds, {each: synapses.index(of_pair[pair]) for each, pair in pairs.items()}

    def _read(self, population: str, variable: str) -> np.ndarray:
        model, span = self.models[population], self.circuit.populations[population]
        row = tables.FIRST_FIELD + model.words[variable]
        halves = [self.store.read(self._values[:, row + each, span]) for each in range(model.dtype.itemsize // 4)]
        return words.joined(np.stack(halves, axis=-1), model.dtype)

    def _assign(self, population: str, new: dict[str, np.ndarray]) -> None:
        model, parameters = (
            self.models[population],
            {k: new.get(k, old) for k, old in self._parameters[population].items()},
        )
        if new.keys() & parameters.keys():
            new = new | self._prepared(population, parameters)
            values.check_sensible(model.cls, parameters, self._dt_ms)
            values.check_rounding(model, repr(population), new)
        self._graded.check(population, new)
        table = self.store.read(self._values).copy()
        self._fill(table, population, new)
        self._write_values(table)
        self._graded.set_signals(self.progress()[0], population, new)
        self._parameters[population] = parameters

    def _set_synapses(self, projection: Projection, given: Mapping[str, Any]) -> None:
        model, size, stream = self._plastic.models.get(projection), len(projection), self.circuit.network.seed
        known = projection.values | self._changes.get(projection, {})
        if strangers := [name for name in given if name not in known]:
            raise TypeError(f"{projection.label} has no {strangers[0]!r} to set; it has {', '.join(known)}")
        new, shape = {}, (size,) if self.batch is None else (self.batch, size)
        for name, value in given.items():
            label = f"{name} of {projection.label}"
            drawn = values.drawn(label, value, size, stream, self.progress()[0], *projection.place)
            new[name] = values.by_trial(label, values.reals(label, drawn), shape, "synapse")
        if model is None:
            if any(each.ndim == 2 and (each != each[0]).any() for each in new.values()):
                raise ValueError(f"the trials share the weights of {projection.label}, unless it has a synapse model")
            new = {name: np.atleast_2d(each)[0].astype(np.float32) for name, each in new.items()}
        else:
            if new.keys() & model.parameters.keys() and hasattr(model.cls, "_check_parameters"):
                known |= {WEIGHT: self._plastic.read(projection, WEIGHT)}
            synapse_values.check_sensible(model, projection.label, known | new, size, self._dt_ms)
        kept = {name: each for name, each in new.items() if model is None or name in model.parameters}
        if kept:
            changes = self._changes | {projection: self._changes.get(projection, {}) | kept}
            chosen = scales.choose(self.circuit, self._plastic.models, changes)
            if model is not None:
                self._plastic.write_parameters({projection: known | new})
            if self._rescale(chosen, changes):
                table = self.store.read(self._values).copy()
                self._fill_quanta(table, chosen.quanta)
                self._write_values(table)
                # The spikes in flight are delivered again, so that they arrive with the new weights.
                self.store.clear(self._rings)
                self._refill_step = self.progress()[0]
        if model is not None:
            self._plastic.write_states(projection, {name: each for name, each in new.items() if name not in kept})

    def _rescale(self, chosen: scales.Scales, changes: Changes) -> bool:
        """Says whether the static and the graded synapses had to be packed again."""
        plain = *self._packer.static, *self._graded.projections
        weights = {each: changes.get(each, {}).get(WEIGHT, each.given_weights) for each in plain}
        self._changes, (old_quanta, old_weights) = changes, self._packed_with
        self._plastic.rescale(chosen)
        if chosen.quanta == old_quanta and all(weights[each] is old for each, old in old_weights.items()):
            return False
        static = self._packer.pack_static(self.tiling, chosen.quanta, weights)
        self._packed = static, self._graded.pack(self._packer, self.tiling, chosen.quanta, weights)
        self._poisson.rescale(chosen.quanta)
        self._packed_with = chosen.quanta, weights
        self.store.finish_building(self.circuit.synapses)
        return True

    def _restore(self, saved: SavedState) -> None:
        changes: Changes = {}
        for each, given in saved.synapses.items():
            kept = self._plastic.models[each].parameters if each.plasticity is not None else given
            changes[each] = {name: value for name, value in given.items() if name in kept}
        chosen = scales.choose(self.circuit, self._plastic.models, changes)
        self._rescale(chosen, changes)
        table = np.zeros(self._values.shape, np.float32)
        table[:, tables.KIND] = tables.UNUSED
        table[:, tables.KIND, self.circuit.neurons : self.circuit.sources] = tables.LINE
        self._fill_quanta(table, chosen.quanta)
        for name, span in self.circuit.populations.items():
            model = self.models[name]
            table[:, tables.KIND, span] = self._kinds.neurons.index(model)
            keys = words.noise_keys(model, self.circuit.network.seed, [name], slice(0, span.stop - span.start))
            self._fill(table, name, saved.values[name] | self._prepared(name, self._parameters[name]) | keys)
            if saved.signals is None:
                self._graded.check(name, saved.values[name])
                self._graded.set_signals(0, name, saved.values[name])
        if saved.signals is not None:
            self._graded.write(saved.step, saved.signals)
        self._write_values(table)
        self.store.clear(self._rings)
        self._history.write(saved.step, saved.spikes)
        self._refill_step = saved.step if saved.spikes.size else None
        self._poisson.set_rates(saved.rates_hz)
        self._plastic.restore(saved.synapses)

    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        steps, wanted = self._loop.most_steps(run.wanted, run.currents.most_steps(most)), run.wanted
        inputs = run.inputs.indexed(step, step + steps, self.trials)
        given = *inputs, run.currents.columns, run.currents.table(step, steps), wanted.probe_rows
        refill = int(self.tiling.layout.static.window) - 1 if step == self._refill_step else 0
        numbers = np.int64(step), np.int32(steps), np.int32(refill), np.bool_(run.learns)
        probed = np.int32(wanted.every), np.int32((-step - 1) % wanted.every)
        return self._loop.advance(Chunk._make([*numbers, *probed, *given]), wanted, lambda: self.tables)

    def _error(self, failure: int) -> NeuronError:
        row, suspect = divmod(failure, int(self.tiling.layout.suspects))
        if suspect < self.tiling.cells:
            return DivergenceError(*self._locate_failure(failure, int(self.tiling.layout.suspects)))
        plastic = [(kind, each) for each in self._plastic.models for kind in (DivergenceError, LimitError)]
        graded = [(LimitError, each) for each in self._graded.strictest.values()]
        (kind, projection), (step, trial) = (plastic + graded)[suspect - self.tiling.cells], divmod(row, self.trials)
        name = projection.name or f"{projection.pre} -> {projection.post}"
        return kind(name, None, step, None if self.batch is None else trial)

    def _prepared(self, population: str, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return values.prepared(self.models[population], repr(population), parameters, self._dt_ms)

    def _write_values(self, table: np.ndarray) -> None:
        self.store.write(self._values, table)
        self._loop.note_values(table)

    def _fill_quanta(self, table: np.ndarray, quanta: Mapping[str, float]) -> None:
        for name, span in self.circuit.populations.items():
            table[:, tables.QUANTUM, span] = quanta[name]

    def _fill(self, table: np.ndarray, population: str, given: Mapping[str, np.ndarray]) -> None:
        model, span = self.models[population], self.circuit.populations[population]
        for name in given.keys() & model.words.keys():
            dtype, row = np.uint64 if name in model.noises else model.dtype, tables.FIRST_FIELD + model.words[name]
            split = words.split(synapse_values.shrunk(given[name]), dtype).swapaxes(1, 2)
            table.view(np.uint32)[:, row : row + split.shape[1], span] = split

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        return self._history.read(step)
