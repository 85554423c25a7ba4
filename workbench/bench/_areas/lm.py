"""Training and decoding a Llama-style model, beside PyTorch and transformers if they are installed."""

import functools
import importlib.util
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench import lm, tensor
from workbench._runtime import memory, streams
from workbench.bench._peers import pytorch
from workbench.bench._results import Result, require
from workbench.device import Device
from workbench.launch import Timing


class Workload(NamedTuple):
    name: str
    config: lm.Config
    batch: int
    context: int
    steps: int  # in one timed run
    bars: dict[str, float]  # by peer


COMPILED, EAGER = "torch.compile", "PyTorch eager"
SMOLLM2_SHAPE = lm.Config(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    rms_norm_eps=1e-5,
    rope_theta=1e5,
    tie_word_embeddings=True,
)
SMALL = Workload(
    "small", lm.Config(tie_word_embeddings=True), batch=64, context=256, steps=16, bars={COMPILED: 1.1, EAGER: 2.0}
)
LARGE = Workload("135M", SMOLLM2_SHAPE, batch=16, context=1024, steps=3, bars={COMPILED: 1.1})
# The full batch would take two cores ten seconds a step.
SMALL_ON_CPU = SMALL._replace(batch=4, steps=1, bars={EAGER: 0.5})
PROMPT, GPU_NEW_TOKENS, CPU_NEW_TOKENS = list(range(1, 9)), 128, 32
REPEATS = 5
_LARGE_BATCH_BYTES = 44e9  # for our trainer and PyTorch's together


def run(device: Device) -> Iterator[Result]:
    if device.is_gpu:
        large = LARGE if device.memory_bytes >= _LARGE_BATCH_BYTES else LARGE._replace(batch=2)
        for workload in (SMALL, large):
            yield from training(workload, device)
            memory.release_cached(device.index)
            if torch := pytorch.torch(device):
                torch.cuda.empty_cache()
        yield from decoding(LARGE, device)
    else:
        yield from training(SMALL_ON_CPU, device)
        yield from decoding(SMALL, device)
    yield first_step(device)


def _tokens(workload: Workload) -> np.ndarray:
    """With the uneven frequencies of a language's."""
    return ((np.random.default_rng(0).zipf(1.2, 1 << 20) - 1) % workload.config.vocab_size).astype(np.int32)


def _model(workload: Workload, device: Device) -> lm.Model:
    return lm.Model(workload.config, "bfloat16" if device.is_gpu else "float32", device)


def _trainer(workload: Workload, device: Device) -> lm.Trainer:
    sizes: dict[str, Any] = {"batch": workload.batch, "context": workload.context}
    return lm.Trainer(_model(workload, device), _tokens(workload), **sizes, validation=0)


