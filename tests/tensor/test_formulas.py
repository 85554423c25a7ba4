"""Operations that users make with `tensor.elementwise`."""

import contextlib
import inspect
import math
import pickle

import cloudpickle
import numpy as np
import pytest

from tests.tensor.cases import F, assert_same_bits, torch
from tests.tensor.reference import assert_close, exact, host, normal
from workbench import launch, tensor

INF, NAN = math.inf, math.nan


@tensor.elementwise(derivative=lambda x: 2 * max(x, 0))
def relu2(x):
    return max(x, 0) * max(x, 0)


@tensor.elementwise(derivative=lambda a, b, c, d, slope=0.25: (b, a, 1 if c > 0 else slope, -1))
def mixture(a, b, c, d, slope=0.25):
    return a * b + (c if c > 0 else slope * c) - d


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (3, 1027)], ids=str)
def test_a_formula_and_its_backward_pass(dtype, shape, device):
    x, dy = normal(shape, dtype, device), normal(shape, dtype, device, seed=1)
    assert_close(relu2(x), np.maximum(host(x), 0) ** 2)
    assert_close(relu2.backward(dy, x), host(dy) * 2 * np.maximum(host(x), 0))


def test_any_number_of_arrays_with_numbers_among_them(device):
    dy, *arrays = (normal((5, 16), "float32", device, seed=seed) for seed in range(5))
    a, b, c, d = leaves = [exact(each, grad=True) for each in arrays]
    wanted = a * b + F.leaky_relu(c, 0.25) - d
    assert_close(mixture(*arrays), wanted)
    for got, theirs in zip(mixture.backward(dy, *arrays), torch.autograd.grad(wanted, leaves, exact(dy)), strict=True):
        assert_close(got, theirs)
    given = {"d": 2, "c": arrays[2], "slope": 0.5}
    assert_close(mixture(3.0, arrays[1], **given), 3 * b + F.leaky_relu(c, 0.5) - 2)
    db, dc = mixture.backward(dy, 3.0, arrays[1], **given)
    assert_close(db, 3 * exact(dy))
    assert_close(dc, exact(dy) * torch.where(c > 0, 1, 0.5))


@tensor.elementwise
def library(x, which):
    if which < 3:
        return np.exp(x) if which == 0 else math.expm1(x) if which == 1 else np.tanh(x)
    if which < 6:
        return math.log(x) if which == 3 else np.log1p(x) if which == 4 else math.erf(x)
    return np.sqrt(x) if which == 6 else np.sin(x) if which == 7 else np.where(x > 1, 1, np.maximum(x, 0))


@pytest.mark.parametrize(
    ("which", "name"), list(enumerate(["exp", "expm1", "tanh", "log", "log1p", "erf", "sqrt", "sin", "clamp"]))
)
def test_the_quick_functions_keep_five_digits_everywhere(which, name, device):
    sizes = np.concatenate([np.geomspace(1e-30, 50, 4000), np.linspace(0, 4, 3996), [1e30, INF, NAN, 1]])
    x = tensor.array(np.concatenate([sizes, -sizes]), device=device)
    wanted = (exact(x).clamp(0, 1) if name == "clamp" else getattr(torch, name)(exact(x))).numpy()
    np.testing.assert_allclose(host(library(x, which)), wanted, rtol=1e-5)


def test_literals_are_float32(device):
    # In float64 the 1 would survive.
    lossy = tensor.elementwise(lambda x: (x + 1e8) - 1e8 + 0 * x)
    assert host(lossy(tensor.array(np.ones(4), device=device))).tolist() == [0] * 4


def test_an_edit_to_a_helper_a_constant_or_the_formula_takes_effect(device):
    scope = {"tensor": tensor}
    exec("GAIN = 2\ndef helper(x): return x + 1\nf = tensor.elementwise(lambda x: GAIN * helper(x))", scope)
    operation, x = scope["f"], tensor.array(np.ones(8), device=device)

    def after(edit):
        exec(edit, scope)
        packed = tensor.packed_swiglu(x, activation=operation)
        assert host(operation(x))[0] == host(operation(x))[0] == host(packed)[0]
        return host(packed)[0], operation.digest, operation.on_gpu

    first, again = after(""), after("def helper(x): return x + 1")
    assert first == again
    results = [first, after("GAIN = 3"), after("def helper(x): return x + 2"), after("f.formula = lambda x: -x")]
    values, digests, functions = zip(*results, strict=True)
    assert values == (4, 6, 9, -1)
    assert len(set(digests)) == len(set(functions)) == 4


