"""Checkpoints: one NumPy .npz archive of plain arrays, with a JSON header. Nothing in it depends on the device.

Drawn synapses are kept as their recipes. Version 3 is written, and `upgrades` reads the earlier ones.
"""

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
from workbench.spiking import _synapse_values as synapse_values
from workbench.spiking import _values as values
from workbench.spiking import rules
from workbench.spiking._drawing import Drawn, DrawnPairs, Pairs
from workbench.spiking._engine import responses, upgrades
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._engine.simulation import LAST_EVENT, Changes, SavedState, Simulation
from workbench.spiking._engine.upgrades import Arrays, Header
from workbench.spiking._parts import PoissonSource, Projection
from workbench.spiking.distributions import Normal
from workbench.spiking.network import Network
from workbench_kernels.spiking import model as models
from workbench_kernels.spiking import random
from workbench_kernels.spiking.models import BUILT_IN, AltAILIF

_FORMAT, _VERSION = "workbench spiking checkpoint", 3
_OPTIONS = "to", "sends", "limit"
# zipfile reports damage to its directory as an unknown feature or encryption (RuntimeError), or as a bad seek.
_DAMAGE = LookupError, TypeError, ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error


def write(path: PathLike, simulation: Simulation) -> None:
    if as_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; add a name such as checkpoint.npz")
    network, saved = simulation.circuit.network, simulation.saved_state()
    used = {each.model for each in network.populations.values()}
    used |= {type(each.plasticity) for each in network.projections if each.plasticity is not None}
    if len(set(map(_name, used))) < len(used):
        raise ValueError("two of the network's models have one name, so a checkpoint could not tell them apart")
    header: Header = {"format": _FORMAT, "version": _VERSION, "step": saved.step, "batch": simulation.batch}
    header |= {"dt_ms": network.dt_ms, "seed": network.seed, "inputs": [*network.inputs.items()]}
    header |= {"populations": [], "noise": [], "projections": [], "models": {}}
    arrays: Arrays = {"spikes": saved.spikes}
    if saved.signals is not None:
        arrays["signals"] = saved.signals
    for i, (name, population) in enumerate(network.populations.items()):
        header["populations"].append([name, population.size, _name(population.model), list(population.parameters)])
        arrays |= {f"population{i}.{key}": each for key, each in population.parameters.items()}
        arrays |= {f"now{i}.{key}": each for key, each in saved.values[name].items()}
    for i, (source, now) in enumerate(zip(network._poisson_sources, saved.rates_hz, strict=True)):
        header["noise"].append([source.target, source.key, source.name, source.to])
        arrays |= {f"noise{i}.rates": source.rates_hz, f"noise{i}.now": now}
        if source.weights is not None:
            arrays[f"noise{i}.weights"] = source.weights
    for i, projection in enumerate(network.projections):
        entry, columns = _packed(projection)
        header["projections"].append(entry)
        columns |= {
            f"now.{key}": synapse_values.shrunk(each) for key, each in saved.synapses.get(projection, {}).items()
        }
        arrays |= {f"projection{i}.{key}": each for key, each in columns.items()}
    for model, groups in _own_models(network, saved).items():
        header["models"][model.__name__] = _traits(model)
        arrays[f"responses.{model.__name__}"] = responses.record(models.describe(model), groups, header["dt_ms"])
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **{name: limits.compact(each) for name, each in arrays.items()})


def _name(model: type) -> str:
    """A user's own LIF must never be taken for ours."""
    return f"spiking.{model.__name__}" if model in BUILT_IN else model.__name__


def _own_models(network: Network, saved: SavedState) -> dict[type, list[Arrays]]:
    """The user's models, each with the values of its populations or projections."""
    found: dict[type, list[Arrays]] = {}
    for name, population in network.populations.items():
        if population.size and population.model not in BUILT_IN:
            found.setdefault(population.model, []).append(saved.values[name])
    for each in network.projections:
        if each.plasticity is not None and len(each) and type(each.plasticity) not in BUILT_IN:
            part, given = slice(0, min(len(each), responses.ELEMENTS)), each.values | saved.synapses.get(each, {})
            group = {key: synapse_values.piece(value, part) for key, value in given.items()}
            target, post = models.describe(network.populations[each.post].model), saved.values[each.post]
            reads = models.describe(type(each.plasticity)).reads_of(target)
            post = post | values.prepared(target.also_read(reads), each.label, post, network.dt_ms or 0)
            group |= {responses.POST + key: np.asarray(post[key].flat[0]) for key in reads}
            found.setdefault(type(each.plasticity), []).append(group)
    return found


def _traits(model: type) -> list[str]:
    """What changes a model's results, and not its responses."""
    noises = models.declarations(model).noises
    streams = (f"{name}: {type(each).__name__} with the seed {each.seed}" for name, each in sorted(noises.items()))
    return [models.dtype_of(model).name, *streams]


def _packed(projection: Projection) -> tuple[Header, Arrays]:
    pairs, rule = projection.pairs, projection.plasticity
    entry: Header = {"pre": projection.pre, "post": projection.post, "size": len(projection), "name": projection.name}
    entry["plasticity"] = None if rule is None else [_name(type(rule)), list(vars(rule))]
    entry |= {key: getattr(projection, key) for key in _OPTIONS}
    arrays: Arrays = {"inhibitory": projection.inhibitory}
    if isinstance(pairs, DrawnPairs):
        entry["wiring"] = {key: int(getattr(pairs.wiring, key)) for key in ("kind", "key", "degree", "skips_self")}
        arrays["owner_ends"] = pairs.wiring.owner_ends
    else:
        arrays |= pairs._asdict()
    columns = {"weights": projection.given_weights, "delays": projection.given_delays}
    columns |= {f"model.{key}": each for key, each in projection.values.items() if key != models.WEIGHT}
    for key, given in columns.items():
        if isinstance(given, Drawn):
            entry[key] = [*(np.asarray(each).item() for each in given.distribution), given.step]
        else:
            arrays[key] = np.asarray(given)
    return entry, arrays


