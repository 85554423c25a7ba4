"""The microcircuit in NEST (`pip install nest-simulator`), built as its authors build it: the CPU benchmark's peer."""

import contextlib
import importlib.util
import io
import os

import numpy as np

from workbench.spiking.examples import microcircuit


def problem() -> str | None:
    """Why NEST cannot be compared with, or None."""
    return None if importlib.util.find_spec("nest") else "install nest-simulator to compare with it"


class Peer:
    """With Poisson drive, and every spike recorded in memory."""

    def __init__(self, scale: float, threads: int) -> None:
        os.environ.setdefault("PYNEST_QUIET", "1")
        with contextlib.redirect_stdout(io.StringIO()):
            import nest

        nest.ResetKernel()
        nest.verbosity = nest.VerbosityLevel.ERROR
        nest.set(resolution=microcircuit.DT_MS, local_num_threads=threads, rng_seed=1)
        self._nest, self._design, self._recorders = nest, microcircuit.Design(scale), []
        design, cells = self._design, []
        for i, size in enumerate(design.sizes.tolist()):
            start = nest.random.normal(microcircuit.INITIAL_MEAN_MV[i], microcircuit.INITIAL_DEVIATION_MV[i])
            parameters = {name: float(value) for name, value in microcircuit.NEURON.items()}
            cells.append(nest.Create("iaf_psc_exp", size, parameters | {"I_e": float(design.currents_pA[i])}))
            cells[i].V_m = start
            noise = nest.Create("poisson_generator", params={"rate": float(design.background_hz[i])})
            nest.Connect(noise, cells[i], syn_spec={"weight": design.background_weight_pA, "delay": 1.5})
            self._recorders.append(nest.Create("spike_recorder"))
            nest.Connect(cells[i], self._recorders[i])
        for target, source in np.argwhere(design.synapse_counts):
            mean, delay = float(design.weights_pA[target, source]), microcircuit.DELAYS_MS[source]
            weights = nest.random.normal(mean, microcircuit.WEIGHT_SPREAD * abs(mean))
            delays = nest.random.normal(delay, microcircuit.DELAY_SPREAD * delay)
            synapse = {
                "weight": nest.math.redraw(weights, *((0.0, np.inf) if mean > 0 else (-np.inf, 0.0))),
                "delay": nest.math.redraw(delays, microcircuit.DT_MS / 2, np.inf),
            }
            rule = {"rule": "fixed_total_number", "N": int(design.synapse_counts[target, source])}
            nest.Connect(cells[source], cells[target], rule, synapse)

    def run(self, duration_ms: float) -> None:
        self._nest.Simulate(float(duration_ms))

    def rates_hz(self, duration_ms: float) -> np.ndarray:
        """Of each population, over a further run."""
        before = np.array([each.n_events for each in self._recorders])
        self.run(duration_ms)
        return (
            (np.array([each.n_events for each in self._recorders]) - before) / self._design.sizes / duration_ms * 1000
        )
