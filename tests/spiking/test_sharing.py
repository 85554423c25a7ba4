"""Threads, processes and displays that share a machine with a simulator."""

import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench import spiking
from workbench.spiking import recording, simulator
from workbench.spiking._engine.store import Store


def busy(size):
    net = spiking.Network()
    net.population("p", size, threshold=10, leak=1, potential=np.arange(size) % 10)
    net.connect("p", "p", rule=spiking.FixedOutDegree(2), weights=1, delays=3)
    return net


def count_spikes(size):
    return int(spiking.Simulator(busy(size), "cpu").run(10, record="counts").counts("p").sum())


def test_two_threads_take_turns(device):
    shared, alone = (spiking.Simulator(busy(3000), device) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: shared.run(50, record="counts").steps, range(40)))
    alone.run(2000)
    assert sorted(each.start for each in runs) == list(range(0, 2000, 50))
    assert np.array_equal(shared.potential("p"), alone.potential("p"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_pool_works_after_a_large_simulation():
    wanted = count_spikes(200_000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, which is the point here
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map_async(count_spikes, [200_000]).get(60) == [wanted]


def test_on_a_display_a_launch_is_short_even_if_every_neuron_fires(monkeypatch):
    monkeypatch.setattr(Store, "has_watchdog", lambda _: True)
    monkeypatch.setattr(simulator, "_EVENTS_IN_A_SECOND", 3000)
    assert [each.steps for each in spiking.Simulator(busy(100), "cpu").run(25)._outcomes] == [10, 10, 5]


def test_the_spikes_are_gone_through_once_for_all_populations(monkeypatch):
    net, passes, whole = spiking.Network(), [], recording.Recording._all_spikes
    for i in range(300):
        net.population(f"p{i}", i % 3, threshold=1 + i % 4, leak=1)
    monkeypatch.setattr(recording.Recording, "_all_spikes", lambda self: passes.append(1) or whole(self))
    run = spiking.Simulator(net, "cpu").run(12)
    assert [run.counts(f"p{i}").tolist() for i in range(300)] == [[12 // (1 + i % 4)] * (i % 3) for i in range(300)]
    assert len(passes) == 1


def test_an_input_can_be_recorded(device):
    net = busy(3)
    net.input("in", 9)
    sim = spiking.Simulator(net, device)
    run = sim.run(5, {"in": [[3, 8], [0, 1], [3, 8], [3, 2]]}, record={"in": "spikes"})
    assert run.spikes("in").values.tolist() == [[0, 1], [3, 2], [3, 8], [3, 8]] and run.counts("in")[8] == 2
    assert run.spike_sources == {"in": 9}
    with pytest.raises(ValueError, match=r"record=\{'in'"):
        sim.run(1).spikes("in")


def test_the_population_rate_is_binned():
    net = spiking.Network(dt_ms=0.5)
    net.population("p", 2, threshold=3, leak=[1, 0])
    sim = spiking.Simulator(net, "cpu")
    sim.run(1)
    run = sim.run(10)  # spikes in steps 2, 5 and 8
    assert run.population_rate("p", bin_ms=2).values.tolist() == [[0.5, 250], [2.5, 500], [4.5, 0]]
    assert run.rates("p").rate.tolist() == [600, 0] and run.intervals("p")["mean"][0] == 1.5
    with pytest.raises(ValueError, match="whole number of steps"):
        run.population_rate("p", bin_ms=0.7)
