import math

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench.tensor import add_rmsnorm


def norm(rows, dtype, device, eps=1e-5):
    x = tensor.array(rows, dtype, device)
    return host(tensor.rmsnorm(x, tensor.array(np.ones(x.shape[-1]), dtype, device), eps))


def test_special_rows(device):
    rows = [[0, 0], [6e4, 6e4], [math.nan, 1], [math.inf, 1], [3, -3]]
    wanted = [[0, 0], [1, 1], [math.nan, math.nan], [math.nan, 0], [1, -1]]
    np.testing.assert_array_equal(norm(rows, "float16", device), wanted)
    assert np.isnan(norm([[0, 0]], "float16", device, eps=0)).all()


@pytest.mark.parametrize("name", ["rmsnorm", "rmsnorm_backward"])
@pytest.mark.parametrize("width", [64, 577])
def test_a_float32_weight_serves_16_bit_activations(name, width, device):
    *others, _ = cases.inputs(name, (9, width), "bfloat16", device)
    assert cases.check(name, [*others, normal(width, "float32", device)])[0].dtype.name == "bfloat16"


def test_the_weight_gradient_is_summed_in_float32(device):
    ones = tensor.array(np.ones((4096, 8)), "bfloat16", device)
    _, dweight = tensor.rmsnorm_backward(ones, ones, ones[0], eps=0)
    assert dweight.dtype == np.float32
    np.testing.assert_allclose(host(dweight), 4096, rtol=1e-6)


@pytest.mark.parametrize("shape", [(2500, 33), (301, 1027), (41, 8193)])
def test_the_weight_gradient_of_many_unaligned_rows(shape, device):
    cases.check("rmsnorm_backward", cases.inputs("rmsnorm_backward", shape, "bfloat16", device))


def test_the_fused_addition_equals_the_two_operations(device):
    x, branch, weight = cases.inputs("add_rmsnorm", (9, 384), "bfloat16", device)
    total = tensor.add(x, branch)
    cases.assert_same_bits(add_rmsnorm(x, branch, weight, out=(x, branch)), (total, tensor.rmsnorm(total, weight)))


@pytest.mark.parametrize(("eps", "error"), [(-1e-5, ValueError), (math.nan, ValueError), ("1e-5", TypeError)])
def test_a_bad_eps_is_refused(eps, error):
    with pytest.raises(error, match="eps must be"):
        norm([[1.0]], "float32", "cpu", eps)


@pytest.mark.parametrize("shape", [(5000, 576), (700, 4097), (300, 16384), (150, 16400)], ids=str)
@pytest.mark.gpu
def test_blocks_that_work_through_many_rows(shape):
    name = "rmsnorm_backward_with_residual"
    cases.check(name, cases.inputs(name, shape, "bfloat16", "cuda"))


def test_the_weight_gradient_may_have_the_weights_type(device):
    arguments = cases.inputs("rmsnorm_backward", (9, 64), "bfloat16", device)
    _, narrow = tensor.rmsnorm_backward(*arguments, out=(None, tensor.zeros(64, "bfloat16", device)))
    assert_close(narrow, host(tensor.rmsnorm_backward(*arguments)[1]))
