"""The compiled loop for a network's models, and calling it on the CPU or a GPU."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.launch import CompileError, InOut, Kernel, kernel
from workbench.spiking._engine.floating.history import SpikeHistory
from workbench.spiking._engine.floating.layout import Tiling
from workbench.spiking._engine.recorders import CpuRecorder, GpuRecorder
from workbench.spiking._engine.simulation import Outcome, Wanted
from workbench.spiking._engine.store import Store
from workbench_kernels.cpu import Compiled
from workbench_kernels.spiking.floating import cpu, cpu_models, generated, gpu, plastic
from workbench_kernels.spiking.floating.generated import SynapseCode
from workbench_kernels.spiking.floating.graded import Graded
from workbench_kernels.spiking.floating.plastic import Plastic
from workbench_kernels.spiking.floating.tables import LINE, Chunk, Layout, Poisson, State, Synapses
from workbench_kernels.spiking.model import Code, Model
from workbench_kernels.spiking.record import Record

_SCALARS = Chunk._fields.index("input_starts")


class Tables(NamedTuple):
    layout: Layout
    synapses: Synapses
    plastic: Plastic
    graded: Graded
    poisson: Poisson
    state: State


class SynapseKind(NamedTuple):
    """A model, with the rest of its `SynapseCode`."""

    model: Model
    post: tuple[tuple[str, int], ...]
    post_dtype: np.dtype

    def code(self) -> SynapseCode:
        return SynapseCode(self.model.code(), self.post, self.post_dtype)


Codes = tuple[tuple[Code, ...], tuple[SynapseCode, ...]]  # of the kinds of neurons and of synapses


class Kinds(NamedTuple):
    """A kind's number is its place here."""

    neurons: Sequence[Model]
    synapses: Sequence[SynapseKind]
    stretches: np.ndarray  # as in `cpu.Models`


def _event(codes: tuple[SynapseCode, ...], method: str, *, on_gpu: bool) -> Callable[..., Any] | None:
    functions = {
        kind: generated.synapse_event(code, method, on_gpu=on_gpu)
        for kind, code in enumerate(codes)
        if method in dict(code.own.methods)
    }
    return plastic.specialise(generated.by_kind(functions)) if functions else None


@functools.lru_cache(maxsize=256)
def cpu_loop(code: Code) -> Compiled:
    return cpu_models.for_neurons(generated.neuron_step(code, on_gpu=False), code.shape)


@functools.lru_cache(maxsize=64)
def cpu_events(codes: tuple[SynapseCode, ...]) -> tuple[Compiled | None, Compiled | None]:
    on_pre, on_post = (_event(codes, method, on_gpu=False) for method in ("on_pre", "on_post"))
    return on_pre and cpu_models.for_arrivals(on_pre), on_post and cpu_models.for_spikes(on_post)


@functools.lru_cache(maxsize=64)
def gpu_loop(neurons: tuple[Code, ...], synapses: tuple[SynapseCode, ...], has_graded: bool, threads: int) -> Kernel:
    # A large model may spill, and math.sin uses a stack. The user cannot change this kernel's bounds, so is not told.
    lints = {"register-spills": "allow", "local-memory": "allow"}
    shapes = [each.shape for each in (*neurons, *(code.own for code in synapses))]
    if has_graded or any(each.times or each.dtype == np.float64 for each in shapes):
        lints["double-precision"] = "allow"
    steps = {kind: generated.neuron_step(code, on_gpu=True) for kind, code in enumerate(neurons)}
    on_pre, on_post = (_event(synapses, method, on_gpu=True) for method in ("on_pre", "on_post"))
    inputs = max([1, *(each.inputs for each in shapes)])
    function = gpu.specialise(generated.by_kind(steps | {LINE: gpu.send_on}), inputs, on_pre, on_post, has_graded)
    return kernel(function, max_threads=threads, min_blocks=1, cooperative=True, lints=lints, boundscheck=False)


def _check_alone(kind: Model | SynapseKind, layout: Layout) -> None:
    """Compile only this model, as a small kernel, because a kernel's errors name their cause and the user's line."""

    def for_neuron(function: Any) -> Callable[..., None]:
        def run(layout: Layout, words: InOut[np.float32], row: InOut[np.int64]) -> None:
            if row[0]:
                function(layout, words, 1, row, 1, 0, words[0], 0, 0)

        return run

    def for_synapse(function: Any) -> Callable[..., None]:
        def run(layout: Layout, words: InOut[np.float32], row: InOut[np.int64]) -> None:
            if row[0]:
                function(layout, words, words, words, 1, 0, words[0], 0, 0, 0, True)

        return run

    if isinstance(kind, Model):
        model, runs = kind, {"step": for_neuron(generated.neuron_step(kind.code(), on_gpu=True))}
    else:
        model, names = kind.model, [name for name in kind.model.methods if name != "advance"]
        runs = {name: for_synapse(generated.synapse_event(kind.code(), name, on_gpu=True)) for name in names}
    for name, run in runs.items():
        run.__name__ = name
        try:
            small = kernel(run, lints={"double-precision": "allow", "local-memory": "allow"})
            small.launch(layout, np.zeros(1, np.float32), np.zeros(1, np.int64), over=1, device="cpu")
        except CompileError as error:
            raise CompileError(f"{model.name}.{error}") from None


