"""What the engine for integer neurons and that for other models share, and what each must supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.launch import CompileError
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.store import Store
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import Projection
from workbench.spiking.errors import NeuronError
from workbench_kernels.interrupts import Stopped
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.record import NO_FAILURE

LAST_EVENT = "last event"  # of a plastic synapse, as a step modulo 2^32. No variable can have this name.

# For some projections, values that differ from the network's own: [M] or [B, M], by the name of the variable.
Changes = dict[Projection, dict[str, Any]]


class Wanted(NamedTuple):
    """What a run records."""

    spikes: bool
    counts: bool
    probes: np.ndarray  # the neurons whose state is kept, or that of a synapse onto them
    probe_rows: np.ndarray  # and which word that is
    every: int = 1  # in one of so many steps


class Probes(NamedTuple):
    """Those of one variable, as in `Wanted`. A float64 takes two in a row."""

    cells: np.ndarray
    rows: np.ndarray
    dtype: np.dtype


class Run(NamedTuple):
    """The checked arguments of one `Simulator.run`."""

    steps: range
    inputs: InputQueue
    wanted: Wanted
    currents: Any
    learns: bool


class Outcome(NamedTuple):
    """What a chunk of steps recorded, on the host."""

    steps: int
    totals: np.ndarray  # [steps, B]: how many of `neurons` belong to each step and trial
    neurons: np.ndarray
    counts: np.ndarray  # [B, N], or empty
    traces: np.ndarray  # [steps in which they were read, B, P], and perhaps some rows more


class SavedState(NamedTuple):
    """The state before `step`, in host arrays that do not depend on the device."""

    step: int
    values: dict[str, dict[str, np.ndarray]]  # each population's parameters and state variables: [n], or [B, n]
    rates_hz: list[np.ndarray]  # of each Poisson source
    spikes: np.ndarray  # sorted rows of [trial, step, source, count] that may still be in flight; see `Circuit`
    synapses: Changes
    signals: np.ndarray | None = None  # [B, steps, S]: what graded synapses may still deliver; None at the start


class Simulation(ABC):
    potential_name: str
    skips_steps = False  # whether its loops can leave steps out of the traces

    def __init__(self, circuit: Circuit, device: Device, batch: int | None) -> None:
        self.circuit, self.store, self.batch, self.trials = circuit, Store(device), batch, batch or 1
        self._parameters: dict[str, dict[str, np.ndarray]] = {}  # of each population, as they were given
        # The steps done and the first failure. They live with the state, so no interrupt can part them from it.
        self.status = self.store.zeros(2, np.int64)
        self._known_status: list[int] | None = None
        self._is_torn = False  # by an exception in the middle of a step

    def progress(self) -> tuple[int, Exception | None]:
        """The steps done, and the error that ended the simulation if one did."""
        if self._known_status is None:
            self._known_status = self.store.read(self.status).tolist()
        clock, failure = self._known_status
        if self._is_torn:
            return clock, RuntimeError("the last run ended in the middle of a step; call reset() to start again")
        if failure == NO_FAILURE:
            return clock, None
        error = self._error(failure)
        return error.step, error

    def take(self, run: Run, step: int, most: int) -> Outcome:
        """Do from one to `most` steps, and wait for them."""
        self._known_status = None
        try:
            outcome, status = self._take(run, step, most)
        except (Exception, Stopped) as error:
            self._is_torn = not isinstance(error, CompileError | MemoryError)
            raise
        self._known_status = status.tolist()
        return outcome

    def by_trial(self, array: np.ndarray) -> np.ndarray:
        """A copy of [B, n] or [n] values as a user sees them: with an axis for the trials only in a batch."""
        whole = np.broadcast_to(array, (self.trials, array.shape[-1]))
        return (whole[0] if self.batch is None else whole).astype(array.dtype if array.dtype.kind == "f" else np.int64)

    @abstractmethod
    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> Any:
        """Check and take in what a run is given. Returns the currents as `take` needs them."""

    def worst_step_work(self) -> int:
        """About how many synaptic events and neurons' updates one step can come to."""
        return self.trials * (self.circuit.sources + self.circuit.synapses)

    @abstractmethod
    def processors_used(self) -> int: ...

    def probes(self, owner: str | Projection, variable: str, indices: np.ndarray) -> Probes:
        """For some neurons of a population, or some synapses of a projection."""
        raise ValueError("only a projection with a synapse model has variables to record; sim.synapses reads any")

    def reset(self) -> None:
        network = self.circuit.network
        initial = {name: each.parameters for name, each in network.populations.items()}
        rates_hz = [each.rates_hz for each in network._poisson_sources]
        self.restore(SavedState(0, initial, rates_hz, np.empty((0, 4), np.int64), {}))

    def state(self, owner: str | Projection, variable: str) -> np.ndarray:
        if isinstance(owner, Projection):
            return self.by_trial(self.synapse_state(owner, variable))
        found = limits.named(owner, self.circuit.network.populations, "population")
        limits.named(variable, found.parameters, f"state variable or parameter of {found.model.__name__}")
        return self.by_trial(self._current(owner, variable))

    def set_state(self, owner: str | Projection, given: Mapping[str, Any]) -> None:
        if isinstance(owner, Projection):
            raise ValueError("the synapses of AltAILIF neurons are fixed; build a network with the new weights")
        network = self.circuit.network
        found = limits.named(owner, network.populations, "population")
        shape = (found.size,) if self.batch is None else (self.batch, found.size)
        self._assign(owner, values.parameters(found.model, owner, shape, given, network.seed, self.progress()[0]))

    def saved_state(self) -> SavedState:
        step, current = self.progress()[0], {}
        for name, population in self.circuit.network.populations.items():
            current[name] = {key: self._current(name, key) for key in population.parameters}
        return SavedState(step, current, [], np.unique(self._spikes_in_flight(step), axis=0), {})

    def restore(self, saved: SavedState) -> None:
        for name, population in self.circuit.network.populations.items():
            parameters = models.declarations(population.model).parameters
            self._parameters[name] = {key: saved.values[name][key] for key in parameters}
        self._restore(saved)
        self._known_status, self._is_torn = None, False
        self.store.write(self.status, np.array([saved.step, NO_FAILURE]))

    def synapse_state(self, projection: Projection, variable: str) -> np.ndarray:
        """[M], or [B, M] where each trial has its own. Weights have their signs."""
        weights = limits.named(variable, {models.WEIGHT: projection.weights}, f"variable of {projection.label}")
        return np.where(projection.inhibitory, -weights, weights)

    def drawn_spikes(self, name: str, steps: range) -> np.ndarray | None:
        """Rows of [trial, step, line] for a Poisson input, and None for any other."""
        return None

    def _current(self, population: str, name: str) -> np.ndarray:
        parameters = self._parameters[population]
        return parameters[name] if name in parameters else self._read(population, name).copy()

    def _locate_failure(self, failure: int, row_length: int) -> tuple[str, int, int, int | None]:
        """The population, the neuron, the step and the trial."""
        row, number = divmod(failure, row_length)
        step, trial = divmod(row, self.trials)
        return *self.circuit.locate(number), step, None if self.batch is None else trial

    @abstractmethod
    def _read(self, population: str, variable: str) -> np.ndarray:
        """A state variable: [B, n], or [n] if all trials share it."""

    @abstractmethod
    def _assign(self, population: str, new: dict[str, np.ndarray]) -> None:
        """Take in checked parameters and state variables."""

    @abstractmethod
    def _spikes_in_flight(self, step: int) -> np.ndarray:
        """As in `SavedState`, in any order."""

    @abstractmethod
    def _restore(self, saved: SavedState) -> None: ...

    @abstractmethod
    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        """With the status afterwards."""

    @abstractmethod
    def _error(self, failure: int) -> NeuronError: ...
