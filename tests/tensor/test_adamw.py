import math

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.cases import assert_same_bits, torch
from tests.tensor.reference import assert_close, exact, host, normal
from workbench import launch, tensor
from workbench.tensor import clipped_adamw_step


def fresh(size, device):
    """param, grad, m and v."""
    return [normal(size, "float32", device, seed=i) for i in (0, 1)] + [tensor.zeros(size, device=device) for _ in "mv"]


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "options"),
    [
        ("float32", "float32", {}),
        ("float32", "float16", {"betas": (0.0, 0.0), "weight_decay": 0.0}),
        ("bfloat16", "float32", {"betas": (0.9, 0.99999), "eps": 1e-3, "weight_decay": 0.1}),
        ("float16", "bfloat16", {}),
    ],
)
def test_100_steps_match_pytorch(dtype, grad_dtype, options, device):
    param, (_, _, m, v) = normal((5, 13), dtype, device), fresh((5, 13), device)
    master = None if dtype == "float32" else tensor.array(param, "float32", device)
    wanted = exact(param, grad=True)
    optimiser = torch.optim.AdamW([wanted], **options)
    for step in range(1, 101):
        grad = normal((5, 13), grad_dtype, device, seed=step)
        tensor.adamw_step(param, grad, m, v, step=step, master=master, **options)
        wanted.grad = exact(grad)
        optimiser.step()
    assert_close(param if master is None else master, wanted, floor=1e-6)
    assert_close(m, optimiser.state[wanted]["exp_avg"], floor=1e-6)
    assert_close(v, optimiser.state[wanted]["exp_avg_sq"], floor=1e-6)
    if master is not None:
        assert_same_bits(param, tensor.array(master, dtype, "cpu"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_master_copy_keeps_small_steps_and_zero_gradients(dtype, device):
    param, master = tensor.array([1, 1], dtype, device), tensor.array([1.0, 1.0], device=device)
    _, _, m, v = fresh(2, device)
    for step in range(1, 11):
        tensor.adamw_step(param, tensor.array([1, 0], dtype, device), m, v, step=step, weight_decay=0, master=master)
    assert_close(param, [0.99, 1])


def test_a_gradient_that_is_not_finite_spoils_only_its_element(device):
    param, _, m, v = fresh(8, device)
    tensor.adamw_step(param, tensor.array([1, math.nan, 1, math.inf, 1, -math.inf, 0, 1], device=device), m, v, step=1)
    assert np.flatnonzero(np.isnan(host(param))).tolist() == [1, 3, 5]


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_any_layout_is_updated_in_place(layout, device):
    wanted, views = fresh((3, 7), device), [layout(each, device) for each in fresh((3, 7), device)]
    for arrays in wanted, views:
        tensor.adamw_step(*arrays, step=1)
    assert_same_bits(tuple(views), tuple(wanted))


def test_a_graph_reads_the_step_and_the_rate_anew(device):
    wanted, got = fresh(64, device), fresh(64, device)
    step, lr = tensor.zeros((), "int32", device), tensor.zeros((), "float32", device)
    with launch.capture(device) as graph:
        tensor.adamw_step(*got, step=step, lr=lr)
    graph.replay()
    with pytest.raises(ValueError, match="step must be at least 1"):
        tensor.check()
    for number in 1, 2, 3:
        step.fill(number)
        lr.fill(number / 64)
        graph.replay()
        tensor.adamw_step(*wanted, step=number, lr=number / 64)
    assert_same_bits(tuple(got), tuple(wanted))


def test_the_clipped_step_equals_clipping_and_then_a_step(device):
    options = {"step": 1, "lr": 0.1, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.1}
    wanted, got = fresh(64, device), fresh(64, device)
    tensor.clip_gradients(wanted[1], 0.5)
    tensor.adamw_step(*wanted, **options)
    tensor.scale(got[1], 8, out=got[1])
    clipped_adamw_step(*got, norm=tensor.array(math.inf, device=device), limit=0.5, **options)
    clipped_adamw_step(*got, norm=tensor.gradient_norm(got[1]), limit=0.5, grad_scale=1 / 8, **options)
    for position in 0, 2, 3:
        assert_close(got[position], host(wanted[position]), floor=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"step": 0},
        {"step": 1.5},
        {"step": np.array(0)},
        {"lr": -1e-3},
        {"lr": math.nan},
        {"eps": -1},
        {"weight_decay": -1},
        {"betas": (0.9, 1.0)},
        {"betas": (-0.1, 0.9)},
        {"betas": 0.9},
    ],
    ids=str,
)
def test_bad_settings_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))}.* must be"):
        tensor.adamw_step(*fresh(4, "cpu"), **{"step": 1, **options})


def test_bad_arrays_are_refused():
    param, grad, m, v = fresh(4, "cpu")
    with pytest.raises(ValueError, match="a float16 param needs master="):
        tensor.adamw_step(param.astype(np.float16), grad, m, v, step=1)
    with pytest.raises(TypeError, match="m must be float32"):
        tensor.adamw_step(param, grad, m.astype(np.float16), v, step=1)
    with pytest.raises(ValueError, match="v and m are both written"):
        tensor.adamw_step(param, grad, m, m, step=1)
