"""A ring of tiles in shared memory on sm_90, which one warp, the producer, fills and other warps, the consumers, read.

Both sides count the items that pass through, and item n goes to slot n % slots. A slot is a tile, a few bytes of
notes, and two barriers, which say that it is full and that it is empty again.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.params import Count, Index, SharedAddress

SLOT_BARRIER_BYTES = 16


class Ring(NamedTuple):
    tiles: SharedAddress
    tile_bytes: Count
    notes: SharedAddress
    note_bytes: Count
    barriers: SharedAddress
    slots: Count


def _slot(ring: Ring, n: Index) -> Index:
    return np.uint32(np.uint32(n) % np.uint32(ring.slots))


def _parity(ring: Ring, n: Index) -> Index:
    return np.uint32(n) // np.uint32(ring.slots) & 1


def full_barrier(ring: Ring, n: Index) -> SharedAddress:
    return np.uint32(ring.barriers + SLOT_BARRIER_BYTES * _slot(ring, n))


def _empty_barrier(ring: Ring, n: Index) -> SharedAddress:
    return np.uint32(full_barrier(ring, n) + SLOT_BARRIER_BYTES // 2)


def tile_of(ring: Ring, n: Index) -> SharedAddress:
    return np.uint32(ring.tiles + ring.tile_bytes * _slot(ring, n))


def notes_of(ring: Ring, n: Index) -> SharedAddress:
    return np.uint32(ring.notes + ring.note_bytes * _slot(ring, n))


def init(ring: Ring, producer_arrivals: Count, consumer_arrivals: Count) -> None:
    """One thread calls this, before a `cuda.syncthreads()`."""
    for n in ptx.unrolled(ring.slots):
        hopper.mbarrier_init(full_barrier(ring, n), producer_arrivals)
        hopper.mbarrier_init(_empty_barrier(ring, n), consumer_arrivals)
    hopper.fence_async_proxy()


def await_room(ring: Ring, n: Index) -> None:
    """The producer waits until item n's slot is free."""
    hopper.mbarrier_wait(_empty_barrier(ring, n), _parity(ring, n) ^ 1)


def await_tile(ring: Ring, n: Index) -> SharedAddress:
    """A consumer waits for item n."""
    hopper.mbarrier_wait(full_barrier(ring, n), _parity(ring, n))
    return tile_of(ring, n)


def release(ring: Ring, n: Index) -> None:
    """This warp has finished with item n."""
    cuda.syncwarp()
    if cuda.threadIdx.x & 31 == 0:
        hopper.mbarrier_arrive(_empty_barrier(ring, n))


def release_as_thread(ring: Ring, n: Index) -> None:
    """Like `release`, for a ring that counts threads. A race checker can follow this from each lane's own reads."""
    hopper.mbarrier_arrive(_empty_barrier(ring, n))
