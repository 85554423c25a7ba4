"""Ctrl-C and SIGTERM keep everything that Stop keeps."""

import multiprocessing
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.lab.samples import PATIENCE_S, counting, hearing_ctrl_c, start_python, wait_until
from workbench import lab
from workbench.lab import _signals

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
    pytest.mark.usefixtures("no_pictures"),
]


@pytest.fixture(autouse=True)
def with_ctrl_c():
    with hearing_ctrl_c():
        yield


def pressing(times: int = 1, at: int = 2):
    done = []
    for step in range(10):
        if step == at:
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
        done.append(step)
        yield {"step": step, "done": lab.Artifact("done.txt", lambda path: path.write_text(str(done)), at_end=True)}


@pytest.mark.parametrize("start", [lambda: lab.run(pressing), lambda: lab.sweep(pressing, {"at": [2, 3]})])
def test_ctrl_c_ends_the_step_and_saves_before_it_is_raised(start):
    with pytest.raises(KeyboardInterrupt):
        start()
    assert lab.runs()["status"].tolist() == ["stopped"]
    assert lab.latest().artifact("done.txt").read_text() == "[0, 1, 2]"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait_but_an_echo_of_the_first_does(monkeypatch):
    for echo_s, rows in ((PATIENCE_S, 3), (-1, 2)):
        monkeypatch.setattr(_signals, "_ECHO_S", echo_s)
        with pytest.raises(KeyboardInterrupt):
            lab.run(pressing, {"times": 2})
        assert (len(lab.latest().metrics), lab.latest().status) == (rows, "stopped")


def test_before_the_first_row_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        lab.run(pressing, {"at": 0})
    assert lab.load(lab.runs()["path"][0]).metrics.empty


@pytest.mark.parametrize("disguise", [None, ImportError])
def test_a_ctrl_c_that_a_library_swallows_or_disguises_still_stops_the_run(disguise):
    def loading():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if disguise:
                raise disguise from None
        for step in range(100):
            yield {"step": step}

    with pytest.raises(KeyboardInterrupt):
        lab.run(loading)
    [row] = lab.runs().itertuples()
    assert row.status == "stopped" and len(lab.load(row.path).metrics) <= 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_can_still_be_terminated():
    def forking():
        yield {"step": 0}
        context = multiprocessing.get_context("fork")
        is_ready = context.Event()
        worker = context.Process(target=lambda: (is_ready.set(), time.sleep(10)))
        worker.start()
        is_ready.wait(PATIENCE_S)
        worker.terminate()
        worker.join()
        yield {"step": 1, "exit": worker.exitcode}

    assert lab.run(forking).metrics["exit"][1] == -signal.SIGTERM


@pytest.mark.parametrize(
    ("call", "killer", "status"),
    [
        ("lab.run(counting, figures=False)", "SIGTERM", "stopped"),
        pytest.param("lab.panel(counting).wait()", "SIGTERM", "stopped", marks=pytest.mark.slow),
        ("lab.run(counting, {'every_s': 0.05}, figures=False)", "SIGKILL", "interrupted"),
    ],
)
def test_a_process_that_is_ended_leaves_a_run_to_continue(call, killer, status):
    with start_python(f"from tests.lab.samples import counting; from workbench import lab; {call}") as process:
        try:
            wait_until(lambda: any(file.read_text().count("\n") > 20 for file in Path().glob("runs/2*/metrics.jsonl")))
        finally:
            process.send_signal(getattr(signal, killer))
        assert process.wait(PATIENCE_S) == -getattr(signal, killer)
    run = lab.latest()
    saved, rows = int(run.artifact("count.txt").read_text()), len(run.metrics)
    assert run.status == status and (saved == rows if status == "stopped" else 1 < saved <= rows)
    assert not list(run.path.glob(".*"))
    assert lab.run(counting, {"to": rows + 2}, resume=True).metrics["count"].tolist() == [*range(1, rows + 3)]
