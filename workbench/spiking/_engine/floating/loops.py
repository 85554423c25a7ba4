"""The compiled loop for a network's models, and calling it on the CPU or a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.launch import CompileError, InOut, Kernel, kernel
from workbench.spiking._engine.floating.layout import Tiling
from workbench.spiking._engine.recorders import CpuRecorder, GpuRecorder
from workbench.spiking._engine.simulation import Outcome, Wanted
from workbench.spiking._engine.store import Store
from workbench_kernels.cpu import Compiled
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.floating import cpu, cpu_models, gpu
from workbench_kernels.spiking.floating.stdp import Plastic
from workbench_kernels.spiking.floating.tables import Chunk, Layout, Noise, State, Synapses
from workbench_kernels.spiking.model import Code, Model
from workbench_kernels.spiking.record import Record

_SCALARS = Chunk._fields.index("input_starts")


class Tables(NamedTuple):
    layout: Layout
    synapses: Synapses
    plastic: Plastic
    noise: Noise
    state: State


@functools.lru_cache(maxsize=64)
def cpu_loop(codes: tuple[Code, ...]) -> Compiled:
    return cpu_models.specialise(models.cell_stepper(codes, on_gpu=False))


@functools.lru_cache(maxsize=64)
def gpu_loop(codes: tuple[Code, ...]) -> Kernel:
    # A large model may spill, and math.sin uses a stack. The user cannot change this kernel's bounds, so is not told.
    lints = {"register-spills": "allow", "local-memory": "allow"}
    function = gpu.specialise(models.cell_stepper(codes, on_gpu=True))
    return kernel(function, max_threads=gpu.MAX_THREADS, min_blocks=1, cooperative=True, lints=lints, boundscheck=False)


def _check_alone(model: Model) -> None:
    """Compile only this model, as a small kernel, because a kernel's errors name their cause and the user's line."""
    step_cell = models.cell_stepper([model.code()], on_gpu=True)

    def step(values: InOut[np.float32], runs: bool) -> None:
        if runs:
            step_cell(values, 0, 1, 0, 0, values[0], values[0])

    try:
        kernel(step).launch(np.zeros(1, np.float32), False, over=1, device="cpu")
    except CompileError as error:
        raise CompileError(f"{model.name}.{error}") from None


class Loop:
    def __init__(
        self, used: Sequence[Model], tiling: Tiling, trials: int, store: Store, neurons: int, status: Any
    ) -> None:
        self._models, self._tiling, self._trials, self._status = used, tiling, trials, status
        self._teams: dict[Kernel, int] = {}
        self._failures = np.full((trials, int(tiling.layout.tiles)), -1, np.int64)
        self._recorder: CpuRecorder | GpuRecorder
        if store.gpu is None:
            self._recorder = CpuRecorder(neurons, tiling.cells, trials, np.float32)
        else:
            self._recorder = GpuRecorder(store, neurons, trials, np.float32, status)

    def most_steps(self, wanted: Wanted, steps: int) -> int:
        return self._recorder.most_steps(wanted, steps) if isinstance(self._recorder, GpuRecorder) else steps

    def advance(
        self, chunk: Chunk, wanted: Wanted, tables: Callable[[], Tables], make_room: Callable[[], bool]
    ) -> tuple[Outcome, np.ndarray]:
        """`make_room` is the history's, and changes the `tables`."""
        codes, recorder, steps = tuple(each.code() for each in self._models), self._recorder, int(chunk.steps)
        try:
            if isinstance(recorder, GpuRecorder):

                def launch(arrays: list[Any], record: Record) -> None:
                    self._launch(gpu_loop(codes), tables(), chunk, arrays, record)
                    while make_room():
                        self._launch(gpu_loop(codes), tables(), chunk, arrays, record)

                return recorder.run(launch, steps, chunk[_SCALARS:], wanted)  # type: ignore[arg-type]
            make_room()
            record, log = recorder.blank(wanted, steps)
            step_tile = cpu_loop(codes)
            arguments = cpu_models.address_of(step_tile), *tables(), chunk, record, log, self._failures
            worker = functools.partial(cpu.advance.dispatcher, *arguments)
            return recorder.run(worker, record, steps, int(chunk.refill), self._tiling.workers), self._status
        except MemoryError:
            raise
        except Exception:
            for each in self._models:
                _check_alone(each)
            raise

    def _launch(self, loop: Kernel, tables: Tables, chunk: Chunk, arrays: list[Any], record: Record) -> None:
        tiling, rows = self._tiling, tables.state.values.shape[1]
        shared = (tiling.ring_size, rows * int(tiling.layout.tile_size)) if tiling.in_shared else (0, 0)
        self._start(loop, (*tables, Chunk._make([*chunk[:_SCALARS], *arrays]), record, tiling.in_shared, *shared))

    def _start(self, loop: Kernel, arguments: tuple[Any, ...]) -> None:
        tiling, tiles = self._tiling, int(self._tiling.layout.tiles)
        if loop not in self._teams:
            self._teams[loop] = max(
                1, min(self._trials, loop.resident_blocks(*arguments, block=tiling.workers) // tiles)
            )
        loop.launch_async(*arguments, grid=(tiles, self._teams[loop]), block=tiling.workers)
