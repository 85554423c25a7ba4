"""The tensor operations beside a plain copy of as many bytes, and beside PyTorch if it is installed."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import launch, tensor
from workbench._runtime import memory
from workbench.bench._areas import attention
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result, require
from workbench.device import Device
from workbench.launch import measure_interleaved
from workbench.tensor import copy

GPU_ELEMENTS, CPU_ELEMENTS = 1 << 27, 1 << 21
WIDTH, OTHER_WIDTHS, WIDEST = 4096, (384, 4097, 16384), 131072
GPU_LOGITS, CPU_LOGITS = (8192, 49152), (64, 49152)
GPU_GEMM, CPU_GEMM = 8192, 512
COPY_BAR, WIDEST_COPY_BAR, CROSS_ENTROPY_BAR = 0.9, 0.75, 2.0
EPS, LR = 1e-5, 1e-3
_DRAWN = 2_000_003  # random numbers, which larger arrays repeat


def run(device: Device) -> Iterator[Result]:
    bench = _Bench(device)
    for measurements in _forward_passes, _backward_passes, _cross_entropy, _adamw, _gemm:
        yield from measurements(bench)


class _Bench:
    def __init__(self, device: Device) -> None:
        self.device, self.torch = device, pytorch.torch(device)
        self.dtype, self.type_name = ("bfloat16", "bf16") if device.is_gpu else ("float32", "f32")
        self.elements = GPU_ELEMENTS if device.is_gpu else CPU_ELEMENTS
        self._random = np.random.default_rng(0)
        self._source, self._target = self.normal(self.elements), self.normal(self.elements)

    def normal(self, *shape: int, dtype: str | None = None) -> Any:
        made = tensor.zeros(math.prod(shape), dtype or self.dtype, self.device)
        drawn = tensor.array(self._random.standard_normal(min(made.size, _DRAWN), np.float32), made.dtype, self.device)
        for start in range(0, made.size, _DRAWN):
            copy(drawn[: made.size - start], made[start : start + _DRAWN])
        return made.reshape(shape)

    def peers_of(self, function: Callable[..., Any], *arrays: Any) -> dict[str, Callable[[], Any]]:
        """`function` of PyTorch tensors, eager and, on a GPU, compiled."""
        if not self.torch:
            return {}
        forms = {"PyTorch eager": function}
        if self.device.is_gpu:
            forms["torch.compile"] = self.torch.compile(function, dynamic=False)
        return {name: functools.partial(form, *map(pytorch.as_torch, arrays)) for name, form in forms.items()}

    def compare(
        self,
        name: str,
        ours: Callable[[], Any],
        moved_bytes: int,
        copy_bar: float | None = None,
        others: dict[str, Callable[[], Any]] | None = None,
        bar: float | None = None,
    ) -> Iterator[Result]:
        """Against a copy that reads and writes `moved_bytes` in all, and against the fastest of the `others`."""
        calls = {peer: pytorch.graphed(call, self.device) for peer, call in (others or {}).items()}
        calls |= {"ours": self._graphed(ours), "copy": self._graphed(self._copy)}
        timings = measure_interleaved(calls, repeats=9, warmup=1, device=self.device)
        us = {each: timing.median_s * 1e6 for each, timing in timings.items()}
        row = functools.partial(Result, name, us["ours"], "µs", "lower", timings["ours"].spread_s * 1e6)
        if moved_bytes:
            at_copy_speed = us["copy"] * moved_bytes / (2 * self._source.nbytes)
            note = f"{moved_bytes / us['ours'] / 1e3:,.0f} GB/s"
            yield row("copy speed", at_copy_speed, copy_bar if self.device.is_gpu else None, note)
        if others:
            best, *slower = sorted(others, key=us.__getitem__)
            note = ", ".join(f"{each} {us[each]:,.0f}" for each in slower)
            yield row(best, us[best], bar if self.device.is_gpu else None, note)
        elif not moved_bytes:
            yield row()

    def _graphed(self, call: Callable[[], Any]) -> Callable[[], Any]:
        with launch.capture(self.device) as graph:
            call()
        return graph.replay

    def _copy(self) -> None:
        source, target = self._source, self._target
        if self.device.is_gpu:
            queue = functools.partial(target.data.copy_from_device_async, source.data, source.nbytes)
            memory.ordered("copy", queue, reads=[source], writes=[target])
        else:
            copy(source, target)


def _ends(array: Any) -> np.ndarray:
    """The first and the last row, in float64: what the checks look at."""
    return np.stack([tensor.to_numpy(array[row]) for row in (0, -1)]).astype(np.float64)


def _require_close(name: str, got: Any, wanted: np.ndarray) -> None:
    relative = 1e-5 if got.dtype == np.float32 else 8e-3
    bound = relative * np.abs(wanted) + 1e-5 * np.abs(wanted).max()
    require((np.abs(_ends(got) - wanted) <= bound).all(), f"{name} differs from a float64 evaluation")


def _softmax(x: np.ndarray) -> Any:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _inverse_rms(x: np.ndarray) -> Any:
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def _forward_passes(bench: _Bench) -> Iterator[Result]:
    functional = bench.torch and bench.torch.nn.functional
    theirs = {
        "RMSNorm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
        "SiLU": lambda x, _: functional.silu(x),
        "softmax": lambda x, _: x.softmax(-1),
    }
    for width in WIDTH, *OTHER_WIDTHS, WIDEST:
        x, y = (bench.normal(bench.elements // width, width) for _ in range(2))
        weight, ends = bench.normal(width), _ends(x)
        gains = tensor.to_numpy(weight).astype(np.float64)
        cases = {
            "RMSNorm": (functools.partial(tensor.rmsnorm, x, weight, EPS, out=y), ends * _inverse_rms(ends) * gains),
            "softmax": (functools.partial(tensor.softmax, x, out=y), _softmax(ends)),
        }
        if width == WIDTH:
            cases["SiLU"] = functools.partial(tensor.silu, x, out=y), ends / (1 + np.exp(-ends))
        for name, (ours, wanted) in cases.items():
            _require_close(name, ours(), wanted)
            label = f"{name}, {len(x)}×{width} {bench.type_name}"
            if width == WIDTH:
                others = bench.peers_of(theirs[name], x, weight)
                yield from bench.compare(label, ours, 2 * x.nbytes, COPY_BAR, others, NO_SLOWER)
            else:
                bar = WIDEST_COPY_BAR if (name, width) == ("softmax", WIDEST) else None
                yield from bench.compare(label, ours, 2 * x.nbytes, bar)


def _backward_passes(bench: _Bench) -> Iterator[Result]:
    dy, x, u, dx, du = (bench.normal(bench.elements // WIDTH, WIDTH) for _ in range(5))
    weight, p = bench.normal(WIDTH), tensor.softmax(x)
    dys, xs, us, ps = map(_ends, (dy, x, u, p))
    c, g, s = _inverse_rms(xs), dys * tensor.to_numpy(weight).astype(np.float64), 1 / (1 + np.exp(-xs))
    cases: dict[str, tuple[Callable[[], Any], int, np.ndarray]] = {
        "RMSNorm": (
            lambda: tensor.rmsnorm_backward(dy, x, weight, EPS, out=(dx, None)),
            3,
            c * (g - xs * c * (g * xs * c).mean(-1, keepdims=True)),
        ),
        "softmax": (lambda: tensor.softmax_backward(dy, p, out=dx), 3, ps * (dys - (dys * ps).sum(-1, keepdims=True))),
        "SwiGLU": (lambda: tensor.swiglu_backward(dy, x, u, out=(dx, du)), 5, dys * us * s * (1 + xs * (1 - s))),
    }
    for name, (ours, arrays, wanted) in cases.items():
        ours()
        _require_close(f"{name}'s gradient", dx, wanted)
        yield from bench.compare(f"{name} backward, {len(x)}×{WIDTH} {bench.type_name}", ours, arrays * x.nbytes)


def _cross_entropy(bench: _Bench) -> Iterator[Result]:
    rows, width = GPU_LOGITS if bench.device.is_gpu else CPU_LOGITS
    logits, ids = bench.normal(rows, width), np.random.default_rng(0).integers(0, width, rows)
    targets, ours = tensor.array(ids, "int64", bench.device), tensor.array(logits, device=bench.device)
    fused = functools.partial(tensor.fused_cross_entropy, ours, targets, check=False)
    loss = float(tensor.to_numpy(fused()))
    gradient = _softmax(_ends(logits))
    gradient[[0, 1], ids[[0, -1]]] -= 1
    _require_close("cross-entropy's gradient", ours, gradient / rows)

    def their_loss(logits: Any, targets: Any) -> Any:
        return bench.torch.nn.functional.cross_entropy(logits.float(), targets)

    def both_passes(forward: Any) -> Any:
        return bench.torch.autograd.grad(forward(), forward.args[0])

    others = {}
    for name, forward in bench.peers_of(their_loss, logits, targets).items():
        forward.args[0].requires_grad_()  # type: ignore[attr-defined]
        require(math.isclose(forward().item(), loss, rel_tol=1e-5), f"cross-entropy differs from {name}'s")
        others[name] = functools.partial(both_passes, forward)
    label = f"cross-entropy and its backward, {rows}×{width} {bench.type_name}"
    yield from bench.compare(label, fused, 2 * logits.nbytes, None, dict(others), CROSS_ENTROPY_BAR)


def _adamw(bench: _Bench) -> Iterator[Result]:
    shape = bench.elements // WIDTH, WIDTH
    param, grad = (bench.normal(*shape, dtype="float32") for _ in range(2))
    m, v = (tensor.zeros(shape, device=bench.device) for _ in range(2))
    step = functools.partial(tensor.adamw_step, param, grad, m, v, step=1, lr=LR)
    before, g = _ends(param), _ends(grad)
    step()
    _require_close("AdamW", param, before * (1 - LR * 0.01) - LR * g / (np.abs(g) + 1e-8))

    def their_step(w: Any, g: Any, m: Any, v: Any) -> None:
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.001)
        w.mul_(1 - LR * 0.01).sub_(LR / 0.1 * m / ((v / 0.001).sqrt() + 1e-8))

    others = bench.peers_of(their_step, param, grad, m, v)
    if others:
        parameter = pytorch.as_torch(param)
        parameter.grad = pytorch.as_torch(grad)
        others["PyTorch eager"] = bench.torch.optim.AdamW(
            [parameter], LR, fused=True, capturable=bench.device.is_gpu
        ).step
    yield from bench.compare(f"AdamW, {param.size:,} f32", step, 7 * param.nbytes, COPY_BAR, others, NO_SLOWER)


def _gemm(bench: _Bench) -> Iterator[Result]:
    size = GPU_GEMM if bench.device.is_gpu else CPU_GEMM
    a, b, c = (bench.normal(size, size) for _ in range(3))
    product = functools.partial(tensor.gemm, a, b, out=c)
    _require_close("GEMM", product()[:, :64], _ends(a) @ tensor.to_numpy(b[:64]).astype(np.float64).T)
    others = (
        {"PyTorch eager": functools.partial(bench.torch.mm, *map(pytorch.as_torch, (a, b.T)))} if bench.torch else {}
    )
    yield from bench.compare(f"GEMM, {size}³ {bench.type_name}", product, 0, None, others)  # type: ignore[arg-type]


CASES = {"all": run, **attention.CASES}
