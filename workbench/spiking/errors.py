"""The errors that end a simulation. The simulator then stays at that step until it is reset."""


class NeuronError(ArithmeticError, ValueError):
    _cause = ""

    def __init__(self, population: str, neuron: int, step: int, trial: int | None = None) -> None:
        super().__init__(population, neuron, step, trial)
        self.population, self.neuron, self.step, self.trial = population, neuron, step, trial

    def __str__(self) -> str:
        trial = "" if self.trial is None else f" of trial {self.trial}"
        place = f"population {self.population!r}, neuron {self.neuron}, step {self.step}{trial}"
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
    """A state variable of a neuron model became NaN or infinite.

    It has the `population`, `neuron`, `step` and `trial` where that happened. `trial` is None without a batch.
    """

    _cause = (
        "a state variable became NaN or infinite, as ConductanceLIF's v does where dt * g / C_m exceeds 1 and Euler's "
        "method would overshoot. Check the parameters and weights, or use a shorter dt_ms"
    )
