import numpy as np
import pytest

from workbench import spiking

pytest.importorskip("neo")


@pytest.mark.parametrize("batch", [None, 2])
def test_neo_gets_every_spike_and_sample_at_its_time(batch):
    net = spiking.Network(dt_ms=0.5)
    net.population("p", 3, model=spiking.LIF, I_e=[0, 1000, 0])
    sim = spiking.Simulator(net, "cpu", batch=batch)
    sim.run(10)
    recording = sim.run(28, potentials={"p": [2, 1]})
    block = recording.to_neo()
    assert len(block.segments) == (batch or 1)
    segment = block.segments[-1]
    assert [train.magnitude.tolist() for train in segment.spiketrains] == [[], [12.0, 19.0], []]
    train, (signal,) = segment.spiketrains[1], segment.analogsignals
    assert (train.annotations, train.t_start, train.t_stop) == ({"population": "p", "neuron": 1}, 5, 19)
    assert (signal.dimensionality.string, signal.times[0], signal.times[-1]) == ("mV", 5.5, 19)
    assert signal.array_annotations["neuron"].tolist() == [2, 1]
    assert np.array_equal(signal.magnitude, recording.potentials("p")[-28:])
