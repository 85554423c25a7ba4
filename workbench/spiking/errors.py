"""The errors that end a simulation. The simulator then stays at that step until it is reset."""


class NeuronError(ArithmeticError, ValueError):
    _cause = ""

    def __init__(self, population: str, neuron: int | None, step: int, trial: int | None = None) -> None:
        super().__init__(population, neuron, step, trial)
        self.population, self.neuron, self.step, self.trial = population, neuron, step, trial

    def __str__(self) -> str:
        trial = "" if self.trial is None else f" of trial {self.trial}"
        owner = (
            f"projection {self.population!r}"
            if self.neuron is None
            else f"population {self.population!r}, neuron {self.neuron}"
        )
        place = f"{owner}, step {self.step}{trial}"
        return f"{place}: {self._cause}; reset() starts this simulator again"


class ExactnessError(NeuronError):
    """An integer potential came so near 2^24 that KNP would round it.

    It has the `population`, `neuron`, `step` and `trial` where that happened. `trial` is None without a batch.
    """

    _cause = (
        "|potential| plus the arriving |weights| reached 2^24, or the leak took the potential past it, where KNP's "
        "float32 rounds. Use smaller weights, or flags that reset the neuron"
    )


class DivergenceError(NeuronError, FloatingPointError):
    """A state variable of a model became NaN or infinite.

    It has the `population`, `neuron`, `step` and `trial` where that happened. `trial` is None without a batch. For a
    synapse, `population` names the projection, and `neuron` is None.
    """

    _cause = (
        "a state variable became NaN or infinite, as ConductanceLIF's v does where dt * g / C_m exceeds 1 and Euler's "
        "method would overshoot. Check the parameters and weights, or use a shorter dt_ms"
    )


class LimitError(NeuronError, OverflowError):
    """A synapse delivered more than its projection's `limit`, or a variable that is sent exceeded that.

    Its `population` names the projection. It also has the `step` and the `trial`, which is None without a batch.
    """

    _cause = (
        "a synapse delivered, or a source sent, a value beyond the limit that keeps the sums from overflowing. Give "
        "connect a larger limit="
    )
