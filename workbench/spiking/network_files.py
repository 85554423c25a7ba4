"""Reading KNP's network files, a variant of SONATA, and the `workbench.json` beside them."""

import collections
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from workbench._files import PathLike, read_text
from workbench.spiking import _hdf5 as hdf5
from workbench.spiking import _limits as limits
from workbench.spiking._knp import schema
from workbench.spiking.network import Network

_MAX_JSON_BYTES = 1 << 30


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
            if source != schema.NO_POPULATION:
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
            if content["version"] != schema.VERSION:
                raise ValueError(f"it has version {content['version']!r}, and this reads version {schema.VERSION}")
            inputs = [(each["name"], each["size"]) for each in content["inputs"]]
            nodes = [
                (each["uuid"], each["name"], {key: each[key] for key in schema.EXTRA_FIELDS})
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
