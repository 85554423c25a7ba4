"""A network as the kernels number it: all populations in one row of neurons, and then the input lines."""

import copy

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking.network import Network


class Circuit:
    def __init__(self, network: Network) -> None:
        self.network = copy.copy(network)
        self.projections = [each for each in network.projections if len(each)]
        self.populations, count = _numbered({name: each.size for name, each in network.populations.items()}, 0)
        # A network without neurons gets a silent one, so that no kernel meets an empty array.
        self.neurons = max(count, 1)
        line_counts = self._used_lines() if network._is_integer else dict(network.inputs)
        self.lines, self.sources = _numbered(line_counts, self.neurons)
        self.spans = self.populations | self.lines
        self.synapses = sum(map(len, self.projections))
        checks.integer("the number of neurons and input lines", self.sources, 0, limits.MAX_INDEX)

    def span(self, population: str) -> slice:
        return limits.named(population, self.populations, "population")

    def locate(self, number: int) -> tuple[str, int]:
        """The population of a neuron, and its index there."""
        return next((name, number - span.start) for name, span in self.populations.items() if number < span.stop)

    def _used_lines(self) -> dict[str, int]:
        """As in KNP, lines past the highest that a projection uses do nothing, and get no number."""
        used = dict.fromkeys(self.network.inputs, 0)
        for each in self.projections:
            if each.pre in used:
                used[each.pre] = max(used[each.pre], int(limits.compact(each.sources).max()) + 1)
        return used


def _numbered(sizes: dict[str, int], start: int) -> tuple[dict[str, slice], int]:
    spans = {}
    for name, size in sizes.items():
        spans[name] = slice(start, start + size)
        start += size
    return spans, start
