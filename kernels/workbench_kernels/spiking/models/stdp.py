"""Pair-based spike-timing-dependent plasticity."""

import math
from typing import Any

import numpy as np

from workbench_kernels.spiking.model import Called, State, synapse_model
from workbench_kernels.spiking.models.checks import require_positive, require_within_bounds


@synapse_model
class STDP(Called):
    """The pair rule of Song, Miller and Abbott (2000), for `Network.connect(..., plasticity=)`.

    Each synapse has two traces, `x` and `y`, which decay with `tau_pre` and `tau_post` (ms). `a_post` is negative for
    ordinary STDP. The weight is clipped to the range from `w_min` to `w_max`.

        a spike arrives:      the target gets the weight;  x += a_pre;   weight += y
        the target spikes:                                 y += a_post;  weight += x

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.input("in", 1)
    >>> net.population("p", 1, model=spiking.LIF, I_e=500)  # first fires at 13.9 ms
    >>> rule = spiking.STDP(tau_pre=20, tau_post=20, a_pre=1, a_post=-1, w_min=0, w_max=10)
    >>> net.connect("in", "p", rule=spiking.OneToOne(), weights=5, plasticity=rule, name="learning")
    >>> sim = spiking.Simulator(net)
    >>> _ = sim.run(200, {"in": [[100, 0]]})
    >>> round(float(sim.synapses("learning").weight[0]), 1)
    5.8
    """

    tau_pre: float
    tau_post: float
    a_pre: float
    a_post: float
    w_min: float
    w_max: float
    weight: State
    x: State = 0.0
    y: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the rates at which the traces decay."""
        require_positive(tau_pre=self.tau_pre, tau_post=self.tau_post)
        self.pre_rate, self.post_rate = -1 / self.tau_pre, -1 / self.tau_post

    def _check_parameters(self, dt: float) -> None:
        require_within_bounds("STDP", self.weight, self.w_min, self.w_max)

    def limit(self) -> Any:
        """The most that a synapse delivers."""
        return np.maximum(abs(self.w_min), abs(self.w_max))

    def advance(self, elapsed: float) -> None:
        """Let the traces decay for `elapsed` ms."""
        self.x *= math.exp(elapsed * self.pre_rate)
        self.y *= math.exp(elapsed * self.post_rate)

    def on_pre(self, post: Any) -> float:
        """A spike arrives, and `post` gets the result."""
        delivered = self.weight
        self.x += self.a_pre
        self.weight = min(max(self.weight + self.y, self.w_min), self.w_max)
        return delivered

    def on_post(self, post: Any) -> None:
        """The target, `post`, has spiked."""
        self.y += self.a_post
        self.weight = min(max(self.weight + self.x, self.w_min), self.w_max)
