"""Pairs and values that are kept as recipes, and drawn on the host or on a GPU when they are needed."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from workbench._runtime import memory, pieces
from workbench.device import resolve
from workbench.launch import kernel
from workbench.spiking.distributions import Normal, Uniform
from workbench_kernels.spiking import random, wiring
from workbench_kernels.spiking.wiring import Wiring

draw_pairs = kernel(wiring.draw_pairs, lints={"double-precision": "allow"}, boundscheck=False)
draw_values = kernel(wiring.draw_values, boundscheck=False)

_LISTED_BYTES = 16  # a source and a target, and what is worked out from them


def stream_key(own_seed: int | None, kind: str, network_seed: int, *place: str | int) -> int:
    """The key of a random stream: from its own seed if it has one, and otherwise from the network's and its place.

    A place is made of names, so adding to a network leaves the numbers of its other parts as they were.
    """
    origin = (kind, network_seed, *place) if own_seed is None else (kind, int(own_seed))
    return int.from_bytes(hashlib.blake2b(ascii(origin).encode(), digest_size=8).digest(), "little")


class Drawn(NamedTuple):
    """Values from a distribution. With a `step`, each is rounded to a whole number of those."""

    distribution: random.Distribution
    step: float = 0.0

    @classmethod
    def of(cls, given: Normal | Uniform, network_seed: int, *place: str | int) -> "Drawn":
        return cls(given._keyed(stream_key(given.seed, type(given).__name__, network_seed, *place)))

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


class DrawnPairs(NamedTuple):
    """The sources and targets that a rule chooses."""

    wiring: Wiring
    size: int

    def part(self, first: int, count: int, gpu: int | None = None) -> tuple[Any, Any]:
        """The sources and targets of `count` synapses from number `first` on, as new arrays."""
        if gpu is not None:
            sources, targets = memory.empty(count, np.int32, gpu), memory.empty(count, np.int32, gpu)
            on_gpu = self.wiring._replace(owner_ends=memory.to_device(self.wiring.owner_ends, gpu))
            draw_pairs.launch_async(on_gpu, first, sources, targets, over=count)
            return sources, targets
        sources, targets = np.empty(count, np.int32), np.empty(count, np.int32)
        draw = wiring.draw_pairs_on_cpu.dispatcher
        pieces.each(lambda part: draw(self.wiring, first + part.start, sources[part], targets[part]), [count])
        return sources, targets

    def listed(self) -> "ListedPairs":
        if (needed := self.size * _LISTED_BYTES) > (available := resolve("cpu").memory_bytes) > 0:
            raise MemoryError(
                f"{self.size:,} synapses take {needed / 2**30:,.0f} GiB to list, and this machine has "
                f"{available / 2**30:,.0f}"
            )
        return ListedPairs(*self.part(0, self.size))


class ListedPairs(NamedTuple):
    """Sources and targets that were given one by one. It has the methods of `DrawnPairs`."""

    sources: np.ndarray
    targets: np.ndarray

    @property
    def size(self) -> int:
        return self.sources.size

    def part(self, first: int, count: int, gpu: int | None = None) -> tuple[Any, Any]:
        chosen = slice(first, first + count)
        return memory.to_device(self.sources[chosen], gpu), memory.to_device(self.targets[chosen], gpu)

    def listed(self) -> "ListedPairs":
        return self


Pairs = DrawnPairs | ListedPairs
