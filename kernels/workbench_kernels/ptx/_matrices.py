"""The tensor cores' instructions from sm_75 on, mma and ldmatrix, each with its plain equivalent.

A whole warp calls them. They work on 8 x 8 matrices, of which lane l holds row l // 4, columns 2 * (l % 4) and the
next: two 16-bit elements in one word, or two float32 sums. The right operand of a product is held transposed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from workbench_kernels.params import Float32, Index, Pack, Registers, SharedAddress, Word
from workbench_kernels.ptx._arrays import at_shared_address, take
from workbench_kernels.ptx._common import FULL_WARP, unpack_bf16
from workbench_kernels.ptx._floats import unpack
from workbench_kernels.ptx._instruction import instruction


def _of_lane(word: Word, lane: Index) -> Word:
    return np.uint32(cuda.shfl_sync(FULL_WARP, np.int32(word), lane))


def _unpack_f16(word: Word) -> Pack:
    return unpack(np.float16, (word,))


def _mma(form: str, widen: Callable[[Word], Pack], since: int) -> Any:
    """c + a @ b, for a [16, 16] in four words, b [16, 8] in two, and c [16, 8] in four sums."""

    def dot(left: Word, right: Word) -> Float32:
        these, those = widen(left), widen(right)
        return these[0] * those[0] + these[1] * those[1]

    def by_shuffles(a0: Word, a1: Word, b: Word, *c: Float32) -> Pack:
        (c0, c1, c2, c3), row, column = c, cuda.laneid // 4, 2 * (cuda.laneid % 4)
        for k in range(4):
            upper, lower = _of_lane(a0, 4 * row + k), _of_lane(a1, 4 * row + k)
            left, right = _of_lane(b, 4 * column + k), _of_lane(b, 4 * (column + 1) + k)
            c0, c1 = c0 + dot(upper, left), c1 + dot(upper, right)
            c2, c3 = c2 + dot(lower, left), c3 + dot(lower, right)
        return c0, c1, c2, c3

    def in_two_halves(a0: Word, a1: Word, a2: Word, a3: Word, b0: Word, b1: Word, *c: Float32) -> Pack:
        half = of_depth_8(a0, a1, b0, c[0], c[1], c[2], c[3])
        return of_depth_8(a2, a3, b1, half[0], half[1], half[2], half[3])

    name = f"mma.sync.aligned.m16n8kDEPTH.row.col.f32.{form}.{form}.f32"
    text = name.replace("DEPTH", "8") + " {$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $8, $9, $10};"
    of_depth_8 = instruction(text, "f32 " * 4, "u32 " * 3 + "f32 " * 4, volatile=True, since=since, plain=by_shuffles)
    text = name.replace("DEPTH", "16") + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    return instruction(text, "f32 " * 4, "u32 " * 6 + "f32 " * 4, volatile=True, since=80, plain=in_two_halves)


mma_f16 = _mma("f16", _unpack_f16, since=75)
mma_bf16 = _mma("bf16", unpack_bf16, since=80)


def accumulate(is_bfloat16: bool, sums: Registers, n: Index, a: Pack, b0: Word, b1: Word) -> None:
    """Add a 16 x 16 by 16 x 8 product to sums[4 n : 4 n + 4], which are those of columns 8 n to 8 n + 7."""
    c = take(sums, 4 * n, 4)
    if is_bfloat16:
        c = mma_bf16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    else:
        c = mma_f16(a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3])
    sums[4 * n], sums[4 * n + 1], sums[4 * n + 2], sums[4 * n + 3] = c


def _element(rows: SharedAddress, row: Index, column: Index) -> Word:
    """Of the row whose address the lane `row` has given."""
    return at_shared_address(_of_lane(rows, row), 8, np.uint16)[column]


def _word(rows: SharedAddress, matrix: Index, is_transposed: bool) -> Word:
    row, column = cuda.laneid // 4, 2 * (cuda.laneid % 4)
    if is_transposed:
        low, high = _element(rows, 8 * matrix + column, row), _element(rows, 8 * matrix + column + 1, row)
    else:
        low, high = _element(rows, 8 * matrix + row, column), _element(rows, 8 * matrix + row, column + 1)
    return np.uint32(low | high << 16)


def _ldmatrix(is_transposed: bool) -> Any:
    """Four matrices from shared memory. Lane l gives the address of row l % 8 of matrix l // 8, a multiple of 16."""

    def by_shuffles(rows: SharedAddress) -> Pack:
        first, second = _word(rows, 0, is_transposed), _word(rows, 1, is_transposed)
        return first, second, _word(rows, 2, is_transposed), _word(rows, 3, is_transposed)

    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if is_transposed else ''}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    return instruction(text, "u32 " * 4, "u32", volatile=True, plain=by_shuffles)


load_matrices = _ldmatrix(is_transposed=False)
load_transposed = _ldmatrix(is_transposed=True)
