"""Our operations as PyTorch operators, with autograd, for use in models of your own.

Tensors are not copied, results come from PyTorch's allocator, and the kernels run on PyTorch's current stream. They are
`torch.library` operators, so `torch.compile` and `torch.export` keep them in one graph. Mixed float types, as autocast
leaves them, are promoted.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from workbench import tensor
from workbench._checks import describe
from workbench.tensor.formulas import Elementwise
from workbench.tensor.ops.cross_entropy import Reduction
from workbench.tensor.torch import _operators
from workbench.tensor.torch._arrays import Tensor
from workbench.tensor.torch._arrays import torch as _torch

__all__ = ["attention", "cross_entropy", "rmsnorm", "rope", "rope_table", "swiglu", "wrap"]


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    """Like `torch.nn.functional.rms_norm`, for x [..., D] and a weight [D] of any float type. The result has x's."""
    _check(x=x, weight=weight)
    if weight.dtype != x.dtype and weight.dtype in (_torch.float16, _torch.bfloat16):
        weight = weight.float()
    return _operators.rmsnorm(x, weight, eps)


def swiglu(x: Tensor, u: Tensor) -> Tensor:
    """`torch.nn.functional.silu(x) * u`, in one pass."""
    _check(x=x, u=u)
    return _swiglu(x, u)


def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, reduction: Reduction = "mean", *, check: bool = True
) -> Tensor:
    """Like `torch.nn.functional.cross_entropy`, for logits [..., V] and targets [...]. The result is float32.

    Checking the targets waits for the GPU. With `check=False`, or in a CUDA graph, a bad one makes the loss NaN and
    `workbench.tensor.check()` raises.
    """
    _check(logits=logits, targets=targets)
    return _operators.cross_entropy(logits, targets, ignore_index, reduction, check)


def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True, window: int | None = None) -> Tensor:
    """`workbench.tensor.attention` of q [..., H, Tq, d], and k and v [..., G, Tk, d].

    It stands for `scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)`, except that the queries
    are the last Tq positions, not the first. A query sees at most `window` keys. Under autocast it takes that type.
    """
    _check(q=q, k=k, v=v)
    kind = q.device.type
    is_autocast = kind != "meta" and _torch.is_autocast_enabled(kind)
    q, k, v = (each.to(_torch.get_autocast_dtype(kind)) for each in (q, k, v)) if is_autocast else _promoted([q, k, v])
    return _operators.attention(q, k, v, causal, window)[0]


def rope(x: Tensor, table: Tensor, *, start: int = 0) -> Tensor:
    """Rotate x [..., T, d], whose row t is at position `start` + t, by a `rope_table`. Element j pairs with j + d/2."""
    _check(x=x, table=table)
    return _operators.rope(x, table, start, False)


def rope_table(positions: int, head_width: int, theta: float = 10000.0, device: Any = None) -> Tensor:
    """`workbench.tensor.rope_table` as a float32 tensor [positions, 2, head_width / 2] on a PyTorch `device`."""
    return _torch.tensor(tensor.rope_table(positions, head_width, theta, "cpu"), device=device)


@functools.cache
def wrap(operation: Elementwise) -> Callable[..., Tensor]:
    """A `tensor.elementwise` as a function of PyTorch tensors, which broadcast. Its derivative serves autograd.

    Call `wrap` itself outside the code that `torch.compile` or `torch.export` traces.

    >>> import torch
    >>> square = wrap(tensor.elementwise(lambda x: x * x, derivative=lambda x: 2 * x))
    >>> x = torch.tensor([3.0], requires_grad=True)
    >>> square(x).backward()
    >>> x.grad
    tensor([6.])
    """
    if not isinstance(operation, Elementwise):
        raise TypeError(f"wrap takes what tensor.elementwise makes, got {describe(operation)}")
    name = operation.name
    if name in _operators.FORMULAS:
        name = f"{name}#{len(_operators.FORMULAS)}"
    _operators.FORMULAS[name] = operation
    signature = inspect.signature(operation.formula)
    names, defaults = tuple(signature.parameters), operation.formula.__defaults__ or ()
    default_values = dict(zip(names[len(names) - len(defaults) :], defaults, strict=True))

    def wrapped(*positional: Any, **named: Any) -> Tensor:
        rest, values = names[len(positional) :], {**default_values, **named}
        if (
            len(positional) > len(names)
            or any(each not in rest for each in named)
            or any(each not in values for each in rest)
        ):
            raise TypeError(f"{name} takes the arguments ({', '.join(names)})")
        arguments = [*positional, *(values[each] for each in rest)]
        is_array = [not isinstance(each, int | float) for each in arguments]
        arrays = {key: each for key, each, wanted in zip(names, arguments, is_array, strict=True) if wanted}
        _check(**(arrays or {names[0]: arguments[0]}))
        tensors = _promoted(list(arrays.values()))
        if any(each.shape != tensors[0].shape for each in tensors):
            tensors = list(_torch.broadcast_tensors(*tensors))
        numbers = [float(each) for each, wanted in zip(arguments, is_array, strict=True) if not wanted]
        return _operators.elementwise(tensors, name, numbers, is_array)

    wrapped.__name__, wrapped.__doc__ = operation.name, operation.__doc__
    return wrapped


def _check(**tensors: Any) -> None:
    for name, value in tensors.items():
        if not isinstance(value, _torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {describe(value)}")
        if not (value.is_cuda or value.is_cpu or value.is_meta):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, got {value.device}")


def _promoted(tensors: list[Tensor]) -> list[Tensor]:
    """As in PyTorch, a 0-d tensor does not widen the others."""
    if all(each.dtype == tensors[0].dtype for each in tensors):
        return tensors
    deciding = [each for each in tensors if each.ndim] or tensors
    dtype = functools.reduce(_torch.promote_types, [each.dtype for each in deciding])
    return [each.to(dtype) for each in tensors]


_swiglu = wrap(tensor.swiglu)
