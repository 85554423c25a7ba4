"""The `currents` argument of a run: checking it, and laying a chunk of it out for the kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.spiking import _values as values
from workbench.spiking._engine.circuit import Circuit
from workbench_kernels.spiking.model import CURRENT, Model

_CHUNK_VALUES = 1 << 23


class Currents:
    """Column 0 of the table is zero, for the cells that are given nothing."""

    def __init__(
        self, given: Any, circuit: Circuit, models: Mapping[str, Model], cells: int, batch: int | None, steps: range
    ) -> None:
        if not isinstance(given, Mapping | None):
            raise TypeError(f'currents must be a dict like {{"population": pulse}}, got {type(given).__name__}')
        self.columns = np.zeros(cells if given else 0, np.int32)
        self._first_step, self._width, self._trials = steps.start, 1, 1
        self._parts: list[tuple[slice, np.ndarray]] = []
        for name, current in (given or {}).items():
            span, model, label = circuit.span(name), models[name], f"currents[{name!r}]"
            if model.current_problem:
                raise ValueError(f"{label} is added to a parameter {CURRENT}, and {model.current_problem}")
            array = _by_step(label, values.reals(label, current, np.float32), len(steps), batch, span.stop - span.start)
            own = slice(self._width, self._width + array.shape[2])
            self.columns[span] = np.arange(own.start, own.stop)
            self._parts.append((own, array))
            self._width, self._trials = own.stop, max(self._trials, array.shape[1])

    def most_steps(self, steps: int) -> int:
        return max(1, min(steps, _CHUNK_VALUES // (self._width * self._trials))) if self._parts else steps

    def table(self, step: int, steps: int) -> np.ndarray:
        table = np.zeros((steps if self._parts else 0, self._trials, self._width), np.float32)
        for columns, array in self._parts:
            table[:, :, columns] = array[step - self._first_step :][:steps]
        return table


def _by_step(label: str, array: np.ndarray, steps: int, batch: int | None, size: int) -> np.ndarray:
    """As [step, trial or 1, neuron or 1]."""
    if array.shape == (steps,):
        return array[:, None, None]
    if array.shape in ((steps, size), (steps, 1)):
        return array[:, None, :]
    if array.shape in ((batch, steps, size), (batch, steps, 1)):
        return array.swapaxes(0, 1)
    by_trial = "" if batch is None else f", or [trial, step, neuron] = {[batch, steps, size]}"
    raise ValueError(
        f"{label} must have the shape [step] = {[steps]} or [step, neuron] = {[steps, size]}{by_trial}, with a row for "
        f"each step of this run; got {list(array.shape)}"
    )
