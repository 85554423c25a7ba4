"""The small functions that the code which `tensor.rowwise` writes is made of, beside those of `rows`."""

import math
from collections.abc import Callable

import numpy as np
from numba import cuda

from workbench_kernels import collectives, cpu, ptx
from workbench_kernels.collectives import WARP, Pair
from workbench_kernels.params import Float32, Index, Word
from workbench_kernels.tensor.cpu_math import flip_negative

_PARTIALS = 2 * WARP  # two for each warp of the largest block


def where(condition: bool, a: Float32, b: Float32) -> Float32:
    return a if condition else b


def _unfused(name: str, plain: object) -> object:
    """With its rounding spelt out, an instruction never becomes part of a fused multiply-add."""
    return ptx.instruction(f"{name}.rn.f32 $0, $1, $2;", "f32", "f32 f32", plain=plain)  # type: ignore[arg-type]


def _reduction(merge: Callable[[Float32, Float32], Float32], neutral: Float32) -> Callable[..., Pair]:
    """Like `collectives.reduce_pair`, with half the shuffles and one barrier, which a formula's several rounds need.

    The even lanes take the first value and the odd lanes the second. `turn` must be 0 and 1 in turns, so that a warp
    that runs ahead does not overwrite what another has yet to read.
    """

    def in_warp(pair: Pair, lanes: Index) -> Pair:
        return collectives.butterfly(merge, pair[0], lanes), collectives.butterfly(merge, pair[1], lanes)

    def reduce(first: Float32, second: Float32, blocks: Index, turn: Index) -> Pair:
        of_warps = cuda.shared.array((2, _PARTIALS), np.float32)
        threads, thread = np.uint32(cuda.blockDim.x), np.uint32(cuda.threadIdx.x)
        if threads == 1:
            return first, second
        is_odd, lane = thread & 1 == 1, np.uint32(thread & (WARP - 1))
        mine = merge(second if is_odd else first, ptx.shuffle_xor(first if is_odd else second, 1))
        for step in ptx.unrolled(4):
            merged = merge(mine, ptx.shuffle_xor(mine, 2 << step))
            mine = merged if threads > 2 << step else mine
        if threads > WARP:
            if lane < 2:
                of_warps[turn, np.uint32(2 * (thread >> 5) + lane)] = mine
            cuda.syncthreads()
            count = np.uint32(threads >> 4)
            mine = of_warps[turn, lane] if lane < count else neutral
            if lane + WARP < count:
                mine = merge(mine, of_warps[turn, np.uint32(lane + WARP)])
            for step in ptx.unrolled(4):
                mine = merge(mine, ptx.shuffle_xor(mine, 2 << step))
        other = ptx.shuffle_xor(mine, 1)
        return collectives.reduce_over_cluster(in_warp, (other, mine) if is_odd else (mine, other), blocks)

    return reduce


def _per_column(total: Float32, width: Float32) -> Float32:
    """total / width. A step of Newton's method makes it as exact as a division, which would cost more."""
    share = ptx.reciprocal(width)
    rough = total * share
    return cuda.fma(cuda.fma(-rough, width, total), share, rough) if math.isfinite(rough) else rough


ON_GPU = {
    "totals": _reduction(lambda a, b: a + b, np.float32(0)),
    "maxima": _reduction(lambda a, b: ptx.maximum_or_nan(a, b), np.float32(-np.inf)),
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
