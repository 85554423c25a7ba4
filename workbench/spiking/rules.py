"""Connection rules, which choose the pairs of neurons that `Network.connect` joins."""

import numbers
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench.device import resolve
from workbench.spiking import _drawing as drawing
from workbench.spiking import _limits as limits
from workbench.spiking import _seeds as seeds
from workbench_kernels.spiking import wiring
from workbench_kernels.spiking.wiring import Wiring

Pairs = tuple[np.ndarray, np.ndarray]
Recipe = tuple[Wiring, int]  # with the number of synapses

_BLOCK = 1 << 22  # random numbers drawn at a time
_LISTED_BYTES = 16  # a source and a target, and the network's copies of them


class Rule(ABC):
    @abstractmethod
    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        """The sources and targets between ends of these sizes. `recurrent` says that both are one population."""

    def _recipe(self, pre: int, post: int, recurrent: bool, key: int) -> Recipe | None:
        """How a device draws the pairs itself, or None if they must come from `pairs`, as a subclass's own must."""
        is_ours = type(self).pairs.__module__ == __name__
        return (
            self._wiring(pre, post, recurrent and not getattr(self, "self_connections", True), key) if is_ours else None
        )

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe | None:
        return None

    def _made(self, count: int, kind: int, key: int, ends: tuple[int, int], skips: bool, degree: int = 0) -> Recipe:
        _check_count(self, count)
        numbers = map(np.int64, (ends[0], max(ends[1] - skips, 0), degree))
        return Wiring._make([np.int32(kind), np.uint64(key), *numbers, np.bool_(skips), np.empty(0, np.int64)]), count


@dataclass(frozen=True)
class OneToOne(Rule):
    """Neuron i to neuron i.

    >>> [each.tolist() for each in spiking.OneToOne().pairs(2, 2, recurrent=False)]
    [[0, 1], [0, 1]]
    """

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        if pre != post:
            raise ValueError(f"OneToOne needs two ends of one size, got {pre:,} and {post:,}")
        return np.arange(pre), np.arange(post)


@dataclass(frozen=True, kw_only=True)
class AllToAll(Rule):
    """Every pair, by source and then target. Give `connect` a [pre, post] matrix as its weights.

    Without `self_connections`, no neuron of a population that is joined to itself reaches itself.

    >>> [each.tolist() for each in spiking.AllToAll(self_connections=False).pairs(2, 2, recurrent=True)]
    [[0, 1], [1, 0]]
    """

    self_connections: bool = True

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices = max(post - skips, 0)
        _check_room(self, pre * choices)
        sources, picks = (
            np.arange(pre, dtype=np.int32).repeat(choices),
            np.tile(np.arange(choices, dtype=np.int32), pre),
        )
        return sources, _past_self(sources, picks, skips)

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe:
        return self._made(pre * max(post - skips, 0), wiring.ALL_TO_ALL, key, (pre, post), skips)


@dataclass(frozen=True)
class FixedTotal(Rule):
    """`total` synapses, whose sources and targets are drawn evenly and independently, so a pair may repeat.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.

    >>> sources, targets = spiking.FixedTotal(1000).pairs(3, 2, recurrent=False)
    >>> len(sources), int(sources.max()), int(targets.max())
    (1000, 2, 1)
    """

    total: int
    _: KW_ONLY
    seed: int = seeds.NO_SEED
    self_connections: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "total", checks.integer("total", self.total, 0, limits.MAX_SYNAPSES))
        _generator(self.seed)

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        key = seeds.key(int(self.seed), "FixedTotal", None)
        recipe, count = self._wiring(pre, post, recurrent and not self.self_connections, key)
        _check_room(self, count)
        return drawing.pairs(recipe, 0, count)

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe:
        if self.total and pre * (post - skips) <= 0:
            raise ValueError(f"{self} has no pair to choose between ends of {pre:,} and {post:,} neurons")
        return self._made(self.total, wiring.FIXED_TOTAL, key, (pre, post), skips)


