"""Argmax and sampling beside PyTorch, if it is installed. They are part of the tensor area."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, require, timed
from workbench.bench._timing import in_turns
from workbench.device import Device

GPU_LOGITS, CPU_LOGITS = (256, 128256), (8, 128256)
SAMPLING = {"temperature": (None, None), "top-k 50": (50, None), "top-p 0.9": (None, 0.9)}
TEMPERATURE = 0.8


def _compare(name: str, device: Device, ours: Callable[[], Any], peer: Any, bar: float | None = None) -> Result:
    """Both are replayed as graphs on a GPU, as some take less time than Python needs to queue them."""
    with launch.capture(device) as graph:
        ours()
    calls = {"ours": graph.replay} | ({"PyTorch": pytorch.graphed(peer, device)} if peer else {})
    timings = in_turns(calls, device, repeats=7)
    return timed(name, "µs", timings, bar=bar if peer else None)


def choosing_tokens(device: Device) -> Iterator[Result]:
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
        bar = NO_SLOWER if not (device.is_gpu and top_p) else 10.0
        yield _compare(f"sample, {name}, {rows}×{width} f32", device, sample, peer, bar)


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


CASES = {"sampling": choosing_tokens}
