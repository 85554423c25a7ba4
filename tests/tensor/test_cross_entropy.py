import math

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import F, assert_same_bits, torch
from tests.tensor.reference import DTYPES, assert_close, exact, host, normal
from workbench import launch, tensor

INF, NAN = math.inf, math.nan
REDUCTIONS = ["mean", "sum", "none"]


def both_ways(logits, targets, device, dtype="float32", **options):
    """The loss and the gradient, on which the separate and the fused forms must agree."""
    logits, targets = tensor.array(logits, dtype, device), tensor.array(targets, "int32", device)
    loss = tensor.cross_entropy(logits, targets, **options)
    gradient = tensor.cross_entropy_backward(1.0, logits, targets, **options)
    np.testing.assert_array_equal(host(tensor.fused_cross_entropy(logits, targets, **options)), host(loss))
    np.testing.assert_array_equal(host(logits), host(gradient))
    return loss, gradient


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_reductions_match_pytorch(dtype, reduction, ignore_index, device):
    logits, targets = normal((33, 65), dtype, "cpu", scale=8), np.arange(33) * 2
    targets[::5] = ignore_index
    x = exact(logits, grad=True)
    wanted = F.cross_entropy(x, torch.from_numpy(targets), ignore_index=ignore_index, reduction=reduction)
    loss, gradient = both_ways(logits, targets, device, dtype, ignore_index=ignore_index, reduction=reduction)
    assert loss.dtype == np.float32
    assert_close(loss, wanted)
    assert_close(gradient, torch.autograd.grad(wanted.sum(), x)[0])


def test_the_gradient_is_scaled_before_it_is_rounded(device):
    logits, targets = cases.inputs("cross_entropy", (64, 65), "float16", device)
    x = exact(logits, grad=True)
    (wanted,) = torch.autograd.grad(4096 * F.cross_entropy(x, exact(targets).long()), x)
    assert_close(tensor.cross_entropy_backward(tensor.array(4096.0, device=device), logits, targets), wanted, a=1e-8)
    tensor.fused_cross_entropy(logits, targets, grad_scale=4096)
    assert_close(logits, wanted, a=1e-8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_log_probabilities_are_an_optional_output(dtype, device):
    logits, targets = cases.inputs("cross_entropy", (2, 3, 577), "bfloat16", device)
    log_probs = tensor.zeros(logits.shape, dtype, device)
    assert_same_bits(tensor.cross_entropy(logits, targets, log_probs=log_probs), tensor.cross_entropy(logits, targets))
    assert_close(log_probs, exact(logits).log_softmax(-1))


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_the_fused_form_overwrites_any_layout(layout, device):
    logits, targets = cases.inputs("cross_entropy", (2, 3, 65), "bfloat16", device)
    view = layout(logits, device)
    assert_same_bits(tensor.fused_cross_entropy(view, targets), tensor.fused_cross_entropy(logits, targets))
    assert_same_bits(view, logits)


def test_the_maximum_and_the_log_of_the_sum_are_kept_apart(device):
    loss, gradient = both_ways([[1e8, 1e8], [-1e30, -1e30]], [0, 1], device, reduction="none")
    assert_close(loss, [math.log(2)] * 2)
    assert host(gradient).tolist() == [[-0.5, 0.5], [0.5, -0.5]]


@pytest.mark.parametrize("rows", [0, 3])
def test_with_every_target_ignored_the_mean_is_nan_and_the_sum_zero(rows, device):
    for reduction, wanted in ("mean", NAN), ("sum", 0), ("none", np.zeros(rows)):
        loss, gradient = both_ways(np.ones((rows, 5)), [-100] * rows, device, reduction=reduction)
        np.testing.assert_array_equal(host(loss), wanted)
        assert not host(gradient).any()


def test_rows_that_are_not_finite(device):
    logits = [[NAN, INF, 0], [-INF] * 3, [0, NAN, 0], [0, INF, 0], [-INF, 0, 0], [0, 0, -INF]]
    targets = [-100, 0, 0, 0, 0, 0]
    loss, gradient = both_ways(logits, targets, device, reduction="none")
    assert_close(loss, [0, NAN, NAN, NAN, INF, math.log(2)])
    np.testing.assert_array_equal(host(gradient), [[0] * 3, *[[NAN] * 3] * 3, [-1, 0.5, 0.5], [-0.5, 0.5, 0]])
    assert host(both_ways([[-INF, 0]] * 3000, [0] + [1] * 2999, device)[0]) == INF


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_is_subtracted_before_rounding(dtype, device):
    _, gradient = both_ways([[9, 0]], [0], device, dtype)
    np.testing.assert_allclose(host(gradient)[0], np.array([-1, 1]) / (1 + math.exp(9)), rtol=8e-3)


def test_a_long_sum_of_losses(device):
    loss, _ = both_ways(np.zeros((100_003, 2)), np.zeros(100_003), device)
    assert host(loss) == pytest.approx(math.log(2), rel=5e-7)


@pytest.mark.parametrize("stray", [-1, 5, -(2**31), 2**31 - 1, 2**32])
def test_a_target_outside_the_vocabulary_is_an_error_and_the_logits_survive(stray, device):
    logits = normal((3, 5), "float32", device)
    targets = tensor.array([0, stray, 4], "int64" if stray == 2**32 else "int32", device)
    for operation in tensor.cross_entropy, tensor.fused_cross_entropy:
        with pytest.raises(ValueError, match=r"targets must be from 0 to 4, or ignore_index \(-100\)"):
            operation(logits, targets)
    assert_same_bits(logits, normal((3, 5), "float32", device))
    tensor.check()


def test_without_checking_or_in_a_graph_the_error_waits_for_check(device):
    logits, targets = normal((2, 5), "float32", device), tensor.array([0, 7], device=device)
    losses = tensor.cross_entropy(logits, targets, reduction="none", check=False)
    assert np.isnan(host(losses)).tolist() == [False, True]
    with pytest.raises(ValueError, match="cross_entropy: targets must be"):
        tensor.check()
    with launch.capture(device) as graph:
        tensor.cross_entropy(logits, targets)
    tensor.check()
    graph.replay()
    with pytest.raises(ValueError, match="cross_entropy: targets must be"):
        tensor.check()
    tensor.check()


def test_bad_arguments_are_refused():
    logits, targets = np.zeros((2, 5), np.float32), np.zeros(2, np.int32)
    with pytest.raises(ValueError, match="V from 1"):
        tensor.cross_entropy(logits[:, :0], targets)
    with pytest.raises(ValueError, match=r"targets must have shape \(2,\)"):
        tensor.cross_entropy(logits, targets[:1])
    with pytest.raises(ValueError, match="reduction must be"):
        tensor.cross_entropy(logits, targets, reduction="average")
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        tensor.cross_entropy(logits, targets, ignore_index=0.5)
    with pytest.raises(ValueError, match=r"d_loss must have shape \(\)"):
        tensor.cross_entropy_backward(logits[:, 0], logits, targets)
