"""The synapses of the balanced network, from a hash of their numbers: a GPU thread, or a turn of a loop, for each.

Neuron i has a synapse into each of `fan_out` blocks of neurons, which are as equal as can be. The hash is in uint32.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from workbench_kernels import cpu
from workbench_kernels.params import In, Index, Out, Word

MAGNITUDES = 15
LONGEST_DELAY = 16


class Wiring(NamedTuple):
    neurons: np.uint32
    fan_out: np.uint32
    excitatory: np.uint32  # the neurons before the first inhibitory one
    salt: np.uint32
    weights: In[np.int32]  # [2, MAGNITUDES]: the choices of an excitatory and of an inhibitory source


class Columns(NamedTuple):
    sources: Out[np.int32]
    targets: Out[np.int32]
    weights: Out[np.int32]
    delays: Out[np.uint8]


def mix(x: Word) -> Word:
    """MurmurHash3's finaliser."""
    x = np.uint32(np.uint32(x ^ (x >> 16)) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ (x >> 13)) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ (x >> 16))


def _make_synapse(wiring: Wiring, columns: Columns, i: Index) -> None:
    source, place = np.uint32(i) // wiring.fan_out, mix(np.uint32(i + wiring.salt))
    traits = mix(place)
    columns.sources[i] = source
    block = np.int64(np.uint32(i) % wiring.fan_out)
    first, end = block * wiring.neurons // wiring.fan_out, (block + 1) * wiring.neurons // wiring.fan_out
    columns.targets[i] = first + place % np.uint32(end - first)
    columns.weights[i] = wiring.weights[1 if source >= wiring.excitatory else 0, (traits >> 4) % MAGNITUDES]
    columns.delays[i] = 1 + traits % LONGEST_DELAY


def wire(wiring: Wiring, columns: Columns) -> None:
    i = cuda.grid(1)
    if i < columns.sources.size:
        _make_synapse(wiring, columns, i)


@cpu.compiled(allocates=False, boundscheck=False)
def wire_on_cpu(wiring: Wiring, columns: Columns) -> None:
    for i in range(columns.sources.size):
        _make_synapse(wiring, columns, i)
