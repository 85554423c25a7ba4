import inspect
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import workbench
from tests.lab.samples import decay, fragile
from workbench import lab

VERSION_1 = Path(__file__).parent / "stored" / "version_1"


def yielding(*rows):
    def experiment():
        yield from rows

    return experiment


def test_a_run_is_stored_in_plain_files_and_loads_again():
    run = lab.run(decay, {"rate": 0.5, "seed": 2**63 + 1})
    assert sorted(path.name for path in run.path.iterdir()) == ["figure.png", "metrics.jsonl", "run.json"]
    record = json.loads((run.path / "run.json").read_text())
    assert (record["version"], record["seed"], record["versions"]["numpy"]) == (3, 2**63 + 1, np.__version__)
    assert run.source == inspect.getsource(decay)
    assert Image.open(run.path / "figure.png").width > 500
    for each in (run, lab.load(str(run.path))):
        assert (each.status, each.params) == ("finished", {"rate": 0.5, "steps": 5, "seed": 2**63 + 1})
        assert each.metrics.to_dict("list") == {"step": [*range(5)], "loss": [math.exp(-0.5 * i) for i in range(5)]}


def test_the_device_is_recorded_and_its_scalars_are_metrics(device, no_pictures):
    def total(device: str = "auto"):
        arrays = np if device == "cpu" else pytest.importorskip("cupy")
        yield {"total": arrays.arange(5).sum(), "window": arrays.arange(5)}

    run = lab.run(total, {"device": device})
    assert run.device == workbench.device.resolve(device).name
    assert ("cupy" in run.versions) or device == "cpu"
    assert run.metrics.to_dict("list") == {"total": [10]}


def test_the_first_version_of_the_format_still_loads():
    run = lab.load(VERSION_1)
    assert (run.experiment, run.status, run.params["rate"], run.device) == ("decay", "finished", 0.5, "cpu")
    assert run.metrics["loss"].tolist() == [math.exp(-0.5 * step) for step in range(5)]


def test_awkward_values_survive(no_pictures):
    text = 'a "quoted",\r\nline\u2028 ✓'
    rows = [{"x": 0, "a": math.nan, "text": text}, {"x": np.int8(1), "a": -math.inf, "late": np.float32(0.5)}]
    metrics = lab.run(yielding(*rows)).metrics
    assert list(metrics) == ["x", "a", "text", "late"]
    assert math.isnan(metrics["a"][0]) and math.isnan(metrics["late"][0])
    assert (metrics["a"][1], metrics["late"][1], metrics["text"][0]) == (-math.inf, 0.5, text)


def test_a_row_that_the_experiment_reuses_is_stored_as_it_was(no_pictures):
    def reusing():
        row = {}
        for row["step"] in range(3):
            yield row

    assert lab.run(reusing).metrics["step"].tolist() == [0, 1, 2]


def test_other_values_reach_only_the_figure():
    seen = []
    experiment = lab.experiment(figure=lambda figure, metrics, latest: seen.append((len(metrics), latest)))(
        yielding({"step": 0, "window": [1, 2]}, {"step": 1})
    )
    assert list(lab.run(experiment).metrics) == ["step"]
    assert seen[-1] == (2, {"step": 1, "window": [1, 2]})


def test_a_figure_that_fails_does_not_cost_the_run():
    experiment = lab.experiment(figure=lambda *_: 1 / 0)(yielding({"step": 0, "y": 1}))
    with pytest.warns(UserWarning, match="(?s)figure failed.*ZeroDivisionError"):
        run = lab.run(experiment)
    assert run.status == "finished" and (run.path / "figure.png").exists()


def test_a_failure_is_stored_and_raised(no_pictures):
    with pytest.raises(ZeroDivisionError):
        lab.run(fragile)
    [row] = lab.runs().itertuples()
    assert (row.status, row.error) == ("failed", "ZeroDivisionError: division by zero")
    assert len(lab.load(row.path).metrics) == 1


def test_ctrl_c_is_stored_as_stopped(no_pictures):
    def interrupted():
        yield {"step": 0}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lab.run(interrupted)
    assert lab.runs()["status"].tolist() == ["stopped"]


def test_artifacts_are_files_or_folders_and_the_last_version_stays(no_pictures):
    writes = []

    def save_folder(path, step):
        path.mkdir()
        (path / f"{step}.txt").touch()

    def experiment():
        for step in range(3):
            yield {
                "spikes": lab.Artifact("spikes.npy", lambda path, step=step: np.save(path, [step])),
                "model": lab.Artifact("model", lambda path, step=step: save_folder(path, step)),
                "end": lab.Artifact("end.txt", lambda path: writes.append(path.write_text("done")), at_end=True),
            }

    path = lab.run(experiment).path
    assert np.load(path / "spikes.npy").tolist() == [2]
    assert [each.name for each in (path / "model").iterdir()] == ["2.txt"]
    assert len(writes) == 1
    assert {each.name for each in path.iterdir()} == {"run.json", "metrics.jsonl", "spikes.npy", "model", "end.txt"}


