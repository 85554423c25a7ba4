"""The Poseidon2 permutation on the GPU. One thread owns a whole state: uint64[12], in registers.

Rounds are loops, so that the code stays in the instruction cache. Each round ends by adding the constants of the next,
inside sums that it makes anyway; `_fold_constants` works out what those must be.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2 import constants, field
from workbench_kernels.mining.poseidon2.constants import LANES, OUTER_ROUNDS, PARTIAL_ROUNDS, P
from workbench_kernels.params import Array

State: TypeAlias = Array[np.uint32]  # [2, 12]: the low and the high word of each lane
Limbs: TypeAlias = Array[np.uint64]  # [2, 12]: see `field`


def _fold_constants() -> tuple[np.ndarray, np.ndarray]:
    """As limbs: what each of the 9 external layers adds to every lane, and what each partial round adds to its sum."""
    initial, terminal = constants.INITIAL_CONSTANTS.tolist(), constants.TERMINAL_CONSTANTS.tolist()
    partial, diagonal = constants.PARTIAL_CONSTANTS.tolist(), constants.DIAGONAL.tolist()
    # A constant added to the sum reaches every lane, though only lane 0 wants it. So lanes 1 to 11 run with known
    # offsets, found backwards from the end, where they are to be the first terminal round's constants.
    offsets = terminal[0][1:]
    to_sum: list[int] = []
    for wanted in reversed([*partial[1:], terminal[0][0]]):
        offsets = [(each - wanted) * pow(factor, -1, P) % P for each, factor in zip(offsets, diagonal[1:], strict=True)]
        to_sum.insert(0, (wanted - sum(offsets)) % P)
    after_rounds = [*initial[1:], [partial[0], *offsets], *terminal[1:], [0] * LANES]
    # Every row of the external layer sums to 28, so that many biases reach each lane.
    to_lanes = [initial[0], *([(each - 28 * constants.LIMB_BIAS) % P for each in row] for row in after_rounds)]
    return _limbs(to_lanes), _limbs(to_sum)


def _limbs(values: list[Any]) -> np.ndarray:
    elements = np.array(values, np.uint64)
    return np.stack([elements & np.uint64(0xFFFFFFFF), elements >> np.uint64(32)], axis=-1)


_TO_LANES, _TO_SUM = _fold_constants()
_DIAGONAL = tuple(constants.DIAGONAL)
_DIAGONAL_SHIFTED = tuple(np.uint64((int(factor) << 32) % P) for factor in _DIAGONAL)
_IS_NARROW = tuple(field.is_narrow(int(factor)) for factor in _DIAGONAL)


def _cube_and_fourth(x: np.uint64, witness: np.uint32) -> tuple[np.uint64, np.uint64, np.uint32]:
    second, seen2 = field.reduce(*field.square(x))
    third, seen3 = field.reduce(*field.product(second, x))
    fourth, seen4 = field.reduce(*field.square(second))
    return third, fourth, field.larger(field.larger(field.larger(witness, seen2), seen3), seen4)


def load(state: State, lane: int) -> np.uint64:
    return field.join(state[0, lane], state[1, lane])


def store(state: State, lane: int, element: np.uint64) -> None:
    state[0, lane], state[1, lane] = field.words(element)


def _mix_block(limbs: Limbs, first: int, doubles: bool) -> None:
    """The external layer's 4 x 4 matrix, on four lanes from `first`."""
    for limb in ptx.unrolled(2):
        a, b, c, d = ptx.take(limbs, limb * LANES + first, 4)
        ab, cd = field.add_limb(a, b, doubles), field.add_limb(c, d, doubles)
        abcd = field.add_limb(ab, cd, doubles)
        abbcd, abcdd = field.add_limb(abcd, b, doubles), field.add_limb(abcd, d, doubles)
        limbs[limb, first] = field.add_limb(abbcd, ab, doubles)
        limbs[limb, first + 1] = field.add_limb_twice(abbcd, c, doubles)
        limbs[limb, first + 2] = field.add_limb(abcdd, cd, doubles)
        limbs[limb, first + 3] = field.add_limb_twice(abcdd, a, doubles)


def _add_two(limbs: Limbs, limb: int, lane: int, first: np.uint64, second: np.uint64, doubles: bool) -> None:
    limbs[limb, lane] = field.add_limb(field.add_limb(limbs[limb, lane], first, doubles), second, doubles)


def _join_blocks(state: State, limbs: Limbs, layer: np.uint32, doubles: bool) -> None:
    """The rest of the external layer: the sums across blocks, the next constants, and one reduction a lane."""
    added = cuda.const.array_like(_TO_LANES)
    for row in ptx.unrolled(4):
        for limb in ptx.unrolled(2):
            total = field.add_limb(limbs[limb, row], limbs[limb, 4 + row], doubles)
            total = field.add_limb(total, limbs[limb, 8 + row], doubles)
            # Written out, because the compiler for sm_100 and later leaves a third nested loop rolled.
            _add_two(limbs, limb, row, total, added[layer, row, limb], doubles)
            _add_two(limbs, limb, 4 + row, total, added[layer, 4 + row, limb], doubles)
            _add_two(limbs, limb, 8 + row, total, added[layer, 8 + row, limb], doubles)
    for lane in ptx.unrolled(LANES):
        store(state, lane, field.reduce_limbs(limbs[0, lane], limbs[1, lane]))


def _partial_round(state: State, number: np.uint32, witness: np.uint32) -> np.uint32:
    third, fourth, witness = _cube_and_fourth(load(state, 0), witness)
    seventh, seen = field.reduce(*field.product(third, fourth))
    store(state, 0, seventh)
    witness = field.larger(witness, seen)
    added = cuda.const.array_like(_TO_SUM)
    low, high = added[number, 0], added[number, 1]
    # Lane 0 comes last, so that the rest is summed while its S-box is under way.
    for lane in ptx.unrolled(LANES):
        low, high = low + state[0, LANES - 1 - lane], high + state[1, LANES - 1 - lane]
    for lane in ptx.unrolled(LANES):
        if _IS_NARROW[lane]:
            element = field.scale_plus(load(state, lane), _DIAGONAL[lane], _DIAGONAL_SHIFTED[lane], low, high)
        else:
            element, seen = field.reduce(*field.product_plus(load(state, lane), _DIAGONAL[lane], low, high))
            witness = field.larger(witness, seen)
        store(state, lane, element)
    return witness


def permute(state: State, block: Array[np.uint32], witness: np.uint32, doubles: bool) -> np.uint32:
    """Add `block`, uint32[12], to the state and permute it. The result is right unless the witness is `field.ALARM`."""
    limbs = cuda.local.array((2, LANES), np.uint64)
    for lane in ptx.unrolled(LANES):
        limbs[0, lane], limbs[1, lane] = np.uint64(state[0, lane]) + block[lane], state[1, lane]
        if lane % 4 == 3:
            _mix_block(limbs, lane - 3, doubles)
    layer = np.uint32(0)
    _join_blocks(state, limbs, layer, doubles)
    while layer < 2 * OUTER_ROUNDS:
        for lane in ptx.unrolled(LANES):
            third, fourth, witness = _cube_and_fourth(load(state, lane), witness)
            limbs[0, lane], limbs[1, lane] = field.product_limbs(third, fourth)
            if lane % 4 == 3:
                _mix_block(limbs, lane - 3, doubles)
        layer = field.following(layer)
        _join_blocks(state, limbs, layer, doubles)
        if layer == OUTER_ROUNDS:
            number = np.uint32(0)
            while number < PARTIAL_ROUNDS:
                witness = _partial_round(state, number, witness)
                number = field.following(number)
    return witness
