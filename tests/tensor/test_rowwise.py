"""Operations that users make with `tensor.rowwise`, against PyTorch in float64."""

import contextlib
import math
import pickle
import random

import cloudpickle
import numpy as np
import pytest

from tests.tensor.cases import F, as_tuple, assert_same_bits, torch
from tests.tensor.reference import assert_close, exact, host, normal
from tests.tensor.test_derivatives import FORMS, random_expression
from workbench import launch, tensor
from workbench.device import simulator_problem

slow = pytest.mark.slow
needs_simulator = pytest.mark.skipif(simulator_problem() is not None, reason=str(simulator_problem()))


@tensor.rowwise
def softmax_plus_one(x):
    e = np.exp(x)
    return e / (1 + e.sum())


def log_softmax(x):
    shifted = x - x.max()
    return shifted - np.log(np.exp(shifted).sum())


@tensor.rowwise
def kl_divergence(a, b):
    log_p = log_softmax(a)
    return np.sum(np.exp(log_p) * (log_p - log_softmax(b)))


@tensor.elementwise
def leaky(x, slope=0.1):
    return x if x > 0 else slope * x


@tensor.rowwise
def everything(x, gate, weight, gain, power=2):
    y = leaky(x * weight + gate, gain) / (1 + np.abs(gate).mean() ** power)
    return np.where(y > y.mean(), y - np.min(x * weight + gate), gain * y) * math.sqrt(2 / len(x))


def their_everything(x, gate, weight, gain):
    z = x * weight + gate
    y = torch.where(z > 0, z, gain * z) / (1 + gate.abs().mean(-1, True) ** 2)
    return torch.where(y > y.mean(-1, True), y - z.amin(-1, True), gain * y) * math.sqrt(2 / x.shape[-1])


# Each operation, its arguments (rows x, a [D] array w, a 0-d array s), and the same in PyTorch.
FORMULAS = {
    "layernorm": (tensor.layernorm, "xww", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "softmax_plus_one": (softmax_plus_one, "x", lambda x: F.pad(x, (0, 1)).softmax(-1)[..., :-1]),
    "kl": (kl_divergence, "xx", lambda a, b: (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1)),
    "everything": (everything, "xxws", their_everything),
}


def arguments_for(takes, shape, dtype, device, small_dtype=None):
    shapes = {"x": (shape, dtype), "w": (shape[-1:], small_dtype or dtype), "s": ((), small_dtype or dtype)}
    return [normal(*shapes[kind], device, seed=seed) for seed, kind in enumerate(takes)]


def check(operation, theirs, arguments, device, scope=None, a=2e-5):
    """Both passes against PyTorch's. Returns their results."""
    leaves = [exact(each, grad=True) for each in arguments]
    wanted = theirs(*leaves)
    with scope or contextlib.nullcontext():
        y = operation(*arguments)
        dy = normal(y.shape, y.dtype, device, seed=9)
        gradients = as_tuple(operation.backward(dy, *arguments))
    their_gradients = torch.autograd.grad(wanted, leaves, exact(dy), materialize_grads=True)
    for got, each in zip((y, *gradients), (wanted, *their_gradients), strict=True):
        assert_close(got, each, a=a)
    return y, *gradients


@pytest.mark.parametrize("name", ["kl", "everything"])
def test_both_passes_match_pytorch(name, device):
    operation, takes, theirs = FORMULAS[name]
    y, *gradients = check(operation, theirs, arguments_for(takes, (2, 70, 77), "bfloat16", device, "float32"), device)
    assert y.dtype.name == ("float32" if name == "kl" else "bfloat16")
    assert [each.dtype.name for each in gradients] == ["bfloat16" if each == "x" else "float32" for each in takes]


@slow
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        ("bfloat16", [(3, 8), (5000, 768), (700, 4096), (300, 16384), (9, 49152)]),
        ("float16", [(5, 3), (901, 577), (300, 4097), (5, 50257)]),
        ("float32", [(16,), (1000, 384), (7, 20000), (2, 500_000)]),
    ],
    ids=["bfloat16", "float16", "float32"],
)
def test_any_shape_with_the_same_bits_each_time(name, dtype, shapes, device):
    operation, takes, theirs = FORMULAS[name]
    for shape in shapes:
        arguments = arguments_for(takes, shape, dtype, device)
        assert_same_bits(*(check(operation, theirs, arguments, device, a=1e-4) for _ in range(2)))


