"""A repeated call of a built-in operation is cheap, and skips nothing but checks."""

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import assert_close, host, normal
from workbench import tensor


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_repeat_gives_what_the_wrapper_would(dtype):
    calls = {
        "rmsnorm": lambda x, y, w: (x, w),
        "add_rmsnorm": lambda x, y, w: (x, y, w),
        "rmsnorm_backward": lambda x, y, w: (x, y, w),
        "softmax": lambda x, y, w: (x.T,),
        "softmax_backward": lambda x, y, w: (x, y),
        "gemm": lambda x, y, w: (x, y),
        "gemm_backward": lambda x, y, w: (x, y, y),
        "argmax": lambda x, y, w: (x,),
        "rope": lambda x, y, w: (x, table),
        "rmsnorm_rope": lambda x, y, w: (x[:, :64], w[:64], narrow_table),
        "rmsnorm_rope_backward": lambda x, y, w: (y[:, :64], x[:, :64], w[:64], narrow_table),
        "gemm_swiglu": lambda x, y, w: (x, y),
    }
    table, narrow_table = (tensor.rope_table(72, width, device="cuda") for width in (72, 64))
    for seed in range(4):
        x, y, w = (normal(shape, dtype, "cuda", seed=3 * seed + i) for i, shape in enumerate([(72, 72), (72, 72), 72]))
        for name, pick in calls.items():
            operation, arguments = getattr(tensor, name), pick(x, y if seed % 3 else x, w)
            results = [each(*arguments) for each in (operation, operation.__wrapped__)]
            for got, wanted in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
                cases.assert_same_bits(got, wanted)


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
    assert len(calls) == 4  # apart, in place, and at two distances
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
