"""Writing a neuron model."""

import math
import types

import numpy as np
import pytest

from tests.spiking import models
from workbench import launch, spiking
from workbench.spiking._engine.floating import loops
from workbench_kernels.spiking import model


def boost(x):
    return x


@spiking.neuron_model
class Edited:
    v: spiking.State = 0.0

    def step(self, excitation, inhibition, dt):
        self.v += boost(dt)
        return False


def simulator(model, device="cpu", size=1, **parameters):
    net = models.network() if model in models.ALL else spiking.Network(dt_ms=0.1)
    net.population("p", size, model=model, **parameters)
    return spiking.Simulator(net, device)


def test_hodgkin_huxley_follows_its_python_in_float64(device):
    currents = [0, 4, 10, 20]
    recording = simulator(models.HodgkinHuxley, device, 4, I_e=currents).run(500, potentials={"p": range(4)})
    for i, current in enumerate(currents):
        cell = types.SimpleNamespace(I_e=current, sodium=120, v=-65.0, m=0.053, h=0.596, n=0.318)
        fires, v = np.transpose([(models.HodgkinHuxley.step(cell, 0, 0, 0.1), cell.v) for _ in range(500)])
        assert recording.spikes("p").query(f"neuron == {i}").step.tolist() == np.flatnonzero(fires).tolist()
        np.testing.assert_allclose(recording.potentials("p")[i], v, atol=0.1)
    assert recording.counts("p").tolist() == [0, 1, 4, 5]


def test_changing_a_parameter_prepares_again_and_compiles_nothing(device):
    sim = simulator(spiking.LIF, device, 2)
    sim.run(1)
    before = (loops.gpu_loop if device == "cuda" else loops.cpu_loop).cache_info().misses
    sim.set_state("p", tau_m=[5, 20], v=-60)
    sim.run(100)
    np.testing.assert_allclose(sim.state("p", "v"), -70 + 10 * np.exp([-2, -0.5]), atol=1e-3)
    simulator(spiking.LIF, device, 7, C_m=100).run(1)
    assert (loops.gpu_loop if device == "cuda" else loops.cpu_loop).cache_info().misses == before
    with pytest.raises(ValueError, match="tau_m must be positive"):
        sim.set_state("p", tau_m=0, v=0)
    assert sim.state("p", "tau_m").tolist() == [5, 20] and sim.potential("p").max() < -60


def test_prepare_may_take_one_neuron_at_a_time(device):
    sim = simulator(models.HodgkinHuxley, device, 4, g_Na=[-500, 120, 0, 120], I_e=10)
    assert sim.run(100).counts("p").tolist() == [0, 1, 0, 1] and sim.potential("p")[0] == sim.potential("p")[2]


@pytest.mark.slow
def test_an_edit_to_a_helper_takes_effect(device, monkeypatch):
    sim = simulator(Edited, device)
    sim.run(1)
    monkeypatch.setitem(globals(), "boost", lambda x: 10 * x)
    sim.run(1)
    assert sim.state("p", "v") == pytest.approx(1.1)


def typo(self, excitation, inhibition, dt):
    self.v += self.drvie


def changes_a_parameter(self, excitation, inhibition, dt):
    self.drive *= 2


def calls_a_method(self, excitation, inhibition, dt):
    return self.prepare(dt)


def calls_nothing_known(self, excitation, inhibition, dt):
    self.v = math.sqr(self.v)


def model_with(step):
    fields = {"drive": 0.5, "v": 0.0, "__annotations__": {"drive": float, "v": spiking.State}}
    return spiking.neuron_model(type("Mine", (), fields | {"step": step, "prepare": lambda self, dt: None}))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (typo, r"self\.drvie, which is not declared.*\n.*test_models\.py.*\n +self\.v \+= self\.drvie"),
        (changes_a_parameter, r"changes the parameter 'drive'.*\n.*\n +self\.drive \*= 2"),
        (calls_a_method, "plain function"),
        (lambda self, current: False, r"step\(self, excitation, inhibition, dt\)"),
    ],
)
def test_a_mistake_is_found_when_the_class_is_made(step, message):
    with pytest.raises(TypeError, match=message):
        model_with(step)


def test_a_compiler_error_points_at_the_users_line(device):
    sim = simulator(model_with(calls_nothing_known), device)
    with pytest.raises(
        launch.CompileError, match=r"(?s)Mine\.step.*sqr.*test_models\.py.*self\.v = math\.sqr"
    ) as caught:
        sim.run(1)
    assert len(str(caught.value).splitlines()) <= 6 and sim.step == 0


def test_a_subclass_has_its_parents_attributes():
    @spiking.neuron_model
    class Tiring(spiking.Izhikevich):
        a = 0.1
        fatigue: "spiking.State" = 0.0
        leak: float

    found = model.describe(Tiring)
    assert list(found.states) == ["v", "u", "fatigue"] and found.parameters["a"] == 0.1
    net = spiking.Network(dt_ms=1)
    with pytest.raises(TypeError, match="no default for leak"):
        net.population("p", 1, model=Tiring)
    net.population("p", 1, model=Tiring, leak=0)
    assert net.populations["p"].parameters["leak"].tolist() == [0]


lif_step = spiking.LIF.step


@pytest.mark.slow
def test_a_model_can_build_on_another(device):
    @spiking.neuron_model
    class Adapting(spiking.LIF):
        tau_a: float = 100.0
        fatigue: spiking.State = 0.0

        def prepare(self, dt):
            super().prepare(dt)
            self.kept = math.exp(-dt / self.tau_a)

        def step(self, excitation, inhibition, dt):
            fires = lif_step(self, excitation, inhibition - self.fatigue, dt)
            self.fatigue = self.kept * self.fatigue + fires
            return fires

    tired, plain = (simulator(each, device, I_e=500).run(2000).spikes("p").step for each in (Adapting, spiking.LIF))
    assert tired[0] == plain[0] and 2 < len(tired) < len(plain)


def test_populations_are_checked():
    net = models.network()
    for keywords, message in [
        ({"model": spiking.LIF, "tau": 3}, "LIF has no parameter or state variable 'tau'; it has C_m"),
        ({"model": spiking.LIF, "threshold": 1}, "LIF has no parameter"),
        ({"model": spiking.LIF, "v": [1, 2, 3]}, "one for each neuron"),
        ({"model": spiking.LIF, "t_ref": -1}, "t_ref"),
        ({"model": dict}, "neuron_model"),
        ({}, "cannot share"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            net.population("p", 2, **keywords)
    with pytest.raises(ValueError, match="dt_ms"):
        spiking.Network().population("p", 2, model=spiking.LIF)
