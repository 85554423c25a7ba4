"""A network as the kernels number it: all populations in one row of neurons, and then the input lines."""

import copy

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking.network import Network


class Circuit:
    def __init__(self, network: Network) -> None:
        self.network = copy.copy(network)
        self.populations, count = _numbered({name: each.size for name, each in network.populations.items()}, 0)
        # A network without neurons gets a silent one, so that no kernel meets an empty array.
        self.neurons = max(count, 1)
        self.lines, self.sources = _numbered(self._line_counts(), self.neurons)
        self.spans = self.populations | self.lines
        self.synapses = sum(map(len, network.projections))
        checks.integer("the number of neurons and input lines", self.sources, 0, limits.MAX_INDEX)

    def span(self, population: str) -> slice:
        return limits.named(population, self.populations, "population")

    def locate(self, number: int) -> tuple[str, int]:
        """The population of a neuron, and its index there."""
        return next((name, number - span.start) for name, span in self.populations.items() if number < span.stop)

    def _line_counts(self) -> dict[str, int]:
        return dict(self.network.inputs)


def _numbered(sizes: dict[str, int], start: int) -> tuple[dict[str, slice], int]:
    spans = {}
    for name, size in sizes.items():
        spans[name] = slice(start, start + size)
        start += size
    return spans, start
