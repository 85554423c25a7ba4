"""Defining the `torch.ops.workbench` operators."""

from collections.abc import Callable
from typing import Any

from workbench.tensor.torch._arrays import TENSOR_TYPES, torch

Function = Callable[..., Any]

_PLAIN = frozenset({type(None), bool, int, float, str, list})
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # it may have outlived its transform


class Operator:
    """A `torch.library` operator, and a short way round the dispatcher for ordinary eager calls.

    The dispatcher's Python costs more than all the rest of a small call. Only the first argument may be a list.
    """

    def __init__(self, schema: str, allocate: Function, fill: Function) -> None:
        def run(*arguments: Any) -> Any:
            results = allocate(*arguments)
            fill(results, *arguments)
            return results

        name, _, signature = schema.partition("(")
        self._name, self._run = name, run
        self._registered = torch.library.custom_op(f"workbench::{name}", run, mutates_args=(), schema=f"({signature}")
        self._registered.register_fake(allocate)
        self._apply: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._registered(*arguments)
        leader = arguments[0]
        flat = (*leader, *arguments[1:]) if type(leader) is list else arguments
        wants_gradients = torch.is_grad_enabled()
        if not _is_ordinary(flat) or (wants_gradients and self._apply is None):
            return self._registered(*arguments)
        if not wants_gradients:
            return self._run(*arguments)
        return self._apply(len(leader) if type(leader) is list else None, *flat)

    def gradient(self, keep: Function) -> Callable[[Function], None]:
        """Register `backward(context, *gradients)`. `keep(context, inputs, output)` saves what that needs."""

        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            keep(ctx, inputs, output)

        def register(backward: Function) -> None:
            self._registered.register_autograd(backward, setup_context=setup_context)
            function = _autograd_function(self._name, self._run, keep, backward)
            # `Function.apply` only adds what `torch.func` needs, and such calls take the dispatcher.
            self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

        return register


def operator(schema: str, allocate: Function) -> Callable[[Function], Operator]:
    """Make an operator of a function `fill(results, *arguments)`.

    `allocate(*arguments)` gives the empty results. It is also all that a compiler needs to know of the operator, so the
    shapes and strides that it plans with are the real ones by construction.
    """
    return lambda fill: Operator(schema, allocate, fill)


def _is_ordinary(arguments: tuple[Any, ...]) -> bool:
    """Whether nothing traces or transforms the call, and its tensors hold data."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return False
    for each in arguments:
        if type(each) not in _PLAIN and (type(each) not in TENSOR_TYPES or _is_wrapped(each)):
            return False
    return not arguments[0].is_meta


def _autograd_function(name: str, run: Function, keep: Function, gradients_of: Function) -> Any:
    """Autograd does not look into lists, so a leading list comes as `listed` separate tensors."""

    def forward(context: Any, listed: int | None, *flat: Any) -> Any:
        arguments = flat if listed is None else (list(flat[:listed]), *flat[listed:])
        results = run(*arguments)
        keep(context, arguments, results)
        context.listed = listed
        return results

    def backward(context: Any, *incoming: Any) -> Any:
        first, *others = gradients_of(context, *incoming)
        return (None, first, *others) if context.listed is None else (None, *first, *[None] * len(others))

    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
