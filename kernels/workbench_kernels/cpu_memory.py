"""Making the best of the CPU's caches: aligned arrays, and prefetching."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64


def aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """In cache lines of its own, so that no SIMD load straddles two, and no thread's store slows another's load."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    flag = ir.IntType(32)
    hint = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    arguments = builder.bitcast(pointer, cgutils.voidptr_t), flag(0), flag(3), flag(1)  # to read, all caches, as data
    builder.call(cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0"), arguments)


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line that lies `index` elements past the array's first. It may be outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit_prefetch(builder, builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]]))

    return types.none(array, types.int64), generate
