"""Our operations as PyTorch operators, with autograd, for use in models of your own.

Tensors are not copied, results come from PyTorch's allocator, and the kernels run on PyTorch's current stream. They are
`torch.library` operators, so `torch.compile` and `torch.export` keep them in one graph. Mixed float types, as autocast
leaves them, are promoted.
"""

import functools
from collections.abc import Callable
from typing import Any

from workbench import tensor
from workbench._checks import describe
from workbench.tensor.formulas import Elementwise
from workbench.tensor.ops.cross_entropy import Reduction
from workbench.tensor.row_formulas import Rowwise
from workbench.tensor.torch import _attention, _formulas, _operators
from workbench.tensor.torch._arrays import Tensor, check_tensors, promoted
from workbench.tensor.torch._arrays import torch as _torch

__all__ = ["attention", "cross_entropy", "layernorm", "rmsnorm", "rope", "rope_table", "swiglu", "wrap"]


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Like `torch.nn.functional.rms_norm`, for x [..., D] and a weight [D] of any float type. The result has x's."""
    check_tensors(x=x, weight=weight)
    if weight.dtype != x.dtype and weight.dtype in (_torch.float16, _torch.bfloat16):
        weight = weight.float()
    return _operators.rmsnorm(x, weight, eps)


def layernorm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Like `torch.nn.functional.layer_norm` over the last axis of x [..., D]. The result has x's type."""
    return _layernorm(x, 1.0 if weight is None else weight, 0.0 if bias is None else bias, eps)


def swiglu(x: Tensor, u: Tensor) -> Tensor:
    """`torch.nn.functional.silu(x) * u`, in one pass."""
    check_tensors(x=x, u=u)
    return _swiglu(x, u)


def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, reduction: Reduction = "mean", *, check: bool = True
) -> Tensor:
    """Like `torch.nn.functional.cross_entropy`, for logits [..., V] and targets [...]. The result is float32.

    Checking the targets waits for the GPU. With `check=False`, or in a CUDA graph, a bad one makes the loss NaN and
    `workbench.tensor.check()` raises.
    """
    check_tensors(logits=logits, targets=targets)
    return _operators.cross_entropy(logits, targets, ignore_index, reduction, check)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    window: int | None = None,
    lengths: Tensor | None = None,
    documents: Tensor | None = None,
    scale: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
    mask_mod: Callable[..., Any] | None = None,
    mask_args: tuple[Any, ...] = (),
) -> Tensor:
    """`workbench.tensor.attention` of q [..., H, Tq, d], and k and v [..., G, Tk, d].

    It stands for `scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)`, except that the queries
    are the last Tq positions, not the first. A query sees at most `window` keys. Under autocast it takes that type.
    Only q, k and v get gradients. Define `score_mod` and `mask_mod` outside the code that `torch.compile` traces.
    """
    check_tensors(q=q, k=k, v=v)
    kind = q.device.type
    is_autocast = kind != "meta" and _torch.is_autocast_enabled(kind)
    q, k, v = (each.to(_torch.get_autocast_dtype(kind)) for each in (q, k, v)) if is_autocast else promoted([q, k, v])
    has_functions = score_mod is not None or mask_mod is not None or score_args or mask_args
    if not has_functions and lengths is None and documents is None and scale is None:
        return _operators.attention(q, k, v, causal, window)[0]
    check_tensors(**{name: each for name, each in (("lengths", lengths), ("documents", documents)) if each is not None})
    score, mask = (score_mod, score_args), (mask_mod, mask_args)
    return _attention.attention([q, k, v], score, mask, lengths, documents, causal, window, scale)


def rope(x: Tensor, table: Tensor, *, start: int = 0) -> Tensor:
    """Rotate x [..., T, d], whose row t is at position `start` + t, by a `rope_table`. Element j pairs with j + d/2."""
    check_tensors(x=x, table=table)
    return _operators.rope(x, table, start, False)


def rope_table(positions: int, head_width: int, theta: float = 10000.0, device: Any = None) -> Tensor:
    """`workbench.tensor.rope_table` as a float32 tensor [positions, 2, head_width / 2] on a PyTorch `device`."""
    return _torch.tensor(tensor.rope_table(positions, head_width, theta, "cpu"), device=device)


@functools.cache
def wrap(operation: Elementwise | Rowwise) -> Callable[..., Tensor]:
    """A `tensor.elementwise` or a `tensor.rowwise` as a function of PyTorch tensors, with autograd.

    An elementwise operation's tensors broadcast. Any argument may be a learnt 0-d or [D] parameter. Call `wrap` itself
    outside the code that `torch.compile` or `torch.export` traces.

    >>> import torch
    >>> scaled_square = wrap(tensor.elementwise(lambda x, gain=1.0: gain * x * x))
    >>> x, gain = torch.tensor([3.0], requires_grad=True), torch.tensor(2.0, requires_grad=True)
    >>> scaled_square(x, gain).backward()
    >>> x.grad, gain.grad
    (tensor([12.]), tensor(9.))
    """
    if not isinstance(operation, Elementwise | Rowwise):
        raise TypeError(f"wrap takes what tensor.elementwise or tensor.rowwise makes, got {describe(operation)}")
    return _formulas.wrapped(operation)


_swiglu, _layernorm = wrap(tensor.swiglu), wrap(tensor.layernorm)
