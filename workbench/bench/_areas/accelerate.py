"""Training a model of transformers with `accelerate`, beside Liger and torch.compile. Only on a GPU.

The cases named `peer_...` run the peers too, whose compiling takes a minute. The others are judged on an H200 by the
peers' recorded figures.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench import launch
from workbench.bench._peers import liger, pytorch
from workbench.bench._results import NO_SLOWER, Result, h200_target, require, timed
from workbench.device import Device

OURS, LIGER, COMPILED = "ours", "Liger", "torch.compile"
BATCH, CONTEXT = 4, 4096
LOSS_SHAPE = 16384, 2048, 128256  # rows, width and vocabulary
_BAR, _AGREEMENT, _LEAST_BYTES = 1.05, 0.02, 70e9
_REPEATS, _STEPS = 3, 6
_LOSS_MS, _LOSS_GB = 42.4, 2.5
_FIELDS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"


class Shape(NamedTuple):
    name: str
    family: str
    sizes: tuple[int, ...]  # by _FIELDS
    compiled_ms: float
    liger_gb: float

    @property
    def settings(self) -> dict[str, Any]:
        return dict(zip(_FIELDS, self.sizes, strict=True), num_key_value_heads=8, tie_word_embeddings=True)


QWEN = Shape("Qwen3 0.6B", "qwen3", (151936, 1024, 3072, 28, 16, 128), 184, 24.9)
LLAMA = Shape("Llama 3.2 1B", "llama", (128256, 2048, 8192, 16, 32, 64), 253, 28.3)


def _torch_for(device: Device) -> Any:
    return pytorch.torch(device) if device.is_gpu and device.memory_bytes >= _LEAST_BYTES else None


def _contenders(with_peers: bool) -> list[str]:
    return [OURS, COMPILED, *[LIGER] * bool(importlib.util.find_spec("liger_kernel"))] if with_peers else [OURS]


def _plain_loss(hidden: Any, weight: Any, targets: Any) -> Any:
    return importlib.import_module("torch").nn.functional.cross_entropy((hidden @ weight.T).float(), targets)


def _with_peak(torch: Any, device: Device, call: Callable[[], Any]) -> tuple[Any, float]:
    """What `call` returns, and the most gigabytes that it added to PyTorch's at once."""
    before = torch.cuda.memory_allocated(device.index)
    torch.cuda.reset_peak_memory_stats(device.index)
    return call(), (torch.cuda.max_memory_allocated(device.index) - before) / 1e9


def _loss_and_norm(torch: Any, model: Any, loss: Any) -> tuple[float, float]:
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad.float() for each in model.parameters()])
    model.zero_grad()
    return loss.item(), norm.item()


