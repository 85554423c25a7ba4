"""The leaky integrate-and-fire neuron with exponential conductances, by Euler's method."""

import math

from workbench_kernels.spiking.model import State, neuron_model
from workbench_kernels.spiking.models.checks import require_positive, require_reset_below, require_stable, whole_steps


@neuron_model
class ConductanceLIF:
    """The neuron of Vogels and Abbott (2005), with their values. Weights are in nS, and negative ones open `g_in`.

    Parameters: the capacitance `C_m` (pF); the leak `g_L` (nS); the reversal potentials `E_L`, `E_ex` and `E_in`, the
    threshold `V_th` and `V_reset` (mV); `tau_syn_ex`, `tau_syn_in` and `t_ref` (ms); the current `I_e` (pA).
    State: the potential `v`, the conductances `g_ex` and `g_in`, and `held`, the refractory steps that remain.

    Euler's method overshoots where dt * (g_L + g_ex + g_in) / C_m exceeds 1, so that raises `DivergenceError`.

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.population("p", 2, model=spiking.ConductanceLIF, I_e=[50, 200])
    >>> spiking.Simulator(net).run(1000).counts("p").tolist()
    [0, 5]
    """

    C_m: float = 200.0
    g_L: float = 10.0
    E_L: float = -60.0
    E_ex: float = 0.0
    E_in: float = -80.0
    V_th: float = -50.0
    V_reset: float = -60.0
    tau_syn_ex: float = 5.0
    tau_syn_in: float = 10.0
    t_ref: float = 5.0
    I_e: float = 0.0
    v: State = -60.0
    g_ex: State = 0.0
    g_in: State = 0.0
    held: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the constants of a step of `dt` ms."""
        require_positive(C_m=self.C_m, tau_syn_ex=self.tau_syn_ex, tau_syn_in=self.tau_syn_in)
        self.refractory_steps = whole_steps(self.t_ref, dt)
        self.gain, self.loss_ex, self.loss_in = dt / self.C_m, dt / self.tau_syn_ex, dt / self.tau_syn_in

    def _check_parameters(self, dt: float) -> None:
        require_reset_below("V_th", self.V_th, self.V_reset)
        require_stable(dt, {"tau_syn_ex": self.tau_syn_ex, "tau_syn_in": self.tau_syn_in})

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        """Take a step of `dt` ms, in which these sums of weights arrive, and say whether the neuron spikes."""
        fires = False
        if self.held > 0:
            self.held -= 1
        elif self.gain * (self.g_L + self.g_ex + self.g_in) > 1:
            self.v = math.nan
        else:
            synaptic = self.g_ex * (self.E_ex - self.v) + self.g_in * (self.E_in - self.v)
            self.v += self.gain * (self.g_L * (self.E_L - self.v) + synaptic + self.I_e)
            fires = self.v > self.V_th
        if fires:
            self.v, self.held = self.V_reset, self.refractory_steps
        self.g_ex += excitation - self.loss_ex * self.g_ex
        self.g_in -= inhibition + self.loss_in * self.g_in
        return fires
