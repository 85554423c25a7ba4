"""Tensor cores on any card from sm_75, and on the simulator: products of 16 x 16 tiles of float16 or bfloat16.

    sums += a[row : row + 16, k : k + 16] @ b[k : k + 16, column : column + 16]        # summed in float32

A *fragment* is one lane's share of a tile, so all 32 lanes of a warp make each call together, with the same arguments.
A lane holds eight of a tile's sums, and `place` says which. Matrices have two axes and any strides, and a tile must lie
wholly inside its matrix. That is checked as any index is, and a negative index does not count from the end.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.params import Array, Count, Index, Pack, Registers, Word

__all__ = ["accumulator", "accumulators", "load_a", "load_b", "multiply_add", "place", "store"]

_SUMS = 8
_ROW_BYTES = 16  # ldmatrix reads aligned rows of eight elements


class FragmentOfA(NamedTuple):
    words: Pack
    matrix: Array[Any]  # for its type


class FragmentOfB(NamedTuple):
    words: Pack
    matrix: Array[Any]


@ptx.inline
def accumulators(rows: Count, columns: Count) -> Registers:
    """Zeros for the sums of `rows` x `columns` tiles, of which [i, j] is an `accumulator`. Both counts are literals."""
    sums = cuda.local.array((rows, columns, _SUMS), np.float32)
    for i in ptx.unrolled(rows):
        for j in ptx.unrolled(columns):
            for n in ptx.unrolled(_SUMS):
                sums[i, j, n] = 0
    return sums


@ptx.inline
def accumulator() -> Registers:
    """Zeros for this lane's sums of one tile, as a local array of eight float32."""
    return accumulators(1, 1)[0, 0]


def place(n: Index) -> tuple[Index, Index]:
    """The row and the column, within a tile, of this lane's sum n."""
    return (cuda.laneid >> 2) + 8 * (n >> 1 & 1), 2 * (cuda.laneid & 3) + 8 * (n >> 2) + (n & 1)


def load_a(matrix: Array[Any], row: Index, column: Index) -> FragmentOfA:
    """The tile that starts at matrix[row, column], as the left operand of a product."""
    return FragmentOfA(_load(matrix, row, column, False), matrix)


def load_b(matrix: Array[Any], row: Index, column: Index) -> FragmentOfB:
    """The tile that starts at matrix[row, column], as the right operand of a product."""
    return FragmentOfB(_load(matrix, row, column, True), matrix)


def multiply_add(sums: Registers, a: FragmentOfA, b: FragmentOfB) -> None:
    """sums += a @ b, for an `accumulator` and the results of `load_a` and `load_b`."""
    is_bfloat16 = _are_bfloat16(sums, a, b)
    ptx.accumulate(is_bfloat16, sums, 0, a.words, b.words[0], b.words[1])
    ptx.accumulate(is_bfloat16, sums, 1, a.words, b.words[2], b.words[3])


def store(matrix: Array[Any], row: Index, column: Index, sums: Registers) -> None:
    """Round an accumulator to the matrix's float type, and write it to the tile that starts at matrix[row, column]."""
    for n in ptx.unrolled(_SUMS):
        down, across = place(n)
        matrix[_unsigned(row + down, column + across)] = sums[n]


def _unsigned(row: Index, column: Index) -> tuple[Index, Index]:
    """So that a negative index is out of bounds, since ldmatrix could not count it from the end."""
    return np.uint32(row), np.uint32(column)


def _load(matrix: Array[Any], row: Index, column: Index, is_b: bool) -> Pack:
    """The tile's four 8 x 8 quarters, column by column. Those of the right operand are each transposed."""
    _require_operand(matrix)
    if _suits_ldmatrix(matrix, row, column):
        lane = cuda.laneid
        own_row, own_column = row + (lane & 15), column + 8 * (lane >> 4)
        _ = matrix[_unsigned(own_row, own_column + 7)]  # only so that debug=True checks the index
        address = ptx.shared_address(matrix, own_row * (matrix.strides[0] >> 1) + own_column)
        return ptx.load_transposed(address) if is_b else ptx.load_matrices(address)
    return (
        _pair(matrix, row, column, is_b),
        _pair(matrix, row + 8, column, is_b),
        _pair(matrix, row, column + 8, is_b),
        _pair(matrix, row + 8, column + 8, is_b),
    )


def _suits_ldmatrix(matrix: Array[Any], row: Index, column: Index) -> bool:
    if not ptx.is_shared(matrix) or matrix.strides[1] != 2:
        return False
    return (ptx.shared_address(matrix, 0) | matrix.strides[0] | 2 * column) & (_ROW_BYTES - 1) == 0


def _pair(matrix: Array[Any], row: Index, column: Index, is_b: bool) -> Word:
    """This lane's word of the quarter that starts at matrix[row, column]."""
    down, across = place(0)
    if is_b:
        low, high = matrix[_unsigned(row + across, column + down)], matrix[_unsigned(row + across + 1, column + down)]
    else:
        low, high = matrix[_unsigned(row + down, column + across)], matrix[_unsigned(row + down, column + across + 1)]
    return ptx.pack(matrix, (np.float32(low), np.float32(high)))[0]


@intrinsic
def _require_operand(typing_context: Any, matrix: Any) -> Any:
    if not isinstance(matrix, types.Array) or matrix.ndim != 2 or compat.float_format(matrix.dtype) in ("f32", None):
        raise compat.NumbaError(f"tensor cores take a float16 or bfloat16 array with two axes, not {matrix}")
    return types.none(matrix), lambda context, *_: context.get_dummy_value()


@intrinsic
def _are_bfloat16(typing_context: Any, sums: Any, a: Any, b: Any) -> Any:
    """It also refuses arguments that would multiply to nonsense."""
    is_accumulator = isinstance(sums, types.Array) and (sums.ndim, sums.dtype) == (1, types.float32)
    if not is_accumulator or [getattr(each, "instance_class", None) for each in (a, b)] != [FragmentOfA, FragmentOfB]:
        raise compat.NumbaError(
            "multiply_add takes one accumulator, a result of load_a and one of load_b, in that order"
        )
    left, right = (compat.float_format(each[1].dtype) for each in (a, b))
    if left != right:
        raise compat.NumbaError("multiply_add takes two operands of one type, not one float16 and one bfloat16")
    return types.boolean(sums, a, b), lambda context, *_: context.get_constant(types.boolean, left == "bf16")
