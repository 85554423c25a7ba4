"""Running a network."""

import copy
import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve
from workbench.spiking import _limits as limits
from workbench.spiking._engine import checkpoint
from workbench.spiking._engine.floating.simulation import FloatSimulation
from workbench.spiking._engine.integer.simulation import IntegerSimulation
from workbench.spiking._engine.selection import Selection
from workbench.spiking._engine.simulation import Outcome, Run, SavedState, Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking.network import Network
from workbench.spiking.recording import Recording
from workbench_kernels.interrupts import uninterrupted
from workbench_kernels.spiking.model import WEIGHT, declarations

if TYPE_CHECKING:
    import pandas as pd

Method = TypeVar("Method", bound=Callable[..., Any])

# A run goes in chunks of about this long, between which Ctrl-C gets through.
_CHUNK_S = 0.15
_FIRST_CHUNK_STEPS = 64
_CHUNK_VALUES = 1 << 21  # bounds the per-step tables of a chunk: its traces, spike totals and input index
# A GPU that drives a display ends any launch after 2 s. This is a low guess at what a multiprocessor does in one.
_EVENTS_IN_A_SECOND = 50_000_000
# Of the host's memory. Reading a recording copies it, and a process that fills memory is killed without an exception.
_RECORDING_SHARE = 0.5


def _one_thread_at_a_time(method: Method) -> Method:
    @functools.wraps(method)
    def locked(self: "Simulator", /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **keywords)

    return cast(Method, locked)


