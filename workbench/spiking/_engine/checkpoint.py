"""Checkpoints: one NumPy .npz archive of plain arrays, with a JSON header. Nothing in it depends on the device.

Version 1 holds an integer network as it was built. Version 2 also holds neuron models, and changed parameters. Each
save takes the lowest version that can hold it, so that older releases go on reading what they understand.
"""

import json
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench import _checks as checks
from workbench._files import PathLike, as_path, replacing
from workbench.spiking import _limits as limits
from workbench.spiking._engine.floating import checkpoint as floating
from workbench.spiking._engine.integer import checkpoint as integer
from workbench.spiking._engine.simulation import Simulation
from workbench.spiking.network import Network

_FORMAT, _VERSIONS = "workbench spiking checkpoint", (1, 2)
# zipfile reports damage to its directory as an unknown feature or encryption (RuntimeError), or as a bad seek.
_DAMAGE = LookupError, TypeError, ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error


def write(path: PathLike, simulation: Simulation) -> None:
    if as_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; add a name such as checkpoint.npz")
    network, snapshot = simulation.circuit.network, simulation.snapshot()
    own, arrays = (integer if network._is_integer else floating).pack(simulation, snapshot)
    header = {"format": _FORMAT, "step": snapshot.step, "batch": simulation.batch, "inputs": [*network.inputs.items()]}
    header |= {"dt_ms": network.dt_ms, "seed": network.seed} | own
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def read(path: PathLike, models: Iterable[type]) -> tuple[Network, int | None, Any]:
    known, about = floating.known_models(models), "a checkpoint of a simulator"
    if as_path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a checkpoint is one file; spiking.load reads a saved network")
    with as_path(path).open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                if header["format"] != _FORMAT or header["version"] not in _VERSIONS:
                    found = f"version {header['version']} of {header['format']!r}"
                    raise ValueError(f"it is {found}; this reads up to version {_VERSIONS[-1]}")
                about += f" (version {header['version']})"
                return _unpack(header, arrays, known)
        except (*_DAMAGE, OverflowError, MemoryError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} cannot be read as {about}: {reason}") from None


def _unpack(header: dict[str, Any], arrays: Any, models: dict[str, type]) -> tuple[Network, int | None, Any]:
    step = checks.integer("step", header["step"], 0, limits.MAX_STEP)
    trials = checks.integer("batch", header["batch"] or 1, 1, limits.MAX_INDEX)
    network = Network(dt_ms=header.get("dt_ms"), seed=header.get("seed"))
    for name, size in header["inputs"]:
        network.input(name, size)
    if header["version"] == 1 or header["neurons"] == "integer":
        return network, header["batch"], integer.unpack(header, arrays, network, step, trials)
    return network, header["batch"], floating.unpack(header, arrays, network, step, trials, models)
