"""Batches, state, recording, interruption and checkpoints."""

import copy
import json
import pickle
import signal

import numpy as np
import pytest

from tests.spiking import models, reference
from workbench import spiking
from workbench.spiking import simulator
from workbench.spiking._engine import recorders
from workbench.spiking._engine.integer import loops


@pytest.fixture(scope="module")
def case():
    case = reference.random_case(7)
    return case | {"expected": reference.expected(case)[0]}


def all_firing(size):
    net = spiking.Network()
    net.population("p", size, leak=1, leak_rev=False)
    return net


def trial_inputs(trials):
    return spiking.poisson_spikes(np.full((trials, 5), 0.3), 40, seed=trials)


@pytest.mark.parametrize("layout", [None, {"tiles": 2, "window": 4, "is_tiled": True}, {"guarded": True}], ids=str)
def test_each_trial_of_a_batch_is_its_own_run(case, layout, device, force):
    if layout:
        force(**layout)
    rows = trial_inputs(5)
    sim = spiking.Simulator(reference.build(case), device, batch=5)
    recording = sim.run(40, {"in": rows}, potentials={"p1": [4, 0]})
    spikes = recording.spikes("p1")
    assert spikes.values.tolist() == sorted(spikes.values.tolist())
    for trial in range(5):
        own = {"name": "in", "size": 5, "spikes": rows[rows[:, 0] == trial, 1:].tolist()}
        wanted = reference.expected(case | {"inputs": [own]})[0]
        assert spikes[spikes.trial == trial][["step", "neuron"]].values.tolist() == wanted["spikes"]["p1"]
        assert sim.potential("p0")[trial].tolist() == wanted["potential"]["p0"]
        assert recording.potentials("p1").loc[trial, 39].tolist() == [wanted["potential"]["p1"][i] for i in (4, 0)]


@pytest.mark.gpu
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize(("size", "trials"), [(30, 5000), (3000, 50), (70_000, 3), (200_000, 1)])
def test_gpu_equals_cpu_when_the_work_fills_the_card(size, trials, guarded, force, monkeypatch):
    net = reference.build(reference.random_case(size, sizes=(size,), longest_delay=20, fan_in=3))
    inputs = {"in": trial_inputs(trials)}
    on_cpu = spiking.Simulator(net, "cpu", batch=trials)
    wanted = on_cpu.run(40, inputs).spikes("p0")
    on_gpu = spiking.Simulator(net, "cuda", batch=trials)
    if guarded:
        monkeypatch.setattr(on_gpu._simulation._bounds, "safe_steps", lambda *_: 0)
    assert on_gpu.run(40, inputs).spikes("p0").equals(wanted)
    assert np.array_equal(on_gpu.potential("p0"), on_cpu.potential("p0"))


def test_reset_clears_spikes_in_flight(case, device):
    sim = spiking.Simulator(reference.build(case), device)
    sim.run(13, {"in": [[12, line] for line in range(5)]})
    sim.reset()
    assert reference.outcome(case, sim, sim.run(40, reference.inputs_of(case))) == case["expected"]


def test_later_changes_reach_only_new_simulators(device):
    leak = np.array([1, 2])
    net = spiking.Network()
    net.population("p", 2, threshold=100, leak=leak)
    leak[:] = 9
    old = spiking.Simulator(net, device)
    net.update("p", leak=5)
    net.connect("p", "p", rule=spiking.AllToAll(), weights=1)
    new = spiking.Simulator(net, device)
    old.reset(), old.run(3), new.run(3)
    assert (old.potential("p").tolist(), new.potential("p").tolist()) == ([3, 6], [15, 15])


