"""What a checkpoint holds of a network of neuron models. Drawn synapses are kept as their recipes."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from workbench import _checks as checks
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking._drawing import Drawn
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.floating.simulation import Snapshot
from workbench.spiking._engine.simulation import Simulation
from workbench.spiking._parts import FloatProjection, Noise
from workbench.spiking.distributions import Normal
from workbench.spiking.network import Network
from workbench.spiking.plasticity import STDP
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking import random, wiring
from workbench_kernels.spiking.models import BUILT_IN
from workbench_kernels.spiking.wiring import Wiring

Arrays = dict[str, Any]

_WORD = limits.Range(0, 2**32 - 1, np.uint32)


def known_models(given: Iterable[type]) -> dict[str, type]:
    own = [given] if isinstance(given, type) else list(given)
    if strangers := [each for each in own if not models.is_model(each)]:
        raise TypeError(f"models must be classes decorated with @spiking.neuron_model, got {strangers[0]!r}")
    return {_name(each): each for each in (*BUILT_IN, *own)}


def _name(model: type) -> str:
    """A user's own LIF must never be taken for ours."""
    return f"spiking.{model.__name__}" if model in BUILT_IN else model.__name__


def pack(simulation: Simulation, snapshot: Snapshot) -> tuple[dict[str, Any], Arrays]:
    """The header's own entries, and the arrays."""
    network = simulation.circuit.network
    used = {each.model for each in network.populations.values()}
    if len(set(map(_name, used))) < len(used):
        raise ValueError("two of the network's models have one name, so a checkpoint could not tell them apart")
    arrays: Arrays = {"spikes": snapshot.spikes, "learned": snapshot.learned, "post_traces": snapshot.post_traces}
    header: dict[str, Any] = {"version": 2, "neurons": "models", "populations": [], "noise": []}
    for i, (name, population) in enumerate(network.populations.items()):
        header["populations"].append([name, population.size, _name(population.model), list(population.parameters)])
        arrays |= {f"population{i}.{key}": limits.compact(each) for key, each in population.parameters.items()}
        arrays |= {f"now{i}.{key}": limits.compact(each) for key, each in snapshot.values[name].items()}
    for i, (noise, now) in enumerate(zip(network._noise, snapshot.rates_hz, strict=True)):
        header["noise"].append([noise.target, noise.key, noise.name])
        arrays |= {f"noise{i}.rates": limits.compact(noise.rates_hz), f"noise{i}.now": limits.compact(now)}
        if noise.weights is not None:
            arrays[f"noise{i}.weights"] = limits.compact(noise.weights)
    header["projections"] = [
        _pack_projection(cast(FloatProjection, each), f"projection{i}", arrays)
        for i, each in enumerate(network.projections)
    ]
    return header, arrays


def _pack_projection(projection: FloatProjection, prefix: str, arrays: Arrays) -> dict[str, Any]:
    entry: dict[str, Any] = {key: getattr(projection, key) for key in ("pre", "post", "size", "name")}
    entry["plasticity"] = projection.plasticity and dataclasses.asdict(projection.plasticity)
    if isinstance(pairs := projection.given_pairs, Wiring):
        entry["wiring"] = {key: int(getattr(pairs, key)) for key in ("kind", "key", "degree", "skips_self")}
        arrays[f"{prefix}.owner_ends"] = pairs.owner_ends
    else:
        arrays[f"{prefix}.sources"], arrays[f"{prefix}.targets"] = map(limits.compact, pairs)
    for key, given in (("weights", projection.given_weights), ("delays", projection.given_delays)):
        if isinstance(given, Drawn):
            entry[key] = [*(np.asarray(each).item() for each in given.distribution), given.step]
        else:
            arrays[f"{prefix}.{key}"] = limits.compact(given)
    return entry


