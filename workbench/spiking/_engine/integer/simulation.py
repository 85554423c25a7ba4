"""The state of a network of KNP's integer neurons on one device."""

from typing import Any, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking import _limits as limits
from workbench.spiking._engine.integer import layout, loops
from workbench.spiking._engine.integer.circuit import Bounds, IntegerCircuit
from workbench.spiking._engine.simulation import Outcome, Probes, Run, SavedState, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import Projection
from workbench.spiking.errors import ExactnessError
from workbench.spiking.network import Network
from workbench_kernels.spiking.integer.tables import Chunk, Neurons, State
from workbench_kernels.spiking.models import altai_lif

# Fewer provably safe steps than this are not worth a chunk of their own.
_FEWEST_UNGUARDED_STEPS = 64
_NUMBERS = Neurons._fields[:4]
_FOR_EVER = np.iinfo(np.int64).max


class ActivityTimes(NamedTuple):
    """KNP's `activity_time`. It depends only on the steps taken, so it is worked out when asked for."""

    values: np.ndarray  # as they were before the step `since`
    since: int

    def at(self, step: int) -> np.ndarray:
        """Each step moves a value one towards zero, and zero becomes the largest int64."""
        moves, room = step - self.since, self._moves_short_of_zero()
        counting = self.values - np.sign(self.values) * np.minimum(moves, room)
        return np.where(moves <= room, counting, _FOR_EVER - np.maximum(moves - 1 - room, 0))

    def silent_until(self) -> np.ndarray:
        """The first step whose spike gets out."""
        return np.where(
            self.values < 0, np.minimum(self._moves_short_of_zero(), _FOR_EVER - self.since) + self.since, 0
        )

    def _moves_short_of_zero(self) -> np.ndarray:
        return np.where(self.values < 0, ~self.values, np.maximum(self.values, 1) - 1)


