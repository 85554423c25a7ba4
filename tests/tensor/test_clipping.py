import math

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import assert_same_bits, torch
from tests.tensor.reference import assert_close, exact, host, normal
from workbench import tensor


def gradients(device):
    kinds = ((3, 65), "float32"), (0, "float32"), ((), "float16"), (300_007, "bfloat16"), ((4, 8), "float32")
    made = [normal(shape, dtype, device, seed=seed) for seed, (shape, dtype) in enumerate(kinds)]
    return [*made[:-1], cases.transposed(made[-1], device)]


@pytest.mark.parametrize("limit", [0, 1.0, 1e4, math.inf])
def test_matches_pytorch(limit, device):
    ours = gradients(device)
    parameters = [exact(each) for each in ours]
    for each in parameters:
        each.grad = each.clone()
    unclipped = tensor.gradient_norm(ours)
    norm = tensor.clip_gradients(iter(ours), limit)
    assert_same_bits(norm, unclipped)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(parameters, limit))
    for got, parameter in zip(ours, parameters, strict=True):
        assert_close(got, parameter.grad, floor=1e-30)


def test_one_array_needs_no_list_and_is_summed_in_float32(device):
    assert host(tensor.gradient_norm(tensor.array(np.ones((64, 64)), "bfloat16", device))) == 64
    assert host(tensor.gradient_norm(tensor.array([6e4] * 4, "float16", device))) == pytest.approx(12e4)


@pytest.mark.parametrize(("bad", "after"), [(math.inf, [math.nan, 0]), (math.nan, [math.nan, math.nan])])
def test_a_norm_that_is_not_finite_is_reported(bad, after, device):
    gradient = tensor.array([bad, 1], device=device)
    np.testing.assert_array_equal(host(tensor.clip_gradients(gradient, 1.0)), bad)
    np.testing.assert_array_equal(host(gradient), after)


def test_bad_arguments_are_refused_before_anything_changes():
    gradient = np.full(4, 9, np.float32)
    with pytest.raises(ValueError, match="limit must be at least 0"):
        tensor.clip_gradients([gradient], -1)
    with pytest.raises(TypeError, match=r"gradients\[1\] must be an array"):
        tensor.clip_gradients([gradient, None], 1)
    with pytest.raises(ValueError, match="must not overlap"):
        tensor.clip_gradients([gradient, gradient], 1)
    with pytest.raises(ValueError, match="got an empty list"):
        tensor.gradient_norm([])
    assert (gradient == 9).all()
