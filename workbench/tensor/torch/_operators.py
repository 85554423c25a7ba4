"""The operators behind `workbench.tensor.torch`, each with its backward pass as a second operator."""

from typing import Any

from workbench import tensor
from workbench.tensor._calls import repeatable
from workbench.tensor.torch._arrays import Tensor, run, torch
from workbench.tensor.torch._library import gradient_of, operator

Context = Any  # autograd's


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _keep_two(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
    """For an operator of two tensors and then its settings."""
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[2:]


# RMSNorm


@operator("rmsnorm(Tensor x, Tensor weight, float eps) -> Tensor", lambda x, weight, eps: _like(x))
def rmsnorm(y: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    run(tensor.rmsnorm, x, weight, eps, out=y)


@operator(
    "rmsnorm_backward(Tensor dy, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda dy, x, weight, eps: (_like(x), _like(weight)),
)
def rmsnorm_backward(results: tuple[Tensor, Tensor], dy: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    run(tensor.rmsnorm_backward, dy, x, weight, eps, out=results)


@gradient_of(rmsnorm, _keep_two)
def _(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *rmsnorm_backward(dy, *ctx.saved_tensors, *ctx.settings), None


# Cross-entropy


@operator(
    "cross_entropy(Tensor logits, Tensor targets, int ignore_index, str reduction, bool check) -> Tensor",
    lambda logits, targets, ignore_index, reduction, check: logits.new_empty(
        logits.shape[:-1] if reduction == "none" else (), dtype=torch.float32
    ),
)
def cross_entropy(
    loss: Tensor, logits: Tensor, targets: Tensor, ignore_index: int, reduction: Any, check: bool
) -> None:
    run(tensor.cross_entropy, logits, targets, ignore_index, reduction, out=loss, check=check)


@operator(
    "cross_entropy_backward(Tensor d_loss, Tensor logits, Tensor targets, int ignore_index, str reduction) -> Tensor",
    lambda d_loss, logits, *_: _like(logits),
)
def cross_entropy_backward(
    gradient: Tensor, d_loss: Tensor, logits: Tensor, targets: Tensor, ignore_index: int, reduction: Any
) -> None:
    run(tensor.cross_entropy_backward, d_loss, logits, targets, ignore_index, reduction, out=gradient, check=False)


@gradient_of(cross_entropy, _keep_two)
def _(ctx: Context, d_loss: Tensor) -> tuple[Tensor | None, ...]:
    ignore_index, reduction, _ = ctx.settings
    return cross_entropy_backward(d_loss, *ctx.saved_tensors, ignore_index, reduction), None, None, None, None


# RoPE, whose backward pass is the opposite rotation


@operator("rope(Tensor x, Tensor table, SymInt start, bool opposite) -> Tensor", lambda x, *_: torch.empty_like(x))
def rope(y: Tensor, x: Tensor, table: Tensor, start: int, opposite: bool) -> None:
    run(tensor.rope_backward if opposite else tensor.rope, x, table, start=start, out=y)


def _keep_table(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.settings = inputs[2:]


@gradient_of(rope, _keep_table)
def _(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    start, opposite = ctx.settings
    return rope(dy, *ctx.saved_tensors, start, not opposite), None, None, None


# Attention. With none of a user's functions or documents, its wrappers only check, allocate and launch.

_attend, _attend_backward = repeatable(tensor.attention), repeatable(tensor.attention_backward)


@operator(
    "attention(Tensor q, Tensor k, Tensor v, bool causal, int? window) -> (Tensor, Tensor)",
    lambda q, *_: (torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)),
)
def attention(
    results: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None
) -> None:
    run(_attend, q, k, v, causal=causal, window=window, out=results[0], log_sum_exp=results[1])


@operator(
    "attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor output, Tensor log_sum_exp, bool causal, "
    "int? window) -> (Tensor, Tensor, Tensor)",
    lambda d_out, q, k, v, *_: tuple([torch.empty_like(each) for each in (q, k, v)]),
)
def attention_backward(results: tuple[Tensor, ...], *arguments: Any) -> None:
    *inputs, causal, window = arguments
    run(_attend_backward, *inputs, causal=causal, window=window, out=results)


def _keep_attention(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[3:]


@gradient_of(attention, _keep_attention)
def _(ctx: Context, d_out: Tensor, d_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    return *attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), None, None