def read(path: PathLike, own_models: Iterable[type]) -> tuple[Network, int | None, SavedState]:
    """The network, the size of the batch, and the state."""
    own = [own_models] if isinstance(own_models, type) else list(own_models)
    if strangers := [each for each in own if not (models.is_model(each) or models.is_model(each, models.SYNAPSE))]:
        raise TypeError(
            f"models must be classes decorated with @spiking.neuron_model or synapse_model, got {strangers[0]!r}"
        )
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
            for model, groups in _own_models(network, saved).items() if header["version"] >= 3 else ():
                if (traits := header.get("models", {}).get(model.__name__, ["float32"])) != _traits(model):
                    raise ValueError(f"its {model.__name__} has {traits}, and yours {_traits(model)}")
                responses.check(models.describe(model), groups, header["dt_ms"], arrays[f"responses.{model.__name__}"])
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
        given = {key: np.broadcast_to(arrays[f"population{i}.{key}"], size) for key in keys}
        network._populations[name] = network._new_population(name, size, _model(model, keys, known), given)
    for i, (target, key, name, *rest) in enumerate(header["noise"]):
        size, weights, to, inputs = network._size(target), None, next(iter(rest), None), (0, 0)
        if target in network.populations:
            weights = np.broadcast_to(values.reals("weight", arrays[f"noise{i}.weights"]), size)
            inputs = values.route(network.populations[target].model, "a background", to)
        key, rates_hz = (
            checks.integer("key", key, 0, checks.UINT64_MAX),
            _rates(network, target, arrays[f"noise{i}.rates"]),
        )
        network._add_poisson_source(PoissonSource(target, key, rates_hz, weights, name, to, inputs))
    for i, entry in enumerate(header["projections"]):
        network._add_projection(
            _projection(network._site(entry["pre"], entry["post"]), entry, arrays, f"projection{i}", known)
        )
    return network


def _model(name: str, keys: list[str], known: dict[str, type]) -> type:
    if name not in known:
        raise ValueError(f"it uses the model {name}, and holds no code; pass models=[{name}]")
    is_synapse = models.is_model(known[name], models.SYNAPSE)
    declared = [key for key in models.defaults(known[name]) if not (is_synapse and key == models.WEIGHT)]
    if set(keys) != set(declared):
        raise ValueError(f"its {name} has {', '.join(keys)}, and yours {', '.join(declared)}")
    return known[name]


def _rates(network: Network, target: str, stored: np.ndarray, batch: int | None = None) -> np.ndarray:
    rates_hz = np.broadcast_to(stored, network._size(target)) if stored.ndim < 2 else stored
    return network._rates("rate_hz", target, rates_hz, batch)


def _projection(
    site: connecting.Site, entry: Header, arrays: Arrays, prefix: str, known: dict[str, type]
) -> Projection:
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
    plasticity: Any = None
    if entry["plasticity"]:
        (name, keys), stored = entry["plasticity"], lambda key: arrays.get(f"{prefix}.model.{key}", [0])
        plasticity = object.__new__(_model(name, keys, known))
        vars(plasticity).update({key: column(f"model.{key}") if np.ndim(stored(key)) else stored(key) for key in keys})
    options = connecting.Options(plasticity, entry["name"], *map(entry.get, _OPTIONS))
    return connecting.projection(site, pairs, columns, options)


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
        _rates(network, each.target, arrays[f"noise{i}.now"], header["batch"])
        for i, each in enumerate(network._poisson_sources)
    ]

    spikes = limits.integers("spikes", upgrades.spikes(header, arrays, circuit), limits.ANY_STEP)
    spikes = np.unique(spikes.reshape(-1, 4), axis=0)
    is_outside = (spikes >= [trials, step, circuit.sources, limits.MAX_REPEATS + 1]).any() or not spikes[:, 3].all()
    if is_outside or len(np.unique(spikes[:, :3], axis=0)) < len(spikes):
        raise ValueError("its spikes in flight do not fit its network")

    upgrades.add_learned(header, arrays, circuit)
    synapses: Changes = {}
    for i, each in enumerate(network.projections):
        if found := _synapse_state(each, arrays, f"projection{i}.now", trials):
            synapses[each] = found
    is_graded = any(each.sends for each in circuit.projections)
    signals = values.reals("signals", arrays["signals"], np.float32) if is_graded else None
    return SavedState(step, current, rates_hz, spikes, synapses, signals)


def _synapse_state(projection: Projection, arrays: Arrays, prefix: str, trials: int) -> Arrays:
    """A model's state is always there. Its parameters, or a plain projection's weights, are there if they were set."""
    is_plain, found = projection.plasticity is None or not len(projection), {}
    needed = [] if is_plain else [*models.declarations(type(projection.plasticity)).states, LAST_EVENT]
    for key in (*projection.values, LAST_EVENT):
        if key in needed or f"{prefix}.{key}" in arrays:
            stored, dtype = arrays[f"{prefix}.{key}"], np.float32 if is_plain else np.float64
            now = limits.integers(key, stored, limits.WORD) if key == LAST_EVENT else values.reals(key, stored, dtype)
            found[key] = np.broadcast_to(now, (trials, len(projection)) if now.ndim > 1 else len(projection))
    return found
