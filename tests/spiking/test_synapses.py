"""Synapse models, named inputs, noise and graded synapses, as they run."""

import copy
import json

import numpy as np
import pytest

from tests.spiking import synapse_models as own
from tests.spiking.models import given_spikes
from tests.spiking.reference import DATA
from tests.spiking.simulated import simulate_the_gpu
from tests.spiking.synapse_models import Cell, Gated, Precise, Unreliable
from workbench import spiking
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking._engine.floating import layout


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("simulator", marks=[pytest.mark.slow, pytest.mark.compiler]),
    ]
)
def device(request, monkeypatch):
    """The third is the GPU's loop on the kernel simulator."""
    if request.param == "simulator":
        simulate_the_gpu(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


def assert_as_expected(net, device, steps=120, learn=True):
    sim, given = spiking.Simulator(net, device), given_spikes(steps)
    spikes, cells, synapses = own.expected(sim, steps, given, learn)
    found = sim.run(steps, {"in": given}, learn=learn).spikes("p")
    assert len(spikes) > 30 and found[["step", "neuron"]].values.tolist() == spikes
    np.testing.assert_allclose(sim.state("p", "v"), [each.v for each in cells], atol=1e-4)
    for name, elements in synapses.items():
        for key, column in sim.synapses(name).items():
            np.testing.assert_allclose(column, [getattr(each, key) for each in elements], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("learn", [True, False])
def test_a_step_has_the_documented_order(learn, device):
    assert_as_expected(own.mixed(), device, learn=learn)


@pytest.mark.parametrize(("tiles", "shortest", "is_staged"), [(3, 1, True), (4, 3, False)])
def test_any_layout(tiles, shortest, is_staged, device, monkeypatch):
    def choose(circuit, needs, trials, device):
        tiling = layout.cut(circuit, needs, tiles, 2, 3)._replace(staged=is_staged * needs.signals * needs.graded.span)
        return tiling._replace(workers=128, in_shared=True) if device.is_gpu else tiling._replace(workers=2)

    monkeypatch.setattr(layout, "choose", choose)
    monkeypatch.setattr(synapse_values, "PIECE_SYNAPSES", 7)
    assert_as_expected(own.mixed(20, shortest), device, 80)


@pytest.mark.parametrize(("size", "degree", "delays"), [(300, 290, 1), (500, 3, spiking.Uniform(2, 200))])
def test_graded_synapses_are_a_product_with_a_matrix(size, degree, delays, device):
    net, values = own.network(), np.random.default_rng(0).random(size)
    net.population("held", size, model=Precise, tau=1e30, v=values)
    net.population("p", size, model=Cell)
    columns = {"rule": spiking.FixedInDegree(degree), "weights": spiking.Normal(0, 1), "delays": delays}
    net.connect("held", "p", sends="v", to="slow", limit=1, name="graded", **columns)
    sim = spiking.Simulator(net, device, batch=2)
    table = sim.synapses("graded")
    wanted = np.bincount(table.target, table.weight * values[table.source])
    found = sim.run(3, states={"p": {"slow_input": range(size)}}).state("p", "slow_input")
    np.testing.assert_allclose(found, np.tile(wanted, (6, 1)), rtol=1e-6, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "degree", "trials"), [(5000, 500, None), (90_000, 5, None), (200, 50, 400)])
def test_a_gpus_blocks_see_each_others_signals(size, degree, trials):
    """Every neuron sums whole numbers that grow by one in each step, so a signal that is read too early shows."""
    net = own.network()
    net.population("counting", size, model=Precise, tau=1e30, v=0)
    net.population("one", 1, model=Precise, tau=1e30)
    net.population("p", size, model=Precise, tau=1e30, v=0)
    net.connect("one", "counting", rule=spiking.AllToAll(), weights=1, sends="v", limit=1)
    net.connect("counting", "p", rule=spiking.FixedInDegree(degree), weights=1, sends="v", limit=2000)
    sim = spiking.Simulator(net, "cuda", batch=trials)
    sim.run(2000)
    assert (sim.state("p", "v") == degree * sum(range(2000))).all()


def noisy():
    net = own.mixed()
    net.update("p", sigma=0.05)
    net.population("precise", 3, model=Precise)
    net.background("p", rate_hz=300, weight=0.2, to="shunt", name="background")
    net.connect(
        "p", "precise", rule=spiking.AllToAll(), weights=0.1, plasticity=Unreliable(), delays=4, name="unreliable"
    )
    net.connect("precise", "p", rule=spiking.AllToAll(), weights=1e-4, sends="v", to="slow", limit=100, delays=9)
    return net


def bits(sim):
    tables = [sim.synapses(each.name) for each in sim.network.projections if each.name]
    return [each.values.tobytes() for each in tables] + [sim.state(name, "v").tobytes() for name in ("p", "precise")]


@pytest.mark.parametrize("batch", [None, 2])
def test_a_run_that_is_cut_and_resumed_keeps_its_bits(batch, device, tmp_path):
    whole, cut = (spiking.Simulator(noisy(), device, batch=batch) for _ in range(2))
    for sim, parts in (whole, [40]), (cut, [1, 0, 17, 22]):
        for steps in parts:
            sim.run(steps)
        sim.set_state("shunting", weight=spiking.Uniform(0, 3))
        sim.set_state("graded", weight=0.02)
        sim.set_state("gated", rate=[[0.01], [0.03]] if batch else 0.03, trace=0.5)
        sim.set_state("triplet", w_max=spiking.Uniform(5, 9))
        sim.set_state("background", rate_hz=[[100], [900]] if batch else 900)
        sim.set_state("p", s=0.3)
        sim.run(3)
    cut.save(tmp_path / "sim.npz")
    twins = cut, copy.copy(cut), spiking.Simulator.resume(tmp_path / "sim.npz", device, models=own.OWN)
    spikes = whole.run(40).spikes("p")
    for twin in twins:
        assert len(spikes) and twin.run(40).spikes("p").equals(spikes) and bits(twin) == bits(whole)
    fresh = spiking.Simulator(noisy(), device, batch=batch)
    twins[2].reset(), twins[2].run(30), fresh.run(30)
    assert bits(twins[2]) == bits(fresh)


def test_a_stored_checkpoint_goes_on_as_it_did_where_it_was_saved():
    """It is of `noisy` after 40 steps, and the spikes are those that the saving simulator gave next."""
    wanted = json.loads((DATA / "resumed_spikes.json").read_text())["checkpoint_v3_synapses.npz"]
    sim = spiking.Simulator.resume(DATA / "checkpoint_v3_synapses.npz", "cpu", models=own.OWN)
    assert sim.run(60).spikes("p")[["step", "neuron"]].values.tolist() == wanted


def test_noise_has_its_distribution_and_its_own_stream(device):
    def draws(names, batch=None, seed=0):
        net = own.network(seed)
        net.population("precise", 100, model=Precise)
        for name in names:
            net.population(name, 100, model=Cell, sigma=2**-20)
        states = {name: {"v": range(100)} for name in names} | {"precise": {"drawn": range(100), "bounded": range(100)}}
        return spiking.Simulator(net, device, batch=batch).run(200, states=states)

    first, more = draws(["a"]), draws(["b", "a"], batch=2)
    v = first.state("a", "v").to_numpy(float) * 2**20
    xi = v[1:] - (1 - 0.025) * v[:-1]
    error = 4 / np.sqrt(xi.size)
    assert abs(xi.mean()) < error and abs(xi.std() - 1) < error and abs((xi**4).mean() - 3) < 10 * error
    assert abs((xi[1:] * xi[:-1]).mean()) < error and abs((xi[:, 1:] * xi[:, :-1]).mean()) < error
    assert np.array_equal(more.state("a", "v").loc[0], first.state("a", "v"))
    for other in more.state("a", "v").loc[1], more.state("b", "v").loc[0], draws(["a"], seed=1).state("a", "v"):
        assert (other.to_numpy() != first.state("a", "v").to_numpy()).mean() > 0.99
    even, cut = (first.state("precise", name).to_numpy() for name in ("drawn", "bounded"))
    assert 2 <= even.min() < 2.01 and 3.99 < even.max() < 4 and abs(even.mean() - 3) < error
    assert cut.min() >= 0 and abs(cut.mean() - 2.0183) < 1.4 * error  # the mean of that truncated normal


def test_each_event_of_a_synapse_has_its_own_draw(device):
    net = own.network()
    net.input("in", 1)
    net.population("p", 200, model=Precise, tau=1e30, v=0)
    net.connect("in", "p", rule=spiking.AllToAll(), weights=0.1, plasticity=Unreliable(0.25), delays=2, name="s")
    sim = spiking.Simulator(net, device)
    sim.run(9, {"in": [[0, 0]] * 50 + [[5, 0]] * 50})
    table = sim.synapses("s")
    assert abs(table.released.mean() - 25) < 1.3 and 3.4 < table.released.std() < 5.3 and (table["last"] == 1.75).all()
    np.testing.assert_allclose(sim.state("p", "v"), 0.1 * table.released, rtol=1e-9)
    assert (table.weight == 0.1).all()


def test_float64_keeps_a_long_time_constant_and_the_time(device):
    net = own.network()
    net.population("p", 2, model=Precise, tau=[1e9, 1e7])
    sim = spiking.Simulator(net, device)
    recording = sim.run(100, states={"p": {"v": [1, 0], "clock": [0]}})
    np.testing.assert_allclose(1 - sim.state("p", "v"), -np.expm1([-25e-9, -25e-7]), rtol=1e-6)
    assert recording.state("p", "v").iloc[-1].tolist() == sim.state("p", "v").tolist()[::-1]
    assert recording.state("p", "clock")[0].tolist() == [0.25 * step for step in range(100)]


@pytest.mark.parametrize("every", [1, 7, 100])
def test_recorded_synapses_equal_those_read_between_runs(every, device):
    recorded, stepped = (spiking.Simulator(noisy(), device, batch=2) for _ in range(2))
    wanted = {"gated": {"weight": [5, 0, 30]}, "unreliable": {"last": [7]}, "p": {"v": [3]}}
    recorded.run(5), stepped.run(5)
    recording, steps = recorded.run(70, states=wanted, every=every), [k for k in range(5, 75) if (k + 1) % every == 0]
    assert recording.state("gated", "weight").index.tolist() == [(trial, step) for trial in (0, 1) for step in steps]
    for step in steps[-12:]:
        stepped.run(step + 1 - stepped.step)
        for name, variables in wanted.items():
            ((variable, chosen),) = variables.items()
            assert np.array_equal(
                recording.state(name, variable).xs(step, level="step"), stepped.state(name, variable)[:, chosen]
            )


def pair(device, batch=None, **columns):
    net = own.network()
    net.input("in", 1)
    net.population("p", 2, model=Precise, tau=1e30, v=0)
    net.connect("in", "p", rule=spiking.AllToAll(), name="s", **columns)
    return spiking.Simulator(net, device, batch=batch)


@pytest.mark.parametrize("plasticity", [None, Unreliable(1)])
def test_a_spike_in_flight_arrives_with_the_new_weight(plasticity, device):
    sim = pair(device, weights=1, delays=[2, 9], plasticity=plasticity)
    sim.run(5, {"in": [[0, 0]]})
    sim.set_state("s", weight=[3, -500])
    sim.run(5)
    assert sim.state("p", "v").tolist() == [1, -500] and sim.synapses("s").weight.tolist() == [3, -500]
    sim.reset()
    assert sim.state("s", "weight").tolist() == [1, 1]


def test_each_trial_has_its_own_weights_parameters_and_rates(device):
    sim = pair(device, 2, weights=1, plasticity=Unreliable(1))
    sim.set_state("s", weight=[[1, 2], [3, 4]], chance=[[1, 1], [0, 1]])
    sim.run(2, {"in": [[0, 0, 0], [1, 0, 0]]})
    assert sim.state("p", "v").tolist() == [[1, 2], [0, 4]]
    with pytest.raises(ValueError, match="trials share the weights"):
        pair(device, 2, weights=1).set_state("s", weight=[[1], [2]])
    net = own.network()
    net.input("in", 2, rate_hz=0)
    net.population("p", 2, model=Precise, tau=1e30, v=0)
    net.connect("in", "p", rule=spiking.OneToOne(), weights=1)
    sim = spiking.Simulator(net, device, batch=2)
    sim.set_state("in", rate_hz=[[0, 4000], [40_000, 0]])
    counts = sim.run(100, record={"in": "spikes"}).counts("in")
    sim.run(1)
    assert (
        np.array_equal(sim.state("p", "v"), counts)
        and (abs(counts - [[0, 100], [1000, 0]]) <= [[0, 40], [130, 0]]).all()
    )


def test_a_value_beyond_the_limit_ends_the_run(device):
    sim = pair(device, weights=[1, -3], plasticity=Unreliable(1), limit=2)
    with pytest.raises(spiking.LimitError, match=r"projection 's', step 4: .*limit="):
        sim.run(9, {"in": [[3, 0]]})
    net = own.network()
    net.population("p", 3, model=Cell, drive=[0, 0, 1])
    net.connect("p", "p", rule=spiking.OneToOne(), weights=0, sends="v", to="slow", limit=0.6)
    sim = spiking.Simulator(net, device)
    with pytest.raises(ValueError, match=r"limit=0\.6"):
        sim.set_state("p", v=-0.7)
    with pytest.raises(spiking.LimitError, match=r"projection 'p -> p', step 2: .*limit="):
        sim.run(9)


def test_a_synapse_that_is_not_finite_ends_the_run(device):
    net = own.network()
    net.population("p", 1, model=Cell, v=2)
    net.connect("idle", "p", sources=0, targets=0, weights=1, plasticity=Gated(1e30, trace=1e30), to="fast", name="s")
    with pytest.raises(spiking.DivergenceError, match="projection 's', step 0"):
        spiking.Simulator(net, device).run(3)


def test_a_variable_that_is_set_is_sent_in_the_next_step(device):
    net = own.network()
    net.population("a", 1, model=Precise, tau=1e30, v=1)
    net.population("p", 2, model=Cell)
    net.connect("a", "p", rule=spiking.AllToAll(), weights=1, delays=[1, 3], sends="v", to="slow", limit=9)
    sim, found = spiking.Simulator(net, device), []
    for value in 2, 5:
        sim.set_state("a", v=value)
        found += sim.run(3, states={"p": {"slow_input": [0, 1]}}).state("p", "slow_input").values.tolist()
    assert found == [[2, 2]] * 3 + [[5, 2], [5, 2], [5, 5]]
