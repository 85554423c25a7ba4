"""Our operations as PyTorch operators, with autograd, for use in models of your own.

Tensors are not copied, results come from PyTorch's allocator, and the kernels run on PyTorch's current stream. They are
`torch.library` operators, so `torch.compile` and `torch.export` keep them in one graph. Mixed float types, as autocast
leaves them, are promoted.
"""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

from workbench import tensor
from workbench._checks import describe
from workbench.tensor.formulas import Elementwise
from workbench.tensor.ops.cross_entropy import Reduction
from workbench.tensor.row_formulas import Rowwise
from workbench.tensor.torch import _attention, _formulas, _norms, _operators
from workbench.tensor.torch._arrays import Tensor, autocast, check_tensors
from workbench.tensor.torch._arrays import torch as _torch
from workbench.tensor.torch._linear_cross_entropy import linear_cross_entropy
from workbench.tensor.torch._norms import add_rmsnorm, rmsnorm_rope
from workbench.tensor.torch._products import gated_mlp

__all__ = [
    "accelerate",
    "add_rmsnorm",
    "attention",
    "cross_entropy",
    "gated_mlp",
    "layernorm",
    "linear_cross_entropy",
    "rmsnorm",
    "rmsnorm_rope",
    "rope",
    "rope_table",
    "swiglu",
    "wrap",
]

_HAS_TRANSFORMERS = bool(importlib.util.find_spec("transformers")) and not importlib.metadata.version(
    "transformers"
).startswith("4.")
if _HAS_TRANSFORMERS:
    from workbench.tensor.torch._transformers import attention as _interface
    from workbench.tensor.torch._transformers import models as _models

    _interface.register()


def accelerate(model: Any, *, keep_logits: bool = False) -> Any:
    """Put our kernels into this Llama, Mistral, Qwen2 or Qwen3 of transformers, and return it.

    Its parameters, their names and its class stay as they are. While it trains with labels it does not compute its
    logits all at once, and so cannot return them, unless `keep_logits` is set.
    """
    if not _HAS_TRANSFORMERS:
        raise ModuleNotFoundError(
            "accelerate needs transformers 5 or later. Install it with: pip install -U transformers"
        )
    _models.accelerate(model, keep_logits)
    return model


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Like `torch.nn.functional.rms_norm`, for x [..., D] and a weight [D] of any float type. The result has x's."""
    check_tensors(x=x, weight=weight)
    return _operators.rmsnorm(x, _norms.usable_weight(weight, x), eps)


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
    q, k, v = autocast([q, k, v])
    has_functions = score_mod is not None or mask_mod is not None or score_args or mask_args
    if not has_functions and lengths is None and documents is None and scale is None:
        return _operators.attention(q, k, v, causal, window)[0]
    check_tensors(**{name: each for name, each in (("lengths", lengths), ("documents", documents)) if each is not None})
    score, mask = (score_mod, score_args), (mask_mod, mask_args)
    return _attention.attention([q, k, v], score, mask, lengths, documents, causal, window, scale)


def rope(x: Tensor, table: Tensor, *, start: int = 0) -> Tensor:
    """Rotate x [..., T, d], whose row t is at position `start` + t, by a `rope_table`. Element j pairs with j + d/2."""
    check_tensors(x=x, table=table)
    _norms.refuse_learnt_table(table)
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
