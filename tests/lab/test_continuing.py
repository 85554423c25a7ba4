"""Checkpoints, and runs that go on from them."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.interruptions import assert_old_or_new
from tests.lab.samples import counting, decay
from workbench import lab
from workbench.lab._continuing import Continuation
from workbench.lab._storage import record
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.writer import RunWriter

pytestmark = pytest.mark.usefixtures("no_pictures")

VERSION_2 = Path(__file__).parent / "stored" / "version_2"


def walk(steps: int = 6, fails_at: int | None = None, start=(0.0, 0.0)):
    """Saves its state at every second step."""
    saved = lab.last_checkpoint()
    step, position = (int(np.load(saved)[0]), np.load(saved)[1:]) if saved else (0, np.array(start))
    if not saved:
        yield {"notes": lab.Artifact("notes.txt", lambda path: path.write_text("from the start"))}
    while step < steps:
        step += 1
        if step == fails_at:
            raise FloatingPointError("diverged")
        position += np.random.default_rng(step).normal(size=2)
        yield {"step": step, "x": position[0]}
        if step % 2 == 0:
            yield {"state": lab.Checkpoint("state", lambda path: np.save(path, [step, *position]), every_s=None)}  # noqa: B023


def failed_walk(**params):
    with pytest.raises(FloatingPointError) as caught:
        lab.run(walk, {"fails_at": 6} | params)
    assert "resume=True" in caught.value.__notes__[0]
    return lab.latest()


@pytest.mark.parametrize(
    "name_it", [lambda run: True, lambda run: run, lambda run: run.path, lambda run: run.path.name]
)
def test_a_continued_run_equals_one_that_never_stopped(name_it):
    whole = lab.run(walk, {"start": (1.0, 2.0)}, directory="elsewhere")
    failed = failed_walk(start=(1.0, 2.0))
    before = {path: path.read_bytes() for path in failed.path.iterdir()}
    continued = lab.run(walk, {"fails_at": None}, resume=name_it(failed))
    assert len(failed.metrics) == 5 and continued.metrics.equals(whole.metrics)
    assert continued.params == whole.params and continued.artifact("notes.txt").read_text() == "from the start"
    assert {path: path.read_bytes() for path in failed.path.iterdir()} == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_sample_loads_and_continues(version):
    shutil.copytree(VERSION_2.with_name(f"version_{version}"), "runs/old")
    assert lab.run(counting, {"to": 5}, resume=True).metrics["count"].tolist() == [1, 2, 3, 4, 5]


def test_a_continued_run_of_version_2_is_still_marked():
    path = shutil.copytree(VERSION_2, Path("run")) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"continues": "first", "key": "a-b-changed-midway"}))
    assert "continued from first (its parameters or code changed)" in repr(lab.load("run"))


def test_a_continued_run_says_where_its_parameters_changed():
    first = lab.run(counting, {"to": 2})
    second = lab.run(counting, {"to": 3, "pause_s": 0}, resume=True)
    third = lab.run(counting, {"to": 5}, resume=True)
    assert first.continued == [] and third.continued[:1] == second.continued
    assert [(each["run"], each["rows"], each["after"], each["changed"]) for each in third.continued] == [
        (first.path.name, 2, {"count": 2}, {"to": (2, 3), "pause_s": (0.01, 0)}),
        (second.path.name, 3, {"count": 3}, {"to": (3, 5)}),
    ]
    assert lab.runs()["continued"][1] == "continued after count 2 (to 2 -> 3, pause_s 0.01 -> 0.0)"


@pytest.mark.parametrize("changes", [{"pause_s": 0}, {"to": 1}])
@pytest.mark.parametrize("begins_with_an_artefact", [False, True])
def test_new_parameters_with_no_step_left_are_refused(changes, begins_with_an_artefact):
    def count(to: int = 2, pause_s: float = 0.01):
        rows = counting(to, pause_s)
        if begins_with_an_artefact and lab.last_checkpoint():
            yield {"notes": lab.Artifact("notes", Path.touch)}
        yield from rows

    first = lab.run(count)
    with pytest.raises(ValueError, match=f"no step left, so the new {min(changes)} would have no effect"):
        lab.run(count, changes, resume=True)
    assert list(Path("runs").absolute().iterdir()) == [first.path]


def test_a_run_that_failed_after_its_last_step_can_be_finished_as_it_is():
    def count(to: int = 2):
        yield from counting(to, every_s=0)
        Path("wanted").read_text()

    with pytest.raises(FileNotFoundError):
        lab.run(count)
    Path("wanted").touch()
    assert lab.run(count, resume=True).status == "finished"


def test_a_finished_run_goes_further_only_when_told_how_far():
    lab.run(walk)
    with pytest.raises(ValueError, match="has finished"):
        lab.run(walk, resume=True)
    assert lab.run(walk, {"steps": 8}, resume=True).metrics["step"].tolist() == [*range(1, 9)]


def test_a_sweep_does_not_take_a_run_whose_parameters_changed_midway():
    lab.run(walk, {"start": (5.0, 5.0), "steps": 2})
    mixed = lab.run(walk, {"start": (0.0, 0.0), "steps": 6}, resume=True)
    assert lab.sweep(walk, {}, reuse=True)["x"][0] != mixed.metrics["x"].iloc[-1]


def test_what_cannot_be_continued_is_explained():
    def forgetful(steps: int = 1):
        yield {"step": 0, "state": lab.Checkpoint("state", Path.touch)}

    with pytest.raises(FileNotFoundError, match="no run of walk with a checkpoint"):
        lab.run(walk, resume=True)
    with pytest.raises(ValueError, match="is a run of decay"):
        lab.run(walk, resume=lab.run(decay))
    with pytest.raises(ValueError, match=r"saved no lab\.Checkpoint"):
        lab.run(decay, resume=lab.run(decay))
    with pytest.raises(ValueError, match=r"must call lab\.last_checkpoint"):
        lab.run(forgetful, {"steps": 2}, resume=lab.run(forgetful))


def test_a_value_that_was_only_described_must_be_given_again():
    class Start(list):
        def __repr__(self):
            return "<a start>"

    failed_walk(start=Start([1.0, 2.0]))
    with pytest.raises(ValueError, match="only a description of start"):
        lab.run(walk, {"fails_at": None}, resume=True)
    assert lab.run(walk, {"fails_at": None, "start": Start([1.0, 2.0])}, resume=True).status == "finished"


def test_every_flipped_bit_of_an_artefact_is_noticed():
    run = failed_walk()
    file = run.artifact("state")
    whole = file.read_bytes()
    for position in range(len(whole)):
        file.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=r"state\.npy is damaged"):
            run.artifact("state.npy")
    with pytest.raises(ValueError, match="checksum"):
        lab.run(walk, {"fails_at": None}, resume=True)
    file.unlink()
    with pytest.raises(ValueError, match="is missing"):
        run.artifact("state")
    with pytest.raises(FileNotFoundError, match=r"choose from notes\.txt"):
        run.artifact("other")


def test_json_in_an_artefact_may_be_edited():
    def settings():
        yield {"settings": lab.Artifact("settings.json", lambda path: path.write_text("1"))}

    run = lab.run(settings)
    run.artifact("settings.json").write_text("2")
    assert run.artifact("settings.json").read_text() == "2"


def test_a_changed_digit_in_the_rows_is_noticed():
    path = lab.run(decay).path / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(lab.load(path).metrics) == 5
    path.write_bytes(path.read_bytes().replace(b"0.9", b"0.8"))
    with pytest.raises(ValueError, match="does not match its checksum"):
        lab.load(path)


@pytest.mark.parametrize("listed", [[], [3], [{"crc32": {"../up": 1}, "rows": 0, "is_checkpoint": True}]])
def test_a_malformed_list_of_artefacts_is_refused(listed):
    path = shutil.copytree(VERSION_2, Path("run")) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"artifacts": {"count.txt": listed}}))
    with pytest.raises(ValueError, match=r"run\.json is damaged: .*art[ei]fact"):
        lab.load("run")


def test_a_periodic_artefact_is_written_first_then_when_due_and_last(monkeypatch):
    clock, written = [0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def ticking():
        yield {"log": lab.Artifact("log", lambda path: (path.touch(), written.append(clock[0])), every_s=4)}
        for clock[0] in range(1, 11):
            yield {"seconds": clock[0]}

    lab.run(ticking, progress=False)
    assert written == [0, 4, 8, 10]


def write_file(path, version):
    path.write_text(str(version))


def write_folder(path, version):
    (path / f"part {version}").mkdir(parents=True)
    for name in ("weights", "optimiser", f"part {version}/only"):
        write_file(path / name, version)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_file, write_folder])
def test_a_checkpoint_and_its_rows_are_old_or_new_however_the_save_is_cut_short(write, tmp_path):
    writer = RunWriter(tmp_path, Request.of(decay, {})[0].record_here())

    def save_old(place):
        writer.append({"step": 0})
        writer.save_artifact(lab.Checkpoint("state", lambda path: write(path, 0)))
        writer.append({"step": 1})
        shutil.copytree(writer.path, place)
        writer.close(status="stopped")

    def save_new(place):
        """As if the run's own process went on writing in that folder."""
        writer.path, writer.record = place, record.read(place)[0]
        with (place / "metrics.jsonl").open("ab") as writer._metrics:
            writer.save_artifact(lab.Checkpoint("state", lambda path: write(path, 1)))

    def load(place):
        earlier = Continuation(lab.load(place))
        assert not list(place.rglob(".*"))
        files = [earlier.checkpoint, *earlier.checkpoint.rglob("*")]
        return earlier.saved.rows, {path.name: path.read_text() for path in files if path.is_file()}

    assert_old_or_new(save_old, save_new, load, tmp_path)


