"""Running a network."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike
from workbench._threads import uninterrupted
from workbench.device import Device, DeviceLike, resolve
from workbench.spiking import _checkpoint
from workbench.spiking import _limits as limits
from workbench.spiking._engine.activity import ActivityTimes
from workbench.spiking._engine.base import Engine, Outcome, Wanted
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._inputs import InputQueue
from workbench.spiking.exactness import Bounds, ExactnessError
from workbench.spiking.network import Network
from workbench.spiking.recording import Recording, Selection

# A run goes in stretches of about this long, between which Ctrl-C gets through.
_STRETCH_S = 0.15
_FIRST_STRETCH_STEPS = 64
_STRETCH_VALUES = 1 << 21  # bounds the per-step tables of a stretch: its traces, spike totals and input index
# Fewer provably safe steps than this are not worth a stretch of their own.
_FEWEST_UNGUARDED_STEPS = 64


class Simulator:
    """The state of a network, or of a `batch` of independent trials of it, on one device.

    Later changes to the network do not reach the simulator.
    """

    def __init__(self, network: Network, device: DeviceLike = "auto", *, batch: int | None = None) -> None:
        if not isinstance(network, Network):
            raise TypeError(f"network must be a spiking.Network, got {type(network).__name__}")
        self._batch = None if batch is None else checks.integer("batch", batch, 1, limits.MAX_INDEX)
        self._circuit = Circuit(network)
        self._engine = _make_engine(self._circuit, self._batch or 1, resolve(device))
        self._bounds = Bounds(self._circuit, self._engine.total_weights)
        self._stretch_steps = _FIRST_STRETCH_STEPS
        # The largest |potential| that the guard's bounds start from, or None if it must be looked up.
        self._peak: int | None = None
        self.reset()

    @property
    def device(self) -> Device:
        return self._engine.device

    @property
    def batch(self) -> int | None:
        return self._batch

    @property
    def step(self) -> int:
        """The number of steps done, which is the number of the next."""
        clock, failure = self._engine.status()
        return clock if failure is None else self._error(failure).step

    def __repr__(self) -> str:
        batch = "" if self._batch is None else f", batch of {self._batch:,}"
        return f"<Simulator at step {self.step:,} on {self.device}{batch}>"

    def run(
        self,
        steps: int,
        inputs: Mapping[str, Any] | None = None,
        *,
        record: str | Mapping[str, str] | None = "spikes",
        potentials: Mapping[str, Any] | None = None,
    ) -> Recording:
        """Take `steps` more steps.

        `inputs` maps an input's name to rows of [step, line], or of [trial, step, line] in a batch, where steps count
        from the simulator's start. `record` is "spikes", "counts" or None, or a dict of those by population.
        `potentials` maps a population to the neurons whose potential is kept after every step.

        Ctrl-C stops at a whole step, and the `KeyboardInterrupt` carries the run so far as its `recording`.
        """
        engine, circuit, first = self._engine, self._circuit, self._sound_step()
        end = first + checks.integer("steps", steps, 0, limits.MAX_STEP - first)
        selection = Selection(circuit, record, potentials)
        given = InputQueue.of(circuit, self._batch, range(first, end), {} if inputs is None else inputs)
        self._inputs = self._inputs_in_flight(first).then(given)

        counts = engine.zeros(engine.state.potential.shape if selection.counted else (0, 0), np.int32)
        wanted = Wanted(bool(selection.listed), counts, engine.upload(selection.probes))
        longest = max(1, _STRETCH_VALUES // (engine.trials * (1 + selection.probes.size)))
        outcomes: list[Outcome] = []
        step = first

        def recording() -> Recording:
            return Recording(selection, self._batch, range(first, step), outcomes, engine.download(counts))

        try:
            while step < end:
                with uninterrupted():
                    outcome = self._take_stretch(step, min(end - step, longest), wanted)
                    outcomes.append(selection.narrow(outcome))
                    step += outcome.steps
            return recording()
        except KeyboardInterrupt as interrupt:
            # One that did not come by SIGINT cannot be held back, and may have cut a stretch from its record.
            if engine.status() == (step, None):
                vars(interrupt)["recording"] = recording()
                interrupt.add_note(
                    f"The simulator is at step {step:,}. This exception's `recording` holds the run so far; "
                    "in a notebook, that is sys.last_value.recording"
                )
            raise

    def reset(self) -> None:
        """Go back to step 0 and the network's initial state, with no spike in flight."""
        potential, pre_impact, activity = map(
            self._circuit.parameter, ("potential", "pre_impact_potential", "activity_time")
        )
        self._restore(
            _checkpoint.Snapshot(0, potential, pre_impact, activity, np.empty((0, 3), np.int64), InputQueue.empty())
        )

    def potential(self, population: str) -> np.ndarray:
        """Each neuron's potential after the last step: [neuron], or [trial, neuron] in a batch."""
        return self._part(self._engine.download(self._engine.state.potential), population)

    def pre_impact_potential(self, population: str) -> np.ndarray:
        """The potential with which each neuron began the last step."""
        return self._part(self._engine.download(self._engine.state.pre_impact), population)

    def activity_time(self, population: str) -> np.ndarray:
        """KNP's countdown. A neuron's spikes are withheld while it is negative."""
        return self._part(self._activity.at(self.step), population)

    def set_state(
        self, population: str, *, potential: Any = None, pre_impact_potential: Any = None, activity_time: Any = None
    ) -> None:
        """Change a population's state between runs: to one value, or one for each neuron.

        In a batch the two potentials may also be [trial, neuron]; all trials share `activity_time`.
        """
        engine, span, step = self._engine, self._circuit.span(population), self._sound_step()
        given = {"potential": potential, "pre_impact_potential": pre_impact_potential, "activity_time": activity_time}
        new = {name: self._checked_state(name, value, span) for name, value in given.items() if value is not None}
        for name, array in (("potential", engine.state.potential), ("pre_impact_potential", engine.state.pre_impact)):
            if name in new:
                values = engine.download(array).copy()
                values[:, span] = new[name]
                self._peak = None
                engine.write(array, values)
        if "activity_time" in new:
            times = self._activity.at(step)
            times[span] = new["activity_time"]
            self._set_activity(ActivityTimes(times, step))

    def save(self, path: PathLike) -> None:
        """Write one file with the network, its state and the spikes in flight, for `resume`."""
        _checkpoint.write(path, self._circuit, self._batch, self._snapshot())

    @classmethod
    def resume(cls, path: PathLike, device: DeviceLike = "auto") -> "Simulator":
        """Go on exactly where `save` left off, on any device."""
        return cls._from_snapshot(*_checkpoint.read(path), device)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built anew, since copying the engine would part its arrays from their views."""
        return self._from_snapshot, (self._circuit.network, self._batch, self._snapshot(), self.device.name)

    @classmethod
    def _from_snapshot(
        cls, network: Network, batch: int | None, snapshot: _checkpoint.Snapshot, device: DeviceLike
    ) -> "Simulator":
        simulator = cls(network, device, batch=batch)
        simulator._restore(snapshot)
        return simulator

    def _snapshot(self) -> _checkpoint.Snapshot:
        engine, step = self._engine, self._sound_step()
        potentials = engine.download(engine.state.potential), engine.download(engine.state.pre_impact)
        flying = engine.recent_spikes(step), self._inputs_in_flight(step)
        return _checkpoint.Snapshot(step, *potentials, self._activity.at(step), *flying)

    def _restore(self, snapshot: _checkpoint.Snapshot) -> None:
        engine, state = self._engine, self._engine.state
        self._peak = int(np.abs(snapshot.potential).max())
        engine.write(state.potential, np.broadcast_to(snapshot.potential, state.potential.shape))
        engine.write(state.pre_impact, np.broadcast_to(snapshot.pre_impact, state.potential.shape))
        self._set_activity(ActivityTimes(snapshot.activity_time, snapshot.step))
        self._inputs = snapshot.inputs
        engine.restart(snapshot.step, snapshot.spikes)

    def _set_activity(self, activity: ActivityTimes) -> None:
        self._activity = activity
        self._engine.silence(activity.silent_until())

    def _inputs_in_flight(self, step: int) -> InputQueue:
        return self._inputs.between(step - self._circuit.longest_delay, step, self._engine.trials)

    def _take_stretch(self, step: int, most: int, wanted: Wanted) -> Outcome:
        started = time.perf_counter()
        length, guarded = self._choose_guard(min(most, self._stretch_steps))
        stretch = self._inputs.stretch(step, length, self._circuit.longest_delay, self._engine.trials)
        outcome = self._engine.advance(stretch, wanted, guarded=guarded)
        if guarded:
            self._sound_step()
        fitting = int(outcome.steps * _STRETCH_S / (time.perf_counter() - started))
        self._stretch_steps = max(1, min(fitting, 16 * outcome.steps + self._stretch_steps))
        return outcome

    def _choose_guard(self, steps: int) -> tuple[int, bool]:
        """How many of these steps to take next, and whether they need the guard."""
        peak = self._peak
        if peak is None:
            peak = int(np.abs(self._engine.download(self._engine.state.potential)).max())
        safe = self._bounds.safe_steps(peak, self._inputs.repeats)
        self._peak = None if self._bounds.drifts or not safe else peak
        return (steps, True) if safe < min(steps, _FEWEST_UNGUARDED_STEPS) else (min(steps, safe), False)

    def _sound_step(self) -> int:
        clock, failure = self._engine.status()
        if failure is not None:
            raise self._error(failure)
        return clock

    def _error(self, failure: int) -> ExactnessError:
        row, number = divmod(failure, self._circuit.neurons)
        step, trial = divmod(row, self._engine.trials)
        return ExactnessError(*self._circuit.locate(number), step, None if self._batch is None else trial)

    def _part(self, values: np.ndarray, population: str) -> np.ndarray:
        part = np.broadcast_to(values, self._engine.state.potential.shape)[:, self._circuit.span(population)]
        return (part[0] if self._batch is None else part).astype(np.int64)

    def _checked_state(self, name: str, value: Any, span: slice) -> np.ndarray:
        size, values = span.stop - span.start, limits.integers(name, value, limits.NEURON_RANGES[name])
        if values.shape != (self._batch, size):
            return limits.one_or_each(name, values, limits.NEURON_RANGES[name], size, "neuron")
        if name == "activity_time" and (values != values[0]).any():
            raise ValueError("activity_time must be the same in every trial")
        return values[0] if name == "activity_time" else values


def _make_engine(circuit: Circuit, trials: int, device: Device) -> Engine:
    if device.is_gpu:
        from workbench.spiking._engine.gpu import GpuEngine

        return GpuEngine(circuit, trials, device)
    from workbench.spiking._engine.cpu import CpuEngine

    return CpuEngine(circuit, trials, device)
