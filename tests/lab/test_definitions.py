"""Start runs the code that the user sees, or says that it does not."""

import importlib
import os
import sys
import types
from pathlib import Path

import pytest

from tests.lab.samples import PATIENCE_S
from tests.lab.test_panel import named, text_of
from workbench import lab

pytestmark = pytest.mark.usefixtures("no_pictures")

SCALED = "def scaled(x: int = 1, kept: int = 1): yield {'y': 2 * x}\n"
MAKER = "def make(k):\n def made(): yield {'y': k}\n return made\n"
MODEL = "class Model:\n def rows(self): yield {'y': 1}\n"
DRAW = "def draw(figure, metrics, latest_row): pass\n"
APPLY = "def formula(): return 1\n"


@pytest.fixture
def cell(monkeypatch):
    """Runs code in an empty notebook's namespace, and gives its `panel`."""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)

    def run(code):
        exec(f"from functools import partial\nfrom workbench import lab\n{code}", vars(notebook))
        return getattr(notebook, "panel", None)

    return run


def result(panel):
    named(panel, "Start").click()
    return panel.wait(PATIENCE_S).metrics["y"][0]


def test_start_runs_the_new_definition_with_its_defaults_and_the_values_that_were_typed(cell):
    panel = cell(SCALED + "panel = lab.panel(scaled)")
    named(panel, "kept").value = "7"
    assert result(panel) == 2
    cell("def scaled(x: int = 5, kept: int = 2, new: bool = True): yield {'y': 3 * x}")
    assert result(panel) == 15 and panel.params == {"x": 5, "kept": 7, "new": True}
    assert "wb-hint" not in text_of(panel)


def test_wait_gives_no_run_of_a_function_that_has_been_edited(cell):
    panel = cell(SCALED + "panel = lab.panel(scaled)")
    first = panel.wait(PATIENCE_S)
    assert cell(SCALED).wait(PATIENCE_S).path == first.path
    assert cell(SCALED.replace("2 *", "3 *")).wait(PATIENCE_S).metrics["y"][0] == 3


@pytest.mark.parametrize(
    ("first", "arguments", "again", "name"),
    [
        (SCALED, "partial(scaled, x=2)", SCALED, "scaled"),
        (SCALED + "older = scaled\n" + SCALED, "older", "", "scaled"),
        (SCALED, "scaled", "def scaled(x, /): yield {}", "scaled"),
        (SCALED, "scaled", "def scaled(model): return model", "scaled"),
        (MAKER, "make(1)", MAKER, "make"),
        (MAKER + "one = make(1)\n", "one", "one = make(2)", "one"),
        (MODEL, "Model().rows", MODEL, "Model"),
        (DRAW + "@lab.experiment(figure=draw)\n" + SCALED, "scaled", DRAW, "draw"),
        (APPLY + "def apply(f): yield {'y': f()}\n", "apply, {'f': formula}", APPLY, "formula"),
    ],
)
def test_what_a_panel_cannot_follow_it_names(cell, first, arguments, again, name):
    panel = cell(f"{first}panel = lab.panel({arguments})")
    assert ("has changed" in text_of(panel)) == (not again)
    result(cell(again))
    assert f"{name} has changed, but Start still uses the earlier one" in text_of(panel)


@pytest.mark.parametrize(
    "code",
    [
        "for k in (2, 3):\n def scaled(k=k): yield {'y': k}\n panel = lab.panel(scaled) if k == 2 else panel",
        SCALED + "panel = scaled = lab.panel(scaled)",
        SCALED + "panel = lab.panel(scaled)\ndel scaled",
    ],
)
def test_a_name_that_is_used_again_is_not_a_new_definition(cell, code):
    panel = cell(code)
    assert result(panel) == 2 and "wb-hint" not in text_of(panel)


def test_an_imported_experiment_is_not_replaced_by_a_function_of_the_same_name(cell):
    cell("from tests.lab.samples import decay\npanel = lab.panel(decay)")
    assert "loss" in cell("def decay(): yield {'y': 1}").wait(PATIENCE_S).metrics


def test_an_edited_file_is_named_until_it_is_reloaded(monkeypatch):
    Path("mine.py").write_text(SCALED)
    os.utime("mine.py", (0, 0))
    monkeypatch.syspath_prepend(".")
    module = importlib.import_module("mine")
    try:
        lab.panel(module.scaled)
        Path("mine.py").write_text(SCALED.replace("2 *", "30 *"))
        panel = lab.panel(module.scaled)
        assert result(panel) == 2 and "mine.py was edited" in text_of(panel)
        importlib.reload(module)
        assert result(panel) == 30 and "wb-hint" not in text_of(panel)
    finally:
        del sys.modules["mine"]
