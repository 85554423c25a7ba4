"""Attention, argmax and sampling beside PyTorch, if it is installed. They are part of the tensor area."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, require
from workbench.device import Device
from workbench.launch import measure_interleaved

# Sequences, query heads, key/value heads, positions and head width.
GPU_ATTENTION = (64, 6, 6, 256, 64), (16, 9, 3, 1024, 64), (2, 32, 8, 4096, 128)
CPU_ATTENTION = ((4, 6, 6, 256, 64),)
GPU_LOGITS, CPU_LOGITS = (256, 128256), (8, 128256)
SAMPLING = {"temperature": (None, None), "top-k 50": (50, None), "top-p 0.9": (None, 0.9)}
TEMPERATURE = 0.8


def run(device: Device) -> Iterator[Result]:
    for shape in GPU_ATTENTION if device.is_gpu else CPU_ATTENTION:
        yield from _attention(device, *shape)
    yield from _choosing_tokens(device)


def _compare(name: str, device: Device, ours: Callable[[], Any], peer: Any, bar: float | None = None) -> Result:
    """Both are replayed as graphs on a GPU, as some take less time than Python needs to queue them."""
    with launch.capture(device) as graph:
        ours()
    calls = {"ours": graph.replay} | ({"PyTorch": pytorch.graphed(peer, device)} if peer else {})
    timings = measure_interleaved(calls, repeats=7, device=device)
    median_us, spread_us = timings["ours"].median_s * 1e6, timings["ours"].spread_s * 1e6
    if not peer:
        return Result(name, median_us, "µs", "lower", spread_us)
    bar = bar if device.is_gpu else None
    return Result(name, median_us, "µs", "lower", spread_us, "PyTorch", timings["PyTorch"].median_s * 1e6, bar)


def _attention(device: Device, batch: int, heads: int, groups: int, length: int, width: int) -> Iterator[Result]:
    dtype, random = "bfloat16" if device.is_gpu else "float32", np.random.default_rng(0)
    q, k, v, d_out = (
        tensor.array(random.standard_normal((batch, count, length, width), np.float32), dtype, device)
        for count in (heads, groups, groups, heads)
    )
    out, dq, dk, dv = (tensor.zeros(like.shape, dtype, device) for like in (q, q, k, v))
    saved = tensor.zeros(q.shape[:-1], "float32", device)

    def forward() -> None:
        tensor.attention(q, k, v, out=out, log_sum_exp=saved)

    def both_passes() -> None:
        forward()
        tensor.attention_backward(d_out, q, k, v, out, saved, out=(dq, dk, dv))

    both_passes()
    _check_last_query(*(tensor.to_numpy(each[-1, -1]).astype(float) for each in (q, k, v, d_out, out, dq)))
    peer_forward = peer_both = None
    if torch := pytorch.torch(device):
        leaves, peer_d_out = [pytorch.as_torch(each).requires_grad_() for each in (q, k, v)], pytorch.as_torch(d_out)
        attend = torch.nn.functional.scaled_dot_product_attention
        peer_forward = functools.partial(attend, *leaves, is_causal=True, enable_gqa=True)

        def peer_both() -> Any:
            return torch.autograd.grad(peer_forward(), leaves, peer_d_out)

        for name, ours, theirs in zip("qkv", (dq, dk, dv), peer_both(), strict=True):
            require(
                (pytorch.as_torch(ours) - theirs).float().norm() < 0.02 * theirs.float().norm(), f"attention's d{name}"
            )
    shape = f"{batch}×{heads}/{groups}×{length}×{width}"
    yield _compare(f"attention, {shape}", device, forward, peer_forward)
    yield _compare(f"attention and its backward, {shape}", device, both_passes, peer_both)


def _check_last_query(q: Any, k: Any, v: Any, d_out: Any, out: Any, dq: Any) -> None:
    scale = 1 / math.sqrt(q.shape[-1])
    p = np.exp(k @ q[-1] * scale)
    p /= p.sum()
    d_p = v @ d_out[-1]
    for name, got, wanted in (("output", out[-1], p @ v), ("dq", dq[-1], p * (d_p - p @ d_p) @ k * scale)):
        require(np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted), f"attention's {name}")


def _choosing_tokens(device: Device) -> Iterator[Result]:
    rows, width = GPU_LOGITS if device.is_gpu else CPU_LOGITS
    values = 3 * np.random.default_rng(0).standard_normal((rows, width), np.float32)
    logits, tokens = tensor.array(values, device=device), tensor.zeros(rows, "int32", device)
    seeds, torch = tensor.array(np.arange(rows), "uint64", device), pytorch.torch(device)
    theirs = torch and pytorch.as_torch(logits)

    argmax = functools.partial(tensor.argmax, logits, out=tokens)
    require((tensor.to_numpy(argmax()) == values.argmax(1)).all(), "argmax")
    yield _compare(f"argmax, {rows}×{width} f32", device, argmax, torch and (lambda: theirs.argmax(-1)), NO_SLOWER)

    for name, (top_k, top_p) in SAMPLING.items():
        sample = functools.partial(tensor.sample, logits, seeds, TEMPERATURE, top_k, top_p, out=tokens, check=False)
        _check_kept(values[:16], tensor.to_numpy(sample())[:16], top_k or width, top_p or 1, name)
        peer = torch and functools.partial(_sample_with_torch, torch, theirs, top_k, top_p)
        yield _compare(f"sample, {name}, {rows}×{width} f32", device, sample, peer, 10.0 if top_p else None)


def _check_kept(values: np.ndarray, tokens: np.ndarray, top_k: int, top_p: float, name: str) -> None:
    weights = np.exp(values.astype(float) / TEMPERATURE)
    is_ahead = values > np.take_along_axis(values, tokens[:, None], 1)
    share_ahead = (weights * is_ahead).sum(1) / weights.sum(1)
    require((is_ahead.sum(1) < top_k).all() and (share_ahead < top_p + 1e-6).all(), f"{name} drew a token it had cut")
    require(is_ahead.any(), f"{name} drew only the likeliest tokens")


def _sample_with_torch(torch: Any, logits: Any, top_k: int | None, top_p: float | None) -> Any:
    if top_k:
        logits, order = logits.topk(top_k)
    elif top_p:
        logits, order = logits.sort(descending=True)
    p = (logits / TEMPERATURE).softmax(-1)
    if top_p:
        p = p.masked_fill(p.cumsum(-1) - p >= top_p, 0)
    drawn = torch.multinomial(p, 1)
    return order.gather(-1, drawn) if top_k or top_p else drawn


CASES = {"attention": run}
