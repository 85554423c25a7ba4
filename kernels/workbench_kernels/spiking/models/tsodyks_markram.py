"""Short-term depression and facilitation."""

import math
from typing import Any

import numpy as np

from workbench_kernels.spiking.model import Called, State, synapse_model
from workbench_kernels.spiking.models.checks import require_positive


@synapse_model
class TsodyksMarkram(Called):
    """The dynamic synapse of Tsodyks, Pawelzik and Markram (1998), whose weight is the absolute efficacy A.

    `x` is the fraction of the resources that is available, and recovers to 1 with `tau_rec` (ms). `u` is the fraction
    of those that a spike uses, and decays to 0 with `tau_facil` (ms), so a `tau_facil` of 0 means no facilitation.

        a spike arrives:  u += U (1 - u);  the target gets weight u x;  x -= u x
    """

    U: float = 0.5
    tau_rec: float = 800.0
    tau_facil: float = 0.0
    weight: State
    x: State = 1.0
    u: State = 0.0

    def _check_parameters(self, dt: float) -> None:
        require_positive(tau_rec=self.tau_rec)
        if np.min(self.tau_facil) < 0:
            raise ValueError(f"tau_facil must be at least 0, got {np.min(self.tau_facil):g}")
        for name, value in {"U": self.U, "x": self.x, "u": self.u}.items():
            if np.min(value) < 0 or np.max(value) > 1:
                raise ValueError(f"{name} must be from 0 to 1, got values from {np.min(value):g} to {np.max(value):g}")

    def advance(self, elapsed: float) -> None:
        """Recover for `elapsed` ms."""
        self.x = 1 - (1 - self.x) * math.exp(-elapsed / self.tau_rec)
        self.u = self.u * math.exp(-elapsed / self.tau_facil) if self.tau_facil > 0 else 0

    def on_pre(self, post: Any) -> float:
        """A spike arrives, and `post` gets the result."""
        self.u += self.U * (1 - self.u)
        released = self.u * self.x
        self.x -= released
        return self.weight * released
