"""The benchmark's network, and the experiment made of it."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from workbench import lab, spiking
from workbench.bench._areas import spiking as bench
from workbench.bench._results import WrongResult
from workbench.experiments import balanced_network
from workbench.spiking.examples import balanced


@pytest.mark.parametrize("workload", bench.WORKLOADS[:2], ids=lambda each: each.name)
def test_small_workloads_match_their_checksums(workload, device):
    columns = balanced.synapses(workload.neurons, workload.fan_out, device=device)
    sim = spiking.Simulator(balanced.network(workload.neurons, workload.drive, workload.threshold, columns), device)
    spikes = sim.run(1000).spikes(balanced.POPULATION)
    bench.check(workload, spikes.step, spikes.neuron)
    with pytest.raises(WrongResult):
        bench.check(workload, spikes.step + 1, spikes.neuron)


def test_every_neuron_is_a_target_whatever_the_size():
    assert np.array_equal(np.unique(balanced.synapses(150, 100)["targets"]), np.arange(150))


def test_experiment_reports_what_one_long_recording_gives(device):
    rows = list(balanced_network.spiking(neurons=200, duration_s=1.5, device=device))
    recording = spiking.Simulator(balanced.network(200, 4, 150, balanced.synapses(200, 100)), "cpu").run(1500)
    intervals = recording.intervals(balanced.POPULATION)
    assert len(rows) > 2 and (rows[-1]["time_ms"], rows[-1]["progress"]) == (1500, 1)
    assert rows[-1]["mean_rate_hz"] == pytest.approx(recording.rates(balanced.POPULATION, step_ms=1).rate.mean())
    assert rows[-1]["cv"] == pytest.approx(intervals[intervals.intervals >= 4].cv.mean())
    assert np.array_equal(rows[-1]["view"].spikes, recording.spikes(balanced.POPULATION).query("step >= 500"))


def test_a_silent_network_still_draws(tmp_path):
    params = {"neurons": 150, "drive": 0, "duration_s": 0.001, "device": "cpu"}
    run = lab.run(balanced_network.spiking, params, directory=tmp_path)
    assert run.metrics.mean_rate_hz.tolist() == [0]
    assert [ax.get_label() for ax in run.figure().axes] == ["raster", "now", "run"]


def test_experiment_refuses_sizes_that_it_cannot_build():
    with pytest.raises(ValueError, match="neurons must be from 100"):
        next(balanced_network.spiking(neurons=10**9))


def test_fast_firing_is_drawn_close_up():
    def spikes_in_a_row(inhibition):
        rows, figure = list(balanced_network.spiking(1000, 1, inhibition, 1.2, device="cpu")), Figure()
        balanced_network.draw(figure, pd.DataFrame(rows), rows[-1])
        raster = figure.axes[0]
        assert raster.get_xlim()[1] == 0
        return sum(len(line.get_xdata()) for line in raster.get_lines()) / raster.get_ylim()[1]

    assert all(5 < spikes_in_a_row(inhibition) <= 40 for inhibition in (2, 3.5, 8))
