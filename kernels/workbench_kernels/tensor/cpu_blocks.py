"""The innermost loops of the CPU's matrix products, in LLVM's portable vectors.

LLVM does not keep a plain loop's sums in vector registers, so these spell them out. A block has as many sums as the
processor's registers can hold. All matrices are float32 unless stated.
"""

import platform
from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from workbench_kernels.cpu_memory import CACHE_LINE, emit_prefetch

_FEATURES = codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")

BLOCK_ROWS, BLOCK_COLUMNS = (8, 32) if LANES == 16 else (6, 16)
DOT_ROWS, DOT_COLUMNS = 3 if LANES == 8 else 4, 4
SQUARE = 8
FLOAT32, BFLOAT16, FLOAT16 = range(3)  # how the second operand of `dot_block` is stored

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_AHEAD_BYTES = 4096  # about what memory delivers to a core while one request is under way


def _floats(count: int) -> Any:
    return ir.VectorType(_FLOAT, count)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _add_product(builder: Any, total: Any, left: Any, right: Any) -> None:
    product = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _following(builder: Any, first: Any, count: int, stop: Any) -> list[Any]:
    """`count` indices from `first`. Past the end of a matrix, a block repeats its first row."""
    indices = [builder.add(first, first.type(i)) for i in range(count)]
    return [builder.select(builder.icmp_signed("<", each, stop), each, first) for each in indices]


def _matrices(context: Any, builder: Any, signature: Any, values: Any, count: int) -> list[tuple[Any, ...]]:
    """For each of the first arguments: a function that gives a pointer to an element, the rows and the columns."""

    def unpack(kind: Any, value: Any) -> tuple[Any, ...]:
        array = context.make_array(kind)(context, builder, value)

        def pointer(row: Any, column: Any, target: Any = _FLOAT) -> Any:
            element = cgutils.get_item_pointer(context, builder, kind, array, [row, column])
            return builder.bitcast(element, target.as_pointer())

        return pointer, *cgutils.unpack_tuple(builder, array.shape)

    return [unpack(signature.args[i], values[i]) for i in range(count)]


