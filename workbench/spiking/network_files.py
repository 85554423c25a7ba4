"""KNP's network files, a variant of SONATA, and the `workbench.json` beside them."""

import collections
import itertools
import json
import uuid
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from workbench._files import PathLike, read_text, replacing_files
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking.network import Network, Population, Projection

_VERSION = 1
_MAX_JSON_BYTES = 1 << 30
_NO_POPULATION = str(uuid.UUID(int=0))
_ALTAI_LIF, _DELTA = 102, 100
_NEURON_TYPES = {
    100: "BLIFAT",
    101: "BLIFAT with resource STDP",
    102: "AltAILIF",
    103: "AltAILIF with resource STDP",
    104: "LIF",
}
_SYNAPSE_TYPES = {100: "DeltaSynapse", 101: "additive STDP", 102: "resource STDP"}
_OUTPUT_TYPES = {0: "excitatory", 1: "inhibitory current", 2: "inhibitory conductance", 3: "dopamine", 4: "blocking"}
_NEURON_FIELDS = {
    "threshold": "0/activation_threshold_",
    "negative_threshold": "0/negative_activation_threshold_",
    "leak": "0/potential_leak_",
    "reset_value": "0/potential_reset_value_",
    "potential": "0/dynamics_params/potential_",
} | {name: f"0/{name}_" for name, allowed in limits.NEURON_RANGES.items() if allowed is limits.FLAG}
_EXTRA_FIELDS = [name for name in limits.NEURON_RANGES if name not in _NEURON_FIELDS]
_SYNAPSE_FIELDS = {
    "sources": ("source_node_id", "<u8"),
    "targets": ("target_node_id", "<u8"),
    "weights": ("0/syn_weight", "<f4"),
    "delays": ("0/delay", "<u4"),
    "inhibitory": ("0/output_type_", "<i4"),
}


def save(network: Network, folder: PathLike) -> None:
    if Path(folder).is_file():
        raise NotADirectoryError(f"{folder} is a file, and a network is saved as a folder")
    if (Path(folder) / "config.json").exists() and not (Path(folder) / "network" / "populations.h5").exists():
        raise FileExistsError(f"{folder} has a config.json that is not a saved network's; save to another folder")
    # KNP reads an empty group's first type id unchecked, so only workbench.json has those.
    nodes = {name: _uuid("population", name) for name, each in network.populations.items() if each.size}
    edges = _projection_uuids(network)
    with replacing_files(folder) as temporary:
        (temporary / "network").mkdir()
        with hdf5.h5py().File(temporary / "network" / "populations.h5", "w") as file:
            file.attrs["network_uid"] = _uuid("network", " ".join(nodes.values()))
            groups = file.create_group("nodes")
            for name, uid in nodes.items():
                _write_population(groups.create_group(uid), network.populations[name])
        with hdf5.h5py().File(temporary / "network" / "projections.h5", "w") as file:
            groups = file.create_group("edges")
            for each, uid in edges.items():
                _write_projection(groups.create_group(uid), each, nodes.get(each.pre, _NO_POPULATION), nodes[each.post])
        for name, content in _text_files(network, nodes, edges).items():
            (temporary / name).write_text(content if isinstance(content, str) else json.dumps(content) + "\n")


def _uuid(kind: str, name: str) -> str:
    """The name itself if it is a UUID, and otherwise one that is the same at every save."""
    try:
        if str(uuid.UUID(name)) == name != _NO_POPULATION:
            return name
    except ValueError:
        pass
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((kind, name))))


def _projection_uuids(network: Network) -> dict[Projection, str]:
    # KNP feeds a projection by its UUID, so one that came from KNP keeps it.
    kept = {name: _uuid("input", name) for name in network.inputs}
    # An input may be named after a projection of an earlier save.
    taken = set(kept.values())
    fresh = (uid for i in itertools.count() if (uid := _uuid("projection", str(i))) not in taken)
    return {each: kept.pop(each.pre, "") or next(fresh) for each in network.projections if len(each)}


def _write_population(group: Any, population: Population) -> None:
    group["node_id"] = group["node_group_index"] = np.arange(population.size, dtype="<u8")
    group["node_type_id"] = np.full(population.size, _ALTAI_LIF, "<u8")
    group["node_group_id"] = np.zeros(population.size, "<u8")
    for name, path in _NEURON_FIELDS.items():
        values = population.parameters[name]
        group[path] = values.astype("<f4") if name == "potential" else values


def _write_projection(group: Any, projection: Projection, source: str, target: str) -> None:
    group.attrs["is_locked"] = True
    for name, (path, dtype) in _SYNAPSE_FIELDS.items():
        group[path] = getattr(projection, name).astype(dtype)
    group["source_node_id"].attrs["node_population"] = source
    group["target_node_id"].attrs["node_population"] = target
    group["edge_type_id"] = np.full(len(projection), _DELTA, "<i4")
    group["edge_group_id"] = np.zeros(len(projection), "<i4")
    group["edge_group_index"] = np.arange(len(projection), dtype="<u8")


