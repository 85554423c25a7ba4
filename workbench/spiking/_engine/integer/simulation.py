"""The state of a network of KNP's integer neurons on one device."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from workbench.device import Device
from workbench.spiking import _limits as limits
from workbench.spiking._engine.integer import layout, loops
from workbench.spiking._engine.integer.activity import ActivityTimes
from workbench.spiking._engine.integer.bounds import Bounds
from workbench.spiking._engine.integer.circuit import IntegerCircuit
from workbench.spiking._engine.simulation import Outcome, Run, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import Projection
from workbench.spiking.errors import ExactnessError
from workbench.spiking.network import Network
from workbench_kernels.spiking.integer.tables import Chunk, Neurons, State
from workbench_kernels.spiking.models import altai_lif

# Fewer provably safe steps than this are not worth a chunk of their own.
_FEWEST_UNGUARDED_STEPS = 64
_NUMBERS = Neurons._fields[:4]
_STATE = "potential", "pre_impact_potential", "activity_time"


class Snapshot(NamedTuple):
    """The state before `step`, with the neurons numbered as in `Circuit`."""

    step: int
    potential: np.ndarray  # [B, N], or [N] for all trials
    pre_impact: np.ndarray
    activity_time: np.ndarray  # [N]
    spikes: np.ndarray  # rows of [trial, step, neuron] that may still be in flight
    inputs: InputQueue
    changed: dict[str, np.ndarray]  # [N] for each parameter that `set_state` has changed


class IntegerSimulation(Simulation):
    circuit: IntegerCircuit
    potential_name = "potential"

    def __init__(self, network: Network, device: Device, batch: int | None) -> None:
        super().__init__(device, batch)
        self.circuit = circuit = IntegerCircuit(network)
        store, trials, size, slots = self.store, self.trials, circuit.neurons, circuit.longest_delay + 2
        store.require(
            4 * (trials * size * (slots + 3) + circuit.synapses),
            f"{trials:,} trials of {size:,} neurons, with {circuit.synapses:,} synapses and delays up to {slots - 2},",
        )
        self.plan = plan = layout.choose(circuit, trials, device)
        synapses, self.total_weights = loops.pack(circuit, plan, store)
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
        self.tables = loops.Tables(plan.layout, synapses, self._neurons, self._state)
        parts = circuit, plan, self.tables, self.status
        self._loop = loops.GpuLoop(*parts, store) if device.is_gpu else loops.CpuLoop(*parts)
        # The largest |potential| that the guard's bounds start from, or None if it must be looked up.
        self._peak: int | None = None

    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> None:
        if currents:
            raise ValueError("currents are added to a parameter I_e, and AltAILIF has none; set_state changes its leak")
        self._inputs = self._inputs_in_flight(steps.start).then(inputs)

    def processors_used(self) -> int:
        return min(self.store.device.processors, self.trials * int(self.plan.layout.tiles))

    def probe_row(self, population: str, variable: str) -> int:
        return limits.named(variable, {"potential": 0}, "state variable of AltAILIF that can be recorded")

    def reset(self) -> None:
        potential, pre_impact, activity = map(self.circuit.parameter, _STATE)
        self.restore(Snapshot(0, potential, pre_impact, activity, np.empty((0, 3), np.int64), InputQueue.empty(), {}))

    def state(self, population: str, variable: str | None) -> np.ndarray:
        span, name = self.circuit.span(population), variable or "potential"
        limits.named(name, limits.NEURON_RANGES, "state variable or parameter of AltAILIF")
        if name == "activity_time":
            values = self._activity.at(self.progress()[0])
        elif name in _STATE:
            values = self.store.read(self._state.potential if name == "potential" else self._state.pre_impact)
        else:
            values = self._parameter(name)
        return self.by_trial(values[..., span], np.int64)

    def set_state(self, name: str, given: Mapping[str, Any]) -> None:
        span, step = self.circuit.span(name), self.progress()[0]
        if unknown := [key for key in given if key not in limits.NEURON_RANGES]:
            raise TypeError(f"AltAILIF has no {unknown[0]!r}; it has {', '.join(limits.NEURON_RANGES)}")
        new = {key: self._checked(key, value, span.stop - span.start) for key, value in given.items()}
        for key, array in (("potential", self._state.potential), ("pre_impact_potential", self._state.pre_impact)):
            if key in new:
                values = self.store.read(array).copy()
                values[:, span], self._peak = new.pop(key), None
                self.store.write(array, values)
        if new:
            times, changed = self._activity.at(step), dict(self._changed)
            times[span] = new.pop("activity_time", times[span])
            for key, value in new.items():
                changed[key] = self._parameter(key).copy()
                changed[key][span] = value
            self._set_parameters(changed, ActivityTimes(times, step))

    def synapses(self, number: int) -> dict[str, np.ndarray]:
        each = cast(Projection, self.circuit.network.projections[number])
        weights = np.where(each.inhibitory, -each.weights, each.weights)
        return {"source": each.sources, "target": each.targets, "weight": weights, "delay": each.delays}

    def snapshot(self) -> Snapshot:
        step = self.progress()[0]
        potentials = (self.store.read(each).copy() for each in (self._state.potential, self._state.pre_impact))
        flying = self._spikes_in_flight(step), self._inputs_in_flight(step)
        return Snapshot._make([step, *potentials, self._activity.at(step), *flying, self._changed])

    def restore(self, snapshot: Snapshot) -> None:
        self.store.write(self._state.potential, snapshot.potential)
        self.store.write(self._state.pre_impact, snapshot.pre_impact)
        self._set_parameters(snapshot.changed, ActivityTimes(snapshot.activity_time, snapshot.step))
        self._inputs = snapshot.inputs
        self._set_spikes_in_flight(snapshot.spikes)
        self.set_step(snapshot.step)

    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        steps, guarded = self._choose_guard(self._loop.most_steps(run.wanted, most))
        inputs = self._inputs.indexed(step - self.circuit.longest_delay, step + steps, self.trials)
        return self._loop.advance(Chunk._make([np.int64(step), np.int32(steps), *inputs]), run.wanted, guarded=guarded)

    def _failure(self, failure: int) -> tuple[int, Exception]:
        row, number = divmod(failure, self.circuit.neurons)
        step, trial = divmod(row, self.trials)
        return step, ExactnessError(*self.circuit.locate(number), step, None if self.batch is None else trial)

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
        return self._changed[name] if name in self._changed else self.circuit.parameter(name)

    def _set_parameters(self, changed: dict[str, np.ndarray], activity: ActivityTimes) -> None:
        self._changed, self._activity, self._peak = changed, activity, None
        self._bounds = Bounds(self.circuit, self.total_weights, self._parameter)
        until = activity.silent_until()
        flags = (until > 0) * np.uint8(altai_lif.MUTED)
        for name, bit in altai_lif.FLAG_BITS.items():
            flags |= self._parameter(name) * np.uint8(bit)
        for array, values in zip(self._neurons, [*map(self._parameter, _NUMBERS), flags, until], strict=True):
            self.store.write(array, values)

    def _checked(self, name: str, value: Any, size: int) -> np.ndarray:
        values = limits.integers(name, value, limits.NEURON_RANGES[name])
        if values.shape != (self.batch, size):
            return limits.spread(name, values, size, "neuron")
        if name.endswith("potential"):
            return values
        if (values != values[0]).any():
            raise ValueError(f"{name} must be the same in every trial")
        return values[0]

    def _inputs_in_flight(self, step: int) -> InputQueue:
        return self._inputs.between(step - self.circuit.longest_delay, step, self.trials)

    def _spikes_in_flight(self, step: int) -> np.ndarray:
        history, lengths = self.store.read(self._state.history), self.store.read(self._state.tally).astype(np.uint32)
        steps = np.arange(max(0, step - self.circuit.longest_delay), step)
        slots = steps % history.shape[1]
        trial, age, place = np.nonzero(np.arange(lengths.max()) < lengths[:, slots, None])
        return np.column_stack([trial, steps[age], history[trial, slots[age], place]])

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
