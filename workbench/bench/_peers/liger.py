"""Liger Kernel's RMSNorm as a peer, where `liger-kernel` is installed. It runs only on a GPU."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from workbench.device import Device

Norm = Callable[[Any, Any], Any]


def rmsnorm(device: Device, eps: float) -> Norm | None:
    """With its defaults, under which it overwrites the incoming gradient instead of allocating."""
    if not device.is_gpu or importlib.util.find_spec("liger_kernel") is None:
        return None
    function = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    return lambda x, weight: function.apply(x, weight, eps)


def both_passes(norm: Norm, x: Any, weight: Any, dy: Any) -> Callable[[], Any]:
    """A call that gives the gradients of any library's `norm`, on PyTorch tensors of its own."""
    grad = importlib.import_module("torch").autograd.grad
    x, weight, dy = x.clone().requires_grad_(), weight.clone().requires_grad_(), dy.clone()
    return lambda: grad(norm(x, weight), (x, weight), dy)