def test_state_can_be_set_and_read(device):
    net = spiking.Network()
    net.population("p", 4, threshold=0, activity_time=[-3, 0, 2, -(2**63)], pre_impact_potential=8)
    sim = spiking.Simulator(net, device)
    assert sim.pre_impact_potential("p").tolist() == [8] * 4
    assert sim.activity_time("p").tolist() == [-3, 0, 2, -(2**63)]
    assert sim.run(4).counts("p").tolist() == [2, 4, 4, 0]
    assert sim.activity_time("p").tolist() == [2**63 - 2, 2**63 - 4, 2**63 - 3, 4 - 2**63]
    sim.set_state("p", activity_time=[0, -2, 0, 0], potential=[0, 0, -7, 0], pre_impact_potential=1)
    assert sim.pre_impact_potential("p").tolist() == [1] * 4
    assert sim.run(2).counts("p").tolist() == [2, 1, 0, 2]
    assert sim.pre_impact_potential("p").tolist() == [0, 0, -7, 0]


def test_each_trial_can_start_from_its_own_potentials(device):
    sim = spiking.Simulator(all_firing(2), device, batch=2)
    sim.set_state("p", potential=[[-1, 0], [-3, -2]], activity_time=sim.activity_time("p"))
    assert sim.run(3, record="counts").counts("p").tolist() == [[2, 3], [0, 1]]


def test_nothing_to_simulate(device):
    net = spiking.Network()
    net.input("in", 0)
    net.population("p", 0)
    net.connect("in", "p", sources=[], targets=[], weights=0)
    sim = spiking.Simulator(net, device)
    for steps in (0, 3):
        recording = sim.run(steps, {"in": []}, potentials={"p": []})
        assert recording.spikes("p").columns.tolist() == ["step", "neuron"]
        assert recording.intervals("p").empty and recording.rates("p").empty and recording.potentials("p").empty
    assert sim.step == 3


@pytest.mark.parametrize("size", [1, 127, 129, 4097])
def test_no_spike_is_dropped_when_every_neuron_fires(size, device, monkeypatch):
    monkeypatch.setattr(recorders, "_LOG_SPIKES", 300)
    monkeypatch.setattr(recorders, "_LISTED_SPIKES", 300)
    monkeypatch.setattr(recorders, "_RASTER_BYTES", 2000)
    spikes = spiking.Simulator(all_firing(size), device, batch=2).run(9).spikes("p")
    assert np.array_equal(spikes, np.indices((2, 9, size)).reshape(3, -1).T)


@pytest.mark.gpu
def test_device_memory_does_not_grow_with_the_run(monkeypatch):
    import cupy

    monkeypatch.setattr(recorders, "_RASTER_BYTES", 1 << 16)
    sim, pool = spiking.Simulator(all_firing(2000), "cuda"), cupy.get_default_memory_pool()
    sim.run(1000)
    before = pool.total_bytes()
    assert sim.run(10_000).counts("p").sum() == 20_000_000
    assert pool.total_bytes() <= before + (1 << 20)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64, np.float32])
def test_cupy_arrays_are_checked_and_copied(dtype):
    import cupy

    net = all_firing(3)
    indices = cupy.asarray(np.array([0, 1, 2, 3], dtype))
    net.connect("p", "p", sources=indices[:3], targets=indices[2::-1], weights=indices[1:], delays=indices[2])
    assert (net.projections[0].targets.tolist(), net.projections[0].delays.tolist()) == ([2, 1, 0], [2, 2, 2])
    with pytest.raises(ValueError, match=r"got 3.* at index 3"):
        net.connect("p", "p", sources=indices, targets=0, weights=1)


@pytest.mark.gpu
def test_other_sizes_and_weights_compile_nothing():
    kernels = [each for each in vars(loops).values() if isinstance(each, loops.Kernel)]
    loads = []
    for seed, size, delay, scale in [(0, 20, 3, 30), (1, 700, 64, 3000), (2, 9, 1, 8)]:
        reference.simulate(reference.random_case(seed, (size,), delay, scale=scale), "cuda")
        loads.append([each.cache_info().misses for each in kernels])
    assert loads[0] == loads[-1]


