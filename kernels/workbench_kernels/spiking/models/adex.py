"""The adaptive exponential integrate-and-fire neuron, by Euler's method."""

import math

import numpy as np

from workbench_kernels.spiking.model import State, neuron_model
from workbench_kernels.spiking.models.checks import require_positive, require_reset_below, require_stable, whole_steps


@neuron_model
class AdEx:
    """The neuron of Brette and Gerstner (2005), with their values. Weights are in pA.

    Parameters: the capacitance `C_m` (pF); the leak `g_L` and the adaptation's coupling `a` (nS); `E_L`, the soft
    threshold `V_th`, its sharpness `Delta_T`, `V_reset`, and `V_peak`, where a spike is counted (mV); `tau_w`,
    `tau_syn` and `t_ref` (ms); the adaptation's jump `b` and the current `I_e` (pA).
    State: the potential `v`, the currents `w` and `I_syn`, and `held`, the refractory steps that remain.
    As in NEST, `Delta_T=0` leaves out the exponential, and the neuron then spikes at `V_th`.

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.population("p", 1, model=spiking.AdEx, I_e=1000)
    >>> times = spiking.Simulator(net).run(1000).spikes("p").time_ms
    >>> bool(times.diff().dropna().is_monotonic_increasing)  # it adapts
    True
    """

    C_m: float = 281.0
    g_L: float = 30.0
    E_L: float = -70.6
    V_th: float = -50.4
    Delta_T: float = 2.0
    a: float = 4.0
    b: float = 80.5
    tau_w: float = 144.0
    V_reset: float = -70.6
    V_peak: float = -40.4
    tau_syn: float = 5.0
    t_ref: float = 0.0
    I_e: float = 0.0
    v: State = -70.6
    w: State = 0.0
    I_syn: State = 0.0
    held: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the constants of a step of `dt` ms."""
        require_positive(C_m=self.C_m, tau_w=self.tau_w, tau_syn=self.tau_syn)
        if np.min(self.Delta_T) < 0:
            raise ValueError(f"Delta_T must be at least 0, got {np.min(self.Delta_T):g}")
        self.refractory_steps = whole_steps(self.t_ref, dt)
        self.gain, self.rate_w, self.loss_syn = dt / self.C_m, dt / self.tau_w, dt / self.tau_syn

    def _check_parameters(self, dt: float) -> None:
        peak = np.where(self.Delta_T > 0, self.V_peak, self.V_th)
        require_reset_below("V_peak, or V_th where Delta_T is 0", peak, self.V_reset)
        membrane = np.where(self.g_L > 0, np.divide(self.C_m, self.g_L), np.inf)
        require_stable(dt, {"C_m / g_L": membrane, "tau_w": self.tau_w, "tau_syn": self.tau_syn})

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        """Take a step of `dt` ms, in which these sums of weights arrive, and say whether the neuron spikes."""
        v, fires = self.v, False
        if self.held > 0:
            self.held -= 1
        else:
            upswing = self.Delta_T * math.exp((v - self.V_th) / self.Delta_T) if self.Delta_T > 0 else 0
            self.v += self.gain * (self.g_L * (self.E_L - v + upswing) - self.w + self.I_e + self.I_syn)
            fires = self.v > (self.V_peak if self.Delta_T > 0 else self.V_th)
        self.w += self.rate_w * (self.a * (v - self.E_L) - self.w)
        if fires:
            self.v, self.held = self.V_reset, self.refractory_steps
            self.w += self.b
        self.I_syn += excitation + inhibition - self.loss_syn * self.I_syn
        return fires
