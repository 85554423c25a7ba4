"""A fitting control for each parameter. What a control is given, it gives back exactly until someone changes it.

Numbers are typed as text and read by Python. A browser's own number boxes drop characters and round long seeds.
"""

import contextlib
import itertools
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench._files import as_path
from workbench.device import devices
from workbench.lab._widgets import markup, slider
from workbench.lab.definition import Params
from workbench.lab.parameters import REQUIRED, Parameter, Signature, as_text, has_literal

_MOST_SUGGESTIONS = 200
_LONGEST_TYPED_TEXT = 2000
_LETTERS_BESIDE_A_SLIDER = 8
_UNREADABLE = object()  # stands for the value of a box whose text is mistyped


class Form:
    """The controls of all of an experiment's parameters. `on_change` is called whenever one of them changes."""

    def __init__(self, signature: Signature, params: Params | None, on_change: Callable[[], None]) -> None:
        self.box = widgets.GridBox().add_class("wb-controls")
        self._on_change = on_change
        self._build(signature, signature.check(params))

    def get(self) -> dict[str, Any]:
        return {name: control.get() for name, control in self.controls.items()}

    def set(self, params: Params) -> None:
        checked = self.signature.check(params)
        if extra := checked.keys() - self.controls.keys():
            raise ValueError(f"this panel has no control {min(extra)!r}; choose from {', '.join(self.controls)}")
        for name, value in checked.items():
            self.controls[name].set(value)
        self._given |= checked.keys()

    def readings(self) -> dict[str, Any]:
        """As `get`, but a mistyped box has a value that equals no other."""
        readings = dict.fromkeys(self.controls, _UNREADABLE)
        for name, control in self.controls.items():
            with contextlib.suppress(ValueError):
                readings[name] = control.get()
        return readings

    def changed_since(self, earlier: Params) -> list[str]:
        return [name for name, now in self.readings().items() if not _is_same(now, earlier.get(name, now))]

    def chosen(self) -> dict[str, Any]:
        """The readings that were given or typed, and are not just the defaults."""
        names = self._given.union(self.changed_since(self._at_first))
        return {name: value for name, value in self.readings().items() if name in names}

    def adapt(self, signature: Signature) -> None:
        """Take another signature's controls and defaults, and keep the chosen values that still fit."""
        kept = {}
        for name, value in self.chosen().items():
            with contextlib.suppress(ValueError, TypeError):
                if value is not _UNREADABLE:
                    kept[name] = signature[name].check(value)
        self._build(signature, kept)

    def _build(self, signature: Signature, given: Params) -> None:
        values = {name: each.default for name, each in signature.parameters.items()} | dict(given)
        self.controls = {name: Control(signature[name], value, self._on_change) for name, value in values.items()}
        self.box.children = [control.box for control in self.controls.values()]
        self.signature, self._given, self._at_first = signature, set(given), self.readings()


