"""A stored run stands in for a new one only when the caller says so, and only if it fits."""

import dataclasses
import functools
import runpy
from pathlib import Path

import numba
import numpy as np
import pytest

from tests.lab.samples import PATIENCE_S, counting, decay, fragile, python_output
from tests.lab.test_panel import named
from workbench import lab, tensor

pytestmark = pytest.mark.usefixtures("no_pictures")

SCALED = """
def scaled(x: int = 0):
    yield {"y": 2 * x}
"""


def typed(source):
    """As at Python's prompt, which keeps no text."""
    namespace = {}
    exec(source, namespace)
    return namespace["scaled"]


def imported(source):
    Path("mine.py").write_text(source)
    return runpy.run_path(str(Path("mine.py").absolute()))["scaled"]


def test_a_sweep_runs_every_point_unless_told_to_reuse():
    def length(text: Path):
        yield {"length": len(text.read_text())}

    for text, reuse, wanted in [("one", False, 3), ("three", False, 5), ("seventy", True, 5)]:
        Path("a.txt").write_text(text)
        assert lab.sweep(length, {"text": "a.txt"}, reuse=reuse)["length"].tolist() == [wanted]
    with pytest.raises(TypeError, match="reuse must be True or False"):
        lab.sweep(length, {"text": "a.txt"}, reuse="stale")


def test_finished_runs_are_reused_however_they_were_asked_for():
    earlier = lab.run(decay, {"rate": 1, "steps": 5})
    table = lab.sweep(decay, {"rate": [1.0, 2.0, 2]}, reuse=True)
    assert table["path"][0] == str(earlier.path) and len(table) == len(lab.runs()) == 2


def test_another_process_reuses_them_too():
    [path] = lab.sweep(decay, {})["path"]
    sweep = "print(lab.sweep(decay, {}, reuse=True)['path'][0])"
    assert python_output(f"from tests.lab.samples import decay; from workbench import lab; {sweep}").strip() == path


def test_a_sweep_cut_short_says_how_to_go_on():
    calls = []

    def counted(x: int = 0):
        calls.append(x)
        if len(calls) == 2:
            raise KeyboardInterrupt
        yield {"y": x}

    with pytest.raises(KeyboardInterrupt) as caught:
        lab.sweep(counted, {"x": [0, 1, 2]})
    assert "reuse=True" in caught.value.__notes__[0]
    assert lab.sweep(counted, {"x": [0, 1, 2]}, reuse=True)["y"].tolist() == [0, 1, 2]
    assert calls == [0, 1, 1, 2]


@pytest.mark.parametrize("define", [typed, imported])
def test_a_run_of_other_text_is_not_reused(define):
    sources = SCALED, "# a comment\n" + SCALED, SCALED.replace("2 *", "30 *")
    assert [lab.sweep(define(source), {"x": 1}, reuse=True)["y"][0] for source in sources] == [2, 2, 30]
    assert len(lab.runs()) == 2


def test_a_run_of_a_file_that_was_edited_but_not_reloaded_does_not_pass_for_a_run_of_the_edit():
    old, edited = imported(SCALED), imported(SCALED.replace("2 *", "30 *"))
    assert [lab.sweep(each, {"x": 1}, reuse=True)["y"][0] for each in (old, edited)] == [2, 30]


def test_a_partial_functions_arguments_count_as_parameters():
    tables = [lab.sweep(functools.partial(fragile, x), {}, reuse=True) for x in (1, 2)]
    assert [table["value"][0] for table in tables] == [1, 0.5]


@dataclasses.dataclass
class Shape:
    widths: list


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Shape([n]),
        lambda n: lambda: n,
        lambda n: np.eye(1, 5000, 2500 + n),
        lambda n: {Shape, "a", n},
        lambda n: numba.njit(lambda: n),
        lambda n: tensor.elementwise(lambda x: x * n),
    ],
)
def test_a_value_that_json_cannot_hold_is_known_by_its_contents(make):
    def given(value):
        yield {"step": 0}

    first, other, again = (lab.sweep(given, {"value": [make(n)]}, reuse=True)["path"][0] for n in (1, 2, 1))
    assert first == again != other


@pytest.mark.parametrize("name", ["metrics.jsonl", "count.txt", "run.json"])
def test_a_damaged_run_is_not_reused(name):
    [path] = lab.sweep(counting, {"to": 2})["path"]
    Path(path, name).write_text(Path(path, name).read_text().replace("2", "3"))
    assert lab.sweep(counting, {"to": 2}, reuse=True)["path"][0] != path


def test_wait_gives_the_stored_run_and_puts_its_parameters_in_the_controls(capsys):
    first = lab.panel(decay, {"rate": 0.7, "seed": 4}).wait(PATIENCE_S, reuse=True)
    panel = lab.panel(decay, {"seed": 4})
    assert panel.wait(PATIENCE_S, reuse=True).path == first.path and panel.params == first.params
    assert "Using the finished run" in capsys.readouterr().out


def test_wait_passes_over_runs_that_failed_or_had_other_parameters():
    one, two, _ = lab.sweep(fragile, {"x": [1, 2, 0]})["path"]
    assert str(lab.panel(fragile).wait(PATIENCE_S, reuse=True).path) == two
    assert str(lab.panel(fragile, {"x": 1}).wait(PATIENCE_S, reuse=True).path) == one
    panel = lab.panel(fragile)
    named(panel, "x").value = "4"
    assert panel.wait(PATIENCE_S, reuse=True).metrics["value"].tolist() == [4, 0.25]


def test_wait_passes_over_a_run_of_other_text():
    panels = (lab.panel(typed(source), {"x": 1}) for source in (SCALED, SCALED.replace("2 *", "3 *")))
    assert [panel.wait(PATIENCE_S, reuse=True).metrics["y"][0] for panel in panels] == [2, 3]
