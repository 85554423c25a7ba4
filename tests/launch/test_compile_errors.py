"""A kernel that does not compile gets a short message with the user's own line."""

import linecache
import math

import numpy as np
import pytest
from numba import cuda

from tests.launch.samples import axpy
from workbench.launch import CompileError, In, InOut, intrinsics, kernel

WEIGHTS = [1, 2]
CELL = "/tmp/ipykernel_7/123.py"
X = np.ones(4, np.float32)


def halves(x, i):
    return x[i / 2]


def clipped(value):
    value + 1


def launch_in_a_cell(line, device, monkeypatch):
    text = f"def mine(x: InOut[np.float32], y: In[np.float32]):\n    i = cuda.grid(1)\n    {line}\n    x[1] = 0\n"
    monkeypatch.setitem(linecache.cache, CELL, (len(text), None, text.splitlines(keepends=True), CELL))
    names = {"np": np, "math": math, "cuda": cuda, "In": In, "InOut": InOut, "intrinsics": intrinsics}
    names |= {"TABLE": X, "clipped": clipped}
    exec(compile(text, CELL, "exec"), scope := names | {"__name__": "__main__", "WEIGHTS": WEIGHTS, "halves": halves})
    with pytest.raises(CompileError) as caught:
        kernel(scope["mine"]).launch(X.copy(), X, grid=1, block=1, device=device)
    return caught.value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x[i / 2] = 1", "an index must be an integer, not float64. Divide with //"),
        ("x[i] = y[i, 0]", "a 1-dimensional array cannot take 2 indices"),
        ("i = cuda.blockIdx.x * cuda.blockDim", "need .x, .y or .z"),
        ("i = cuda.threadidx.x", "cuda has no 'threadidx'. Did you mean 'threadIdx'?"),
        ("x[i] = math.sqr(x[i])", "Did you mean 'sqrt'?"),
        ("y[i] = 1", "In parameter (y)"),
        ("x[i] = WEIGHT", "'WEIGHT' is not defined. Did you mean 'WEIGHTS'?"),
        ("x[i] = WEIGHTS[0]", "'WEIGHTS' is of type list"),
        ("x[i] = np.exp(x[i])", "NumPy's exp"),
        ("x[i] = np.random.rand()", "numba.cuda.random"),
        ("x[i] = [x[0], x[1]][i]", "cannot make an array or a list"),
        ("t = cuda.shared.array(x.size, np.float32)", "literals, globals or Const"),
        ("x[i] = x[i][0]", "a single float32"),
        ("x[i] = x[i] << 1", "the operator << does not take (float32, int)"),
        ("x[i] = halves(x)", "missing a required argument: 'i'"),
        ("x[i] = cuda.grid()", "ndim"),
        ("x[i] = intrinsics.warp_sum(x)", "does not compile"),
        ("TABLE[i] = y[i]", "does not compile: a global array (TABLE) is compiled in"),
        ("cuda.atomic.add(TABLE, 0, y[i])", "does not compile: a global array (TABLE) is compiled in"),
        ("y[i] += TABLE[i]", "does not compile: an In parameter (y)"),
        ("global TABLE; TABLE = x", "cannot assign to a global"),
        ("x[i] = x[i] ^ 2", "a power is written **"),
        ("x[i] = x.shape(0)", "indexed with [ ]"),
        ("x[i] = x.size()", "leave out the ( )"),
        ("for j in x.size: x[j] = 1", "write range(...)"),
        ("i, j = cuda.grid(1)", "cuda.grid(2) gives two"),
        ("cuda.atomic.add(x[i], 1)", "cuda.atomic.add(array, index, value)"),
        ("x[i] = exp(x[i])", "Did you mean 'math.exp'?"),
        ("x[i] = math.exp(y)", "one element at a time"),
        ("x[i] = x[::2].ravel()[0]", "only a C-contiguous array"),
    ],
)
def test_the_cause_and_the_line_are_all_that_is_said(line, cause, device, monkeypatch):
    first, second = str(launch_in_a_cell(line, device, monkeypatch)).splitlines()
    assert first.startswith("mine does not compile: ") and cause in first
    assert second == f"In a cell, line 3: {line}"
    axpy.launch(1, X, X.copy(), over=X.size, device=device)


def test_a_mistake_in_a_helper_shows_its_line_and_the_call(device, monkeypatch):
    error = launch_in_a_cell("x[0] = halves(x, i)", device, monkeypatch)
    _, inner, outer = str(error).splitlines()
    assert inner == f'File "{__file__}", line {halves.__code__.co_firstlineno + 1}: return x[i / 2]'
    assert outer == "In a cell, line 3: x[0] = halves(x, i)"
    assert "candidate implementations" in error.details


def test_a_helper_that_returns_nothing_is_blamed(device, monkeypatch):
    cause, inner, outer = str(launch_in_a_cell("x[0] = 2 * clipped(x[0])", device, monkeypatch)).splitlines()
    assert "clipped can end here without returning a value" in cause
    assert inner.endswith("value + 1") and outer.endswith("clipped(x[0])")


def test_a_returned_value_is_not_dropped_in_silence(device, monkeypatch):
    assert "cannot return a value" in str(launch_in_a_cell("return x[i]", device, monkeypatch))
