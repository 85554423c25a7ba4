"""Writing KNP's network files, and the `workbench.json` beside them."""

import itertools
import json
import uuid
from typing import Any

import numpy as np

from workbench._files import PathLike, as_path, reading, replacing_files
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking._knp import schema
from workbench.spiking._parts import Parts, Population, Projection


def save(network: Parts, folder: PathLike) -> None:
    folder = as_path(folder, "folder")
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, and a network is saved as a folder")
    with reading(folder):
        if (folder / "config.json").exists() and not (folder / "network" / "populations.h5").exists():
            raise FileExistsError(f"{folder} has a config.json that is not a saved network's; save to another folder")
    schema.require_memory(sum(map(len, network.projections)), schema.FILE_BYTES_PER_SYNAPSE, "saving")
    # KNP reads an empty group's first type id unchecked, so only workbench.json has those.
    nodes = {name: _uuid("population", name) for name, each in network.populations.items() if each.size}
    edges = _projection_uuids(network)
    with replacing_files(folder) as temporary:
        (temporary / "network").mkdir()
        with hdf5.writing(temporary / "network" / "populations.h5") as file:
            file.attrs["network_uid"] = _uuid("network", " ".join(nodes.values()))
            groups = file.create_group("nodes")
            for name, uid in nodes.items():
                _write_population(groups.create_group(uid), network.populations[name])
        with hdf5.writing(temporary / "network" / "projections.h5") as file:
            groups = file.create_group("edges")
            for each, uid in edges.items():
                _write_projection(
                    groups.create_group(uid), each, nodes.get(each.pre, schema.NO_POPULATION), nodes[each.post]
                )
        for name, content in _text_files(network, nodes, edges).items():
            (temporary / name).write_text(content if isinstance(content, str) else json.dumps(content) + "\n")


def _uuid(kind: str, name: str) -> str:
    """The name itself if it is a UUID, and otherwise one that is the same at every save."""
    try:
        if str(uuid.UUID(name)) == name != schema.NO_POPULATION:
            return name
    except ValueError:
        pass
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii((kind, name))))


def _projection_uuids(network: Parts) -> dict[Projection, str]:
    # KNP feeds a projection by its UUID, so one that came from KNP keeps it.
    kept = {name: _uuid("input", name) for name in network.inputs}
    # An input may be named after a projection of an earlier save.
    taken = set(kept.values())
    fresh = (uid for i in itertools.count() if (uid := _uuid("projection", str(i))) not in taken)
    return {each: kept.pop(each.pre, "") or next(fresh) for each in network.projections if len(each)}


def _write_population(group: Any, population: Population) -> None:
    hdf5.add(group, "node_id", np.arange(population.size, dtype="<u8"))
    hdf5.add(group, "node_group_index", np.arange(population.size, dtype="<u8"))
    hdf5.add(group, "node_type_id", np.full(population.size, schema.ALTAI_LIF, "<u8"))
    hdf5.add(group, "node_group_id", np.zeros(population.size, "<u8"))
    for name, path in schema.NEURON_FIELDS.items():
        values = population.parameters[name]
        hdf5.add(group, path, values.astype("<f4") if name == "potential" else values)


def _write_projection(group: Any, projection: Projection, source: str, target: str) -> None:
    group.attrs["is_locked"] = True
    for name, (path, dtype) in schema.SYNAPSE_FIELDS.items():
        hdf5.add(group, path, getattr(projection, name).astype(dtype))
    group["source_node_id"].attrs["node_population"] = source
    group["target_node_id"].attrs["node_population"] = target
    hdf5.add(group, "edge_type_id", np.full(len(projection), schema.DELTA, "<i4"))
    hdf5.add(group, "edge_group_id", np.zeros(len(projection), "<i4"))
    hdf5.add(group, "edge_group_index", np.arange(len(projection), dtype="<u8"))


def _text_files(network: Parts, nodes: dict[str, str], edges: dict[Projection, str]) -> dict[str, Any]:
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
        "network/neurons.csv": f"{node_header}\n{schema.ALTAI_LIF} point_neuron  knp:AltAILIF\n",
        "network/synapses.csv": f"edge_type_id dynamics_params model_template\n{schema.DELTA}  knp:DeltaSynapse\n",
        "workbench.json": {
            "version": schema.VERSION,
            "dt_ms": network.dt_ms,
            "seed": network.seed,
            "inputs": [{"name": name, "size": size} for name, size in network.inputs.items()],
            "populations": [
                {"name": name, "uuid": nodes.get(name)}
                | {key: one_or_each(each.parameters[key]) for key in schema.EXTRA_FIELDS}
                for name, each in network.populations.items()
            ],
            "projections": [
                {"uuid": edges.get(each), "pre": each.pre, "post": each.post, "name": each.name}
                for each in network.projections
            ],
        },
    }
