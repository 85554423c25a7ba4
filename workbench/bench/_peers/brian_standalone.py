"""The network of Vogels et al. (2011) in Brian2's C++ standalone mode, which is its fastest on a CPU."""

import numpy as np

from workbench.spiking.examples import vogels

_NEURON = """
dv/dt = (10*nS * (-60*mV - v) - g_ex * v + g_in * (-80*mV - v) + I_e) / (200*pF) : volt (unless refractory)
dg_ex/dt = -g_ex / (5*ms) : siemens
dg_in/dt = -g_in / (10*ms) : siemens
"""
_SYNAPSE = """
w : siemens
dx/dt = -x / tau : 1 (event-driven)
dy/dt = -y / tau : 1 (event-driven)
"""


class Peer:
    """A program that learns for `learning_s` and then runs for `timed_s`, counting spikes. It is built in `folder`."""

    def __init__(self, neurons: int, learning_s: float, timed_s: float, threads: int, folder: str) -> None:
        import brian2 as b

        b.set_device("cpp_standalone", build_on_run=False)
        self._device, self._folder, self._timed_s = b.get_device(), folder, timed_s
        self._device.reinit()
        self._device.activate(build_on_run=False)
        b.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0
        b.prefs.core.default_float_dtype = np.float32
        names = {"I_e": vogels.BACKGROUND_PA * b.pA, "tau": vogels.TAU_MS * b.ms, "alpha": 0.12}
        names |= {"eta": vogels.ETA_NS * b.nS, "w_max": vogels.MAX_NS * b.nS}
        group = b.NeuronGroup(
            neurons, _NEURON, threshold="v > -50*mV", reset="v = -60*mV", refractory=5.1 * b.ms, method="euler"
        )
        group.v = "(-60 + 10 * rand()) * mV"
        excitatory, inhibitory = group[: neurons - neurons // 5], group[neurons - neurons // 5 :]
        projections = (
            b.Synapses(excitatory, group, on_pre=f"g_ex += {vogels.EXCITATORY_NS}*nS"),
            b.Synapses(inhibitory, inhibitory, on_pre=f"g_in += {vogels.INHIBITORY_NS}*nS"),
            b.Synapses(
                inhibitory,
                excitatory,
                _SYNAPSE,
                on_pre="x += 1; w = clip(w + eta * (y - alpha), 0*nS, w_max); g_in += w",
                on_post="y += 1; w = clip(w + eta * x, 0*nS, w_max)",
            ),
        )
        for each in projections:
            each.connect(p=vogels.SYNAPSES_PER_NEURON / neurons)
        network, self._monitor = b.Network(group, *projections), b.SpikeMonitor(excitatory, record=False)
        network.run(learning_s * b.second, namespace=names)
        network.add(self._monitor)
        network.run(timed_s * b.second, namespace=names)
        self._device.build(directory=folder, run=False)

    def run(self) -> tuple[float, float]:
        """The seconds that the timed part took by Brian2's own clock, and the excitatory neurons' rate in it."""
        self._device.run(self._folder, with_output=False)
        return float(self._device._last_run_time), float(np.mean(self._monitor.count[:])) / self._timed_s


def finish() -> None:
    """Give Brian2 its usual settings back."""
    import brian2 as b

    b.prefs.devices.cpp_standalone.openmp_threads, b.prefs.core.default_float_dtype = 0, np.float64
    b.set_device("runtime")
