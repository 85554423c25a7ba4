import sys
from types import ModuleType
from typing import Any

import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import host
from workbench.launch import CompileError, Const, In, Out, RecompileWarning, kernel
from workbench.launch._compile.variants import VariantCache
from workbench_kernels.compiling.dependencies import token


def combine(a: Const[int], b: Const[np.float32], c: np.float32, out: Out[np.float32]):
    out[0] = np.float32(a) * b + c


def test_any_one_constant_selects_another_variant(xp, device):
    made, out = kernel(combine), xp.zeros(1, np.float32)
    for a, b, c in [(1, 2, 3), (5, 2, 3), (5, 7, 3), (5, 7, 11), (1, 2, 3)]:
        made.launch(a, b, c, out, over=1, device=device)
        assert host(out)[0] == a * b + c
    if device == "cuda":
        assert made.cache_info()[:2] == (2, 3)


def test_specialisation_can_be_switched_off(xp, device):
    made, out = kernel(combine), xp.zeros(1, np.float32)
    for a in range(3):
        made.launch(a, 2, 1, out, over=1, device=device, specialize=False)
        assert host(out)[0] == 2 * a + 1
    assert made.cache_info().variants <= 1


@pytest.mark.compiler
def test_a_constant_becomes_an_immediate_and_can_size_an_array():
    @kernel
    def sized(n: Const[int], scale: Const[np.float32], x: In[np.float32], out: Out[np.float32]):
        tile = cuda.shared.array(n, np.float32)
        tile[cuda.threadIdx.x] = x[0] * scale
        cuda.syncthreads()
        out[0] = tile[1]

    arguments = 96, 1.75, np.zeros(1, np.float32), np.zeros(1, np.float32)
    report = sized.report(*arguments)
    assert report.shared_bytes == 384
    assert "0f3FE00000" in report.ptx
    with pytest.raises(CompileError, match="specialize=True"):
        sized.report(*arguments, specialize=False)


def test_constants_are_told_apart_by_type_and_bytes():
    distinct = [0.0, -0.0, 1, 1.0, True, np.float32(1), "1", (1,), (1.0,), np.ones(1), np.ones((1, 1)), None]
    assert len({token(each) for each in distinct}) == len(distinct)
    assert token(float("nan")) == token(float("nan"))


def test_negative_zero_gets_its_own_code(xp, device):
    @kernel
    def store(value: Const[Any], out: Out[np.float64]):
        out[0] = value

    out = xp.ones(1)
    for value in (0.0, -0.0):
        store.launch(value, out, over=1, device=device)
        assert np.signbit(host(out)[0]) == np.signbit(value)


@pytest.mark.parametrize("specialize", [True, False])
def test_a_constant_array_is_a_snapshot(xp, device, specialize):
    @kernel
    def look_up(table: Const[np.ndarray], i: int, out: Out[np.int64]):
        out[0] = table[i]

    table, out = np.array([4, 5]), xp.zeros(1, np.int64)
    for value in (6, 7):
        table[1] = value
        look_up.launch(table, 1, out, over=1, device=device, specialize=specialize)
        assert host(out)[0] == value
    with pytest.raises(ValueError, match="at most"):
        look_up.launch(np.zeros(10_000), 1, out, over=1, device=device)


CELL = """
from numba import cuda
import numpy as np
from workbench.launch import Out, kernel
import user_tools
OFFSET = 100
@cuda.jit(device=True)
def inner(): return 1
@cuda.jit(device=True)
def outer(): return inner() + user_tools.bonus() + OFFSET
@kernel
def answer(out: Out[np.int64]): out[0] = outer()
"""


def test_redefinitions_never_run_stale_code(xp, device, monkeypatch):
    tools, notebook, out = ModuleType("user_tools"), {"__name__": "__main__"}, xp.zeros(1, np.int64)
    monkeypatch.setitem(sys.modules, "user_tools", tools)
    exec("def bonus(): return 10", vars(tools))
    for cell, expected in [
        (CELL, 111),
        ("@cuda.jit(device=True)\ndef inner(): return 2", 112),
        ("OFFSET = 200", 212),
        ("user_tools.bonus = lambda: 20", 222),
        ("user_tools.bonus.__code__ = (lambda: 30).__code__", 232),
        ("@kernel\ndef answer(out: Out[np.int64]): out[0] = -outer()", -232),
    ]:
        exec(cell, notebook)
        for _ in range(2):
            notebook["answer"].launch(out, over=1, device=device)
            assert host(out)[0] == expected


def test_closures_do_not_share_code(device):
    def make(value):
        @kernel
        def store(out: Out[np.int64]):
            out[0] = value

        return store

    out = np.zeros(1, np.int64)
    for value in (1, 2):
        make(value).launch(out, over=1, device=device)
        assert out[0] == value


def test_the_cache_is_bounded_and_warns_of_churn():
    cache = VariantCache("k", 2, lambda: None)
    for key in "abac":
        cache.get(key, object)
    assert list(cache.loaded) == ["a", "c"]
    with pytest.warns(RecompileWarning, match="nearly every launch"):
        [cache.get(key, object) for key in range(16)]


@pytest.mark.gpu
def test_an_evicted_variant_stays_loaded_for_those_who_hold_it(cupy):
    made, out = kernel(combine, max_variants=1), cupy.zeros(1, np.float32)
    again = made.bind(9, 1, 0, out, over=1)
    for a in range(3):
        made.launch_async(a, 1, 0, out, over=1)
    assert made.cache_info().variants == 1
    again().wait()
    assert out.get()[0] == 9


@pytest.mark.gpu
def test_the_hook_runs_once_a_variant_and_a_failure_caches_nothing(cupy):
    seen = []

    def hook(variant):
        variant.prefer_shared_memory(50)
        seen.append(variant.report.registers)
        if len(seen) == 1:
            raise RuntimeError("not yet")

    made, out = kernel(combine, configure=hook), cupy.zeros(1, np.float32)
    with pytest.raises(RuntimeError, match="not yet"):
        made.launch(1, 1, 0, out, over=1)
    assert (made.cache_info().variants, out.get()[0]) == (0, 0)
    for a in (1, 1, 2):
        made.launch(a, 1, 0, out, over=1)
    assert len(seen) == 3
