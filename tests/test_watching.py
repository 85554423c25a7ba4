"""A user's edit is noticed at once, and an edit to our own modules after a reload or a notebook's cell."""

import importlib
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest

from workbench import launch, tensor
from workbench_kernels import cpu
from workbench_kernels.compiling import watching
from workbench_kernels.compiling.dependencies import Snapshot

SOURCE = """
import numpy as np
LIMIT, TABLE = 1, np.zeros(3)
PAIR, RECORD = (1, np.zeros(3)), np.zeros(1, [("field", float)])[0]
def helper(x=1): return x
def make(enclosed):
    def kernel(table=np.zeros(3)): return helper() + LIMIT + enclosed + TABLE[0] + PAIR[1][0] + RECORD.field + later
    return kernel
kernel = make(5)
"""
EDITS = [
    "LIMIT = 1.0",
    "LIMIT = True",
    "del LIMIT",
    "later = 0",
    "helper = abs",
    "helper.__code__ = (lambda x: -x).__code__",
    "helper.__defaults__ = (2,)",
    "kernel.__closure__[0].cell_contents = 6",
    "TABLE[2] = 1",
    "PAIR[1].fill(2)",
    "RECORD['field'] = 1",
    "kernel.__defaults__[0][0] = 1",
]


def module_and_snapshot(name):
    scope = vars(ModuleType(name))
    exec(SOURCE, scope)
    return scope, Snapshot(scope["kernel"])


@pytest.mark.parametrize("name", ["library", "__main__", "workbench_of_mine"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_users_edit_is_noticed_and_other_changes_are_not(name, edit):
    scope, snapshot = module_and_snapshot(name)
    exec("other = 1; TABLE[:] = 0", scope)
    watching.cells.tick()
    assert snapshot.is_current()
    exec(edit, scope)
    assert [snapshot.is_current(), snapshot.is_current()] == [False, False]


@pytest.mark.parametrize("edit", EDITS)
def test_our_own_modules_are_looked_at_after_a_cell(edit):
    scope, snapshot = module_and_snapshot("workbench_kernels.example")
    watching.cells.tick()
    assert snapshot.is_current()
    exec(edit, scope)
    watching.cells.tick()
    assert [snapshot.is_current(), snapshot.is_current()] == [False, False]


def test_a_reload_of_our_own_module_is_noticed(tmp_path, monkeypatch):
    import workbench_kernels

    (tmp_path / "reloaded.py").write_text(SOURCE)
    monkeypatch.setattr(workbench_kernels, "__path__", [*workbench_kernels.__path__, str(tmp_path)])
    module = importlib.import_module("workbench_kernels.reloaded")
    snapshot = Snapshot(module.kernel)
    assert snapshot.is_current()
    importlib.reload(module)
    del sys.modules["workbench_kernels.reloaded"], workbench_kernels.reloaded
    assert not snapshot.is_current()


def test_ipython_counts_its_cells():
    script = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("from workbench_kernels.compiling.watching import cells; before = cells.count")
shell.run_cell("assert cells.count > before").raise_error()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_refilled_array_gives_its_new_contents_everywhere(device):
    table = np.zeros(2, np.float32)

    @launch.kernel
    def fill(x: launch.Out[np.float32]):
        x[0] = table[1]

    formula, loop = tensor.elementwise(lambda x: x + table[1]), cpu.compiled(lambda: table[1])
    x = tensor.zeros(1, device=device)
    for value in 3, 3, 4:
        table[1] = value
        fill.launch(x, over=1, block=1, device=device)
        assert (tensor.to_numpy(formula(x)).tolist(), loop()) == ([2 * value], value)
