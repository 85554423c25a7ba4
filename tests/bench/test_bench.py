import json
import math
from pathlib import Path

import pytest

from workbench import bench
from workbench.bench._areas import launch
from workbench.bench._results import Result, require

SAMPLE = Path(__file__).with_name("results_v1.json")


def test_advantage_is_above_one_when_we_are_better():
    quicker = Result("", 2.0, "µs", "lower", baseline=6.0, bar=3.0)
    thinner = Result("", 2.0, "GB/s", "higher", baseline=4.0, bar=0.9)
    assert (quicker.advantage, quicker.meets_bar) == (3, True)
    assert (thinner.advantage, thinner.meets_bar) == (0.5, False)
    assert Result("", 2.0, "µs").meets_bar is None


def test_the_table_names_the_device_and_the_file_keeps_its_format(tmp_path, capsys):
    assert bench.main(["operators:cpu"], "cpu", tmp_path / "results.json") == 0
    assert capsys.readouterr().out.startswith("cpu (")
    written, sample = (json.loads(path.read_text()) for path in (tmp_path / "results.json", SAMPLE))
    assert written["version"] == sample["version"]
    assert written.keys() >= sample.keys()
    assert written["results"][0].keys() >= sample["results"][0].keys()


def test_a_missed_bar_is_shown_and_a_wrong_result_fails(monkeypatch, capsys):
    def run(device):
        yield Result("slow", 2.0, "µs", baseline_name="target", baseline=1.0, bar=1.0)
        require(False, "y != 2x")

    monkeypatch.setattr(launch, "CASES", {"slow": run})
    assert bench.main(["launch"], "cpu") == 1
    shown = capsys.readouterr().out
    assert "MISSED" in shown
    assert "WRONG RESULT, not timed: y != 2x" in shown


def test_an_unknown_area_lists_the_choices():
    with pytest.raises(ValueError, match=r"'lunch'.*launch, tensor"):
        bench.run(["lunch"])


def test_single_cases_run_alone_and_a_missing_package_loses_no_other_result(monkeypatch):
    def needs_a_package(device):
        yield Result("before", 1.0, "s")
        raise ModuleNotFoundError("this needs nest")

    cases = {"peer": needs_a_package, "sum-1": lambda _: [Result("one", 1.0, "s")], "sum-2": lambda _: []}
    monkeypatch.setattr(launch, "CASES", cases)
    assert bench.cases(["launch:sum*", "launch"]) == ["launch:sum-1", "launch:sum-2", "launch:peer"]
    assert bench.run(["launch:sum-1"], "cpu")["name"].tolist() == ["one"]
    with pytest.warns(UserWarning, match="launch:peer was skipped: this needs nest"):
        assert bench.run(["launch"], "cpu")["name"].tolist() == ["before", "one"]
    with pytest.raises(ValueError, match="no case 'product'; its cases are peer, sum-1"):
        bench.run(["launch:product"])


@pytest.mark.slow
@pytest.mark.parametrize("area", bench.AREAS)
def test_every_area_runs_without_a_gpu(area):
    table = bench.run([area], "cpu")
    assert len(table)
    assert all(math.isfinite(value) for value in table.value)
