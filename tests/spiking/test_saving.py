"""No save loses or mixes anything, and damage does not pass in silence."""

import contextlib
import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.interruptions import assert_old_or_new
from workbench import spiking

h5py = pytest.importorskip("h5py")


def network(mark, size=5):
    net = spiking.Network()
    net.population("p", size, threshold=10 + mark, leak=1, activity_time=mark)
    net.connect("p", "p", rule=spiking.FixedOutDegree(min(size, 20)), weights=mark, name=f"mark {mark}")
    return net


def marks(net):
    parameters, (projection,) = net.populations["p"].parameters, net.projections
    return [
        parameters["threshold"].tolist(),
        parameters["activity_time"].tolist(),
        projection.weights.tolist(),
        projection.name,
    ]


@pytest.mark.slow
def test_an_interrupted_network_save_leaves_the_old_or_the_new(tmp_path):
    assert_old_or_new(network(1).save, network(2).save, lambda path: marks(spiking.load(path)), tmp_path)


def test_an_interrupted_checkpoint_leaves_the_old_or_the_new(tmp_path):
    old, new = (spiking.Simulator(network(mark), "cpu") for mark in (1, 2))
    assert_old_or_new(old.save, new.save, lambda path: marks(spiking.Simulator.resume(path, "cpu").network), tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_an_os_error(tmp_path):
    program = (
        "import resource, sys\n"
        "from tests.spiking.test_saving import network\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "try: network(1, 500).save(sys.argv[1])\n"
        "except OSError as error: sys.exit(error.errno)"
    )
    path = os.pathsep.join(sys.path)
    child = subprocess.run([sys.executable, "-c", program, tmp_path / "net"], env=os.environ | {"PYTHONPATH": path})
    assert child.returncode == errno.EFBIG and not list(tmp_path.iterdir())


def test_a_flipped_bit_in_a_dataset_is_refused(tmp_path):
    network(3).save(tmp_path)
    path = tmp_path / "network" / "projections.h5"
    data = bytearray(path.read_bytes())
    data[data.index(np.full(25, 3, "<f4").tobytes()) + 2] ^= 0x40  # 3.0 becomes 2.0
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"projections\.h5: it is damaged"):
        spiking.load(tmp_path)


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    network(1).save("~/net")
    spiking.Simulator(spiking.load("~/net"), "cpu").save("~/sim.npz")
    assert spiking.Simulator.resume("~/sim.npz", "cpu").step == 0
    assert sorted(each.name for each in tmp_path.iterdir()) == ["net", "sim.npz"]


def test_an_impossible_size_is_refused_before_it_is_read(tmp_path, monkeypatch):
    network(1).save(tmp_path)
    with h5py.File(tmp_path / "network" / "projections.h5", "r+") as file:
        for i in range(200):
            file["edges"].create_dataset(f"{i}/edge_group_id", (2**32 - 1,), "<i4", chunks=(1024,))
    with pytest.raises(MemoryError, match=r"loading .* synapses"):
        spiking.load(tmp_path)


@pytest.mark.parametrize("text", ["[" * 100_000, "[]", '{"version": 1, "inputs": 3}', '"text"'], ids=range(4))
def test_malformed_names_are_refused_with_their_file(text, tmp_path):
    network(1).save(tmp_path)
    (tmp_path / "workbench.json").write_text(text)
    with pytest.raises(ValueError, match=r"workbench\.json cannot be used"):
        spiking.load(tmp_path)


def test_an_integer_network_keeps_its_step_length_and_changed_parameters(tmp_path):
    net = spiking.Network(dt_ms=0.5, seed=7)
    net.population("p", 2, threshold=10, leak=1)
    net.connect("p", "p", sources=0, targets=1, weights=4, delays_ms=1.6, inhibitory=True, name="pp")
    net.save(tmp_path / "net")
    sim = spiking.Simulator(spiking.load(tmp_path / "net"), "cpu")
    assert sim.network.seed == 7 and sim.synapses("pp").values.tolist() == [[0, 1, -4, 3]]
    sim.set_state("p", leak=[5, 0])
    sim.save(tmp_path / "sim.npz")
    resumed = spiking.Simulator.resume(tmp_path / "sim.npz", "cpu")
    assert resumed.run(4).spikes("p").values.tolist() == [[1, 0, 1.0], [3, 0, 2.0]]
    resumed.reset()
    assert resumed.state("p", "leak").tolist() == [1, 1]


def test_no_flipped_bit_changes_what_a_checkpoint_resumes(tmp_path):
    """The weights are longer than what zipfile reads ahead. Every byte of their headers is tried, and some others."""
    net, path = spiking.Network(dt_ms=0.1), tmp_path / "sim.npz"
    net.population("p", 3, model=spiking.Izhikevich)
    net.connect("p", "p", rule=spiking.FixedTotal(3000), weights=np.arange(3000))
    spiking.Simulator(net, "cpu").save(path)
    whole = path.read_bytes()
    local, central = whole.index(b"projection0.weights") - 30, whole.rindex(b"projection0.weights") - 46
    for place in [*range(local, local + 200), *range(central, central + 70), *range(0, len(whole), 199)]:
        damaged = bytearray(whole)
        damaged[place] ^= 4
        path.write_bytes(damaged)
        with contextlib.suppress(ValueError):
            resumed = spiking.Simulator.resume(path, "cpu")
            assert resumed.synapses(0).weight.tolist() == list(range(3000))
            assert resumed.potential("p").tolist() == [-65] * 3


def leaky(leak=0.1, threshold=1.0, reset=0.0, gain=1.0, is_expanded=False):
    @spiking.neuron_model
    class Leaky:
        v: spiking.State = 0.0

        def prepare(self, dt):
            self.loss = leak * dt

        def step(self, excitation, inhibition, dt):
            self.v = self.v - self.loss * self.v if is_expanded else (1 - self.loss) * self.v
            self.v += excitation + gain * inhibition
            if self.v > threshold:
                self.v = reset
                return True
            return False

    return Leaky


@pytest.mark.parametrize("edit", [{"leak": 0.101}, {"threshold": 1.05}, {"reset": -0.1}, {"gain": 2}], ids=str)
def test_a_model_that_takes_other_steps_is_refused(edit, tmp_path):
    net = spiking.Network(dt_ms=0.1)
    net.population("p", 2, model=leaky())
    spiking.Simulator(net, "cpu").save(tmp_path / "sim.npz")
    assert spiking.Simulator.resume(tmp_path / "sim.npz", "cpu", models=[leaky(is_expanded=True)]).step == 0
    with pytest.raises(ValueError, match="saved with another Leaky"):
        spiking.Simulator.resume(tmp_path / "sim.npz", "cpu", models=[leaky(**edit)])
