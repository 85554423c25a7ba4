"""For CPU kernels that work on views: one compiled form for every layout, and a small matrix product.

A call to BLAS would cost more than a product of attention's size, and BLAS cannot read a view with two strides.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench_kernels import cpu

# The sums of one block fill half of AVX2's registers.
BLOCK_ROWS, BLOCK_COLUMNS = 4, 16


def cpu_loop_for_views(*outputs: str, allocates: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Like `cpu.compiled`, which would compile again for each mix of contiguous, strided and read-only arguments.

    A parameter named `scratch` keeps its own type.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        loop = cpu.compiled(fastmath={"contract"}, allocates=allocates, boundscheck=False)(function)
        names = tuple(inspect.signature(function).parameters)
        entries: WeakKeyDictionary[Any, Callable[..., None]] = WeakKeyDictionary()  # an edit brings a new dispatcher

        @functools.wraps(function)
        def call(*arguments: Any) -> None:
            dispatcher = loop.dispatcher
            if dispatcher not in entries:
                named = zip(names, map(typeof, arguments), strict=True)
                kinds = [kind if name == "scratch" else _general(kind, name in outputs) for name, kind in named]
                entries[dispatcher] = dispatcher.compile(tuple(kinds))
            entries[dispatcher](*arguments)

        return call

    return decorate


def _general(kind: Any, is_output: bool) -> Any:
    if isinstance(kind, types.BaseTuple) and len(kind):
        return types.BaseTuple.from_types(
            [_general(each, False) for each in kind], getattr(kind, "instance_class", None)
        )
    return kind.copy(layout="A", readonly=not is_output) if isinstance(kind, types.Array) else kind


@intrinsic
def _multiply_block(typing_context: Any, c: Any, a: Any, b: Any, row: Any, column: Any, add: Any) -> Any:
    """One block of `multiply`. LLVM does not keep a plain loop's sums in vector registers, so this spells them out."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3)]
        first_row, first_column, keep = values[3:]
        vector, whole = ir.VectorType(ir.FloatType(), BLOCK_COLUMNS), first_row.type
        lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), BLOCK_COLUMNS), None)

        def at(operand: int, i: Any, j: Any, kind: Any = vector) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, signature.args[operand], arrays[operand], [i, j])
            return builder.bitcast(pointer, kind.as_pointer())

        height, depth = cgutils.unpack_tuple(builder, arrays[1].shape)
        # Past the last row, a block repeats its first.
        rows = [builder.add(first_row, whole(i)) for i in range(BLOCK_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", each, height), each, first_row) for each in rows]
        starts = [builder.select(keep, builder.load(at(0, i, first_column), align=4), vector(None)) for i in rows]
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(at(2, loop.index, first_column), align=4)
            for i, total in zip(rows, sums, strict=True):
                left = builder.load(at(1, i, loop.index, ir.FloatType()))
                spread = builder.shuffle_vector(builder.insert_element(right, left, whole(0)), right, lane_zero)
                product = builder.fmul(spread, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for i, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), at(0, i, first_column), align=4)
        return context.get_dummy_value()

    return types.none(c, a, b, types.intp, types.intp, types.boolean), generate


@cpu.compiled(allocates=False, boundscheck=False)
def multiply(c: np.ndarray, a: np.ndarray, b: np.ndarray, columns: int, add: bool) -> None:
    """c = a @ b, or c += a @ b, in the first `columns` columns and as far as `a` reaches; all are float32.

    `a` has any strides. `b` and `c` are C-contiguous, and their width is a multiple of BLOCK_COLUMNS.
    """
    for row in range(0, a.shape[0], BLOCK_ROWS):
        for column in range(0, columns, BLOCK_COLUMNS):
            _multiply_block(c, a, b, row, column, add)
