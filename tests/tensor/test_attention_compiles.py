"""Attention and RoPE compile for a GPU with no spill, local memory, stray float64 or serialised wgmma."""

import numpy as np
import pytest

from workbench.device import Device
from workbench.launch import tensor_map
from workbench.tensor._dtypes import BF16, F16, F32
from workbench.tensor.ops._attention import general, hopper, methods, mma, split_keys
from workbench.tensor.ops.rope import _rotate
from workbench_kernels.tensor.attention import hopper_pipeline
from workbench_kernels.tensor.attention.masks import Mask

FLOATS, LENGTHS, MASK = np.zeros((1, 1, 4), F32), np.zeros(1, np.int32), Mask(1, 1)
KERNELS = "attend", "query_gradient", "key_value_gradients"
SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def arrays(name, heads):
    return {
        "attend": (*[heads] * 4, FLOATS),
        "query_gradient": (*[heads] * 5, FLOATS, FLOATS, heads),
        "key_value_gradients": (*[heads] * 4, FLOATS, FLOATS, heads, heads),
    }[name]


def passes(name, width):
    return mma.key_passes(width) if name == "key_value_gradients" else [()]


@pytest.mark.compiler
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("dtype", "width"), [(BF16, 64), slow(F16, 128), slow(BF16, 256)])
def test_hopper_attention(name, dtype, width):
    kernel, t = getattr(hopper, name).variant(width)
    if not kernel.runs_on(Device("cuda:0", "", 0, 1, 90)):
        pytest.skip("needs ptxas")
    heads = np.zeros((1, 1, 4, width), dtype)
    box = tensor_map(heads, (1, 1, 64, 64), swizzle=128)
    given = {
        "attend": (*[box] * 3, heads, FLOATS),
        "query_gradient": (*[box] * 4, heads, heads, FLOATS, FLOATS, heads, FLOATS),
        "key_value_gradients": (*[box] * 4, FLOATS, FLOATS, heads, heads, FLOATS),
    }[name]
    problem, shared_bytes = hopper_pipeline.Problem(1, 1, 1, 4, 4, 1, MASK), hopper_pipeline.shared_bytes(t)
    assert shared_bytes <= SHARED_BYTES[90]
    for makes in passes(name, width):
        report = kernel.report(*given, LENGTHS, problem, 1.0, *makes, shared_bytes, width, t.step, t, arch="sm_90")
        assert not report.lints and not report.unknown
        assert "wgmma.mma_async" in report.ptx


@pytest.mark.compiler
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("capability", "dtype", "width"),
    [(80, BF16, 64), slow(75, F16, 128), slow(86, BF16, 256), slow(90, F16, 80), slow(120, BF16, 128)],
)
def test_mma_attention(name, capability, dtype, width):
    kernel, shared_bytes, t = getattr(mma, name).variant(dtype, width, SHARED_BYTES[capability])
    assert shared_bytes <= SHARED_BYTES[capability]
    given = *arrays(name, np.zeros((1, 1, 4, width), dtype)), *([] if name == "attend" else [FLOATS])
    for makes in passes(name, width):
        report = kernel.report(*given, LENGTHS, MASK, 1.0, *makes, shared_bytes, t, arch=f"sm_{capability}")
        assert set(report.lints) <= {"register-spills", "local-memory"} and report.spill_bytes < (
            256 if width <= 64 else 1024
        )
        assert "mma.sync" in report.ptx


@pytest.mark.compiler
@pytest.mark.parametrize(("capability", "dtype", "width"), [(90, BF16, 128), slow(75, F16, 64), slow(86, BF16, 192)])
def test_split_keys(capability, dtype, width):
    heads, parts = np.zeros((1, 1, 4, width), dtype), np.zeros((1,) * 5, F32)
    layout, arch = split_keys.tiling(dtype, width, SHARED_BYTES[capability]), f"sm_{capability}"
    assert not split_keys.attend.report(*arrays("attend", heads), parts, LENGTHS, MASK, 1.0, *layout, arch=arch).lints
    assert not split_keys.merge.report(parts, heads, FLOATS, LENGTHS, MASK, 4, 16, arch=arch).lints


@pytest.mark.parametrize("name", KERNELS)
def test_general_attention(compiles_cleanly, name):
    compiles_cleanly(getattr(general, name), *arrays(name, np.zeros((1, 1, 4, 3), F32)), LENGTHS, MASK, 1.0)


def test_rope(compiles_cleanly):
    heads = np.zeros((1, 1, 4, 64), BF16)
    compiles_cleanly(_rotate, heads, heads, FLOATS, 0, 1.0, 8)


@pytest.mark.parametrize(
    ("capability", "dtype", "queries", "width", "name"),
    [
        (90, BF16, 1, 128, "split keys"),
        (90, F32, 1, 128, "split keys, general"),
        (90, BF16, 500, 80, "mma"),
        (90, F32, 500, 64, "general"),
        (120, BF16, 500, 128, "mma"),
        (86, BF16, 500, 256, "mma"),
        (75, F16, 500, 128, "mma"),
        (75, F16, 500, 256, "general"),
        (75, BF16, 500, 64, "general"),
    ],
)
def test_the_method_for_each_card(capability, dtype, queries, width, name):
    card = Device("cuda:0", "", 0, 100, capability, SHARED_BYTES[capability])
    q, k = np.empty((1, 4, queries, width), dtype), np.empty((1, 2, 500, width), dtype)
    assert next(each.name for each in methods.METHODS if each.suits(card, q, k)) == name
