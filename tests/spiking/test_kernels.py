"""Every variant of every CUDA kernel compiles cleanly. The CPU engine's tables have the same types."""

import numpy as np
import pytest

from tests.spiking import reference
from workbench import spiking
from workbench.spiking._engine import gpu
from workbench.spiking.examples import balanced
from workbench_kernels.spiking.balanced import Columns, Wiring
from workbench_kernels.spiking.tables import Record, Synapses

NARROW, WIDE = (np.uint32, np.int32), (np.uint64, np.int64)


def zeros(dtype, rank=1):
    return np.zeros((1,) * rank, dtype)


@pytest.fixture(scope="module")
def sim():
    return spiking.Simulator(reference.build(reference.random_case(0)), "cpu")


def tables(sim, offset, word):
    record = Record(zeros(np.uint32, 3), zeros(np.int32, 2), zeros(np.int32, 2), zeros(np.int32), zeros(np.int32, 3))
    engine, stretch = sim._engine, sim._inputs.stretch(0, 1, 1, 1)
    return engine.plan.layout, Synapses(zeros(offset), zeros(word)), engine.neurons, engine.state, stretch, record


def test_tiled_kernel(sim, compiles_cleanly):
    compiles_cleanly(gpu.advance_tiled, *tables(sim, *NARROW), 0, 1024)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("types", [NARROW, pytest.param(WIDE, marks=pytest.mark.slow)])
def test_scattered_kernel(types, guarded, sim, compiles_cleanly):
    magnitudes = zeros(np.float32, 2) if guarded else None
    compiles_cleanly(gpu.advance_scattered, *tables(sim, *types), 0, zeros(np.int32, 2), magnitudes, zeros(np.uint64))


@pytest.mark.parametrize(("offset", "word"), [NARROW, pytest.param(*WIDE, marks=pytest.mark.slow)])
def test_packing_kernels(offset, word, sim, compiles_cleanly):
    layout, piece = sim._engine.plan.layout, next(sim._circuit.pieces())
    compiles_cleanly(gpu.count_synapses, layout, piece, zeros(offset), zeros(np.int64))
    compiles_cleanly(gpu.running_sum, zeros(offset), 32, zeros(np.int64), True)
    compiles_cleanly(gpu.place_synapses, layout, piece, zeros(offset), zeros(word))


def test_raster_kernel(compiles_cleanly):
    compiles_cleanly(gpu.list_raster, zeros(np.uint32, 2), zeros(np.int64), zeros(np.int32))


def test_wiring_kernel(compiles_cleanly):
    columns = Columns._make(map(zeros, balanced._COLUMN_TYPES))
    compiles_cleanly(balanced.wire, Wiring(1, 1, 1, 1, zeros(np.int32, 2)), columns)
