"""From the arguments of `Network.connect`, or the contents of a checkpoint, to a checked projection."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn, DrawnPairs, ListedPairs, Pairs, stream_key
from workbench.spiking._parts import Projection
from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.rules import Rule
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking.model import WEIGHT

_CHECKED_DRAWS = 1 << 16  # of a distribution of delays, at once; the simulator checks them all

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
    sender: type | None  # the model of `pre`, unless that is an input
    receiver: type

    def label(self, column: str) -> str:
        return f"{column} of {self.pre!r} -> {self.post!r}"


class Options(NamedTuple):
    """The other arguments of `connect`, unchecked."""

    plasticity: Any = None
    name: str | None = None
    to: Any = None
    sends: Any = None
    limit: Any = None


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


def projection(site: Site, pairs: Pairs, columns: Columns, options: Options) -> Projection:
    plasticity, name, to, sends, limit = options
    _check_options(site, options)
    given = {column: _evaluated(site, column, value, pairs) for column, value in columns.items()}
    if site.is_integer and any(isinstance(each, Drawn) for each in given.values()):
        raise _needs_models(site, "Normal and Uniform need")
    dtype = np.float32 if plasticity is None else models.dtype_of(type(plasticity)).type
    label, weights = site.label("inhibitory"), _weights(site, given["weights"], pairs.size, dtype)
    inhibitory = limits.spread(label, limits.integers(label, given["inhibitory"], limits.FLAG), pairs.size)
    if not site.is_integer:
        weights, inhibitory = _signed(weights, inhibitory), np.broadcast_to(False, pairs.size)
    delays = _delays(site, given, pairs.size)
    instance = None if plasticity is None else _checked_instance(site, plasticity, pairs)
    label = f"{site.pre!r} -> {site.post!r}"
    inputs = (0, 0) if site.is_integer else values.route(site.receiver, label, to, is_graded=sends is not None)
    limit = None if limit is None else checks.positive("limit", limit)
    described = instance, name, to, sends, limit, inputs, site.earlier
    return Projection(site.pre, site.post, pairs, weights, delays, inhibitory, *described)


def check_model(site: Site, made: Projection) -> None:
    """What is left out when a checkpoint is read, so that whatever was once saved still opens."""
    if made.plasticity is None:
        return
    model, weights = models.describe(type(made.plasticity)), made.given_weights
    model.reads_of(models.describe(site.receiver))
    synapse_values.check_sensible(model, made.label, made.values, len(made), site.dt_ms or 0)
    is_zero = not isinstance(weights, Drawn) and len(made) and not limits.compact(weights).any()
    if is_zero and made.limit is None and not hasattr(model.cls, "limit"):
        raise TypeError(f"the weights of {made.label} are all 0, so it needs limit=, the most that a synapse delivers")


def _needs_models(site: Site, what: str) -> ValueError:
    return ValueError(
        f"{site.post!r} has AltAILIF neurons, whose synapses are fixed whole numbers. {what} a model such as "
        "spiking.LIF, in a Network(dt_ms=...)"
    )


def _check_options(site: Site, options: Options) -> None:
    plasticity, _, to, sends, limit = options
    if models.is_model(plasticity, models.SYNAPSE):
        raise TypeError(f"plasticity must be an instance of the model, as in plasticity={plasticity.__name__}(...)")
    # A subclass needs the decorator too, or it would be called with its parent's defaults.
    is_decorated = models.is_model(type(plasticity), models.SYNAPSE) and "__dataclass_fields__" in vars(
        type(plasticity)
    )
    if plasticity is not None and not is_decorated:
        raise TypeError(
            "plasticity must be like spiking.STDP(...), of a class decorated with @spiking.synapse_model, got "
            f"{checks.describe(plasticity)}"
        )
    if site.is_integer and any(each is not None for each in (plasticity, to, sends, limit)):
        raise _needs_models(site, "Plasticity, to=, sends= and limit= need")
    if sends is None:
        if limit is not None and plasticity is None:
            raise TypeError("limit= goes with plasticity= or sends=; a plain synapse delivers only its weight")
        return
    if plasticity is not None:
        raise TypeError("a graded synapse has no events, so sends= cannot go with plasticity=")
    if site.sender is None:
        raise ValueError(f"sends= names a state variable of a population, and {site.pre!r} is an input")
    limits.named(sends, models.declarations(site.sender).states, f"state variable of {site.sender.__name__}")
    if limit is None:
        raise TypeError(f"sends={sends!r} needs limit=, the largest magnitude that {sends} can have")


def _checked_instance(site: Site, plasticity: Any, pairs: Pairs) -> Any:
    model: type = type(plasticity)
    instance: Any = object.__new__(model)
    for name in (each for each in models.defaults(model) if each != WEIGHT):
        if getattr(plasticity, name, None) is None:
            raise TypeError(f"{model.__name__} has no default for {name}, so it needs a value")
        label, value = site.label(name), _evaluated(site, name, getattr(plasticity, name), pairs)
        if not isinstance(value, Drawn):
            array = values.reals(label, value)
            value = limits.spread(label, array, pairs.size) if array.ndim else float(array)
        setattr(instance, name, value)
    return instance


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


def _weights(site: Site, given: Any, size: int, dtype: type) -> Drawn | np.ndarray:
    if isinstance(given, Drawn):
        return given
    label = site.label("weights")
    array = limits.integers(label, given, limits.WEIGHT) if site.is_integer else values.reals(label, given, dtype)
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
