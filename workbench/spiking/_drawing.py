"""Drawing synapses and values from their recipes, on the host or on a GPU."""

from typing import Any, NamedTuple

import numpy as np

from workbench._runtime import memory, pieces
from workbench.launch import kernel
from workbench.spiking import _seeds as seeds
from workbench.spiking.distributions import Normal, Uniform
from workbench_kernels.spiking import random, wiring
from workbench_kernels.spiking.wiring import Wiring

draw_pairs = kernel(wiring.draw_pairs, lints={"double-precision": "allow"})
draw_values = kernel(wiring.draw_values)


class Drawn(NamedTuple):
    """Values that are drawn when needed. With a `step`, each is rounded to a whole number of those."""

    distribution: random.Distribution
    step: float = 0.0

    @classmethod
    def of(cls, given: Normal | Uniform, network_seed: int | None, *place: str | int) -> "Drawn":
        return cls(given._keyed(seeds.key(given.seed, type(given).__name__, network_seed, *place)))

    @classmethod
    def constant(cls, value: float) -> "Drawn":
        number = np.float64(value)
        return cls(random.Distribution(np.int32(random.CONSTANT), np.uint64(0), number, np.float64(0), number, number))

    def negated(self) -> "Drawn":
        old = self.distribution
        return self._replace(distribution=old._replace(mean=-old.mean, low=-old.high, high=-old.low))

    def values(self, first: int, count: int, dtype: type, gpu: int | None = None) -> Any:
        if gpu is not None:
            values = memory.empty(count, dtype, gpu)
            draw_values.launch_async(self.distribution, first, self.step, values, over=count)
            return values
        values, draw = np.empty(count, dtype), wiring.draw_values_on_cpu.dispatcher
        pieces.each(lambda part: draw(self.distribution, first + part.start, self.step, values[part]), [count])
        return values


def pairs(recipe: Wiring, first: int, count: int, gpu: int | None = None) -> tuple[Any, Any]:
    """The sources and targets of the synapses from number `first` on."""
    if gpu is not None:
        sources, targets = memory.empty(count, np.int32, gpu), memory.empty(count, np.int32, gpu)
        on_gpu = recipe._replace(owner_ends=memory.to_device(recipe.owner_ends, gpu))
        draw_pairs.launch_async(on_gpu, first, sources, targets, over=count)
        return sources, targets
    sources, targets, draw = np.empty(count, np.int32), np.empty(count, np.int32), wiring.draw_pairs_on_cpu.dispatcher
    pieces.each(lambda part: draw(recipe, first + part.start, sources[part], targets[part]), [count])
    return sources, targets
