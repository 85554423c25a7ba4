"""Rules by which synapses learn."""

from dataclasses import dataclass

from workbench import _checks as checks


@dataclass(frozen=True)
class STDP:
    """The pair rule of Song, Miller and Abbott (2000), for `Network.connect(..., plasticity=)`.

    Each synapse has two traces, x and y, which decay with `tau_pre` and `tau_post` (ms). When a spike arrives, the
    target gets the weight, x gains `a_pre`, and the weight gains y. When the target spikes, y gains `a_post`, and the
    weight gains x. So `a_post` is negative for ordinary STDP. After each change the weight is clipped to the range from
    `w_min` to `w_max`.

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

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, (checks.positive if "tau" in name else checks.real)(name, value))
        if self.w_min > self.w_max:
            raise ValueError(f"w_min must be at most w_max, got {self.w_min:g} and {self.w_max:g}")
