import numpy as np
import pytest

from tests.tensor.reference import RELATIVE, assert_close, exact, host, normal
from workbench import launch, tensor
from workbench.tensor.ops import gated_gemm

torch = pytest.importorskip("torch")


@tensor.elementwise
def relu2(x):
    return max(x, 0) * max(x, 0)


@pytest.fixture(autouse=True)
def fuses_small_products(monkeypatch):
    monkeypatch.setattr(gated_gemm, "LEAST_ROWS", 1)
    monkeypatch.setattr(gated_gemm, "LEAST_PRODUCTS", 1)


@pytest.mark.parametrize(
    ("dtype", "rows", "depth", "width", "own"),
    [
        ("bfloat16", 1, 8, 32, False),
        ("bfloat16", 129, 200, 288, False),
        ("bfloat16", 2300, 72, 2080, False),  # more tiles than multiprocessors, and a strip that is not whole
        ("bfloat16", 130, 1096, 64, False),  # more steps than pieces
        ("bfloat16", 5, 7, 3, False),
        ("float16", 130, 64, 160, True),
    ],
)
def test_both_passes_match_pytorch(device, dtype, rows, depth, width, own):
    x, dc = normal((rows, depth), dtype, device), normal((rows, depth), dtype, device, seed=1)
    up = normal((2 * width, depth), dtype, device, scale=depth**-0.5, seed=2)
    down = normal((depth, width), dtype, device, scale=depth**-0.5, seed=3)
    options, tolerance = {"activation": relu2} if own else {}, RELATIVE[dtype]
    gate_up, hidden = tensor.gemm_swiglu(x, up, **options)
    assert_close(gate_up, host(x) @ host(up).T)

    leaf = exact(gate_up, grad=True)
    gate = leaf[:, :width].relu() ** 2 if own else torch.nn.functional.silu(leaf[:, :width])
    wanted = gate * leaf[:, width:]
    assert_close(hidden, wanted)

    db, d_bias = tensor.array(np.ones(down.shape), "float32", device), tensor.zeros(depth, "float32", device)
    tensor.swiglu_gemm_backward(dc, gate_up, hidden, down, d_bias=d_bias, accumulate=True, out=(gate_up, db), **options)
    assert_close(gate_up, torch.autograd.grad(wanted, leaf, exact(dc) @ exact(down))[0], a=tolerance)
    assert_close(db, 1 + host(dc).T @ host(hidden))
    assert_close(d_bias, host(dc).sum(0))


def test_a_wrong_shape_is_refused(device):
    with pytest.raises(ValueError, match="must have shape"):
        tensor.gemm_swiglu(tensor.zeros((4, 8), "bfloat16", device), tensor.zeros((64, 16), "bfloat16", device))


@pytest.mark.compiler
@pytest.mark.slow
def test_the_fused_kernels_compile_cleanly():
    x, weight = tensor.zeros((4, 32), "bfloat16", "cpu"), tensor.zeros((64, 32), "bfloat16", "cpu")
    with launch.dry_run("sm_90") as made:
        gate_up, hidden = tensor.gemm_swiglu(x, weight)
        tensor.swiglu_gemm_backward(x, gate_up, hidden, weight[:32])
    if made[0].kernel.name != "gemm_swiglu":
        pytest.skip("needs ptxas")
    assert [each.kernel.name for each in made] == ["gemm_swiglu", "swiglu_gemm_backward"]
    for report in (each.report() for each in made):
        assert not report.lints
