"""The parameters and synapses of an integer network, in the numbering of `Circuit`, and bounds on their sums."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.store import Store
from workbench.spiking.network import Network
from workbench_kernels.spiking.integer.packing import Piece
from workbench_kernels.spiking.models.altai_lif import EXACT_LIMIT

_PIECE_SYNAPSES = 1 << 24
# No threshold or reset value is larger, so neither is the potential of a neuron that resets.
_SETTLED = 65_535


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


class Bounds:
    """The most that one step can add to any neuron, which shows when no sum can reach what KNP's float32 rounds."""

    def __init__(
        self, circuit: IntegerCircuit, total_weights: np.ndarray, parameter: Callable[[str], np.ndarray]
    ) -> None:
        totals = total_weights.sum(axis=0)
        if totals.max() > limits.MAX_TOTAL_WEIGHT:
            population, index = circuit.locate(int(totals.argmax()))
            raise ValueError(
                f"the |weights| onto neuron {index} of {population!r} sum to {totals.max():,}; "
                f"the limit is {limits.MAX_TOTAL_WEIGHT:,}"
            )
        from_neurons = total_weights[0] + np.abs(parameter("leak").astype(np.int64))
        self._from_neurons, self._from_lines = int(from_neurons.max()), int(total_weights[1].max())
        # Without either flag, a potential can carry its gains from step to step.
        self.drifts = not (parameter("is_reset") | parameter("do_not_save")).all()

    def safe_steps(self, peak: int, repeats: int) -> int:
        """How many steps cannot trip the guard, from potentials within `peak` and with inputs repeated this often."""
        gain, room = self._from_neurons + repeats * self._from_lines, EXACT_LIMIT - 1 - max(peak, _SETTLED)
        if gain > room:
            return 0
        return room // gain if self.drifts and gain else limits.MAX_STEP

    def peak_after(self, peak: int, repeats: int, steps: int) -> int:
        """A bound on |potential| after so many safe steps, which saves reading the potentials back."""
        return max(peak, _SETTLED) + steps * (self._from_neurons + repeats * self._from_lines) if self.drifts else peak