def _time_in_turns(calls: Mapping[str, Callable[[], Any]], units: int, device: Device) -> dict[str, Timing]:
    """By the clock, as the host's share counts too. Each call does `units` of work, and waits for it."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + REPEATS):
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            samples[name].append((time.perf_counter() - started) / units)
    return {name: Timing(tuple(each[1:]), device) for name, each in samples.items()}


def _with_peak_bytes(action: Callable[[], Any], device: Device) -> tuple[Any, int]:
    """What `action` returns, and the most GPU memory that the arrays it made held at once."""
    if not device.is_gpu:
        return action(), 0
    held: dict[int, int] = {}
    totals = [0]

    class Counter(streams.cupy().cuda.MemoryHook):  # type: ignore[misc]
        def malloc_postprocess(self, mem_ptr: int, mem_size: int, **_: Any) -> None:
            held[mem_ptr] = mem_size
            totals.append(sum(held.values()))

        def free_postprocess(self, mem_ptr: int, **_: Any) -> None:
            held.pop(mem_ptr, None)

    with Counter():
        return action(), max(totals)


def training(workload: Workload, device: Device) -> Iterator[Result]:
    def start() -> tuple[lm.Trainer, Any]:
        trainer = _trainer(workload, device)
        return trainer, trainer.run(1).iloc[0]

    (trainer, first), peak_bytes = _with_peak_bytes(start, device)
    name = f"{workload.name} model, batch {workload.batch}×{workload.context}"
    require(abs(first.loss - math.log(workload.config.vocab_size)) < 1, f"{name}: the first loss is {first.loss}")
    require(trainer.run(5)["loss"].iloc[-1] < first.loss, f"{name}: the loss does not fall")

    calls: dict[str, Callable[[], Any]] = {"ours": lambda: trainer.run(workload.steps)}
    rivals = {}
    if pytorch.torch(device):
        from workbench.bench._peers.lm import TorchTrainer

        ids, targets = trainer._training.draw(0, 1, workload.batch, workload.context)
        untrained = _model(workload, device)
        for peer in workload.bars:
            rival = rivals[peer] = TorchTrainer(untrained, ids, targets, compiled=peer == COMPILED)
            agrees = np.allclose(rival.first, (first.loss, first.gradient_norm), rtol=0.02 if device.is_gpu else 1e-3)
            require(agrees, f"{name}: loss and gradient norm are {first.loss, first.gradient_norm}, not {rival.first}")
            calls[peer] = functools.partial(rival.run, workload.steps)

    timings = _time_in_turns(calls, workload.steps, device)
    median_ms, spread_ms = timings["ours"].median_s * 1e3, timings["ours"].spread_s * 1e3
    ours = Result(f"training step, {name}", median_ms, "ms", "lower", spread_ms)
    for peer in rivals:
        yield replace(ours, baseline_name=peer, baseline=timings[peer].median_s * 1e3, bar=workload.bars[peer])
    if not rivals:
        yield ours
    if device.is_gpu:
        limit = (COMPILED, rivals[COMPILED].peak_bytes / 1e9, 1.0) if rivals else ()
        yield Result(f"peak memory, {name}", peak_bytes / 1e9, "GB", "lower", None, *limit)


def decoding(workload: Workload, device: Device) -> Iterator[Result]:
    model, count = _model(workload, device), GPU_NEW_TOKENS if device.is_gpu else CPU_NEW_TOKENS
    drawn = model.generate(PROMPT, count)
    logits = tensor.to_numpy(model.logits(PROMPT + drawn[:-1]))[-count:]
    shortfall = (logits.max(1) - logits[np.arange(count), drawn]).max()
    require(shortfall < 0.2 * logits.std(), f"a decoded token's logit is {shortfall} under the whole pass's largest")

    calls = {"ours": lambda: model.generate(PROMPT, count)}
    peer = "transformers, compiled" if device.is_gpu else "transformers"
    if pytorch.torch(device) and importlib.util.find_spec("transformers"):
        from workbench.bench._peers.lm import transformers_decoder

        calls[peer] = transformers_decoder(model, PROMPT, count)
    timings = _time_in_turns(calls, count, device)
    rate = 1 / timings["ours"].median_s
    spread = timings["ours"].spread_s * rate**2
    ours = Result(f"greedy decoding, {workload.name} model, batch 1", rate, "tokens/s", "higher", spread)
    if peer in timings:
        yield replace(ours, baseline_name=peer, baseline=1 / timings[peer].median_s, bar=3.0 if device.is_gpu else None)
    elif not device.is_gpu:
        yield ours
    if device.is_gpu:
        yield replace(ours, baseline_name="target on an H200", baseline=1000.0, bar=1.0)


def first_step(device: Device) -> Result:
    """`training` has filled the caches of compiled code."""
    started = time.time()
    child = subprocess.run([sys.executable, "-m", __name__, device.name], capture_output=True, text=True, check=False)
    require(child.returncode == 0, f"a new process could not train: {child.stderr[-500:]}")
    seconds = float(child.stdout) - started
    target = ("target", 5.0, 1.0) if device.is_gpu else ()
    return Result("a new process to its first training step", seconds, "s", "lower", None, *target)


if __name__ == "__main__":
    from workbench.device import resolve

    chosen = resolve(sys.argv[1])
    _trainer(SMALL if chosen.is_gpu else SMALL_ON_CPU, chosen).run(1)
    print(time.time())


CASES = {"all": run}
