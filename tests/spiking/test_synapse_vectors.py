"""Known answers from Brian2, in float64. Each case brings the source of its models' methods."""

import functools
import json
import math

import numpy as np
import pytest

from workbench import spiking

BUILT_IN = {"tsodyks_markram": spiking.TsodyksMarkram, "inhibitory_stdp": spiking.InhibitorySTDP}
NAMES = [*BUILT_IN, "voltage_triplet", "graded_nmda", "gap_junctions"]


@functools.cache
def model_of(decorator, lines, parameters, states):
    methods = {}
    exec("\n".join(lines), {"math": math}, methods)
    annotations = dict.fromkeys(parameters, float) | dict.fromkeys(states, spiking.State)
    return decorator(type("Given", (), methods | {"__annotations__": annotations}))


@pytest.mark.parametrize(("name", "synapse"), [*((name, None) for name in NAMES), *BUILT_IN.items()])
def test_known_answers(name, synapse, device, reference_data):
    case = json.loads((reference_data / "vectors" / "synapses" / f"brian2_{name}.json").read_text())

    def made(decorator, kind, part):
        return model_of(decorator, *map(tuple, (case["equations"][kind], part["parameters"], part["initial"])))

    net = spiking.Network(dt_ms=case["dt_ms"])
    net.input("in", case["n_inputs"])
    net.population(
        "p", case["n"], model=made(spiking.neuron_model, "neuron", case), **case["parameters"], **case["initial"]
    )
    for each in case["projections"]:
        given = {key: each[key] for key in ("name", "to", "sends", "limit") if key in each}
        if "parameters" in each:
            model = synapse or made(spiking.synapse_model, "synapse", each)
            given["plasticity"] = model(**each["parameters"], **each["initial"])
        ends = {"sources": each["source"], "targets": each["target"]}
        net.connect(each["pre"], "p", weights=each["weight"], delays=each["delay_steps"], **ends, **given)
    sim, wanted = spiking.Simulator(net, device), case["expected"]
    recording = sim.run(case["steps"], {"in": case["input_spikes"]}, potentials={"p": case["traced"]}, every=10)
    assert recording.spikes("p")[["step", "neuron"]].values.tolist() == sorted(wanted["spikes"])
    np.testing.assert_allclose(recording.potentials("p").T, wanted["v"], rtol=0, atol=case["tolerances"]["v"])
    for projection, variables in wanted["synapses"].items():
        for key, values in variables.items():
            np.testing.assert_allclose(sim.synapses(projection)[key], values, rtol=0, atol=case["tolerances"][key])
