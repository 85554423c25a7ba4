"""Operations of `workbench.tensor` as operators of the domain "workbench", on both providers."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from workbench import tensor
from workbench.operators.context import Context
from workbench.operators.declaration import Operator, on_host, operator, optional
from workbench.operators.node import Node

Compute = Callable[[Context], None]
_FLOAT: Any = object()


def _for_each_float(name: str, inputs: Sequence[Any], output: Any = _FLOAT) -> Callable[[Any], Operator]:
    """An overload for each float type, so that a model with another type fails as it loads."""

    def declare(function: Any) -> Any:
        for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
            *takes, gives = (dtype if each is _FLOAT else each for each in (*inputs, output))
            function = operator("workbench", name, inputs=takes, outputs=[gives], provider=["cpu", "cuda"])(function)
        return function

    return declare


@_for_each_float("RMSNorm", [_FLOAT, _FLOAT])
def rmsnorm(node: Node) -> Compute:
    """x [..., D] and a weight [D]. Attribute: epsilon."""
    epsilon = node.attribute("epsilon", float, default=1e-5)
    axis = node.attribute("axis", int, default=-1)

    def compute(context: Context) -> None:
        x = _on_last_axis(context.input(0), axis)
        tensor.rmsnorm(x, context.input(1), epsilon, out=context.output(0, x.shape))

    return compute


@_for_each_float("SiLU", [_FLOAT])
def silu(node: Node) -> Compute:
    """x / (1 + exp(-x))."""

    def compute(context: Context) -> None:
        x = context.input(0)
        tensor.silu(x, out=context.output(0, x.shape))

    return compute


@_for_each_float("Softmax", [_FLOAT])
def softmax(node: Node) -> Compute:
    """Over the last axis."""
    axis = node.attribute("axis", int, default=-1)

    def compute(context: Context) -> None:
        x = _on_last_axis(context.input(0), axis)
        tensor.softmax(x, out=context.output(0, x.shape))

    return compute


@_for_each_float("Gemm", [_FLOAT, _FLOAT])
def gemm(node: Node) -> Compute:
    """a @ b.T, for a [..., K] and b [N, K]."""
    _require_defaults(node, alpha=1.0, transA=0, transB=1)

    def compute(context: Context) -> None:
        a, b = context.input(0), context.input(1)
        tensor.gemm(a, b, out=context.output(0, a.shape[:-1] + b.shape[:1]))

    return compute


@_for_each_float("ArgMax", [_FLOAT], np.int32)
def argmax(node: Node) -> Compute:
    """[..., V] to int32 [...]."""
    _require_defaults(node, keepdims=0, select_last_index=0)
    axis = node.attribute("axis", int, default=-1)

    def compute(context: Context) -> None:
        logits = _on_last_axis(context.input(0), axis)
        tensor.argmax(logits, out=context.output(0, logits.shape[:-1]))

    return compute


@_for_each_float("Sample", [_FLOAT, np.int64, optional(on_host(np.int64))], np.int32)
def sample(node: Node) -> Compute:
    """Logits [..., V], seeds [...] and a scalar counter to int32 [...]. Attributes: temperature, top_k and top_p."""
    temperature = node.attribute("temperature", float, default=1.0)
    top_k, top_p = node.attribute("top_k", int, default=None), node.attribute("top_p", float, default=None)

    def compute(context: Context) -> None:
        logits, seeds, counter = context.input(0), context.input(1), context.input(2)
        if counter is not None and counter.size != 1:
            raise ValueError(f"the counter must be one integer, got shape {counter.shape}")
        tokens = context.output(0, logits.shape[:-1])
        tensor.sample(logits, seeds, temperature, top_k, top_p, 0 if counter is None else counter.item(), out=tokens)

    return compute


READY_MADE = (rmsnorm, silu, softmax, gemm, argmax, sample)


# ONNX's own operators of these names have more attributes. Ignoring one that a model sets would give a wrong output.


def _require_defaults(node: Node, **supported: float) -> None:
    for name, value in supported.items():
        if (given := node.attribute(name, type(value), default=value)) != value:
            raise ValueError(f"attribute {name!r} can only be {value}, got {given}")


def _on_last_axis(x: Any, axis: int) -> Any:
    if axis not in (-1, x.ndim - 1):
        raise ValueError(f"attribute 'axis' can only be the last axis, got {axis} for shape {x.shape}")
    return x
