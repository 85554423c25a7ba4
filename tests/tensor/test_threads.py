"""How CPU operations share their work between threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench._runtime import pieces
from workbench.tensor import _blas_threads


def several_operations():
    dy, x, weight = cases.inputs("rmsnorm_backward", (1500, 384), "float32", "cpu")
    return *tensor.rmsnorm_backward(dy, x, weight), tensor.gradient_norm(x), tensor.gemm(x, dy[:300])


def test_results_do_not_depend_on_the_number_of_threads():
    def alone():
        numba.set_num_threads(1)
        return several_operations()

    with ThreadPoolExecutor(2) as callers:
        results = [callers.submit(each) for each in (alone, several_operations)]
    cases.assert_same_bits(results[0].result(), results[1].result())


@pytest.fixture
def blas_threads():
    """Sets BLAS to two threads, as a user might, and gives a function for the counts that its caller sees."""
    multiply()  # finds the libraries, and SciPy may load one more afterwards
    libraries = ThreadpoolController().select(filepath=[each.filepath for each in _blas_threads._libraries()])

    def counts():
        return {library["num_threads"] for library in libraries.info()}

    with libraries.limit(limits=2):
        if counts() != {2}:
            pytest.skip("this BLAS cannot be given two threads")
        yield counts


def before_each_piece(monkeypatch, call):
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda *arguments: (call(), matmul(*arguments)))


def multiply(rows=8):
    tensor.gemm(np.ones((rows, 384), np.float32), np.ones((min(rows, 300), 384), np.float32))


def test_a_product_keeps_its_limit_when_an_earlier_one_ends(blas_threads, monkeypatch):
    first_began, second_began, seen = threading.Event(), threading.Event(), []

    def overlap():
        seen.append(blas_threads())
        if not first_began.is_set():
            first_began.set()
            assert second_began.wait(30)
        else:
            second_began.set()
            first.result(30)
        seen.append(blas_threads())

    before_each_piece(monkeypatch, overlap)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(multiply)
        assert first_began.wait(30)
        multiply()
    assert seen == [{1}] * 4
    assert blas_threads() == {2}


def test_the_limit_reaches_every_thread_that_takes_a_piece(blas_threads, monkeypatch):
    if pieces.thread_count() < 2:
        pytest.skip("needs two threads")
    seen, is_shared = {}, threading.Event()

    def note():
        seen[threading.get_ident()] = blas_threads()
        if len(seen) > 1:
            is_shared.set()
        assert is_shared.wait(30)

    before_each_piece(monkeypatch, note)
    multiply(1500)
    assert all(counts == {1} for counts in seen.values())
    assert blas_threads() == {2}


def test_an_interrupted_product_gives_blas_its_threads_back(blas_threads, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    before_each_piece(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        multiply(1500)
    assert blas_threads() == {2}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1001, 200, 300), (300, 200, 1001), (1, 600, 1001)], ids=str)
def test_a_product_in_pieces_is_right(shape, dtype):
    a, b = normal(shape[:2], dtype, "cpu"), normal(shape[:0:-1], dtype, "cpu", seed=1)
    assert_close(tensor.gemm(a, b), host(a) @ host(b).T)


def test_a_failure_in_any_piece_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        pieces.in_threads(lambda item: 1 / item, [3, 2, 1, 0])