@pytest.mark.slow
def test_a_whole_run_appears_or_does_not_however_it_is_cut_short(tmp_path):
    def save(place):
        lab.run(decay, {"steps": 1}, directory=place, progress=False)

    def load(place):
        """Warnings about unreadable runs are errors here."""
        with warnings.catch_warnings(action="error"):
            loaded = [lab.load(path) for path in lab.runs(place)["path"]]
        assert all(len(run.metrics) == 1 for run in loaded if run.status == "finished")
        assert not any(list(run.path.glob(".*")) for run in loaded)
        return sum(run.status == "finished" for run in loaded) > 1

    assert_old_or_new(save, save, load, tmp_path)


def test_the_newest_run_with_rows_is_one_line_away(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(FileNotFoundError, match="no run with any rows yet"):
        lab.latest(directory="~/runs")
    made = [lab.run(decay, {"steps": steps}, directory="~/runs") for steps in (1, 2, 0)]
    assert lab.latest("decay", "~/runs").path == lab.latest(decay, "~/runs").path == made[1].path
    assert lab.Run(f"~/runs/{made[0].path.name}").status == "finished" and not Path("~").exists()
    with pytest.raises(FileNotFoundError, match="it has runs of decay"):
        lab.latest("train", "~/runs")


def test_a_save_that_another_machine_may_be_making_is_left_alone():
    path = shutil.copytree(VERSION_2, Path("run")) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "running", "host": "another machine"}))
    Path("run/.writing").mkdir()
    assert lab.load("run").status == "interrupted" and Path("run/.writing").exists()