@intrinsic
def multiply_block(typing_context: Any, c: Any, a: Any, b: Any, row: Any, column: Any, add: Any) -> Any:
    """BLOCK_ROWS x BLOCK_COLUMNS of c = a @ b, or of c += a @ b. The rows of b and c must be contiguous."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (in_c, _, _), (in_a, height, depth), (in_b, _, _) = _matrices(context, builder, signature, values, 3)
        first_row, column, keeps = values[3:]
        vector, rows = _floats(BLOCK_COLUMNS), _following(builder, first_row, BLOCK_ROWS, height)
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(in_b(loop.index, column, vector), align=4)
            for i, total in zip(rows, sums, strict=True):
                left = builder.load(in_a(i, loop.index, _floats(1)), align=4)
                _add_product(builder, total, _shuffle(builder, left, left, [0] * BLOCK_COLUMNS), right)
        with builder.if_then(keeps):
            for i, total in zip(rows, sums, strict=True):
                builder.store(builder.fadd(builder.load(total), builder.load(in_c(i, column, vector), align=4)), total)
        for i, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), in_c(i, column, vector), align=4)
        return context.get_dummy_value()

    return types.none(c, a, b, types.intp, types.intp, types.boolean), generate


@intrinsic
def copy_square(typing_context: Any, target: Any, source: Any, row: Any, column: Any, by_column: Any) -> Any:
    """SQUARE x SQUARE of target = source. The target's rows are contiguous, and the source's rows or else columns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (in_target, _, _), (in_source, _, _) = _matrices(context, builder, signature, values, 2)
        row, column, by_column = values[2:]
        vector, half = _floats(SQUARE), SQUARE // 2
        rows, columns = ([builder.add(first, first.type(i)) for i in range(SQUARE)] for first in (row, column))

        def store(vectors: list[Any]) -> None:
            for i, each in zip(rows, vectors, strict=True):
                builder.store(each, in_target(i, column, vector), align=4)

        with builder.if_else(by_column) as (transposing, plainly):
            with plainly:
                store([builder.load(in_source(i, column, vector), align=4) for i in rows])
            with transposing:
                vectors = [builder.load(in_source(row, j, vector), align=4) for j in columns]
                # Each round interleaves the first half of the vectors with the second, and three make a transpose.
                zips = [[start + i // 2 + i % 2 * SQUARE for i in range(SQUARE)] for start in (0, half)]
                for _ in range(3):
                    pairs = zip(vectors[:half], vectors[half:], strict=True)
                    vectors = [_shuffle(builder, first, second, lanes) for first, second in pairs for lanes in zips]
                store(vectors)
        return context.get_dummy_value()

    return types.none(target, source, types.intp, types.intp, types.boolean), generate


def _load_widened(builder: Any, pointer: Any, storage: int) -> Any:
    if storage == FLOAT32:
        return builder.load(builder.bitcast(pointer, _floats(LANES).as_pointer()), align=4)
    narrow = builder.load(builder.bitcast(pointer, ir.VectorType(ir.IntType(16), LANES).as_pointer()), align=2)
    if storage == FLOAT16:
        return builder.fpext(builder.bitcast(narrow, ir.VectorType(ir.HalfType(), LANES)), _floats(LANES))
    words = ir.VectorType(_INT32, LANES)
    return builder.bitcast(builder.shl(builder.zext(narrow, words), words([16] * LANES)), _floats(LANES))


def _totals(builder: Any, vectors: list[Any]) -> Any:
    """The sum of each of four vectors, as one vector. The order of the additions is fixed."""

    def add_neighbours(first: Any, second: Any, count: int) -> Any:
        return builder.fadd(*(_shuffle(builder, first, second, range(odd, 2 * count, 2)) for odd in (0, 1)))

    low, high = (add_neighbours(vectors[i], vectors[i + 1], LANES) for i in (0, 2))
    sums = add_neighbours(low, high, LANES)
    while sums.type.count > len(vectors):
        sums = add_neighbours(sums, sums, sums.type.count // 2)
    return sums


@intrinsic
def dot_block(typing_context: Any, c: Any, a: Any, b: Any, storage: Any, row: Any, column: Any, add: Any) -> Any:
    """Up to DOT_ROWS x DOT_COLUMNS of c = a @ b.T, or of c += a @ b.T, for rows of whole vectors.

    b's elements, whatever Numba takes them for, are read as `storage` says and widened in the registers.
    An element's bits do not depend on the size of its block.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (in_c, _, _), (in_a, height, depth), (in_b, width, _) = _matrices(context, builder, signature, values, 3)
        stored_as, first_row, first_column, keeps = values[3:]
        whole, columns = depth.type, _following(builder, first_column, DOT_COLUMNS, width)
        next_column = builder.add(first_column, whole(DOT_COLUMNS))

        def bytes_into(row: Any, offset: Any) -> Any:
            return builder.gep(in_b(row, whole(0), ir.IntType(8)), [offset])

        def block(storage: int, count: int) -> None:
            rows, itemsize = [builder.add(first_row, whole(i)) for i in range(count)], 4 if storage == FLOAT32 else 2
            sums = [[cgutils.alloca_once_value(builder, _floats(LANES)(None)) for _ in columns] for _ in rows]
            with cgutils.for_range_slice(builder, whole(0), depth, whole(LANES)) as (k, _):
                # Later blocks' rows are fetched in the order of their addresses, which memory serves fastest.
                for offset in range(0, DOT_COLUMNS * LANES * itemsize, CACHE_LINE):
                    ahead = builder.add(builder.mul(k, whole(DOT_COLUMNS * itemsize)), whole(_AHEAD_BYTES + offset))
                    emit_prefetch(builder, bytes_into(next_column, ahead))
                lefts = [builder.load(in_a(i, k, _floats(LANES)), align=4) for i in rows]
                for place, j in enumerate(columns):
                    right = _load_widened(builder, bytes_into(j, builder.mul(k, whole(itemsize))), storage)
                    for left, own in zip(lefts, sums, strict=True):
                        _add_product(builder, own[place], left, right)
            for i, own in zip(rows, sums, strict=True):
                totals = _totals(builder, [builder.load(each) for each in own])
                before = [builder.select(keeps, builder.load(in_c(i, j)), _FLOAT(0)) for j in columns]
                for place, j in enumerate(columns):
                    total = builder.extract_element(totals, _INT32(place))
                    builder.store(builder.fadd(before[place], total), in_c(i, j))

        remaining = builder.sub(height, first_row)
        for storage in (FLOAT32, BFLOAT16, FLOAT16) if CONVERTS_FLOAT16 else (FLOAT32, BFLOAT16):
            for count in range(1, DOT_ROWS + 1):
                is_count = builder.icmp_signed(">=" if count == DOT_ROWS else "==", remaining, whole(count))
                with builder.if_then(builder.and_(builder.icmp_signed("==", stored_as, whole(storage)), is_count)):
                    block(storage, count)
        return context.get_dummy_value()

    return types.none(c, a, b, types.intp, types.intp, types.intp, types.boolean), generate
