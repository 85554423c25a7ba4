"""Training and running a Llama-style model, beside PyTorch if it is installed."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench import launch, lm, tensor
from workbench._runtime import streams
from workbench.bench._areas import accelerate, cpu_decoding, decoding, waiting
from workbench.bench._peers import pytorch
from workbench.bench._results import Result, h200_target, require, timed
from workbench.device import Device

T = TypeVar("T")


class Workload(NamedTuple):
    name: str
    config: lm.Config
    batch: int
    context: int
    steps: int  # in one timed run
    bars: Mapping[str, float]  # by peer
    target_ms: float | None = None
    gigabytes: float = 0  # that our trainer takes at this batch


COMPILED, EAGER = "torch.compile", "PyTorch eager"
SMOLLM2_SHAPE, LLAMA_1B_SHAPE = decoding.MEDIUM.config, decoding.LARGE.config
SMALL = Workload("small", lm.Config(tie_word_embeddings=True), 64, 256, steps=16, bars={COMPILED: 1.1, EAGER: 2.0})
MEDIUM = Workload("135M", SMOLLM2_SHAPE, 16, 1024, steps=3, bars={COMPILED: 1.1}, target_ms=39, gigabytes=14)
LARGE = Workload("1.2B", LLAMA_1B_SHAPE, 4, 4096, steps=1, bars={COMPILED: 1.0}, target_ms=255, gigabytes=48)
QWEN = Workload("Qwen3 0.6B", decoding.QWEN.config, 4, 4096, steps=2, bars={}, target_ms=162, gigabytes=38)
# The full batch would take two cores ten seconds a step.
SMALL_ON_CPU = SMALL._replace(batch=4, steps=2, bars={EAGER: 1.1})
_REPEATS = 5
_LOGITS_TOKENS, _LOGITS_TARGET_MS = 2000, 20
_MATCHED = "both keep float32 weights and a 16-bit residual stream; PyTorch's step is a CUDA graph with fused AdamW"


def _tokens(config: lm.Config, *shape: int) -> np.ndarray:
    """With the uneven frequencies of a language's."""
    return ((np.random.default_rng(0).zipf(1.2, shape) - 1) % config.vocab_size).astype(np.int32)


def _with_peak_bytes(action: Callable[[], T], device: Device) -> tuple[T, int]:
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


def _training(workload: Workload, device: Device, *, with_peers: bool) -> Iterator[Result]:
    name = f"{workload.name} model, batch {workload.batch}×{workload.context}"
    model, model_bytes = _with_peak_bytes(lambda: decoding.new_model(workload.config, device), device)
    # The data is one batch, so that a peer can take the same first step.
    rows, rivals = _tokens(workload.config, workload.batch, workload.context + 1), {}
    if with_peers and pytorch.torch(device):
        from workbench.bench._peers.llama import TorchTrainer

        # Our trainer looks for changes to weights that have been handed out, so the peers read a copy's.
        rivals = {peer: TorchTrainer(copy.deepcopy(model), rows, compiled=peer == COMPILED) for peer in workload.bars}
        if device.is_gpu:
            pytorch.torch(device).cuda.empty_cache()

    def start() -> tuple[lm.Trainer, Any]:
        trainer = lm.Trainer(model, rows, batch=workload.batch, context=workload.context, validation=0)
        return trainer, trainer.run(1).iloc[0]

    (trainer, first), trainer_bytes = _with_peak_bytes(start, device)
    require(abs(first.loss - math.log(workload.config.vocab_size)) < 1, f"{name}: the first loss is {first.loss}")
    require(trainer.run(3)["loss"].iloc[-1] < first.loss, f"{name}: the loss does not fall")
    for rival in rivals.values():
        agrees = np.allclose(rival.first, (first.loss, first.gradient_norm), rtol=0.02 if device.is_gpu else 1e-3)
        require(agrees, f"{name}: loss and gradient norm are {first.loss, first.gradient_norm}, not {rival.first}")

    # Each call waits for its steps, so the host's share counts too.
    runs = {"ours": trainer.run, **{peer: rival.run for peer, rival in rivals.items()}}
    calls = {who: functools.partial(run, workload.steps) for who, run in runs.items()}
    timings = launch.measure_interleaved(calls, repeats=_REPEATS, warmup=0, device=device, clock="host")
    step = functools.partial(timed, f"training step, {name}", "ms", per=workload.steps)
    for peer in rivals:
        note = _MATCHED if peer == COMPILED else ""
        yield step({who: timings[who] for who in ("ours", peer)}, bar=workload.bars[peer], note=note)
    if not rivals:
        yield step(timings, **h200_target(device, workload.target_ms))
    if device.is_gpu:
        limit = (COMPILED, rivals[COMPILED].peak_bytes / 1e9, 1.0) if rivals else ()
        yield Result(f"peak memory, {name}", (model_bytes + trainer_bytes) / 1e9, "GB", "lower", None, *limit)


def small_training(device: Device) -> Iterator[Result]:
    return _training(SMALL if device.is_gpu else SMALL_ON_CPU, device, with_peers=True)


def large_training(workload: Workload, device: Device, *, with_peers: bool) -> Iterator[Result]:
    """Only on a GPU. Compiling the peer takes a minute the first time, so it has a case of its own."""
    if not device.is_gpu or (with_peers and not pytorch.torch(device)):
        return
    # PyTorch needs its memory twice while it records its graph.
    if workload.gigabytes * (2.5 if with_peers else 1.1) * 1e9 > device.memory_bytes:
        if workload is not MEDIUM:
            return
        workload = workload._replace(batch=2, target_ms=None)
    yield from _training(workload, device, with_peers=with_peers)


def logits(device: Device) -> Iterator[Result]:
    workload, length = (MEDIUM, _LOGITS_TOKENS) if device.is_gpu else (SMALL, SMALL.context)
    model, ids = decoding.new_model(workload.config, device), _tokens(workload.config, length)
    loss = float(tensor.to_numpy(tensor.cross_entropy(model.logits(ids)[:-1], tensor.array(ids[1:], device=device))))
    require(abs(loss - model.gradients(ids)[0]) < 0.01, f"the loss of the logits, {loss}, is not that of training")
    # The length changes from call to call, as a user's does.
    lengths = itertools.cycle(range(length, length - 8, -1))
    timing = launch.measure(
        lambda: launch.synchronize(model.logits(ids[: next(lengths)])), warmup=8, device=device, clock="host"
    )
    name = f"model.logits, {workload.name} model, {length:,} tokens"
    yield timed(name, "ms", {"ours": timing}, **h200_target(device, _LOGITS_TARGET_MS))


CASES: dict[str, Callable[[Device], Iterator[Result]]] = {
    "train_small": small_training,
    "train_135m": functools.partial(large_training, MEDIUM, with_peers=False),
    "train_1b": functools.partial(large_training, LARGE, with_peers=False),
    "train_qwen3": functools.partial(large_training, QWEN, with_peers=False),
    "peer_135m": functools.partial(large_training, MEDIUM, with_peers=True),
    "peer_1b": functools.partial(large_training, LARGE, with_peers=True),
    "logits": logits,
    **decoding.CASES,
    **cpu_decoding.CASES,
    **accelerate.CASES,
    **waiting.CASES,
}
