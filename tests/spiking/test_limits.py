"""Every limit, on both sides of its boundary."""

import pickle

import numpy as np
import pytest

from workbench import spiking
from workbench.spiking._engine.integer.circuit import Bounds

LIMIT = 2**24


@pytest.fixture
def net():
    net = spiking.Network()
    net.input("in", 3)
    net.population("p", 4)
    return net


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("threshold", 0, 65_535),
        ("negative_threshold", 0, 65_535),
        ("leak", -32_768, 32_767),
        ("reset_value", 0, 65_535),
        ("potential", 1 - LIMIT, LIMIT - 1),
        ("activity_time", -(2**63), 2**63 - 1),
        ("pre_impact_potential", -LIMIT, LIMIT),
        ("additional_threshold", 0, 0),
        *((flag, 0, 1) for flag in ("is_diff", "is_reset", "leak_rev", "saturate", "do_not_save")),
    ],
)
def test_neuron_parameters(net, name, low, high):
    net.population("edges", 2, **{name: [low, high]})
    for bad in (low - 2**12 if low < -(2**53) else low - 1, high + 1, 0.5, np.nan, np.inf, 2**70):
        with pytest.raises(ValueError, match=f"{name} of 'bad'"):
            net.population("bad", 1, **{name: bad})
    assert "bad" not in net.populations


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("sources", 0, 2), ("targets", 0, 3), ("weights", -65_535, 65_535), ("delays", 1, 64), ("inhibitory", 0, 1)],
)
def test_synapse_columns(net, name, low, high):
    ends = {"sources": 0, "targets": 0, "weights": 0}
    net.connect("in", "p", **ends | {name: [low, float(high)]})
    assert getattr(net.projections[0], name).tolist() == [low, high]
    for bad in (low - 1, high + 1, low + 0.5, np.nan, -np.inf, 2**32 + low):
        with pytest.raises(ValueError, match=f"{name} of 'in' -> 'p'.* at index 1"):
            net.connect("in", "p", **ends | {name: [low, bad]})
    assert len(net.projections) == 1


def test_a_weight_may_be_zero_but_not_minus_zero(net):
    net.connect("in", "p", sources=0, targets=0, weights=0.0)
    with pytest.raises(ValueError, match="-0"):
        net.connect("in", "p", sources=0, targets=0, weights=-0.0)


def test_population_size(net):
    net.population("empty", 0)
    net.population("full", 10_000_000)
    for size in (-1, 10_000_001):
        with pytest.raises(ValueError, match="size of population"):
            net.population("bad", size)


def test_source_index(net):
    net.input("wide", 20_000_000)
    net.connect("wide", "p", sources=9_999_999, targets=0, weights=1)
    with pytest.raises(ValueError, match="9,999,999, got 10,000,000"):
        net.connect("wide", "p", sources=10_000_000, targets=0, weights=1)


def test_projection_size(net):
    net.connect("in", "p", sources=np.broadcast_to(0, 2**32 - 1), targets=0, weights=1)
    with pytest.raises(ValueError, match="at most 4,294,967,295"):
        net.connect("in", "p", sources=np.broadcast_to(0, 2**32), targets=0, weights=1)
    net.population("large", 100_000)
    with pytest.raises(ValueError, match="10,000,000,000 synapses"):
        net.connect("large", "large", rule=spiking.AllToAll(), weights=1)


def test_total_weight(net, device):
    """Reaching the limit takes two billion synapses, so the sums and their check are tested apart."""
    net.connect("in", "p", sources=0, targets=[2, 2, 1], weights=[-5, 7, 1], inhibitory=[0, 1, 0])
    net.connect("p", "p", sources=0, targets=2, weights=-3)
    simulation = spiking.Simulator(net, device)._simulation
    assert simulation.total_weights.tolist() == [[0, 0, 3, 0], [0, 1, 12, 0]]
    totals = np.array([[0, 0, 138_572_296_226_783, 0], [0, 0, 1, 0]])
    Bounds(simulation.circuit, totals, simulation._parameter)
    totals[1, 2] = 2
    with pytest.raises(ValueError, match="neuron 2 of 'p'"):
        Bounds(simulation.circuit, totals, simulation._parameter)


def test_models_and_names(net):
    net.population("q", 1, model=spiking.AltAILIF)
    for call, message in [
        (lambda: net.population("r", 1, model="BLIFAT"), "BLIFAT"),
        (lambda: net.connect("nobody", "p", sources=0, targets=0, weights=1), "'nobody'; there are: 'in', 'p', 'q'"),
        (lambda: net.connect("p", "in", sources=0, targets=0, weights=1), "no population named 'in'"),
        (lambda: net.input("p", 1), "already taken"),
        (lambda: net.population("r", 3, leak=[1, 2]), r"or 3 \(one for each neuron\)"),
        (lambda: net.connect("p", "p", sources=[0, 1], targets=[0], weights=1), r"or 2 \(one for each synapse\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="threshold"):
        net.population("r", 1, threshold="10")


def test_repeats(net, device):
    net.population("q", 1, threshold=65_535)
    net.connect("in", "q", sources=1, targets=0, weights=3)
    sim = spiking.Simulator(net, device)
    for line in (0, 1):
        with pytest.raises(ValueError, match=f"repeats line {line} 1,025 times in step 0"):
            sim.run(2, {"in": [[0, line]] * 1025})
    # Line 2 is above the highest source, so it is dropped before counting.
    sim.run(3, {"in": [[0, 1]] * 1024 + [[1, 1]] * 1024 + [[0, 2]] * 2000})
    assert sim.potential("q").tolist() == [3 * 2048]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"p": [[5, 0]]}, "only through a connected input"),
        ({"In": [[5, 0]]}, "no input named 'In'"),
        ({"in": [[4, 0]]}, "step 4 in row 0.* 5 to 7"),
        ({"in": [[7, 0], [8, 0]]}, "step 8 in row 1"),
        ({"in": [[5, 3]]}, "line 3"),
        ({"in": [[5, -1]]}, "line -1"),
        ({"in": [[5.5, 0]]}, "whole numbers"),
        ({"in": [5, 0]}, r"rows of \[step, line\]"),
        ({"in": [[0, 5, 0]]}, r"rows of \[step, line\]"),
    ],
)
def test_bad_input_changes_nothing(net, inputs, message):
    sim = spiking.Simulator(net, "cpu")
    sim.run(5)
    with pytest.raises(ValueError, match=message):
        sim.run(3, inputs)
    assert sim.run(3, {"in": [[5, 0], [7, 2]]}).steps == range(5, 8)


