"""The small functions that the code which `tensor.rowwise` writes is made of, beside those of `rows`."""

import math

import numpy as np
from numba import cuda

from workbench_kernels import cpu, ptx
from workbench_kernels.params import Float32, Word
from workbench_kernels.tensor.cpu_math import flip_negative


def where(condition: bool, a: Float32, b: Float32) -> Float32:
    return a if condition else b


def _unfused(name: str, plain: object) -> object:
    """With its rounding spelt out, an instruction never becomes part of a fused multiply-add."""
    return ptx.instruction(f"{name}.rn.f32 $0, $1, $2;", "f32", "f32 f32", plain=plain)  # type: ignore[arg-type]


def _per_column(total: Float32, width: Float32) -> Float32:
    """total / width. A step of Newton's method makes it as exact as a division, which would cost more."""
    share = ptx.reciprocal(width)
    rough = total * share
    return cuda.fma(cuda.fma(-rough, width, total), share, rough) if math.isfinite(rough) else rough


ON_GPU = {
    "per_column": _per_column,
    "ZERO": np.float32(0),
    "MINUS_INFINITY": np.float32(-np.inf),
    "maximum": ptx.maximum_or_nan,
    "minimum": lambda a, b: -ptx.maximum_or_nan(-a, -b),
    "sqrt": ptx.instruction("sqrt.approx.f32 $0, $1;", "f32", "f32", plain=lambda x: math.sqrt(x)),
    "unfused_add": _unfused("add", lambda a, b: a + b),
    "unfused_subtract": _unfused("sub", lambda a, b: a - b),
    "unfused_multiply": _unfused("mul", lambda a, b: a * b),
}


@cpu.compiled(fastmath={"reassoc"}, inline=True, boundscheck=False)
def _add_in_any_order(total: float, term: Float32) -> float:
    """Only the sum may be reordered for SIMD, and not the formula around it."""
    return total + term


def _rank(x: Float32) -> Word:
    """An integer in the floats' order, with NaN highest. A loop over the maximum of floats would stay scalar."""
    return flip_negative(np.float32(x if x == x else np.float32(np.nan)).view(np.int32))


ON_CPU = {
    "per_column": np.divide,
    "maximum": lambda a, b: a if (a > b) | (a != a) else b,
    "minimum": lambda a, b: a if (a < b) | (a != a) else b,
    "add_in_any_order": _add_in_any_order,
    "LOWEST_RANK": np.int32(-(2**31)),
    "rank": _rank,
    "ranked": lambda rank: np.int32(flip_negative(rank)).view(np.float32),
}
