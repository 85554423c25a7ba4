"""The names and type numbers in KNP's files."""

import uuid

from workbench.device import resolve
from workbench.spiking import _limits as limits

VERSION = 1
NO_POPULATION = str(uuid.UUID(int=0))
ALTAI_LIF, DELTA = 102, 100
NEURON_TYPES = {
    100: "BLIFAT",
    101: "BLIFAT with resource STDP",
    102: "AltAILIF",
    103: "AltAILIF with resource STDP",
    104: "LIF",
}
SYNAPSE_TYPES = {100: "DeltaSynapse", 101: "additive STDP", 102: "resource STDP"}
OUTPUT_TYPES = {0: "excitatory", 1: "inhibitory current", 2: "inhibitory conductance", 3: "dopamine", 4: "blocking"}
NEURON_FIELDS = {
    "threshold": "0/activation_threshold_",
    "negative_threshold": "0/negative_activation_threshold_",
    "leak": "0/potential_leak_",
    "reset_value": "0/potential_reset_value_",
    "potential": "0/dynamics_params/potential_",
} | {name: f"0/{name}_" for name, allowed in limits.NEURON_RANGES.items() if allowed is limits.FLAG}
EXTRA_FIELDS = ["activity_time", "pre_impact_potential"]
SYNAPSE_FIELDS = {
    "sources": ("source_node_id", "<u8"),
    "targets": ("target_node_id", "<u8"),
    "weights": ("0/syn_weight", "<f4"),
    "delays": ("0/delay", "<u4"),
    "inhibitory": ("0/output_type_", "<i4"),
}
FILE_BYTES_PER_SYNAPSE = 44


def require_memory(synapses: int, bytes_per_synapse: int, doing: str) -> None:
    if (needed := synapses * bytes_per_synapse) > (available := resolve("cpu").memory_bytes) > 0:
        raise MemoryError(
            f"{doing} {synapses:,} synapses in KNP's format takes {needed / 2**30:,.0f} GiB, and this machine has "
            f"{available / 2**30:,.0f}"
        )
