"""The hash and the search on the CPU. Every carry and borrow is corrected, so this is also the GPU's referee.

A state is uint64[12] of any representatives. The functions are serial and release the GIL; callers bring the threads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench_kernels import cpu
from workbench_kernels.mining.poseidon2.constants import (
    DIAGONAL,
    INITIAL_CONSTANTS,
    LANES,
    OUTER_ROUNDS,
    PARTIAL_CONSTANTS,
    PARTIAL_ROUNDS,
    TERMINAL_CONSTANTS,
    P,
)
from workbench_kernels.mining.search import Words, report_on_cpu

_P, _ZERO, _HALF = np.uint64(P), np.uint64(0), np.uint64(32)
_LOW = np.uint64(2**32 - 1)  # a mask, and also 2^64 mod p

# What each of the 9 external layers adds to the lanes, and each partial round to lane 0: the next round's constants.
_AFTER_EXTERNAL = np.zeros((2 * OUTER_ROUNDS + 1, LANES), np.uint64)
_AFTER_EXTERNAL[:OUTER_ROUNDS] = INITIAL_CONSTANTS
_AFTER_EXTERNAL[OUTER_ROUNDS + 1 : -1] = TERMINAL_CONSTANTS[1:]


@intrinsic
def _multiply_add(typing_context: Any, a: Any, b: Any, low: Any, high: Any) -> Any:
    """The low and high words of a * b + low + high * 2^64, by the processor's 64 x 64 -> 128-bit multiply."""
    result = types.UniTuple(types.uint64, 2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide, word = ir.IntType(128), ir.IntType(64)
        a, b, low, high = (builder.zext(value, wide) for value in values)
        total = builder.add(builder.mul(a, b), builder.or_(low, builder.shl(high, wide(64))))
        halves = [builder.trunc(total, word), builder.trunc(builder.lshr(total, wide(64)), word)]
        return context.make_tuple(builder, result, halves)

    return result(*[types.uint64] * 4), generate


@intrinsic
def swap_bytes(typing_context: Any, value: Any) -> Any:
    return value(value), lambda context, builder, signature, values: builder.bswap(values[0])


def add(a: np.uint64, b: np.uint64) -> np.uint64:
    """For `b` below p, so that the correction cannot carry again."""
    total = a + b
    return total + (_LOW if total < b else _ZERO)


def _reduce(low: np.uint64, high: np.uint64) -> np.uint64:
    top = high >> _HALF
    return add(low - top - (_LOW if low < top else _ZERO), (high & _LOW) * _LOW)


def multiply(a: np.uint64, b: np.uint64) -> np.uint64:
    return _reduce(*_multiply_add(a, b, _ZERO, _ZERO))


def canonical(element: np.uint64) -> np.uint64:
    return element - _P if element >= _P else element


def _seventh_power(x: np.uint64) -> np.uint64:
    second = multiply(x, x)
    return multiply(multiply(second, x), multiply(second, second))


def _mix_block(state: np.ndarray, first: int, shift: np.uint64) -> tuple[Any, Any, Any, Any]:
    """The 4 x 4 matrix on one 32-bit half of four lanes, which leaves room for the sums."""
    a, b = (state[first] >> shift) & _LOW, (state[first + 1] >> shift) & _LOW
    c, d = (state[first + 2] >> shift) & _LOW, (state[first + 3] >> shift) & _LOW
    total = a + b + c + d
    return total + a + b + b, total + b + c + c, total + c + d + d, total + d + a + a


def _external_layer(state: np.ndarray, layer: int) -> None:
    lows = _mix_block(state, 0, _ZERO), _mix_block(state, 4, _ZERO), _mix_block(state, 8, _ZERO)
    highs = _mix_block(state, 0, _HALF), _mix_block(state, 4, _HALF), _mix_block(state, 8, _HALF)
    for row in range(4):
        for block in range(3):
            constant = _AFTER_EXTERNAL[layer, 4 * block + row]
            low = lows[0][row] + lows[1][row] + lows[2][row] + lows[block][row] + (constant & _LOW)
            high = highs[0][row] + highs[1][row] + highs[2][row] + highs[block][row] + (constant >> _HALF)
            state[4 * block + row] = add(high << _HALF, low + (high >> _HALF) * _LOW)


def _partial_round(state: np.ndarray, number: int) -> None:
    state[0] = _seventh_power(add(state[0], PARTIAL_CONSTANTS[number]))
    low = high = _ZERO
    # Lane 0 comes last, so that the rest is summed while its S-box is under way.
    for lane in range(LANES - 1, -1, -1):
        low, high = _multiply_add(state[lane], np.uint64(1), low, high)
    for lane in range(LANES):
        state[lane] = _reduce(*_multiply_add(state[lane], DIAGONAL[lane], low, high))


@cpu.compiled(allocates=False, boundscheck=False)
def permute(state: np.ndarray) -> None:
    for layer in range(2 * OUTER_ROUNDS + 1):
        if layer:
            for lane in range(LANES):
                state[lane] = _seventh_power(state[lane])
        _external_layer(state, layer)
        if layer == OUTER_ROUNDS:
            for number in range(PARTIAL_ROUNDS):
                _partial_round(state, number)
            for lane in range(LANES):
                state[lane] = add(state[lane], TERMINAL_CONSTANTS[0, lane])


@cpu.compiled(allocates=False, boundscheck=False)
def absorb(state: np.ndarray, words: np.ndarray, rate: int) -> None:
    """Add uint32 `words` to the state, and permute after each whole block. They may end inside a block."""
    for i in range(words.size):
        state[i % rate] = add(state[i % rate], np.uint64(words[i]))
        if i % rate == rate - 1:
            permute(state)


def _squeeze(state: np.ndarray, digest: np.ndarray) -> None:
    for lane in range(8):
        if lane == 4:
            permute(state)
        digest[lane] = canonical(state[lane % 4])


@cpu.compiled(boundscheck=False)
def sponge(words: np.ndarray, rate: int, digests: np.ndarray) -> None:
    """From padded uint32[messages, blocks * rate] to uint64[messages, 8]."""
    for row in range(len(words)):
        state = np.zeros(LANES, np.uint64)
        absorb(state, words[row], rate)
        _squeeze(state, digests[row])


@cpu.compiled(boundscheck=False)
def search(midstate: Words, first: int, count: int, target_top: np.uint64, reported: np.ndarray, legacy: bool) -> int:
    """The filter that `workbench_kernels.mining.search` describes. Returns how many nonces passed it."""
    rate = 4 if legacy else 8
    state, digest = np.empty(LANES, np.uint64), np.empty(8, np.uint64)
    digest_words, padding = digest.view(np.uint32), np.zeros(rate, np.uint32)
    padding[0] = padding[1] = 1
    passed = 0
    for offset in range(count):
        for lane in range(LANES):
            state[lane] = midstate[lane]
        state[rate - 1] = add(state[rate - 1], np.uint64(swap_bytes(np.uint32(first + offset))))
        permute(state)
        absorb(state, padding, rate)
        if legacy:
            _squeeze(state, digest)
            state.fill(0)
            absorb(state, digest_words, rate)
            absorb(state, padding, rate)
        top = swap_bytes(canonical(state[0]))
        if top <= target_top:
            passed = report_on_cpu(passed, reported, offset, top)
    return passed
