"""Arrays of over 2^31 and 2^32 elements or bytes, and a view that spans as much, are right to their last row."""

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import CASES, assert_same_bits
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench._runtime import memory
from workbench.device import resolve
from workbench.tensor import copy

WIDTH = 4096
ROWS = 2**32 // WIDTH + 3


@pytest.fixture
def room():
    cupy, gpu = pytest.importorskip("cupy"), resolve("cuda").index
    memory.release_cached(gpu)
    if cupy.cuda.Device(gpu).mem_info[0] < 36 << 30:
        pytest.skip("needs 36 GiB of free GPU memory")
    yield
    memory.release_cached(gpu)


def ending_in(last, rows=ROWS):
    """Zeros, but for the last rows."""
    made = tensor.zeros((rows, *last.shape[1:]), last.dtype, "cuda")
    copy(last, made[-len(last) :])
    return made


def check_rows(name):
    rows = ROWS // 2 + 2 if len(CASES[name].takes) > 2 or "packed" in name else ROWS
    small = cases.inputs(name, (2, WIDTH), "bfloat16", "cuda")
    kinds = CASES[name].takes
    large = [each if kind == "w" else ending_in(each, rows) for kind, each in zip(kinds, small, strict=True)]
    for got, wanted in zip(cases.run(name, large), cases.check(name, small), strict=True):
        assert_close(got[-len(wanted) :], host(wanted))


def check_embedding():
    last = normal((2, WIDTH), "bfloat16", "cuda")
    ids = ending_in(tensor.array([ROWS - 2, ROWS - 1], device="cuda"))
    y = tensor.embedding(ending_in(last), ids)
    assert_same_bits(y[-2:], last)
    np.testing.assert_array_equal(host(tensor.embedding_backward(y, ids, ROWS)[-2:]), host(last))


def check_gemm():
    last, b = normal((2, WIDTH), "bfloat16", "cuda"), normal((WIDTH, WIDTH), "bfloat16", "cuda", seed=1)
    assert_close(tensor.gemm(ending_in(last), b)[-2:], host(last) @ host(b).T)


def check_dropout_and_norm():
    x = ending_in(tensor.array(np.ones((1, WIDTH)), "bfloat16", "cuda"))
    assert host(tensor.clip_gradients(x, 32.0)) == 64
    last = host(tensor.dropout(x, 0.5, 0, out=x)[-1])
    assert set(last) == {0, 1}
    assert 0.45 < last.mean() < 0.55


def check_adamw():
    small = [normal((2, WIDTH), dtype, "cuda") for dtype in ("float32", "bfloat16")]
    small += [tensor.zeros((2, WIDTH), device="cuda") for _ in range(2)]
    large = [ending_in(each, ROWS // 2 + 2) for each in small]
    for arrays in small, large:
        tensor.adamw_step(*arrays, step=1)
    assert_same_bits(large[0][-2:], small[0])


@pytest.mark.gpu
@pytest.mark.usefixtures("room")
def test_every_operation_reaches_the_last_row():
    """This is one test so that parallel workers never hold several such arrays at once."""
    for name in CASES:
        check_rows(name)
    for check in check_embedding, check_gemm, check_dropout_and_norm, check_adamw:
        memory.release_cached(resolve("cuda").index)
        check()


def test_a_small_view_that_spans_over_2_to_the_32_elements(device, request):
    if device == "cuda":
        request.getfixturevalue("room")
    try:
        # On the host, pages that are never touched take no memory.
        whole = tensor.zeros((2**26 + 1, 64), "float16", device)
    except MemoryError:
        pytest.skip("needs 8 GiB of address space")
    view = whole[:: 2**26]
    x = normal((2, 64), "float16", device)
    copy(x, view)
    assert_same_bits(tensor.softmax(view, out=view), tensor.softmax(x))
