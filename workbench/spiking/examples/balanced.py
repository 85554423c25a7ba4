"""A balanced random network, 80% excitatory and 20% inhibitory, that a constant drive keeps active.

A hash defines it in place of a random-number generator, so any simulator can build it and must give the same spikes.
The benchmark and the `spiking` experiment both use it.
"""

from typing import Any

import numpy as np

from workbench._runtime import memory
from workbench.device import DeviceLike, resolve
from workbench.launch import kernel
from workbench.spiking.network import Network
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.spiking import balanced

POPULATION = "neurons"
_COLUMN_TYPES = np.int32, np.int32, np.int32, np.uint8

wire = kernel(balanced.wire, boundscheck=False)


def excitatory_count(neurons: int) -> int:
    return ceil_div(4 * neurons, 5)


def synapses(
    neurons: int, fan_out: int, *, inhibition: float = 8, seed: int = 0, device: DeviceLike = "cpu"
) -> dict[str, Any]:
    """The arguments of `connect`, as arrays on the `device`: `fan_out` synapses from each of so many `neurons`.

    `inhibition` is an inhibitory weight over an excitatory one, and `seed` changes the hash.
    """
    chosen, count, magnitudes = resolve(device), neurons * fan_out, np.arange(1, balanced.MAGNITUDES + 1)
    weights = np.array([magnitudes, -np.rint(inhibition * magnitudes)], np.int32)
    numbers = neurons, fan_out, excitatory_count(neurons), (1 + seed * 0x9E3779B9) % 2**32
    wiring = balanced.Wiring._make([*map(np.uint32, numbers), weights])
    if chosen.is_gpu:
        columns = balanced.Columns._make(memory.empty(count, dtype, chosen.index) for dtype in _COLUMN_TYPES)
        wire.launch(wiring, columns, over=count)
    else:
        columns = balanced.Columns._make(np.empty(count, dtype) for dtype in _COLUMN_TYPES)
        balanced.wire_on_cpu(wiring, columns)
    return columns._asdict()


def parameters(neurons: int, drive: int, threshold: int) -> dict[str, Any]:
    """The arguments of `population`."""
    potential = balanced.mix(~np.arange(neurons, dtype=np.uint32)) % threshold
    return {
        "threshold": threshold,
        "negative_threshold": threshold,
        "leak": drive,
        "leak_rev": False,
        "potential": potential,
    }


def network(neurons: int, drive: int, threshold: int, columns: dict[str, Any]) -> Network:
    """So many `neurons`, with `drive` as their leak and this `threshold`, joined by the `columns` from `synapses`."""
    net = Network()
    net.population(POPULATION, neurons, **parameters(neurons, drive, threshold))
    net.connect(POPULATION, POPULATION, **columns)
    return net
