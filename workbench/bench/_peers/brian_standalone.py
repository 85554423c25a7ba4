"""The network of Vogels et al. (2011) in Brian2's C++ standalone mode, which is its fastest on a CPU."""

from pathlib import Path

import numpy as np

from workbench import spiking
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
# Brian2's own clock counts CPU time, and its progress reports slow the run.
_START = "auto started = std::chrono::steady_clock::now();"
_STOP = 'std::ofstream("seconds") << std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();'


class Peer:
    """A program with the wiring and potentials of `net`, which learns for `learning_s` and then for a timed second."""

    def __init__(self, net: spiking.Network, learning_s: float, threads: int, folder: str) -> None:
        import brian2 as b

        b.set_device("cpp_standalone", build_on_run=False)
        self._device, self._folder = b.get_device(), folder
        self._device.reinit()
        self._device.activate(build_on_run=False)
        b.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0
        b.prefs.core.default_float_dtype, b.prefs.codegen.cpp.headers = np.float32, ["<chrono>"]
        names = {"I_e": vogels.BACKGROUND_PA * b.pA, "tau": vogels.TAU_MS * b.ms, "alpha": 0.12}
        names |= {"eta": vogels.ETA_NS * b.nS, "w_max": vogels.MAX_NS * b.nS}
        potentials = [each.parameters["v"] for each in net.populations.values()]
        neurons, first_i = sum(map(len, potentials)), len(potentials[0])
        # Brian2's refractory period includes the step of the spike, so it is one step longer than ours.
        group = b.NeuronGroup(
            neurons, _NEURON, threshold="v > -50*mV", reset="v = -60*mV", refractory=5.1 * b.ms, method="euler"
        )
        group.v, delay = np.concatenate(potentials) * b.mV, 0.1 * b.ms
        excitatory, inhibitory = group[:first_i], group[first_i:]
        projections = (
            b.Synapses(excitatory, group, on_pre=f"g_ex += {vogels.EXCITATORY_NS}*nS", delay=delay),
            b.Synapses(inhibitory, inhibitory, on_pre=f"g_in += {vogels.INHIBITORY_NS}*nS", delay=delay),
            b.Synapses(
                inhibitory,
                excitatory,
                _SYNAPSE,
                on_pre="x += 1; w = clip(w + eta * (y - alpha), 0*nS, w_max); g_in += w",
                on_post="y += 1; w = clip(w + eta * x, 0*nS, w_max)",
                delay=delay,
            ),
        )
        e_to_e, e_to_i, i_to_i, i_to_e = (np.stack([each.sources, each.targets]) for each in net.projections)
        from_e = np.hstack([e_to_e, e_to_i + np.array([[0], [first_i]])])
        for each, pairs in zip(projections, (from_e, i_to_i, i_to_e), strict=True):
            sources, targets = pairs[:, np.lexsort(pairs[::-1])]  # in the order in which Brian2 would draw them
            each.connect(i=sources, j=targets)
        self._monitors = learning, timed = [b.SpikeMonitor(excitatory, record=False) for _ in range(2)]
        network = b.Network(group, *projections, learning)
        network.run(learning_s * b.second, namespace=names)
        network.remove(learning)
        network.add(timed)
        self._device.insert_code("before_network_run", _START)
        self._device.insert_code("after_network_run", _STOP)
        network.run(b.second, namespace=names)
        self._device.build(directory=folder, run=False)

    def run(self) -> tuple[float, list[float]]:
        """The seconds that the timed part took, and an excitatory neuron's mean number of spikes in each part."""
        self._device.run(self._folder, with_output=False)
        seconds = float(Path(self._folder, "seconds").read_text())
        return seconds, [float(np.mean(each.count[:])) for each in self._monitors]


def finish() -> None:
    """Give Brian2 its usual settings back."""
    import brian2 as b

    b.prefs.devices.cpp_standalone.openmp_threads, b.prefs.core.default_float_dtype = 0, np.float64
    b.prefs.codegen.cpp.headers = []
    b.set_device("runtime")
