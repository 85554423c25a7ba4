import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import F, assert_same_bits
from tests.tensor.reference import DTYPES, assert_close, exact, host, normal
from workbench import launch, tensor


def operands(leading, depth, columns, dtype, device):
    shapes = (*leading, columns), (*leading, depth), (columns, depth)
    return [normal(shape, dtype, device, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [((1,), 1, 1), ((), 7, 3), ((2, 3), 65, 577), ((128,), 384, 256), ((8,), 4097, 8), ((4097,), 8, 8)],
    ids=str,
)
def test_matches_pytorch(shape, dtype, device):
    dc, a, b = operands(*shape, dtype, device)
    c = tensor.gemm(a, b)
    assert c.dtype == a.dtype
    assert_close(c, F.linear(exact(a), exact(b)))
    wanted = cases.gradient(F.linear)(exact(dc), exact(a), exact(b))
    for got, reference in zip(tensor.gemm_backward(dc, a, b), wanted, strict=True):
        assert_close(got, reference)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_inputs_may_give_float32(dtype, device):
    dc, a, b = operands((300,), 64, 33, dtype, device)
    c = tensor.gemm(a, b, dtype="float32")
    assert c.dtype == np.float32
    assert_close(c, host(a) @ host(b).T)
    da, db = tensor.gemm_backward(dc, a, b, out=(None, tensor.zeros(b.shape, "float32", device)))
    assert da.dtype == a.dtype
    assert_close(db, host(dc).T @ host(a))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 100])
def test_float32_rows_may_meet_16_bit_weights(rows, dtype, device):
    a, b = normal((rows, 64), "float32", device), normal((33, 64), dtype, device, seed=1)
    bias = normal((33,), "float32", device, seed=2)
    assert_close(tensor.gemm(a, b, bias=bias, widen=True), host(a) @ host(b).T + host(bias))


def test_4096_bfloat16_ones_sum_to_4096(device):
    ones = tensor.array(np.ones((3, 4096)), "bfloat16", device)
    assert (host(tensor.gemm(ones, ones)) == 4096).all()


@pytest.mark.parametrize("shape", [((3,), 0, 2), ((0,), 4, 2), ((3,), 4, 0)], ids=str)
def test_empty_sums_are_zero(shape, device):
    given = dc, a, b = operands(*shape, "float32", device)
    out = [tensor.array(np.ones(each.shape), "float32", device) for each in given]
    tensor.gemm(a, b, out=out[0])
    tensor.gemm_backward(dc, a, b, out=out[1:])
    assert not any(host(each).any() for each in out)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_any_layout_gives_the_answer_of_a_contiguous_copy(layout, device):
    dc, a, b = operands((2, 3), 24, 16, "bfloat16", device)
    assert_same_bits(tensor.gemm(layout(a, device), layout(b, device), out=layout(dc, device)), tensor.gemm(a, b))


def test_outputs_may_overlap_inputs(device):
    dc, a, b = operands((32,), 32, 32, "float32", device)
    wanted = tensor.gemm_backward(dc, a, b)
    assert_same_bits(tensor.gemm_backward(dc, a, b, out=(b, dc)), wanted)


def test_a_product_can_be_recorded_in_a_graph(device):
    _, a, b = operands((64,), 128, 32, "bfloat16", device)
    with launch.capture(device) as graph:
        c = tensor.gemm(a, b)
    tensor.scale(a, 2, out=a)
    graph.replay()
    assert_same_bits(c, tensor.gemm(a, b))


def test_tf32_is_close_but_must_be_asked_for(device):
    _, a, b = operands((256,), 256, 256, "float32", device)
    assert_close(tensor.gemm(a, b), host(a) @ host(b).T, a=1e-6)
    assert_close(tensor.gemm(a, b, tf32=True), host(a) @ host(b).T, a=2e-3)


def test_bad_arguments_are_refused():
    _, a, b = operands((2,), 4, 3, "float32", "cpu")
    with pytest.raises(ValueError, match=r"a @ b.T.*\(N, 4\), got \(4, 3\)"):
        tensor.gemm(a, b.T)
    with pytest.raises(TypeError, match="b must be float32, got float16"):
        tensor.gemm(a, b.astype(np.float16))
    with pytest.raises(TypeError, match="dtype must be"):
        tensor.gemm(a, b, dtype="float16")
    with pytest.raises(TypeError, match="tf32 must be True or False"):
        tensor.gemm(a, b, tf32="no")


@pytest.mark.parametrize(("dtype", "result"), [("float32", None), ("bfloat16", None), ("float16", "float32")])
@pytest.mark.parametrize(("rows", "depth"), [(7, 24), (0, 8), (3, 0)])
def test_a_bias_and_gradients_that_accumulate(dtype, result, rows, depth, device):
    shapes = (2, rows, depth), (5, depth), (5,), (2, rows, 5)
    a, b, bias, dc = (normal(shape, dtype, device, seed=i) for i, shape in enumerate(shapes))
    assert_close(tensor.gemm(a, b, bias=bias, dtype=result), host(a) @ host(b).T + host(bias))
    db, d_bias = normal(b.shape, "float32", device), normal(5, "float32", device)
    for times, accumulate in (1, False), (2, True):
        da, _ = tensor.gemm_backward(dc, a, b, d_bias=d_bias, accumulate=accumulate, out=(None, db))
        assert_close(da, host(dc) @ host(b))
        assert_close(db, times * np.einsum("srn,srk->nk", host(dc), host(a)))
        assert_close(d_bias, times * host(dc).sum((0, 1)))
    with pytest.raises(ValueError, match="needs the array to add to"):
        tensor.gemm_backward(dc, a, b, accumulate=True)
