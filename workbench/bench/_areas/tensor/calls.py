"""What a call costs when the arrays are so small that the host is all that counts. Nothing here uses a graph."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench.bench._areas.tensor.harness import ends, require_close
from workbench.bench._peers import liger, pytorch
from workbench.bench._results import Result, require
from workbench.device import Device

ROWS, WIDTH, EPS = 32, 512, 1e-5
# The most of the peer's time that a call may take.
EAGER_TIMES, LIGER_TIMES = 3.0, 1.03


def _arrays(device: Device, *shapes: tuple[int, ...]) -> list[Any]:
    random, dtype = np.random.default_rng(0), "bfloat16" if device.is_gpu else "float32"
    return [tensor.array(random.standard_normal(shape), dtype, device) for shape in shapes]


def _compare(
    name: str, calls: dict[str, Callable[[], Any]], times: dict[str, float], device: Device
) -> Iterator[Result]:
    timings = launch.measure_interleaved(calls, device=device, clock="host")
    ours = timings.pop("ours")
    row = functools.partial(Result, name, ours.median_s * 1e6, "µs", "lower", ours.spread_s * 1e6)
    for peer, timing in timings.items():
        yield row(peer, timing.median_s * 1e6, 1 / times[peer] if device.is_gpu and peer in times else None)
    if not timings:
        yield row()


def small_arrays(device: Device) -> Iterator[Result]:
    """Both sides allocate their result."""
    x, weight, matrix = _arrays(device, (ROWS, WIDTH), (WIDTH,), (WIDTH, WIDTH))
    rows, gains, columns = ends(x), *(tensor.to_numpy(each).astype(np.float64) for each in (weight, matrix))
    ours = {
        "rmsnorm": (
            lambda: tensor.rmsnorm(x, weight, EPS),
            rows / np.sqrt((rows**2).mean(-1, keepdims=True) + EPS) * gains,
        ),
        "silu": (lambda: tensor.silu(x), rows / (1 + np.exp(-rows))),
        "gemm": (lambda: tensor.gemm(x, matrix), rows @ columns.T),
        "softmax": (lambda: tensor.softmax(x), np.exp(rows) / np.exp(rows).sum(-1, keepdims=True)),
    }
    theirs = _eager_calls(x, weight, matrix) if pytorch.torch(device) else {}
    for name, (call, wanted) in ours.items():
        require_close(name, call(), wanted)
        calls = {"ours": call} | ({"PyTorch eager": theirs[name]} if theirs else {})
        yield from _compare(f"a call of {name}, {ROWS}×{WIDTH}", calls, {"PyTorch eager": EAGER_TIMES}, device)


def _eager_calls(*arrays: Any) -> dict[str, Callable[[], Any]]:
    functional = importlib.import_module("torch.nn.functional")
    x, weight, matrix = map(pytorch.as_torch, arrays)
    return {
        "rmsnorm": lambda: functional.rms_norm(x, (WIDTH,), weight, EPS),
        "silu": lambda: functional.silu(x),
        "gemm": lambda: functional.linear(x, matrix),
        "softmax": lambda: functional.softmax(x, -1),
    }


def from_pytorch(device: Device) -> Iterator[Result]:
    """RMSNorm's forward and backward passes through autograd."""
    torch = pytorch.torch(device)
    if torch is None:
        return
    fused = importlib.import_module("workbench.tensor.torch")
    tensors = [pytorch.as_torch(each) for each in _arrays(device, (ROWS, WIDTH), (WIDTH,), (ROWS, WIDTH))]
    forms = {
        "ours": lambda x, weight: fused.rmsnorm(x, weight, EPS),
        "PyTorch eager": lambda x, weight: torch.nn.functional.rms_norm(x, (WIDTH,), weight, EPS),
        "Liger": liger.rmsnorm(device, EPS),
    }
    calls = {name: liger.both_passes(form, *tensors) for name, form in forms.items() if form}
    for ours, theirs in zip(calls["ours"](), calls["PyTorch eager"](), strict=True):
        require((ours - theirs).norm() <= 1e-2 * theirs.norm(), "RMSNorm's gradients differ from PyTorch's")
    yield from _compare(f"RMSNorm and its backward from PyTorch, {ROWS}×{WIDTH}", calls, {"Liger": LIGER_TIMES}, device)
