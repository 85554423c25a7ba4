"""Ctrl-C may strike anywhere. It must come out as KeyboardInterrupt, with no crash and no wrong result."""

import random
import signal
import time

import numpy as np
import pytest

from tests.operators.support import (
    BETWEEN_BUILT_INS,
    F32,
    X,
    assert_doubles,
    computing,
    declare,
    double,
    in_child,
    load,
    options_with,
    run,
    session,
)


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


@in_child
def test_an_interrupt_in_compute(device):
    actions = [double, interrupt]
    loaded = session(computing(lambda context: actions.pop()(context), provider=device), device=device)
    with pytest.raises(KeyboardInterrupt):
        run(loaded)
    assert_doubles(loaded)


@in_child
def test_an_interrupt_in_creation():
    with pytest.raises(KeyboardInterrupt):
        session(declare(interrupt))
    assert_doubles(session(computing(double)))


@in_child
def test_an_interrupt_in_a_loop():
    with pytest.raises(KeyboardInterrupt):
        run(session(computing(lambda context: context.par_for(100, interrupt, 1))))


def under_random_interrupts(attempt, is_right, count):
    """Calls `attempt` with an interrupt due at a random moment of it. Returns how many were cut short."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    generator, times = random.Random(0), []
    for _ in range(5):
        started = time.perf_counter()
        attempt()
        times.append(time.perf_counter() - started)
    cut_short = 0
    for _ in range(count):
        result, deadline = None, time.monotonic() + 10
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-6, 1.2 * min(times)))
            result = attempt()
            while time.monotonic() < deadline:
                time.sleep(1e-4)
            raise AssertionError("an interrupt was lost")
        except KeyboardInterrupt:
            cut_short += result is None
        assert result is None or is_right(result)
    return cut_short


def double_in_pieces(context):
    x, y, spare = context.input(0), context.output(0, context.input(0).shape), context.scratch(4, F32)
    spare.fill(2)
    context.par_for(4, lambda index: np.multiply(x[index::4], spare[index], out=y[index::4]))


@pytest.mark.parametrize(("compute", "size"), [(double, 8), (double, 200_000), (double_in_pieces, 1000)])
@in_child
def test_a_thousand_runs_under_random_interrupts(compute, size):
    loaded, x = session(computing(compute), BETWEEN_BUILT_INS, intra_op_num_threads=2), np.zeros(size, F32)

    def attempt():
        # Stale memory must not pass for the right answer.
        np.add(x, 1, out=x)
        return run(loaded, x)

    assert under_random_interrupts(attempt, lambda y: np.array_equal(y, 2 * x), 1000) > 50
    assert_doubles(loaded)


@in_child
def test_registering_and_loading_under_random_interrupts():
    def create(node):
        node.attribute("absent", int, default=0)
        return double

    def attempt():
        return load(BETWEEN_BUILT_INS, options_with(declare(create)))

    assert under_random_interrupts(attempt, lambda loaded: np.array_equal(run(loaded), 2 * X), 300) > 15
