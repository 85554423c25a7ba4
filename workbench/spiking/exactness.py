"""The guard against sums that KNP's float32 would round, and the bounds that prove it needless."""

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench_kernels.spiking.neuron import EXACT_LIMIT

# No threshold or reset value is larger, so neither is the potential of a neuron that resets.
_SETTLED = 65_535


class ExactnessError(ArithmeticError, ValueError):
    """A potential came so near 2^24 that KNP would round it. `trial` is None without a batch."""

    def __init__(self, population: str, neuron: int, step: int, trial: int | None = None) -> None:
        super().__init__(population, neuron, step, trial)
        self.population, self.neuron, self.step, self.trial = population, neuron, step, trial

    def __str__(self) -> str:
        trial = "" if self.trial is None else f" of trial {self.trial}"
        return (
            f"population {self.population!r}, neuron {self.neuron}, step {self.step}{trial}: |potential| plus the "
            "arriving |weights| reached 2^24, or the leak took the potential past it, where KNP's float32 rounds. "
            "Use smaller weights, or flags that reset the neuron; reset() starts this simulator again"
        )


class Bounds:
    """The most that one step can add to any neuron."""

    def __init__(self, circuit: Circuit, total_weights: np.ndarray) -> None:
        totals = total_weights.sum(axis=0)
        if totals.max() > limits.MAX_TOTAL_WEIGHT:
            population, index = circuit.locate(int(totals.argmax()))
            raise ValueError(
                f"the |weights| onto neuron {index} of {population!r} sum to {totals.max():,}; "
                f"the limit is {limits.MAX_TOTAL_WEIGHT:,}"
            )
        from_neurons = total_weights[0] + np.abs(circuit.parameter("leak").astype(np.int64))
        self._from_neurons, self._from_lines = int(from_neurons.max()), int(total_weights[1].max())
        # Without either flag, a potential can carry its gains from step to step.
        self.drifts = not (circuit.parameter("is_reset") | circuit.parameter("do_not_save")).all()

    def safe_steps(self, peak: int, repeats: int) -> int:
        """How many steps cannot trip the guard, from potentials within `peak` and with inputs repeated this often."""
        gain, room = self._from_neurons + repeats * self._from_lines, EXACT_LIMIT - 1 - max(peak, _SETTLED)
        if gain > room:
            return 0
        return room // gain if self.drifts and gain else limits.MAX_STEP
