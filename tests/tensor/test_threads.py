"""How CPU operations share their work between threads."""

import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench._runtime import pieces
from workbench_kernels.tensor import cpu_blocks


def several_operations():
    dy, x, weight = cases.inputs("rmsnorm_backward", (1500, 384), "float32", "cpu")
    flat = x.ravel()[:-3]
    products = tensor.gemm(x, dy[:300]), tensor.gemm(x[:3], dy)
    return *tensor.rmsnorm_backward(dy, x, weight), tensor.gradient_norm(x), tensor.silu(flat), *products


def test_results_do_not_depend_on_the_number_of_threads():
    def alone():
        numba.set_num_threads(1)
        return several_operations()

    with ThreadPoolExecutor(2) as callers:
        results = [callers.submit(each) for each in (alone, several_operations)]
    cases.assert_same_bits(results[0].result(), results[1].result())


def test_products_of_few_rows_from_several_callers_do_not_mix():
    b = normal((2050, 256), "bfloat16", "cpu")
    rows = normal((40, 256), "float32", "cpu", seed=1)

    def one_by_one(order):
        return np.stack([tensor.gemm(row, b, widen=True) for row in np.tile(rows[::order], (5, 1))])[::order]

    with ThreadPoolExecutor(2) as callers:
        results = list(callers.map(one_by_one, [1, -1]))
    cases.assert_same_bits(*results)
    assert_close(results[0][:40], host(rows) @ host(b).T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(1001, 200, 300), (300, 200, 1001), (1, 600, 1001), (7, 608, 1001)], ids=str)
def test_a_product_in_pieces_is_right(shape, dtype):
    a, b = normal(shape[:2], dtype, "cpu"), normal(shape[:0:-1], dtype, "cpu", seed=1)
    assert_close(tensor.gemm(a, b), host(a) @ host(b).T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_row_of_a_small_batch_does_not_depend_on_the_others(dtype):
    a, b = normal((9, 96), "float32", "cpu"), normal((35, 96), dtype, "cpu", seed=1)
    whole = tensor.gemm(a, b, widen=True)
    for count in range(1, 9):
        cases.assert_same_bits(tensor.gemm(a[-count:], b, widen=True), whole[-count:])


@pytest.mark.slow
@pytest.mark.skipif(not cpu_blocks.CONVERTS_FLOAT16 or platform.machine() != "x86_64", reason="needs a newer x86")
@pytest.mark.parametrize("features", ["+avx,+f16c", ""], ids=["8 lanes", "4 lanes"])
def test_products_are_right_with_narrower_vectors(features):
    test = f"{__file__}::test_a_product_in_pieces_is_right"
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)


def test_threads_that_stay_awake_miss_no_work(monkeypatch):
    """The pauses let the next job come before, while and after a thread gives up waiting."""
    monkeypatch.setattr(pieces, "thread_count", lambda: 2)
    together = threading.Barrier(2)
    for pause_s in np.linspace(0, 1e-3, 100):
        assert sorted(pieces.in_threads(lambda _: together.wait(30), range(2), stays_awake=True)) == [0, 1]
        time.sleep(pause_s)


def test_a_failure_in_any_piece_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        pieces.in_threads(lambda item: 1 / item, [3, 2, 1, 0])
