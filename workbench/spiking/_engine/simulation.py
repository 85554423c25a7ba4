"""What `Simulator` asks of the engine for integer neurons, and of that for neuron models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.store import Store
from workbench.spiking._inputs import InputQueue
from workbench_kernels.spiking.record import NO_FAILURE


class Wanted(NamedTuple):
    """What a run records."""

    spikes: bool
    counts: bool
    probes: np.ndarray  # the neurons whose state is kept after every step
    probe_rows: np.ndarray  # and which variable that is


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
    traces: np.ndarray  # [steps, B, P]


class Simulation(ABC):
    circuit: Circuit
    potential_name: str

    def __init__(self, device: Device, batch: int | None) -> None:
        self.store, self.batch, self.trials = Store(device), batch, batch or 1
        # The steps done and the first failure. They live with the state, so no interrupt can part them from it.
        self.status = self.store.zeros(2, np.int64)
        self._known_status: list[int] | None = None

    def progress(self) -> tuple[int, Exception | None]:
        """The steps done, and the error that ended the simulation if one did."""
        if self._known_status is None:
            self._known_status = self.store.read(self.status).tolist()
        clock, failure = self._known_status
        return (clock, None) if failure == NO_FAILURE else self._failure(failure)

    def set_step(self, step: int) -> None:
        self._known_status = None
        self.store.write(self.status, np.array([step, NO_FAILURE]))

    def take(self, run: Run, step: int, most: int) -> Outcome:
        """Do from one to `most` steps, and wait for them."""
        self._known_status = None
        outcome, status = self._take(run, step, most)
        self._known_status = status.tolist()
        return outcome

    def by_trial(self, values: np.ndarray, dtype: type) -> np.ndarray:
        """A copy of [B, n] or [n] values as a user sees them: with an axis for the trials only in a batch."""
        whole = np.broadcast_to(values, (self.trials, values.shape[-1]))
        return (whole[0] if self.batch is None else whole).astype(dtype)

    @abstractmethod
    def begin(self, steps: range, inputs: InputQueue, currents: Any) -> Any:
        """Check and take in what a run is given. Returns the currents as `take` needs them."""

    def worst_step_work(self) -> int:
        """About how many synaptic events and neurons' updates one step can come to."""
        return self.trials * (self.circuit.sources + self.circuit.synapses)

    @abstractmethod
    def processors_used(self) -> int: ...

    @abstractmethod
    def probe_row(self, population: str, variable: str) -> int:
        """What the kernels call a state variable."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def state(self, population: str, variable: str | None) -> np.ndarray: ...

    @abstractmethod
    def set_state(self, name: str, given: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def synapses(self, number: int) -> dict[str, np.ndarray]:
        """A projection's source, target, weight and delay. Learned weights are [B, M]."""

    @abstractmethod
    def snapshot(self) -> Any:
        """All that `restore` needs, in host arrays that do not depend on the device."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    def drawn_spikes(self, name: str, steps: range) -> np.ndarray | None:
        """Rows of [trial, step, line] for a Poisson input, and None for any other."""
        return None

    @abstractmethod
    def _take(self, run: Run, step: int, most: int) -> tuple[Outcome, np.ndarray]:
        """With the status afterwards."""

    @abstractmethod
    def _failure(self, failure: int) -> tuple[int, Exception]: ...
