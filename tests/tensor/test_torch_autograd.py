"""What autograd cannot be told rightly must raise."""

import contextlib

import numpy as np
import pytest
from numba import cuda

from tests.tensor.cases import F, torch
from tests.tensor.test_torch import needs_pytorch_on_the_gpu  # noqa: F401
from workbench import launch, tensor
from workbench.launch import In, InOut, kernel
from workbench.tensor import torch as fused


@kernel
def add_to(x: In[np.float32], y: InOut[np.float32]):
    i = cuda.grid(1)
    if i < x.size:
        y[i] += x[i]


def recorded(call, device):
    with launch.capture(device) as graph:
        call()
    return graph.replay


WRITERS = {
    "launch": lambda x, y, device: lambda: add_to.launch(x, y, over=4, block=32, device=device),
    "bind": lambda x, y, device: add_to.bind(x, y, over=4, block=32, device=device),
    "out": lambda x, y, device: lambda: tensor.add(x, x, out=y),
    "a view": lambda x, y, device: lambda: tensor.copy(x[:2], y[::2]),
    "replayed launch": lambda x, y, device: recorded(WRITERS["launch"](x, y, device), device),
    "replayed operation": lambda x, y, device: recorded(WRITERS["out"](x, y, device), device),
}


@pytest.mark.parametrize("way", WRITERS)
def test_a_write_to_a_saved_tensor_is_noticed_every_time(way, device):
    x, y, leaf = (torch.ones(4, device=device) for _ in range(3))
    leaf.requires_grad_()
    WRITERS["launch"](x, y, device)(), WRITERS["out"](x, y, device)()
    write = WRITERS[way](x, y, device)
    for _ in range(3):
        of_read, of_written = (leaf * x).sum(), (leaf * y).sum()
        write()
        of_read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            of_written.backward()


def test_inference_tensors_can_be_written(device):
    with torch.inference_mode():
        x = torch.ones(4, device=device)
        assert tensor.to_numpy(tensor.add(x, x, out=x)).tolist() == [2] * 4


OPERATIONS = {
    "rmsnorm": lambda x: fused.rmsnorm(x, torch.ones(8)),
    "swiglu": lambda x: fused.swiglu(x, x),
    "linear_cross_entropy": lambda x: fused.linear_cross_entropy(x, torch.ones(3, 8), torch.tensor([0, 1])),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, lambda: torch.device("cpu")])
def test_forward_mode_is_refused(name, mode):
    forward = torch.autograd.forward_ad
    with mode(), forward.dual_level(), pytest.raises(RuntimeError, match=r"forward.mode"):
        OPERATIONS[name](forward.make_dual(torch.ones(2, 8), torch.ones(2, 8)))
    with mode(), pytest.raises(RuntimeError):
        torch.func.jvp(OPERATIONS[name], (torch.ones(2, 8),), (torch.ones(2, 8),))


def test_a_learnt_rope_table_is_refused():
    x, table = torch.ones(3, 4), fused.rope_table(3, 4).requires_grad_()
    for call in lambda: fused.rope(x, table), lambda: fused.rmsnorm_rope(x, x[0], table):
        with pytest.raises(ValueError, match="table requires a gradient"):
            call()
        with torch.no_grad():
            torch.testing.assert_close(call()[0], x[0])


def test_a_negated_view_keeps_its_sign(device):
    x = torch.complex(*torch.randn(2, 3, 8, device=device)).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(fused.swiglu(x, x), F.silu(x) * x)
    targets = torch.arange(3, device=device)
    torch.testing.assert_close(fused.linear_cross_entropy(x, x, targets), F.cross_entropy(x @ x.T, targets))
    with pytest.raises((TypeError, ValueError), match="resolve_neg"):
        tensor.scale(x, 2.0)