class Control:
    """A parameter's label, widget, slider and help. `on_change` is called whenever its widget changes."""

    def __init__(self, parameter: Parameter, value: Any, on_change: Callable[[], None]) -> None:
        self.parameter = parameter
        self.box = widgets.VBox().add_class("wb-control")
        self._on_change: Callable[[], None] = lambda: None
        self._note = widgets.HTML()
        self._widget: Any = None
        self._choices: list[Any] = []
        self._slider: slider.Slider | None = None
        if parameter.range and (parameter.kind in (int, float) or slider.is_pair(parameter)):
            self._slider = slider.Slider(parameter, parameter.range, self.set)
            self.box.add_class("wb-with-slider")
        self._given: Any = REQUIRED
        self._shown: int | str | None = None  # the widget's value when it was given
        self.set(value)
        self._on_change = on_change

    def get(self) -> Any:
        """Raises ValueError if the text in the box is not a value of this parameter."""
        shown = self._widget.value
        if shown == self._shown and self._given is not REQUIRED:
            return self._given
        if isinstance(self._widget, widgets.Dropdown):
            return self._choices[shown]
        return shown if isinstance(self._widget, widgets.Checkbox) else self.parameter.parse(shown)

    def set(self, value: Any) -> None:
        kind = self._kind_of_widget(value)
        if type(self._widget) is not kind:
            self._make(kind)
        if kind is widgets.Dropdown:
            shown: int | str = self._position_of(value)
        else:
            shown = value is True if kind is widgets.Checkbox else self._spelling(value)
        self._given, self._shown = value, shown
        self._widget.value = shown
        self._changed()

    def _kind_of_widget(self, value: Any) -> type:
        if _listed_choices(self.parameter):
            return widgets.Dropdown
        if self.parameter.kind is bool and (isinstance(value, bool) or value is REQUIRED):
            return widgets.Checkbox
        if self.parameter.kind is Path:
            return widgets.Combobox
        has_lines = isinstance(value, str) and ("\n" in value or "\r" in value)  # a one-line box would drop the breaks
        return widgets.Textarea if has_lines or isinstance(self._widget, widgets.Textarea) else widgets.Text

    def _make(self, kind: type) -> None:
        parameter = self.parameter
        if kind is widgets.Dropdown:
            labels, self._choices = map(list, zip(*_listed_choices(parameter), strict=True))
            widget = kind(options=[(label, position) for position, label in enumerate(labels)])
        elif kind is widgets.Checkbox:
            widget = kind(indent=False)
        elif kind is widgets.Combobox:
            widget = kind(placeholder="auto, or a file's path" if parameter.optional else "a file's path")
        else:
            wanted = "" if parameter.kind is str else parameter.wanted
            widget = kind(placeholder="auto" if parameter.optional else wanted)
        widget.description, widget.tooltip = parameter.name, parameter.help or parameter.name
        widget.layout.width = "auto"
        widget.observe(lambda _: self._changed(), "value")
        self._widget = widget
        self.box.children = [widget, *([self._slider.widget] if self._slider else []), self._note]

    def _position_of(self, value: Any) -> int:
        """A value that is not in the list joins it, such as the GPU of a run that was made elsewhere."""
        if value is REQUIRED:
            return 0
        for position, choice in enumerate(self._choices):
            if choice is value or (type(choice) is type(value) and has_literal(value) and choice == value):
                return position
        self._choices.append(value)
        label = getattr(value, "__name__", None) or as_text(value)[:80]
        self._widget.options = [*self._widget.options, (label, len(self._choices) - 1)]
        return len(self._choices) - 1

    def _spelling(self, value: Any) -> str:
        if value is REQUIRED or (value is None and self.parameter.optional):
            return ""
        if self.parameter.kind is not object and isinstance(value, str | Path):
            return str(value)
        is_typable = (has_literal(value) or isinstance(value, float)) and len(repr(value)) <= _LONGEST_TYPED_TEXT
        return repr(value) if is_typable else reprlib.repr(value)

    def _changed(self) -> None:
        try:
            value = self.get()
        except ValueError as error:
            is_unfilled = self._given is REQUIRED and not self._widget.value
            note = markup.element("div", "help", self.parameter.help) if is_unfilled else _refusal(error)
        else:
            note = markup.element("div", "help", self.parameter.help) if self.parameter.help else ""
            if self._slider:
                self._slider.follow(value)
        markup.put(self._note, note)
        # The slider then stays under the box, or it would jump away from the pointer that drags it.
        if self._slider and (slider.is_pair(self.parameter) or len(str(self._widget.value)) > _LETTERS_BESIDE_A_SLIDER):
            self.box.add_class("wb-stacked")
        if isinstance(self._widget, widgets.Combobox):
            self._widget.options = _files_beside(self._widget.value)
        self._on_change()


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    return (isinstance(one, Path | float) or (has_literal(one) and has_literal(other))) and one == other


def _refusal(error: ValueError) -> str:
    return markup.element("div", "help refusal", str(error))


def _listed_choices(parameter: Parameter) -> list[tuple[str, Any]]:
    """The labels and values of a parameter that gets a drop-down list."""
    nothing = [("auto", None)] if parameter.optional and None not in parameter.choices else []
    if parameter.choices:
        return [*nothing, *((as_text(each), each) for each in parameter.choices)]
    if parameter.name == "device" and parameter.kind is str:
        return [("auto", "auto"), *((str(each), each.name) for each in devices())]
    return [*nothing, ("yes", True), ("no", False)] if parameter.kind is bool and parameter.optional else []


def _files_beside(typed: str) -> list[str]:
    """What is in the folder typed so far, on the machine where the kernel runs."""
    folder, slash, _ = typed.rpartition("/")
    with contextlib.suppress(OSError, ValueError), os.scandir(as_path(folder + slash)) as entries:
        visible = itertools.islice((each for each in entries if not each.name.startswith(".")), _MOST_SUGGESTIONS)
        return sorted(f"{folder}{slash}{each.name}{'/' if each.is_dir() else ''}" for each in visible)
    return []
