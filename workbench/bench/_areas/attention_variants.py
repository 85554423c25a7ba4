"""Attention with a bias, a cap or a mask, beside FlexAttention. Every figure is for both passes, and for a GPU."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, tensor
from workbench.bench._areas.attention import Shape, normal, require_close
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, h200_target, timed
from workbench.device import Device

SHAPES = Shape(2, 32, 8, 4096, 128), Shape(8, 32, 8, 2048, 64)
_CAP, _MEAN_DOCUMENT = 50, 700
_CAP_TARGETS_US, _FIRST_RELEASE_US, _EDIT_TARGET_S = (2700, 1900), (1820, 1160), 6


def alibi(score: Any, batch: Any, head: Any, query: Any, key: Any, slopes: Any) -> Any:
    return score - slopes[head] * (query - key)


def soft_cap(score: float, batch: int, head: int, query: int, key: int) -> float:
    return _CAP * math.tanh(score / _CAP)


def prefix(batch: int, head: int, query: int, key: int, lengths: Any) -> bool:
    return bool(key <= query or key < lengths[batch])


class Variant(NamedTuple):
    """Our keywords, and FlexAttention's two functions, which take the variant's one array last."""

    keywords: Callable[[Any], dict[str, Any]]
    array: Callable[[Shape, np.random.Generator], np.ndarray]
    bar: float
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] = lambda b, h, query, key, array: key <= query


VARIANTS = {
    "ALiBi": Variant(
        lambda slopes: {"score_mod": alibi, "score_args": (slopes,)},
        lambda shape, _: 2 ** (-8 * np.arange(1, shape.heads + 1) / shape.heads),
        bar=1.15,
        score_mod=alibi,
    ),
    "documents": Variant(
        lambda ids: {"documents": ids},
        lambda shape, random: np.cumsum(random.random((shape.sequences, shape.keys)) < 1 / _MEAN_DOCUMENT, 1),
        bar=1.3,
        mask_mod=lambda b, h, query, key, ids: (key <= query) & (ids[b, query] == ids[b, key]),
    ),
    "a prefix": Variant(
        lambda lengths: {"causal": False, "mask_mod": prefix, "mask_args": (lengths,)},
        lambda shape, random: random.integers(shape.keys // 8, shape.keys // 2, shape.sequences),
        bar=1.15,
        mask_mod=lambda b, h, query, key, lengths: (key <= query) | (key < lengths[b]),
    ),
}


class _Problem:
    def __init__(self, shape: Shape, device: Device) -> None:
        self.shape, self.device = shape, device
        dtype = "bfloat16" if device.capability >= 80 else "float16"
        counts = shape.heads, shape.groups, shape.groups, shape.heads
        shapes = [(shape.sequences, heads, shape.keys, shape.width) for heads in counts]
        *self.qkv, self.d_out = (normal(each, dtype, device, seed) for seed, each in enumerate(shapes))
        self.results = [tensor.zeros(like.shape, dtype, device) for like in (self.d_out, *self.qkv)]
        self._saved = tensor.zeros(shapes[0][:-1], "float32", device)

    def both_passes(self, **keywords: Any) -> None:
        (q, k, v), (out, dq, dk, dv) = self.qkv, self.results
        tensor.attention(q, k, v, out=out, log_sum_exp=self._saved, **keywords)
        tensor.attention_backward(self.d_out, q, k, v, out, self._saved, out=(dq, dk, dv), **keywords)

    def checked_graph(self, reference: Callable[..., float], **keywords: Any) -> Callable[[], Any]:
        """`reference` is a score_mod that gives -inf for what is masked. One query is checked with it, in float64."""
        with launch.capture(self.device) as graph:
            self.both_passes(**keywords)
        graph.replay()
        arrays = *self.qkv, self.d_out, *self.results[:2]
        q, k, v, d_out, out, dq = (np.asarray(tensor.to_numpy(each[-1, -1]), float) for each in arrays)
        query, scale, step = len(q) // 5, 1 / math.sqrt(self.shape.width), 1e-4
        place = self.shape.sequences - 1, self.shape.heads - 1, query, np.arange(len(k))
        scores, nudged = (np.vectorize(reference)(k @ q[query] * scale + each, *place) for each in (0, step))
        p, is_seen, d_p = np.exp(scores) / np.exp(scores).sum(), scores > -np.inf, v @ d_out[query]
        slopes = np.subtract(nudged, scores, out=np.zeros(len(k)), where=is_seen) / step
        require_close("output", out[query], p @ v)
        require_close("dq", dq[query], p * (d_p - p @ d_p) * slopes @ k * scale)
        return graph.replay

    def flex(self, torch: Any, variant: Variant, array: Any) -> Callable[[], Any]:
        """A graph of it, compiled with its defaults, whose block mask is made beforehand. It must agree with ours."""
        from torch.nn.attention import flex_attention

        own, length, score_mod = pytorch.as_torch(array), self.shape.keys, variant.score_mod
        leaves, d_out = [pytorch.as_torch(each).requires_grad_() for each in self.qkv], pytorch.as_torch(self.d_out)
        blocks = flex_attention.create_block_mask(
            lambda b, h, q, k: variant.mask_mod(b, h, q, k, own), self.shape.sequences, None, length, length, own.device
        )
        modify = score_mod and (lambda score, b, h, q, k: score_mod(score, b, h, q, k, own))
        attend = torch.compile(flex_attention.flex_attention, dynamic=False)

        def both_passes() -> Any:
            out = attend(*leaves, score_mod=modify, block_mask=blocks, enable_gqa=True)
            return out, *torch.autograd.grad(out, leaves, d_out)

        for name, ours, theirs in zip(("output", "dq", "dk", "dv"), self.results, both_passes(), strict=True):
            require_close(name, pytorch.as_torch(ours).float(), theirs.detach().float())
        return pytorch.graphed(both_passes, self.device)

    def timed(self, name: str, calls: dict[str, Callable[[], Any]], **fields: Any) -> Result:
        timings = launch.measure_interleaved(calls, repeats=7, device=self.device)
        return timed(f"{name}, {self.shape}", "µs", timings, **fields)


def _beside_flex(name: str, device: Device) -> Iterator[Result]:
    variant = VARIANTS[name]
    for shape in SHAPES if device.is_gpu else ():
        problem, values = _Problem(shape, device), variant.array(shape, np.random.default_rng(0))
        array = tensor.array(values, device=device)

        def reference(score: float, *place: int, values: np.ndarray = values) -> float:
            score = variant.score_mod(score, *place, values) if variant.score_mod else score
            return score if variant.mask_mod(*place, values) else -np.inf

        calls = {"ours": problem.checked_graph(reference, **variant.keywords(array))}
        if torch := pytorch.torch(device):
            calls["FlexAttention"] = problem.flex(torch, variant, array)
        bar = variant.bar if torch and device.capability == 90 else None
        yield problem.timed(f"attention with {name}, and its backward", calls, bar=bar)


def _causal(score_mod: Callable[..., float]) -> Callable[..., float]:
    return lambda score, b, h, query, key: score_mod(score, b, h, query, key) if key <= query else -np.inf


def _with_a_cap(device: Device) -> Iterator[Result]:
    """FlexAttention often fails to compile this one, so it has targets."""
    for shape, target_us in zip(SHAPES, _CAP_TARGETS_US, strict=True) if device.is_gpu else ():
        problem = _Problem(shape, device)
        calls = {"ours": problem.checked_graph(_causal(soft_cap), score_mod=soft_cap)}
        yield problem.timed("attention with a soft cap, and its backward", calls, **h200_target(device, target_us))


def _with_no_variant(device: Device) -> Iterator[Result]:
    for shape, before_us in zip(SHAPES, _FIRST_RELEASE_US, strict=True) if device.is_gpu else ():
        problem, target = _Problem(shape, device), h200_target(device, before_us / NO_SLOWER)
        calls = {"ours": problem.checked_graph(_causal(lambda score, *_: score))}
        yield problem.timed("attention with no variant, and its backward", calls, **target)


def _after_an_edit(device: Device) -> Iterator[Result]:
    if device.is_gpu:
        problem = _Problem(SHAPES[0], device)
        problem.both_passes(score_mod=soft_cap)
        cap = np.random.default_rng().uniform(20, 50)  # which no cache has met

        def edited(score: float, batch: int, head: int, query: int, key: int) -> float:
            return cap * math.tanh(score / cap)

        started = time.perf_counter()
        problem.both_passes(score_mod=edited)
        launch.synchronize(*problem.results)
        seconds = time.perf_counter() - started
        problem.checked_graph(_causal(edited), score_mod=edited)
        yield Result("an edited score_mod, to its first gradient", seconds, "s", **h200_target(device, _EDIT_TARGET_S))


CASES = {
    "attention-alibi": functools.partial(_beside_flex, "ALiBi"),
    "attention-documents": functools.partial(_beside_flex, "documents"),
    "attention-prefix": functools.partial(_beside_flex, "a prefix"),
    "attention-soft-cap": _with_a_cap,
    "attention-no-variant": _with_no_variant,
    "attention-edit": _after_an_edit,
}
