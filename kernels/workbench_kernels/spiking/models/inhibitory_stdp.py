"""The symmetric rule by which inhibition learns to balance excitation."""

import math
from typing import Any

import numpy as np

from workbench_kernels.spiking.model import Called, State, synapse_model
from workbench_kernels.spiking.models.checks import require_positive, require_within_bounds


@synapse_model
class InhibitorySTDP(Called):
    """The rule of Vogels, Sprekeler, Zenke, Clopath and Gerstner (2011), which draws the target to a chosen rate.

    The traces `x` and `y` decay with `tau` (ms). `eta` is the learning rate, in the weight's unit. For a target rate
    rho_0, `alpha` is 2 rho_0 tau, so the default of 0.12 gives 3 Hz. The weight stays between 0 and `w_max`. With a
    negative `w_max`, as the built-in neurons need for inhibition, the changes below are those of its magnitude.

        a spike arrives:      x += 1;  weight += eta (y - alpha);  the target gets the weight
        the target spikes:    y += 1;  weight += eta x
    """

    eta: float
    w_max: float
    tau: float = 20.0
    alpha: float = 0.12
    weight: State
    x: State = 0.0
    y: State = 0.0

    def prepare(self, dt: float) -> None:
        """Work out the traces' rate of decay, and what follows from the sign of `w_max`."""
        require_positive(tau=self.tau)
        self.rate, self.gain = -1 / self.tau, self.eta * np.sign(self.w_max)
        self.low, self.high = np.minimum(self.w_max, 0), np.maximum(self.w_max, 0)

    def _check_parameters(self, dt: float) -> None:
        require_within_bounds("InhibitorySTDP", self.weight, np.minimum(self.w_max, 0), np.maximum(self.w_max, 0))

    def limit(self) -> Any:
        """The most that a synapse delivers."""
        return abs(self.w_max)

    def advance(self, elapsed: float) -> None:
        """Let the traces decay for `elapsed` ms."""
        decay = math.exp(elapsed * self.rate)
        self.x *= decay
        self.y *= decay

    def on_pre(self, post: Any) -> float:
        """A spike arrives, and `post` gets the result."""
        self.x += 1
        self.weight = min(max(self.weight + self.gain * (self.y - self.alpha), self.low), self.high)
        return self.weight

    def on_post(self, post: Any) -> None:
        """The target, `post`, has spiked."""
        self.y += 1
        self.weight = min(max(self.weight + self.gain * self.x, self.low), self.high)
