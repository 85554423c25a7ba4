"""What a checkpoint holds of an integer network."""

from typing import Any

import numpy as np

from workbench.spiking import _limits as limits
from workbench.spiking._engine.integer.circuit import IntegerCircuit
from workbench.spiking._engine.integer.simulation import Snapshot
from workbench.spiking._engine.simulation import Simulation
from workbench.spiking._inputs import InputQueue
from workbench.spiking._parts import SYNAPSE_COLUMNS
from workbench.spiking.network import Network


def pack(simulation: Simulation, snapshot: Snapshot) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header's own entries, and the arrays."""
    network = simulation.circuit.network
    header: dict[str, Any] = {
        "version": 2 if snapshot.changed else 1,
        "populations": [[name, each.size] for name, each in network.populations.items()],
        "projections": [[each.pre, each.post, len(each)] for each in network.projections],
        "names": [each.name for each in network.projections],
    }
    if snapshot.changed:
        header |= {"neurons": "integer", "changed": list(snapshot.changed)}
    arrays = {name: getattr(snapshot, name) for name in ("potential", "pre_impact", "activity_time", "spikes")}
    arrays |= {f"changed.{name}": values for name, values in snapshot.changed.items()}
    for i, rows in enumerate(snapshot.inputs.by_input(simulation.circuit, simulation.trials).values()):
        arrays[f"input{i}"] = rows
    for i, population in enumerate(network.populations.values()):
        arrays |= {f"population{i}.{key}": limits.compact(each) for key, each in population.parameters.items()}
    for i, projection in enumerate(network.projections):
        arrays |= {f"projection{i}.{key}": limits.compact(getattr(projection, key)) for key in SYNAPSE_COLUMNS}
    return header, arrays


def unpack(header: dict[str, Any], arrays: Any, network: Network, step: int, trials: int) -> Snapshot:
    """Completes the network, which has its inputs."""
    for i, (name, size) in enumerate(header["populations"]):
        parameters: dict[str, Any] = {
            key: np.broadcast_to(arrays[f"population{i}.{key}"], size) for key in limits.NEURON_RANGES
        }
        network.population(name, size, **parameters)
    for i, (pre, post, size) in enumerate(header["projections"]):
        columns: dict[str, Any] = {
            key: np.broadcast_to(arrays[f"projection{i}.{key}"], size) for key in SYNAPSE_COLUMNS
        }
        network.connect(pre, post, **columns, name=header["names"][i] if "names" in header else None)

    circuit = IntegerCircuit(network)
    recent = range(max(0, step - circuit.longest_delay), step)

    def state(name: str, like: str, *shape: int) -> np.ndarray:
        return limits.integers(name, arrays[name], limits.NEURON_RANGES[like]).reshape(shape)

    spikes = np.unique(limits.integers("spikes", arrays["spikes"], limits.ANY_STEP).reshape(-1, 3), axis=0)
    if (spikes >= [trials, step, circuit.neurons]).any() or (spikes[:, 1] < recent.start).any():
        raise ValueError("its spikes in flight do not fit its network")
    given = {name: arrays[f"input{i}"] for i, name in enumerate(network.inputs)}
    return Snapshot(
        step,
        # A step may end on 2^24 itself, which an initial potential may not be.
        state("potential", "pre_impact_potential", trials, circuit.neurons),
        state("pre_impact", "pre_impact_potential", trials, circuit.neurons),
        state("activity_time", "activity_time", circuit.neurons),
        spikes,
        InputQueue.of(circuit, trials, recent, given),
        {name: state(f"changed.{name}", name, circuit.neurons) for name in header.get("changed", ())},
    )
