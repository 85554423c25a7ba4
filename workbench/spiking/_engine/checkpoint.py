"""Checkpoints: one NumPy .npz archive of plain arrays, with a JSON header. Nothing in it depends on the device.

Drawn synapses are kept as their recipes. Version 3 is written, and `upgrades` reads the earlier ones.
"""

import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike, as_path, replacing
from workbench.spiking import _connecting as connecting
from workbench.spiking import _limits as limits
from workbench.spiking import _values as values
from workbench.spiking import rules
from workbench.spiking._drawing import Drawn, DrawnPairs, Pairs
from workbench.spiking._engine import responses, upgrades
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.simulation import Learned, SavedState, Simulation
from workbench.spiking._engine.upgrades import Arrays, Header
from workbench.spiking._parts import PoissonSource, Projection
from workbench.spiking.distributions import Normal
from workbench.spiking.network import Network
from workbench.spiking.plasticity import STDP
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking import random
from workbench_kernels.spiking.models import BUILT_IN, AltAILIF

_FORMAT, _VERSION = "workbench spiking checkpoint", 3
_WORD = limits.Range(0, 2**32 - 1, np.uint32)
# zipfile reports damage to its directory as an unknown feature or encryption (RuntimeError), or as a bad seek.
_DAMAGE = LookupError, TypeError, ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error


def write(path: PathLike, simulation: Simulation) -> None:
    if as_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; add a name such as checkpoint.npz")
    network, saved = simulation.circuit.network, simulation.saved_state()
    used = {each.model for each in network.populations.values()}
    if len(set(map(_name, used))) < len(used):
        raise ValueError("two of the network's models have one name, so a checkpoint could not tell them apart")
    header: Header = {"format": _FORMAT, "version": _VERSION, "step": saved.step, "batch": simulation.batch}
    header |= {"dt_ms": network.dt_ms, "seed": network.seed, "inputs": [*network.inputs.items()]}
    header |= {"populations": [], "noise": [], "projections": []}
    arrays: Arrays = {"spikes": saved.spikes}
    if saved.learned is not None:
        arrays |= {"learned": saved.learned.synapses, "post_traces": saved.learned.post_traces}
    for i, (name, population) in enumerate(network.populations.items()):
        header["populations"].append([name, population.size, _name(population.model), list(population.parameters)])
        arrays |= {f"population{i}.{key}": each for key, each in population.parameters.items()}
        arrays |= {f"now{i}.{key}": each for key, each in saved.values[name].items()}
    for i, (source, now) in enumerate(zip(network._poisson_sources, saved.rates_hz, strict=True)):
        header["noise"].append([source.target, source.key, source.name])
        arrays |= {f"noise{i}.rates": source.rates_hz, f"noise{i}.now": now}
        if source.weights is not None:
            arrays[f"noise{i}.weights"] = source.weights
    for i, projection in enumerate(network.projections):
        entry, columns = _packed(projection)
        header["projections"].append(entry)
        arrays |= {f"projection{i}.{key}": each for key, each in columns.items()}
    for model, populations in _own_models(network, saved).items():
        arrays[f"responses.{model.__name__}"] = responses.record(models.describe(model), populations, header["dt_ms"])
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **{name: limits.compact(each) for name, each in arrays.items()})


def _name(model: type) -> str:
    """A user's own LIF must never be taken for ours."""
    return f"spiking.{model.__name__}" if model in BUILT_IN else model.__name__


def _own_models(network: Network, saved: SavedState) -> dict[type, list[Arrays]]:
    """The user's models, each with the values of its populations."""
    found: dict[type, list[Arrays]] = {}
    for name, population in network.populations.items():
        if population.size and population.model not in BUILT_IN:
            found.setdefault(population.model, []).append(saved.values[name])
    return found


def _packed(projection: Projection) -> tuple[Header, Arrays]:
    pairs, rule = projection.pairs, projection.plasticity
    entry: Header = {"pre": projection.pre, "post": projection.post, "size": len(projection), "name": projection.name}
    entry["plasticity"] = rule and dataclasses.asdict(rule)
    arrays: Arrays = {"inhibitory": projection.inhibitory}
    if isinstance(pairs, DrawnPairs):
        entry["wiring"] = {key: int(getattr(pairs.wiring, key)) for key in ("kind", "key", "degree", "skips_self")}
        arrays["owner_ends"] = pairs.wiring.owner_ends
    else:
        arrays |= pairs._asdict()
    for key, given in (("weights", projection.given_weights), ("delays", projection.given_delays)):
        if isinstance(given, Drawn):
            entry[key] = [*(np.asarray(each).item() for each in given.distribution), given.step]
        else:
            arrays[key] = given
    return entry, arrays


