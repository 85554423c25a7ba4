"""Inputs for attention, its answer from PyTorch in float64, and a way to choose its method."""

import re

import numpy as np
import pytest

from tests.tensor.reference import RELATIVE, assert_close, exact, host, normal
from workbench import tensor
from workbench.device import resolve
from workbench.tensor.ops._attention import hopper, methods

METHODS = [
    pytest.param(name, marks=[] if name == "cpu" else pytest.mark.gpu, id=re.sub(r"\W+", "_", name))
    for name in [*(each.name for each in methods.METHODS if each.name != "padded"), "hopper, dq sums"]
]


def use_method(name, monkeypatch):
    """The device on which this method now comes first. What it does not suit falls to the general one."""
    device = "cpu" if name == "cpu" else "cuda"
    if name == "hopper, dq sums":  # which is otherwise only for long sequences
        name = "hopper"
        monkeypatch.setattr(hopper, "_is_large", lambda call: True)
    if name == "hopper" and resolve(device).capability != 90:
        pytest.skip("needs sm_90")
    kept = name, "padded", "general"
    monkeypatch.setattr(methods, "METHODS", [each for each in methods.METHODS if each.name in kept])
    return device


def inputs(batch, heads, groups, queries, keys, width, dtype, device, scale=1.0):
    """q, k, v and d_out."""
    shapes = [(batch, *each, width) for each in ((heads, queries), (groups, keys), (groups, keys), (heads, queries))]
    scales = scale, 1, scale, 1
    return [normal(shapes[i], dtype, device, scale=scales[i], seed=i) for i in range(4)]


def expected(q, k, v, d_out, *, causal=True, window=None, lengths=None, scale=None, modify=None):
    """(out, dq, dk, dv), a sequence at a time. `modify` is a score_mod on tensors, which may give -inf."""
    torch = pytest.importorskip("torch")
    q, k, v = (exact(each, grad=True) for each in (q, k, v))
    out, group_size = torch.zeros_like(q), q.shape[1] // k.shape[1]
    for b, keys in enumerate(lengths or [k.shape[2]] * len(k)):
        queries = min(q.shape[2], keys) if causal or window or modify or not keys else q.shape[2]
        position, key = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
        hidden = (causal & (key > position)) | ((position - key).abs() >= (window or np.inf))
        own_k, own_v = (each[b, :, :keys].repeat_interleave(group_size, 0) for each in (k, v))
        scores = q[b, :, :queries] @ own_k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if modify:
            scores = modify(scores, b, torch.arange(q.shape[1])[:, None, None], position, key)
        scores = scores.masked_fill(hidden, -np.inf)
        sees_nothing = (scores == -np.inf).all(-1, keepdim=True)
        out[b, :, :queries] = scores.masked_fill(sees_nothing, 0).softmax(-1) * ~sees_nothing @ own_v
    return out, *torch.autograd.grad(out, (q, k, v), exact(d_out))


def both_passes(q, k, v, d_out, device, *, out=None, rope_table=None, **mask):
    saved = tensor.zeros(q.shape[:-1], "float32", device)
    output = tensor.attention(q, k, v, log_sum_exp=saved, **mask)
    return output, *tensor.attention_backward(d_out, q, k, v, output, saved, out=out, rope_table=rope_table, **mask)


def assert_all_close(results, references):
    for got, reference in zip(results, references, strict=True):
        assert_close(got, reference, a=RELATIVE[got.dtype.name])


def assert_same(results, others):
    for got, other in zip(results, others, strict=True):
        np.testing.assert_array_equal(host(got), host(other))
