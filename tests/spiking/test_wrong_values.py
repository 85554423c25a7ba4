"""Values that would be changed or ignored in silence are either used rightly or refused."""

import numpy as np
import pytest

from tests.spiking import models
from workbench import spiking


def one_neuron(model, dt_ms=0.1, **parameters):
    net = models.network(dt_ms)
    net.population("p", 1, model=model, **parameters)
    net.input("in", 1)
    return net


@pytest.mark.parametrize("model", [spiking.LIF, spiking.ConductanceLIF, spiking.AdEx])
@pytest.mark.parametrize(
    ("dt_ms", "t_ref", "steps"), [(0.1, 2.04, 21), (0.1, np.float32(0.3), 3), (0.3, 2.1, 7), (1, 0.4, 1), (1, 0, 0)]
)
def test_the_refractory_period_is_rounded_up_as_in_nest(model, dt_ms, t_ref, steps):
    spikes = spiking.Simulator(one_neuron(model, dt_ms, I_e=1e6, t_ref=t_ref), "cpu").run(50).spikes("p")
    assert set(np.diff(spikes.step)) == {steps + 1}


def test_a_held_neuron_does_not_fire(device):
    sim = spiking.Simulator(one_neuron(spiking.LIF, v=0, held=3), device)
    assert sim.run(5).spikes("p").step.tolist() == [3]


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        (spiking.LIF, {"V_reset": -55}, "V_reset must be below V_th"),
        (spiking.ConductanceLIF, {"V_th": -61}, "V_reset must be below V_th"),
        (spiking.AdEx, {"V_reset": -40}, "V_reset must be below V_peak"),
        (spiking.AdEx, {"V_reset": -45, "Delta_T": 0}, "V_reset must be below V_peak"),
        (spiking.AdEx, {"Delta_T": -1}, "Delta_T"),
        (spiking.ConductanceLIF, {"tau_syn_in": 0.05}, "tau_syn_in.*overshoots"),
        (spiking.AdEx, {"g_L": 3000}, "g_L.*overshoots"),
    ],
)
def test_senseless_parameters_are_refused_wherever_they_are_given(model, parameters, message):
    net = one_neuron(model)
    for give in (net.update, spiking.Simulator(net, "cpu").set_state, lambda _, **given: one_neuron(model, **given)):
        with pytest.raises(ValueError, match=message):
            give("p", **parameters)


def test_adex_without_its_exponential_spikes_at_the_threshold(device):
    """The times are those of NEST 3.10's aeif_psc_exp, whose integrator is adaptive."""
    net = one_neuron(spiking.AdEx, Delta_T=0, I_e=1000, V_th=-50, V_peak=-45)
    times = spiking.Simulator(net, device).run(1000).spikes("p").time_ms
    np.testing.assert_allclose(times, [9.1, 19.6, 32.0, 46.8, 64.9, 87.1], atol=1.5)


def test_a_conductance_that_eulers_method_would_overshoot_raises(device):
    def run(weight):
        net = one_neuron(spiking.ConductanceLIF, 1.0)
        net.connect("in", "p", rule=spiking.OneToOne(), weights=weight)
        return spiking.Simulator(net, device).run(20, {"in": [[0, 0]]}, potentials={"p": [0]})

    assert -80 < run(-189).potentials("p")[0].min() < -78
    with pytest.raises(spiking.DivergenceError, match=r"step 2.*overshoot"):
        run(-191)


@pytest.mark.parametrize(
    "columns",
    [{"weights": 5, "inhibitory": True}, {"weights": np.linspace(0, 11, 500)}, {"weights": spiking.Normal(5, 3)}],
)
def test_plastic_weights_start_within_their_bounds(columns):
    net, given = (
        one_neuron(spiking.LIF),
        {"rule": spiking.FixedTotal(500), "plasticity": spiking.STDP(9, 9, 1, 1, 0, 10)},
    )
    for weights in (10, spiking.Normal(5, 1), spiking.Uniform(0, 10)):
        net.connect("in", "p", weights=weights, **given)
    with pytest.raises(ValueError, match="outside its STDP's bounds of 0 to 10"):
        net.connect("in", "p", **columns, **given)
    assert len(net.projections) == 3


@pytest.mark.parametrize("model", [spiking.LIF, spiking.AltAILIF])
def test_a_function_of_the_indices_does_not_wrap_round(model):
    net = spiking.Network(dt_ms=0.1)
    net.population("p", 70_000, model=model)
    net.connect("p", "p", sources=0, targets=[1, 65_536], weights=lambda i, j: (i - j) ** 2 < 100)
    assert net.projections[0].weights.tolist() == [1, 0]


def test_units_and_masks_are_not_dropped():
    pq = pytest.importorskip("quantities")
    net = one_neuron(spiking.LIF)
    sim = spiking.Simulator(net, "cpu")
    for call in (
        lambda: net.update("p", tau_m=0.02 * pq.s),
        lambda: net.update("p", tau_m=[0.02 * pq.s]),
        lambda: net.background("p", rate_hz=1 * pq.kHz, weight=1),
        lambda: net.connect("in", "p", rule=spiking.AllToAll(), weights=[[1 * pq.nA]]),
        lambda: net.connect("in", "p", rule=spiking.AllToAll(), weights=1, delays_ms=lambda i, j: 0.1 * pq.s),
        lambda: sim.set_state("p", v=-0.06 * pq.V),
        lambda: sim.run(2, currents={"p": [1, 2] * pq.nA}),
    ):
        with pytest.raises(TypeError, match="has a unit"):
            call()
    with pytest.raises(TypeError, match="must be a number"):
        spiking.Uniform(1 * pq.s, 2 * pq.s)
    with pytest.raises(ValueError, match="masked"):
        net.update("p", I_e=np.ma.masked_less([1], 2))


def add_gain(self):
    self.v += self.gain


def add_current(self):
    self.v += self.I_e


def tire(self):
    self.gain *= 0.5


@spiking.neuron_model
class Integrator:
    I_e: float = 0.0
    gain: float = 1.0
    v: spiking.State = 0.0

    def step(self, excitation, inhibition, dt):
        add_current(self)


class Deaf(Integrator):
    def step(self, excitation, inhibition, dt):
        add_gain(self)


class Prepared(Integrator):
    def prepare(self, dt):
        self.gain = self.I_e * dt


def test_a_current_takes_effect_or_is_refused():
    def potential(model):
        net = spiking.Network(dt_ms=1)
        net.population("p", 1, model=model)
        sim = spiking.Simulator(net, "cpu")
        sim.run(3, currents={"p": [1, 2, 3]})
        return sim.potential("p").tolist()

    assert potential(Integrator) == [6]
    for model, message in (Deaf, "step reads none"), (Prepared, "prepare reads that too"):
        with pytest.raises(ValueError, match=message):
            potential(model)


def test_a_helper_cannot_change_a_parameter():
    with pytest.raises(TypeError, match=r"(?s)calls tire, which changes the parameter 'gain'.*self\.gain \*= 0\.5"):
        spiking.neuron_model(
            type("Tiring", (Integrator,), {"step": lambda self, excitation, inhibition, dt: tire(self)})
        )
