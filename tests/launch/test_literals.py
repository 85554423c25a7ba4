"""Literals take the data's precision, in kernels and in compiled CPU code."""

import math
from typing import TypeVar

import numpy as np
import pytest
from numba import cuda

from workbench.launch import Const, In, Out, kernel
from workbench_kernels import cpu
from workbench_kernels.compiling.literals import with_precision

T = TypeVar("T")
GAIN, STEPS, COEFFICIENTS = 0.044715, 100_000, (0.1, 0.2, 0.3)


def helper(x, slope=0.1):
    if x > 0:
        return x * slope
    return 0


def formulas(x, n):
    total, last = 0.0, 0
    for coefficient in COEFFICIENTS:
        total = total * x + coefficient
        last += x
    return (
        0.04 * x * x + 5 * x + 140,
        max(x, 0) + min(1, x, 2.5),
        x**2 + 2**x + abs(x) ** 0.5,
        x if x > 0.1 else 0,
        math.sqrt(2 / math.pi) * (x + GAIN * x**3),
        x / math.sqrt(2) - np.pi,
        STEPS * x + (STEPS + 1) * x,
        x / n + n * 0.5 + 1 / n + (x > 0) * x,
        math.sqrt(n) + float(n),
        helper(x) + helper(x, 0.2),
        total + last,
    )


def test_every_kind_of_formula_stays_float32_on_the_cpu():
    narrow = with_precision(formulas, np.float32)
    compiled = cpu.compiled(lambda x, n: narrow(x, n))
    for x in np.float32([-1.5, 0.7]):
        np.testing.assert_allclose(compiled(x, 7), formulas(float(x), 7), rtol=1e-6)
    (signature,) = compiled.dispatcher.nopython_signatures
    assert str(signature.return_type) == "UniTuple(float32 x 11)"


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_kernel_takes_the_precision_of_its_data(device, dtype):
    @kernel(literals="data", fastmath=True, lints={"double-precision": "deny"})
    def evaluate(x: In[T], out: Out[T], scale: Const[float], width: Const[int]):
        tile = cuda.shared.array(width, np.int8)
        tile[0] = 2
        results = formulas(x[0], x.shape[0])
        for i in range(len(results)):
            out[i] = scale * results[i] / tile[0]

    x, out = np.full(7, 0.7, dtype), np.zeros(11, dtype)
    evaluate.launch(x, out, 0.2, 4, over=1, block=1, device=device)
    np.testing.assert_allclose(out, 0.1 * np.array(formulas(float(x[0]), 7)), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.compiler
def test_division_can_be_approximate():
    ratio = with_precision(lambda x, n: 1 / (1 + x) + np.float64(x) / n, np.float32, fast_division=True)

    @kernel
    def divide(x: In[np.float32], out: Out[np.float64]):
        out[0] = ratio(x[0], x.size)

    code = divide.report(np.zeros(1, np.float32), np.zeros(1)).ptx
    assert "div.approx.f32" in code
    assert "div.rn.f64" in code


def test_integers_and_explicit_doubles_are_left_alone():
    def mixed(x, i):
        return (i * 3 + 2**40) // 2, np.float64(x) * 0.1, np.float64(0.1), i << 2 if i else 0

    assert cpu.compiled(with_precision(mixed, np.float32))(np.float32(3), 2**53) == mixed(3.0, 2**53)


def test_a_function_without_source_follows_an_edit():
    scope = {"RATE": 0.1}
    exec("def decay(x): return RATE * x", scope)
    first = with_precision(scope["decay"], np.float32)
    assert with_precision(scope["decay"], np.float32) is first
    scope["RATE"] = 0.3
    x = np.float32(1.1)
    assert cpu.compiled(with_precision(scope["decay"], np.float32))(x) == float(np.float32(0.3) * x)


def test_another_precision_is_refused():
    with pytest.raises(ValueError, match="float32 or"):
        with_precision(helper, np.int32)
    with pytest.raises(ValueError, match="literals must be"):
        kernel(literals=True)


@pytest.mark.compiler
def test_a_lint_can_point_into_a_lambda_that_is_half_of_a_statement():
    helpers = dict(
        scale=lambda x: x * 0.1)  # fmt: skip
    scale = helpers["scale"]

    @kernel
    def tenth(x: Out[np.float32]):
        x[0] = scale(x[0])

    assert "x * 0.1" in tenth.report(np.zeros(1, np.float32)).lints["double-precision"]


@pytest.mark.compiler
def test_half_precision_arithmetic_is_linted_and_takes_literals():
    def mix(x: Out[np.float32], half: In[np.float16], mode: Const[str]):
        if mode == "mix":
            x[0] = np.float32(half[0] * half[1]) * 0.1

    def scale(half: Out[np.float16]):
        half[0] = half[1] * 0.1 + 2

    arguments = np.zeros(1, np.float32), np.zeros(2, np.float16), "mix"
    assert "* 0.1" in kernel(mix).report(*arguments).lints["double-precision"]
    assert not kernel(scale, literals="data").report(arguments[1]).lints
