"""Reading KNP's network files, a variant of SONATA, and the `workbench.json` beside them."""

import collections
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench._files import PathLike, read_text, reading
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking._knp import schema
from workbench.spiking.network import Network

_MAX_JSON_BYTES = 1 << 30


class _Names(NamedTuple):
    """What workbench.json lists, followed by the groups that it does not."""

    settings: dict[str, Any]
    inputs: list[tuple[str, int]]
    populations: list[tuple[Any, str, dict[str, Any]]]  # the UUID, the name, and what KNP's files cannot hold
    projections: list[tuple[Any, Any, Any, str | None]]  # the UUID, the two ends and the name


def load(folder: PathLike) -> Network:
    """Read the network that KNP or `Network.save` wrote into a `folder`.

    Without a `workbench.json`, a population is named by its UUID, and each input projection gets an input of its own,
    named by the projection's UUID.

    >>> net = spiking.Network()
    >>> net.population("p", 3, threshold=10)
    >>> net.save("my_network")
    >>> spiking.load("my_network")
    <Network: inputs {}, populations {'p': 3}, 0 synapses>
    """
    with reading(folder) as root:
        if not (root / "network" / "populations.h5").is_file():
            raise FileNotFoundError(f"{root} has no network/populations.h5; pass the folder that holds config.json")
        with hdf5.reading(root / "network" / "populations.h5") as file:
            groups = _groups(file, "nodes") if "nodes" in file else {}
            populations = {uid: _read_population(group) for uid, group in groups.items()}
        with hdf5.reading(root / "network" / "projections.h5") as file:
            groups = _groups(file, "edges")
            synapses = sum(hdf5.length(group, "edge_group_id", limits.MAX_SYNAPSES) for group in groups.values())
            schema.require_memory(synapses, schema.FILE_BYTES_PER_SYNAPSE, f"{root}: loading")
            projections = {uid: _read_projection(group) for uid, group in groups.items()}
        names = _read_names(root / "workbench.json", populations, projections)
    try:
        return _assemble(names, populations, projections)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{root}: {error}") from None


def _assemble(names: _Names, populations: dict[str, Any], projections: dict[str, Any]) -> Network:
    network, by_uid = Network(**names.settings), {}
    for name, size in names.inputs:
        network.input(name, size)
    for uid, name, extra in names.populations:
        size, parameters = populations.get(uid, (0, {}))
        network.population(name, size, **parameters, **extra)
        by_uid[uid] = name
    for uid, pre, post, label in names.projections:
        if uid is None:
            network.connect(pre, post, sources=[], targets=[], name=label)
            continue
        source, target, columns = projections[uid]
        if source != schema.NO_POPULATION:
            pre = limits.named(source, by_uid, "population")
        elif pre is None:
            sources = limits.integers(f"sources of {uid}", columns["sources"], limits.indices_of(limits.MAX_POPULATION))
            network.input(pre := uid, int(sources.max(initial=0)) + 1)
        else:
            limits.named(pre, network.inputs, "input in workbench.json")
        network.connect(pre, limits.named(target, by_uid, "population"), **{"weights": 0} | columns, name=label)
    return network


def _groups(file: Any, name: str) -> dict[str, Any]:
    parent = hdf5.member(file, name)
    if not hasattr(parent, "keys"):
        raise ValueError(f"/{name} must be a group")
    return {uid.lower(): parent[uid] for uid in parent}


def _read_names(path: Path, populations: dict[str, Any], projections: dict[str, Any]) -> _Names:
    names = _Names({}, [], [], [])
    if path.exists():
        text, advice = read_text(path, _MAX_JSON_BYTES), "Remove it to load the network with UUIDs as names"
        try:
            content = json.loads(text)
            if content["version"] != schema.VERSION:
                raise ValueError(f"it has version {content['version']!r}, and this reads version {schema.VERSION}")
            names = _Names(
                {key: content.get(key) for key in ("dt_ms", "seed")},
                [(each["name"], each["size"]) for each in content["inputs"]],
                [(e["uuid"], e["name"], {key: e[key] for key in schema.EXTRA_FIELDS}) for e in content["populations"]],
                [(each["uuid"], each["pre"], each["post"], each.get("name")) for each in content["projections"]],
            )
            _check_listed([each[0] for each in names.populations], populations)
            _check_listed([each[0] for each in names.projections], projections)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be used: {reason}. {advice}") from None
    unnamed = sorted(populations.keys() - {each[0] for each in names.populations})
    names.populations.extend((uid, uid, {}) for uid in unnamed)
    unnamed = sorted(projections.keys() - {each[0] for each in names.projections})
    names.projections.extend((uid, None, None, None) for uid in unnamed)
    return names


def _check_listed(uids: list[Any], groups: dict[str, Any]) -> None:
    for uid, count in collections.Counter(uid for uid in uids if uid is not None).items():
        if count > 1 or uid not in groups:
            raise ValueError(f"it lists {uid}" + (" twice" if count > 1 else ", which the HDF5 files lack"))


def _require_types(group: Any, ids: np.ndarray, what: str, names: dict[int, str], supported: list[int]) -> None:
    if (others := ids[~np.isin(ids, supported)]).size:
        found, known = names.get(int(others[0]), "unknown"), " and ".join(names[each] for each in supported)
        raise ValueError(
            f"{group.name} has the {what} {found} ({others[0]}), which is not supported; only {known} can be"
        )


def _present(group: Any, paths: dict[str, str], size: int) -> dict[str, np.ndarray]:
    if size and (missing := [path for path in paths.values() if path not in group]):
        warnings.warn(f"{group.name} lacks {', '.join(missing)}; as in KNP, the defaults apply", stacklevel=2)
    return {name: hdf5.column(group, path, size) for name, path in paths.items() if path in group}


def _read_population(group: Any) -> tuple[int, dict[str, Any]]:
    size = hdf5.length(group, "node_id", limits.MAX_POPULATION)
    _require_types(
        group, hdf5.member(group, "node_type_id")[:size], "neuron model", schema.NEURON_TYPES, [schema.ALTAI_LIF]
    )
    parameters = _present(group, schema.NEURON_FIELDS, size)
    flags = [name for name in parameters if limits.NEURON_RANGES[name] is limits.FLAG]
    if plain := [name for name in flags if parameters[name].dtype != bool]:
        message = f"{group.name} stores {', '.join(plain)} as numbers, not booleans"
        warnings.warn(f"{message}. They are used here, but KNP would ignore them; save the network again", stacklevel=2)
    for path in ("0/additional_threshold_", "0/dynamics_params/additional_threshold_"):
        if path in group:
            parameters["additional_threshold"] = hdf5.column(group, path, size)
    return size, parameters


def _read_projection(group: Any) -> tuple[str, str, dict[str, Any]]:
    size = hdf5.length(group, "edge_group_id", limits.MAX_SYNAPSES)
    _require_types(
        group, hdf5.member(group, "edge_type_id")[:size], "synapse model", schema.SYNAPSE_TYPES, [schema.DELTA]
    )
    ends = []
    for path in ("source_node_id", "target_node_id"):
        if "node_population" not in hdf5.member(group, path).attrs:
            raise ValueError(f"{group.name}/{path} lacks the attribute node_population")
        ends.append(hdf5.text(group[path].attrs["node_population"]).lower())
    columns = _present(group, {name: path for name, (path, _) in schema.SYNAPSE_FIELDS.items()}, size)
    _require_types(group, columns.get("inhibitory", np.empty(0)), "synapse kind", schema.OUTPUT_TYPES, [0, 1])
    return ends[0], ends[1], columns
