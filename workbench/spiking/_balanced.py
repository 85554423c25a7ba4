"""A balanced random network, 80% excitatory and 20% inhibitory, that a constant drive keeps active.

A hash defines it in place of a random-number generator, so any simulator can build it and must give the same spikes.
Neuron i has a synapse into each of `fan_out` equal blocks of neurons, with a delay of 1 to 16 steps and a magnitude of
1 to 15. The benchmark and the `spiking` experiment both use it.
"""

from typing import Any

import numpy as np

from workbench.spiking.network import Network

POPULATION = "neurons"
_BLOCK = 1 << 22


def mix(x: Any) -> Any:
    """MurmurHash3's finaliser, on an array of uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def excitatory_count(neurons: int) -> int:
    return -(-4 * neurons // 5)


def synapses(neurons: int, fan_out: int, *, inhibition: float = 8, seed: int = 0, xp: Any = np) -> dict[str, Any]:
    """The arguments of `connect`, as arrays of the module `xp`: NumPy or CuPy."""
    count, block_size = neurons * fan_out, neurons // fan_out
    dtypes = {"sources": np.int32, "targets": np.int32, "weights": np.int16, "delays": np.uint8}
    columns = {name: xp.empty(count, dtype) for name, dtype in dtypes.items()}
    magnitudes = np.arange(1, 16)
    weights = xp.asarray(np.concatenate([magnitudes, -np.rint(inhibition * magnitudes)]).astype(np.int16))
    for start in range(0, count, _BLOCK):
        part = slice(start, min(start + _BLOCK, count))
        number = xp.arange(part.start, part.stop, dtype=np.uint32)
        source, h = number // fan_out, mix(number + np.uint32((1 + seed * 0x9E3779B9) % 2**32))
        g = mix(h)
        columns["sources"][part] = source
        columns["targets"][part] = (number - source * fan_out) * block_size + h % block_size
        columns["weights"][part] = weights[(g >> 4) % 15 + np.uint32(15) * (source >= excitatory_count(neurons))]
        columns["delays"][part] = 1 + g % 16
    return columns


def parameters(neurons: int, drive: int, threshold: int) -> dict[str, Any]:
    """The arguments of `population`."""
    potential = mix(~np.arange(neurons, dtype=np.uint32)) % threshold
    return {
        "threshold": threshold,
        "negative_threshold": threshold,
        "leak": drive,
        "leak_rev": False,
        "potential": potential,
    }


def network(neurons: int, drive: int, threshold: int, columns: dict[str, Any]) -> Network:
    net = Network()
    net.population(POPULATION, neurons, **parameters(neurons, drive, threshold))
    net.connect(POPULATION, POPULATION, **columns)
    return net
