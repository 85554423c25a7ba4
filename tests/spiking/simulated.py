"""The GPU's loop for neuron models, on the kernel simulator, which also checks every index."""

import functools

import numpy as np

from workbench import launch
from workbench.spiking._engine.floating import loops, synapses
from workbench.spiking._engine.simulation import Outcome
from workbench_kernels.spiking.floating import packing
from workbench_kernels.spiking.floating.tables import AGE

THREADS = 64
_LINTS = "double-precision", "local-memory", "register-spills"


@functools.cache
def _uncooperative(loop):
    return launch.kernel(
        loop._source.function, max_threads=THREADS, boundscheck=False, lints=dict.fromkeys(_LINTS, "allow")
    )


class SimulatedRecorder(loops.GpuRecorder):
    def __init__(self, neurons, trials, status):
        self._neurons, self._trials, self._status = neurons, trials, status

    def run(self, launch, steps, given, wanted):
        rows = steps if wanted.spikes else 0, self._trials
        record = loops.Record(
            np.zeros((*rows, self._neurons // 32 + 1), np.uint32),
            np.zeros(rows, np.int32),
            np.zeros((self._trials if wanted.counts else 0, self._neurons), np.int32),
            wanted.probes,
            np.zeros((-(-steps // wanted.every), self._trials, wanted.probes.size), np.float32),
        )
        launch(list(given), record)
        neurons = np.unpackbits(record.raster.view(np.uint8), axis=2, bitorder="little").nonzero()[2]
        return Outcome(steps, record.totals, neurons.astype(np.int32), record.counts, record.traces), self._status


class SimulatedLoop(loops.GpuLoop):
    def __init__(self, kinds, tiling, history, status, trials, neurons):
        loops.Loop.__init__(self, kinds, tiling, history, status)
        self._recorder = SimulatedRecorder(neurons, trials, status)

    def most_steps(self, wanted, steps):
        """Blocks run one after another here, so no launch may need a spike that it has itself sent."""
        return steps if self._tiling.layout.tiles == 1 else int(self._tiling.visits[:, AGE].min(initial=steps))

    def _start(self, loop, arguments):
        _uncooperative(loop).launch(*arguments, grid=(int(self._tiling.layout.tiles), 1), block=THREADS, device="cpu")


def simulate_the_gpu(monkeypatch):
    """For simulators on "cpu". The GPU's kernels also pack the synapses, since they order the segments otherwise."""

    def launched(kernel):
        return lambda layout, piece, packed: kernel.launch(layout, piece, packed, over=piece.sources.size, device="cpu")

    monkeypatch.setattr(loops, "CpuLoop", SimulatedLoop)
    monkeypatch.setattr(packing, "count_on_cpu", launched(synapses.count_synapses))
    monkeypatch.setattr(packing, "place_on_cpu", launched(synapses.place_synapses))
