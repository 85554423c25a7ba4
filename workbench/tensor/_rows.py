"""Choosing the team of threads that owns a row, and launching a row kernel. See workbench_kernels.tensor.rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor._operation import ALIGNMENT, Operation
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor.rows import Team
from workbench_kernels.tensor.teams import MAX_CLUSTER

MAX_WIDTH = 2**31 - 1
_MAX_THREADS = 1024
# On an H100 in bfloat16, softmax is then within 2% of its best team at each width tried from 384 to 131,072.
_PACKS_A_THREAD = 5
_LEAST_TEAM = 8  # its packs then make a whole cache line
_FIRST_CLUSTER_CAPABILITY = 90
BLOCK_OVERHEAD_BYTES = 1536  # of shared memory, for the driver and the reductions


class Shape(NamedTuple):
    """What a kernel runs best with."""

    packs_a_thread: int = _PACKS_A_THREAD  # at most, while the team can still grow
    least_threads: int = 128
    most_threads: int = 512
    least_blocks: int = 2  # on a multiprocessor, so that one loads while another computes


class Layout(NamedTuple):
    team: Team
    block: tuple[int, int]
    cluster: int
    stash: int  # the length of each of the block's stashes

    def groups(self, rows: int) -> int:
        return -(-rows // self.block[1])


@functools.lru_cache(maxsize=1024)
def layout(device: Device, width: int, itemsize: int, stash_bytes: int, shape: Shape) -> Layout:
    """For a kernel that keeps `stash_bytes` of shared memory for each column."""
    vector = ALIGNMENT // itemsize
    ragged = width % vector != 0
    most_blocks = MAX_CLUSTER if device.capability >= _FIRST_CLUSTER_CAPABILITY else 1
    block_bytes = device.max_shared_bytes // shape.least_blocks - BLOCK_OVERHEAD_BYTES
    cluster = min(most_blocks, _power_of_two(-(-width * stash_bytes // block_bytes)))
    packs = -(-width // (cluster * vector))
    # A row that starts within a pack can reach into one more.
    pitch = (packs + ragged) * vector
    held = pitch * stash_bytes <= device.max_shared_bytes - BLOCK_OVERHEAD_BYTES
    # Ragged ends cost a warp the same however little else it has to do.
    share = max(shape.packs_a_thread, _PACKS_A_THREAD) if ragged else shape.packs_a_thread
    threads = max(min(_LEAST_TEAM, _power_of_two(packs)), _power_of_two(-(-packs // share)))
    threads = min(threads, shape.most_threads if pitch * stash_bytes <= block_bytes else _MAX_THREADS)
    teams = shape.least_threads // threads if threads <= WARP and cluster == 1 else 1
    team = Team(cluster.bit_length() - 1, packs * vector, pitch, ragged, held)  # type: ignore[arg-type]
    return Layout(team, (threads, teams), cluster, teams * pitch if held else 0)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class RowKernel:
    """A kernel whose last parameters are its team and its stashes."""

    def __init__(self, function: Callable[..., None], shape: Shape) -> None:
        self.shape = shape
        self.by_cluster = {
            1 << bits: kernel(function, max_threads=_MAX_THREADS, cluster=1 << bits if bits else None)
            for bits in range(MAX_CLUSTER.bit_length())
        }

    def layout(self, op: Operation, x: Any, stash_bytes: int) -> Layout:
        if x.shape[-1] > MAX_WIDTH:
            raise ValueError(f"{op.name}: on a GPU a row holds at most {MAX_WIDTH:,} elements, got {x.shape[-1]:,}")
        return layout(op.device, x.shape[-1], x.itemsize, stash_bytes, self.shape)

    def launch(self, chosen: Layout, groups: int, *arguments: Any, stashes: tuple[bool, ...]) -> None:
        """`stashes` says which of the kernel's stashes this launch uses."""
        lengths = [chosen.stash * used for used in stashes]
        self.by_cluster[chosen.cluster].launch_async(
            *arguments, chosen.team, *lengths, grid=groups * chosen.cluster, block=chosen.block, allow_aliasing=True
        )

    def over_rows(self, op: Operation, x: Any, *arguments: Any, stashes: tuple[bool, ...] = (True,)) -> None:
        """With a team for each row of `x`, which is the first argument and has the type of the stashes."""
        chosen = self.layout(op, x, x.itemsize * sum(stashes))
        self.launch(chosen, chosen.groups(len(x)), x, *arguments, stashes=stashes)