class Simulator:
    """The state of a `network`, or of a `batch` of independent trials of it, on one `device`.

    Later changes to the network do not reach the simulator. Threads that share a simulator take turns.

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.population("p", 3, model=spiking.LIF, I_e=[0, 400, 800])
    >>> sim = spiking.Simulator(net)
    >>> sim.run(1000).counts("p").tolist()
    [0, 3, 12]
    >>> sim.step
    1000
    """

    @short_traceback
    def __init__(self, network: Network, device: DeviceLike = "auto", *, batch: int | None = None) -> None:
        if not isinstance(network, Network):
            raise TypeError(f"network must be a spiking.Network, got {type(network).__name__}")
        batch = None if batch is None else checks.integer("batch", batch, 1, limits.MAX_INDEX)
        kind = IntegerSimulation if network._is_integer else FloatSimulation
        self._simulation: Simulation = kind(network, resolve(device), batch)
        self._lock = threading.RLock()
        self._most_recorded_bytes = _RECORDING_SHARE * resolve("cpu").memory_bytes
        self._chunk_steps, self._most_chunk_steps = _FIRST_CHUNK_STEPS, limits.MAX_INDEX
        if self._simulation.store.has_watchdog():
            # The last chunk's speed says nothing of a network that is about to turn busy.
            events = _EVENTS_IN_A_SECOND * self._simulation.processors_used()
            self._most_chunk_steps = max(1, events // self._simulation.worst_step_work())
        self.reset()

    @property
    def device(self) -> Device:
        """Where the simulation runs."""
        return self._simulation.store.device

    @property
    def batch(self) -> int | None:
        """The number of trials, or None if there is no batch."""
        return self._simulation.batch

    @property
    def network(self) -> Network:
        """A copy of the network as it was when the simulator was made."""
        return copy.copy(self._simulation.circuit.network)

    @property
    def step(self) -> int:
        """The number of steps done, which is the number of the next."""
        with self._lock:
            return self._simulation.progress()[0]

    def __repr__(self) -> str:
        batch = "" if self.batch is None else f", batch of {self.batch:,}"
        return f"<Simulator at step {self.step:,} on {self.device}{batch}>"

    @short_traceback
    @_one_thread_at_a_time
    def run(
        self,
        steps: int,
        inputs: Mapping[str, Any] | None = None,
        *,
        record: str | Mapping[str, str] | None = "spikes",
        potentials: Mapping[str, Any] | None = None,
        states: Mapping[str, Mapping[str, Any]] | None = None,
        currents: Mapping[str, Any] | None = None,
        learn: bool = True,
        every: int = 1,
    ) -> Recording:
        """Take `steps` more steps.

        Ctrl-C stops at a whole step, and the `KeyboardInterrupt` carries the run so far as its `recording`. So does the
        `MemoryError` of a recording that outgrows memory.

        Args:
            inputs: For each input's name, rows of [step, line], or of [trial, step, line] in a batch. Steps count from
                the simulator's start.
            record: "spikes", "counts" or None for all populations, or a dict of those by population or input.
            potentials: For each population, the neurons whose potential is kept after every step.
            states: The same for any state variable, as in `{"e": {"w": [0, 1]}}`. A projection's name gives
                the variables of its synapses, which are numbered in the order given to `connect`.
            currents: For each population, what is added to `I_e` in each step of this run: an array [step] or
                [step, neuron], or in a batch also [trial, step, neuron].
            learn: With False, plastic weights stay as they are. The synapses' other variables still change.
            every: Potentials and states are kept only after each step k for which k + 1 is a multiple of this.
        """
        simulation, first = self._simulation, self._sound_step()
        span = range(first, first + checks.integer("steps", steps, 0, limits.MAX_STEP - first))
        selection = Selection(simulation, record, potentials, states, every)
        queue = InputQueue.of(simulation.circuit, self.batch, span, {} if inputs is None else inputs)
        learns = checks.flag("learn", learn)
        self._check_room(4 * len(span) // selection.every * simulation.trials * selection.wanted.probes.size)
        run = Run(span, queue, selection.wanted, simulation.begin(span, queue, currents), learns)
        every_step = 1 + selection.wanted.probes.size // selection.wanted.every
        longest = max(1, _CHUNK_VALUES // (simulation.trials * every_step))
        outcomes: list[Outcome] = []
        recorded_bytes = 0
        step, counts = first, np.zeros((simulation.trials if selection.counted else 0, selection.neurons), np.int32)

        def recording() -> Recording:
            done = range(first, step)
            return Recording(
                selection, self.batch, done, outcomes, counts, selection.input_spikes(simulation, inputs, done)
            )

        try:
            while step < span.stop:
                self._check_room(recorded_bytes)
                with uninterrupted():
                    outcome = self._take_chunk(run, step, min(span.stop - step, longest))
                    kept = selection.narrowed(outcome, step)
                    counts = outcome.counts if step == first else np.add(counts, outcome.counts, dtype=np.int64)
                    outcomes.append(kept)
                    recorded_bytes += kept.totals.nbytes + kept.neurons.nbytes + kept.traces.nbytes
                    step += outcome.steps
            return recording()
        except (KeyboardInterrupt, MemoryError) as error:
            # An interrupt that did not come by SIGINT, or a failed copy, may have cut the last chunk from its record.
            vars(error)["recording"] = recording()
            error.add_note(
                f"The simulator is at step {simulation.progress()[0]:,}. This exception's `recording` holds the run up "
                f"to step {step:,}; in a notebook, that is sys.last_value.recording"
            )
            raise

    @_one_thread_at_a_time
    def reset(self) -> None:
        """Go back to step 0 and the network's own state, parameters and weights, with no spike in flight."""
        with uninterrupted():
            self._simulation.reset()

    @_one_thread_at_a_time
    def state(self, population: str, variable: str) -> np.ndarray:
        """A population's state `variable`, or a parameter, as it is now: [neuron], or [trial, neuron] in a batch.

        A projection's name gives those of its synapses.
        """
        return self._simulation.state(self._simulation.circuit.network._owner(population, [variable]), variable)

    @_one_thread_at_a_time
    def potential(self, population: str) -> np.ndarray:
        """Each neuron's potential in a `population` after the last step: [neuron], or [trial, neuron] in a batch."""
        return self._simulation.state(population, self._simulation.potential_name)

    def pre_impact_potential(self, population: str) -> np.ndarray:
        """The potential with which each AltAILIF neuron of a `population` began the last step."""
        return self.state(population, "pre_impact_potential")

    def activity_time(self, population: str) -> np.ndarray:
        """KNP's countdown for each AltAILIF neuron of a `population`. Spikes are withheld while it is negative."""
        return self.state(population, "activity_time")

    @_one_thread_at_a_time
    def set_state(self, population: str, **values: Any) -> None:
        """Change a `population`'s state variables or parameters between runs. Nothing is compiled again.

        Each value is one number, one for each neuron, or a distribution. A batch also takes [trial, neuron], or
        [trial, 1] to sweep a parameter. AltAILIF takes no distribution, and only its two potentials may differ between
        trials. A Poisson input or a named background takes `rate_hz`.

        A projection's name or number takes `weight`, and the parameters and state variables of its model, for each
        synapse in the order given to `connect`. Spikes in flight arrive with the new weights.
        """
        self._sound_step()
        with uninterrupted():
            self._simulation.set_state(self._simulation.circuit.network._owner(population, values), values)

    @_one_thread_at_a_time
    def synapses(self, projection: str | int) -> "pd.DataFrame":
        """The `source`, `target`, `weight` and `delay` (in steps) of each synapse, in the order given to `connect`.

        `projection` is its name, or its number in `network.projections`. Weights are signed, and are the learned ones.
        A synapse model adds a column for each other state variable, as the synapse's last event left it, and in a
        batch it has these rows for each `trial`.
        """
        import pandas as pd

        chosen = self._simulation.circuit.network._projection(projection)
        sources, targets = chosen.pairs.listed()
        names = [WEIGHT] if chosen.plasticity is None else declarations(type(chosen.plasticity)).states
        states = {name: self._simulation.synapse_state(chosen, name) for name in names}
        columns = {"source": sources, "target": targets, WEIGHT: states[WEIGHT], "delay": chosen.delays} | states
        shape = states[WEIGHT].shape
        if self.batch is not None and len(shape) == 2:
            columns = {"trial": np.arange(self.batch)[:, None]} | columns
        kinds = {name: each.dtype if each.dtype.kind == "f" else np.int64 for name, each in columns.items()}
        flat = {name: np.broadcast_to(each, shape).astype(kinds[name]).ravel() for name, each in columns.items()}
        return pd.DataFrame(flat, copy=False)

    @_one_thread_at_a_time
    def save(self, path: PathLike) -> None:
        """Write one file at `path` with the network, its state, what it has learned and the spikes in flight."""
        self._sound_step()
        checkpoint.write(path, self._simulation)

    @classmethod
    @short_traceback
    def resume(cls, path: PathLike, device: DeviceLike = "auto", *, models: Iterable[type] = ()) -> "Simulator":
        """Go on exactly where `save` left off, on any `device`.

        The file at `path` holds no code, so pass as `models` any neuron and synapse models of your own that it uses.
        One that responds otherwise than it did at the save is refused.
        """
        return cls._from_saved(*checkpoint.read(path, models), device)

    @_one_thread_at_a_time
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is built anew, since copying the engine would part its arrays from their views."""
        self._sound_step()
        return self._from_saved, (self.network, self.batch, self._simulation.saved_state(), self.device.name)

    @classmethod
    def _from_saved(cls, network: Network, batch: int | None, saved: SavedState, device: DeviceLike) -> "Simulator":
        simulator = cls(network, device, batch=batch)
        simulator._simulation.restore(saved)
        return simulator

    def _check_room(self, recorded_bytes: int) -> None:
        if recorded_bytes > self._most_recorded_bytes > 0:
            raise MemoryError(
                f"the recording needs {recorded_bytes / 2**30:,.1f} GiB, and the limit is half of this machine's "
                f"memory, {self._most_recorded_bytes / 2**30:,.1f}. Record less, or take fewer steps in each run"
            )

    def _take_chunk(self, run: Run, step: int, most: int) -> Outcome:
        started = time.perf_counter()
        outcome = self._simulation.take(run, step, min(most, self._chunk_steps, self._most_chunk_steps))
        self._sound_step()
        fitting = int(outcome.steps * _CHUNK_S / (time.perf_counter() - started))
        self._chunk_steps = max(1, min(fitting, 16 * outcome.steps + self._chunk_steps))
        return outcome

    def _sound_step(self) -> int:
        step, error = self._simulation.progress()
        if error is not None:
            raise error
        return step
