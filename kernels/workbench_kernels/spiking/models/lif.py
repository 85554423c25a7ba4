"""The leaky integrate-and-fire neuron with exponential currents, integrated exactly (Rotter and Diesmann, 1999)."""

import numpy as np

from workbench_kernels.spiking.model import State, neuron_model
from workbench_kernels.spiking.models.checks import require_positive, require_reset_below, whole_steps


@neuron_model
class LIF:
    """NEST's `iaf_psc_exp`, with its names and defaults. Weights are in pA.

    Parameters: the capacitance `C_m` (pF); the time constants `tau_m`, `tau_syn_ex` and `tau_syn_in` and the refractory
    period `t_ref` (ms); the resting potential `E_L`, the threshold `V_th` and `V_reset` (mV); the current `I_e` (pA).
    State: the potential `v`, the synaptic currents `I_ex` and `I_in`, and `held`, the refractory steps that remain.

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.population("p", 1, model=spiking.LIF, I_e=500)
    >>> spiking.Simulator(net).run(400).spikes("p").time_ms.round(1).tolist()
    [13.9, 29.8]
    """

    C_m: float = 250.0
    tau_m: float = 10.0
    tau_syn_ex: float = 2.0
    tau_syn_in: float = 2.0
    t_ref: float = 2.0
    E_L: float = -70.0
    V_th: float = -55.0
    V_reset: float = -70.0
    I_e: float = 0.0
    v: State = -70.0
    I_ex: State = 0.0
    I_in: State = 0.0
    held: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the constants of a step of `dt` ms."""
        require_positive(C_m=self.C_m, tau_m=self.tau_m, tau_syn_ex=self.tau_syn_ex, tau_syn_in=self.tau_syn_in)
        self.refractory_steps = whole_steps(self.t_ref, dt)
        self.decay = np.exp(-dt / self.tau_m)
        self.decay_ex, self.decay_in = np.exp(-dt / self.tau_syn_ex), np.exp(-dt / self.tau_syn_in)
        self.gain = -self.tau_m / self.C_m * np.expm1(-dt / self.tau_m)
        self.gain_ex = dt / self.C_m * self.decay * _relative_expm1(dt / self.tau_m - dt / self.tau_syn_ex)
        self.gain_in = dt / self.C_m * self.decay * _relative_expm1(dt / self.tau_m - dt / self.tau_syn_in)

    def _check_parameters(self, dt: float) -> None:
        require_reset_below("V_th", self.V_th, self.V_reset)

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        """Take a step of `dt` ms, in which these sums of weights arrive, and say whether the neuron spikes."""
        fires = False
        if self.held > 0:
            self.held -= 1
        else:
            drive = self.gain_ex * self.I_ex + self.gain_in * self.I_in + self.gain * self.I_e
            self.v = self.E_L + (self.decay * (self.v - self.E_L) + drive)
            fires = self.v >= self.V_th
        self.I_ex = self.decay_ex * self.I_ex + excitation
        self.I_in = self.decay_in * self.I_in + inhibition
        if fires:
            self.v, self.held = self.V_reset, self.refractory_steps
        return fires


def _relative_expm1(z: float) -> np.ndarray:
    """(exp(z) - 1) / z, which is 1 where the two time constants are equal."""
    return np.where(z == 0, 1, np.expm1(z) / np.where(z == 0, 1, z))
