"""A network as the kernels number it: all populations in one row of neurons, and then the input lines."""

import copy
from collections.abc import Iterator

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking.network import Network
from workbench_kernels.spiking import neuron
from workbench_kernels.spiking.packing import Piece

_PIECE_SYNAPSES = 1 << 24
_FLAG_BITS = {
    "is_diff": neuron.IS_DIFF,
    "is_reset": neuron.IS_RESET,
    "leak_rev": neuron.LEAK_REV,
    "saturate": neuron.SATURATE,
    "do_not_save": neuron.DO_NOT_SAVE,
}


class Circuit:
    def __init__(self, network: Network) -> None:
        self.network = copy.copy(network)
        self.populations, count = _numbered({name: each.size for name, each in network.populations.items()}, 0)
        # A network without neurons gets a silent one, so that no kernel meets an empty array.
        self.neurons = max(count, 1)
        # Lines past the highest that a projection uses do nothing, and get no number.
        used = dict.fromkeys(network.inputs, 0)
        self.synapses, self.longest_delay, self.largest_weight = 0, 1, 0
        for each in filter(len, network.projections):
            if each.pre in used:
                used[each.pre] = max(used[each.pre], int(limits.compact(each.sources).max()) + 1)
            self.synapses += len(each)
            self.longest_delay = max(self.longest_delay, each._longest_delay)
            self.largest_weight = max(self.largest_weight, each._largest_weight)
        self.lines, self.sources = _numbered(used, self.neurons)
        senders = [
            (self.populations | self.lines)[pre] for pre in {each.pre for each in network.projections if len(each)}
        ]
        self.mean_fan_out = self.synapses / max(1, sum(span.stop - span.start for span in senders))
        checks.integer("the number of neurons and input lines", self.sources, 0, limits.MAX_INDEX)

    def span(self, population: str) -> slice:
        return limits.named(population, self.populations, "population")

    def locate(self, number: int) -> tuple[str, int]:
        """The population of a neuron, and its index there."""
        return next((name, number - span.start) for name, span in self.populations.items() if number < span.stop)

    def parameter(self, name: str) -> np.ndarray:
        """A new array with every neuron's value."""
        values: np.ndarray = np.full(self.neurons, name == "threshold", limits.NEURON_RANGES[name].dtype)
        for population, span in self.populations.items():
            values[span] = self.network.populations[population].parameters[name]
        return values

    def flags(self) -> np.ndarray:
        return np.bitwise_or.reduce([self.parameter(name) * np.uint8(bit) for name, bit in _FLAG_BITS.items()])

    def pieces(self) -> Iterator[Piece]:
        """All synapses, a few million at a time, in contiguous read-only arrays."""
        first = {name: np.int32(span.start) for name, span in (self.populations | self.lines).items()}
        for each in self.network.projections:
            for start in range(0, len(each), _PIECE_SYNAPSES):
                part = slice(start, start + _PIECE_SYNAPSES)
                weights, inhibitory = each.weights[part], each.inhibitory[part]
                if limits.compact(inhibitory).any():
                    weights = np.where(inhibitory, -weights, weights)
                columns = [
                    np.ascontiguousarray(column)
                    for column in (each.sources[part], each.targets[part], weights, each.delays[part])
                ]
                for column in columns:
                    column.flags.writeable = False  # to Numba a writable array is another type, compiled apart
                yield Piece._make([*columns, first[each.pre], first[each.post]])


def _numbered(sizes: dict[str, int], start: int) -> tuple[dict[str, slice], int]:
    spans = {}
    for name, size in sizes.items():
        spans[name] = slice(start, start + size)
        start += size
    return spans, start