def guarded_network(potential, weights):
    net = spiking.Network()
    net.input("in", 1)
    net.population("before", 3)
    net.population("p", 2, threshold=65_535, potential=[0, potential])
    net.connect("in", "p", sources=0, targets=1, weights=weights, delays=2)
    return net


@pytest.mark.parametrize("weights", [[65_535] * 256, [65_535, -65_535] * 128], ids=["adding", "cancelling"])
@pytest.mark.parametrize("sign", [1, -1])
def test_guard_counts_the_potential_and_every_magnitude(weights, sign, device):
    spiking.Simulator(guarded_network(255 * sign, weights), device).run(9, {"in": [[3, 0]]})
    sim = spiking.Simulator(guarded_network(256 * sign, weights), device)
    with pytest.raises(spiking.ExactnessError, match="population 'p', neuron 1, step 5") as caught:
        sim.run(9, {"in": [[3, 0]]})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.population, error.neuron, error.step, error.trial, sim.step) == ("p", 1, 5, None, 5)
    with pytest.raises(spiking.ExactnessError, match="step 5"):
        sim.run(1)
    sim.reset()
    assert sim.run(9).spikes("p").empty


def test_guard_sees_a_sum_that_wraps_32_bits_to_zero(device):
    sim = spiking.Simulator(guarded_network(0, [32_768] * 128), device, batch=3)
    with pytest.raises(spiking.ExactnessError, match="step 2 of trial 1"):
        sim.run(4, {"in": [[1, 0, 0]] * 1024})


def test_guard_sees_repeats_still_in_flight_from_an_earlier_run(device):
    sim = spiking.Simulator(guarded_network(0, 65_535), device)
    sim.run(1, {"in": [[0, 0]] * 257})
    with pytest.raises(spiking.ExactnessError, match="step 2"):
        sim.run(5)


@pytest.mark.parametrize("sign", [1, -1])
def test_guard_after_the_leak(sign, device):
    def simulator(leak):
        net = spiking.Network()
        flags = {"is_diff": True, "is_reset": False, "saturate": False}
        net.population("p", 1, potential=sign * (LIMIT - 1), leak=leak, threshold=100, negative_threshold=100, **flags)
        return spiking.Simulator(net, device)

    sim = simulator(1)
    sim.run(1)
    assert sim.potential("p").tolist() == [sign * (LIMIT - 100)]
    with pytest.raises(spiking.ExactnessError, match="step 0"):
        simulator(2).run(1)


def test_a_neuron_that_never_resets_drifts_into_the_guard(device):
    net = spiking.Network()
    net.population("p", 1, leak=16_384, is_reset=False)
    sim = spiking.Simulator(net, device)
    sim.run(1024, record=None)
    assert sim.potential("p").tolist() == [LIMIT]
    with pytest.raises(spiking.ExactnessError, match="step 1024"):
        sim.run(1)


def test_guard_sees_a_potential_that_was_set(device):
    sim = spiking.Simulator(guarded_network(0, 1), device)
    sim.run(2, {"in": [[0, 0]]})
    sim.set_state("p", potential=LIMIT - 1)
    with pytest.raises(spiking.ExactnessError, match="step 2"):
        sim.run(1)


def test_a_batch_too_large_for_the_device_is_refused_at_once(net, device):
    net.population("q", 1_000_000)
    with pytest.raises(MemoryError, match="smaller batch"):
        spiking.Simulator(net, device, batch=10**8)


def test_masks_are_not_taken_for_indices(net):
    with pytest.raises(TypeError, match=r"targets .* booleans"):
        net.connect("in", "p", sources=0, targets=np.arange(4) < 2, weights=1)
    with pytest.raises(TypeError, match=r"booleans; np\.argwhere"):
        spiking.Simulator(net, "cpu").run(5, {"in": np.ones((5, 2), bool)})


def test_an_integer_too_large_for_a_float(net):
    with pytest.raises(ValueError, match=r"threshold .* too large"):
        net.update("p", threshold=10**400)


def test_rules_take_narrow_numpy_numbers(net):
    net.population("q", 300)
    net.connect("q", "q", rule=spiking.FixedInDegree(np.uint8(100)), weights=1)
    net.connect("q", "q", rule=spiking.FixedProbability(np.float16(1)), weights=1)
    assert [len(each) for each in net.projections] == [30_000, 90_000]
