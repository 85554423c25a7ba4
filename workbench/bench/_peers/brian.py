"""The balanced network in Brian2, on its compiled (Cython) target: the CPU benchmark's peer."""

from typing import Any

import numpy as np

from workbench.spiking.examples import balanced


def problem() -> str | None:
    """Why Brian2 cannot be compared with, or None."""
    try:
        from brian2.codegen.runtime.cython_rt import CythonCodeObject
    except ModuleNotFoundError:
        return "install brian2 to compare with it"
    except Exception as error:  # its releases trail NumPy's
        return f"Brian2 does not start ({type(error).__name__}: {error})"
    return None if CythonCodeObject.is_available() else "Brian2 finds no C++ compiler"


class Peer:
    def __init__(self, neurons: int, drive: int, threshold: int, columns: dict[str, Any]) -> None:
        import brian2

        brian2.prefs.codegen.target = "cython"
        self._step = brian2.ms
        clock = brian2.Clock(self._step)
        group = brian2.NeuronGroup(neurons, "v : integer", threshold=f"v >= {threshold}", reset="v = 0", clock=clock)
        group.v = balanced.parameters(neurons, drive, threshold)["potential"].astype(np.int32)
        # Brian2 delivers at the end of a step, so a spike needs one step less of delay to count in the same update.
        group.run_regularly(f"v = clip(v + {drive}, -{threshold}, 1000000000)", when="groups")
        synapses = brian2.Synapses(group, group, "w : integer (constant)", on_pre="v_post += w", clock=clock)
        synapses.connect(i=columns["sources"], j=columns["targets"])
        synapses.w, synapses.delay = columns["weights"].astype(np.int32), (columns["delays"] - 1) * self._step
        self._monitor = brian2.SpikeMonitor(group)
        self._network = brian2.Network(group, synapses, self._monitor)
        self._network.schedule = ["start", "groups", "thresholds", "resets", "synapses", "end"]

    def spikes(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        self.step_us(steps)
        return np.rint(self._monitor.t[:] / self._step), self._monitor.i[:]

    def step_us(self, steps: int) -> float:
        """By Brian2's own clock, which leaves out the code generation that begins each of its runs."""
        elapsed = []
        self._network.run(steps * self._step, report=lambda seconds, *_: elapsed.append(seconds), namespace={})
        return float(elapsed[-1]) / steps * 1e6
