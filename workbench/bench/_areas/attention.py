"""Attention beside the fastest of PyTorch's backends, if it is installed. These cases are part of the tensor area."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, tensor
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, require
from workbench.bench._timing import in_turns
from workbench.device import Device

_BACKENDS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}
_RANDOM_VALUES = 1_000_003  # repeated to fill the arrays; a prime, so that no two rows are the same


class Shape(NamedTuple):
    """With the least speeds wanted on a Hopper card or on the CPU, as shares of PyTorch's."""

    sequences: int
    heads: int
    groups: int
    keys: int
    width: int
    forward_bar: float | None = None
    both_passes_bar: float | None = None
    one_query: bool = False

    def __str__(self) -> str:
        return f"{self.sequences}×{self.heads}/{self.groups}×{self.keys}×{self.width}"


GPU_SHAPES = {
    "attention-64": [
        Shape(64, 6, 6, 256, 64),
        Shape(16, 9, 3, 1024, 64, 0.95, 0.85),
        Shape(8, 32, 8, 2048, 64, 0.95, 0.85),
    ],
    "attention-80": [Shape(4, 32, 32, 2048, 80, 0.9, 0.85)],
    "attention-96": [Shape(4, 32, 32, 2048, 96, 0.9, 0.85)],
    "attention-128": [
        Shape(2, 32, 8, 4096, 128, NO_SLOWER, 0.85),
        Shape(3, 32, 8, 3000, 128, NO_SLOWER, 0.85),
        Shape(1, 16, 16, 16384, 128, NO_SLOWER, 1.0),
    ],
    "attention-192": [Shape(4, 16, 16, 2048, 192, 0.9, 0.85)],
    "attention-256": [Shape(4, 8, 4, 2048, 256, 0.8, 0.6)],
    "attention-cache": [
        Shape(1, 32, 8, 32768, 128, NO_SLOWER, one_query=True),
        Shape(32, 32, 8, 4096, 128, NO_SLOWER, one_query=True),
    ],
}
CPU_SHAPES = {"attention-64": [Shape(4, 6, 6, 256, 64, NO_SLOWER)]}


def _run(case: str, device: Device) -> Iterator[Result]:
    for shape in (GPU_SHAPES if device.is_gpu else CPU_SHAPES).get(case, []):
        yield from _attention(device, shape)


def _attention(device: Device, shape: Shape) -> Iterator[Result]:
    dtype = "float32" if not device.is_gpu else "bfloat16" if device.capability >= 80 else "float16"
    query_shape = shape.sequences, shape.heads, 1 if shape.one_query else shape.keys, shape.width
    key_shape = shape.sequences, shape.groups, shape.keys, shape.width
    shapes = query_shape, key_shape, key_shape, query_shape
    q, k, v, d_out = (normal(each, dtype, device, seed) for seed, each in enumerate(shapes))
    out, dq, dk, dv = (tensor.zeros(like.shape, dtype, device) for like in (q, q, k, v))
    saved = tensor.zeros(q.shape[:-1], "float32", device)

    def forward() -> None:
        tensor.attention(q, k, v, out=out, log_sum_exp=saved)

    def both_passes() -> None:
        forward()
        tensor.attention_backward(d_out, q, k, v, out, saved, out=(dq, dk, dv))

    peer_forward = peer_both = None
    if torch := pytorch.torch(device):
        leaves, peer_d_out = [pytorch.as_torch(each).requires_grad_() for each in (q, k, v)], pytorch.as_torch(d_out)
        attend = torch.nn.functional.scaled_dot_product_attention
        peer_forward = functools.partial(attend, *leaves, is_causal=not shape.one_query, enable_gqa=True)

        def peer_both() -> Any:
            return torch.autograd.grad(peer_forward(), leaves, peer_d_out)

    wanted_out, wanted_dq = _last_query(*(_last_head(each) for each in (q, k, v, d_out)))
    forward()
    require_close("last output", _last_head(out)[-1], wanted_out)
    if peer_forward:
        require_close("output", pytorch.as_torch(out).float(), peer_forward().detach().float())
    name = "attention of one query" if shape.one_query else "attention"
    yield _compare(f"{name}, {shape}", device, forward, peer_forward, shape.forward_bar)
    if shape.one_query:
        return
    both_passes()
    require_close("last dq", _last_head(dq)[-1], wanted_dq)
    if peer_both is not None:
        for name, ours, theirs in zip(("dq", "dk", "dv"), (dq, dk, dv), peer_both(), strict=True):
            require_close(name, pytorch.as_torch(ours).float(), theirs.float())
    yield _compare(f"attention and its backward, {shape}", device, both_passes, peer_both, shape.both_passes_bar)


def normal(shape: tuple[int, ...], dtype: str, device: Device, seed: int) -> Any:
    values = tensor.array(np.random.default_rng(seed).standard_normal(_RANDOM_VALUES, np.float32), dtype, "cpu")
    return tensor.array(np.resize(values, shape), dtype, device)


def _peer_graphs(call: Callable[[], Any], device: Device) -> dict[str, Callable[[], Any]]:
    """PyTorch's call with each of its fast backends that takes it, or else with its own choice."""
    attention, graphs = pytorch.torch(device).nn.attention, {}
    for name, backend in _BACKENDS.items() if device.is_gpu else ():
        with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                call()
            except RuntimeError:
                continue
            graphs[f"PyTorch, {name}"] = pytorch.graphed(call, device)
    return graphs or {"PyTorch": pytorch.graphed(call, device)}


def _compare(
    name: str, device: Device, ours: Callable[[], Any], peer: Callable[[], Any] | None, bar: float | None
) -> Result:
    """All are replayed as graphs on a GPU, as some take less time than Python needs to queue them."""
    with launch.capture(device) as graph:
        ours()
    peers = _peer_graphs(peer, device) if peer else {}
    timings = in_turns({"ours": graph.replay, **peers}, device, repeats=7)
    median_us, spread_us = timings["ours"].median_s * 1e6, timings["ours"].spread_s * 1e6
    if not peers:
        return Result(name, median_us, "µs", "lower", spread_us)
    best = min(peers, key=lambda each: timings[each].median_s)
    bar = bar if device.capability == 90 or not device.is_gpu else None
    return Result(name, median_us, "µs", "lower", spread_us, best, timings[best].median_s * 1e6, bar)


def _last_head(array: Any) -> np.ndarray:
    return np.asarray(tensor.to_numpy(array[-1, -1]), float)


def _last_query(q: np.ndarray, k: np.ndarray, v: np.ndarray, d_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its output and its dq."""
    scale = 1 / math.sqrt(q.shape[-1])
    p = np.exp(k @ q[-1] * scale)
    p /= p.sum()
    d_p = v @ d_out[-1]
    return p @ v, p * (d_p - p @ d_p) @ k * scale


def require_close(name: str, got: Any, wanted: Any) -> None:
    """For NumPy arrays or PyTorch tensors."""
    require(((got - wanted) ** 2).sum() < 0.02**2 * (wanted**2).sum(), f"attention's {name}")


CASES = {case: functools.partial(_run, case) for case in GPU_SHAPES}
