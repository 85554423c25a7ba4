import numpy as np
import pytest

from tests.operators.support import F32, errors, run, session
from workbench import operators, tensor

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 40)).astype(F32)
WEIGHTS = np.random.default_rng(1).normal(size=(5, 40)).astype(F32)
SEEDS = np.arange(6).reshape(2, 3)


def loaded(node, device="cpu", inputs="float[] x", output="float"):
    return session(operators.READY_MADE, f"({inputs}) => ({output}[] y) {{ y = workbench.{node} }}", device)


FORMULAS = {
    "RMSNorm<epsilon=0.5>(a, b)": (WEIGHTS[0], lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * w),
    "SiLU(a)": (WEIGHTS, lambda x, _: x / (1 + np.exp(-x))),
    "Softmax(a)": (WEIGHTS, lambda x, _: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "Gemm(a, b)": (WEIGHTS, lambda x, w: x @ w.T),
}


@pytest.mark.parametrize(("code", "tolerance"), [(1, 1e-5), (10, 2**-10), (16, 2**-7)], ids=["f32", "f16", "bf16"])
@pytest.mark.parametrize("node", FORMULAS)
def test_against_the_formula(device, node, code, tolerance):
    # Eighths are exact in all three types.
    x, w = (np.round(8 * each) / 8 for each in (LOGITS, FORMULAS[node][0]))
    graph = f"""(float[] x, float[] w) => (float[] y)
        {{ a = Cast<to={code}>(x) b = Cast<to={code}>(w) c = workbench.{node} y = Cast<to=1>(c) }}"""
    ready, expected = session(operators.READY_MADE, graph, device), FORMULAS[node][1](x.astype(float), w.astype(float))
    for _ in range(3):
        np.testing.assert_allclose(run(ready, x, w=w), expected, rtol=tolerance, atol=1e-6)


def test_argmax(device):
    found = run(loaded("ArgMax(x)", device, output="int32"), LOGITS)
    np.testing.assert_array_equal(found, LOGITS.argmax(-1).astype(np.int32), strict=True)


def test_sampling_is_the_tensor_operations(device):
    inputs = "float[] x, int64[] seeds, int64 counter"
    plain = loaded("Sample(x, seeds)", device, inputs, "int32")
    tuned = loaded("Sample<temperature=2.0, top_k=9, top_p=0.75>(x, seeds, counter)", device, inputs, "int32")
    for counter in range(3):
        feeds = {"seeds": SEEDS, "counter": np.array(counter)}
        np.testing.assert_array_equal(run(plain, LOGITS, **feeds), tensor.sample(LOGITS, SEEDS))
        np.testing.assert_array_equal(run(tuned, LOGITS, **feeds), tensor.sample(LOGITS, SEEDS, 2.0, 9, 0.75, counter))
    with pytest.raises(errors.Fail, match="ValueError: sample"):
        run(plain, LOGITS * np.nan, **feeds)


def test_no_rows(device):
    assert run(loaded("Softmax(x)", device), LOGITS[:0]).shape == (0, 3, 40)


def test_what_they_cannot_do_is_refused():
    with pytest.raises(errors.Fail, match="can only be the last axis"):
        run(loaded("Softmax<axis=0>(x)"), LOGITS)
    with pytest.raises(errors.Fail, match="can only be the last axis"):
        run(loaded("RMSNorm<axis=0>(x, x)"), LOGITS)
    with pytest.raises((errors.Fail, errors.RuntimeException), match="'transB' can only be 1"):
        loaded("Gemm<transB=0>(x, x)")
    with pytest.raises(errors.Fail, match="rmsnorm: weight"):
        run(loaded("RMSNorm(x, x)"), LOGITS)
    with pytest.raises((errors.Fail, errors.InvalidGraph, errors.NotImplemented)):
        loaded("SiLU(x)", inputs="double[] x", output="double")
