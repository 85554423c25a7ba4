"""Reading KNP's network files, a variant of SONATA, and the `workbench.json` beside them."""

import collections
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from workbench._files import PathLike, read_text, reading
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking._knp import schema
from workbench.spiking.network import Network

_MAX_JSON_BYTES = 1 << 30


class _Input(msgspec.Struct):
    name: str
    size: int


class _Population(msgspec.Struct):
    """With the two variables that KNP's files cannot hold. An empty population has no UUID, and no group."""

    uuid: str | None
    name: str
    activity_time: int | list[int]
    pre_impact_potential: int | list[int]


class _Projection(msgspec.Struct):
    uuid: str | None
    pre: str
    post: str
    name: str | None = None


class _Names(msgspec.Struct):
    """What workbench.json holds."""

    version: int
    inputs: list[_Input]
    populations: list[_Population]
    projections: list[_Projection]
    dt_ms: float | None = None
    seed: int | None = None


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
        if root.is_file():
            raise NotADirectoryError(
                f"{root} is a file, and a network is a folder. Simulator.resume opens a simulator's checkpoint"
            )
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
    network = Network(dt_ms=names.dt_ms, seed=names.seed)
    for line in names.inputs:
        network.input(line.name, line.size)
    by_uid = {each.uuid: each.name for each in names.populations}
    for each in names.populations:
        size, parameters = (0, {}) if each.uuid is None else populations[each.uuid]
        network.population(each.name, size, **parameters, **{key: getattr(each, key) for key in schema.EXTRA_FIELDS})
    for uid, pre, post, label in map(msgspec.structs.astuple, names.projections):
        if uid is None:
            network.connect(pre, post, sources=[], targets=[], weights=0, name=label)
            continue
        source, target, columns = projections[uid]
        if source != schema.NO_POPULATION:
            pre = limits.named(source, by_uid, "population")
        elif not pre:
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
    """What workbench.json lists, followed by the groups that it does not."""
    names = _Names(schema.VERSION, [], [], [])
    try:
        if path.exists():
            names = msgspec.json.decode(read_text(path, _MAX_JSON_BYTES), type=_Names)
        if names.version != schema.VERSION:
            raise ValueError(f"it has version {names.version}, and this reads version {schema.VERSION}")
        names.populations += [_Population(uid, uid, 0, 0) for uid in _unlisted(names.populations, populations)]
        names.projections += [_Projection(uid, "", "") for uid in _unlisted(names.projections, projections)]
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{path} cannot be used: {error}. Remove it to load the network with UUIDs as names") from None
    return names


def _unlisted(listed: list[_Population] | list[_Projection], groups: dict[str, Any]) -> list[str]:
    counts = collections.Counter(each.uuid for each in listed if each.uuid is not None)
    for uid, count in counts.items():
        if count > 1 or uid not in groups:
            raise ValueError(f"it lists {uid}" + (" twice" if count > 1 else ", which the HDF5 files lack"))
    return sorted(groups.keys() - counts.keys())


def _require_types(group: Any, ids: np.ndarray, what: str, names: dict[int, str], supported: list[int]) -> None:
    if (others := ids[~np.isin(ids, supported)]).size:
        found, known = names.get(int(others[0]), "unknown"), " and ".join(names[each] for each in supported)
        raise ValueError(
            f"{group.name} has the {what} {found} ({others[0]}), which is not supported; only {known} can be"
        )


def _columns(group: Any, paths: dict[str, str], size: int) -> dict[str, np.ndarray]:
    """KNP fills in a missing dataset with its default, which would be another network. An empty group needs none."""
    return {name: hdf5.column(group, path, size) for name, path in paths.items() if size or path in group}


def _read_population(group: Any) -> tuple[int, dict[str, Any]]:
    size = hdf5.length(group, "node_id", limits.MAX_POPULATION)
    _require_types(
        group, hdf5.member(group, "node_type_id")[:size], "neuron model", schema.NEURON_TYPES, [schema.ALTAI_LIF]
    )
    parameters = _columns(group, schema.NEURON_FIELDS, size)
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
    columns = _columns(group, {name: path for name, (path, _) in schema.SYNAPSE_FIELDS.items()}, size)
    _require_types(group, columns.get("inhibitory", np.empty(0)), "synapse kind", schema.OUTPUT_TYPES, [0, 1])
    return ends[0], ends[1], columns
