"""Whatever goes wrong in compute, the run fails with a reason, and the process and the session carry on."""

import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.operators.support import (
    BETWEEN_BUILT_INS,
    F32,
    RELEASE,
    X,
    assert_doubles,
    computing,
    double,
    errors,
    in_child,
    run,
    session,
)
from workbench import operators
from workbench.operators import optional


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


def recurse(context):
    recurse(context)


MISTAKES = {
    "an exception": (lambda _: 1 / 0, "ZeroDivisionError: division by zero"),
    "exiting": (lambda _: sys.exit(3), "SystemExit: 3"),
    "recursion": (recurse, "RecursionError"),
    "an unprintable exception": (lambda _: throw(Unprintable()), "Unprintable"),
    "odd text": (lambda _: throw(ValueError("a\0b %s \udc80 " + "é" * 5000)), r"ValueError: a\\0b %s"),
    "no output": (lambda _: None, r"did not make output 0 \('b'\)"),
    "input beyond the count": (lambda context: context.input(1), "IndexError: input 1 is out of range"),
    "negative index": (lambda context: context.input(-1), "IndexError"),
    "index of another type": (lambda context: context.input("x"), "TypeError: index must be an integer"),
    "output beyond the count": (lambda context: context.output(1, 1), "IndexError: output 1 is out of range"),
    "two shapes": (lambda context: (context.output(0, 6), context.output(0, 7)), "ValueError: .* already has shape"),
    "negative shape": (lambda context: context.output(0, (-1, 6)), "ValueError: .* negative"),
    "fractional shape": (lambda context: (context.output(0, (6,)), context.output(0, (6.0,))), "TypeError: shape"),
    "huge shape": (lambda context: context.output(0, 2**45), "MemoryError"),
    "overflowing shape": (lambda context: context.output(0, (2**62, 4)), "MemoryError"),
    "huge empty shape": (lambda context: context.output(0, (0, 2**70)), "ValueError: .* too large"),
    "huge scratch": (lambda context: context.scratch(2**45, F32), "MemoryError"),
    "scratch of objects": (lambda context: context.scratch(1, object), "TypeError: dtype"),
    "an unknown resource": (lambda context: context.resource("kettle"), "ValueError: resource must be"),
}


def assert_fails_once(mistake, message, device="cpu", **keywords):
    actions = [mistake]
    declared = computing(lambda context: (actions.pop() if actions else double)(context), provider=device, **keywords)
    loaded = session(declared, BETWEEN_BUILT_INS, device)
    with pytest.raises(errors.Fail, match=f"test.Op node 'mine': .*{message}"):
        run(loaded)
    assert_doubles(loaded)
    return loaded


@in_child
def test_mistakes_fail_the_run_and_leave_the_session_usable(device):
    for mistake, message in MISTAKES.values():
        assert_fails_once(mistake, message, device)


@in_child
def test_resources_are_an_error_on_the_cpu():
    assert_fails_once(lambda context: context.resource("cublas"), "needs the CUDA provider")


@in_child
def test_the_traceback_is_kept():
    assert_fails_once(lambda _: throw(KeyError("here")), "KeyError")
    assert "in throw\n    raise error" in operators.last_traceback()


@in_child
def test_a_wanted_optional_output_must_be_made():
    graph = "(float[N] x) => (float[N] y, float[N] extra) { y, extra = test.Op(x) }"
    with pytest.raises(errors.Fail, match=r"did not make output 1 \('extra'\)"):
        run(session(computing(double, [F32], [F32, optional(F32)]), graph))


@in_child
def test_strings_and_sequences_are_refused():
    declared = computing(lambda context: context.input(0), ["any"])
    with pytest.raises(errors.Fail, match="TypeError: input 0 holds strings"):
        run(session(declared, "(string[N] x) => (float[N] y) { y = test.Op(x) }"), np.array(["a"]))
    with pytest.raises((errors.Fail, errors.InvalidGraph), match=r"TypeError: input 0 is not a tensor|Type Error"):
        run(session(declared, "(float[N] x) => (float[N] y) { s = SequenceConstruct(x) y = test.Op(s) }"))


@pytest.mark.parametrize("fails", [False, True])
@in_child
def test_a_context_used_after_compute_raises(fails):
    kept = []
    if fails:
        assert_fails_once(lambda context: kept.append(context) or 1 / 0, "ZeroDivisionError")
    else:
        assert_doubles(session(computing(lambda context: kept.append(context) or double(context))))
    (context,) = kept
    for use in (
        lambda: context.input(0),
        lambda: context.output(0, 1),
        lambda: context.scratch(1, F32),
        lambda: context.par_for(1, print),
        lambda: context.resource("stream"),
        lambda: context.logger,
        lambda: context.stream,
        lambda: context.input_count,
    ):
        with pytest.raises(RuntimeError, match="compute has returned"):
            use()


