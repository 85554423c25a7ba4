"""Greedy decoding with a Llama-style model, beside PyTorch and transformers. These cases are part of the lm area.

Our times are those of whole calls to `generate`, by the clock, so they include the prompts and the host's share.
"""

import dataclasses
import functools
import importlib.util
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench import launch, lm, tensor
from workbench.bench._peers import pytorch
from workbench.bench._results import Result, h200_target, require, timed
from workbench.device import Device


class Workload(NamedTuple):
    name: str
    config: lm.Config
    step_targets_us: Mapping[int, float]  # by batch size
    first_token_target_ms: float | None = None


SMALL = Workload("small", lm.Config(tie_word_embeddings=True), {})
MEDIUM = Workload(
    "135M",
    lm.Config(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    step_targets_us={1: 300, 64: 1100},
    first_token_target_ms=100,
)
LARGE = Workload(
    "1.2B",
    lm.Config(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    step_targets_us={1: 750, 64: 1400},
)
QWEN = Workload(
    "Qwen3 0.6B",
    lm.Config(
        vocab_size=151936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        qk_norm=True,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    step_targets_us={9: 1000, 12: 1000, 16: 1000},
)
BATCHES, QWEN_BATCHES = (1, 8, 64), (8, 9, 12, 16, 32)
ACTIVATION_SLOWDOWN = 1.1
PROMPT_TOKENS, NEW_TOKENS, CPU_NEW_TOKENS = 16, 192, 32
LONG_CONTEXT, LONG_CONTEXT_SLOWDOWN = 8000, 1.4
MANY_PROMPTS = 64, 500
_REPEATS = 5
_PEER = "PyTorch, one graph"


def new_model(config: lm.Config, device: Device, activation: tensor.Elementwise | None = None) -> lm.Model:
    dtype = "float32" if not device.is_gpu else "bfloat16" if device.capability >= 80 else "float16"
    return lm.Model(config, dtype, device, activation=activation)


def random_prompts(model: lm.Model, count: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.vocab_size, size=(count, length))


def require_likeliest(model: lm.Model, prompt: np.ndarray, drawn: list[int], who: str) -> None:
    """Rounding can swap two close logits, so a token may be slightly under the whole pass's largest."""
    logits = tensor.to_numpy(model.logits([*prompt.tolist(), *drawn[:-1]])[-len(drawn) :])
    shortfall = (logits.max(1) - logits[np.arange(len(drawn)), drawn]).max()
    require(shortfall < 0.2 * logits.std(), f"{who} drew a token whose logit is {shortfall} under the largest")


def _checked_call(model: lm.Model, prompts: np.ndarray, count: int) -> Callable[[], object]:
    require_likeliest(model, prompts[-1], model.generate(prompts, count)[-1], "generate")
    return functools.partial(model.generate, prompts, count)


def _in_turns(name: str, unit: str, calls: Mapping[str, Callable[[], object]], per: int, **fields: Any) -> Result:
    """Each call waits for its own work."""
    return timed(name, unit, launch.measure_interleaved(calls, repeats=_REPEATS, warmup=1, clock="host"), per, **fields)


def _step_name(workload: Workload, batch: int) -> str:
    return f"decoding step, {workload.name} model, batch {batch}"


def _steps(workload: Workload, model: lm.Model, batches: Iterable[int]) -> Iterator[Result]:
    for batch in batches:
        calls = {"ours": _checked_call(model, random_prompts(model, batch, PROMPT_TOKENS), NEW_TOKENS)}
        target = h200_target(model.device, workload.step_targets_us.get(batch))
        yield _in_turns(_step_name(workload, batch), "µs", calls, NEW_TOKENS, **target)


def against_targets(workload: Workload, device: Device) -> Iterator[Result]:
    if not device.is_gpu:
        return
    model = new_model(workload.config, device)
    yield from _steps(workload, model, BATCHES)
    yield _long_context(workload, model)

    calls = {"ours": _checked_call(model, random_prompts(model, *MANY_PROMPTS), 1)}
    name = "first token, {} model, {} prompts of {}".format(workload.name, *MANY_PROMPTS)
    yield _in_turns(name, "ms", calls, 1, **h200_target(device, workload.first_token_target_ms))


def _long_context(workload: Workload, model: lm.Model) -> Result:
    """Timed from the first token on, since reading the long prompt is not part of a step."""

    def step_us(prompt: np.ndarray) -> float:
        stream = model.stream(prompt, NEW_TOKENS)
        next(stream)
        started = time.perf_counter()
        count = len(list(stream))
        return (time.perf_counter() - started) * 1e6 / count

    long, short = (random_prompts(model, 1, length)[0] for length in (LONG_CONTEXT, PROMPT_TOKENS))
    require_likeliest(model, long, model.generate(long, 8), "generate")
    long_us, short_us = np.median([(step_us(long), step_us(short)) for _ in range(_REPEATS)], axis=0).tolist()
    name = f"{_step_name(workload, 1)}, after {LONG_CONTEXT:,} tokens"
    return Result(
        name, long_us, "µs", baseline_name="a short context", baseline=short_us, bar=1 / LONG_CONTEXT_SLOWDOWN
    )


@tensor.elementwise
def _gelu(x: float) -> float:
    return 0.5 * x * (1 + math.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def without_cliffs(device: Device) -> Iterator[Result]:
    """A user's activation beside the built-in one, and batches on both sides of the tensor cores' eight sequences."""
    if not device.is_gpu:
        return
    model, changed = new_model(QWEN.config, device), new_model(QWEN.config, device, _gelu)
    prompts = random_prompts(model, 1, PROMPT_TOKENS)
    calls = {who: _checked_call(each, prompts, NEW_TOKENS) for who, each in (("ours", changed), ("SiLU", model))}
    yield _in_turns(f"{_step_name(QWEN, 1)}, a user's GELU", "µs", calls, NEW_TOKENS, bar=1 / ACTIVATION_SLOWDOWN)
    yield from _steps(QWEN, model, QWEN_BATCHES)


def against_pytorch(workload: Workload, batch: int, device: Device) -> Iterator[Result]:
    if not (device.is_gpu and pytorch.torch(device)):
        return
    from workbench.bench._peers.llama import GraphedDecoder

    model = new_model(workload.config, device)
    prompts = random_prompts(model, batch, PROMPT_TOKENS)
    peer = GraphedDecoder(model, prompts, NEW_TOKENS)
    require_likeliest(model, prompts[-1], [peer.first_tokens[-1].item(), peer.second_tokens[-1].item()], _PEER)
    calls = {"ours": _checked_call(model, prompts, NEW_TOKENS), _PEER: peer.run}
    note = "only our time includes reading the prompts"
    yield _in_turns(_step_name(workload, batch), "µs", calls, NEW_TOKENS, bar=1.0, note=note)


def against_transformers(device: Device) -> Iterator[Result]:
    workload, count = (MEDIUM, 128) if device.is_gpu else (SMALL, CPU_NEW_TOKENS)
    model = new_model(workload.config, device)
    prompts = random_prompts(model, 1, 8)
    calls = {"ours": _checked_call(model, prompts, count)}
    if pytorch.torch(device) and importlib.util.find_spec("transformers"):
        from workbench.bench._peers.llama import transformers_decoder

        peer = "transformers, compiled" if device.is_gpu else "transformers"
        calls[peer] = transformers_decoder(model, prompts[0].tolist(), count)
    step = _in_turns(f"greedy decoding, {workload.name} model, batch 1", "s", calls, count)
    yield dataclasses.replace(
        step,
        value=1 / step.value,
        unit="tokens/s",
        better="higher",
        spread=step.spread and step.spread / step.value**2,
        baseline=step.baseline and 1 / step.baseline,
        bar=3.0 if device.is_gpu and step.baseline else None,
    )


CASES: dict[str, Callable[[Device], Iterator[Result]]] = {
    "decode_135m": functools.partial(against_targets, MEDIUM),
    "decode_1b": functools.partial(against_targets, LARGE),
    "decode_qwen": without_cliffs,
    "generate": against_transformers,
    **{
        f"peer_decode_{name}_batch{batch}": functools.partial(against_pytorch, workload, batch)
        for name, workload in (("135m", MEDIUM), ("1b", LARGE))
        for batch in BATCHES
    },
}
