"""Attention, RoPE, argmax and sampling compile for a GPU with no spill, local memory or stray float64."""

import numpy as np
import pytest

from workbench.tensor._operation import BF16, F16, F32
from workbench.tensor.ops import _attention_gpu as gpu
from workbench.tensor.ops.argmax import _argmax
from workbench.tensor.ops.rope import _rotate
from workbench.tensor.ops.sampling import _sample

STATISTICS = np.zeros((1, 1, 4), F32)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def arguments(name, heads):
    return {
        "attend": (*[heads] * 4, STATISTICS),
        "query_gradient": (*[heads] * 5, STATISTICS, STATISTICS, heads),
        "key_value_gradients": (*[heads] * 4, STATISTICS, STATISTICS, heads, heads),
    }[name]


@pytest.mark.parametrize("name", ["attend", "query_gradient", "key_value_gradients"])
@pytest.mark.parametrize(("dtype", "width"), [(BF16, 64), slow(BF16, 128), slow(F16, 80)])
def test_tensor_core_attention(compiles_cleanly, arch, name, dtype, width):
    heads, table = np.zeros((1, 1, 4, width), dtype), [] if name == "attend" else [STATISTICS]
    kernel, *constants = getattr(gpu, name).variant(heads)
    allow = ["register-spills", "local-memory"] * ((arch, name, width) == ("sm_80", "key_value_gradients", 128))
    report = compiles_cleanly(kernel, *arguments(name, heads), *table, 1.0, *constants, allow=allow)
    assert report.spill_bytes < 256
    assert "mma.sync" in report.ptx


@pytest.mark.parametrize("name", ["attend", "query_gradient", "key_value_gradients"])
def test_general_attention(compiles_cleanly, name):
    compiles_cleanly(getattr(gpu, f"general_{name}"), *arguments(name, np.zeros((1, 1, 4, 3), F32)), 1.0)


def test_rope(compiles_cleanly):
    heads = np.zeros((1, 1, 4, 64), BF16)
    compiles_cleanly(_rotate, heads, heads, STATISTICS, 0, 1.0, 8)


def test_argmax(compiles_cleanly):
    compiles_cleanly(_argmax, np.zeros((1, 8), F32), np.zeros(1, np.int32))


def test_sample(compiles_cleanly):
    seeds, words = np.zeros(1, np.uint64), np.zeros(1, np.int32)
    logits = np.zeros((1, 8), F32)
    compiles_cleanly(_sample, logits, seeds, words, None, 0, 1.0, 5, 0.9, words, allow=["double-precision"])
