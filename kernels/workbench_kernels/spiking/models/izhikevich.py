"""Izhikevich's (2003) quadratic neuron with a recovery variable, by Euler's method."""

from workbench_kernels.spiking.model import State, neuron_model


@neuron_model
class Izhikevich:
    """By default a regular-spiking cell. A weight is a jump of the potential, in mV.

    Parameters: the recovery's rate `a` and sensitivity `b`; the potential `c` after a spike, and the recovery's jump
    `d`; the current `I_e`. State: the potential `v` and the recovery `u`, which is usually started at `b * v`.

    >>> net = spiking.Network(dt_ms=0.1)
    >>> net.population("regular and fast", 2, model=spiking.Izhikevich, a=[0.02, 0.1], d=[8, 2], I_e=10)
    >>> spiking.Simulator(net).run(500).counts("regular and fast").tolist()
    [2, 7]
    """

    a: float = 0.02
    b: float = 0.2
    c: float = -65.0
    d: float = 8.0
    I_e: float = 0.0
    v: State = -65.0
    u: State = -13.0

    def step(self, excitation: float, inhibition: float, dt: float) -> bool:
        """Take a step of `dt` ms, in which these sums of weights arrive, and say whether the neuron spikes."""
        v, u = self.v, self.u
        self.v += dt * (0.04 * v * v + 5 * v + 140 - u + self.I_e)
        self.u += dt * self.a * (self.b * v - u)
        if self.v >= 30:
            self.v = self.c
            self.u += self.d
            return True
        self.v += excitation + inhibition
        return False