def read(path: PathLike, own_models: Iterable[type]) -> tuple[Network, int | None, SavedState]:
    """The network, the size of the batch, and the state."""
    own = [own_models] if isinstance(own_models, type) else list(own_models)
    if strangers := [each for each in own if not models.is_model(each)]:
        raise TypeError(f"models must be classes decorated with @spiking.neuron_model, got {strangers[0]!r}")
    if as_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; spiking.load reads a saved network")
    known = {_name(each): each for each in (*BUILT_IN, *own)}
    with as_path(path).open("rb") as file:
        try:
            arrays = _arrays(file)
            header = json.loads(arrays["header"].tobytes())
            if header["format"] != _FORMAT or header["version"] not in range(1, _VERSION + 1):
                found = f"version {header['version']} of {header['format']!r}"
                raise ValueError(f"it is {found}; this reads up to version {_VERSION}")
            upgrades.upgrade(header, arrays, known)
            network = _network(header, arrays, known)
            saved = _state(header, arrays, Circuit(network))
            for model, populations in _own_models(network, saved).items() if header["version"] >= 3 else ():
                stored = arrays[f"responses.{model.__name__}"]
                responses.check(models.describe(model), populations, header["dt_ms"], stored)
            return network, header["batch"], saved
        except (*_DAMAGE, OverflowError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as a checkpoint of a simulator: {reason}") from None


def _arrays(file: IO[bytes]) -> Arrays:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is not a whole .npz archive")
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        # Before anything is parsed: a damaged header can make NumPy stop short of the checksum at a member's end.
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"{damaged} is damaged")
        for entry in archive.infolist():
            with archive.open(entry) as member:
                arrays[entry.filename.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays


def _network(header: Header, arrays: Arrays, known: dict[str, type]) -> Network:
    network = Network(dt_ms=header["dt_ms"], seed=header["seed"])
    for name, size in header["inputs"]:
        network.input(name, size)
    for i, (name, size, model, keys) in enumerate(header["populations"]):
        if model not in known:
            raise ValueError(f"it uses the neuron model {model}, and holds no code; pass models=[{model}]")
        if set(keys) != set(declared := models.defaults(known[model])):
            raise ValueError(f"its {model} has {', '.join(keys)}, and yours {', '.join(declared)}")
        given = {key: np.broadcast_to(arrays[f"population{i}.{key}"], size) for key in keys}
        network._populations[name] = network._new_population(name, size, known[model], given)
    for i, (target, key, name) in enumerate(header["noise"]):
        size, weights = network._size(target), None
        if target in network.populations:
            weights = np.broadcast_to(values.reals("weight", arrays[f"noise{i}.weights"]), size)
        key, rates_hz = (
            checks.integer("key", key, 0, checks.UINT64_MAX),
            _rates(network, target, arrays[f"noise{i}.rates"]),
        )
        network._add_poisson_source(PoissonSource(target, key, rates_hz, weights, name))
    for i, entry in enumerate(header["projections"]):
        network._add_projection(
            _projection(network._site(entry["pre"], entry["post"]), entry, arrays, f"projection{i}")
        )
    return network


def _rates(network: Network, target: str, stored: np.ndarray) -> np.ndarray:
    return network._rates("rate_hz", target, np.broadcast_to(stored, network._size(target)))


def _projection(site: connecting.Site, entry: Header, arrays: Arrays, prefix: str) -> Projection:
    size = checks.integer("a projection's size", entry["size"], 0, limits.MAX_SYNAPSES)

    def column(key: str) -> Any:
        return _drawn(*entry[key]) if key in entry else np.broadcast_to(arrays[f"{prefix}.{key}"], size)

    pairs: Pairs
    if "wiring" in entry:
        ends = limits.integers("owner_ends", arrays[f"{prefix}.owner_ends"], limits.ANY_STEP).ravel()
        pairs = rules.recipe(shape=site.shape, size=size, ends=ends, **entry["wiring"])
    else:
        pairs = connecting.listed_pairs(site, column("sources"), column("targets"), {})
    columns = {key: column(key) for key in ("weights", "delays", "inhibitory")}
    plasticity = entry["plasticity"] and STDP(**entry["plasticity"])
    return connecting.projection(site, pairs, columns, plasticity, entry["name"])


def _drawn(kind: int, key: int, mean: float, std: float, low: float, high: float, step: float) -> Drawn:
    if kind not in (random.NORMAL, random.UNIFORM) or not all(map(math.isfinite, (mean, std, low, high, step))):
        raise ValueError("a projection has a distribution of an unknown kind")
    Normal(mean, std, low=low, high=high)  # refuses bounds that drawing would never get within
    numbers = map(np.float64, (mean, std, low, high))
    return Drawn(random.Distribution(np.int32(kind), np.uint64(key), *numbers), float(step))


def _state(header: Header, arrays: Arrays, circuit: Circuit) -> SavedState:
    network, step = circuit.network, checks.integer("step", header["step"], 0, limits.MAX_STEP)
    trials = checks.integer("batch", header["batch"] or 1, 1, limits.MAX_INDEX)
    current: dict[str, Arrays] = {name: {} for name in network.populations}
    for i, (name, population) in enumerate(network.populations.items()):
        for key in population.parameters:
            # A step may leave a potential at 2^24 itself, where an initial one may not be.
            like = "pre_impact_potential" if (population.model, key) == (AltAILIF, "potential") else key
            now = values.numbers(population.model, like, key, arrays[f"now{i}.{key}"])
            current[name][key] = np.broadcast_to(now, (trials, population.size) if now.ndim > 1 else population.size)
    rates_hz = [
        _rates(network, each.target, arrays[f"noise{i}.now"]) for i, each in enumerate(network._poisson_sources)
    ]

    spikes = limits.integers("spikes", upgrades.spikes(header, arrays, circuit), limits.ANY_STEP)
    spikes = np.unique(spikes.reshape(-1, 4), axis=0)
    is_outside = (spikes >= [trials, step, circuit.sources, limits.MAX_REPEATS + 1]).any() or not spikes[:, 3].all()
    if is_outside or len(np.unique(spikes[:, :3], axis=0)) < len(spikes):
        raise ValueError("its spikes in flight do not fit its network")

    if not (plastic := [each for each in circuit.projections if each.plasticity]):
        return SavedState(step, current, rates_hz, spikes)
    synapses, rule_count = sum(map(len, plastic)), len({each.plasticity for each in plastic})
    learned = Learned(
        limits.integers("learned", arrays["learned"], _WORD).reshape(trials, synapses, 3),
        limits.integers("post_traces", arrays["post_traces"], _WORD).reshape(trials, rule_count, circuit.neurons, 2),
    )
    return SavedState(step, current, rates_hz, spikes, learned)
