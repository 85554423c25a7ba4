"""An edit to compiled CPU code always takes effect, and trouble with its cache costs only a recompile."""

import collections
import contextlib
import gc
import signal
import sys
import types

import numpy as np
import pytest
from numba.core import event

from workbench_kernels import cpu
from workbench_kernels.compiling import compat

LOOP = """
import numpy as np, helpers
from workbench_kernels import cpu

@cpu.compiled
def total(x):
    return helpers.weighted(x[0]) + helpers.weighted(x[1])
"""
HELPERS = "WEIGHT = {weight}\ndef weighted(x): return WEIGHT * x + {offset}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(monkeypatch):
    """Imports the two modules afresh, as a new process would."""

    def load(weight=2, offset=0):
        for name, source in (("helpers", HELPERS.format(weight=weight, offset=offset)), ("loop", LOOP)):
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
            exec(source, vars(sys.modules[name]))
        return sys.modules["loop"].total

    return load


def was_cached(function):
    return bool(function.dispatcher.stats.cache_hits)


def test_the_cache_is_used_until_a_helper_or_a_constant_in_another_file_changes(load):
    x = np.array([1, 2])
    results = [(each(x), was_cached(each)) for each in map(load, [2, 2, 3, 2], [0, 0, 0, 1])]
    assert results == [(6, False), (6, True), (9, False), (8, False)]


def test_a_redefinition_in_this_process_takes_effect_but_not_in_a_dispatcher_taken_before(load):
    total, x = load(), np.array([1, 2])
    frozen = total.dispatcher
    sys.modules["helpers"].WEIGHT = 5
    assert (total(x), frozen(x)) == (15, 6)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[99:]]
)
def test_a_damaged_cache_costs_a_recompile(load, cache, damage):
    load()(np.array([1, 2]))
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    total = load()
    assert (total(np.array([1, 2])), was_cached(total)) == (6, False)


def test_a_cache_that_cannot_be_written_costs_a_recompile(load, cache):
    cache.write_text("a file is in the way")
    assert load()(np.array([1, 2])) == 6


def test_closures_of_one_function_keep_their_own_code():
    def applying(formula):
        return cpu.compiled(lambda x: formula(x))

    for _ in range(2):
        assert [applying(each)(3) for each in (lambda x: x + 1, lambda x: x * x)] == [4, 9]


def test_reordering_the_fields_of_a_named_tuple_takes_effect():
    def first(pair):
        return pair.a

    results = [cpu.compiled(first)(collections.namedtuple("Pair", fields)(1, 2)) for fields in ("a b", "b a", "a b")]
    assert results == [1, 2, 1]


def test_a_compiled_helper_keeps_its_own_options():
    @cpu.compiled(inline=True)
    def rounded(x):
        return (x + 2.0**52) - 2.0**52

    @cpu.compiled(fastmath={"reassoc", "nsz"})
    def caller(x):
        return rounded(x)

    assert (caller(2.25), rounded(3.75)) == (2, 4)


def test_ctrl_c_while_compiling_is_not_swallowed(load):
    class Pressing(event.Listener):
        def on_start(self, _):
            try:  # noqa: SIM105  (LLVM's callbacks and destructors drop exceptions like this)
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass

        def on_end(self, _):
            pass

    with pytest.raises(KeyboardInterrupt), event.install_listener("numba:compile", Pressing()):
        load()(np.array([1, 2]))


def test_overlapping_compilations_leave_the_collector_running(monkeypatch):
    first, is_enabled = contextlib.ExitStack(), gc.isenabled
    first.enter_context(compat.without_collections())
    # The first ends, as if on another thread, just after the second has looked at the collector.
    monkeypatch.setattr(gc, "isenabled", lambda: (is_enabled(), first.close())[0])
    with compat.without_collections():
        pass
    assert is_enabled()
