"""Defining an operation for PyTorch: a plain `autograd.Function` when it runs, and an operator when it is traced."""

from collections.abc import Callable
from typing import Any

from workbench.tensor.torch._arrays import PLAIN_TENSORS, torch

Function = Callable[..., Any]


class Operator:
    """Only its first argument may be a list of tensors that need gradients."""

    def __init__(self, schema: str, allocate: Function, fill: Function) -> None:
        def run(*arguments: Any) -> Any:
            results = allocate(*arguments)
            fill(results, *arguments)
            return results

        self.name, _, signature = schema.partition("(")
        self.run = run
        self.function: Any = None
        self.registered = torch.library.custom_op(
            f"workbench::{self.name}", run, mutates_args=(), schema=f"({signature}"
        )
        self.registered.register_fake(allocate)

    def __call__(self, *arguments: Any) -> Any:
        """The dispatcher would cost more than all the rest of a small call, and takes forward-mode tangents for 0."""
        if not is_eager(arguments):
            _refuse_tangents(arguments)
            return self.registered(*arguments)
        if self.function is None:  # a backward pass, and the registered one says that it has no derivative
            return self.registered(*arguments) if torch.is_grad_enabled() else self.run(*arguments)
        if type(arguments[0]) is list:
            return self.function.apply(len(arguments[0]), *arguments[0], *arguments[1:])
        return self.function.apply(None, *arguments)


def operator(schema: str, allocate: Function) -> Callable[[Function], Operator]:
    """Make a `torch.ops.workbench` operator of a function `fill(results, *arguments)`.

    `allocate(*arguments)` gives the empty results. It is also all that a compiler needs to know of the operator, so the
    shapes and strides that it plans with are the real ones by construction.
    """
    return lambda fill: Operator(schema, allocate, fill)


def gradient_of(forward: Operator, keep: Function) -> Callable[[Function], None]:
    """Register `backward(ctx, *gradients)`. `keep(ctx, inputs, output)` saves what that needs."""

    def register(backward: Function) -> None:
        forward.registered.register_autograd(backward, setup_context=keep)
        forward.function = _autograd_function(forward, keep, backward)

    return register


def is_eager(arguments: Any) -> bool:
    """Whether a call is simply to be run."""
    return not torch.compiler.is_compiling() and _are_plain(arguments)


def refuse_second_derivative() -> None:
    """For the `backward` of an `autograd.Function`, whose results would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError("the workbench's operations have no second derivative, so create_graph=True cannot be used")


def _refuse_tangents(arguments: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for each in arguments:
        if type(each) is list:
            _refuse_tangents(each)
        elif isinstance(each, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError("the workbench's operations have no forward-mode derivative")


def _are_plain(arguments: Any) -> bool:
    """Whether the tensors hold their values, and nothing is watching the call."""
    for each in arguments:
        if type(each) is list:
            if not _are_plain(each):
                return False
        elif isinstance(each, torch.Tensor) and (type(each) not in PLAIN_TENSORS or each.is_meta or each.is_neg()):
            return False
    return not (torch.overrides.has_torch_function(arguments) or torch.jit.is_tracing())


def _autograd_function(operator: Operator, keep: Function, gradients_of: Function) -> Any:
    """Autograd does not look into lists, so a leading list comes as `listed` separate tensors."""

    def forward(ctx: Any, listed: int | None, *flat: Any) -> Any:
        arguments = flat if listed is None else (list(flat[:listed]), *flat[listed:])
        results = operator.run(*arguments)
        keep(ctx, arguments, results)
        ctx.listed = listed
        return results

    def backward(ctx: Any, *incoming: Any) -> Any:
        first, *others = gradients_of(ctx, *incoming)
        return (None, first, *others) if ctx.listed is None else (None, *first, *[None] * len(others))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(operator.name, (torch.autograd.Function,), methods)
