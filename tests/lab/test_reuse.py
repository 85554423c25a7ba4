"""A sweep never reuses in silence a run of other code, or from another device."""

import importlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import workbench_kernels
from tests.lab.samples import decay, python_output
from workbench import lab
from workbench.lab._storage import sources

pytestmark = pytest.mark.usefixtures("no_pictures")

SWEEP = """
    import sys, warnings
    sys.path[:0] = ["copy"]
    sys.dont_write_bytecode = True
    from workbench import lab

    def rounding():
        from workbench_kernels.arithmetic import ceil_div
        yield {{"y": ceil_div(7, 2)}}

    with warnings.catch_warnings(record=True) as caught:
        print(lab.sweep(rounding, {{}}, figures=False, reuse={reuse!r})["y"][0], *(each.message for each in caught))
"""


def edit_record(path, **changes):
    file = Path(path, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.slow
def test_an_edit_to_a_built_in_kernel_runs_the_points_again():
    ignore = shutil.ignore_patterns("__pycache__")
    source = shutil.copytree(workbench_kernels.__path__[0], Path("copy/workbench_kernels"), ignore=ignore)
    assert python_output(SWEEP.format(reuse=True)) == "4\n"
    with (source / "arithmetic.py").open("a") as file:
        file.write("\nceil_div = lambda count, size: count // size\n")
    os.utime(source / "arithmetic.py", (1e9, 1e9))
    assert python_output(SWEEP.format(reuse="stale")) == "4\n"
    said = python_output(SWEEP.format(reuse=True))
    assert said.startswith("3 running points again") and "before workbench_kernels.arithmetic changed" in said


def test_runs_of_code_that_was_edited_but_not_reloaded_do_not_pass_for_runs_of_the_edit(monkeypatch):
    def scaled():
        yield {"y": importlib.import_module("own_kernels").SCALE}

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_kernels.py").write_text("SCALE = 1")
    first, again = (lab.sweep(scaled, {})["path"][0] for _ in range(2))
    assert first == again
    # It was written before it was imported, so another process can vouch for this run too.
    noted = json.loads(Path(first, "run.json").read_text())["sources"]["own_kernels"]
    assert noted["digest"] == sources._digest(Path(noted["file"]), imported=None)
    Path("own_kernels.py").write_text("SCALE = 20")
    os.utime("own_kernels.py", (time.time(), time.time()))  # a file system's clock is coarse
    with pytest.warns(UserWarning) as caught:
        assert lab.sweep(scaled, {})["y"][0] == 1
    assert any("own_kernels changed on disk after being imported" in str(each.message) for each in caught)
    importlib.reload(sys.modules["own_kernels"])
    with pytest.warns(UserWarning, match="before own_kernels changed"):
        assert lab.sweep(scaled, {})["y"][0] == 20
    del sys.modules["own_kernels"]


def test_a_run_from_another_device_is_not_reused():
    [path] = lab.sweep(decay, {})["path"]
    edit_record(path, device="cuda:0", device_model="Another Card")
    assert lab.sweep(decay, {}, reuse="stale")["path"][0] == path
    with pytest.warns(UserWarning, match=r"on another device \(Another Card\)"):
        assert lab.sweep(decay, {})["path"][0] != path


def test_a_run_that_does_not_say_what_code_it_ran_is_reused_with_a_warning():
    [path] = lab.sweep(decay, {})["path"]
    edit_record(path, version=1, sources=None)
    with pytest.warns(UserWarning, match="by an earlier gpu-workbench"):
        assert lab.sweep(decay, {})["path"][0] == path
