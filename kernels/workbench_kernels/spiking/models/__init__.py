"""The built-in neurons, one in each file."""

from workbench_kernels.spiking.models.adex import AdEx
from workbench_kernels.spiking.models.altai_lif import AltAILIF
from workbench_kernels.spiking.models.conductance_lif import ConductanceLIF
from workbench_kernels.spiking.models.izhikevich import Izhikevich
from workbench_kernels.spiking.models.lif import LIF

BUILT_IN = LIF, ConductanceLIF, Izhikevich, AdEx, AltAILIF