class Loop(ABC):
    def __init__(self, kinds: Kinds, tiling: Tiling, history: SpikeHistory, status: Any) -> None:
        self._kinds, self._tiling, self._history, self._status = kinds, tiling, history, status

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return steps

    def note_values(self, table: np.ndarray) -> None:  # noqa: B027
        """The host has written this table of the cells' values."""

    def advance(self, chunk: Chunk, wanted: Wanted, tables: Callable[[], Tables]) -> tuple[Outcome, np.ndarray]:
        """The `tables` change when the history grows."""
        kinds = self._kinds
        codes = tuple(each.code() for each in kinds.neurons), tuple(each.code() for each in kinds.synapses)
        try:
            return self._advance(codes, chunk, wanted, tables)
        except (MemoryError, IndexError, RecursionError):
            raise
        except Exception:
            suspects: list[Model | SynapseKind] = [*kinds.neurons, *kinds.synapses]
            for each in suspects:
                _check_alone(each, self._tiling.layout)
            raise

    @abstractmethod
    def _advance(
        self, codes: Codes, chunk: Chunk, wanted: Wanted, tables: Callable[[], Tables]
    ) -> tuple[Outcome, np.ndarray]: ...


class CpuLoop(Loop):
    def __init__(
        self, kinds: Kinds, tiling: Tiling, history: SpikeHistory, status: Any, trials: int, neurons: int
    ) -> None:
        super().__init__(kinds, tiling, history, status)
        self._recorder = CpuRecorder(neurons, tiling.cells, trials, np.float32, status)
        self._codes: Any = None

    def note_values(self, table: np.ndarray) -> None:
        self._varies = np.zeros((len(self._kinds.stretches), table.shape[1]), bool)
        for varies, (start, end, _) in zip(self._varies, self._kinds.stretches, strict=True):
            words = table.view(np.uint32)[..., start:end]
            varies[:] = (words != words[..., :1]).any(axis=(0, 2))

    def _advance(
        self, codes: Codes, chunk: Chunk, wanted: Wanted, tables: Callable[[], Tables]
    ) -> tuple[Outcome, np.ndarray]:
        if codes != self._codes:
            self._compile(*codes)
        self._history.make_room()
        recorder, steps = self._recorder, int(chunk.steps)
        record, log = recorder.blank(wanted, steps)
        models = cpu.Models(*self._addresses, self._kinds.stretches, self._varies)
        worker = functools.partial(cpu.advance.dispatcher, models, *tables(), chunk, record, log)
        return recorder.run(worker, record, int(chunk.refill) + steps + 1, self._tiling.workers), self._status

    def _compile(self, neurons: tuple[Code, ...], synapses: tuple[SynapseCode, ...]) -> None:
        stretches, steps = self._kinds.stretches, np.zeros(len(neurons), np.int64)
        loops, events = {kind: cpu_loop(neurons[kind]) for kind in set(stretches[:, 2].tolist())}, cpu_events(synapses)
        for kind, loop in loops.items():
            steps[kind] = cpu_models.address_of(loop, cpu_models.NEURON_PARAMETERS)
        on_pre, on_post = (cpu_models.address_of(each, cpu_models.SYNAPSE_PARAMETERS) if each else 0 for each in events)
        self._addresses, self._codes = (steps, on_pre, on_post), (neurons, synapses)
        self._kept_alive = loops, events


class GpuLoop(Loop):
    def __init__(
        self, kinds: Kinds, tiling: Tiling, history: SpikeHistory, status: Any, trials: int, neurons: int, store: Store
    ) -> None:
        super().__init__(kinds, tiling, history, status)
        self._recorder, self._trials = GpuRecorder(store, neurons, trials, np.float32, status), trials
        self._teams: dict[Kernel, int] = {}

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return self._recorder.most_steps(wanted, steps)

    def _advance(
        self, codes: Codes, chunk: Chunk, wanted: Wanted, tables: Callable[[], Tables]
    ) -> tuple[Outcome, np.ndarray]:
        def launch(arrays: list[Any], record: Record) -> None:
            is_unfinished = True
            while is_unfinished:
                now, tiling = tables(), self._tiling
                values = now.state.values.shape[1] * int(tiling.layout.tile_size)
                shared = (tiling.ring_size, values) if tiling.in_shared else (0, 0)
                given = Chunk._make([*chunk[:_SCALARS], *arrays]), record, tiling.in_shared, *shared, tiling.staged
                loop = gpu_loop(*codes, now.graded.senders.size > 0, gpu.most_threads(tiling.in_shared))
                self._start(loop, (*now, *given))
                is_unfinished = self._history.make_room()

        return self._recorder.run(launch, int(chunk.steps), chunk[_SCALARS:], wanted)  # type: ignore[arg-type]

    def _start(self, loop: Kernel, arguments: tuple[Any, ...]) -> None:
        tiles, threads = int(self._tiling.layout.tiles), self._tiling.workers
        if loop not in self._teams:
            self._teams[loop] = max(1, min(self._trials, loop.resident_blocks(*arguments, block=threads) // tiles))
        loop.launch_async(*arguments, grid=(tiles, self._teams[loop]), block=threads)
