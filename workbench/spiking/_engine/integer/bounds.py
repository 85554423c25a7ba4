"""The bounds that prove the guard against sums that KNP's float32 would round to be needless."""

from collections.abc import Callable

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.integer.circuit import IntegerCircuit
from workbench_kernels.spiking.models.altai_lif import EXACT_LIMIT

# No threshold or reset value is larger, so neither is the potential of a neuron that resets.
_SETTLED = 65_535


class Bounds:
    """The most that one step can add to any neuron."""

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
