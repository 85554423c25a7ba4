"""Liger Kernel as a peer, where `liger-kernel` is installed. It runs only on a GPU."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from workbench.device import Device

Norm = Callable[[Any, Any], Any]


def rmsnorm(device: Device, eps: float) -> Norm | None:
    """With its defaults, under which it overwrites the incoming gradient instead of allocating."""
    if not device.is_gpu or importlib.util.find_spec("liger_kernel") is None:
        return None
    function = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    return lambda x, weight: function.apply(x, weight, eps)


def linear_cross_entropy() -> Callable[[Any, Any, Any], Any]:
    loss = importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
    return lambda hidden, weight, targets: loss(weight, hidden, targets)


def put_into(model: Any, call: Callable[[], Any]) -> Callable[[], Any]:
    """`call`, with Liger's defaults in a model of transformers. Its patches to that library hold only meanwhile."""
    names = vars(sys.modules[type(model).__module__])
    apply = getattr(
        importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{model.config.model_type}"
    )
    before = dict(names)
    apply(model=model)
    changes = {name: each for name, each in names.items() if each is not before.get(name, each)}
    names.update(before)

    def patched() -> Any:
        with mock.patch.dict(names, changes):
            return call()

    return patched


def both_passes(norm: Norm, x: Any, weight: Any, dy: Any) -> Callable[[], Any]:
    """A call that gives the gradients of any library's `norm`, on PyTorch tensors of its own."""
    grad = importlib.import_module("torch").autograd.grad
    x, weight, dy = x.clone().requires_grad_(), weight.clone().requires_grad_(), dy.clone()
    return lambda: grad(norm(x, weight), (x, weight), dy)