@pytest.mark.parametrize("width", [16, 21])
def test_any_activation_gates_a_packed_projection(width, device):
    gate_up, dy = normal((3, 5, 2 * width), "bfloat16", device), normal((3, 5, width), "bfloat16", device, seed=1)
    leaf = exact(gate_up, grad=True)
    wanted = leaf[..., :width].relu() ** 2 * leaf[..., width:]
    assert_close(tensor.packed_swiglu(gate_up, activation=relu2), wanted)
    tensor.packed_swiglu_backward(dy, gate_up, activation=relu2, out=gate_up)
    assert_close(gate_up, torch.autograd.grad(wanted, leaf, exact(dy))[0])


def test_they_have_a_real_signature_and_travel_to_other_processes():
    assert str(inspect.signature(mixture)) == "(a, b, c, d, slope=0.25, *, out=None, stream=None)"
    assert pickle.loads(pickle.dumps(tensor.silu)) is tensor.silu
    x = normal(8, "float32", "cpu")
    unnamed = tensor.elementwise(relu2.formula, derivative=relu2.derivative)
    assert_same_bits(pickle.loads(cloudpickle.dumps(unnamed)).backward(x, x), relu2.backward(x, x))


X = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tensor.elementwise(np.tanh), "formula must be a Python function"),
        (lambda: tensor.elementwise(lambda *xs: 0), "must be positional"),
        (lambda: tensor.elementwise(lambda x, out: 0), "not named out or stream"),
        (lambda: tensor.elementwise(lambda x, mode="tanh": 0), "default of mode must be a number"),
        (lambda: tensor.elementwise(lambda x, y: 0, derivative=lambda x: 0), r"formula's parameters \(x, y\)"),
        (lambda: relu2(X, X), r"relu2\(x\): too many"),
        (lambda: relu2(1.0), "x must be an array"),
        (lambda: mixture(X, X, X, X, slope=X), "slope must be a number"),
        (lambda: tensor.packed_swiglu(X, activation=tensor.swiglu), "elementwise of one array"),
        (lambda: tensor.packed_swiglu(X, activation=np.tanh), "elementwise of one array"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_a_formula_that_does_not_compile_shows_its_own_line(device):
    @tensor.elementwise
    def broken(x):
        return math.sqr(x)

    with pytest.raises(
        launch.CompileError, match=r"(?s)broken does not compile: math has no.*math\.sqr\(x\)"
    ) as caught:
        broken(tensor.zeros(8, device=device))
    assert len(str(caught.value).splitlines()) < 15


@pytest.mark.gpu
def test_a_repeated_call_follows_its_new_arrays_and_their_overlap():
    for seed in range(3):
        x = normal(72, "float32", "cuda", seed=seed)
        wanted = np.maximum(host(x[:64]), 0) ** 2
        assert_close(relu2(x[:64]), wanted)
        assert_close(tensor.scale(x[:64], float(seed)), seed * host(x[:64]))
        out = [tensor.zeros(64, device="cuda"), x[:64], x[8:]][seed]
        assert relu2(x[:64], out=out) is out
        assert_close(out, wanted)
    with pytest.raises(ValueError, match="out must have shape"):
        relu2(x[:64], out=x)


def test_a_derivative_with_too_few_values_is_named(device):
    x = tensor.zeros(8, device=device)
    with pytest.raises(launch.CompileError, match="derivative must return 2 values"):
        tensor.elementwise(lambda a, b: a * b, derivative=lambda a, b: b).backward(x, x, x)


def test_a_formula_with_no_else_shows_its_line(device):
    @tensor.elementwise
    def positive(x):
        if x > 0:
            return x

    with pytest.raises(launch.CompileError, match=r"without returning a value.*\nFile .*: if x > 0:$"):
        positive(tensor.zeros(8, device=device))


@pytest.mark.parametrize("is_simulated", [False, True])
def test_min_and_max_ignore_a_nan_wherever_it_stands(device, is_simulated):
    table = np.float32([10, 20])
    bounded = tensor.elementwise(lambda x: max(x, 0) + min(x, 2, 1) + max(-3, x) + table[min(1, int(x > 0) + 5)])
    x = tensor.array([np.nan, 0.5], "float32", "cpu" if is_simulated else device)
    with launch.dry_run(simulate=True) if is_simulated else contextlib.nullcontext():
        y = bounded(x)
    assert tensor.to_numpy(y).tolist() == [18, 21.5]
