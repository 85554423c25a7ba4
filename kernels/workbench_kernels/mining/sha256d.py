"""Bitcoin's hash, SHA-256 applied twice to an 80-byte block header, as plain Python for the GPU and the CPU.

    hash = int.from_bytes(sha256(sha256(header + nonce.to_bytes(4, "little")).digest()).digest(), "little")

The header's first 64 bytes do not depend on the nonce, so they are compressed once, into the midstate. A nonce then
takes two compressions. Everything is a tuple of uint32 and there are no loops, so the words stay in registers, the
compiler drops what the hash's top 64 bits do not need, and the CPU can hash a nonce in each SIMD lane.

Numba computes integers in 64 bits, so each result is cut back with np.uint32 at once, which lets LLVM narrow it.
"""

import math
from typing import TypeAlias

import numpy as np

from workbench_kernels.params import Index

Words: TypeAlias = tuple[np.uint32, ...]

_PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]
# FIPS 180-4 takes its constants from the fractional parts of the primes' square roots and cube roots.
INITIAL_STATE = tuple(np.uint32(int(math.sqrt(prime) % 1 * 2**32)) for prime in _PRIMES[:8])
ROUND_CONSTANTS = tuple(np.uint32(int(math.cbrt(prime) % 1 * 2**32)) for prime in _PRIMES)


def _padding(words: int, message_bytes: int) -> Words:
    """A one bit, zeros, and the message's length in bits."""
    return tuple(map(np.uint32, [0x80000000, *[0] * (words - 2), 8 * message_bytes]))


_HEADER_PADDING, _DIGEST_PADDING = _padding(12, 80), _padding(8, 32)


def _add(x: np.uint32, y: np.uint32) -> np.uint32:
    return np.uint32(x + y)


def _rotate(x: np.uint32, bits: int) -> np.uint32:
    return np.uint32(np.uint32(x >> bits) | np.uint32(x << (32 - bits)))


def _mix(x: np.uint32, y: np.uint32, z: np.uint32) -> np.uint32:
    return np.uint32(x ^ y ^ z)


def _swap_bytes(x: np.uint32) -> np.uint32:
    return np.uint32(_rotate(x, 8) & 0xFF00FF00 | _rotate(x, 24) & 0x00FF00FF)


def _round(state: Words, schedule: Words, number: Index) -> tuple[Words, Words]:
    """`schedule` is a window on the message schedule: this round's word and the 15 after it."""
    a, b, c, d, e, f, g, h = state
    choice, majority = np.uint32(g ^ (e & (f ^ g))), np.uint32((a & b) | (c & (a | b)))
    big_sigma0 = _mix(_rotate(a, 2), _rotate(a, 13), _rotate(a, 22))
    big_sigma1 = _mix(_rotate(e, 6), _rotate(e, 11), _rotate(e, 25))
    t1 = _add(_add(_add(ROUND_CONSTANTS[number], schedule[0]), h), _add(choice, big_sigma1))
    state = _add(t1, _add(big_sigma0, majority)), a, b, c, _add(d, t1), e, f, g

    early, late = schedule[1], schedule[14]
    sigma0 = _mix(_rotate(early, 7), _rotate(early, 18), np.uint32(early >> 3))
    sigma1 = _mix(_rotate(late, 17), _rotate(late, 19), np.uint32(late >> 10))
    word = _add(_add(schedule[0], sigma0), _add(schedule[9], sigma1))
    return state, schedule[1:] + (word,)  # noqa: RUF005  (Numba cannot unpack into a tuple)


def _four_rounds(state: Words, schedule: Words, first: Index) -> tuple[Words, Words]:
    state, schedule = _round(state, schedule, first)
    state, schedule = _round(state, schedule, first + 1)
    state, schedule = _round(state, schedule, first + 2)
    return _round(state, schedule, first + 3)


def _sixteen_rounds(state: Words, schedule: Words, first: Index) -> tuple[Words, Words]:
    state, schedule = _four_rounds(state, schedule, first)
    state, schedule = _four_rounds(state, schedule, first + 4)
    state, schedule = _four_rounds(state, schedule, first + 8)
    return _four_rounds(state, schedule, first + 12)


def _add_four(x: Words, y: Words) -> Words:
    return _add(x[0], y[0]), _add(x[1], y[1]), _add(x[2], y[2]), _add(x[3], y[3])


def _narrow_four(x: tuple[np.uint64, ...]) -> Words:
    return np.uint32(x[0]), np.uint32(x[1]), np.uint32(x[2]), np.uint32(x[3])


def compress(start: Words, block: Words) -> Words:
    """SHA-256's compression function: 8 words of state and 16 of message give the next state."""
    # Given bare numbers, Numba would compile the rounds once for each.
    state, schedule = _sixteen_rounds(start, block, np.int64(0))
    state, schedule = _sixteen_rounds(state, schedule, np.int64(16))
    state, schedule = _sixteen_rounds(state, schedule, np.int64(32))
    state, schedule = _sixteen_rounds(state, schedule, np.int64(48))
    return _add_four(start[:4], state[:4]) + _add_four(start[4:], state[4:])


def midstate(block: Words) -> Words:
    """The state after the header's first 16 big-endian words."""
    return compress(INITIAL_STATE, block)


def top(prepared: tuple[np.uint64, ...], nonce: np.uint64) -> np.uint64:
    """The hash's highest 64 bits. `prepared` is the midstate, and then the header's last three words."""
    state = _narrow_four(prepared[:4]) + _narrow_four(prepared[4:8])
    tail = np.uint32(prepared[8]), np.uint32(prepared[9]), np.uint32(prepared[10]), _swap_bytes(np.uint32(nonce))
    inner = compress(state, tail + _HEADER_PADDING)
    outer = compress(INITIAL_STATE, inner + _DIGEST_PADDING)
    return np.uint64(_swap_bytes(outer[7])) << np.uint64(32) | np.uint64(_swap_bytes(outer[6]))
