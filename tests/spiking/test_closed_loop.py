"""Single steps, each with its own inputs and its own wishes, add up to one long run."""

import numpy as np
import pytest

from tests.spiking import models, reference
from workbench import spiking

STEPS = 80
HALF = STEPS // 2
NETWORKS = {
    "integer": lambda: (reference.build(reference.random_case(7)), "p0"),
    "plastic": lambda: (models.counters(1, 60, plasticity=models.RULE), "p"),
}


def varying_spikes(net):
    """From none to several in a step, and none at all for longer than any delay."""
    rows = spiking.poisson_spikes(np.full(net.inputs["in"], 0.3), STEPS, seed=1)
    return rows[(rows[:, 0] < 15) | (rows[:, 0] > 60)]


@pytest.mark.parametrize("kind", NETWORKS)
def test_single_steps_equal_longer_runs(kind, device):
    net, name = NETWORKS[kind]()
    rows, stepped, whole = varying_spikes(net), spiking.Simulator(net, device), spiking.Simulator(net, device)
    record, recordings = {name: "counts"}, []
    for step in range(STEPS):
        record[name] = "spikes" if step % 7 == 3 else "counts"  # the same dict, changed in place
        recordings.append(stepped.run(1, {"in": rows[rows[:, 0] == step]}, record=record, learn=step < HALF))
        assert (name in recordings[-1].spike_sources) == (step % 7 == 3)
    wanted = np.zeros((STEPS, len(whole.potential(name))), np.int64)
    for first in 0, HALF:
        spikes = whole.run(HALF, {"in": rows[rows[:, 0] // HALF == first // HALF]}, learn=not first).spikes(name)
        wanted[spikes.step, spikes.neuron] = 1
    assert wanted.any()
    assert np.array_equal([each.counts(name) for each in recordings], wanted)
    assert np.array_equal(stepped.potential(name), whole.potential(name))
