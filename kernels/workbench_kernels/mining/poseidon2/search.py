"""The Poseidon2 search kernel: the filter that `workbench_kernels.mining.search` describes.

`midstate` is the sponge with everything before the nonce's lowest 32 bits absorbed. One thread hashes one nonce at a
time, as far as the hash's top 64 bits. It also reports a nonce, as UNSURE, if the arithmetic raised its alarm (see
`field`). `counters[1]` receives the checksum.
"""

import numpy as np
from numba import cuda

from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2 import field, plain
from workbench_kernels.mining.poseidon2.constants import LANES
from workbench_kernels.mining.poseidon2.permutation import load, permute, store
from workbench_kernels.mining.search import UNSURE, report
from workbench_kernels.params import Array, Atomic, Const, Out

_U = np.uint64
State = tuple[_U, _U, _U, _U, _U, _U, _U, _U, _U, _U, _U, _U]

_swap_bytes = ptx.instruction("prmt.b32 $0, $1, 0, 0x0123;", "u32", "u32", plain=plain.swap_bytes)


def _current(state: Array[np.uint32], block: Array[np.uint32], word: np.uint32, doubles: bool) -> np.uint32:
    """The nonce's last block, and the padding."""
    witness = np.uint32(0)
    for step in ptx.rolled(2):
        block[7] = word if step == 0 else np.uint32(0)
        block[0] = block[1] = step
        witness = permute(state, block, witness, doubles)
    return witness


def _legacy(state: Array[np.uint32], block: Array[np.uint32], word: np.uint32, doubles: bool) -> np.uint32:
    """Steps 0 to 2 end the inner sponge: last block, padding, second squeeze. Steps 3 to 7 absorb its digest."""
    witness = np.uint32(0)
    digest = cuda.local.array(8, np.uint64)
    for lane in ptx.unrolled(8):
        digest[lane] = 0
    for step in ptx.rolled(8):
        block[0] = block[1] = step == 1 or step == 7
        block[2] = 0
        block[3] = word if step == 0 else np.uint32(0)
        if step == 2 or step == 3:
            for lane in ptx.unrolled(4):
                digest[lane], digest[4 + lane] = digest[4 + lane], field.canonical(load(state, lane))
        if step == 3:
            for lane in ptx.unrolled(LANES):
                state[0, lane] = state[1, lane] = 0
        if 3 <= step < 7:
            block[0], block[1] = field.words(digest[0])
            block[2], block[3] = field.words(digest[1])
            # The digest moves up like a queue, because registers cannot be indexed by the step.
            for lane in ptx.unrolled(6):
                digest[lane] = digest[lane + 2]
        witness = permute(state, block, witness, doubles)
    return witness


def search(
    midstate: State,
    first: np.uint32,
    count: np.uint32,
    target_top: np.uint64,
    counters: Atomic[np.uint64],
    reported: Out[np.uint64],
    legacy: Const[bool],
    doubles: Const[bool],
    checksum: Const[bool],
) -> None:
    """`doubles` suits cards with fast double precision. `checksum` sums lane 0 over the nonces not reported."""
    state, block = cuda.local.array((2, LANES), np.uint32), cuda.local.array(LANES, np.uint32)
    offset, total = np.uint32(cuda.grid(1)), np.uint64(0)
    while offset < count:
        for lane in ptx.unrolled(LANES):
            store(state, lane, midstate[lane])
            block[lane] = 0
        word = _swap_bytes(first + offset)
        witness = _legacy(state, block, word, doubles) if legacy else _current(state, block, word, doubles)
        lane0 = field.canonical(load(state, 0))
        low, high = field.words(lane0)
        top = field.join(_swap_bytes(high), _swap_bytes(low))
        if witness == field.ALARM or top <= target_top:
            report(counters, reported, offset + UNSURE if witness == field.ALARM else offset, top)
        elif checksum:
            total += lane0
        offset = np.uint32(offset + cuda.gridsize(1))
    if checksum:
        cuda.atomic.add(counters, 1, total)
