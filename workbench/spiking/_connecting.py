"""From the arguments of `Network.connect`, or the contents of a checkpoint, to a checked projection."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn, DrawnPairs, ListedPairs, Pairs, stream_key
from workbench.spiking._parts import Projection
from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.plasticity import STDP
from workbench.spiking.rules import Rule

_CHECKED_DRAWS = 1 << 16  # of a distribution of delays, at once; the simulator checks them all
_PIECE_SYNAPSES = 1 << 22

# "weights", "inhibitory", and "delays" or "delays_ms", each in any form that `connect` takes, or as `Drawn`.
Columns = Mapping[str, Any]


class Site(NamedTuple):
    """Where in which network a projection goes."""

    pre: str
    post: str
    shape: tuple[int, int]
    earlier: int  # how many projections already join these two ends
    is_integer: bool
    dt_ms: float | None
    seed: int

    def label(self, column: str) -> str:
        return f"{column} of {self.pre!r} -> {self.post!r}"


def chosen_pairs(site: Site, rule: Any, sources: Any, targets: Any, columns: Columns) -> Pairs:
    if rule is None:
        if sources is None or targets is None:
            raise TypeError("connect needs both sources= and targets=, or a rule= such as spiking.AllToAll()")
        return listed_pairs(site, sources, targets, columns)
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be like spiking.FixedInDegree(100) or spiking.AllToAll(), got {rule!r}")
    if sources is not None or targets is not None:
        raise TypeError("connect takes either rule= or sources= and targets=, not both")
    key = stream_key(rule.seed, type(rule).__name__, site.seed, site.pre, site.post, site.earlier)
    pairs = rule.pairs(*site.shape, recurrent=site.pre == site.post, key=key)
    if not isinstance(pairs, DrawnPairs):
        return listed_pairs(site, *pairs, columns)
    if site.is_integer and site.shape[0] > limits.MAX_POPULATION:
        raise ValueError(f"{site.label('sources')} must be below {limits.MAX_POPULATION:,}, and a rule could pass that")
    return pairs


def listed_pairs(site: Site, sources: Any, targets: Any, columns: Columns) -> ListedPairs:
    """Either end may be one number. The first array among the ends and the columns gives the number of synapses."""
    ends = {"sources": sources, "targets": targets}
    for name, value in ends.items():
        ends[name] = limits.as_array(site.label(name), value)
        limits.refuse_mask(site.label(name), ends[name], "np.flatnonzero gives those of a mask")
    arrays = (
        limits.as_array(site.label(name), value)
        for name, value in {**ends, **columns}.items()
        if not (callable(value) or isinstance(value, Normal | Uniform | Drawn))
    )
    count = next((len(each) for each in arrays if each.ndim == 1), 1)
    limits.check_synapse_count(count)
    sizes = min(site.shape[0], limits.MAX_POPULATION), site.shape[1]
    return ListedPairs._make(
        limits.spread(site.label(name), limits.integers(site.label(name), end, limits.indices_of(size)), count)
        for (name, end), size in zip(ends.items(), sizes, strict=True)
    )


def projection(site: Site, pairs: Pairs, columns: Columns, plasticity: STDP | None, name: str | None) -> Projection:
    given = {column: _evaluated(site, column, value, pairs) for column, value in columns.items()}
    if site.is_integer and (plasticity is not None or any(isinstance(each, Drawn) for each in given.values())):
        raise ValueError(
            f"{site.post!r} has AltAILIF neurons, whose synapses are fixed whole numbers. Plasticity, Normal and "
            "Uniform need a model such as spiking.LIF, in a Network(dt_ms=...)"
        )
    label, weights = site.label("inhibitory"), _weights(site, given["weights"], pairs.size)
    inhibitory = limits.spread(label, limits.integers(label, given["inhibitory"], limits.FLAG), pairs.size)
    if not site.is_integer:
        weights, inhibitory = _signed(weights, inhibitory), np.broadcast_to(False, pairs.size)
    delays = _delays(site, given, pairs.size)
    return Projection(site.pre, site.post, pairs, weights, delays, inhibitory, plasticity, name)


def check_bounds(made: Projection) -> None:
    """A weight that started outside its rule's bounds would jump to one of them at its first event."""
    rule, given = made.plasticity, made.given_weights
    if rule is None:
        return
    low, high = np.float32(rule.w_min), np.float32(rule.w_max)
    if not isinstance(given, Drawn):
        parts: Iterable[np.ndarray] = [limits.compact(given)]
    elif rule.w_min <= given.distribution.low and given.distribution.high <= rule.w_max:
        return
    else:
        parts = (given.values(first, count, np.float32) for first, count in made.pieces(_PIECE_SYNAPSES))
    for weights in parts:
        if (outside := weights[(weights < low) | (weights > high)]).size:
            raise ValueError(
                f"{made.label} has the weight {outside[0]:g}, outside its STDP's bounds of {low:g} to {high:g}. The "
                "bounds have signs, so those of inhibitory synapses are negative; Normal takes low= and high="
            )


def _evaluated(site: Site, column: str, value: Any, pairs: Pairs) -> Any:
    """A recipe, or an array that should hold one value for all synapses or one for each."""
    label = site.label(column)
    if isinstance(value, Normal | Uniform):
        step = {"delays": 1.0, "delays_ms": site.dt_ms}.get(column) or 0.0
        return Drawn.of(value, site.seed, label, site.earlier)._replace(step=step)
    if isinstance(value, Drawn):
        return value
    if callable(value):
        # In int32, an expression such as (i - j)**2 would wrap round.
        value = value(*(each.astype(np.int64) for each in pairs.listed()))
    array = limits.as_array(label, value)
    if array.ndim != 2:
        return array
    if array.shape != site.shape:
        raise ValueError(
            f"{label}, as a matrix, must have the shape [pre, post] = {list(site.shape)}, got {list(array.shape)}"
        )
    return limits.on_host(label, array)[tuple(pairs.listed())]


def _weights(site: Site, given: Any, size: int) -> Drawn | np.ndarray:
    if isinstance(given, Drawn):
        return given
    label = site.label("weights")
    array = limits.integers(label, given, limits.WEIGHT) if site.is_integer else values.reals(label, given, np.float32)
    return limits.spread(label, array, size)


def _signed(weights: Drawn | np.ndarray, inhibitory: np.ndarray) -> Drawn | np.ndarray:
    flags = limits.compact(inhibitory)
    if not flags.any():
        return weights
    if isinstance(weights, Drawn):
        if flags.all():
            return weights.negated()
        weights = weights.values(0, inhibitory.size, np.float32)
    magnitudes = limits.compact(np.asarray(weights))
    return np.broadcast_to(np.where(flags, -magnitudes, magnitudes), inhibitory.shape)


def _delays(site: Site, given: Columns, size: int) -> Drawn | np.ndarray:
    column = "delays_ms" if "delays_ms" in given else "delays"
    label, delays, dt_ms = site.label(column), given[column], site.dt_ms or 0
    if isinstance(delays, Drawn):
        if (sample := delays.values(0, min(size, _CHECKED_DRAWS), np.float32)).size:
            values.check_delays(label, sample.min(), sample.max(), dt_ms)
        return delays
    allowed = limits.DELAY if site.is_integer else values.DELAY
    if column == "delays_ms":
        delays = values.in_steps(label, delays, dt_ms, allowed.high)
    return limits.spread(label, limits.integers(label, delays, allowed), size)
