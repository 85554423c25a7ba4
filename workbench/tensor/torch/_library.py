"""Defining the `torch.ops.workbench` operators."""

import functools
from collections.abc import Callable
from typing import Any

from workbench.tensor.torch._arrays import torch

Function = Callable[..., Any]


def operator(schema: str, allocate: Function) -> Callable[[Function], Any]:
    """Make an operator of a function `fill(results, *arguments)`.

    `allocate(*arguments)` gives the empty results. It is also all that a compiler needs to know of the operator, so the
    shapes and strides that it plans with are the real ones by construction.
    """
    name, _, signature = schema.partition("(")

    def define(fill: Function) -> Any:
        def run(*arguments: Any) -> Any:
            results = allocate(*arguments)
            fill(results, *arguments)
            return results

        defined = torch.library.custom_op(f"workbench::{name}", run, mutates_args=(), schema=f"({signature}")
        defined.register_fake(allocate)
        return defined

    return define


def gradient_of(forward: Any, keep: Function) -> Callable[[Function], None]:
    """Register `backward(context, *gradients)`. `keep(context, inputs, output)` saves what that needs."""

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        keep(ctx, inputs, output)

    return functools.partial(forward.register_autograd, setup_context=setup_context)
