"""Users' formulas: row formulas beside `torch.compile`, derived derivatives beside written ones, and an edit's wait."""

import functools
import math
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench import tensor
from workbench.bench._areas.tensor.harness import Bench, ends, require_close
from workbench.bench._areas.tensor.kernels import CPU_ROWS_DIVISOR, EPS, WIDTH, gelu, relu2
from workbench.bench._peers import pytorch
from workbench.bench._results import NO_SLOWER, Result

LAYERNORM_SHAPES = (32768, 4096), (131072, 768), (8192, 16384)
SOFTMAX_SHAPE, KL_SHAPE = (32768, 4096), (8192, 49152)
COMPILE_BAR, EDIT_TARGET_S = 1.15, 3.0


def _softmax_plus_one(x: Any) -> Any:
    return np.exp(x) / (1 + np.exp(x).sum())


def _log_softmax(x: Any) -> Any:
    shifted = x - x.max()
    return shifted - np.log(np.exp(shifted).sum())


def _kl_divergence(a: Any, b: Any) -> Any:
    return (np.exp(_log_softmax(a)) * (_log_softmax(a) - _log_softmax(b))).sum()


def layernorm(bench: Bench) -> Iterator[Result]:
    def theirs(x: Any, weight: Any, bias: Any) -> Any:
        return bench.torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPS)

    def gradient(dy: Any, x: Any, weight: Any, bias: Any) -> Any:
        g, scale = dy * weight, 1 / np.sqrt(x.var() + EPS)
        normed = (x - x.mean()) * scale
        return scale * (g - g.mean() - normed * (g * normed).mean())

    for shape in LAYERNORM_SHAPES:
        arguments = _rows(bench, shape), bench.normal(shape[1]), bench.normal(shape[1])
        yield from _both_passes(bench, "LayerNorm", tensor.layernorm, arguments, [0, 1, 2], gradient, theirs)


def row_formulas(bench: Bench) -> Iterator[Result]:
    def their_softmax(x: Any) -> Any:
        e = x.float().exp()
        return (e / (1 + e.sum(-1, keepdim=True))).to(x.dtype)

    def softmax_gradient(dy: Any, x: Any) -> Any:
        return _softmax_plus_one(x) * (dy - dy @ _softmax_plus_one(x))

    def their_kl(a: Any, b: Any) -> Any:
        log_p, log_q = a.float().log_softmax(-1), b.float().log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    def kl_gradient(dy: Any, a: Any, b: Any) -> Any:
        return dy * (np.exp(_log_softmax(b)) - np.exp(_log_softmax(a)))

    softmax, x = tensor.rowwise(_softmax_plus_one), _rows(bench, SOFTMAX_SHAPE)
    yield from _both_passes(bench, "softmax plus one", softmax, (x,), [0], softmax_gradient, their_softmax)
    kl, logits = tensor.rowwise(_kl_divergence), (_rows(bench, KL_SHAPE), _rows(bench, KL_SHAPE))
    yield from _both_passes(bench, "KL divergence", kl, logits, [1], kl_gradient, their_kl)


def _rows(bench: Bench, shape: tuple[int, int]) -> Any:
    return bench.normal(shape[0] if bench.device.is_gpu else shape[0] // CPU_ROWS_DIVISOR, shape[1])


def _both_passes(
    bench: Bench,
    name: str,
    operation: tensor.Rowwise,
    arguments: tuple[Any, ...],
    wrt: list[int],
    gradient: Callable[..., Any],
    theirs: Callable[..., Any],
) -> Iterator[Result]:
    """Together they move five arrays of rows. `gradient` gives the first of the gradients for one row, in NumPy."""
    x, y = arguments[0], operation(*arguments)
    dy, out = bench.normal(*y.shape, dtype=y.dtype.name), [bench.normal(*x.shape), *[None] * (len(wrt) - 1)]

    def ours() -> None:
        operation(*arguments, out=y)
        operation.backward(dy, *arguments, wrt=wrt, out=tuple(out) if len(wrt) > 1 else out[0])

    ours()
    rows = [ends(each) if each.ndim == 2 else [tensor.to_numpy(each).astype(np.float64)] * 2 for each in arguments]
    require_close(name, y, np.stack([operation.formula(*each) for each in zip(*rows, strict=True)]))
    require_close(f"{name}'s gradient", out[0], np.stack([gradient(*e) for e in zip(ends(dy), *rows, strict=True)]))

    def their_passes(forward: Any, leaves: list[Any], dy: Any) -> Any:
        return bench.torch.autograd.grad(forward(), leaves, dy)

    others: dict[str, Callable[[], Any]] = {}
    for peer, forward in bench.peers_of(theirs, *arguments).items():
        leaves = [forward.args[each].requires_grad_() for each in wrt]  # type: ignore[attr-defined]
        others[peer] = functools.partial(their_passes, forward, leaves, pytorch.as_torch(dy))
    label = f"{name} and its backward, {len(x)}×{x.shape[1]} {bench.type_name}"
    yield from bench.compare(label, ours, 5 * x.nbytes, None, others, COMPILE_BAR)


def _gelu_derivative(x: float) -> float:
    t = math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)


def derivatives(bench: Bench) -> Iterator[Result]:
    x, dy, dx = (bench.normal(bench.elements // WIDTH, WIDTH) for _ in range(3))
    for name, formula, derivative in ("squared ReLU", relu2, lambda x: 2 * max(x, 0)), ("GELU", gelu, _gelu_derivative):
        derived, written = (
            functools.partial(tensor.elementwise(formula, derivative=each).backward, dy, x, out=dx)
            for each in (None, derivative)
        )
        require_close(f"{name}'s gradient", derived(), ends(dy) * np.vectorize(derivative, otypes=[float])(ends(x)))
        label = f"the derived derivative of {name}, {len(x)}×{WIDTH} {bench.type_name}"
        yield from bench.against_own(label, derived, "written by hand", written, NO_SLOWER)


def edit(bench: Bench) -> Iterator[Result]:
    """A constant that no cache has seen stands for the edit."""
    x, weight = bench.normal(1024, WIDTH), bench.normal(WIDTH)

    def wait_s() -> float:
        eps, start = 1e-5 * (1 + secrets.randbits(20) / 2**20), time.perf_counter()
        norm = tensor.rowwise(lambda x, weight, bias: (x - x.mean()) / np.sqrt(x.var() + eps) * weight + bias)
        y = norm(x, weight, weight)
        tensor.to_numpy(norm.backward(x, x, weight, weight)[1])
        seconds, weights = time.perf_counter() - start, tensor.to_numpy(weight).astype(np.float64)
        require_close("the edited formula", y, np.stack([norm.formula(row, weights, weights) for row in ends(x)]))
        return seconds

    _, *waits = (wait_s() for _ in range(3))  # the first is no edit, and also compiles the helpers
    name, spread = "an edited row formula, to its result and gradient", max(waits) - min(waits)
    yield Result(name, float(np.median(waits)), "s", "lower", spread, "target", EDIT_TARGET_S, 1.0)