@needs_simulator
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("layernorm", (37, 200), "bfloat16"),
        pytest.param("layernorm", (3, 20001), "float32", marks=slow),
        pytest.param("layernorm", (3, 2048), "bfloat16", marks=slow),
        pytest.param("kl", (5, 1003), "float16", marks=slow),
        pytest.param("everything", (300, 45), "float32", marks=slow),
    ],
)
def test_the_generated_kernels_run_on_the_simulator(name, shape, dtype):
    operation, takes, theirs = FORMULAS[name]
    check(operation, theirs, arguments_for(takes, shape, dtype, "cpu"), "cpu", launch.dry_run("sm_86", simulate=True))


class TorchRows:
    """NumPy's names for PyTorch's functions of rows."""

    def __getattr__(self, name):
        if name in ("sum", "mean", "max", "min"):
            return lambda x: getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))(x, -1, True).expand_as(x)
        return getattr(torch, name)


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=slow) for each in range(1, 16))])
def test_random_formulas(seed, device):
    forms = [*FORMS, "({} - np.mean({}))", "({} * np.max({}))", "(np.min({}) + {})", "np.sin(np.sum(a * {}) / 50)"]
    expression = random_expression(random.Random(seed), ["a", "b", "(w * a)", "(b + s)"], forms, 4)
    text = f"lambda a, b, w, s: a * w + {expression}"
    arguments = arguments_for("xxws", (9, 50), "float32", device)
    check(tensor.rowwise(eval(text, {"np": np})), eval(text, {"np": TorchRows()}), arguments, device, a=1e-4)


def test_the_rest_of_numpy_means_what_it_means_in_numpy(device):
    def formula(x, w):
        same = x = x.copy()
        x -= np.std(x, ddof=1) + x.var(axis=-1, keepdims=True) / np.linalg.norm(x) + (x @ w) / x.size
        rounded = np.floor(x) + np.round(w) + x // 0.7 + x % -0.7 + np.sign(x) + np.exp2(np.ceil(w))
        is_picked = ~(x > 0) & np.isfinite(w) | np.isnan(x)
        smooth = (
            np.logaddexp(same, w) + np.arctan2(x, w) + np.square(x).clip(0.1, 2) ** 0.3 + np.cos(x) + np.log2(w * w)
        )
        return rounded + smooth + is_picked * np.ones_like(x).sum() + np.minimum(x, w) + (x > w).mean()

    x, w = arguments_for("xw", (3, 40), "float32", device)
    assert_close(tensor.rowwise(formula)(x, w), np.stack([formula(row, host(w)) for row in host(x)]))


def test_ties_share_the_gradient_and_a_maximum_keeps_nan(device):
    spread = tensor.rowwise(lambda x: x.max() - 3 * x.min())
    x = tensor.array([[-1, -1, -2, -2, -2], [0, 1, -math.nan, 3, 4]], "float32", device)
    np.testing.assert_array_equal(host(spread(x)), [5, math.nan])
    np.testing.assert_allclose(
        host(spread.backward(tensor.array([1.0, 1.0], device=device), x))[0], [0.5, 0.5, -1, -1, -1]
    )


def test_gradients_stay_finite_where_pytorchs_own_functions_keep_them_so(device):
    x = tensor.array([[-100, -1, 0, 2, 100], [0, 0, 0, 0, 0]], "float32", device)
    operation = tensor.rowwise(
        lambda x: x * np.tanh(np.log1p(np.exp(x))) + np.where(x > 0, x * np.log(x), 0) + 1 / (1 + np.exp(-x)) + x.std()
    )

    def theirs(x):
        return F.mish(x) + x * torch.where(x > 0, x, 1).log() + x.sigmoid() + x.std(-1, correction=0, keepdim=True)

    check(operation, theirs, [x], device)
    check(softmax_plus_one, FORMULAS["softmax_plus_one"][2], [tensor.array([[70.0, 69, 68]], device=device)], device)


def test_wrt_picks_gradients_and_out_picks_their_type(device):
    dy, x, weight, bias = arguments_for("xxww", (6, 24), "bfloat16", device)
    dx, d_weight, d_bias = tensor.layernorm.backward(dy, x, weight, bias)
    assert_close(tensor.layernorm.backward(dy, x, weight, bias, wrt=[0]), host(dx))
    out = tensor.zeros(24, "bfloat16", device), None
    got = tensor.layernorm.backward(dy, x, weight, bias, wrt=(2, 1), out=out)
    assert got[0] is out[0]
    assert_close(got[0], host(d_bias))
    assert_close(got[1], host(d_weight))
    for wrong in [3], [], [0, 0], 0:
        with pytest.raises(ValueError, match=r"wrt must list .*0 for x, 1 for weight, 2 for bias"):
            tensor.layernorm.backward(dy, x, weight, bias, wrt=wrong)


