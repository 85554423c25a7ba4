"""Spiking networks: of neuron models written in Python, or of the Kaspersky Neuromorphic Platform's integer neuron."""

from workbench.spiking import examples
from workbench.spiking._limits import NEURON_MODELS, SYNAPSE_MODELS
from workbench.spiking.conversion import ConvertedNetwork, from_relu
from workbench.spiking.distributions import Normal, Uniform
from workbench.spiking.encoding import poisson_spikes, rate_coded_spikes
from workbench.spiking.errors import DivergenceError, ExactnessError, LimitError
from workbench.spiking.network import Network
from workbench.spiking.network_files import load
from workbench.spiking.recording import Recording
from workbench.spiking.rules import (
    AllToAll,
    FixedInDegree,
    FixedOutDegree,
    FixedProbability,
    FixedTotal,
    OneToOne,
    SparseMatrix,
)
from workbench.spiking.simulator import Simulator
from workbench.spiking.spike_files import read_spikes, write_spikes
from workbench_kernels.spiking.model import Noise, State, Time, neuron_model, synapse_model
from workbench_kernels.spiking.models import (
    LIF,
    STDP,
    AdEx,
    AltAILIF,
    ConductanceLIF,
    InhibitorySTDP,
    Izhikevich,
    TripletSTDP,
    TsodyksMarkram,
)

__all__ = [
    "LIF",
    "NEURON_MODELS",
    "STDP",
    "SYNAPSE_MODELS",
    "AdEx",
    "AllToAll",
    "AltAILIF",
    "ConductanceLIF",
    "ConvertedNetwork",
    "DivergenceError",
    "ExactnessError",
    "FixedInDegree",
    "FixedOutDegree",
    "FixedProbability",
    "FixedTotal",
    "InhibitorySTDP",
    "Izhikevich",
    "LimitError",
    "Network",
    "Noise",
    "Normal",
    "OneToOne",
    "Recording",
    "Simulator",
    "SparseMatrix",
    "State",
    "Time",
    "TripletSTDP",
    "TsodyksMarkram",
    "Uniform",
    "examples",
    "from_relu",
    "load",
    "neuron_model",
    "poisson_spikes",
    "rate_coded_spikes",
    "read_spikes",
    "synapse_model",
    "write_spikes",
]
