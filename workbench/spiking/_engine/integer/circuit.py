"""The numbering of an integer network, and its parameters and synapses in that numbering."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._parts import Projection
from workbench.spiking.network import Network
from workbench_kernels.spiking.integer.packing import Piece

_PIECE_SYNAPSES = 1 << 24


class IntegerCircuit(Circuit):
    def __init__(self, network: Network) -> None:
        self.projections = [cast(Projection, each) for each in network.projections if len(each)]
        super().__init__(network)
        self.longest_delay = max((each.longest_delay for each in self.projections), default=1)
        self.largest_weight = max((each.largest_weight for each in self.projections), default=0)
        senders = [self.spans[pre] for pre in {each.pre for each in self.projections}]
        self.mean_fan_out = self.synapses / max(1, sum(span.stop - span.start for span in senders))

    def _line_counts(self) -> dict[str, int]:
        """Lines past the highest that a projection uses do nothing, and get no number."""
        used = dict.fromkeys(self.network.inputs, 0)
        for each in self.projections:
            if each.pre in used:
                used[each.pre] = max(used[each.pre], int(limits.compact(each.sources).max()) + 1)
        return used

    def parameter(self, name: str) -> np.ndarray:
        """A new array with every neuron's value."""
        values: np.ndarray = np.full(self.neurons, name == "threshold", limits.NEURON_RANGES[name].dtype)
        for population, span in self.populations.items():
            values[span] = self.network.populations[population].parameters[name]
        return values

    def pieces(self) -> Iterator[Piece]:
        """All synapses, a few million at a time, in contiguous read-only arrays."""
        first = {name: np.int32(span.start) for name, span in self.spans.items()}
        for each in self.projections:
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
