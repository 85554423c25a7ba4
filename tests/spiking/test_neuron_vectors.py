"""Known answers from NEST and Brian2, in float64."""

import json

import numpy as np
import pytest

from tests.spiking import models
from tests.spiking.reference import DATA
from workbench import spiking

KEPT = json.loads((DATA / "neuron_vectors.json").read_text())
FULL = [*KEPT, "nest_iaf_psc_exp_network", "brian2_stdp_closed_loop"]
TOLERANCE_MV = {"LIF": 1e-3, "ConductanceLIF": 1e-3, "AdEx": 0.1, "Izhikevich": 0.1}
IZHIKEVICH_STEPS = 500  # after which rounding has moved some spikes


def connect(net, pre, table, **more):
    columns = {"sources": table["source"], "targets": table["target"], "delays": table["delay_steps"]}
    net.connect(pre, "p", weights=table["weight"], **columns, **more)


def check_neurons(case, device):
    net, model = models.network(case["dt_ms"]), case["model"]
    net.input("in", case["n_inputs"])
    net.population("p", case["n"], model=getattr(spiking, model), **case["parameters"], **case["initial"])
    connect(net, "in", case["input_synapses"])
    if "synapses" in case:
        connect(net, "p", case["synapses"])
    sim = spiking.Simulator(net, device)
    recording = sim.run(case["steps"], {"in": case["input_spikes"]}, potentials={"p": case["traced"]})
    exact = IZHIKEVICH_STEPS if model == "Izhikevich" else case["steps"]
    found, wanted = recording.spikes("p")[["step", "neuron"]].to_numpy(), np.array(case["expected"]["spikes"])
    assert found[found[:, 0] < exact].tolist() == sorted(wanted[wanted[:, 0] < exact].tolist())
    assert np.abs(recording.counts("p") - np.bincount(wanted[:, 1], minlength=case["n"])).max() <= 1
    difference = recording.potentials("p").to_numpy() - np.transpose(case["expected"]["v"])
    assert np.abs(difference[:exact]).max() < TOLERANCE_MV[model]


def check_stdp(case, device):
    net, parameters, currents = models.network(case["dt_ms"]), dict(case["parameters"]), None
    rule = spiking.STDP(*map(parameters.pop, ["tau_pre", "tau_post", "a_pre", "a_post", "w_min", "w_max"]))
    net.input("in", case["n_pre"])
    if "post_spikes" in case:
        net.population("p", case["n_post"], model=models.Counter, threshold=1e6)
        currents = {"p": np.zeros((case["steps"], case["n_post"]))}
        currents["p"][tuple(np.transpose(case["post_spikes"]))] = 1e7
    else:
        net.population("p", case["n_post"], model=models.Song, **parameters)
    connect(net, "in", case["synapses"], plasticity=rule, name="learning")
    sim = spiking.Simulator(net, device)
    spikes = sim.run(case["steps"], {"in": case["pre_spikes"]}, currents=currents).spikes("p")
    assert spikes[["step", "neuron"]].values.tolist() == sorted(case.get("post_spikes") or case["expected"]["spikes"])
    np.testing.assert_allclose(sim.synapses("learning").weight, case["expected"]["weights"], rtol=0, atol=1e-5)


def check(case, device):
    (check_stdp if case["model"] == "STDP" else check_neurons)(case, device)


@pytest.mark.parametrize("name", KEPT)
def test_known_answers(name, device):
    check(KEPT[name], device)


@pytest.mark.parametrize("name", FULL)
def test_all_known_answers(name, device, reference_data):
    check(json.loads((reference_data / "vectors" / "neurons" / f"{name}.json").read_text()), device)