def start_training(torch: Any, shape: Shape, who: str, device: Device) -> tuple[Callable[[], None], Any]:
    """A call that takes a step, and the first loss and gradient norm. Every model starts from the same seed."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(shape.family, **shape.settings, use_cache=False)
    torch.manual_seed(0)
    with torch.device(device.name):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, (BATCH, CONTEXT))

    def loss(ids: Any = ids) -> Any:
        return model(ids, labels=ids).loss

    chosen: Callable[[], Any] = loss
    if who == OURS:
        wanted = _loss_and_norm(torch, model, loss(ids[:1]))
        importlib.import_module("workbench.tensor.torch").accelerate(model)
        got = _loss_and_norm(torch, model, loss(ids[:1]))
        require(np.allclose(got, wanted, rtol=_AGREEMENT), f"loss and gradient norm are {got}, not {wanted}")
    elif who == LIGER:
        chosen = liger.put_into(model, loss)
    else:
        for layer in model.model.layers:
            layer.compile()
        compiled, targets = torch.compile(_plain_loss), torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)

        def chosen() -> Any:
            return compiled(model.model(ids).last_hidden_state.flatten(0, 1), model.lm_head.weight, targets.flatten())

    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        chosen().backward()
        optimizer.step()
        optimizer.zero_grad()

    first = _loss_and_norm(torch, model, chosen())
    step()
    return step, first


def _timings(torch: Any, device: Device, calls: Mapping[str, Callable[[], Any]], count: int) -> dict[str, Any]:
    """Of `count` calls in a row, so that the host runs ahead of the GPU as it does in training."""

    def several(call: Callable[[], Any]) -> None:
        for _ in range(count):
            call()
        torch.cuda.synchronize(device.index)

    runs = {who: functools.partial(several, call) for who, call in calls.items()}
    return launch.measure_interleaved(runs, repeats=_REPEATS, warmup=0, device=device, clock="host")


def training(shape: Shape, device: Device, *, with_peers: bool) -> Iterator[Result]:
    if not (torch := _torch_for(device)):
        return
    name, steps, firsts, peaks = f"{shape.name}'s shape, batch {BATCH}×{CONTEXT}", {}, {}, {}
    for who in _contenders(with_peers):
        before = torch.cuda.memory_allocated(device.index)
        steps[who], firsts[who] = start_training(torch, shape, who, device)
        held = (torch.cuda.memory_allocated(device.index) - before) / 1e9
        peaks[who] = held + _with_peak(torch, device, steps[who])[1]
        require(np.allclose(firsts[OURS], firsts[who], rtol=_AGREEMENT), f"losses and gradient norms differ: {firsts}")
    timings = _timings(torch, device, steps, _STEPS)
    step = functools.partial(timed, f"accelerate, training step, {name}", "ms", per=_STEPS)
    for peer in list(steps)[1:]:
        yield step({who: timings[who] for who in (OURS, peer)}, bar=_BAR if peer == COMPILED else None)
    if not with_peers:
        yield step(timings, **h200_target(device, shape.compiled_ms / _BAR))
    limit = {"baseline_name": LIGER, "baseline": peaks[LIGER], "bar": 1.0} if LIGER in peaks else {}
    yield Result(
        f"accelerate, peak memory, {name}", peaks[OURS], "GB", **(limit or h200_target(device, shape.liger_gb))
    )


def loss(device: Device, *, with_peers: bool) -> Iterator[Result]:
    if not (torch := _torch_for(device)):
        return
    rows, width, vocabulary = LOSS_SHAPE
    torch.manual_seed(0)
    with torch.device(device.name):
        hidden = torch.randn(rows, width, dtype=torch.bfloat16).requires_grad_()
        weight = (torch.randn(vocabulary, width, dtype=torch.bfloat16) / width**0.5).requires_grad_()
        targets = torch.randint(vocabulary, (rows,))

    def both_passes(function: Callable[..., Any]) -> list[Any]:
        value = function(hidden, weight, targets)
        return [value.detach(), *torch.autograd.grad(value, (hidden, weight))]

    makers = {
        OURS: lambda: importlib.import_module("workbench.tensor.torch").linear_cross_entropy,
        COMPILED: lambda: torch.compile(_plain_loss),
        LIGER: liger.linear_cross_entropy,
    }
    calls = {who: functools.partial(both_passes, makers[who]()) for who in _contenders(with_peers)}
    wanted, peaks = both_passes(_plain_loss), {}
    for who, call in calls.items():
        results, peaks[who] = _with_peak(torch, device, call)
        error = max(((a - b).float().norm() / b.float().norm()).item() for a, b in zip(results, wanted, strict=True))
        require(error < _AGREEMENT, f"the loss or a gradient of {who} is off by {error:.2g} of its norm")
    timings, name = _timings(torch, device, calls, _STEPS), f"linear_cross_entropy, {rows}×{width}×{vocabulary}"
    both = functools.partial(timed, f"{name}, both passes", "ms", per=_STEPS)
    for peer in list(calls)[1:]:
        timing, bar = {who: timings[who] for who in (OURS, peer)}, NO_SLOWER if peer == COMPILED else None
        yield both(timing, bar=bar, note=f"{peer} takes {peaks[peer]:.1f} GB")
    if not with_peers:
        yield both(timings, **h200_target(device, _LOSS_MS))
    yield Result(f"{name}, peak memory", peaks[OURS], "GB", baseline_name="target", baseline=_LOSS_GB, bar=1.0)


_OURS: dict[str, Callable[..., Iterator[Result]]] = {
    "qwen3": functools.partial(training, QWEN),
    "llama": functools.partial(training, LLAMA),
    "loss": loss,
}
CASES: dict[str, Callable[[Device], Iterator[Result]]] = {
    f"{prefix}accelerate_{name}": functools.partial(case, with_peers=bool(prefix))
    for prefix in ("", "peer_")
    for name, case in _OURS.items()
}
