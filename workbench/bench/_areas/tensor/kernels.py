"""The operations on large arrays, beside a plain copy of as many bytes and beside PyTorch if it is installed."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import tensor
from workbench.bench._areas.tensor.harness import Bench, ends, require_close
from workbench.bench._peers import liger, pytorch
from workbench.bench._results import NO_SLOWER, Result, require

WIDTH, OTHER_WIDTHS, WIDEST = 4096, (384, 4097, 16384), 131072
GPU_LOGITS, CPU_LOGITS = (8192, 49152), (64, 49152)
GPU_GEMM, CPU_GEMM = 8192, 512
TRAINING_SHAPES = (32768, 4096), (16384, 576), (8192, 16384), (30000, 4097)
CPU_ROWS_DIVISOR = 64
# Shares of a copy's speed, and for cross-entropy a multiple of the best peer's.
COPY_BAR, WIDEST_COPY_BAR, FORMULA_BAR, TRAINING_BAR, CROSS_ENTROPY_BAR = 0.9, 0.75, 0.93, 0.7, 2.0
EPS, LR = 1e-5, 1e-3


def _softmax(x: np.ndarray) -> Any:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _inverse_rms(x: np.ndarray) -> Any:
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def _over_widths(bench: Bench, name: str, ours: Any, exact: Any, theirs: Any) -> Iterator[Result]:
    """Each of the three functions takes rows and a weight."""
    for width in WIDTH, *OTHER_WIDTHS, WIDEST:
        x, y = (bench.normal(bench.elements // width, width) for _ in range(2))
        weight = bench.normal(width)
        call = functools.partial(ours, x, weight, y)
        require_close(name, call(), exact(ends(x), tensor.to_numpy(weight).astype(np.float64)))
        label = f"{name}, {len(x)}×{width} {bench.type_name}"
        if width == WIDTH:
            yield from bench.compare(label, call, 2 * x.nbytes, COPY_BAR, bench.peers_of(theirs, x, weight), NO_SLOWER)
        else:
            bar = WIDEST_COPY_BAR if (name, width) == ("softmax", WIDEST) else None
            yield from bench.compare(label, call, 2 * x.nbytes, bar)


def rmsnorm(bench: Bench) -> Iterator[Result]:
    return _over_widths(
        bench,
        "RMSNorm",
        ours=lambda x, weight, y: tensor.rmsnorm(x, weight, EPS, out=y),
        exact=lambda x, weight: x * _inverse_rms(x) * weight,
        theirs=lambda x, weight: bench.torch.nn.functional.rms_norm(x, weight.shape, weight, EPS),
    )


def softmax(bench: Bench) -> Iterator[Result]:
    return _over_widths(
        bench,
        "softmax",
        ours=lambda x, _, y: tensor.softmax(x, out=y),
        exact=lambda x, _: _softmax(x),
        theirs=lambda x, _: x.softmax(-1),
    )


def relu2(x: float) -> float:
    return max(x, 0) * max(x, 0)


def gelu(x: float) -> float:
    return 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def elementwise(bench: Bench) -> Iterator[Result]:
    x, y = (bench.normal(bench.elements // WIDTH, WIDTH) for _ in range(2))
    size, rows = f"{len(x)}×{WIDTH} {bench.type_name}", ends(x)
    ours = functools.partial(tensor.silu, x, out=y)
    require_close("SiLU", ours(), rows / (1 + np.exp(-rows)))
    others = bench.peers_of(lambda x: bench.torch.nn.functional.silu(x), x)
    yield from bench.compare(f"SiLU, {size}", ours, 2 * x.nbytes, COPY_BAR, others, NO_SLOWER, NO_SLOWER)
    for name, formula in ("squared ReLU", relu2), ("GELU with tanh", gelu):
        ours = functools.partial(tensor.elementwise(formula), x, out=y)
        require_close(name, ours(), np.vectorize(formula, otypes=[float])(rows))
        yield from bench.compare(f"a user's {name}, {size}", ours, 2 * x.nbytes, FORMULA_BAR)


def rmsnorm_training(bench: Bench) -> Iterator[Result]:
    """Both passes, which together move five arrays."""
    for rows, width in TRAINING_SHAPES:
        count = rows if bench.device.is_gpu else rows // CPU_ROWS_DIVISOR
        x, dy, y, dx = (bench.normal(count, width) for _ in range(4))
        weight = bench.normal(width)
        ours = functools.partial(_both_passes, x, weight, dy, y, dx)
        ours()
        require_close("RMSNorm's gradient", dx, _rmsnorm_gradient(ends(dy), ends(x), weight))
        others = {}
        if bench.torch and (theirs := liger.rmsnorm(bench.device, EPS)):
            others["Liger"] = liger.both_passes(theirs, *map(pytorch.as_torch, (x, weight, dy)))
        label = f"RMSNorm and its backward, {count}×{width} {bench.type_name}"
        yield from bench.compare(label, ours, 5 * x.nbytes, TRAINING_BAR, others, NO_SLOWER)


def _both_passes(x: Any, weight: Any, dy: Any, y: Any, dx: Any) -> None:
    tensor.rmsnorm(x, weight, EPS, out=y)
    tensor.rmsnorm_backward(dy, x, weight, EPS, out=(dx, None))


def _rmsnorm_gradient(dy: np.ndarray, x: np.ndarray, weight: Any) -> Any:
    c, g = _inverse_rms(x), dy * tensor.to_numpy(weight).astype(np.float64)
    return c * (g - x * c * (g * x * c).mean(-1, keepdims=True))


def backward(bench: Bench) -> Iterator[Result]:
    dy, x, u, dx, du = (bench.normal(bench.elements // WIDTH, WIDTH) for _ in range(5))
    weight, p = bench.normal(WIDTH), tensor.softmax(x)
    dys, xs, us, ps = map(ends, (dy, x, u, p))
    s = 1 / (1 + np.exp(-xs))
    cases: dict[str, tuple[Callable[[], Any], int, np.ndarray]] = {
        "RMSNorm": (
            lambda: tensor.rmsnorm_backward(dy, x, weight, EPS, out=(dx, None)),
            3,
            _rmsnorm_gradient(dys, xs, weight),
        ),
        "softmax": (lambda: tensor.softmax_backward(dy, p, out=dx), 3, ps * (dys - (dys * ps).sum(-1, keepdims=True))),
        "SwiGLU": (lambda: tensor.swiglu_backward(dy, x, u, out=(dx, du)), 5, dys * us * s * (1 + xs * (1 - s))),
    }
    for name, (ours, arrays, wanted) in cases.items():
        ours()
        require_close(f"{name}'s gradient", dx, wanted)
        yield from bench.compare(f"{name} backward, {len(x)}×{WIDTH} {bench.type_name}", ours, arrays * x.nbytes)


def cross_entropy(bench: Bench) -> Iterator[Result]:
    rows, width = GPU_LOGITS if bench.device.is_gpu else CPU_LOGITS
    logits, ids = bench.normal(rows, width), np.random.default_rng(0).integers(0, width, rows)
    targets, ours = tensor.array(ids, "int64", bench.device), tensor.array(logits, device=bench.device)
    fused = functools.partial(tensor.fused_cross_entropy, ours, targets, check=False)
    loss = float(tensor.to_numpy(fused()))
    gradient = _softmax(ends(logits))
    gradient[[0, 1], ids[[0, -1]]] -= 1
    require_close("cross-entropy's gradient", ours, gradient / rows)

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


def adamw(bench: Bench) -> Iterator[Result]:
    shape = bench.elements // WIDTH, WIDTH
    param, grad = (bench.normal(*shape, dtype="float32") for _ in range(2))
    m, v = (tensor.zeros(shape, device=bench.device) for _ in range(2))
    step = functools.partial(tensor.adamw_step, param, grad, m, v, step=1, lr=LR)
    before, g = ends(param), ends(grad)
    step()
    require_close("AdamW", param, before * (1 - LR * 0.01) - LR * g / (np.abs(g) + 1e-8))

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
    label = f"AdamW, {param.size:,} f32"
    yield from bench.compare(label, step, 7 * param.nbytes, COPY_BAR, others, NO_SLOWER, NO_SLOWER)


def gemm(bench: Bench) -> Iterator[Result]:
    size = GPU_GEMM if bench.device.is_gpu else CPU_GEMM
    a, b, c = (bench.normal(size, size) for _ in range(3))
    product = functools.partial(tensor.gemm, a, b, out=c)
    require_close("GEMM", product()[:, :64], ends(a) @ tensor.to_numpy(b[:64]).astype(np.float64).T)
    others = (
        {"PyTorch eager": functools.partial(bench.torch.mm, *map(pytorch.as_torch, (a, b.T)))} if bench.torch else {}
    )
    yield from bench.compare(f"GEMM, {size}³ {bench.type_name}", product, 0, None, others)  # type: ignore[arg-type]
