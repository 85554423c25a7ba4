"""`tensor.remembered`: a repeated call is cheap, and skips nothing but checks."""

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor
from workbench.tensor._repeating.wrappers import Wrapper


@pytest.mark.parametrize(
    "name", ["rmsnorm", "add_rmsnorm", "rmsnorm_backward", "softmax", "gemm", "gemm_backward", "argmax"]
)
def test_the_built_in_wrappers_qualify(name):
    assert Wrapper(getattr(tensor, name).__wrapped__).only_launches


EXTRAS = [
    "y *= 0",
    "y[0] = 0",
    "y.fill(0)",
    "print('here')",
    "np.negative(y, out=y)",
    "tensor.to_numpy(y)",
    "helper(y)",
]


def wrapper_with(line):
    scope = {"tensor": tensor, "np": np}
    exec("def helper(y): y[...] = 0", scope)
    exec(f"def wrapper(x):\n    y = tensor.softmax(x)\n    {line}\n    return y", scope)
    return scope


@pytest.mark.parametrize("line", ["pass", *EXTRAS])
def test_a_wrapper_that_does_anything_else_does_not(line):
    assert Wrapper(wrapper_with(line)["wrapper"]).only_launches == (line == "pass")


@pytest.mark.parametrize("line", ["y *= 0", "y = y * 0"])
def test_other_libraries_work_is_never_skipped(line, device):
    operation, x = tensor.remembered(wrapper_with(line)["wrapper"]), normal((2, 8), "float32", device)
    assert [host(operation(x)).max() for _ in range(3)] == [0, 0, 0]


def test_a_redefined_helper_takes_effect(device):
    scope, x = wrapper_with("y = helper(y)"), normal((2, 8), "float32", device)
    operation = tensor.remembered(scope["wrapper"])
    for name in "softmax", "log_softmax":
        exec(f"def helper(y): return tensor.{name}(y)", scope)
        for _ in range(2):
            cases.assert_same_bits(operation(x), getattr(tensor, name)(tensor.softmax(x)))


@pytest.mark.gpu
def test_a_repeat_checks_nothing_again_but_overlaps(monkeypatch):
    weight, calls = normal(64, "float32", "cuda"), []
    monkeypatch.setattr(tensor.Operation, "__enter__", lambda op: calls.append(op) or op)
    for seed, start in enumerate([8, 8, 8, 0, 0, 1, 1, 7, 8]):
        both = normal((16, 64), "float32", "cuda", seed=seed)
        x, out = both[:8], both[start : start + 8]
        wanted = host(x) / np.sqrt((host(x) ** 2).mean(-1, keepdims=True) + 0.5) * host(weight)
        assert tensor.rmsnorm(x, weight, 0.5, out=out) is out
        assert_close(out, wanted)
    assert len(calls) == 4
    with pytest.raises(ValueError, match="eps must be"):
        tensor.rmsnorm(x, weight, -0.5, out=out)


@pytest.mark.gpu
def test_a_dropped_result_is_not_overwritten_from_another_stream():
    import cupy

    x, slow, other = normal((8, 64), "float32", "cuda"), *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    large = normal((4096, 4096), "float32", "cuda")
    with slow:
        for _ in range(3):
            tensor.gemm(large, large)
            tensor.silu(x)
    with other:
        ones = [cupy.ones((8, 64), np.float32) for _ in range(8)]
    cupy.cuda.Device().synchronize()
    assert all((each == 1).all() for each in ones)
