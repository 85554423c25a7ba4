"""Each operation beside its PyTorch reference, so that one test can put a rule to all of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from tests.tensor.reference import assert_close, exact, normal
from workbench import tensor
from workbench.tensor import add_rmsnorm, packed_swiglu, packed_swiglu_backward

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Case(NamedTuple):
    # A letter an input: activations x, gradients g, a weight w, targets t, a number a row r, packed halves p, and the
    # outputs of softmax s and of log-softmax l.
    takes: str
    ours: Callable
    reference: Callable
    a: float = 1e-5


def gradient(forward, wanted=None):
    """(dy, *inputs) -> the gradients of the float inputs, or of the first `wanted`."""

    def backward(dy, *inputs):
        floats = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        return torch.autograd.grad(forward(*inputs), floats[:wanted], dy)

    return backward


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


def layer_norm(x, w, b):
    return (x - x.mean(-1, True)) * ((x - x.mean(-1, True)).square().mean(-1, True) + 1e-5).rsqrt() * w + b


def losses(x, t):
    return F.cross_entropy(x.reshape(-1, x.shape[-1]), t.reshape(-1), reduction="none").reshape(t.shape)


def _packed(p):
    return F.silu(p[..., : p.shape[-1] // 2]) * p[..., p.shape[-1] // 2 :]


def _residual_gradients(dy, x, w, residual):
    dx, dw = gradient(rms_norm)(dy, x, w)
    return dx + residual, dw


CASES = {
    "add": Case("xx", tensor.add, torch.add),
    "multiply": Case("xx", tensor.multiply, torch.mul),
    "scale": Case("x", lambda x, **k: tensor.scale(x, -0.3, **k), lambda x: x * -0.3),
    "silu": Case("x", tensor.silu, F.silu),
    "silu_backward": Case("gx", tensor.silu_backward, gradient(F.silu)),
    "swiglu": Case("xx", tensor.swiglu, lambda x, u: F.silu(x) * u),
    "swiglu_backward": Case("gxx", tensor.swiglu_backward, gradient(lambda x, u: F.silu(x) * u)),
    "packed_swiglu": Case("p", packed_swiglu, _packed),
    "packed_swiglu_backward": Case("gp", packed_swiglu_backward, gradient(_packed)),
    "rmsnorm": Case("xw", tensor.rmsnorm, rms_norm),
    "add_rmsnorm": Case("xxw", add_rmsnorm, lambda x, branch, w: (x + branch, None)),
    "rmsnorm_backward": Case("gxw", tensor.rmsnorm_backward, gradient(rms_norm)),
    "rmsnorm_backward_with_residual": Case(
        "gxwg", lambda dy, x, w, r, **k: tensor.rmsnorm_backward(dy, x, w, residual=r, **k), _residual_gradients
    ),
    "layernorm": Case("xww", tensor.layernorm, layer_norm),
    "layernorm_backward": Case("gxww", tensor.layernorm.backward, gradient(layer_norm), a=1e-4),
    "softmax": Case("x", tensor.softmax, lambda x: x.softmax(-1), a=1e-9),
    "log_softmax": Case("x", tensor.log_softmax, lambda x: x.log_softmax(-1)),
    "softmax_backward": Case("gs", tensor.softmax_backward, lambda dy, p: p * (dy - (dy * p).sum(-1, True))),
    "log_softmax_backward": Case("gl", tensor.log_softmax_backward, lambda dy, y: dy - y.exp() * dy.sum(-1, True)),
    "cross_entropy": Case("xt", lambda x, t, **k: tensor.cross_entropy(x, t, reduction="none", **k), losses),
    "cross_entropy_backward": Case(
        "rxt", lambda d, x, t, **k: tensor.cross_entropy_backward(d, x, t, reduction="none", **k), gradient(losses)
    ),
}
ROW_CASES = [name for name in CASES if "norm" in name or "softmax" in name or "entropy" in name]


def inputs(name, shape, dtype, device):
    def make(kind, seed):
        if kind == "t":
            return tensor.array(np.random.default_rng(seed).integers(0, shape[-1], shape[:-1]), device=device)
        if kind in "sl":
            x = exact(normal(shape, dtype, "cpu", scale=8, seed=seed))
            return tensor.array((x.softmax(-1) if kind == "s" else x.log_softmax(-1)).numpy(), dtype, device)
        extents = {"w": shape[-1:], "r": shape[:-1], "p": (*shape[:-1], 2 * shape[-1])}.get(kind, shape)
        return normal(extents, "float32" if kind == "r" else dtype, device, scale=8 if kind in "xp" else 1, seed=seed)

    return [make(kind, seed) for seed, kind in enumerate(CASES[name].takes)]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def run(name, arguments, **keywords):
    return as_tuple(CASES[name].ours(*arguments, **keywords))


def check(name, arguments):
    """Run an operation, compare it with PyTorch in float64, and return its results."""
    results = run(name, arguments)
    copies = [exact(each).long() if each.dtype.kind == "i" else exact(each) for each in arguments]
    for got, wanted in zip(results, as_tuple(CASES[name].reference(*copies)), strict=True):
        # The norm of a sum is that of the rounded sum.
        assert_close(got, rms_norm(exact(results[0]), copies[2]) if wanted is None else wanted, a=CASES[name].a)
    return results


def assert_same_bits(got, wanted):
    for first, second in zip(as_tuple(got), as_tuple(wanted), strict=True):
        first, second = tensor.to_numpy(first), tensor.to_numpy(second)
        assert (first.shape, first.dtype) == (second.shape, second.dtype)
        assert first.tobytes() == second.tobytes()


def shifted(x, device):
    """A copy that starts one element past a 16-byte boundary."""
    values = tensor.to_numpy(x)
    return tensor.array(np.append(np.zeros(1, values.dtype), values), device=device)[1:].reshape(x.shape)


def sliced(x, device):
    """A copy with a gap after each element."""
    return tensor.array(np.stack([tensor.to_numpy(x)] * 2, -1), device=device)[..., 0]


def transposed(x, device):
    """A copy in column-major order."""
    return tensor.array(tensor.to_numpy(x).T, device=device).T


def reversed_rows(x, device):
    """A copy with a negative stride."""
    return tensor.array(tensor.to_numpy(x)[::-1], device=device)[::-1]


def second_half(x, device):
    """A copy that is half of each row of a wider array."""
    return tensor.array(np.concatenate([tensor.to_numpy(x)] * 2, -1), device=device)[..., x.shape[-1] :]


LAYOUTS = [shifted, sliced, transposed, reversed_rows, second_half]