def test_an_artifact_that_fails_halfway_leaves_the_earlier_one(no_pictures):
    def half(path):
        path.write_text("ha")
        raise OSError("gone")

    rows = [{"a": lab.Artifact("a.txt", write)} for write in (lambda path: path.write_text("whole"), half)]
    with pytest.raises(OSError, match="gone"):
        lab.run(yielding(*rows))
    assert Path(lab.runs()["path"][0], "a.txt").read_text() == "whole"


@pytest.mark.parametrize("name", ["", "../up.txt", "a/b", "C:\\b", ".hidden", "run.json", "Metrics.JSONL"])
def test_an_artifact_cannot_leave_its_folder_or_replace_the_record(name):
    with pytest.raises(ValueError, match="filename"):
        lab.Artifact(name, print)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        (decay(), r"pass decay, not decay\(\)"),
        (lambda: {"loss": 1}, "must `yield` dicts"),
        (yielding(0.5), "must yield dicts"),
        (yielding({1: 2}), "keys must be text"),
        (yielding({"progress": "half"}), "progress is reserved"),
    ],
)
def test_what_is_not_an_experiment_is_explained(experiment, message):
    with pytest.raises(TypeError, match=message):
        lab.run(experiment)


def test_wrong_parameters_are_refused_before_anything_is_stored():
    with pytest.raises(ValueError, match="no parameter 'rat'; choose from rate, steps, seed"):
        lab.run(decay, {"rat": 1})
    with pytest.raises(TypeError, match=r"steps must be a whole number, not 2\.5"):
        lab.run(decay, {"steps": 2.5})
    assert not Path("runs").exists()


def test_a_script_gets_a_progress_bar(capsys, no_pictures):
    lab.run(decay, progress=False)
    assert capsys.readouterr().err == ""
    lab.run(decay)
    assert "decay 100%" in capsys.readouterr().err


def test_runs_started_together_do_not_collide(no_pictures):
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda _: lab.run(decay, progress=False), range(40)))
    assert len({run.path for run in made}) == len(lab.runs()) == 40
    assert all(len(run.metrics) == 5 for run in made)


def test_the_table_of_runs_keeps_clashing_names_apart(no_pictures):
    def clashing(rate: float = 1.0, path: str = "mine"):
        yield {"rate": 7.0, "status": "well"}

    assert lab.runs("nowhere").empty
    run = lab.run(clashing)
    [row] = lab.runs().itertuples()
    assert (row.rate, row.last_rate, row.status, row.last_status) == (1.0, 7.0, "finished", "well")
    assert (row.path, row.param_path) == (str(run.path), "mine")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\0" * 100,
        lambda text: text.replace('"finished"', "3"),
        lambda text: text.replace('"version": 1', '"version": 99'),
    ],
)
def test_a_damaged_record_does_not_hide_the_other_runs(damage):
    for name in ("good", "bad"):
        shutil.copytree(VERSION_1, Path("runs", name))
    record = Path("runs/bad/run.json")
    record.write_text(damage(record.read_text()))
    Path("runs/notes.txt").touch()
    with pytest.warns(UserWarning, match="bad.run.json"):
        assert [Path(path).name for path in lab.runs()["path"]] == ["good"]
    with pytest.raises(ValueError, match=r"run\.json"):
        lab.load("runs/bad")


def test_a_run_that_went_through_a_windows_editor_reads_the_same(recwarn):
    for path in shutil.copytree(VERSION_1, Path("run")).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert lab.load("run").metrics.equals(lab.load(VERSION_1).metrics)
    assert not recwarn


@pytest.mark.parametrize("chunk_rows", [1, 2, 100])
def test_long_integers_keep_their_digits_between_gaps(chunk_rows, monkeypatch, no_pictures):
    monkeypatch.setattr("workbench.lab._storage.rows._CHUNK_ROWS", chunk_rows)
    rows = {"nonce": 2**63 + 1}, {"loss": 1e30}, {"nonce": 7, "loss": 1}, {"loss": 0.5}, {"nonce": 2**60 + 1}
    metrics = lab.run(yielding(*rows)).metrics
    assert metrics["nonce"].dropna().tolist() == [2**63 + 1, 7, 2**60 + 1]
    assert metrics["loss"].dtype == float


def test_a_last_artifact_that_fails_does_not_cost_the_others(no_pictures):
    bad = lab.Artifact("bad", lambda path: 1 / 0, at_end=True)
    good = lab.Artifact("good", lambda path: path.write_text("kept"), at_end=True)
    with pytest.raises(ZeroDivisionError):
        lab.run(yielding({"bad": bad, "good": good}))
    assert Path(lab.runs()["path"][0], "good").read_text() == "kept"


def test_a_run_with_an_impossible_start_does_not_hide_the_others(no_pictures):
    path, _ = (lab.run(decay).path / "run.json" for _ in range(2))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"started": "0001-01-01T00:00:00+23:00"}))
    with pytest.warns(UserWarning, match="is damaged"):
        assert len(lab.runs()) == 1


def test_a_run_in_hand_keeps_its_rows_when_its_folder_goes():
    run = lab.run(yielding({"step": 1}, {"step": 2}))
    loaded = lab.load(run.path)
    shutil.rmtree(run.path)
    assert run.metrics["step"].tolist() == loaded.metrics["step"].tolist() == [1, 2]
