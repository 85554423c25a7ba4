"""Sweeps on real worker processes, over loopback."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.lab.samples import fragile, hearing_ctrl_c, wait_until
from workbench import lab

distributed = pytest.importorskip("distributed")

NOTEBOOK = """
import os, pathlib, signal, time
from workbench import lab

def square(x):
    return x * x

@lab.experiment(figure=lambda figure, metrics, latest: figure.text(0, 0, "mine"))
def squares(x: int = 0, fuse: str = "", deadly: int = -1):
    yield {"step": 0}
    if x == 2 and fuse and not os.path.exists(fuse):
        pathlib.Path(fuse).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if x == deadly:
        os.kill(os.getpid(), signal.SIGKILL)
    yield {"step": 1, "y": square(x), "note": lab.Artifact("x.txt", lambda path: path.write_text(str(x)))}

def length(text: pathlib.Path):
    yield {"length": len(text.read_text()), "name": text.name}

def unending(sign: str):
    try:
        while True:
            pathlib.Path(sign).touch()
            time.sleep(0.02)
            yield {}
    finally:
        os.remove(sign)

"""

WITH_A_KERNEL = """
import os
import numpy as np
from numba import cuda
from workbench import tensor
from workbench.launch import Out, kernel

@kernel
def fill(x: Out[np.float32]):
    x[cuda.grid(1)] = 1

def where(device: str = "auto"):
    ones = tensor.zeros(2, device=device)
    fill[1, 2](ones)
    yield {"total": ones.sum(), "kind": type(ones).__module__, "sees": os.getenv("CUDA_VISIBLE_DEVICES")}
"""


def executed(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return namespace


@pytest.fixture
def notebook():
    return executed(NOTEBOOK)


@contextlib.contextmanager
def workers(folder, count, **options):
    """Their working folder is not the client's, so a relative path means nothing to them."""
    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
    with contextlib.chdir(folder):
        cluster = distributed.LocalCluster(n_workers=count, threads_per_worker=1, **options)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    with workers(tmp_path_factory.mktemp("workers"), 2) as client:
        yield client


@pytest.fixture
def client(shared_client, tmp_path_factory):
    shared_client.wait_for_workers(2)
    shared_client.run(os.chdir, str(tmp_path_factory.mktemp("elsewhere")))  # a restarted worker begins in the client's
    return shared_client


def test_a_notebooks_experiment_comes_back_whole_and_is_reused(client, notebook):
    table = lab.sweep(notebook["squares"], {"x": [3, 1, 2]}, executor=client)
    assert table["y"].tolist() == [9, 1, 4]
    for row in table.itertuples():
        assert Path(row.path, "x.txt").read_text() == str(row.x) and Path(row.path, "figure.png").exists()
    assert not any(client.run(os.listdir).values())
    for executor in (client, None):
        assert lab.sweep(notebook["squares"], {"x": [3, 1, 2]}, executor=executor, reuse=True)["path"].equals(
            table["path"]
        )


def test_a_failed_point_is_a_row_with_its_error(client):
    table = lab.sweep(fragile, {"x": [0, 4]}, executor=client)
    assert table["error"].tolist() == ["ZeroDivisionError: division by zero", None]
    assert table["value"].tolist() == [0, 0.25]


def test_a_file_that_only_the_client_has_goes_along(client, notebook):
    Path("mine.txt").write_text("seven!!")
    [row] = lab.sweep(notebook["length"], {"text": "mine.txt"}, executor=client).itertuples()
    assert (row.length, row.name, lab.load(row.path).params) == (7, "mine.txt", {"text": "mine.txt"})


def test_a_notebooks_kernel_goes_along_and_an_edit_to_it_counts(client):
    first, edited = executed(WITH_A_KERNEL), executed(WITH_A_KERNEL.replace("] = 1", "] = 3"))
    list(first["where"]())  # a kernel that has run holds compiled code
    tables = [lab.sweep(cell["where"], {}, executor=client) for cell in (first, edited)]
    assert [(*table["error"], *table["total"]) for table in tables] == [(None, 2), (None, 6)]


def test_what_cannot_be_sent_is_explained(client):
    lock = threading.Lock()

    def locked():
        yield {"locked": lock.locked()}

    with pytest.raises(TypeError, match="cannot be sent to a worker"):
        lab.sweep(locked, {}, executor=client)


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
class TestSignals:
    @hearing_ctrl_c()
    def test_ctrl_c_frees_the_workers(self, client, notebook):
        sign = Path("busy").absolute()
        threading.Thread(target=lambda: wait_until(sign.exists) and os.kill(os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            lab.sweep(notebook["unending"], {"sign": str(sign)}, executor=client)
        wait_until(lambda: not sign.exists())

    def test_every_point_is_stored_once_though_a_worker_is_killed_midway(self, client, notebook):
        fuse = Path("fuse").absolute()
        table = lab.sweep(notebook["squares"], {"x": range(8), "fuse": str(fuse)}, executor=client)
        assert fuse.exists()
        assert table["y"].tolist() == [x * x for x in range(8)]
        assert sorted(map(str, Path("runs").absolute().iterdir())) == sorted(table["path"])
        assert all(lab.load(path).metrics["step"].tolist() == [0, 1] for path in table["path"])

    @pytest.mark.slow
    def test_a_point_that_always_kills_its_worker_fails_alone(self, client, notebook):
        table = lab.sweep(notebook["squares"], {"x": range(5), "deadly": 1}, executor=client)
        assert table["status"].tolist() == ["finished", "failed", "finished", "finished", "finished"]
        assert "KilledWorker" in table["error"][1] and len(lab.runs()) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(("visible", "ran_on", "kind"), [("0", "cuda:0", "cupy"), ("", "cpu", "numpy")])
def test_a_worker_uses_the_gpu_that_it_was_given(tmp_path, visible, ran_on, kind):
    with workers(tmp_path, 1, env={"CUDA_VISIBLE_DEVICES": visible, "WORKBENCH_DEVICE": "auto"}) as client:
        [row] = lab.sweep(executed(WITH_A_KERNEL)["where"], {}, executor=client).itertuples()
    assert (row.error, row.total, row.sees, row.ran_on, row.kind) == (None, 2.0, visible, ran_on, kind)
