"""Damage to a stored run raises, unless the caller asks for what can be saved."""

import json
import math
import operator
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.lab.samples import counting, decay
from tests.lab.test_runs import VERSION_1
from workbench import lab
from workbench.lab._storage import writer

pytestmark = pytest.mark.usefixtures("no_pictures")


def replace(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def as_if_killed(experiment):
    """A copy of the run's folder as it was after its last row."""

    def copied():
        yield from experiment()
        [folder] = Path("live").iterdir()
        shutil.copytree(folder, "runs/killed")

    lab.run(copied, directory="live")
    return Path("runs/killed")


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_no_flipped_bit_changes_what_is_loaded(name):
    def seen(run):
        return run._record, run.metrics.to_dict("list")

    run = lab.run(counting, {"to": 3})
    file = run.path / name
    whole = file.read_bytes()
    for position in range(len(whole)):
        for bit in range(8) if name == "metrics.jsonl" else [position % 8]:
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << bit]) + whole[position + 1 :])
            try:
                loaded = lab.load(run.path)
            except ValueError as error:
                assert name in str(error)
            else:
                assert seen(loaded) == seen(run)


@pytest.mark.parametrize(
    ("damage", "message", "kept"),
    [
        (lambda path: replace(path, b":2", b":7"), "does not match its checksum", [1, 7, 3]),
        (lambda path: replace(path, b'"count":2', b"\xff\0"), "1 damaged line", [1, 3]),
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "holds 2 rows, but the run wrote 3", [1, 2]),
        (Path.unlink, "holds 0 rows, but the run wrote 3", []),
    ],
)
def test_damaged_rows_raise_and_can_be_salvaged(damage, message, kept):
    path = lab.run(counting, {"to": 3}).path
    damage(path / "metrics.jsonl")
    for read in (lambda: lab.load(path), lab.latest, lambda: lab.run(counting, {"to": 4}, resume=True)):
        with pytest.raises(ValueError, match=f"{message}.*salvage=True"):
            read()
    salvaged = lab.load(path, salvage=True)
    assert list(salvaged.metrics.get("count", [])) == kept and message in salvaged.damage
    continued = lab.run(counting, {"to": 4}, resume=salvaged)
    assert continued.metrics["count"].tolist() == [*kept, 4] and message in repr(continued)
    assert lab.sweep(counting, {"to": 4}, reuse=True)["path"][0] != str(continued.path)


def test_a_run_of_version_1_that_lost_rows_raises():
    (shutil.copytree(VERSION_1, Path("run")) / "metrics.jsonl").unlink()
    with pytest.raises(ValueError, match="holds 0 rows, but the run wrote 5"):
        lab.load("run")


def test_a_killed_runs_half_written_row_is_no_damage_but_a_changed_one_is():
    metrics = as_if_killed(lambda: counting(3, every_s=0)) / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes() + b'{"count":4}\n{"cou')
    run = lab.latest()
    assert (run.status, run.metrics["count"].tolist()) == ("interrupted", [1, 2, 3, 4])
    replace(metrics, b":2", b":7")
    with pytest.raises(ValueError, match="checksum"):
        lab.latest()


def test_a_killed_run_with_no_checkpoint_has_a_checksum_of_its_flushed_rows(monkeypatch):
    monkeypatch.setattr(writer, "_SYNC_EVERY_S", -1)
    replace(as_if_killed(decay) / "metrics.jsonl", b"0.9", b"0.8")
    with pytest.raises(ValueError, match="checksum"):
        lab.latest()


@pytest.mark.parametrize("name", ["notes.txt", "state.json"])
def test_continuing_checks_every_file_that_it_copies(name):
    def count(to: int = 1):
        saved = lab.last_checkpoint()
        yield {"notes": lab.Artifact("notes.txt", lambda path: path.write_text("1"))}
        for n in range(json.loads(saved.read_text()) + 1 if saved else 1, to + 1):
            yield {"n": n, "state": lab.Checkpoint("state.json", lambda path, n=n: path.write_text(str(n)))}

    path = lab.run(count).path
    replace(path / name, b"1", b"3")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        lab.run(count, {"to": 4}, resume=True)
    if name == "state.json":
        assert lab.run(count, {"to": 4}, resume=lab.load(path, salvage=True)).metrics["n"].tolist() == [1, 4]


def test_an_older_run_does_not_stand_in_for_a_damaged_one():
    _, damaged, other = lab.run(counting, {"to": 1}), lab.run(counting, {"to": 2}), lab.run(decay)
    replace(damaged.path / "run.json", b'"to": 2', b'"to": 3')
    for find in (
        lambda: lab.latest(counting),
        lambda: lab.run(counting, {"to": 5}, resume=True),
        lambda: lab.panel(counting).wait(reuse=True),
    ):
        with pytest.raises(ValueError, match="may be the newest run"):
            find()
    assert lab.latest(decay).path == other.path
    damaged.path.rename("runs/20000101-000000-counting-00")
    assert lab.latest(counting).params["to"] == 1


def test_a_damaged_picture_is_drawn_again(monkeypatch):
    monkeypatch.setattr(lab._plotter.Plotter, "png", b"stored")
    run = lab.run(decay)
    assert run._repr_png_()[0] == b"stored"
    replace(run.path / "figure.png", b"s", b"r")
    monkeypatch.setattr(lab._figures, "render", lambda *_: b"drawn again")
    assert run._repr_png_()[0] == b"drawn again"


def test_a_killed_run_of_version_2_needs_the_rows_before_its_checkpoint():
    path = shutil.copytree(VERSION_1.with_name("version_2"), Path("run"))
    unended = {"status": "running", "rows": None, "metrics_crc32": None, "last": None}
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | unended))
    assert lab.load(path).status == "interrupted"
    replace(path / "metrics.jsonl", b'{"count":3}', b"")
    with pytest.raises(ValueError, match="holds 2 rows, but the run wrote 3"):
        lab.load(path)


def test_many_artefacts_do_not_each_rewrite_the_record_and_none_is_taken_for_damaged(monkeypatch):
    def frames():
        for step in range(30):
            write = operator.methodcaller("write_text", str(step))
            yield {"step": step, "frame": lab.Artifact(f"{step}.txt", write), "newest": lab.Artifact("newest", write)}

    encode = mock.Mock(wraps=writer.encode)
    for name, value in {"encode": encode, "_MOST_LISTED_AT_ONCE": 2, "_SYNC_EVERY_S": math.inf}.items():
        monkeypatch.setattr(writer, name, value)
    killed, finished = lab.load(as_if_killed(frames)), lab.latest(directory="live")
    assert encode.call_count < 10
    assert [run.artifact("newest").read_text() for run in (killed, finished)] == ["29", "29"]
    replace(finished.path / "29.txt", b"9", b"8")
    with pytest.raises(ValueError, match="checksum"):
        finished.artifact("29.txt")
