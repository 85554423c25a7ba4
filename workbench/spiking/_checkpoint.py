"""Checkpoints: one NumPy .npz archive of plain arrays, with a JSON header. Nothing in it depends on the device."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike, replacing
from workbench.spiking import _limits as limits
from workbench.spiking._engine.circuit import Circuit
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import SYNAPSE_COLUMNS
from workbench.spiking.network import Network

_FORMAT, _VERSION = "workbench spiking checkpoint", 1
# zipfile reports damage to its directory as an unknown feature or encryption (RuntimeError), or as a bad seek.
_DAMAGE = LookupError, TypeError, ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error


class Snapshot(NamedTuple):
    """The state before `step`, with the neurons numbered as in `Circuit`."""

    step: int
    potential: np.ndarray  # [B, N], or [N] for all trials
    pre_impact: np.ndarray
    activity_time: np.ndarray  # [N]
    spikes: np.ndarray  # rows of [trial, step, neuron] that may still be in flight
    inputs: InputQueue


def write(path: PathLike, circuit: Circuit, batch: int | None, snapshot: Snapshot) -> None:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; add a name such as checkpoint.npz")
    network = circuit.network
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "step": snapshot.step,
        "batch": batch,
        "inputs": list(network.inputs.items()),
        "populations": [[name, each.size] for name, each in network.populations.items()],
        "projections": [[each.pre, each.post, len(each)] for each in network.projections],
    }
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    arrays |= {name: getattr(snapshot, name) for name in ("potential", "pre_impact", "activity_time", "spikes")}
    for i, rows in enumerate(snapshot.inputs.by_input(circuit, batch or 1).values()):
        arrays[f"input{i}"] = rows
    for i, population in enumerate(network.populations.values()):
        arrays |= {f"population{i}.{key}": limits.compact(each) for key, each in population.parameters.items()}
    for i, projection in enumerate(network.projections):
        arrays |= {f"projection{i}.{key}": limits.compact(getattr(projection, key)) for key in SYNAPSE_COLUMNS}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)


def read(path: PathLike) -> tuple[Network, int | None, Snapshot]:
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; spiking.load reads a saved network")
    with Path(path).open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                return _unpack(arrays)
        except _DAMAGE as error:
            raise ValueError(f"{path} cannot be read as a checkpoint of a simulator: {error}") from None


def _unpack(arrays: Any) -> tuple[Network, int | None, Snapshot]:
    header = json.loads(arrays["header"].tobytes())
    if (header["format"], header["version"]) != (_FORMAT, _VERSION):
        raise ValueError(f"it is version {header['version']} of {header['format']!r}; this reads version {_VERSION}")
    network = Network()
    for name, size in header["inputs"]:
        network.input(name, size)
    for i, (name, size) in enumerate(header["populations"]):
        parameters: dict[str, Any] = {
            key: np.broadcast_to(arrays[f"population{i}.{key}"], size) for key in limits.NEURON_RANGES
        }
        network.population(name, size, **parameters)
    for i, (pre, post, size) in enumerate(header["projections"]):
        columns: dict[str, Any] = {
            key: np.broadcast_to(arrays[f"projection{i}.{key}"], size) for key in SYNAPSE_COLUMNS
        }
        network.connect(pre, post, **columns)

    circuit, step = Circuit(network), checks.integer("step", header["step"], 0, limits.MAX_STEP)
    trials = checks.integer("batch", header["batch"] or 1, 1, limits.MAX_INDEX)
    recent = range(max(0, step - circuit.longest_delay), step)

    def state(name: str, like: str, *shape: int) -> np.ndarray:
        return limits.integers(name, arrays[name], limits.NEURON_RANGES[like]).reshape(shape)

    spikes = np.unique(
        limits.integers("spikes", arrays["spikes"], limits.Range(0, limits.MAX_STEP, np.int64)).reshape(-1, 3), axis=0
    )
    if (spikes >= [trials, step, circuit.neurons]).any() or (spikes[:, 1] < recent.start).any():
        raise ValueError("its spikes in flight do not fit its network")
    given = {name: arrays[f"input{i}"] for i, name in enumerate(network.inputs)}
    snapshot = Snapshot(
        step,
        # A step may end on 2^24 itself, which an initial potential may not be.
        state("potential", "pre_impact_potential", trials, circuit.neurons),
        state("pre_impact", "pre_impact_potential", trials, circuit.neurons),
        state("activity_time", "activity_time", circuit.neurons),
        spikes,
        InputQueue.of(circuit, trials, recent, given),
    )
    return network, header["batch"], snapshot
