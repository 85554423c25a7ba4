"""The parameters and synapses of an integer network, in the numbering of `Circuit`."""

from collections.abc import Iterator, Mapping

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.store import Store
from workbench.spiking.network import Network
from workbench_kernels.spiking.integer.packing import Piece

_PIECE_SYNAPSES = 1 << 24


class IntegerCircuit(Circuit):
    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.longest_delay = max((int(limits.compact(each.delays).max()) for each in self.projections), default=1)
        weights = [limits.compact(each.weights) for each in self.projections]
        self.largest_weight = max((max(int(each.max()), -int(each.min())) for each in weights), default=0)
        senders = [self.spans[pre] for pre in {each.pre for each in self.projections}]
        self.mean_fan_out = self.synapses / max(1, sum(span.stop - span.start for span in senders))

    def joined(self, name: str, by_population: Mapping[str, Mapping[str, np.ndarray]], *trials: int) -> np.ndarray:
        """A new array with every neuron's value of a parameter or a state variable."""
        values: np.ndarray = np.full((*trials, self.neurons), name == "threshold", limits.NEURON_RANGES[name].dtype)
        for population, span in self.populations.items():
            values[..., span] = by_population[population][name]
        return values

    def pieces(self, store: Store) -> Iterator[Piece]:
        """All synapses, a few million at a time, on the store's device."""
        for each in self.projections:
            firsts = np.int32(self.spans[each.pre].start), np.int32(self.spans[each.post].start)
            for first, count in each.pieces(_PIECE_SYNAPSES):
                part = slice(first, first + count)
                weights, inhibitory = each.weights[part], each.inhibitory[part]
                if limits.compact(inhibitory).any():
                    weights = np.where(inhibitory, -weights, weights)
                columns = store.upload(weights), store.upload(each.delays[part])
                yield Piece._make([*each.pairs.part(first, count, store.gpu), *columns, *firsts])