def _text_files(network: Network, nodes: dict[str, str], edges: dict[Projection, str]) -> dict[str, Any]:
    def one_or_each(values: np.ndarray) -> Any:
        return values.tolist() if (values != values[:1]).any() else int(values[:1].sum())

    node_header = "node_type_id model_type model_template model_name"
    node_files = {"nodes_file": "$NETWORK_DIR/populations.h5", "node_types_file": "$NETWORK_DIR/neurons.csv"}
    edge_files = {"edges_file": "$NETWORK_DIR/projections.h5", "edge_types_file": "$NETWORK_DIR/synapses.csv"}
    return {
        "config.json": {"networks": ["network/network_config.json"]},
        "network/network_config.json": {
            "manifest": {"$NETWORK_DIR": "."},
            "networks": {
                "nodes": [node_files | {"populations": {uid: {"type": "point_neuron"} for uid in nodes.values()}}],
                "edges": [edge_files | {"populations": {uid: {} for uid in edges.values()}}],
            },
        },
        "network/neurons.csv": f"{node_header}\n{_ALTAI_LIF} point_neuron  knp:AltAILIF\n",
        "network/synapses.csv": f"edge_type_id dynamics_params model_template\n{_DELTA}  knp:DeltaSynapse\n",
        "workbench.json": {
            "version": _VERSION,
            "inputs": [{"name": name, "size": size} for name, size in network.inputs.items()],
            "populations": [
                {"name": name, "uuid": nodes.get(name)}
                | {key: one_or_each(each.parameters[key]) for key in _EXTRA_FIELDS}
                for name, each in network.populations.items()
            ],
            "projections": [
                {"uuid": edges.get(each), "pre": each.pre, "post": each.post} for each in network.projections
            ],
        },
    }


def load(folder: PathLike) -> Network:
    """Read a network that KNP or `Network.save` wrote.

    Without a `workbench.json`, a population is named by its UUID, and each input projection gets an input of its own,
    named by the projection's UUID.
    """
    root = Path(folder)
    if not (root / "network" / "populations.h5").is_file():
        raise FileNotFoundError(f"{root} has no network/populations.h5; pass the folder that holds config.json")
    with hdf5.reading(root / "network" / "populations.h5") as file:
        populations = {uid.lower(): _read_population(group) for uid, group in file.get("nodes", {}).items()}
    with hdf5.reading(root / "network" / "projections.h5") as file:
        projections = {uid.lower(): _read_projection(group) for uid, group in hdf5.member(file, "edges").items()}
    inputs, named_populations, named_projections = _read_names(root / "workbench.json", populations, projections)

    network, names = Network(), {}
    try:
        for name, size in inputs:
            network.input(name, size)
        for uid, name, extra in named_populations:
            size, parameters = populations.get(uid, (0, {}))
            network.population(name, size, **parameters, **extra)
            names[uid] = name
        for uid, pre, post in named_projections:
            if uid is None:
                network.connect(pre, post, sources=[], targets=[])
                continue
            source, target, columns = projections[uid]
            if source != _NO_POPULATION:
                pre = limits.named(source, names, "population")
            elif pre is None:
                network.input(pre := uid, min(int(columns["sources"].max(initial=0)) + 1, limits.MAX_INDEX))
            else:
                limits.named(pre, network.inputs, "input in workbench.json")
            network.connect(pre, limits.named(target, names, "population"), **columns)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{root}: {error}") from None
    return network


def _read_names(path: Path, populations: dict[str, Any], projections: dict[str, Any]) -> tuple[list[Any], ...]:
    """What workbench.json lists, followed by the groups that it does not."""
    inputs, nodes, edges = [], [], []
    if path.exists():
        text, advice = read_text(path, _MAX_JSON_BYTES), "Remove it to load the network with UUIDs as names"
        try:
            content = json.loads(text)
            if content["version"] != _VERSION:
                raise ValueError(f"it has version {content['version']!r}, and this reads version {_VERSION}")
            inputs = [(each["name"], each["size"]) for each in content["inputs"]]
            nodes = [
                (each["uuid"], each["name"], {key: each[key] for key in _EXTRA_FIELDS})
                for each in content["populations"]
            ]
            edges = [(each["uuid"], each["pre"], each["post"]) for each in content["projections"]]
            for entries, groups in ((nodes, populations), (edges, projections)):
                for uid, count in collections.Counter(each[0] for each in entries if each[0] is not None).items():
                    if count > 1 or uid not in groups:
                        raise ValueError(f"it lists {uid}" + (" twice" if count > 1 else ", which the HDF5 files lack"))
        except (KeyError, TypeError, ValueError) as error:
            reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be used: {reason}. {advice}") from None
    nodes += [(uid, uid, {}) for uid in sorted(populations.keys() - {each[0] for each in nodes})]
    edges += [(uid, None, None) for uid in sorted(projections.keys() - {each[0] for each in edges})]
    return inputs, nodes, edges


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
    _require_types(group, hdf5.member(group, "node_type_id")[:size], "neuron model", _NEURON_TYPES, [_ALTAI_LIF])
    parameters = _present(group, _NEURON_FIELDS, size)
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
    _require_types(group, hdf5.member(group, "edge_type_id")[:size], "synapse model", _SYNAPSE_TYPES, [_DELTA])
    ends = []
    for path in ("source_node_id", "target_node_id"):
        if "node_population" not in hdf5.member(group, path).attrs:
            raise ValueError(f"{group.name}/{path} lacks the attribute node_population")
        ends.append(hdf5.text(group[path].attrs["node_population"]).lower())
    columns = _present(group, {name: path for name, (path, _) in _SYNAPSE_FIELDS.items()}, size)
    _require_types(group, columns.get("inhibitory", np.empty(0)), "synapse kind", _OUTPUT_TYPES, [0, 1])
    return ends[0], ends[1], columns
