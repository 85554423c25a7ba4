"""Every kernel of these operations compiles with no spill, local memory or float64. No GPU is needed."""

import importlib

import numpy as np
import pytest

from workbench import tensor
from workbench.tensor import _operation
from workbench_kernels.tensor.rows import Team

adamw, clipping, cross_entropy, dropout, elementwise, embedding, rmsnorm, softmax, swiglu = (
    importlib.import_module(f"workbench.tensor.ops.{name}")
    for name in "adamw clipping cross_entropy dropout elementwise embedding rmsnorm softmax swiglu".split()  # noqa: SIM905
)


def launches(dtype, ragged=False, held=True):
    """Each kernel with arguments of the types that its wrapper gives it."""
    x, flat = tensor.zeros((8, 8), dtype, "cpu"), tensor.zeros(8, dtype, "cpu")
    f32, table = np.zeros(8, np.float32), np.zeros((8, 8), np.float32)
    ints, keys = np.zeros(8, np.int32), np.zeros(8, np.int64)
    vector, team, overflow = 16 // x.itemsize, Team(0, 8, 8, ragged, held), None if held else table
    settings = adamw._settings((0.9, 0.99), 1e-8, 0.1, 1.0, 1.0)
    forward, backward = rmsnorm._forward.by_cluster[1], rmsnorm._backward.by_cluster[1]
    losses = cross_entropy._cross_entropy.by_cluster[1]
    return {
        "rmsnorm": (forward, x, None, flat, None, x, 0, team, 8, 0),
        "add_rmsnorm": (forward, x, x, flat, x, x, 0, team, 8, 8),
        "rmsnorm_backward": (backward, x, x, x, flat, x, table, overflow, 0, team, 8, 8, 8, 8),
        "softmax": (softmax._forward.by_cluster[1], x, x, False, team, 8),
        "softmax_backward": (softmax._backward.by_cluster[1], x, x, x, False, team, 8, 8),
        "cross_entropy": (losses, x, ints, None, f32, f32, x, None, 0, 1, team, 8),
        "add_parts": (rmsnorm._add_parts, table, f32),
        "count_targets": (cross_entropy._count_targets, ints, 8, 0, f32, ints),
        "add_losses": (cross_entropy._add_losses, f32, f32, f32),
        "add": (elementwise._add, flat, flat, None, flat, None, 1, vector, 1),
        "multiply": (elementwise._multiply, flat, None, None, f32, None, 1, 4, 2),
        "swiglu": (swiglu._forward, flat, None, None, flat, None, 1, vector, 2),
        "swiglu_backward": (swiglu._backward, x, x, x, x, x, 1, vector, 1),
        "dropout": (dropout._dropout, flat, flat, ints, 0, 0, 0, 1, 0, vector),
        "adamw": (adamw._adamw, f32, f32, f32, f32, flat, ints, f32, f32, ints, 1, 1, settings, 4),
        "add_squares": (clipping._add_squares, flat, f32),
        "root_of_sum": (clipping._root_of_sum, f32, f32),
        "clip": (clipping._clip, flat, f32, 1, vector),
        "gather": (embedding._gather, x, ints, x, ints, vector),
        "sort_tiles": (embedding._sort_tiles, ints, 8, keys, ints),
        "merge_tiles": (embedding._merge_tiles, keys, keys),
        "add_continuations": (embedding._add_continuations, x, keys, table, 4),
        "add_runs": (embedding._add_runs, x, keys, table, table, 4),
        "copy_strided": (_operation._copy_strided, keys.reshape(2, 4), keys.reshape(2, 4)),
    }


NAMES = list(launches("float32"))
ROW_KERNELS = NAMES[:6]
WIDE = [*ROW_KERNELS, "add", "swiglu", "swiglu_backward", "dropout", "adamw", "add_squares", "clip", "gather"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["bfloat16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("f2", "f4"))])
def test_compiles_cleanly(name, dtype, compiles_cleanly):
    report = compiles_cleanly(*launches(dtype)[name])
    if name in WIDE:
        assert "cp.async.cg" in report.ptx if name in ROW_KERNELS else ".v4." in report.ptx or ".v2.b64" in report.ptx


@pytest.mark.slow
@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize("held", [True, False])
def test_the_forms_for_odd_and_very_wide_rows_compile_cleanly(name, held, compiles_cleanly):
    compiles_cleanly(*launches("bfloat16", ragged=True, held=held)[name])