@dataclass(frozen=True)
class _FixedDegree(Rule):
    degree: int
    _: KW_ONLY
    seed: int = seeds.NO_SEED
    self_connections: bool = True

    def __post_init__(self) -> None:
        # As a Python integer, because a narrow NumPy one would overflow in the count of synapses.
        object.__setattr__(self, "degree", checks.integer("degree", self.degree, 0, limits.MAX_POPULATION))
        _generator(self.seed)

    def _partners(self, owners: int, others: int, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices, random = max(others - skips, 0), _generator(self.seed)
        self._check_choices(choices)
        _check_room(self, owners * self.degree)
        picks = np.empty((owners, self.degree), np.int32)
        for block in np.array_split(picks, picks.size // _BLOCK + 1):
            block[:] = _distinct(random, len(block), self.degree, choices)
        own = np.arange(owners, dtype=np.int32).repeat(self.degree)
        return own, _past_self(own, picks.ravel(), skips)

    def _check_choices(self, choices: int) -> None:
        if self.degree > max(choices, 0):
            raise ValueError(f"{self} needs {self.degree:,} different partners for a neuron, but there are {choices:,}")


class FixedOutDegree(_FixedDegree):
    """Each source reaches `degree` different targets, chosen at random.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.

    >>> spiking.FixedOutDegree(2).pairs(3, 10, recurrent=False)[0].tolist()
    [0, 0, 1, 1, 2, 2]
    """

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        return self._partners(pre, post, recurrent)

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe:
        self._check_choices(post - skips)
        return self._made(pre * self.degree, wiring.FIXED_OUT_DEGREE, key, (pre, post), skips, self.degree)


class FixedInDegree(_FixedDegree):
    """Each target hears `degree` different sources, chosen at random.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.

    >>> spiking.FixedInDegree(2).pairs(10, 3, recurrent=False)[1].tolist()
    [0, 0, 1, 1, 2, 2]
    """

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        targets, sources = self._partners(post, pre, recurrent)
        return sources, targets

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe:
        self._check_choices(pre - skips)
        return self._made(post * self.degree, wiring.FIXED_IN_DEGREE, key, (post, pre), skips, self.degree)


@dataclass(frozen=True)
class FixedProbability(Rule):
    """Each pair is joined, independently, with this `probability`.

    Without a `seed`, the rule gets a stream from the network's. `self_connections` is as in `AllToAll`.

    >>> sources, targets = spiking.FixedProbability(0.1).pairs(1000, 1000, recurrent=False)
    >>> round(len(sources), -4)
    100000
    """

    probability: float
    _: KW_ONLY
    seed: int = seeds.NO_SEED
    self_connections: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.probability, numbers.Real) or not 0 <= float(self.probability) <= 1:
            raise ValueError(f"probability must be a number from 0 to 1, got {self.probability!r}")
        object.__setattr__(self, "probability", float(self.probability))
        _generator(self.seed)

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        skips = recurrent and not self.self_connections
        choices, random = max(post - skips, 0), _generator(self.seed)
        candidates = pre * choices
        _check_room(self, int(candidates * self.probability))
        # The gaps between chosen pairs are geometric, so the work goes with the synapses and not with the pairs.
        draws, last = min(_BLOCK, int(1.1 * candidates * self.probability) + 16), -1
        sources, picks = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        while self.probability and candidates and last < candidates:
            chosen = last + np.minimum(random.geometric(self.probability, draws), candidates + 1).cumsum()
            last, (rows, columns) = chosen[-1], np.divmod(chosen[chosen < candidates], choices)
            sources.append(rows.astype(np.int32))
            picks.append(columns.astype(np.int32))
        own = np.concatenate(sources)
        return own, _past_self(own, np.concatenate(picks), skips)

    def _wiring(self, pre: int, post: int, skips: bool, key: int) -> Recipe:
        """Each source gets a binomial number of different targets. NumPy promises never to change RandomState's."""
        _check_count(self, int(pre * post * self.probability))
        ends = np.random.RandomState(divmod(key, 2**32)).binomial(max(post - skips, 0), self.probability, pre).cumsum()
        recipe, count = self._made(int(ends[-1]) if pre else 0, wiring.LISTED_OUT_DEGREES, key, (pre, post), skips)
        return Wiring._make([*recipe[:-1], ends.astype(np.int64)]), count


class SparseMatrix(Rule):
    """A synapse for each stored entry of a SciPy sparse [pre, post] matrix. The entries are the default weights.

    >>> from scipy import sparse
    >>> spiking.SparseMatrix(sparse.coo_array([[0, 7], [0, 0]])).weights.tolist()
    [7]
    """

    def __init__(self, matrix: Any) -> None:
        if not hasattr(matrix, "tocoo"):
            kind = type(matrix).__name__
            raise TypeError(
                f"matrix must be a SciPy sparse matrix, got {kind}; a dense one is the weights of AllToAll()"
            )
        self._entries = matrix.tocoo()

    @property
    def weights(self) -> np.ndarray:
        """The stored entries, in the order of the pairs."""
        return self._entries.data

    def pairs(self, pre: int, post: int, *, recurrent: bool) -> Pairs:
        if self._entries.shape != (pre, post):
            raise ValueError(f"matrix must have the shape [pre, post] = {[pre, post]}, got {list(self._entries.shape)}")
        return self._entries.row, self._entries.col


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.integer("seed", seed, 0, 2**64 - 1))


def _check_count(rule: Rule, count: int) -> None:
    if count > limits.MAX_SYNAPSES:
        raise ValueError(f"{rule} would make {count:,} synapses; a projection holds at most {limits.MAX_SYNAPSES:,}")


def _check_room(rule: Rule, count: int) -> None:
    """For pairs that are listed on the host."""
    _check_count(rule, count)
    if (needed := count * _LISTED_BYTES) > (available := resolve("cpu").memory_bytes) > 0:
        raise MemoryError(
            f"{rule} would make {count:,} synapses, which take {needed / 2**30:,.0f} GiB to list, and this machine "
            f"has {available / 2**30:,.0f}"
        )


def _past_self(own: np.ndarray, picks: np.ndarray, skips: bool) -> np.ndarray:
    """Indices among the other neurons, as indices among all."""
    return picks + (picks >= own) if skips else picks


def _distinct(random: np.random.Generator, rows: int, count: int, choices: int) -> np.ndarray:
    """Rows of `count` different numbers below `choices`, ascending."""
    if 4 * count >= choices:
        order = random.permuted(np.tile(np.arange(choices, dtype=np.int32), (rows, 1)), axis=1)
        return np.sort(order[:, :count])
    picks = np.sort(random.integers(choices, size=(rows, count), dtype=np.int32))
    while (repeated := picks[:, 1:] == picks[:, :-1]).any():
        picks[:, 1:][repeated] = random.integers(choices, size=repeated.sum())
        changed = repeated.any(axis=1)
        picks[changed] = np.sort(picks[changed])
    return picks