class IntegerSimulation(Simulation):
    circuit: IntegerCircuit
    potential_name = "potential"

    def __init__(self, network: Network, device: Device, batch: int | None) -> None:
        circuit = IntegerCircuit(network)
        super().__init__(circuit, device, batch)
        store, trials, size, slots = self.store, self.trials, circuit.neurons, circuit.longest_delay + 2
        store.require(
            4 * (trials * size * (slots + 3) + circuit.synapses),
            f"{trials:,} trials of {size:,} neurons, with {circuit.synapses:,} synapses and delays up to {slots - 2},",
        )
        self.tiling = tiling = layout.choose(circuit, trials, device)
        synapses, self.total_weights = loops.pack(circuit, tiling, store)
        numbers = [store.zeros(size, limits.NEURON_RANGES[name].dtype) for name in _NUMBERS]
        self._neurons = Neurons._make([*numbers, store.zeros(size, np.uint8), store.zeros(size, np.int64)])
        self._state = State(
            potential=store.zeros((trials, size), np.int32),
            pre_impact=store.zeros((trials, size), np.int32),
            history=store.zeros((trials, slots, size), np.uint32),
            tally=store.zeros((trials, slots), np.uint64),
            clock=self.status[:1],
            failure=self.status[1:],
        )
        self._potentials = {"potential": self._state.potential, "pre_impact_potential": self._state.pre_impact}
        self.tables = loops.Tables(tiling.layout, synapses, self._neurons, self._state)
        parts = circuit, tiling, self.tables, self.status
        self._loop = loops.GpuLoop(*parts, store) if device.is_gpu else loops.CpuLoop(*parts)
        # The largest |potential| that the guard's bounds start from, or None if it must be looked up.
        self._peak: int | None = None

    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> None:
        if currents:
            raise ValueError("currents are added to a parameter I_e, and AltAILIF has none; set_state changes its leak")
        self._inputs = self._inputs_in_flight(steps.start).then(inputs)

    def processors_used(self) -> int:
        return min(self.store.device.processors, self.trials * int(self.tiling.layout.tiles))

    def probes(self, owner: str | Projection, variable: str, indices: np.ndarray) -> Probes:
        if isinstance(owner, Projection):
            return super().probes(owner, variable, indices)
        limits.named(variable, {"potential": 0}, "state variable of AltAILIF that can be recorded")
        return Probes(indices + self.circuit.populations[owner].start, np.zeros_like(indices), np.dtype(np.int32))

    def _read(self, population: str, variable: str) -> np.ndarray:
        span = self.circuit.populations[population]
        if variable in self._potentials:
            return self.store.read(self._potentials[variable][:, span])
        return ActivityTimes(self._activity.values[span], self._activity.since).at(self.progress()[0])

    def _assign(self, population: str, new: dict[str, np.ndarray]) -> None:
        span, step = self.circuit.populations[population], self.progress()[0]
        shared = {key: _same_in_all_trials(key, each) for key, each in new.items() if key not in self._potentials}
        for key in new.keys() & self._potentials.keys():
            values = self.store.read(self._potentials[key]).copy()
            values[:, span], self._peak = new[key], None
            self.store.write(self._potentials[key], values)
        if shared:
            times = self._activity.at(step)
            times[span] = shared.pop("activity_time", times[span])
            self._parameters[population] |= shared
            self._write_parameters(ActivityTimes(times, step))

    def _restore(self, saved: SavedState) -> None:
        circuit = self.circuit
        for key, array in self._potentials.items():
            self.store.write(array, circuit.joined(key, saved.values, self.trials))
        self._write_parameters(ActivityTimes(circuit.joined("activity_time", saved.values), saved.step))
        spikes = saved.spikes[saved.spikes[:, 1] >= saved.step - circuit.longest_delay]
        self._inputs = InputQueue.from_counted(spikes[spikes[:, 2] >= circuit.neurons], self.trials)
        self._set_spikes_in_flight(spikes[spikes[:, 2] < circuit.neurons])

    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        steps, guarded = self._choose_guard(self._loop.most_steps(run.wanted, most))
        inputs = self._inputs.indexed(step - self.circuit.longest_delay, step + steps, self.trials)
        return self._loop.advance(Chunk._make([np.int64(step), np.int32(steps), *inputs]), run.wanted, guarded=guarded)

    def _error(self, failure: int) -> ExactnessError:
        return ExactnessError(*self._locate_failure(failure, self.circuit.neurons))

    def _choose_guard(self, steps: int) -> tuple[int, bool]:
        """How many of these steps to take next, and whether they need the guard."""
        needed, repeats = min(steps, _FEWEST_UNGUARDED_STEPS), self._inputs.repeats
        if self._peak is None or self._bounds.safe_steps(self._peak, repeats) < steps:
            self._peak = int(np.abs(self.store.read(self._state.potential)).max())
        safe = self._bounds.safe_steps(self._peak, repeats)
        if safe < needed:
            self._peak = None
            return steps, True
        self._peak = self._bounds.peak_after(self._peak, repeats, min(steps, safe))
        return min(steps, safe), False

    def _parameter(self, name: str) -> np.ndarray:
        return self.circuit.joined(name, self._parameters)

    def _write_parameters(self, activity: ActivityTimes) -> None:
        self._activity, self._peak = activity, None
        self._bounds = Bounds(self.circuit, self.total_weights, self._parameter)
        until = activity.silent_until()
        flags = (until > 0) * np.uint8(altai_lif.MUTED)
        for name, bit in altai_lif.FLAG_BITS.items():
            flags |= self._parameter(name) * np.uint8(bit)
        for array, values in zip(self._neurons, [*map(self._parameter, _NUMBERS), flags, until], strict=True):
            self.store.write(array, values)

    def _inputs_in_flight(self, step: int) -> InputQueue:
        return self._inputs.between(step - self.circuit.longest_delay, step, self.trials)

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        history, lengths = self.store.read(self._state.history), self.store.read(self._state.tally).astype(np.uint32)
        steps = np.arange(max(0, step - self.circuit.longest_delay), step)
        slots = steps % history.shape[1]
        trial, age, place = np.nonzero(np.arange(lengths.max()) < lengths[:, slots, None])
        fired = np.column_stack([trial, steps[age], history[trial, slots[age], place], np.ones_like(trial)])
        return np.concatenate([fired, self._inputs_in_flight(step).counted(self.trials)])

    def _set_spikes_in_flight(self, spikes: np.ndarray) -> None:
        """The rows must not repeat."""
        trials, slots, size = self._state.history.shape
        lists = spikes[:, 0] * slots + spikes[:, 1] % slots
        lengths = np.bincount(lists, minlength=trials * slots).reshape(trials, slots)
        if lists.size:
            history = np.zeros((trials, slots, size), np.uint32)
            history[np.arange(size) < lengths[..., None]] = spikes[lists.argsort(), 2]
            self.store.write(self._state.history, history)
        self.store.write(self._state.tally, lengths)
        self._loop.forget_rings()


def _same_in_all_trials(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 2 and (values != values[0]).any():
        raise ValueError(f"{name} must be the same in every trial")
    return values[0] if values.ndim == 2 else values
