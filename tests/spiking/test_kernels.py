"""Every variant of every CUDA kernel compiles cleanly. The CPU engine's tables have the same types."""

import numpy as np
import pytest

from tests.spiking import models, reference
from workbench import spiking
from workbench.spiking import _drawing as drawing
from workbench.spiking._engine import recorders, store
from workbench.spiking._engine.floating import loops as model_loops
from workbench.spiking._engine.floating import plastic, synapses
from workbench.spiking._engine.integer import loops as gpu
from workbench.spiking.examples import balanced
from workbench_kernels.spiking import model
from workbench_kernels.spiking.balanced import Columns, Wiring
from workbench_kernels.spiking.floating import tables as floating
from workbench_kernels.spiking.floating.gpu import most_threads
from workbench_kernels.spiking.integer.tables import Chunk, Synapses
from workbench_kernels.spiking.record import Record

NARROW, WIDE = (np.uint32, np.int32), (np.uint64, np.int64)


def zeros(dtype, rank=1):
    return np.zeros((1,) * rank, dtype)


@pytest.fixture(scope="module")
def sim():
    return spiking.Simulator(reference.build(reference.random_case(0)), "cpu")


def record(dtype):
    return Record(zeros(np.uint32, 3), zeros(np.int32, 2), zeros(np.int32, 2), zeros(np.int32), zeros(dtype, 3))


def tables(sim, offset, word):
    own = sim._simulation.tables._replace(synapses=Synapses(zeros(offset), zeros(word)))
    return *own, Chunk(0, 1, zeros(np.int64), zeros(np.uint32)), record(np.int32)


def model_kernel(classes, in_shared, synapses=(), has_graded=False):
    """With its arguments."""
    given = zeros(np.int64), zeros(np.uint32), zeros(np.int32), zeros(np.float32, 3), zeros(np.int64)
    own = spiking.Simulator(models.network(), "cpu")._simulation.tables
    events = tuple(model_loops.SynapseKind(model.describe(each), (), np.dtype(np.float32)).code() for each in synapses)
    neurons = tuple(model.describe(each).code() for each in classes)
    loop = model_loops.gpu_loop(neurons, events, has_graded, most_threads(in_shared))
    return loop, *own, floating.Chunk(0, 1, 0, True, 1, 0, *given), record(np.float32), in_shared, 64, 64, 64


def test_model_kernel(arch, compiles_cleanly):
    compiles_cleanly(*model_kernel([spiking.LIF], arch == "sm_90", [spiking.STDP]))


@pytest.mark.slow
def test_model_kernel_with_plain_synapses(arch, compiles_cleanly):
    compiles_cleanly(*model_kernel([spiking.LIF], arch == "sm_90"))


@pytest.mark.slow
def test_kernel_with_graded_synapses(arch, compiles_cleanly):
    compiles_cleanly(*model_kernel([spiking.LIF], arch == "sm_90", has_graded=True), allow=["double-precision"])


@pytest.mark.slow
def test_one_kernel_for_seven_models(arch, compiles_cleanly):
    compiles_cleanly(*model_kernel(models.ALL, in_shared=arch == "sm_90"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_86"])
def test_the_engines_suit_smaller_cards(sim, compiles_cleanly):
    compiles_cleanly(*model_kernel([spiking.LIF], in_shared=True))
    compiles_cleanly(gpu.advance_tiled, *tables(sim, *NARROW), 0, 1024)


@pytest.mark.slow
def test_kernels_that_build_networks_of_models(compiles_cleanly):
    net = models.network()
    net.population("p", 2, model=spiking.LIF)
    net.connect("p", "p", rule=spiking.AllToAll(), weights=spiking.Uniform(0, 1))
    simulation, projection = spiking.Simulator(net, "cpu")._simulation, net.projections[0]
    piece = simulation._packer._piece(synapses.Part(projection, -1, projection.given_weights), 0, 4, zeros(np.int32))
    arguments = simulation.tiling.layout, piece, simulation._plastic._packed
    compiles_cleanly(
        drawing.draw_pairs, projection.pairs.wiring, 0, zeros(np.int32), zeros(np.int32), allow=["double-precision"]
    )
    compiles_cleanly(drawing.draw_values, projection.given_weights.distribution, 0, 0.1, zeros(np.float32))
    compiles_cleanly(synapses.widen_range, zeros(np.float32), zeros(np.int32))
    compiles_cleanly(synapses.count_synapses, *arguments)
    compiles_cleanly(synapses.place_synapses, *arguments)
    for each in plastic.write_column, plastic.read_column:
        compiles_cleanly(each, zeros(np.uint32, 3), zeros(np.uint32), 0, zeros(np.uint32, 3))


def test_tiled_kernel(sim, compiles_cleanly):
    compiles_cleanly(gpu.advance_tiled, *tables(sim, *NARROW), 0, 1024)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("types", [NARROW, pytest.param(WIDE, marks=pytest.mark.slow)])
def test_scattered_kernel(types, guarded, sim, compiles_cleanly):
    magnitudes = zeros(np.float32, 2) if guarded else None
    compiles_cleanly(gpu.advance_scattered, *tables(sim, *types), 0, zeros(np.int32, 2), magnitudes, zeros(np.uint64))


@pytest.mark.parametrize(("offset", "word"), [NARROW, pytest.param(*WIDE, marks=pytest.mark.slow)])
def test_packing_kernels(offset, word, sim, compiles_cleanly):
    layout, piece = sim._simulation.tiling.layout, next(sim._simulation.circuit.pieces(sim._simulation.store))
    compiles_cleanly(gpu.count_synapses, layout, piece, zeros(offset), zeros(np.int64))
    compiles_cleanly(store.running_sum, zeros(offset), 32, zeros(np.int64), True)
    compiles_cleanly(gpu.place_synapses, layout, piece, zeros(offset), zeros(word))


def test_raster_kernel(compiles_cleanly):
    compiles_cleanly(recorders.list_spikes, zeros(np.uint32, 2), zeros(np.int64), zeros(np.int32))


def test_wiring_kernel(compiles_cleanly):
    columns = Columns._make(map(zeros, balanced._COLUMN_TYPES))
    compiles_cleanly(balanced.wire, Wiring(1, 1, 1, 1, zeros(np.int32, 2)), columns)
