"""How CPU operations share their work between threads."""

from concurrent.futures import ThreadPoolExecutor

import numba
import pytest

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench._runtime import pieces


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1001, 200, 300), (300, 200, 1001), (1, 600, 1001)], ids=str)
def test_a_product_in_pieces_is_right(shape, dtype):
    a, b = normal(shape[:2], dtype, "cpu"), normal(shape[:0:-1], dtype, "cpu", seed=1)
    assert_close(tensor.gemm(a, b), host(a) @ host(b).T)


def test_a_failure_in_any_piece_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        pieces.in_threads(lambda item: 1 / item, [3, 2, 1, 0])
