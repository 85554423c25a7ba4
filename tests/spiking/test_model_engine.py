"""Networks of neuron models give the same results however they are laid out, cut into runs, batched or saved."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from tests.spiking import models
from tests.spiking.models import Counter
from tests.spiking.reference import DATA
from tests.spiking.simulated import simulate_the_gpu
from workbench import spiking
from workbench._runtime import pieces
from workbench.device import Device, resolve
from workbench.spiking._engine import recorders
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating import layout, synapses
from workbench_kernels.spiking.floating.gpu import STATIC_SHARED_BYTES


@pytest.fixture
def lay_out(monkeypatch):
    """Makes small networks take the paths that otherwise only large ones do."""

    def apply(tiles, window, plastic_window, in_shared, threads):
        def choose(circuit, needs, trials, device):
            tiling = layout.cut(circuit, needs, tiles, window, plastic_window)
            fits = (
                8 * tiling.ring_size + 4 * needs.rows * tiling.layout.tile_size + STATIC_SHARED_BYTES
                <= device.max_shared_bytes
            )
            return tiling._replace(
                in_shared=bool(in_shared and fits), workers=threads if device.is_gpu else min(tiles, 2)
            )

        monkeypatch.setattr(layout, "choose", choose)

    return apply


def rows(recording, name="p"):
    return recording.spikes(name).drop(columns="time_ms").to_numpy()


def assert_as_expected(net, steps, device):
    given, sim = models.given_spikes(steps), spiking.Simulator(net, device)
    spikes, v, weights = models.expected(net, steps, given)
    assert len(spikes) > steps and np.array_equal(rows(sim.run(steps, {"in": given})), spikes)
    np.testing.assert_allclose(sim.state("p", "v"), v, atol=1e-3)
    for name, wanted in weights.items():
        np.testing.assert_allclose(sim.synapses(name).weight, wanted, atol=1e-4)


@pytest.mark.parametrize("plasticity", [None, models.RULE])
@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 40), (15, 15), (7, 300)])
def test_any_delays(shortest, longest, plasticity, device):
    assert_as_expected(models.counters(1, 60, longest, shortest, plasticity=plasticity), longest + 60, device)


@pytest.mark.parametrize("window", [1, 4])
def test_delays_with_gaps_between_them(window, device, lay_out):
    net = models.counters(8, longest=3, plasticity=models.RULE)
    for name, rule in ("static", None), ("plastic", models.RULE):
        columns = {"rule": spiking.FixedInDegree(3), "weights": 2, "plasticity": rule}
        net.connect("p", "p", delays=lambda i, j: 20 + 30 * (i % 3) + j % 2, name=name, **columns)
        net.connect("p", "p", delays=spiking.Uniform(100, 110), name=f"drawn {name}", **columns)
    lay_out(3, window, window, True, 128)
    assert_as_expected(net, 200, device)


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.parametrize(("tiles", "in_shared"), [(1, True), (3, False)])
def test_the_gpus_loop_on_the_simulator(tiles, in_shared, monkeypatch):
    def choose(circuit, needs, trials, device):
        return layout.cut(circuit, needs, tiles, 7, 3)._replace(in_shared=in_shared)

    monkeypatch.setattr(layout, "choose", choose)
    simulate_the_gpu(monkeypatch)
    assert_as_expected(models.counters(2, 60, 70, 5, plasticity=models.RULE), 130, "cpu")


def skip_one_tile_on_a_small_card(tiles, device):
    if tiles == 1 and 0 < resolve(device).max_shared_bytes < 160_000:
        pytest.skip("this forced layout needs more shared memory than the card has")


@pytest.mark.parametrize(
    "tiling", [(1, 40, 40, True, 64), (3, 7, 1, True, 128), (7, 1, 6, False, 64), (33, 40, 3, False, 640)]
)
def test_any_layout(tiling, device, lay_out, monkeypatch):
    skip_one_tile_on_a_small_card(tiling[0], device)
    lay_out(*tiling)
    monkeypatch.setattr(synapses, "_PIECE_SYNAPSES", 500)
    assert_as_expected(models.counters(2, 150, plasticity=models.RULE), 100, device)


def test_one_thread_does_the_tasks_of_those_that_are_missing(lay_out, monkeypatch):
    lay_out(3, 7, 1, False, 2)
    monkeypatch.setattr(pieces, "thread_count", lambda: 1)
    monkeypatch.setattr(recorders, "_LOG_SPIKES", 0)  # so that the loop often stops for a full log
    assert_as_expected(models.counters(2, 150, plasticity=models.RULE), 100, "cpu")


@pytest.mark.parametrize("tiles", [1, 9])
def test_nothing_is_dropped_when_every_neuron_fires(tiles, device, lay_out, monkeypatch):
    skip_one_tile_on_a_small_card(tiles, device)
    lay_out(tiles, 1, 1, True, 128)
    monkeypatch.setattr(recorders, "_LOG_SPIKES", 300)
    net = models.network()
    net.population("p", 1500, model=Counter, I_e=1e6)
    net.connect("p", "p", rule=spiking.AllToAll(), weights=0.5, delays=lambda source, _: 1 + source % 2)
    sim = spiking.Simulator(net, device)
    assert np.array_equal(rows(sim.run(4)), np.indices((4, 1500)).reshape(2, -1).T)
    assert (sim.state("p", "excited") == 750).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "trials", "longest"), [(30, 3000, 20), (3000, 50, 60), (70_000, 1, 255), (600_000, 1, 9)]
)
def test_gpu_equals_cpu_when_the_work_fills_the_card(size, trials, longest):
    net = models.counters(3, size, longest, fan_in=3)
    net.background("p", rate_hz=5000, weight=1)
    on_cpu, on_gpu = (spiking.Simulator(net, device, batch=trials) for device in ("cpu", "cuda"))
    assert on_gpu.run(longest + 20).spikes("p").equals(on_cpu.run(longest + 20).spikes("p"))
    assert np.array_equal(on_gpu.state("p", "v"), on_cpu.state("p", "v"))


@pytest.mark.parametrize("tiles", [1, 3])
def test_neurons_that_were_alike_can_be_set_apart(tiles, device, lay_out):
    """The CPU reads a constant only once where a stretch of neurons shares it."""
    lay_out(tiles, 1, 1, False, 128)
    net, size = models.network(), 2500
    net.population("p", size, model=Counter, I_e=1, threshold=6)
    sim, thresholds = spiking.Simulator(net, device, batch=2), np.full((2, size), 6)
    assert (sim.run(12, record="counts").counts("p") == 2).all()
    thresholds[1, -1] = 2
    sim.set_state("p", threshold=thresholds, I_e=[[1], [2]])
    assert np.array_equal(sim.run(12, record="counts").counts("p"), 12 // (thresholds // [[1], [2]]))
    drive = np.arange(size) % 3
    sim.reset()
    counts = sim.run(12, record="counts", currents={"p": np.tile(drive, (12, 1))}).counts("p")
    assert (counts == 2 * (1 + drive)).all()


@pytest.mark.parametrize(("shared_bytes", "blocks"), [(227 << 10, 3), (163 << 10, 2), (99 << 10, 1)])
def test_trials_that_wait_for_room_get_small_blocks(shared_bytes, blocks):
    circuit, none = Circuit(models.counters(1, 800)), layout.Delays([], 0)
    needs = layout.Needs(17, 2, layout.Delays(list(range(1, 41)), 10**5), none, none, 0, 0, 0)
    card = Device("cuda:0", "any", 2**34, 100, 90, shared_bytes)
    tiling = layout.choose(circuit, needs, 3000, card)
    used = 8 * tiling.ring_size + 4 * needs.rows * tiling.layout.tile_size + STATIC_SHARED_BYTES
    assert tiling.in_shared and blocks * used <= shared_bytes and blocks * tiling.workers <= 768


def noisy(seed=0):
    net = models.network(seed=seed)
    net.input("thalamus", 30, rate_hz=300)
    net.population("p", 300, model=spiking.LIF, v=spiking.Uniform(-70, -55), tau_m=spiking.Normal(10, 1))
    net.population("q", 50, model=spiking.Izhikevich, I_e=8)
    net.background("p", rate_hz=9000, weight=22.5, name="noise")
    delays, rule = spiking.Normal(1.5, 0.75, low=0.05), spiking.STDP(20, 20, 1, -1.05, 0, 60)
    net.connect("p", "p", rule=spiking.FixedProbability(0.1), weights=spiking.Normal(-9, 30), delays_ms=delays)
    net.connect(
        "thalamus", "p", rule=spiking.FixedInDegree(3), weights=30, delays_ms=delays, plasticity=rule, name="in"
    )
    net.connect("q", "p", rule=spiking.FixedTotal(999), weights=spiking.Uniform(0, 60), plasticity=rule, name="qp")
    net.connect("p", "q", rule=spiking.FixedOutDegree(5), weights=0.3, delays=spiking.Uniform(1, 90))
    return net


def outcome(sim, *recordings):
    spikes = np.concatenate([rows(each) for each in recordings])
    return [
        spikes.tolist(),
        *(each.tobytes() for each in (sim.state("p", "v"), sim.state("q", "u"), sim.synapses("qp").weight.values)),
    ]


def test_the_same_seed_gives_the_same_bits_however_the_run_is_cut(device):
    whole, cut, other = (spiking.Simulator(noisy(seed), device) for seed in (0, 0, 1))
    wanted = outcome(whole, whole.run(400))
    assert len(wanted[0]) > 100 and wanted != outcome(other, other.run(400))
    assert outcome(cut, *[cut.run(steps) for steps in (1, 0, 7, 200, 1, 191)]) == wanted
    cut.reset()
    assert outcome(cut, cut.run(400)) == wanted


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("split", [0, 3, 250])
def test_a_checkpoint_keeps_everything(split, batch, device, tmp_path):
    sim = spiking.Simulator(noisy(), device, batch=batch)
    sim.run(split)
    sim.set_state("p", I_e=30, C_m=spiking.Uniform(200, 300))
    sim.set_state("noise", rate_hz=9500)
    sim.save(tmp_path / "sim.npz")
    twins = spiking.Simulator.resume(tmp_path / "sim.npz", device, models=models.OWN), pickle.loads(pickle.dumps(sim))
    wanted = outcome(sim, sim.run(150))
    for twin in twins:
        assert outcome(twin, twin.run(150)) == wanted
    sim.reset(), twins[0].reset()
    assert outcome(twins[0], twins[0].run(150)) == outcome(sim, sim.run(150))


def test_a_checkpoint_resumes_in_another_layout(device, lay_out, tmp_path):
    net, given = models.counters(4, 100, plasticity=models.RULE), models.given_spikes(120)
    sim = spiking.Simulator(net, "cpu")
    first = sim.run(70, {"in": given[given[:, 0] < 70]})
    sim.save(tmp_path / "sim.npz")
    lay_out(5, 9, 4, True, 64)
    second = spiking.Simulator.resume(tmp_path / "sim.npz", device, models=models.OWN).run(
        50, {"in": given[given[:, 0] >= 70]}
    )
    assert np.array_equal(np.concatenate([rows(first), rows(second)]), models.expected(net, 120, given)[0])


def test_a_checkpoint_asks_for_the_users_models(tmp_path):
    spiking.Simulator(noisy(), "cpu").save(tmp_path / "sim.npz")
    with pytest.raises(ValueError, match=r"pass models=\[Counter\]"):
        spiking.Simulator.resume(tmp_path / "sim.npz")
    other = spiking.neuron_model(type("Counter", (models.Song,), {}))
    with pytest.raises(ValueError, match="its Counter has threshold"):
        spiking.Simulator.resume(tmp_path / "sim.npz", models=[other])
    with pytest.raises(ValueError, match=r"only AltAILIF.*LIF.*sim\.save"):
        noisy().save(tmp_path / "net")
    assert not (tmp_path / "net").exists()


def test_the_second_checkpoint_format_still_resumes():
    """Saved after 70 steps of this network."""
    net, given = models.counters(5, 12, plasticity=models.RULE), models.given_spikes(70)
    sim = spiking.Simulator.resume(DATA / "checkpoint_v2.npz", "cpu", models=models.OWN)
    spikes, _, weights = models.expected(sim.network, 130, given)
    assert np.array_equal(rows(sim.run(60)), spikes[spikes[:, 0] >= 70]) and len(sim.network.projections) == len(
        net.projections
    )
    np.testing.assert_allclose(sim.synapses("lp").weight, weights["lp"], atol=1e-4)


def test_trials_are_independent(device):
    net = models.counters(6, plasticity=models.RULE)
    given = [models.given_spikes(80, seed) for seed in range(3)]
    sim = spiking.Simulator(net, device, batch=3)
    found = rows(sim.run(80, {"in": np.concatenate([np.insert(each, 0, i, axis=1) for i, each in enumerate(given)])}))
    learned = sim.synapses("li")
    for trial, each in enumerate(given):
        spikes, _, weights = models.expected(net, 80, each)
        assert np.array_equal(found[found[:, 0] == trial, 1:], spikes)
        np.testing.assert_allclose(learned[learned.trial == trial].weight, weights["li"], atol=1e-4)


def test_each_trial_has_its_own_noise_and_may_have_its_own_parameters(device):
    alone, batch = spiking.Simulator(noisy(), device), spiking.Simulator(noisy(), device, batch=3)
    batch.set_state("p", V_th=[[-55], [-55], [1000]])
    counts = batch.run(300).counts("p")
    assert np.array_equal(counts[0], alone.run(300).counts("p"))
    assert counts[1].any() and not np.array_equal(counts[0], counts[1]) and not counts[2].any()


def test_learning_can_be_switched_off_for_a_run(device):
    sim = spiking.Simulator(noisy(), device)
    before = sim.synapses("qp").weight
    sim.run(300, learn=False)
    assert sim.synapses("qp").weight.equals(before)
    sim.run(300)
    assert not sim.synapses("qp").weight.equals(before)


def test_each_projection_keeps_its_own_rule(device):
    net = models.counters(7, plasticity=models.RULE)
    net.connect(
        "p",
        "p",
        rule=spiking.OneToOne(),
        weights=1,
        plasticity=dataclasses.replace(models.RULE, a_post=0.5, tau_pre=9),
        name="own",
    )
    assert_as_expected(net, 90, device)


def test_a_copy_goes_on_by_itself(device):
    sim = spiking.Simulator(noisy(), device)
    sim.run(100)
    twin = copy.deepcopy(sim)
    assert outcome(sim, sim.run(100)) == outcome(twin, twin.run(100))


def test_sums_are_exact_over_a_wide_range(device):
    net = models.network()
    net.input("in", 1)
    net.population("p", 2, model=Counter, threshold=1e30)
    net.connect("in", "p", sources=0, targets=[0, 0, 0, 1], weights=[1e6, -1e6, 0.0625, 1e-2])
    sim = spiking.Simulator(net, device)
    sim.run(2, {"in": [[0, 0]] * 1024})
    np.testing.assert_allclose(sim.state("p", "excited"), [1024e6 + 64, 10.24], rtol=1e-7)
    assert sim.state("p", "inhibited").tolist() == [-1024e6, 0]
    net.connect("in", "p", sources=0, targets=0, weights=1e30)
    with pytest.raises(OverflowError, match="overflow"):
        spiking.Simulator(net, device)


def test_a_state_that_is_not_finite_ends_the_run(device):
    net = models.network()
    net.population("fine", 3, model=Counter)
    net.population("p", 4, model=spiking.Izhikevich)
    sim = spiking.Simulator(net, device, batch=2)
    currents = np.zeros((2, 9, 4))
    currents[1, 5, 2] = -1e38
    sim.set_state("p", a=1e30, b=0, u=0, v=-70)
    sim.set_state("p", a=[[0] * 4, [0, 0, 1e9, 0]], b=0.2, u=-14)
    with pytest.raises(spiking.DivergenceError, match=r"'p', neuron 2, step \d of trial 1") as caught:
        sim.run(9, currents={"p": currents})
    assert sim.step == caught.value.step
    with pytest.raises(spiking.DivergenceError):
        sim.run(1)
    sim.reset()
    assert len(sim.run(3).steps) == 3


def test_currents_and_recorded_state(device):
    net = models.network(dt_ms=0.5)
    net.population("a", 2, model=Counter, I_e=1, threshold=1000)
    net.population("b", 2, model=Counter, threshold=1000)
    sim = spiking.Simulator(net, device)
    sim.run(2)
    currents = {"a": [1, 2, 3], "b": [[1, 0], [0, 5], [2, 2]]}
    recording = sim.run(3, currents=currents, potentials={"a": [1]}, states={"b": {"v": [1, 0], "excited": [0]}})
    assert recording.potentials("a")[1].to_dict() == {2: 4, 3: 7, 4: 11}
    assert recording.state("b", "v").values.tolist() == [[0, 1], [5, 1], [7, 3]]
    assert recording.state("b", "excited")[0].tolist() == [0, 0, 0] and sim.state("a", "I_e").tolist() == [1, 1]
    for wrong, message in [
        ({"currents": {"a": [1, 2]}}, r"\[step\] = \[3\]"),
        ({"currents": {"a": [1, 2, np.nan]}}, "nan at index 2"),
        ({"currents": {"no Song": [1, 2, 3]}}, "I_e"),
        ({"states": {"a": {"w": [0]}}}, "no state variable of Counter named 'w'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sim.run(3, **wrong)


@pytest.mark.parametrize("mean", [0.002, 1.28, 40])
def test_a_background_draws_poisson_counts(mean, device):
    net = models.network()
    net.population("p", 400, model=Counter, threshold=1e9)
    net.background("p", rate_hz=mean * 1e4, weight=2)
    net.background("p", rate_hz=mean * 1e4, weight=-0.5)
    recording = spiking.Simulator(net, device).run(1000, states={"p": {"excited": range(400), "inhibited": range(400)}})
    up, down = (
        recording.state("p", "excited").to_numpy(float) / 2,
        recording.state("p", "inhibited").to_numpy(float) * -2,
    )
    for counts in (up, down):
        assert (counts == counts.round()).all()
        assert abs(counts.mean() - mean) < 4 * np.sqrt(mean / counts.size)
        assert abs(counts.var() - mean) < 4 * np.sqrt((mean + 2 * mean**2) / counts.size)
    for one, other in [(up, down), (up[1:], up[:-1]), (up[:, 1:], up[:, :-1])]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 4 / np.sqrt(one.size)


def test_the_recorded_spikes_of_a_poisson_input_are_those_that_arrived(device):
    net = models.network()
    net.input("in", 3, rate_hz=[0, 200, 20_000])
    net.population("p", 3, model=Counter, threshold=1e9)
    net.connect("in", "p", rule=spiking.OneToOne(), weights=1)
    sim = spiking.Simulator(net, device, batch=2)
    counts = sim.run(2000, record={"in": "spikes"}).counts("in")
    sim.set_state("in", rate_hz=0)
    sim.run(5)
    assert np.array_equal(sim.state("p", "v"), counts) and (np.abs(counts - [0, 40, 4000]) <= [0, 26, 260]).all()
    with pytest.raises(ValueError, match="draws its own"):
        sim.run(1, {"in": [[0, 2005, 0]]})


def test_nothing_to_simulate(device):
    sim = spiking.Simulator(models.network(), device)
    assert sim.run(3).spikes("no LIF").columns.tolist() == ["step", "neuron", "time_ms"] and sim.step == 3
