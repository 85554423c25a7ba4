"""The hash on the GPU as its definition reads: every value canonical, and no code shared with the product."""

import numpy as np
from numba import cuda

from workbench.launch import Atomic, Const, In, kernel
from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2.constants import (
    DIAGONAL,
    INITIAL_CONSTANTS,
    PARTIAL_CONSTANTS,
    TERMINAL_CONSTANTS,
)

P, E, HALF = np.uint64(2**64 - 2**32 + 1), np.uint64(2**32 - 1), np.uint64(32)
FULL_CONSTANTS = np.concatenate([INITIAL_CONSTANTS, TERMINAL_CONSTANTS])
multiply_high = ptx.instruction("mul.hi.u64 $0, $1, $2;", "u64", "u64 u64")


def add(a, b):
    room = P - b
    return a - room if a >= room else a + b


def multiply(a, b):
    low, high = a * b, multiply_high(a, b)
    return add(add(low - P if low >= P else low, (high & E) * E), P - (high >> HALF))


def seventh_power(x):
    cube = multiply(multiply(x, x), x)
    return multiply(multiply(cube, cube), x)


def external(state):
    for block in ptx.unrolled(3):
        a, b, c, d = ptx.take(state, 4 * block, 4)
        total = add(add(a, b), add(c, d))
        state[4 * block] = add(add(total, a), add(b, b))
        state[4 * block + 1] = add(add(total, b), add(c, c))
        state[4 * block + 2] = add(add(total, c), add(d, d))
        state[4 * block + 3] = add(add(total, d), add(a, a))
    for row in ptx.unrolled(4):
        total = add(add(state[row], state[4 + row]), state[8 + row])
        for block in ptx.unrolled(3):
            state[4 * block + row] = add(state[4 * block + row], total)


def permute(state):
    full, partial = cuda.const.array_like(FULL_CONSTANTS), cuda.const.array_like(PARTIAL_CONSTANTS)
    diagonal = cuda.const.array_like(DIAGONAL)
    external(state)
    for number in ptx.rolled(30):
        if 4 <= number < 26:
            state[0] = seventh_power(add(state[0], partial[number - 4]))
            total = np.uint64(0)
            for lane in ptx.unrolled(12):
                total = add(total, state[lane])
            for lane in ptx.unrolled(12):
                state[lane] = add(multiply(state[lane], diagonal[lane]), total)
        else:
            for lane in ptx.unrolled(12):
                state[lane] = seventh_power(add(state[lane], full[number if number < 4 else number - 22, lane]))
            external(state)


@kernel(lints={"local-memory": "allow"})
def sum_lane0(before: In[np.uint64], first: np.uint64, count: np.int64, total: Atomic[np.uint64], legacy: Const[bool]):
    """`before` is the state with all but the message's last word absorbed."""
    if cuda.grid(1) >= count:
        return
    state, digest = cuda.local.array(12, np.uint64), cuda.local.array(8, np.uint64)
    for lane in ptx.unrolled(12):
        state[lane] = before[lane]
    word = 0
    for byte in ptx.unrolled(4):
        word = word << 8 | (np.int64(first) + cuda.grid(1)) >> 8 * byte & 255
    state[3 if legacy else 7] = add(state[3 if legacy else 7], np.uint64(word))
    for step in ptx.rolled(8 if legacy else 2):
        if step == 2 or step == 3:
            for lane in ptx.unrolled(4):
                digest[4 * (step - 2) + lane] = state[lane]
        if step == 3:
            for lane in ptx.unrolled(12):
                state[lane] = 0
        if step == 1 or step == 7:
            state[0], state[1] = add(state[0], np.uint64(1)), add(state[1], np.uint64(1))
        elif step >= 3:
            for half in ptx.unrolled(2):
                element = digest[2 * (step - 3) + half]
                state[2 * half] = add(state[2 * half], element & E)
                state[2 * half + 1] = add(state[2 * half + 1], element >> HALF)
        permute(state)
    cuda.atomic.add(total, 0, state[0])