def test_record_chooses_what_is_kept(case, device):
    sim = spiking.Simulator(reference.build(case), device)
    recording = sim.run(40, reference.inputs_of(case), record={"p0": "counts", "p1": "spikes"})
    assert recording.spikes("p1").values.tolist() == case["expected"]["spikes"]["p1"]
    for name, size in (("p0", 23), ("p1", 9)):
        neurons = [neuron for _, neuron in case["expected"]["spikes"][name]]
        assert recording.counts(name).tolist() == np.bincount(neurons, minlength=size).tolist()
    for call in (recording.spikes, recording.potentials, sim.run(1, record=None).counts):
        with pytest.raises(ValueError, match="recorded; run with"):
            call("p0")
    for wrong in ({"record": "spike"}, {"record": {"p2": "counts"}}, {"potentials": {"p1": [9]}}):
        with pytest.raises(ValueError, match=r"spike|p2|p1"):
            sim.run(1, **wrong)


def test_rates_and_intervals():
    net = spiking.Network()
    net.input("in", 3)
    net.population("p", 3)
    net.connect("in", "p", rule=spiking.OneToOne(), weights=1)
    recording = spiking.Simulator(net, "cpu").run(20, {"in": [[0, 0], [2, 0], [8, 0], [3, 1], [8, 1]]})
    assert recording.rates("p").values.tolist() == [[0, 3, 0.15], [1, 2, 0.1], [2, 0, 0]]
    assert recording.rates("p", step_ms=0.5).rate.tolist() == [300, 200, 0]
    wanted = [[0, 2, 8, 4, 0.5], [1, 1, 10, np.nan, np.nan], [2, 0, np.nan, np.nan, np.nan]]
    np.testing.assert_array_equal(recording.intervals("p", step_ms=2), wanted)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interrupted_run_stops_at_a_whole_step(case, device):
    net, rows = reference.build(case), spiking.rate_coded_spikes([0.01, 0, 0.003], 300_000)
    net.update("p0", is_reset=True), net.update("p1", is_reset=True)
    sim, twin = spiking.Simulator(net, device), spiking.Simulator(net, device)
    twin.run(1), twin.reset()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            sim.run(10**12, {"in": rows}, record=None)
    finally:
        signal.signal(signal.SIGALRM, previous)
    twin.run(sim.step, {"in": rows[rows[:, 0] < sim.step]}, record=None)
    assert sim.run(300).spikes("p0").equals(twin.run(300).spikes("p0"))
    assert np.array_equal(sim.potential("p1"), twin.potential("p1"))


def test_ctrl_c_keeps_the_recording_so_far(case, device, monkeypatch):
    sim, twin = (spiking.Simulator(reference.build(case), device) for _ in range(2))
    options = {"record": {"p0": "counts", "p1": "spikes"}, "potentials": {"p0": [2]}}
    advance = sim._simulation._loop.advance

    def interrupted_in_the_second_chunk(chunk, *arguments, **keywords):
        outcome = advance(chunk, *arguments, **keywords)
        if chunk.first_step:
            signal.raise_signal(signal.SIGINT)
        return outcome

    monkeypatch.setattr(sim._simulation._loop, "advance", interrupted_in_the_second_chunk)
    monkeypatch.setattr(simulator, "_CHUNK_VALUES", 40)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="recording") as caught:
            sim.run(1000, reference.inputs_of(case), **options)
    finally:
        signal.signal(signal.SIGINT, previous)
    kept, wanted = caught.value.recording, twin.run(sim.step, reference.inputs_of(case, 0, sim.step), **options)
    assert kept.steps == wanted.steps and 20 < sim.step <= 40
    assert kept.spikes("p1").equals(wanted.spikes("p1")) and kept.potentials("p0").equals(wanted.potentials("p0"))
    assert np.array_equal(kept.counts("p0"), wanted.counts("p0"))


