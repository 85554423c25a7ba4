"""The gated MLP, and the gradients of linear layers that share their input. A tracer is shown the plain formulas."""

from collections.abc import Sequence
from typing import Any

from workbench import tensor
from workbench._checks import describe
from workbench.tensor.formulas import Elementwise
from workbench.tensor.torch import _formulas
from workbench.tensor.torch._arrays import Tensor, autocast, check_tensors, run, torch
from workbench.tensor.torch._library import is_eager, refuse_second_derivative

_linear = torch.nn.functional.linear
swiglu = _formulas.wrapped(tensor.swiglu)


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: Elementwise = tensor.silu) -> Tensor:
    """(activation(x @ gate.T) * (x @ up.T)) @ down.T, for x [..., K], weights gate and up [D, K], and down [N, D].

    `activation` is any `tensor.elementwise` of one array. The gated product is not kept for the backward pass. Large
    16-bit calls on Hopper apply the gate inside the matrix products.
    """
    check_tensors(x=x, gate=gate, up=up, down=down)
    if not isinstance(activation, Elementwise):
        raise TypeError(f"activation must be a tensor.elementwise of one array, got {describe(activation)}")
    if gate.shape != up.shape or gate.shape != (*down.shape[1:], *x.shape[-1:]) or down.ndim != 2:
        shapes = ", ".join([str(tuple(each.shape)) for each in (x, gate, up, down)])
        raise ValueError(f"gated_mlp takes x [..., K], gate and up [D, K], and down [N, D], got {shapes}")
    x, gate, up, down = tensors = autocast([x, gate, up, down])
    # In float32 the products are left to PyTorch, whose settings say whether they may use TF32.
    if torch.is_grad_enabled() and down.requires_grad and x.itemsize == 2 and is_eager(tensors):
        return _GatedMlp.apply(activation, *tensors)
    gates, ups = _linear(x, gate), _linear(x, up)
    hidden = swiglu(gates, ups) if activation is tensor.silu else _formulas.wrapped(activation)(gates) * ups
    return _linear(hidden, down)


class _GatedMlp(torch.autograd.Function):  # type: ignore[name-defined, misc]
    @staticmethod
    def forward(ctx: Any, activation: Elementwise, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        gate_up, hidden = x.new_empty(*x.shape[:-1], 2 * len(gate)), x.new_empty(*x.shape[:-1], len(gate))
        # A call with only arrays can be repeated without its checks.
        ctx.options = {} if activation is tensor.silu else {"activation": activation}
        # The joined weights are not kept: under FSDP that would hold every layer's at once.
        run(tensor.gemm_swiglu, x, torch.cat([gate, up]), out=(gate_up, hidden), **ctx.options)
        ctx.save_for_backward(gate_up, x, gate, up, down)
        return _linear(hidden, down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        gate_up, x, gate, up, down = ctx.saved_tensors
        out = d_gate_up, d_down = torch.empty_like(gate_up), down.new_empty(down.shape)
        options = {"out": out, "workspace": x.new_empty(*x.shape[:-1], len(gate)), **ctx.options}
        run(tensor.swiglu_gemm_backward, dy.resolve_neg(), gate_up, None, down, **options)
        return None, *through_linears(d_gate_up, x, [gate, up], ctx.needs_input_grad[1:4]), d_down


def through_linears(dy: Tensor, x: Tensor, weights: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients of x and of each weight, as far as they are wanted, for y = x @ cat(weights).T."""
    d_weights = [None] * len(weights)
    if any(wanted[1:]):
        d_weights = (_matrix(dy).T @ _matrix(x)).split_with_sizes([len(each) for each in weights])
    return [dy @ torch.cat(weights) if wanted[0] else None, *d_weights]


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
