"""Writing a synapse model, and the mistakes that can be made in it and in connecting it."""

import math
import random
from random import gauss

import numpy as np
import pytest

from tests.spiking import synapse_models as own
from tests.spiking.synapse_models import Cell, Gated, Precise
from workbench import launch, spiking
from workbench.spiking._engine.floating import loops

TABLE = np.float32([1, 2, 3])


def synapse(on_pre, **more):
    annotations = {"gain": float, "weight": spiking.State, "x": spiking.State}
    fields = {"gain": 0.5, "x": 0.0, "__annotations__": annotations, "on_pre": on_pre}
    return spiking.synapse_model(type("Mine", (), fields | more))


def network(plasticity=None, model=spiking.LIF, **more):
    net = spiking.Network(dt_ms=0.1)
    net.input("in", 1)
    net.population("p", 2, model=model)
    net.connect(
        **{"pre": "in", "post": "p", "rule": spiking.AllToAll(), "weights": 1, "name": "s"} | more,
        plasticity=plasticity,
    )
    return net


def writes_to_post(self, post):
    post.v += self.weight
    return 0


def changes_a_parameter(self, post):
    self.gain *= 2
    return self.weight


def misreads_post(self, post):
    return post.calcium


def draws_with_numpy(self, post):
    return self.weight * np.random.rand()


def chance():
    return random.random()


def draws_in_a_helper(self, post):
    return self.weight * chance()


def draws_by_name(self, post):
    return gauss(0, 1)


def kick(target):
    target.v = 0


def writes_in_a_helper(self, post):
    kick(post)
    return self.weight


def returns_nothing(self, post):
    self.x += 1


def looks_up(self, post):
    return TABLE[int(self.weight)]


@pytest.mark.parametrize(
    ("on_pre", "message"),
    [
        (writes_to_post, r"changes post\.v; a synapse changes only itself.*post\.v \+= self\.weight"),
        (changes_a_parameter, r"changes the parameter 'gain'.*self\.gain \*= 2"),
        (misreads_post, r"post\.calcium, and its target is a LIF.*return post\.calcium"),
        (draws_with_numpy, r"spiking\.Noise.*np\.random\.rand"),
        (draws_in_a_helper, r"spiking\.Noise.*random\.random"),
        (draws_by_name, r"spiking\.Noise.*gauss"),
        (lambda self: 0, r"on_pre\(self, post\)"),
    ],
)
def test_a_mistake_is_found_before_anything_is_compiled(on_pre, message):
    with pytest.raises(TypeError, match=f"(?s){message}") as caught:
        network(synapse(on_pre)())
    assert "test_writing_synapses.py" in str(caught.value)


@pytest.mark.parametrize(
    ("on_pre", "message"),
    [(writes_in_a_helper, r"target\.v = 0"), pytest.param(returns_nothing, "return", marks=pytest.mark.slow)],
)
def test_a_compiler_error_points_at_the_users_line(on_pre, message):
    with pytest.raises(launch.CompileError, match=rf"(?s)Mine\.on_pre.*{message}") as caught:
        spiking.Simulator(network(synapse(on_pre)()), "cpu").run(1)
    assert "test_writing_synapses.py" in str(caught.value)


