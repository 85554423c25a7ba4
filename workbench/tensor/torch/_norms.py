"""RMSNorm together with the addition before it, or with the RoPE after it."""

from typing import Any

from workbench import tensor
from workbench.tensor.torch import _operators
from workbench.tensor.torch._arrays import Tensor, check_tensors, promoted, run, torch
from workbench.tensor.torch._library import gradient_of, is_eager, operator


def add_rmsnorm(x: Tensor, branch: Tensor, weight: Tensor, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """(x + branch, the `rmsnorm` of that sum) in one pass, for x and branch [..., D] and a weight [D]."""
    check_tensors(x=x, branch=branch, weight=weight)
    x, branch = promoted([x, branch])
    return _add_rmsnorm(x, branch, usable_weight(weight, x), eps)  # type: ignore[no-any-return]


def branch_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """(x, its `rmsnorm`), where a branch leaves the residual stream. One kernel adds up both gradients of x."""
    weight = usable_weight(weight, x)
    if is_eager((x, weight)):
        return _Branch.apply(x, weight, eps)  # type: ignore[no-any-return]
    return x, _operators.rmsnorm(x, weight, eps)


def rmsnorm_rope(x: Tensor, weight: Tensor, table: Tensor, eps: float = 1e-5, *, start: int = 0) -> Tensor:
    """QK-norm and RoPE in one pass: `rope(rmsnorm(x, weight, eps), table, start=start)` for x [..., T, d]."""
    check_tensors(x=x, weight=weight, table=table)
    refuse_learnt_table(table)
    return _rmsnorm_rope(x, usable_weight(weight, x), table, eps, start)


def usable_weight(weight: Tensor, x: Tensor) -> Tensor:
    """The kernels take x's type or float32."""
    return weight.float() if weight.dtype != x.dtype and weight.dtype in (torch.float16, torch.bfloat16) else weight


def refuse_learnt_table(table: Tensor) -> None:
    if table.requires_grad and torch.is_grad_enabled():
        raise ValueError("the table requires a gradient, which RoPE cannot give it; detach it, or rotate in PyTorch")


def _rows_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple([each.new_empty(each.shape) for each in tensors])


@operator(
    "add_rmsnorm(Tensor x, Tensor branch, Tensor weight, float eps) -> (Tensor, Tensor)", lambda x, *_: _rows_like(x, x)
)
def _add_rmsnorm(results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    run(tensor.add_rmsnorm, *arguments, out=results)


@operator(
    "add_rmsnorm_backward(Tensor d_sum, Tensor dy, Tensor sum, Tensor weight, float eps) -> (Tensor, Tensor)",
    lambda d_sum, dy, total, weight, eps: _rows_like(total, weight),
)
def _add_rmsnorm_backward(results: tuple[Tensor, Tensor], d_sum: Tensor, *arguments: Any) -> None:
    run(tensor.rmsnorm_backward, *arguments, residual=d_sum, out=results)


def _keep_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[0], inputs[2])
    ctx.eps = inputs[3]


@gradient_of(_add_rmsnorm, _keep_sum)
def _(ctx: Any, d_sum: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, d_weight = _add_rmsnorm_backward(d_sum, dy, *ctx.saved_tensors, ctx.eps)
    return dx, dx, d_weight, None


class _Branch(torch.autograd.Function):  # type: ignore[name-defined, misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return x, _operators.rmsnorm.run(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_add_rmsnorm_backward(d_stream, dy, *ctx.saved_tensors, ctx.eps), None


@operator(
    "rmsnorm_rope(Tensor x, Tensor weight, Tensor table, float eps, SymInt start) -> Tensor",
    lambda x, *_: torch.empty_like(x),
)
def _rmsnorm_rope(y: Tensor, x: Tensor, weight: Tensor, table: Tensor, eps: float, start: int) -> None:
    run(tensor.rmsnorm_rope, x, weight, table, eps, start=start, out=y)


@operator(
    "rmsnorm_rope_backward(Tensor dy, Tensor x, Tensor weight, Tensor table, float eps, SymInt start) "
    "-> (Tensor, Tensor)",
    lambda dy, x, weight, *_: (torch.empty_like(x), torch.empty_like(weight)),
)
def _rmsnorm_rope_backward(results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    run(tensor.rmsnorm_rope_backward, *arguments[:-1], start=arguments[-1], out=results)


def _keep_three(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


@gradient_of(_rmsnorm_rope, _keep_three)
def _(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *_rmsnorm_rope_backward(dy, *ctx.saved_tensors, *ctx.settings), None, None, None