def unpack(
    header: dict[str, Any], arrays: Arrays, network: Network, step: int, trials: int, known: dict[str, type]
) -> Snapshot:
    """Completes the network, which has its inputs."""
    current, rates_hz = {}, []
    for i, (name, size, model, keys) in enumerate(header["populations"]):
        if model not in known:
            raise ValueError(f"it uses the neuron model {model}, and holds no code; pass models=[{model}]")
        found = models.describe(known[model])
        if set(keys) != {*found.parameters, *found.states}:
            raise ValueError(
                f"its {model} has {', '.join(keys)}, and yours {', '.join(found.parameters | found.states)}"
            )
        given: Arrays = {key: np.broadcast_to(arrays[f"population{i}.{key}"], size) for key in keys}
        network.population(name, size, model=known[model], **given)
        now = {key: values.reals(key, arrays[f"now{i}.{key}"]) for key in keys}
        current[name] = {key: np.broadcast_to(v, (trials, size) if v.ndim > 1 else size) for key, v in now.items()}
    circuit = Circuit(network)
    sizes = {name: span.stop - span.start for name, span in circuit.spans.items()}
    for i, (target, key, name) in enumerate(header["noise"]):
        size, is_input = sizes[target], target in network.inputs
        most = values.MAX_INPUT_MEAN if is_input else values.MAX_BACKGROUND_MEAN
        first, latest = (
            values.rates(
                "rate_hz", np.broadcast_to(arrays[f"noise{i}.{when}"], size), size, header["dt_ms"], most, None
            )
            for when in ("rates", "now")
        )
        weights = None if is_input else np.broadcast_to(values.reals("weight", arrays[f"noise{i}.weights"]), size)
        network._noise += (Noise(target, checks.integer("key", key, 0, checks.UINT64_MAX), first, weights, name),)
        rates_hz.append(latest)
    for i, entry in enumerate(header["projections"]):
        shape = sizes[entry["pre"]], network.populations[entry["post"]].size
        network._projections.append(_unpack_projection(entry, shape, f"projection{i}", arrays))

    plastic = [each for each in network._projections if each.plasticity and len(each)]
    shapes = {
        "learned": (trials, sum(map(len, plastic)), 3),
        "post_traces": (trials, len({each.plasticity for each in plastic}), circuit.neurons, 2),
    }
    learned, post_traces = (limits.integers(key, arrays[key], _WORD).reshape(shape) for key, shape in shapes.items())
    spikes = np.unique(limits.integers("spikes", arrays["spikes"], limits.ANY_STEP).reshape(-1, 4), axis=0)
    is_outside = (spikes >= [trials, step, circuit.sources, limits.MAX_REPEATS + 1]).any() or not spikes[:, 3].all()
    if is_outside or len(np.unique(spikes[:, :3], axis=0)) < len(spikes):
        raise ValueError("its spikes in flight do not fit its network")
    return Snapshot(step, current, rates_hz, spikes, learned, post_traces)


def _unpack_projection(entry: dict[str, Any], shape: tuple[int, int], prefix: str, arrays: Arrays) -> FloatProjection:
    size = checks.integer("a projection's size", entry["size"], 0, limits.MAX_SYNAPSES)

    def listed(key: str, allowed: limits.Range) -> np.ndarray:
        return np.broadcast_to(limits.integers(key, arrays[f"{prefix}.{key}"], allowed), size)

    pairs: Any
    if "wiring" in entry:
        ends = limits.integers("owner_ends", arrays[f"{prefix}.owner_ends"], limits.ANY_STEP).ravel().copy()
        pairs = _wiring(shape, size, ends, **entry["wiring"])
    else:
        pairs = listed("sources", limits.indices_of(shape[0])), listed("targets", limits.indices_of(shape[1]))
    weights: Any
    if "weights" in entry:
        weights = _drawn(*entry["weights"])
    else:
        weights = np.broadcast_to(values.reals("weights", arrays[f"{prefix}.weights"], np.float32), size)
    delays = _drawn(*entry["delays"]) if "delays" in entry else listed("delays", values.DELAY)
    plasticity = entry["plasticity"] and STDP(**entry["plasticity"])
    return FloatProjection(entry["pre"], entry["post"], size, pairs, weights, delays, plasticity, entry["name"])


def _wiring(
    shape: tuple[int, int], size: int, ends: np.ndarray, kind: int, key: int, degree: int, skips_self: int
) -> Wiring:
    """Kernels trust a recipe, so one that would draw outside its populations is refused."""
    owners, others = shape[::-1] if kind == wiring.FIXED_IN_DEGREE else shape
    choices, degrees = max(0, others - bool(skips_self)), np.diff(ends, prepend=0)
    fits = {
        wiring.ALL_TO_ALL: size == owners * choices,
        wiring.FIXED_TOTAL: size == 0 or owners * choices > 0,
        wiring.FIXED_OUT_DEGREE: size == owners * degree and degree <= choices,
        wiring.FIXED_IN_DEGREE: size == owners * degree and degree <= choices,
        wiring.LISTED_OUT_DEGREES: (
            (ends.size, degrees.sum()) == (owners, size) and ((degrees >= 0) & (degrees <= choices)).all()
        ),
    }
    if not fits.get(kind):
        raise ValueError("a projection's rule does not fit its populations")
    numbers = map(np.int64, (owners, choices, degree))
    return Wiring._make([np.int32(kind), np.uint64(key), *numbers, np.bool_(skips_self), ends])


def _drawn(kind: int, key: int, mean: float, std: float, low: float, high: float, step: float) -> Drawn:
    if kind not in (random.NORMAL, random.UNIFORM) or not all(map(math.isfinite, (mean, std, low, high, step))):
        raise ValueError("a projection has a distribution of an unknown kind")
    Normal(mean, std, low=low, high=high)  # refuses bounds that drawing would never get within
    numbers = map(np.float64, (mean, std, low, high))
    return Drawn(random.Distribution(np.int32(kind), np.uint64(key), *numbers), float(step))
