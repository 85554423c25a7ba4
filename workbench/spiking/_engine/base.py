"""What the CPU and GPU engines share: the tables of a simulation, and how they are built, read and written."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.spiking._engine import layout
from workbench.spiking._engine.circuit import Circuit
from workbench_kernels.spiking import neuron
from workbench_kernels.spiking.packing import Piece
from workbench_kernels.spiking.tables import NO_FAILURE, Neurons, State, Stretch, Synapses

# Wide loads may reach this far past the last synapse.
_PADDING_WORDS = 4


class Wanted(NamedTuple):
    """What a run records."""

    spikes: bool
    counts: Any  # [B, N] on the device, or [0, 0]
    probes: Any  # on the device


class Outcome(NamedTuple):
    """What a stretch recorded, on the host."""

    steps: int
    totals: np.ndarray  # [steps, B]: how many of `neurons` belong to each step and trial
    neurons: np.ndarray
    traces: np.ndarray  # [steps, B, P]


class Engine(ABC):
    def __init__(self, circuit: Circuit, trials: int, device: Device) -> None:
        self.circuit, self.trials, self.device = circuit, trials, device
        size, slots = circuit.neurons, circuit.longest_delay + 2
        if (needed := 4 * (trials * size * (slots + 3) + circuit.synapses)) > device.memory_bytes > 0:
            raise MemoryError(
                f"{trials:,} trials of {size:,} neurons, with {circuit.synapses:,} synapses and delays up to "
                f"{circuit.longest_delay}, need over {needed / 2**30:,.1f} GiB, and {device} has "
                f"{device.memory_bytes / 2**30:,.1f}. Use a smaller batch or network"
            )
        self.plan = layout.choose(circuit, trials, device)
        self._pack()
        parameters = [self.upload(circuit.parameter(name)) for name in Neurons._fields[:4]]
        self.neurons = Neurons._make([*parameters, self.zeros(size, np.uint8), self.zeros(size, np.int64)])
        self._status = self.zeros(2, np.int64)
        self.state = State(
            potential=self.zeros((trials, size), np.int32),
            pre_impact=self.zeros((trials, size), np.int32),
            history=self.zeros((trials, slots, size), np.uint32),
            tally=self.zeros((trials, slots), np.uint64),
            clock=self._status[:1],
            failure=self._status[1:],
        )

    def _pack(self) -> None:
        circuit = self.circuit
        starts = self.zeros(self.plan.segments(circuit) + 1, self.plan.offset)
        words = self.zeros(circuit.synapses + _PADDING_WORDS, self.plan.word)
        totals = self.zeros((2, circuit.neurons), np.int64)
        for piece in circuit.pieces():
            self._count(piece, starts, totals[int(piece.first_source >= circuit.neurons)])
        self._accumulate(starts)
        for piece in circuit.pieces():
            self._place(piece, starts, words)
        self.synapses = Synapses(starts, words)
        # Each neuron's sum of |weight|, from neurons and from input lines.
        self.total_weights = self.download(totals)

    def status(self) -> tuple[int, int | None]:
        """The steps done, and where the guard tripped if it did. Both live with the state, whatever was interrupted."""
        clock, failure = self.download(self._status).tolist()
        return clock, None if failure == NO_FAILURE else failure

    def silence(self, until: np.ndarray) -> None:
        self.write(self.neurons.silent_until, until)
        self.write(self.neurons.flags, self.circuit.flags() | (until > 0) * np.uint8(neuron.MUTED))

    def recent_spikes(self, step: int) -> np.ndarray:
        """Rows of [trial, step, neuron] for the spikes that may still be in flight before `step`."""
        history, lengths = self.download(self.state.history), self.download(self.state.tally).astype(np.uint32)
        steps = np.arange(max(0, step - self.circuit.longest_delay), step)
        slots = steps % history.shape[1]
        trial, age, place = np.nonzero(np.arange(lengths.max()) < lengths[:, slots, None])
        return np.column_stack([trial, steps[age], history[trial, slots[age], place]])

    def restart(self, step: int, recent_spikes: np.ndarray) -> None:
        """Go on from `step`, with only these spikes (as `recent_spikes` gives them, without repeats) in flight."""
        trials, slots, _ = self.state.history.shape
        lists = recent_spikes[:, 0] * slots + recent_spikes[:, 1] % slots
        lengths = np.bincount(lists, minlength=trials * slots)
        if lists.size:
            history = np.zeros(self.state.history.shape, np.uint32)
            history[np.arange(history.shape[2]) < lengths.reshape(trials, slots, 1)] = recent_spikes[lists.argsort(), 2]
            self.write(self.state.history, history)
        self.write(self.state.tally, lengths.reshape(trials, slots))
        self.write(self._status, np.array([step, NO_FAILURE]))

    def upload(self, values: np.ndarray) -> Any:
        array = self.zeros(values.shape, values.dtype)
        self.write(array, values)
        return array

    @abstractmethod
    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> Any: ...

    @abstractmethod
    def write(self, array: Any, values: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, array: Any) -> np.ndarray:
        """The array's values on the host, which are only to be read."""

    @abstractmethod
    def advance(self, stretch: Stretch, wanted: Wanted, *, guarded: bool) -> Outcome:
        """Do at least one of the stretch's steps, and wait for them."""

    @abstractmethod
    def _count(self, piece: Piece, starts: Any, total_weight: Any) -> None: ...

    @abstractmethod
    def _accumulate(self, starts: Any) -> None: ...

    @abstractmethod
    def _place(self, piece: Piece, starts: Any, words: Any) -> None: ...