def test_python_may_decide_by_numbers_none_and_the_width(device):
    @tensor.rowwise
    def formula(x, bias=None, rounds=1, negate=False):
        for _ in range(rounds):
            x = tensor.layernorm(x, 2, 0) if len(x) > 4 else x + 1
        x = x if bias is None else x + bias
        return -x if negate else x

    narrow, wide = tensor.zeros((2, 4), device=device), normal((2, 8), "float32", device)
    assert host(formula(narrow, rounds=3, negate=True))[0, 0] == -3
    assert host(formula(narrow, 5))[0, 0] == 6
    assert_close(formula(wide), 2 * F.layer_norm(exact(wide), (8,)))


def test_every_kind_of_edit_takes_effect(device):
    scope = {"tensor": tensor}
    exec(
        "GAIN, SETTINGS = 2, {'shift': 0}\ndef helper(x): return x.sum()\nstep = tensor.elementwise(lambda x: x)", scope
    )
    operation, x = (
        tensor.rowwise(eval("lambda x: GAIN * helper(step(x))", scope)),
        tensor.array([1.0, 2], device=device),
    )
    edits = {
        "": 6,
        "GAIN = 3": 9,
        "step = tensor.elementwise(lambda x: -x)": -9,
        "def helper(x): return x.sum() + SETTINGS['shift']": -9,
        "SETTINGS['shift'] = 1": -6,
    }
    for edit, wanted in edits.items():
        exec(edit, scope)
        assert host(operation(x)) == host(operation(x)) == wanted


TABLE = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"np\.where(?s:.*)x if x\.sum\(\) > 0"),
        (lambda x: max(x, 0), r"np\.maximum"),
        (lambda x: x / math.sqrt(x.sum()), r"np\.sqrt"),
        (lambda x: x[0], "cannot be indexed"),
        (lambda x: np.cumsum(x), r"cannot use np\.cumsum"),
        (lambda x: x.argmax(), r"cannot use \.argmax"),
        (lambda x: x.sum(axis=1), "axis must be -1"),
        (lambda x: tensor.softmax(x), "only those that elementwise or rowwise has made"),
        (lambda x: x * TABLE, "Make the array an argument"),
        (lambda x: (x, x), "must return a row or one number"),
    ],
)
def test_what_a_row_formula_cannot_do_is_refused(formula, message):
    with pytest.raises(launch.CompileError, match=message):
        tensor.rowwise(formula)(np.ones((2, 4), np.float32))


def test_a_called_operation_that_has_no_derivative_shows_its_line(device):
    log_gamma, x = tensor.elementwise(lambda x: math.lgamma(x)), normal(8, "float32", device)
    with pytest.raises(launch.CompileError, match=r"(?s)derivative of lgamma.*math\.lgamma\(x\)"):
        tensor.rowwise(lambda x: log_gamma(x) - x.max()).backward(x, x)


def test_wrong_arguments_are_named():
    x = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=r"weight must have shape \(2, 4\) or \(4,\) or \(\), got \(2, 1\)"):
        tensor.layernorm(x, x[:, :1], 0)
    with pytest.raises(ValueError, match=r"dy must have shape \(2,\)"):
        kl_divergence.backward(x, x, x)
    with pytest.raises(ValueError, match="at least one column"):
        kl_divergence(x[:, :0], x[:, :0])


def test_any_names_serve_and_it_travels_to_other_processes():
    def rows(width, dy, row, float32=2.0):
        return width.mean() * dy + row * float32

    arguments, operation = arguments_for("xxw", (3, 8), "float32", "cpu"), tensor.rowwise(rows)
    restored = pickle.loads(cloudpickle.dumps(operation))
    check(restored, lambda a, b, c: a.mean(-1, True) * b + 2 * c, arguments, "cpu")
    assert pickle.loads(pickle.dumps(tensor.layernorm)) is tensor.layernorm


@slow
@pytest.mark.compiler
def test_the_kernel_can_be_printed_and_profiled():
    x, weight = arguments_for("xw", (4, 64), "bfloat16", "cpu")
    text = tensor.layernorm.source(x, weight, weight, backward=True)
    assert text.count("totals(") == 2, "the backward pass should need only two rounds of reductions"
    assert "layernorm" in launch.profile(lambda: tensor.layernorm(x, weight, weight), device="cpu").kernel.tolist()
