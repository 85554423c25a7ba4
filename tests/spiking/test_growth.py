"""Memory and work grow with the job, and a recording that outgrows memory is kept."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest

from tests.spiking import models
from workbench import spiking
from workbench.spiking._engine import recorders
from workbench.spiking._engine.floating import history, layout


def test_building_takes_as_many_calls_for_each_part_however_many_there_are():
    def calls(count):
        with cProfile.Profile() as profile:
            net = spiking.Network(dt_ms=0.1)
            for i in range(count):
                net.population(f"p{i}", 2, model=spiking.Izhikevich)
                net.background(f"p{i}", rate_hz=5, weight=1, name=f"noise{i}")
                for k in range(3):
                    net.connect("p0", f"p{i}", sources=0, targets=1, weights=5, name=f"{i}.{k}")
            spiking.Simulator(net, "cpu")
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(400) < 10.2 * calls(40)


@pytest.mark.parametrize("delays", [1000, [1, 1000] * 500, range(1, 1001)], ids=["one", "two", "all"])
def test_long_delays_onto_a_few_neurons_take_little_memory(delays, monkeypatch):
    """A ring or a history that spanned the delay would take 16,000 bytes for each neuron."""
    monkeypatch.setattr(layout, "cpu_threads", lambda: 2)  # the memory grows with the root of the number of tiles
    net, size = models.network(), 50_000
    net.population("p", size, model=models.Counter, I_e=1, threshold=400)
    net.population("few", 10, model=models.Counter, threshold=1e9)
    net.connect("p", "few", rule=spiking.FixedInDegree(100), weights=1, delays=delays)
    spiking.Simulator(net, "cpu").run(1)
    tracemalloc.start()
    try:
        sim = spiking.Simulator(net, "cpu")
        sim.run(1400, record=None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1600 * size
    assert sim.potential("few").sum() == sum(
        (sent + net.projections[0].delays < 1400).sum() for sent in (399, 799, 1199)
    )


@pytest.mark.parametrize("batch", [None, 2])
def test_the_history_grows_with_the_spikes_in_flight(batch, device, monkeypatch):
    monkeypatch.setattr(history, "_FREE_BYTES", 0)
    net = models.network()
    net.population("p", 3000, model=models.Counter, I_e=np.arange(3000) % 7, threshold=60)
    net.population("few", 10, model=models.Counter, threshold=1e9)
    net.connect("p", "few", rule=spiking.FixedInDegree(30), weights=1, delays=[3, 200] * 150)
    sim = spiking.Simulator(net, device, batch=batch)
    assert sim._simulation._history.entries.nbytes < 100 * 3010 * (batch or 1)
    spikes, synapses = sim.run(500).spikes("p"), sim.synapses(0)
    arrivals = spikes.merge(synapses, left_on="neuron", right_on="source")
    assert len(spikes) == (batch or 1) * sum(500 // -(-60 // (i % 7)) for i in range(3000) if i % 7)
    assert sim.potential("few").sum() == (arrivals.step + arrivals.delay < 500).sum()
    assert sim._simulation._history.entries.nbytes < 32 * len(spikes)


def busy(device):
    net = models.network()
    net.population("p", 100, model=models.Counter, I_e=20)
    return spiking.Simulator(net, device)


def test_traces_that_cannot_fit_are_refused_before_the_run(device):
    sim = busy(device)
    with pytest.raises(MemoryError, match="Record less"):
        sim.run(10**12, potentials={"p": range(100)})
    assert sim.step == 0


def test_spikes_that_outgrow_the_limit_are_kept(device):
    sim = busy(device)
    sim._most_recorded_bytes = 100_000
    with pytest.raises(MemoryError, match="Record less") as caught:
        sim.run(10**12)
    assert sim.step > 200 and (caught.value.recording.counts("p") == sim.step).all()


def test_a_failed_allocation_keeps_the_run_so_far(monkeypatch):
    sim, blank = busy("cpu"), recorders.CpuRecorder.blank

    def blank_once(*arguments):
        monkeypatch.setattr(recorders.CpuRecorder, "blank", lambda *_: np.empty(2**60, np.uint8))
        return blank(*arguments)

    monkeypatch.setattr(recorders.CpuRecorder, "blank", blank_once)
    with pytest.raises(MemoryError) as caught:
        sim.run(1000)
    assert sim.step > 0 and (caught.value.recording.counts("p") == sim.step).all()
