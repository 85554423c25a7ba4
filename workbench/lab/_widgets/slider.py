"""A slider that cannot change a value unless someone moves it.

A browser snaps a slider's value to its steps and sends that back. So the slider here holds only a position, counted in
whole steps, and the value lives in the box beside it.
"""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.lab.parameters import Parameter, Range

_LEAST_STEPS = 30  # of a slider whose step is not given
_MOST_STEPS = 10**9
_LOG_STEP = 0.05


class Scale:
    """The values at the positions 0 to `last`."""

    def __init__(self, extent: Range, is_whole: bool) -> None:
        self._extent, self._is_whole = extent, is_whole
        self._start = self._along(extent.low)
        length = self._along(extent.high) - self._start
        if extent.log:
            step = extent.step or _LOG_STEP
        elif is_whole:
            step = max(1, round(extent.step or 1))
        else:
            step = extent.step or 10 ** math.floor(math.log10(length / _LEAST_STEPS))
        self._step = max(step, length / _MOST_STEPS)
        self.last = max(1, math.ceil(round(length / self._step, 6)))

    def value_at(self, position: int) -> float:
        along = self._start + position * self._step
        if position in (0, self.last):
            value = self._extent.high if position else self._extent.low
        elif self._extent.log:
            value = float(f"{10**along:.3g}")
        else:  # rounding relative to the step turns 0.1 + 0.2 into 0.3, and -0.3 + 3 * 0.1 into 0
            value = round(along, 6 - math.floor(math.log10(self._step))) + 0.0
        return round(value) if self._is_whole else float(value)

    def position_near(self, value: float) -> int:
        inside = min(self._extent.high, max(self._extent.low, value))
        return min(self.last, round((self._along(inside) - self._start) / self._step))

    def _along(self, value: float) -> float:
        return math.log10(value) if self._extent.log else value


class Slider:
    """Calls `on_move` with the new value when a handle is moved. Of a pair, the other number stays as it was."""

    def __init__(self, parameter: Parameter, extent: Range, on_move: Callable[[Any], None]) -> None:
        self._is_pair = is_pair(parameter)
        self._scale = Scale(extent, _takes_whole_numbers(parameter, extent))
        self._on_move = on_move
        self._numbers: list[Any] = [extent.low, extent.high] if self._is_pair else [extent.low]
        self._is_following = False
        kind = widgets.IntRangeSlider if self._is_pair else widgets.IntSlider
        self.widget = kind(min=0, max=self._scale.last, readout=False, layout={"width": "auto"})
        self.widget.observe(self._moved, "value")

    def follow(self, value: Any) -> None:
        """Go to the step nearest to a value, if it is one that a slider can point at."""
        numbers = list(value) if isinstance(value, list | tuple) else [value]
        if len(numbers) != len(self._numbers) or not all(isinstance(each, int | float) for each in numbers):
            return
        self._numbers, self._is_following = numbers, True
        try:
            positions = sorted(map(self._scale.position_near, numbers))
            self.widget.value = tuple(positions) if self._is_pair else positions[0]
        finally:
            self._is_following = False

    def _moved(self, change: Any) -> None:
        if self._is_following:
            return
        before, after = (change.old, change.new) if self._is_pair else ([change.old], [change.new])
        for handle, (old, new) in enumerate(zip(before, after, strict=True)):
            if new != old:
                self._numbers[handle] = self._scale.value_at(new)
        self._on_move(tuple(self._numbers) if self._is_pair else self._numbers[0])


def is_pair(parameter: Parameter) -> bool:
    return isinstance(parameter.default, tuple) and len(parameter.default) == 2


def _takes_whole_numbers(parameter: Parameter, extent: Range) -> bool:
    if not is_pair(parameter):
        return parameter.kind is int
    if parameter.item_kind:
        return parameter.item_kind is int
    numbers = *parameter.default, extent.low, extent.high, extent.step or 1
    return all(type(each) is int for each in numbers) and extent.high - extent.low > 2  # (0, 1) means fractions