@pytest.mark.parametrize("split", [0, 3, 25])
def test_checkpoints_resume_exactly_on_either_device(case, split, device, tmp_path):
    for saver, resumer in {("cpu", device), (device, "cpu")}:
        sim = spiking.Simulator(reference.build(case), saver)
        first = sim.run(split, reference.inputs_of(case, 0, split))
        sim.save(tmp_path / "checkpoint")
        resumed = spiking.Simulator.resume(tmp_path / "checkpoint", resumer)
        assert np.array_equal(resumed.activity_time("p0"), sim.activity_time("p0"))
        assert np.array_equal(resumed.pre_impact_potential("p0"), sim.pre_impact_potential("p0"))
        second = resumed.run(40 - split, reference.inputs_of(case, split))
        assert reference.outcome(case, resumed, first, second) == case["expected"]
        resumed.reset()
        assert reference.outcome(case, resumed, resumed.run(40, reference.inputs_of(case))) == case["expected"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda sim: pickle.loads(pickle.dumps(sim))])
def test_a_copy_goes_on_by_itself(case, duplicate, device):
    sim = spiking.Simulator(reference.build(case), device)
    first = sim.run(25, reference.inputs_of(case, 0, 25))
    for each in (duplicate(sim), sim):
        second = each.run(15, reference.inputs_of(case, 25))
        assert each.step == 40 and reference.outcome(case, each, first, second) == case["expected"]


def test_checkpoint_of_a_batch(case, device, tmp_path):
    sim = spiking.Simulator(reference.build(case), device, batch=3)
    sim.run(40, {"in": trial_inputs(3)})
    sim.save(tmp_path / "batch.npz")
    assert (
        spiking.Simulator.resume(tmp_path / "batch.npz", device).run(20).spikes("p0").equals(sim.run(20).spikes("p0"))
    )


def test_the_first_checkpoint_format_still_resumes():
    """The neuron of `test_one_neuron_worked_by_hand` after four steps, with its own spike in flight."""
    sim = spiking.Simulator.resume(reference.DATA / "checkpoint_v1.npz", "cpu")
    assert sim.run(3, potentials={"p": [0]}).potentials("p")[0].to_dict() == {4: 3, 5: 2, 6: 1}


@pytest.mark.parametrize("name", ["checkpoint_v2_integer.npz", "checkpoint_v2_rules.npz", "checkpoint_v3.npz"])
def test_a_stored_checkpoint_goes_on_as_it_did_where_it_was_saved(name, tmp_path):
    """The spikes are those that the saving simulator gave next. Saving again must change nothing."""
    wanted = json.loads((reference.DATA / "resumed_spikes.json").read_text())[name]
    first = spiking.Simulator.resume(reference.DATA / name, "cpu", models=models.OWN)
    first.save(tmp_path / name)
    for sim in first, spiking.Simulator.resume(tmp_path / name, "cpu", models=models.OWN):
        recording = sim.run(30 if "integer" in name else 200)
        assert {each: recording.spikes(each).drop(columns="time_ms").values.tolist() for each in "ab"} == wanted


def test_damaged_checkpoints_are_refused(tmp_path):
    whole, path = reference.DATA / "checkpoint_v1.npz", tmp_path / "damaged.npz"
    path.write_bytes(whole.read_bytes()[:-50])
    with pytest.raises(ValueError, match="not a whole"):
        spiking.Simulator.resume(path)
    data = bytearray(whole.read_bytes())
    data[data.rindex(b"PK\x01\x02") + 6] = 255  # the version of zip that a member needs
    path.write_bytes(data)
    with pytest.raises(ValueError, match="cannot be read as a checkpoint"):
        spiking.Simulator.resume(path)
    with pytest.raises(IsADirectoryError, match="one file"):
        spiking.Simulator.resume(whole, "cpu").save(tmp_path)
    with np.load(whole) as file:
        arrays = dict(file)
    newer = np.frombuffer(arrays["header"].tobytes().replace(b'"version": 1', b'"version": 4'), np.uint8)
    for change, message in [
        ({"spikes": [[0, 3, 9]]}, "do not fit"),
        ({"header": newer}, "version 4"),
        ({"potential": [None]}, "pickle"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match=message):
            spiking.Simulator.resume(path)