@pytest.mark.slow
def test_a_bad_index_raises(device):
    sim = spiking.Simulator(network(synapse(looks_up)(), weights=[2, 3]), device)
    with pytest.raises(IndexError, match=r"TABLE\[int"):
        sim.run(3, {"in": [[0, 0]]})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"plasticity": Gated}, r"Gated\(\.\.\.\)"),
        ({"plasticity": type("Faster", (Gated,), {"rate": 1})()}, "decorated with @spiking.synapse_model"),
        ({"model": Cell}, "needs to=.*fast, slow, shunt"),
        ({"to": "ampa"}, "no input of LIF.step named 'ampa'; there are: 'excitation', 'inhibition'"),
        ({"pre": "p", "sends": "v", "limit": 100}, "needs to="),
        ({"pre": "p", "sends": "v", "to": "excitation"}, "needs limit="),
        ({"pre": "p", "sends": "C_m", "limit": 1}, "no state variable of LIF named 'C_m'"),
        ({"sends": "v", "limit": 1}, "'in' is an input"),
        ({"pre": "p", "sends": "v", "limit": 1, "plasticity": spiking.TsodyksMarkram()}, "cannot go with"),
        ({"limit": 5}, "goes with plasticity= or sends="),
        ({"plasticity": spiking.TsodyksMarkram(), "limit": -1}, "limit"),
        ({"plasticity": spiking.TsodyksMarkram(), "weights": 0}, "all 0, so it needs limit="),
        ({"plasticity": spiking.TsodyksMarkram(U=[0.1, 0.2, 0.3])}, "one for each synapse"),
        ({"plasticity": spiking.TsodyksMarkram(U=spiking.Uniform(2, 3))}, "U must be from 0 to 1"),
        ({"plasticity": spiking.STDP(0, 1, 1, 1, 0, 1)}, "tau_pre must be positive"),
        ({"plasticity": spiking.STDP(1, 1, 1, 1, 2, 1)}, "w_min must be at most w_max"),
        ({"plasticity": spiking.InhibitorySTDP(0.1, w_max=-5)}, "outside its InhibitorySTDP's bounds of -5 to 0"),
        ({"model": spiking.AltAILIF, "to": "excitation"}, "fixed whole numbers"),
    ],
)
def test_connections_are_checked(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        network(**given)


def test_what_is_set_is_checked_and_compiles_nothing():
    sim = spiking.Simulator(own.mixed(), "cpu")
    sim.run(1)
    before, weights = loops.cpu_events.cache_info().misses, sim.state("triplet", "weight")
    for given, message in [
        ({"weight": 9}, "outside"),
        ({"w_max": 1e-4}, "outside"),
        ({"tau_x": -1, "weight": 0}, "positive"),
        ({"weight": [1, 2]}, "one for each synapse"),
        ({"weight": np.nan}, "finite"),
        ({"wieght": 1}, "it has weight, w_max"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sim.set_state("triplet", **given)
    assert np.array_equal(sim.state("triplet", "weight"), weights) and (sim.state("triplet", "tau_x") == 101).all()
    sim.set_state("triplet", tau_x=spiking.Uniform(50, 60))
    sim.run(1)
    assert loops.cpu_events.cache_info().misses == before
    with pytest.raises(ValueError, match="only a projection with a synapse model"):
        sim.run(1, states={"plain": {"weight": [0]}})


def test_a_projection_may_have_a_populations_name():
    sim = spiking.Simulator(network(name="p"), "cpu")
    sim.set_state("p", v=-60)
    sim.set_state("p", weight=4)
    assert sim.state("p", "v").tolist() == [-60, -60] and sim.state("p", "weight").tolist() == [4, 4]


def test_a_constant_that_float32_would_spoil_is_refused():
    single = spiking.neuron_model(type("Single", (Precise,), {}), dtype="float32")
    net = spiking.Network(dt_ms=0.1)
    net.population("fine", 1, model=single, tau=1e4)
    for give in (
        lambda **given: net.population("p", 1, model=single, **given),
        lambda **given: spiking.Simulator(net, "cpu").set_state("fine", **given),
    ):
        with pytest.raises(ValueError, match=r'decay.*neuron_model\(dtype="float64"\)'):
            give(tau=1e6)

    def prepare(self, dt):
        self.kept = math.exp(-dt / self.gain)

    with pytest.raises(ValueError, match=r'kept.*synapse_model\(dtype="float64"\)'):
        network(synapse(lambda self, post: self.kept, prepare=prepare)(gain=1e6))


def test_a_checkpoint_asks_for_the_same_synapse_model(tmp_path):
    def mine(loss=0.1, **more):
        def on_pre(self, post):
            self.x -= loss * post.v
            return self.weight

        return synapse(on_pre, **more)

    spiking.Simulator(network(mine()()), "cpu").save(tmp_path / "sim.npz")
    assert (
        spiking.Simulator.resume(tmp_path / "sim.npz", "cpu", models=[mine()]).network.projections[0].plasticity.gain
        == 0.5
    )
    for models, message in [
        ([], r"pass models=\[Mine\]"),
        ([mine(0.11)], "saved with another Mine"),
        ([mine(on_post=lambda self, post: setattr(self, "x", 1))], "saved with another Mine"),
        ([spiking.synapse_model(mine(), dtype="float64")], "float32.*float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            spiking.Simulator.resume(tmp_path / "sim.npz", "cpu", models=models)


def test_the_triplet_rule_potentiates_only_at_high_rates():
    """Sjöström's protocol, as in figure 4 of Pfister and Gerstner: 60 pairs in which the target fires 10 ms first."""
    net, periods = own.network(), np.array([400, 80])  # 10 and 50 Hz
    net.input("pre", 2)
    net.input("post", 2)
    net.population("p", 2, model=Cell)
    net.connect("post", "p", rule=spiking.OneToOne(), weights=9, to="fast")
    net.connect("pre", "p", rule=spiking.OneToOne(), weights=1, to="shunt", plasticity=spiking.TripletSTDP(3), name="s")
    spikes = np.array([[period * pair, line] for line, period in enumerate(periods) for pair in range(60)])
    sim = spiking.Simulator(net, "cpu")
    sim.run(24_100, {"post": spikes, "pre": spikes + np.array([40, 0])})
    slow, fast = sim.state("s", "weight")
    assert 0.5 < slow < 0.8 and 1.3 < fast < 1.9


def test_integer_networks_record_every_nth_step():
    net = spiking.Network()
    net.population("p", 1, threshold=1000, leak=1)
    sim = spiking.Simulator(net, "cpu")
    sim.run(3)
    assert sim.run(200, potentials={"p": [0]}, every=70).potentials("p")[0].to_dict() == {69: 70, 139: 140}
