import os
import signal
import threading

import numba
import numpy as np
import pytest

from tests.operators.support import X, assert_doubles, computing, double, errors, in_child, run, session


def running(action):
    return session(computing(lambda context: (action(context), double(context))), intra_op_num_threads=3)


@in_child
def test_every_index_runs_once():
    def action(context):
        for total in (0, 1, 2, 1000):
            for batches in (0, 1, 7, 10**6):
                seen = []
                context.par_for(total, seen.append, batches)
                assert sorted(seen) == list(range(total))

    assert_doubles(running(action))


@in_child
def test_python_bodies_run_on_the_pool_without_deadlock():
    together, threads = threading.Barrier(2), set()

    def action(context):
        context.par_for(2, lambda index: together.wait(30))
        context.par_for(50, lambda index: threads.add(threading.get_ident()), batches=1)

    assert_doubles(running(action))
    assert threads == {threading.get_ident()}


@in_child
def test_nested_loops():
    seen = []
    assert_doubles(
        running(lambda context: context.par_for(4, lambda i: context.par_for(5, lambda j: seen.append((i, j)))))
    )
    assert sorted(seen) == [(i, j) for i in range(4) for j in range(5)]


@pytest.mark.parametrize("batches", [0, 1])
@in_child
def test_the_first_exception_skips_the_rest_and_reaches_the_caller(batches):
    seen = []

    def body(index, name):
        seen.append(index)
        raise LookupError(name)

    def action(context):
        with pytest.raises(LookupError, match="lost"):
            context.par_for(10_000, body, batches, arguments=["lost"])

    assert_doubles(running(action))
    assert len(seen) <= 3


@in_child
def test_compiled_bodies_and_their_exceptions():
    @numba.njit
    def body(index, x, y, factor):
        if x[index] < 0:
            raise ValueError("negative", index)
        y[index] = factor * x[index]

    def compute(context):
        x = context.input(0)
        context.par_for(len(x), body, arguments=(x, context.output(0, x.shape), 2))

    loaded, x = session(computing(compute), intra_op_num_threads=3), np.arange(100_000, dtype=np.float32)
    np.testing.assert_array_equal(run(loaded, x), 2 * x)
    x[777] = -1
    with pytest.raises(errors.Fail, match=r"ValueError: \('negative', 777\)"):
        run(loaded, x)
    assert_doubles(loaded)


@pytest.mark.parametrize("boundscheck", [None, False])
@in_child
def test_a_compiled_body_follows_a_redefined_helper(boundscheck):
    formula = numba.njit(lambda value: 2 * value)

    @numba.njit(boundscheck=boundscheck)
    def body(index, x, y):
        y[index] = formula(x[index])

    def compute(context):
        context.par_for(len(X), body, arguments=(context.input(0), context.output(0, X.shape)))

    loaded = session(computing(compute))
    assert_doubles(loaded)
    formula = numba.njit(lambda value: 3 * value)
    np.testing.assert_array_equal(run(loaded, X), 3 * X)


@in_child
def test_a_cfunc_body():
    @numba.cfunc("void(voidptr, uintp)")
    def body(data, index):
        numba.carray(data, 6, np.float32)[index] = 2 * index

    def compute(context):
        context.par_for(6, body, arguments=[context.output(0, X.shape)])

    assert_doubles(session(computing(compute), intra_op_num_threads=3))


@in_child
def test_bad_arguments_are_named():
    def action(context):
        for arguments, error, message in [
            ((-1, print), ValueError, "total"),
            ((1.5, print), TypeError, "total"),
            ((1, print, -1), ValueError, "batches"),
            ((1, None), TypeError, "body"),
            ((1, numba.njit(parallel=True)(lambda index: None)), TypeError, "parallel=True"),
            ((1, numba.jit(forceobj=True)(lambda index: None)), TypeError, "forceobj=True"),
        ]:
            with pytest.raises(error, match=message):
                context.par_for(*arguments)

    assert_doubles(running(action))


@in_child
def test_a_compiled_bodys_mistakes_raise_on_any_thread():
    @numba.njit("int8(int64)")
    def narrowed(n):
        return n

    @numba.njit
    def depth(n):
        return 0 if n == 0 else 1 + depth(n - 1)

    @numba.njit
    def body(index, y, beyond, start):
        y[index + beyond] = narrowed(index + 256) + depth(start)

    def action(context):
        y = np.zeros(100, np.int64)
        for _ in range(50):
            with pytest.raises(IndexError, match=r"index 100 is out of bounds for y.*\n.*y\[index \+ beyond\]"):
                context.par_for(len(y), body, arguments=(y, 1, 5000))
        with pytest.raises(RecursionError, match="depth"):
            context.par_for(len(y), body, arguments=(y, 0, -1))
        context.par_for(len(y), body, arguments=(y, 0, 3))
        assert y.tolist() == list(range(3, 103))

    assert_doubles(running(action))


@pytest.mark.parametrize("endless", [0, 1, 2])
@in_child
def test_ctrl_c_ends_a_compiled_body_on_any_thread(endless):
    @numba.njit
    def body(index, starts):
        while starts[index] > 0:
            starts[index] -= 1

    def action(context):
        starts = np.zeros(3)
        context.par_for(3, body, arguments=(starts,))
        starts[:], starts[endless] = 1e7, np.inf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            context.par_for(3, body, arguments=(starts,))

    assert_doubles(running(action))
