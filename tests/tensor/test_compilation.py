"""Every kernel that the operations launch compiles with no spill, local memory or float64. No GPU is needed."""

import numpy as np
import pytest

from tests.tensor import cases
from tests.tensor.reference import normal
from workbench import launch, tensor

pytestmark = pytest.mark.compiler


def other_operations(x):
    """Those that `cases` does not have."""
    ids, step = np.zeros(len(x), np.int32), np.ones((), np.int32)
    m, v, master = (np.zeros(x.shape, np.float32) for _ in range(3))
    tensor.fused_cross_entropy(x, ids)
    tensor.dropout(x, 0.1, 1, step)
    norm = tensor.clip_gradients(x, 1.0)
    settings = {"betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "master": None if x.itemsize == 4 else master}
    tensor.clipped_adamw_step(x, x.copy(), m, v, norm=norm, limit=1.0, step=step, lr=1e-3, **settings)
    tensor.embedding_backward(tensor.embedding(x, ids), ids, len(x))
    tensor.copy(x.T, x.T.copy())


def reports(name, width, dtype, arch):
    arguments = [normal((8, width), dtype, "cpu")] if name == "others" else cases.inputs(name, (8, width), dtype, "cpu")
    with launch.dry_run(arch=arch) as launches:
        other_operations(*arguments) if name == "others" else cases.run(name, arguments)
    found = [each.report() for each in launches]
    assert found
    assert {each.name: each.lints for each in found if each.lints or each.unknown} == {}
    return found


@pytest.mark.parametrize("name", [*cases.CASES, "others"])
def test_compiles_cleanly_and_moves_16_bytes_at_a_time(name):
    texts = [each.ptx for each in reports(name, 4096, "bfloat16", "sm_90")]
    assert any(
        "cp.async.cg" in each if name in cases.ROW_CASES else ".v4." in each or ".v2.b64" in each for each in texts
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_rmsnorm", "rmsnorm_backward_with_residual", "softmax", "cross_entropy_backward"])
@pytest.mark.parametrize(
    ("width", "dtype", "arch"),
    [(4097, "bfloat16", "sm_90"), (16384, "float32", "sm_86"), (70001, "float16", "sm_75"), (576, "float32", "sm_120")],
)
def test_the_forms_for_other_widths_types_and_cards_compile_cleanly(name, width, dtype, arch):
    reports(name, width, dtype, arch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["silu", "packed_swiglu_backward", "softmax_backward", "others"])
@pytest.mark.parametrize(("dtype", "arch"), [("float16", "sm_75"), ("float32", "sm_86")])
def test_older_cards(name, dtype, arch):
    reports(name, 4096, dtype, arch)
