"""Causal attention with grouped heads."""

import math
from typing import Any

from workbench._runtime.arrays import ArrayInfo
from workbench.tensor._operation import F32, Operation, copy
from workbench.tensor.ops import _attention_gpu
from workbench.tensor.ops.rope import as_heads, checked_table, has_plain_rows, queue_rotation, threaded
from workbench.tensor.storage import fill_zeros
from workbench_kernels.tensor import attention_cpu

# Kernels count a sequence's rows, and the bytes from one to the next, in 32 bits.
_MAX_LENGTH, _MAX_ROW_STRIDE = 2**30, 2**31 - 1


def attention(q: Any, k: Any, v: Any, *, out: Any = None, log_sum_exp: Any = None, stream: Any = None) -> Any:
    """softmax(q k^T / sqrt(d) + mask) v, for q [..., H, Tq, d], and k and v [..., G, Tk, d].

    Query head h uses key/value head h // (H / G). The queries are the last Tq positions: query i sees the keys up to
    i + Tk - Tq. `log_sum_exp`, float32 [..., H, Tq], is an output that `attention_backward` needs.
    """
    with Operation("attention", q, stream) as op:
        q, k, v = _checked_inputs(op, q, k, v)
        result = op.output("out", out, q.shape, q.dtype, usable=_is_usable)
        saved = None if log_sum_exp is None else op.output("log_sum_exp", log_sum_exp, q.shape[:-1], F32)
        if q.size:
            views = [as_heads(each) for each in (q, k, v, result)]
            rows = views[0].shape[:-1]
            saved = None if saved is None else saved.reshape(rows)
            if op.on_gpu:
                _attention_gpu.forward(op, *views, saved)  # type: ignore[call-arg]
            else:
                loop = _in_threads(attention_cpu.forward, math.prod(q.shape[:-2]), q, k)
                op.on_cpu(loop, *views, op.empty(rows, F32) if saved is None else saved)
        return op.result(result)


def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    output: Any,
    log_sum_exp: Any,
    *,
    out: Any = None,
    workspace: Any = None,
    rope_table: Any = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """(dq, dk, dv), from the `output` and `log_sum_exp` of `attention`.

    `workspace` is scratch memory like `log_sum_exp`. If q and k came from `rope`, with key j at position j, then
    `rope_table` makes dq and dk the gradients from before that rotation.
    """
    with Operation("attention_backward", q, stream) as op:
        q, k, v = _checked_inputs(op, q, k, v)
        d_out = op.input("d_out", d_out, (q.dtype,), q.shape, usable=_is_usable)
        output = op.input("output", output, (q.dtype,), q.shape, usable=_is_usable)
        saved = op.input("log_sum_exp", log_sum_exp, (F32,), q.shape[:-1])
        table = None if rope_table is None else checked_table(op, "rope_table", rope_table, *k.shape[-2:])
        names = "dq", "dk", "dv"
        dq, dk, dv = (
            op.output(name, given, like.shape, q.dtype, usable=_is_usable)
            for name, given, like in zip(names, op.outputs(out, *names), (q, k, v), strict=True)
        )
        workspace = op.output("workspace", workspace, saved.shape, F32)
        if q.size:
            inputs, gradients = tuple(map(as_heads, (d_out, q, k, v, output))), [*map(as_heads, (dq, dk, dv))]
            rows = inputs[0].shape[:-1]
            if op.on_gpu:
                _attention_gpu.backward(op, inputs, saved.reshape(rows), workspace.reshape(rows), gradients, table)
            else:
                loop = _in_threads(attention_cpu.backward, math.prod(k.shape[:-2]), q, k)
                op.on_cpu(loop, *inputs, saved.reshape(rows), *gradients)
                if table is not None:
                    queue_rotation(op, gradients[0], gradients[0], table, k.shape[-2] - q.shape[-2], -1)
                    queue_rotation(op, gradients[1], gradients[1], table, 0, -1)
        elif k.size:
            zeros = op.empty(k.shape, k.dtype)
            fill_zeros(zeros)
            copy(zeros, dk)
            copy(zeros, dv)
        return op.result(dq), op.result(dk), op.result(dv)


def _in_threads(loop: Any, heads: int, q: Any, k: Any) -> Any:
    """A task is one of `heads` heads, and costs about as much as its scores."""
    scores = math.prod(q.shape[:-2]) * max(q.shape[-2], attention_cpu.QUERIES) * k.shape[-2]
    return threaded(loop, heads, scores // heads)


def _is_usable(info: ArrayInfo) -> bool:
    return has_plain_rows(info) and abs(info.strides[-2]) <= _MAX_ROW_STRIDE


def _checked_inputs(op: Operation, q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    q = op.input("q", q, min_rank=3, usable=_is_usable)
    k = op.input("k", k, (q.dtype,), min_rank=3, usable=_is_usable)
    (*batch, heads, queries, width), (groups, keys) = q.shape, k.shape[-3:-1]
    got = f"got q {q.shape} and k {k.shape}"
    if k.shape != (*batch, groups, keys, width):
        raise ValueError(f"{op.name}: q must be [..., H, Tq, d] and k [..., G, Tk, d], {got}")
    if math.gcd(heads, groups) != groups:
        raise ValueError(f"{op.name}: k's {groups} heads must divide q's {heads}, {got}")
    if not queries <= keys <= _MAX_LENGTH:
        raise ValueError(f"{op.name}: k must have from q's {queries} to {_MAX_LENGTH:,} positions, {got}")
    return q, k, op.input("v", v, (q.dtype,), k.shape, usable=_is_usable)
