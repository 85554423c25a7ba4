"""The cortical microcircuit and the plastic benchmark fire at their published rates."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from workbench import spiking
from workbench.bench._areas import spiking as bench
from workbench.bench._results import WrongResult
from workbench.experiments import cortex
from workbench.spiking.examples import microcircuit, plastic

# Romaro et al. (2021), Neural Computation 33:1993, over 60 s.
PUBLISHED_CV = {
    "poisson": [0.938, 0.916, 0.891, 0.873, 0.847, 0.809, 0.924, 0.819],
    "dc": [0.936, 0.909, 0.875, 0.862, 0.82, 0.775, 0.923, 0.788],
}


@pytest.mark.slow
def test_a_tenth_fires_as_in_nest(device):
    rates_hz = bench.settled_rates_hz(spiking.Simulator(microcircuit.network(0.1), device))
    bench.check_microcircuit(rates_hz, 0.1)
    with pytest.raises(WrongResult):
        bench.check_microcircuit(rates_hz * 1.3, 0.1)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("drive", PUBLISHED_CV)
def test_the_whole_has_the_published_rates_and_irregularity(drive):
    sim = spiking.Simulator(microcircuit.network(drive=drive), "cuda")
    sim.run(5000, record=None)
    recording = sim.run(600_000)
    bench.check_microcircuit(np.array([recording.rates(name).rate.mean() for name in microcircuit.POPULATIONS]), 1)
    # With the sample's standard deviation. Dividing by n reads low for the many neurons that fire only a few times.
    tables = [recording.intervals(name).query("intervals >= 2") for name in microcircuit.POPULATIONS]
    found = [(each.cv * np.sqrt(each.intervals / (each.intervals - 1))).mean() for each in tables]
    np.testing.assert_allclose(found, PUBLISHED_CV[drive], atol=0.03)


def test_the_plastic_network_learns_within_its_bounds(device):
    sim = spiking.Simulator(plastic.network(1000), device)
    sim.run(500, record=None)
    weights = sim.synapses("e to e").weight
    assert len(weights) == 800**2 and 0 <= weights.min() < 87.8 < weights.max() <= 175.6


def test_the_experiment_reports_what_one_long_recording_gives(device):
    rows = list(cortex.microcircuit(scale=0.02, duration_s=0.65, device=device))
    sim = spiking.Simulator(microcircuit.network(0.02), device)
    sim.run(5000)
    recording = sim.run(1500)
    assert (rows[-1]["time_s"], rows[-1]["progress"]) == (0.65, 1) and rows[-1]["real_time_factor"] > 0
    for name in microcircuit.POPULATIONS:
        assert rows[-1][f"{name}_hz"] == pytest.approx(recording.rates(name).rate.mean())
    cortex.draw(figure := Figure(), pd.DataFrame(rows), rows[-1])
    assert sum(len(line.get_xdata()) for line in figure.axes[0].get_lines()) == len(rows[-1]["view"].spikes) > 100
