"""A fitting widget for each parameter."""

import ast
import contextlib
import itertools
import math
import os
import reprlib
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.device import devices
from workbench.lab._widgets import markup
from workbench.lab.parameters import REQUIRED, Parameter, Range, as_text

_LARGEST_BROWSER_INTEGER = 2**53
_MOST_SUGGESTIONS = 200


class Control:
    """A widget that holds the value itself. Subclasses cover the parameters for which that is not enough."""

    def __init__(self, parameter: Parameter, widget: Any) -> None:
        self.parameter = parameter
        self.widget = widget
        widget.description = parameter.name
        widget.tooltip = parameter.help or parameter.name
        widget.layout.width = "auto"
        note = [widgets.HTML(markup.element("div", "help", parameter.help))] if parameter.help else []
        self.box = widgets.VBox([widget, *note]).add_class("wb-control")

    def get(self) -> Any:
        return self.widget.value

    def set(self, value: Any) -> None:
        self.widget.value = value


class _Choice(Control):
    def __init__(self, parameter: Parameter, options: list[tuple[str, Any]]) -> None:
        super().__init__(parameter, widgets.Dropdown(options=options))

    def set(self, value: Any) -> None:
        if value not in [each for _, each in self.widget.options]:  # such as the GPU of a run made elsewhere
            self.widget.options = [*self.widget.options, (as_text(value), value)]
        self.widget.index = [each for _, each in self.widget.options].index(value)


class _Slider(Control):
    """Its ends move out to take in any value that it is given, where a plain slider would clip it."""

    def __init__(self, parameter: Parameter, extent: Range, is_pair: bool) -> None:
        whole = parameter.kind is int or (is_pair and all(type(each) is int for each in parameter.default))
        if extent.log and not is_pair:
            low, high = math.log10(extent.low), math.log10(extent.high)
            slider = widgets.FloatLogSlider(value=extent.low, min=low, max=high, step=extent.step or 0.05)
        elif whole:
            kind = widgets.IntRangeSlider if is_pair else widgets.IntSlider
            slider = kind(min=extent.low, max=extent.high, step=max(1, extent.step or 1))
        else:
            step = extent.step or 10 ** math.floor(math.log10((extent.high - extent.low) / 30))
            kind = widgets.FloatRangeSlider if is_pair else widgets.FloatSlider
            slider = kind(min=extent.low, max=extent.high, step=step)
        slider.readout_format = ".0f" if whole else ".4"
        super().__init__(parameter, slider)
        self._is_log = isinstance(slider, widgets.FloatLogSlider)
        self._given = self._shown = slider.value

    def get(self) -> Any:
        value = self.widget.value
        if value == self._shown:
            return self._given
        if self._is_log:
            return round(value) if self.parameter.kind is int else float(f"{value:.4g}")  # as the readout has it
        return float(f"{value:.12g}") if isinstance(value, float) else value

    def set(self, value: Any) -> None:
        ends = list(value) if isinstance(value, list | tuple) else [value]
        if self._is_log:
            ends = [math.log10(each) for each in ends if each > 0]
        ends = [each for each in ends if math.isfinite(each)]
        self.widget.min, self.widget.max = min([self.widget.min, *ends]), max([self.widget.max, *ends])
        self.widget.value = value
        self._given, self._shown = value, self.widget.value


class _Typed(Control):
    """A text box. Left as it was set, it gives back that very value, even one that has no spelling."""

    def __init__(self, parameter: Parameter, widget: Any) -> None:
        widget.placeholder = "auto" if parameter.optional else parameter.wanted
        super().__init__(parameter, widget)
        self._given, self._shown = REQUIRED, ""

    def get(self) -> Any:
        if self.widget.value == self._shown and self._given is not REQUIRED:
            return self._given
        return self.parameter.parse(self.widget.value)

    def set(self, value: Any) -> None:
        if value is None or self.parameter.kind is not object:
            text = "" if value is None else as_text(value)
        else:
            text = repr(value) if _has_spelling(value) else reprlib.repr(value)
        self.widget.value = self._shown = text
        self._given = value


class _File(_Typed):
    """Suggests what is in the folder typed so far, on the machine where the kernel runs."""

    def __init__(self, parameter: Parameter) -> None:
        super().__init__(parameter, widgets.Combobox())
        self.widget.placeholder = "auto, or a file's path" if parameter.optional else "a file's path"
        self.widget.observe(self._suggest, "value")
        self._suggest()

    def _suggest(self, change: object = None) -> None:
        folder, slash, _ = self.widget.value.rpartition("/")
        with (
            contextlib.suppress(OSError, ValueError, RuntimeError),
            os.scandir(Path(folder + slash).expanduser()) as it,
        ):
            visible = itertools.islice((each for each in it if not each.name.startswith(".")), _MOST_SUGGESTIONS)
            self.widget.options = sorted(f"{folder}{slash}{each.name}{'/' * each.is_dir()}" for each in visible)


def _has_spelling(value: Any) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError):
        return False


def control_for(parameter: Parameter, value: Any) -> Control:
    control = _empty_control(parameter, value)
    if value is not REQUIRED:
        control.set(value)
    return control


def _empty_control(parameter: Parameter, value: Any) -> Control:
    kind = parameter.kind
    nothing = [("auto", None)] if parameter.optional and None not in parameter.choices else []
    if parameter.choices:
        return _Choice(parameter, nothing + [(as_text(each), each) for each in parameter.choices])
    if parameter.name == "device" and kind is str:
        return _Choice(parameter, [("auto", "auto"), *((str(each), each.name) for each in devices())])
    if kind is bool:
        if parameter.optional:
            return _Choice(parameter, [*nothing, ("yes", True), ("no", False)])
        return Control(parameter, widgets.Checkbox(indent=False))
    if kind is Path:
        return _File(parameter)
    is_pair = isinstance(parameter.default, tuple) and len(parameter.default) == 2
    if parameter.range and not parameter.optional and (kind in (int, float) or is_pair):
        return _Slider(parameter, parameter.range, is_pair)
    if (
        kind in (int, float)
        and not parameter.optional
        and type(value) is kind
        and abs(value) < _LARGEST_BROWSER_INTEGER
    ):
        return Control(parameter, widgets.IntText() if kind is int else widgets.FloatText())
    return _Typed(parameter, widgets.Textarea() if isinstance(value, str) and "\n" in value else widgets.Text())
