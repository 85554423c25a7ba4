"""Derived derivatives of elementwise formulas, against PyTorch's in float64."""

import math
import random
from math import tanh

import numpy as np
import pytest

from tests.tensor.cases import F, torch
from tests.tensor.reference import exact, host, normal
from workbench import launch, tensor


def slopes(operation, points, device, *numbers):
    x = tensor.array(np.float32(points), device=device)
    return host(operation.backward(tensor.array(np.ones(len(points)), device=device), x, *numbers))


def torch_slopes(function, points):
    x = torch.tensor(np.float32(points), dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].numpy()


def damped(x, rate=0.5):
    return x * rate, tanh(x)


@tensor.elementwise
def winding(x, steps):
    total, root = 0, 1 + abs(x)
    for i in range(int(steps)):
        half, squashed = damped(x + i)
        total += half if squashed < 0 else squashed**2
    while abs(root * root - (1 + x * x)) > 1e-4:
        root = (root + (1 + x * x) / root) / 2
    if x > 2:
        return 7
    return total + float(root)


def test_branches_loops_and_helpers(device):
    def wanted(x):
        total = sum(torch.where(x + i < 0, (x + i) / 2, (x + i).tanh() ** 2) for i in range(3))
        return torch.where(x > 2, 7, total + (1 + x * x).sqrt())

    points = np.linspace(-4, 4, 50)
    np.testing.assert_allclose(slopes(winding, points, device, 3), torch_slopes(wanted, points), atol=1e-3)


@tensor.elementwise
def awkward(x, which):
    if which < 4:
        return abs(x) if which == 0 else max(x, 0) if which == 1 else np.clip(x, 0, 1) if which == 2 else x**0 + x**2
    if which < 7:
        return (
            1 / (1 + math.exp(-x)) if which == 4 else math.log1p(math.exp(x)) if which == 5 else abs(x) ** (which / 4)
        )
    if which < 9:
        return x * math.tanh(math.log(1 + math.exp(x))) if which == 7 else np.where(x > 0, np.sqrt(x), 0)
    return math.sqrt(x if x > 0 else 0) if which == 9 else min(x, 1, 2 - x)


AWKWARD = [
    torch.abs,
    lambda x: torch.maximum(x, torch.zeros_like(x)),
    lambda x: x.clamp(0, 1),
    lambda x: x**0 + x**2,
    torch.sigmoid,
    F.softplus,
    lambda x: x.abs() ** 1.5,
    F.mish,
    lambda x: x.relu().sqrt(),
    lambda x: x.relu().sqrt(),
    lambda x: torch.stack([x, torch.ones_like(x), 2 - x]).amin(0),
]


@pytest.mark.parametrize("which", range(len(AWKWARD)))
def test_kinks_and_saturation(which, device):
    points = [-1e4, -100, -88, -1, 0, 0.5, 1, 88, 100, 1e4]
    wanted = torch_slopes(AWKWARD[which], points)
    np.testing.assert_allclose(slopes(awkward, points, device, which), wanted, rtol=1e-5, atol=1e-6)


UNARY = "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp expm1 log log2 log10 log1p sqrt erf erfc"
BINARY = ["a / b", "a ** b", "a % b", "hypot(a, b)", "atan2(a, b)", "copysign(a, -b)"]


@pytest.mark.slow
def test_every_rule_in_a_formula_that_has_no_source(device):
    terms = [*(f"{name}(a)" for name in UNARY.split()), "acosh(1 + b)", "2 ** -a", "a // b", *BINARY]
    text = "lambda a, b, which: " + " ".join(f"{each} if which == {i} else" for i, each in enumerate(terms)) + " 0"
    operation, theirs = (
        tensor.elementwise(eval(text, vars(math) | {"__name__": "typed"})),
        eval(text, vars(torch).copy()),
    )
    a, b, dy = (tensor.array(np.random.default_rng(i).uniform(0.1, 0.9, 64), device=device) for i in range(3))
    for which, term in enumerate(terms):
        leaves = exact(a, grad=True), exact(b, grad=True)
        result = 0 * sum(leaves) + (0 if term == "a // b" else theirs(*leaves, which))
        wanted = torch.autograd.grad(result, leaves, exact(dy))
        for got, each in zip(operation.backward(dy, a, b, which), wanted, strict=True):
            np.testing.assert_allclose(host(got), each, rtol=1e-4, atol=1e-6, err_msg=term)


def random_expression(rng, leaves, forms, depth):
    """Text in which `np` may stand for NumPy or for PyTorch."""
    if depth == 0:
        return rng.choice(leaves)
    return rng.choice(forms).format(*(random_expression(rng, leaves, forms, depth - 1) for _ in range(2)))


FORMS = [
    "({} + {})",
    "({} - 0.3 * {})",
    "({} * {})",
    "({} / (1 + {} ** 2))",
    "np.tanh({} - {})",
    "np.exp(-abs({}))",
    "np.log1p({} ** 2)",
    "np.sqrt(1 + abs({}))",
    "np.maximum({}, np.sin({}))",
    "np.where(a > b, {}, {})",
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 10))])
def test_random_formulas(seed, device):
    text = "lambda a, b: a * b + " + random_expression(random.Random(seed), ["a", "b"], FORMS, 4)
    dy, a, b = (normal(200, "float32", device, seed=each) for each in range(3))
    leaves = exact(a, grad=True), exact(b, grad=True)
    wanted = torch.autograd.grad(eval(text, {"np": torch})(*leaves), leaves, exact(dy))
    for got, each in zip(tensor.elementwise(eval(text, {"np": np})).backward(dy, a, b), wanted, strict=True):
        np.testing.assert_allclose(host(got), each, rtol=1e-3, atol=1e-4, err_msg=text)


def test_a_called_operation_keeps_its_own_derivative_and_edits_reach_it(device):
    scope = {"tensor": tensor, "math": math}
    exec(
        "PASS = 1\nstep = tensor.elementwise(lambda x, by=1.0: math.floor(x) * by, derivative=lambda x, by: PASS)",
        scope,
    )
    operation = tensor.elementwise(eval("lambda x: step(3 * x, by=2.0) + math.floor(x)", scope))
    assert slopes(operation, [0.4], device) == 3
    exec("PASS = 2", scope)
    assert slopes(operation, [0.4], device) == 6


def log_factorial(x):
    return math.lgamma(x + 1)


@pytest.mark.parametrize(
    ("helper", "line"),
    [(log_factorial, r"math\.lgamma\(x \+ 1\)"), (lambda x: np.float32(x).view(np.int32), r"\.view")],
)
def test_what_cannot_be_differentiated_is_refused_with_its_line(helper, line, device):
    operation = tensor.elementwise(lambda x: 2 * helper(x))
    with pytest.raises(launch.CompileError, match=rf"(?s)derivative=.*{line}"):
        slopes(operation, [1.0], device)


def test_a_function_with_no_rule_may_take_what_has_no_slope(device):
    assert slopes(tensor.elementwise(lambda x, n: x * math.gamma(n)), [1.0], device, 4) == pytest.approx(6)
