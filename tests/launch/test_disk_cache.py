import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.launch.samples import axpy, run_python
from workbench.launch import kernel
from workbench_kernels.compiling import compat, disk_cache

pytestmark = pytest.mark.compiler

CHILD = """
import numpy as np
from tests.launch.samples import axpy
y = np.zeros(4, np.float32)
axpy.launch(2, y + 1, y, over=4, block=4)
print(axpy.cache_info().compiles, y.sum())
"""


def compiles(arch="sm_90"):
    fresh = kernel(axpy._source.function)
    assert fresh.report(1, np.zeros(1, np.float32), np.zeros(1, np.float32), arch=arch).registers > 0
    return fresh.cache_info().compiles


@pytest.mark.slow
def test_processes_share_a_cache_and_a_later_one_compiles_nothing(empty_cache, device):
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda _: run_python(CHILD, WORKBENCH_DEVICE=device).split(), range(2)))
    assert max(together) == ["1", "8.0"]
    assert min(together)[1] == "8.0"
    assert run_python(CHILD, WORKBENCH_DEVICE=device).split() == ["0", "8.0"]
    # The simulator also keeps its own code for the kernel, its scheduler and its search for races.
    assert len(list(empty_cache.iterdir())) == (4 if device == "cpu" else 1)


def test_the_architecture_is_part_of_the_key(empty_cache):
    assert [compiles("sm_90"), compiles("sm_80"), compiles("sm_90")] == [1, 1, 0]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[100:]])
def test_a_damaged_entry_costs_one_recompile(empty_cache, damage):
    compiles()
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_an_unwritable_cache_costs_only_recompiles(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    assert min(compiles(), compiles()) >= 1


def test_ctrl_c_while_compiling_is_raised_and_the_work_is_kept(empty_cache, monkeypatch):
    def swallowing(*arguments, assemble=compat.assemble):
        with contextlib.suppress(KeyboardInterrupt):  # as Python does in a finaliser or a callback from C
            signal.raise_signal(signal.SIGINT)
        return assemble(*arguments)

    monkeypatch.setattr(compat, "assemble", swallowing)
    with pytest.raises(KeyboardInterrupt):
        compiles()
    assert compiles() == 0


def test_the_longest_unused_entries_go_once_the_cache_is_full(empty_cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_TRIM", 1)
    names, data = [disk_cache.name_for(number) for number in range(4)], np.random.default_rng(0).bytes(1000)
    for age, name in enumerate(names[:3]):
        disk_cache.write(name, data)
        os.utime(empty_cache / name, (age, age))
    (empty_cache / "notes.txt").write_bytes(data)
    os.utime(empty_cache / "notes.txt", (0, 0))
    assert disk_cache.read(names[0]) == data
    disk_cache.write(names[3], data)
    assert {path.name for path in empty_cache.iterdir()} == {names[0], *names[2:], "notes.txt"}
