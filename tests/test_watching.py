"""Every way to change a watched name or attribute is noticed, with and without the short cut through memory."""

import importlib
import sys
from types import CellType, ModuleType

import pytest

from workbench_kernels.compiling import watching

SOURCE = "LIMIT = 1\ndef helper(x=1): return x\ndef assign():\n    global LIMIT\n    LIMIT = 2\n"
EDITS = [
    "module.LIMIT = 1.0",
    "module.LIMIT = True",
    "del module.LIMIT",
    "module.later = 0",
    "module.assign()",
    "vars(module).update(helper=abs)",
    "vars(module).pop('helper')",
    "vars(module).clear()",
    "exec('LIMIT = 3', vars(module))",
    "module.helper.__code__ = (lambda x: -x).__code__",
    "module.helper.__defaults__ = (2,)",
    "cell.cell_contents = 6",
]


@pytest.fixture(params=["by words", "by names"])
def watched(request, monkeypatch):
    if request.param == "by names":
        monkeypatch.setattr(watching, "_offsets", dict)

    def make(name):
        module, cell, watch = ModuleType(name), CellType(5), watching.Watch()
        exec(SOURCE, vars(module))
        for each in "LIMIT", "helper", "later":
            watch.name(vars(module), each)
        for owner, attribute in (module.helper, "__code__"), (module.helper, "__defaults__"), (cell, "cell_contents"):
            watch.attribute(owner, attribute)
        return watch, {"module": module, "cell": cell}

    return make


@pytest.mark.parametrize("name", ["library", "__main__"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_and_other_changes_are_not(watched, name, edit):
    watch, scope = watched(name)
    for i in range(100):  # enough to make the dict grow
        assert watch.is_current()
        assert watch.is_current()
        setattr(scope["module"], f"other{i}", i)
    assert watch.is_current()
    exec(edit, scope)
    assert [watch.is_current(), watch.is_current()] == [False, False]


def test_an_edit_before_the_first_question_is_noticed(watched):
    watch, scope = watched("library")
    scope["module"].LIMIT = 2
    assert not watch.is_current()


def test_a_reload_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "reloaded.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    module, watch = importlib.import_module("reloaded"), watching.Watch()
    watch.name(vars(module), "helper")
    assert watch.is_current()
    importlib.reload(module)
    del sys.modules["reloaded"]
    assert not watch.is_current()


def test_the_usual_answer_looks_at_no_name(watched, request):
    watch, _ = watched("library")
    assert watch.is_current()
    has_words = "by words" in request.node.name and sys.version_info < (3, 14)
    assert (watch._rest_is_unchanged is None) == has_words
