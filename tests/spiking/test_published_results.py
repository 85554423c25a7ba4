"""Each example shows the effect that its paper reports."""

import numpy as np
import pytest

from workbench import spiking
from workbench.spiking.examples import brunel, tsodyks, vogels, wang


@pytest.mark.slow
def test_brunels_regimes(device):
    sim = brunel.simulator(neurons=2500, device=device)
    sim.run(1000, record=None)
    recording = sim.run(3000)
    rates_hz, cv = (each.groupby("trial").mean() for each in (recording.rates("e"), recording.intervals("e")))
    activity = recording.population_rate("e").rate_hz.to_numpy().reshape(4, -1)
    spectra = np.abs(np.fft.rfft(activity - activity.mean(axis=1, keepdims=True)))
    peaks_hz, swings = spectra.argmax(axis=1) / 0.3, activity.std(axis=1) / activity.mean(axis=1)
    assert rates_hz.rate[0] > 250 and cv.cv[0] < 0.1
    np.testing.assert_allclose(rates_hz.rate[1:], [60.7, 37.7, 5.5], rtol=0.3)  # the paper's table 1
    assert 150 < peaks_hz[1] < 210 and swings[3] > 2 * swings[2]


@pytest.mark.parametrize("target_hz", [5, pytest.param(10, marks=pytest.mark.slow)])
def test_inhibition_learns_to_hold_the_target_rate(target_hz, device):
    sim = spiking.Simulator(vogels.network(1000, target_hz=target_hz), device)
    assert sim.run(500, record="counts").rates("e").rate.mean() > 50
    sim.run(450_000, record=None)
    rates_hz = sim.run(30_000, record="counts").rates("e").rate
    assert rates_hz.mean() == pytest.approx(target_hz, rel=0.25)


def test_depressing_synapses_make_population_bursts(device):
    sim = spiking.Simulator(tsodyks.network(), device)
    sim.run(5000, record=None)
    recording = sim.run(50_000, states={"e to e": {"x": range(1000)}}, every=100)
    share = recording.population_rate("e", bin_ms=10).rate_hz.to_numpy() / 100  # of the neurons, in each bin
    resources, bursts = recording.state("e to e", "x").mean(axis=1).to_numpy(), np.flatnonzero(share[1:-2] > 0.4) + 1
    assert 2 <= len(bursts) <= 20 and np.median(share) < 0.1
    assert resources[bursts + 2].mean() < resources[bursts - 2].mean()


def test_a_decision_outlasts_its_stimulus(device):
    sim = spiking.Simulator(wang.network(1000, w_plus=1.8), device)

    def rates_hz(steps):
        recording = sim.run(steps, record="counts")
        return [recording.rates(name).rate.mean() for name in "ab"]

    before = rates_hz(3000)
    wang.stimulate(sim, -0.5)
    rates_hz(10_000)
    wang.stimulate(sim, None)
    rates_hz(5000)
    loser, winner = rates_hz(3000)
    assert max(before) < 6 and loser < 4 and winner > 12
