"""The built-in neurons and synapses, one in each file."""

from workbench_kernels.spiking.models.adex import AdEx
from workbench_kernels.spiking.models.altai_lif import AltAILIF
from workbench_kernels.spiking.models.conductance_lif import ConductanceLIF
from workbench_kernels.spiking.models.inhibitory_stdp import InhibitorySTDP
from workbench_kernels.spiking.models.izhikevich import Izhikevich
from workbench_kernels.spiking.models.lif import LIF
from workbench_kernels.spiking.models.stdp import STDP
from workbench_kernels.spiking.models.triplet_stdp import TripletSTDP
from workbench_kernels.spiking.models.tsodyks_markram import TsodyksMarkram

BUILT_IN = LIF, ConductanceLIF, Izhikevich, AdEx, AltAILIF, STDP, TsodyksMarkram, InhibitorySTDP, TripletSTDP
