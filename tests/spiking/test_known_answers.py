"""The simulator against KNP's own results and against the plain reference."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.spiking import reference
from workbench import spiking


@pytest.mark.parametrize("case", reference.read_cases(reference.DATA / "vectors.json"), ids=lambda case: case["name"])
def test_gives_knps_spikes_and_potentials(case, device):
    assert reference.simulate(case, device) == case["expected"]
    assert reference.expected(case)[0] == case["expected"]


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("name", ["unit", "edges", "flags", "networks", "wide", "saved_network"])
def test_passes_every_vector(name, guarded, device, reference_data, force):
    if guarded:
        force(window=4, guarded=True)
    for case in reference.read_cases(reference_data / "vectors" / "spiking" / f"{name}.json"):
        assert reference.simulate(case, device) == case["expected"], case["name"]


def test_one_neuron_worked_by_hand(device):
    net = spiking.Network()
    net.input("in", 1)
    net.population("p", 1, threshold=10, leak=-1, is_diff=True, is_reset=False)
    net.connect("in", "p", sources=0, targets=0, weights=7, delays=2)
    net.connect("p", "p", sources=0, targets=0, weights=5, inhibitory=True)
    recording = spiking.Simulator(net, device).run(7, {"in": [[0, 0], [1, 0], [1, 0]]}, potentials={"p": [0]})
    assert recording.potentials("p")[0].tolist() == [-1, 0, 6, 9, 3, 2, 1]
    assert recording.spikes("p").values.tolist() == [[3, 0]]


def check_in_two_runs(case, split, device):
    wanted, neurons = reference.expected(case)
    sim = spiking.Simulator(reference.build(case), device)
    first = sim.run(split, reference.inputs_of(case, 0, split))
    second = sim.run(case["steps"] - split, reference.inputs_of(case, split))
    assert reference.outcome(case, sim, first, second) == wanted
    for name, population in neurons.items():
        assert sim.activity_time(name).tolist() == [each["activity_time"] for each in population]
        assert sim.pre_impact_potential(name).tolist() == [each["pre_impact_potential"] for each in population]


def test_random_networks_split_anywhere_equal_the_reference(device):
    sizes = st.lists(st.integers(1, 70), min_size=1, max_size=3)

    @given(st.integers(0, 2**32), sizes, st.integers(1, 64), st.sampled_from([8, 300, 40_000]), st.integers(0, 80))
    def check(seed, sizes, longest_delay, scale, split):
        check_in_two_runs(reference.random_case(seed, sizes, longest_delay, 80, scale, fan_in=2), split, device)

    check()


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        {"tiles": 3, "window": 4, "is_tiled": True},
        {"tiles": 4, "window": 1, "is_tiled": True},
        {"tiles": 2, "window": 64, "is_tiled": True},
        {"window": 1},
        {"tiles": 2, "window": 5},
        pytest.param({"window": 3, "wide": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_layout_gives_the_same_results(layout, guarded, device, force):
    force(**layout, guarded=guarded)
    check_in_two_runs(reference.random_case(1, sizes=(150, 33), longest_delay=13), 17, device)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_network_wider_than_a_block(guarded, device, force):
    force(tiles=2, window=2, is_tiled=True, guarded=guarded)
    check_in_two_runs(reference.random_case(2, sizes=(2500,), longest_delay=5, steps=16, fan_in=3), 9, device)