VIEWS = {
    "input 0": lambda context: context.input(0)[1::2].reshape(-1, 1).T,
    "output 0": lambda context: context.output(0, X.shape),
    "a scratch array": lambda context: context.scratch(10, F32)[2:],
}


@pytest.mark.parametrize("what", VIEWS)
@in_child
def test_a_kept_view_fails_the_run(device, what):
    kept, keeping = [], [VIEWS[what]]

    def compute(context):
        double(context)
        if keeping:
            kept.append(keeping.pop()(context))

    loaded = session(computing(compute, provider=device), BETWEEN_BUILT_INS, device)
    with pytest.raises(errors.Fail, match=f"kept {what}.*copy=True"):
        run(loaded)
    kept.clear()
    assert_doubles(loaded)


@in_child
def test_compute_is_never_entered_while_it_could_read_a_kept_view():
    cache, calls = {}, []

    def compute(context):
        calls.append(None)
        if len(calls) == 1:
            cache["x"] = context.input(0)[::2]
        double(context)

    declared = computing(compute)
    loaded = session(declared, BETWEEN_BUILT_INS)
    with pytest.raises(errors.Fail):
        run(loaded)
    for each in (loaded, session(declared)):
        with pytest.raises(errors.Fail, match=r"kept input 0.*from an earlier run"):
            run(each)
    assert len(calls) == 1
    cache.clear()
    assert_doubles(loaded)


@in_child
def test_a_run_that_fails_for_another_reason_also_tells_of_a_kept_view():
    kept = []
    assert_fails_once(lambda c: kept.append(c.input(0)) or 1 / 0, r"ZeroDivisionError[\s\S]*delete it without reading")


@in_child
def test_views_in_garbage_or_in_a_kept_exception_are_not_kept():
    caught = []

    def fail(context):
        x = context.input(0)
        caught.append(ValueError(len(x)))
        raise caught[0]

    def compute(context):
        cycle = [context.input(0)]
        cycle.append(cycle)
        double(context)

    assert_doubles(session(computing(compute)))
    assert_fails_once(fail, "ValueError: 6")
    trace = caught[0].__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    assert "x" not in trace.tb_frame.f_locals


@in_child
def test_copying_mode_lets_arrays_be_kept(device):
    kept = []

    def compute(context):
        kept.extend([context.input(0), context.output(0, X.shape)])
        double(context)

    loaded = session(computing(compute, copy=True, provider=device), device=device)
    assert_doubles(loaded)
    run(loaded, X + 1)
    del loaded
    assert [each.tolist() for each in kept] == [each.tolist() for each in (X, 2 * X, X + 1, 2 * X + 2)]


@in_child
def test_a_session_outlives_its_operator_and_options():
    loaded = session(computing(double))
    loaded._sess_options = None
    gc.collect()
    clutter = [bytes([255]) * size for size in range(1, 600) for _ in range(50)]
    assert_doubles(loaded)
    del clutter


def test_a_process_exits_cleanly_with_sessions_alive():
    script = """
from tests.operators.support import *
kept = []
first = session(declare(lambda node: kept.append((node, node.allocate(5, F32))) or double), intra_op_num_threads=2)
first.cycle = first
assert_doubles(first)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def growth_a_call(call, count):
    """The least in four stretches: a leak shows in every one, and a cache that fills or a table that grows does not."""
    sizes = [resident_bytes()]
    for _ in range(4):
        for _ in range(count // 4):
            call()
        sizes.append(resident_bytes())
    return min(np.diff(sizes)) / (count // 4)


@pytest.mark.slow
@in_child
def test_100_000_runs_do_not_grow_memory():
    def compute(context):
        context.scratch(64, F32)
        context.par_for(1, bool)
        double(context)

    loaded = session(computing(compute))
    assert growth_a_call(lambda: run(loaded), 100_000) < 4


@pytest.mark.skipif(RELEASE < (1, 30), reason="1.20 keeps about 300 bytes of each failure that it is handed")
@in_child
def test_failed_runs_do_not_grow_memory():
    """With the runtime's telemetry on they do, for built-in nodes too: it queues an event for each failure."""
    loaded = session(computing(lambda context: (context.scratch(4096, F32).fill(0), context.input(0), 1 / 0)))

    def fail():
        with pytest.raises(errors.Fail):
            run(loaded)

    assert growth_a_call(fail, 6000) < 20


@in_child
def test_sessions_do_not_grow_memory():
    declared = computing(double)
    assert growth_a_call(lambda: run(session(declared)), 2000) < 2000


@in_child
def test_the_measure_of_growth_sees_a_small_leak():
    leaked = []
    assert growth_a_call(lambda: leaked.append(object()), 100_000) >= 4
