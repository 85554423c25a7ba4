"""The built-in kernels of models, networks and hashes have no races: the simulator would raise at their first launch.

Those of tensor operations and attention are watched in the same way by the tests in `tests/tensor` that simulate them.
"""

import contextlib

import numpy as np
import pytest

from tests.tensor.test_on_the_simulator import OPERATIONS, Inputs
from workbench import device, launch, lm, spiking, tensor
from workbench._runtime import memory, streams
from workbench._runtime.executors import current
from workbench.lm._generation import decoders, kv_cache, steps
from workbench.lm._transformer import Transformer
from workbench.mining import Job, _poseidon2
from workbench.spiking._engine import recorders
from workbench.spiking._engine.integer import layout
from workbench.spiking._engine.simulation import Outcome
from workbench.spiking.examples import balanced
from workbench_kernels.spiking.record import Record

pytestmark = [pytest.mark.slow, pytest.mark.skipif(device.simulator_problem() is not None, reason="no simulator")]


@pytest.fixture
def launched(monkeypatch):
    """Makes "cuda:0" a card whose memory is NumPy's and whose kernels are simulated. It gives their names."""
    with launch.dry_run("sm_86", simulate=True) as launches:
        card = current.executor.pretended_gpu
        monkeypatch.setattr(device, "gpu", lambda index: card)
        monkeypatch.setattr(memory, "empty", lambda shape, dtype, device: np.zeros(shape, dtype))
        monkeypatch.setattr(memory, "pinned_empty", np.zeros)
        monkeypatch.setattr(memory, "clear", lambda array: array.fill(0))
        monkeypatch.setattr(streams, "using", lambda *arguments: contextlib.nullcontext())
        monkeypatch.setattr(recorders.GpuRecorder, "run", record_in_place)
        monkeypatch.setattr("workbench.spiking._engine.store.Store.has_watchdog", lambda store: False)
        yield lambda: {each.kernel.name for each in launches}


def record_in_place(recorder, run, steps, given, wanted):
    rows = steps, recorder._trials
    bits, totals = np.zeros((*rows, recorder._words), np.uint32), np.zeros(rows, np.int32)
    counts = np.zeros((recorder._trials, recorder._neurons), np.int32)
    traces = np.zeros((*rows, wanted.probes.size), recorder._dtype)
    run(list(given), Record(bits, totals, counts, wanted.probes, traces))
    return Outcome(steps, totals, recorder._spikes(bits, None, totals.ravel()), counts, traces), recorder._status


def test_an_integer_network(launched, monkeypatch):
    """The tiled loop, like that of neuron models, has instructions that the simulator cannot run."""
    monkeypatch.setattr(layout, "choose", lambda circuit, *_: layout.cut(circuit, 1, 8192, is_tiled=False))

    def spikes(where):
        net = balanced.network(200, 20, 100, balanced.synapses(200, 20, device=where))
        return spiking.Simulator(net, device=where).run(60).spikes(balanced.POPULATION)

    assert len(wanted := spikes("cpu")) > 50 and spikes("cuda:0").equals(wanted)
    assert launched() == {"wire", "count", "place", "running_sum", "list_raster", "advance_scattered"}


def test_building_a_network_of_neuron_models(launched):
    net = spiking.Network(dt_ms=0.5, seed=0)
    net.population("e", 100, model=spiking.LIF)
    net.connect("e", "e", rule=spiking.FixedInDegree(10), weights=5, delays_ms=spiking.Normal(3, 1, low=0.5))
    rule = spiking.STDP(tau_pre=20, tau_post=20, a_pre=1, a_post=-1.05, w_min=0, w_max=100)
    weights = spiking.Uniform(10, 50)
    net.connect("e", "e", rule=spiking.FixedInDegree(5), weights=weights, plasticity=rule, name="learning")
    simulated, wanted = (spiking.Simulator(net, device=where).synapses("learning") for where in ("cuda:0", "cpu"))
    assert simulated.equals(wanted)
    assert launched() == {
        "draw_pairs",
        "draw_values",
        "widen_range",
        "count",
        "running_sum",
        "place",
        "write_column",
        "read_column",
    }


def test_a_decoding_step_whose_attention_is_split_between_blocks(launched):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = lm.Model(lm.Config(**sizes, num_key_value_heads=1, qk_norm=True), dtype="float32", device="cpu")
    on_card = Transformer(model._weights, device.gpu(0))
    cache, sampler = kv_cache.KVCache(on_card, 2, 768), decoders.Sampler(on_card, 2, 4)
    qkv = np.random.default_rng(0).standard_normal((2 * 700, 128), np.float32)
    cache.store(np.int32([0, 1]), 0, qkv)
    sampler.tokens[:], sampler.positions[:] = (3, 4), (700, 20)
    steps.MatrixVectorStep(on_card, cache)(sampler.tokens, sampler.positions, sampler.logits)
    sampler.draw(decoders.Sampling(0.0, None, None, None, 1.2))
    assert sampler.positions.tolist() == [701, 21] and np.array_equal(sampler.tokens, sampler.logits.argmax(1))
    assert launched() >= {"store_prompts", "extend_and_attend", "project", "project_gated", "add_projection"}
    assert launched() >= {"embed", "penalise_repeats", "advance"}


@pytest.mark.parametrize("name", ["softmax", "add_rmsnorm", "rmsnorm_backward", "fused_cross_entropy", "sample"])
def test_rows_that_are_too_wide_for_a_blocks_registers(launched, name):
    OPERATIONS[name][0](Inputs("float32", 70_001))
    assert launched() and ("row_sums" in launched()) == (name == "rmsnorm_backward")


def test_a_strided_copy(launched):
    x = np.arange(40 * 70, dtype=np.float32).reshape(40, 70)
    tensor.copy(x.T, y := np.zeros((70, 40), np.float32))
    assert np.array_equal(y, x.T) and launched() == {"copy_strided"}


@pytest.mark.parametrize(("variant", "header_bytes"), [("current", 32), ("sha256d", 80)])
def test_searches_in_which_every_nonce_passes(launched, monkeypatch, variant, header_bytes):
    monkeypatch.setattr(_poseidon2, "_has_fast_doubles", lambda index: False)
    job = Job(bytes(header_bytes), 1, variant)
    prepared, counters, reported = job._prepared(), np.zeros(2, np.uint64), np.zeros((300, 2), np.uint64)
    search, constants = prepared.algorithm.gpu_search(prepared.prepared, device.gpu(0))
    search.launch(*prepared.search_arguments(0, 300), counters, reported, *constants, grid=2, block=64)
    assert sorted(reported[:, 0].tolist()) == list(range(300))
    assert job.hashes(range(70), "cuda:0") == job.hashes(range(70), "cpu")
