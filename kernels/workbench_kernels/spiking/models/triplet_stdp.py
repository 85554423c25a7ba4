"""Spike-timing-dependent plasticity by pairs and triplets of spikes."""

import math
from typing import Any

import numpy as np

from workbench_kernels.spiking.model import Called, State, synapse_model
from workbench_kernels.spiking.models.checks import require_positive, require_within_bounds


@synapse_model
class TripletSTDP(Called):
    """The all-to-all triplet rule of Pfister and Gerstner (2006), with their fit to visual cortex as its defaults.

    The presynaptic traces `r1` and `r2` decay with `tau_plus` and `tau_x` (ms), and the postsynaptic `o1` and `o2` with
    `tau_minus` and `tau_y`. The amplitudes are in the weight's unit, and the defaults suit weights near 1. The weight
    is clipped to the range from `w_min` to `w_max`.

        a spike arrives:      the target gets the weight;  weight -= o1 (A2_minus + A3_minus r2);  r1 += 1;  r2 += 1
        the target spikes:                                 weight += r1 (A2_plus + A3_plus o2);    o1 += 1;  o2 += 1
    """

    w_max: float
    w_min: float = 0.0
    tau_plus: float = 16.8
    tau_minus: float = 33.7
    tau_x: float = 101.0
    tau_y: float = 125.0
    A2_plus: float = 5e-10
    A3_plus: float = 6.2e-3
    A2_minus: float = 7e-3
    A3_minus: float = 2.3e-4
    weight: State
    r1: State = 0.0
    r2: State = 0.0
    o1: State = 0.0
    o2: State = 0.0

    def _check_parameters(self, dt: float) -> None:
        require_positive(tau_plus=self.tau_plus, tau_minus=self.tau_minus, tau_x=self.tau_x, tau_y=self.tau_y)
        require_within_bounds("TripletSTDP", self.weight, self.w_min, self.w_max)

    def limit(self) -> Any:
        """The most that a synapse delivers."""
        return np.maximum(abs(self.w_min), abs(self.w_max))

    def advance(self, elapsed: float) -> None:
        """Let the traces decay for `elapsed` ms."""
        self.r1 *= math.exp(-elapsed / self.tau_plus)
        self.r2 *= math.exp(-elapsed / self.tau_x)
        self.o1 *= math.exp(-elapsed / self.tau_minus)
        self.o2 *= math.exp(-elapsed / self.tau_y)

    def on_pre(self, post: Any) -> float:
        """A spike arrives, and `post` gets the result."""
        delivered, loss = self.weight, self.o1 * (self.A2_minus + self.A3_minus * self.r2)
        self.weight = min(max(self.weight - loss, self.w_min), self.w_max)
        self.r1 += 1
        self.r2 += 1
        return delivered

    def on_post(self, post: Any) -> None:
        """The target, `post`, has spiked."""
        gain = self.r1 * (self.A2_plus + self.A3_plus * self.o2)
        self.weight = min(max(self.weight + gain, self.w_min), self.w_max)
        self.o1 += 1
        self.o2 += 1
