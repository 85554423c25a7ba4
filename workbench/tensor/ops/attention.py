"""Attention with grouped heads, and with masks, windows, lengths, documents and functions of the caller's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench import _checks
from workbench._runtime.arrays import ArrayInfo
from workbench.tensor._calls import profiled
from workbench.tensor._copying import copy, fill_zeros
from workbench.tensor._dtypes import F32, I32, Array, Stream
from workbench.tensor.operation import Operation
from workbench.tensor.ops._attention import methods, variants
from workbench.tensor.ops._attention.call import Call, Gradients
from workbench.tensor.ops.rope import as_heads, checked_table, has_plain_rows
from workbench_kernels.tensor.attention.masks import MAX_LENGTH, UNLIMITED, Mask

_MAX_ROW_STRIDE = 2**31 - 1  # kernels count the bytes from one row to the next in 32 bits


@profiled
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = True,
    window: int | None = None,
    lengths: Array | None = None,
    documents: Array | None = None,
    scale: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
    mask_mod: Callable[..., Any] | None = None,
    mask_args: tuple[Any, ...] = (),
    out: Array | None = None,
    log_sum_exp: Array | None = None,
    stream: Stream = None,
) -> Array:
    """softmax(q @ k.T * scale) @ v for each head, over the keys that every mask allows. With none, the result is 0.

    Args:
        q: The queries, [..., H, Tq, d]. They are the last Tq positions of their sequence.
        k: The keys, [..., G, Tk, d], of q's type. G divides H, and query head h uses head h // (H / G).
        v: The values, with k's shape and type.
        causal: Whether a query sees only its own position and those before it.
        window: A query sees only keys that are fewer than this many positions from it.
        lengths: int32 [...], on q's device and read when the kernel runs. A sequence of length n is its first n keys
            and, if positions matter, its first min(n, Tq) queries. Later rows are ignored, and their results are 0.
        documents: int32 [..., Tk], never falling along a sequence. A query sees only keys with its own number.
        scale: What multiplies q @ k.T. It is 1 / sqrt(d) unless given.
        score_mod: `score_mod(score, batch, head, query, key, *score_args)` gives the score to use in place of a scaled
            one. `query` and `key` are positions in the sequence. The backward pass derives its slope.
        score_args: Its own arrays and numbers. New values need no compiling.
        mask_mod: `mask_mod(batch, head, query, key, *mask_args)` says whether the query may see the key.
        mask_args: Likewise.
        out: Where to write the result, [..., H, Tq, d].
        log_sum_exp: float32 [..., H, Tq], a second output that `attention_backward` needs.
        stream: The stream to queue the work on.

    >>> q = k = tensor.zeros((1, 3, 1))  # equal scores, so each query averages the values that it sees
    >>> v = tensor.array([[[0], [2], [4]]], "float32")
    >>> tensor.to_numpy(attention(q, k, v)).ravel().round(3)
    array([0., 1., 2.], dtype=float32)
    >>> tensor.to_numpy(attention(q, k, v, window=2)).ravel().round(3)
    array([0., 1., 3.], dtype=float32)
    """
    keywords = variants.Keywords(scale, score_mod, score_args, mask_mod, mask_args, documents)
    with Operation("attention", q, stream) as op:
        q, k, v = _checked_inputs(op, q, k, v)
        own = variants.checked(op, keywords, q, k)
        mask = _mask(op, q, k, causal, window, own.needs_positions)
        lengths = _checked_lengths(op, lengths, q)
        result = op.output("out", out, q.shape, q.dtype, usable=_is_usable)
        saved = None if log_sum_exp is None else op.output("log_sum_exp", log_sum_exp, q.shape[:-1], F32)
        if q.size:
            q, k, v, heads_out = map(as_heads, (q, k, v, result))
            if saved is None:
                saved = op.empty((0, 0, 0) if op.on_gpu else q.shape[:-1], F32)
            else:
                saved = saved.reshape(q.shape[:-1])
            variant = variants.with_documents(op, own.variant, lengths)
            methods.forward(Call(op, q, k, v, heads_out, saved, lengths, mask, own.scale, variant, own.mods))
        return op.result(result)


@profiled
def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    log_sum_exp: Array,
    *,
    causal: bool = True,
    window: int | None = None,
    lengths: Array | None = None,
    documents: Array | None = None,
    scale: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
    mask_mod: Callable[..., Any] | None = None,
    mask_args: tuple[Any, ...] = (),
    out: tuple[Array, Array, Array] | None = None,
    workspace: Array | None = None,
    rope_table: Array | None = None,
    stream: Stream = None,
) -> tuple[Array, Array, Array]:
    """The gradients (dq, dk, dv) of `attention`. They have the same bits at every call.

    Args:
        d_out: The gradient of attention's result, [..., H, Tq, d].
        q, k, v, causal, window, lengths, documents, scale: As they were given to `attention`.
        score_mod, score_args, mask_mod, mask_args: Likewise. Their arrays get no gradient.
        output, log_sum_exp: What `attention` wrote.
        out: Where to write (dq, dk, dv).
        workspace: Scratch memory like `log_sum_exp`, which spares an allocation. On Hopper, long sequences also borrow
            memory for a float32 dq.
        rope_table: If q and k came from `rope`, with key j at position j, this makes dq and dk the gradients from
            before that rotation. With `lengths`, Tq must then equal Tk.
        stream: The stream to queue the work on.

    >>> q = k = v = d_out = tensor.array(np.ones((1, 2, 1)), "float32")
    >>> saved = tensor.zeros((1, 2))
    >>> output = attention(q, k, v, log_sum_exp=saved)
    >>> dq, dk, dv = attention_backward(d_out, q, k, v, output, saved)
    >>> tensor.to_numpy(dv).ravel().round(3)  # the first value is all of one output, and half of the other
    array([1.5, 0.5], dtype=float32)
    """
    keywords = variants.Keywords(scale, score_mod, score_args, mask_mod, mask_args, documents)
    with Operation("attention_backward", q, stream) as op:
        q, k, v = _checked_inputs(op, q, k, v)
        own = variants.checked(op, keywords, q, k)
        mask = _mask(op, q, k, causal, window, own.needs_positions)
        d_out = op.input("d_out", d_out, (q.dtype,), q.shape, usable=_is_usable)
        output = op.input("output", output, (q.dtype,), q.shape, usable=_is_usable)
        saved = op.input("log_sum_exp", log_sum_exp, (F32,), q.shape[:-1])
        table = _checked_rope_table(op, rope_table, q, k, has_lengths=lengths is not None)
        lengths = _checked_lengths(op, lengths, q)
        names = "dq", "dk", "dv"
        dq, dk, dv = (
            op.output(name, given, like.shape, q.dtype, usable=_is_usable)
            for name, given, like in zip(names, op.outputs(out, *names), (q, k, v), strict=True)
        )
        workspace = op.output("workspace", workspace, saved.shape, F32)
        if q.size:
            q, k, v, output = map(as_heads, (q, k, v, output))
            variant = variants.with_documents(op, own.variant, lengths)
            call = Call(op, q, k, v, output, saved.reshape(q.shape[:-1]), lengths, mask, own.scale, variant, own.mods)
            heads = as_heads(d_out), as_heads(dq), as_heads(dk), as_heads(dv)
            methods.backward(call, Gradients(*heads, workspace.reshape(q.shape[:-1]), table))
        elif k.size:
            zeros = op.empty(k.shape, k.dtype)
            fill_zeros(zeros)
            copy(zeros, dk)
            copy(zeros, dv)
        return op.result(dq), op.result(dk), op.result(dv)


def _mask(op: Operation, q: Array, k: Array, causal: bool, window: int | None, needs_positions: bool) -> Mask:
    if not (_checks.flag("causal", causal) or window is not None or needs_positions):
        return Mask(behind=np.int32(UNLIMITED), ahead=np.int32(UNLIMITED))
    if q.shape[-2] > k.shape[-2]:
        raise ValueError(
            f"{op.name}: k must have from q's {q.shape[-2]} to {MAX_LENGTH:,} positions, since the queries are the "
            f"last positions of its sequence, got q {q.shape} and k {k.shape}"
        )
    # No window reaches UNLIMITED, since that says that positions do not matter.
    reach = (UNLIMITED if window is None else min(_checks.integer("window", window, 1), UNLIMITED)) - 1
    return Mask(behind=np.int32(reach), ahead=np.int32(0 if causal else reach))


def _is_usable(info: ArrayInfo) -> bool:
    return has_plain_rows(info) and abs(info.strides[-2]) <= _MAX_ROW_STRIDE


def _checked_inputs(op: Operation, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    q = op.input("q", q, min_rank=3, usable=_is_usable)
    k = op.input("k", k, (q.dtype,), min_rank=3, usable=_is_usable)
    (*batch, heads, queries, width), (groups, keys) = q.shape, k.shape[-3:-1]
    got = f"got q {q.shape} and k {k.shape}"
    if k.shape != (*batch, groups, keys, width):
        raise ValueError(f"{op.name}: q must be [..., H, Tq, d] and k [..., G, Tk, d], {got}")
    if math.gcd(heads, groups) != groups:
        raise ValueError(f"{op.name}: k's {groups} heads must divide q's {heads}, {got}")
    if max(queries, keys) > MAX_LENGTH or (queries and not keys):
        raise ValueError(f"{op.name}: q and k must have from 1 to {MAX_LENGTH:,} positions, {got}")
    return q, k, op.input("v", v, (q.dtype,), k.shape, usable=_is_usable)


def _checked_lengths(op: Operation, lengths: Array | None, q: Array) -> Array:
    return op.empty((0,), I32) if lengths is None else op.input("lengths", lengths, (I32,), q.shape[:-3]).reshape(-1)


def _checked_rope_table(op: Operation, table: Array | None, q: Array, k: Array, *, has_lengths: bool) -> Array:
    if table is None:
        return op.empty((0, 0, 0), F32)
    queries, keys = q.shape[-2], k.shape[-2]
    if queries > keys or (has_lengths and queries != keys):
        wanted = "as many queries as keys when there are lengths" if has_lengths else "no more queries than keys"
        raise ValueError(f"{op.name}: rope_table needs {wanted}, got {queries} and {keys}")
    return checked_table(op, "rope_table", table, keys, k.shape[-1])
