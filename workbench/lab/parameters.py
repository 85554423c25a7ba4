"""An experiment's parameters, read from its signature: what each accepts, from Python and as typed text."""

import ast
import contextlib
import dataclasses
import decimal
import enum
import inspect
import math
import numbers
import os
import re
import reprlib
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from workbench._files import as_path
from workbench.device import Device
from workbench.lab.definition import Experiment, Params, check_experiment, name_of, underlying

REQUIRED = inspect.Parameter.empty

FLAG_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_WIDER_KIND: dict[frozenset[type], type] = {frozenset({int, float}): float, frozenset({str, Path}): Path}
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Range:
    """Gives a number, or a pair of numbers, a slider from `low` to `high` beside its box.

    The slider moves by `step`, which with `log=True` is in powers of ten. It limits nothing: a value between its steps
    or beyond its ends can be typed, and runs as it is.

    >>> from typing import Annotated
    >>> def train(lr: Annotated[float, lab.Range(1e-5, 1, log=True), "the learning rate"] = 3e-4):
    ...     yield {"lr": lr}
    """

    low: float
    high: float
    step: float | None = None
    log: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"low must be below high, and both finite, not {self.low!r} and {self.high!r}")
        if self.step is not None and not self.step > 0:
            raise ValueError(f"step must be positive or None, not {self.step!r}")
        if self.log and self.low <= 0:
            raise ValueError(f"low must be positive when log=True, not {self.low!r}")


@dataclass(frozen=True)
class Parameter:
    """`kind` is bool, int, float, str, Path or, for anything else, object. Only an annotated kind is enforced."""

    name: str
    default: Any = REQUIRED
    kind: type = object
    annotated: bool = False
    optional: bool = False
    choices: tuple[Any, ...] = ()
    range: Range | None = None
    help: str = ""
    other_classes: tuple[type, ...] = ()  # whose instances are accepted beside the choices
    nesting: int = 0  # 1 if one value is a tuple or list of numbers, 2 if it is a tuple of those, and so on
    item_kind: type | None = None  # int or float, where the annotation gives the type of those numbers

    @property
    def wanted(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(as_text, self.choices))}"
        return _WANTED.get(self.kind, "a Python value such as 3, 'text' or [1, 2]")

    def check(self, value: Any) -> Any:
        """The value as the experiment receives it."""
        if isinstance(value, Device) and self.kind is str:
            return value.name
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            value = value.item()
        if value is None and self.optional:
            return None
        if isinstance(value, self.other_classes) and not isinstance(value, str | int | float | None):
            return value
        if self.choices:
            for choice in self.choices:
                if value == choice or (isinstance(choice, enum.Enum) and value == choice.name):
                    return choice
            raise ValueError(self._refusal(value))
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if self.kind is float and is_number:
            return float(value)
        if self.kind is Path and isinstance(value, str | os.PathLike):
            return as_path(value)
        if not self.annotated or self.kind is object or (isinstance(value, self.kind) and self.kind is not int):
            return value
        if self.kind is int and is_number and value % 1 == 0:
            return int(value)
        raise TypeError(self._refusal(value))

    def parse(self, text: str) -> Any:
        """The value that typed text means."""
        word = text.strip()
        if self.choices:
            for fold in (str, str.casefold):
                for choice in self.choices:
                    if fold(word) == fold(as_text(choice)):
                        return choice
        if self.optional and (not text if self.kind is str else word.lower() in ("", "auto", "none")):
            return None
        if self.kind is str:
            return text
        with contextlib.suppress(ValueError, TypeError, KeyError, SyntaxError, ArithmeticError):
            return self.check(self._read(word))
        raise ValueError(self._refusal(text))

    def _read(self, word: str) -> Any:
        if not word:
            raise ValueError
        if self.kind is bool:
            return FLAG_WORDS[word.lower()]
        if self.kind is Path:
            return word
        if self.kind in (int, float):
            return read_number(word, whole=self.kind is int)
        if _GROUPED_NUMBER.fullmatch(word) and not self.nesting:  # Python would read 1,000 as the tuple (1, 0)
            return read_number(word, whole="." not in word)
        try:
            return ast.literal_eval(word)
        except (ValueError, SyntaxError):
            if isinstance(self.default, list | tuple | dict):
                raise
            return word

    def _refusal(self, value: Any) -> str:
        return f"{self.name} must be {self.wanted}, not {reprlib.repr(value)}"


def read_number(word: str, whole: bool) -> float:
    if word.lower().startswith("0x"):
        return int(word, 16)
    # Where a fraction would fit, 1,500 might be one and a half.
    if _GROUPED_NUMBER.fullmatch(word) and (whole or word.count(",") > 1 or "." in word):
        word = word.replace(",", "")
    exact = decimal.Decimal(word)  # so that 1e6 is a whole number, and a 64-bit seed keeps its last digits
    if exact.is_nan() or (exact.is_finite() and not whole and math.isinf(float(exact))):
        raise ValueError
    is_whole = exact.is_finite() and exact.adjusted() < 400 and exact == exact.to_integral_value()
    return int(exact) if whole and is_whole else float(exact)


def as_text(value: Any) -> str:
    """What a user would type for a value."""
    if isinstance(value, enum.Enum):
        return value.name
    return "" if value is REQUIRED else str(value)


def has_literal(value: Any) -> bool:
    """Whether typing the value's repr gives the value."""
    if not isinstance(value, int | float | complex | str | bytes | list | tuple | dict | set | None):
        return False
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return False


def nesting_of(value: Any) -> int:
    """0 for a number, 1 for a tuple or list of numbers, and so on."""
    if isinstance(value, list | tuple):
        return 1 + max(map(nesting_of, value), default=0)
    return getattr(value, "ndim", 0)


class Signature:
    """All of an experiment's parameters, by name."""

    def __init__(self, function: Experiment) -> None:
        check_experiment(function)
        self.name = name_of(function)
        declared = inspect.signature(function).parameters.values()
        if positional := [each.name for each in declared if each.kind is each.POSITIONAL_ONLY]:
            raise TypeError(f"an experiment's parameters are passed by name, so {positional[0]} cannot come before a /")
        namespace = getattr(inspect.unwrap(underlying(function)), "__globals__", {})
        named = [each for each in declared if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.parameters = {each.name: _describe(each, namespace) for each in named}
        self._takes_any_name = any(each.kind is each.VAR_KEYWORD for each in declared)

    def __getitem__(self, name: str) -> Parameter:
        if name in self.parameters:
            return self.parameters[name]
        if self._takes_any_name and isinstance(name, str):
            return Parameter(name)
        choices = f"choose from {', '.join(self.parameters)}" if self.parameters else "it takes none"
        raise ValueError(f"{self.name} has no parameter {name!r}; {choices}")

    def check(self, params: Params | None) -> dict[str, Any]:
        if params is not None and not isinstance(params, Mapping):
            raise TypeError(f"params must be a dict of names and values, not {reprlib.repr(params)}")
        return {name: self[name].check(value) for name, value in (params or {}).items()}

    def complete(self, params: Params | None) -> dict[str, Any]:
        """The checked values with the defaults filled in, in the signature's order."""
        values = {name: each.default for name, each in self.parameters.items()} | self.check(params)
        if missing := [name for name, value in values.items() if value is REQUIRED]:
            raise TypeError(f"{self.name} needs a value for {', '.join(missing)}")
        return values


def _describe(declared: inspect.Parameter, namespace: dict[str, Any]) -> Parameter:
    default = declared.default
    alternatives, notes = _unpack(_evaluate(declared.annotation, namespace))
    optional = default is None or types.NoneType in alternatives
    alternatives = [each for each in alternatives if each not in (types.NoneType, Device)]
    annotated = bool(alternatives)
    if not annotated and default is not None and default is not REQUIRED:
        alternatives = [type(default)]
    kinds = {_kind(each) for each in alternatives}
    kind = kinds.pop() if len(kinds) == 1 else _WIDER_KIND.get(frozenset(kinds), object)
    choices = [choice for each in alternatives for choice in _choices(each)]
    others = [each for each in alternatives if not _choices(each)]
    is_a_list = bool(choices) and all(map(_cannot_be_typed, others))
    parameter = Parameter(
        declared.name,
        default,
        kind,
        annotated,
        optional,
        choices=tuple(choices) if is_a_list else (),
        other_classes=tuple(others) if is_a_list else (),
        range=next((note for note in notes if isinstance(note, Range)), None),
        help=next((note for note in notes if isinstance(note, str)), ""),
        nesting=_nesting(alternatives, default),
        item_kind=_item_kind(alternatives),
    )
    with contextlib.suppress(TypeError, ValueError):  # `rate: float = 1` and rate=1.0 are the same run
        return dataclasses.replace(parameter, default=parameter.check(default))
    return parameter


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):  # a name imported only for type checkers, or prose
        return REQUIRED


def _unpack(annotation: Any) -> tuple[list[Any], list[Any]]:
    """The members of a union, and whatever `Annotated` adds at any depth."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        alternatives, notes = _unpack(arguments[0])
        return alternatives, [*notes, *arguments[1:]]
    if origin in (typing.Union, types.UnionType):
        parts = [_unpack(each) for each in arguments]
        return [each for part in parts for each in part[0]], [note for part in parts for note in part[1]]
    return [] if annotation is REQUIRED else [annotation], []


def _kind(annotation: Any) -> type:
    base = typing.get_origin(annotation) or annotation
    if base in (bool, int, float, str):
        return base
    return Path if isinstance(base, type) and issubclass(base, PurePath | os.PathLike) else object


def _nesting(alternatives: list[Any], default: Any) -> int:
    """Zero unless every alternative is a sequence."""

    def declared(annotation: Any) -> int:
        if (typing.get_origin(annotation) or annotation) not in (tuple, list, Sequence):
            return 0
        return 1 + max(map(declared, typing.get_args(annotation)), default=0)

    least = min(map(declared, alternatives), default=0)
    return max(least, nesting_of(default)) if least else 0


def _item_kind(alternatives: list[Any]) -> type | None:
    items = {item for each in alternatives for item in typing.get_args(each) if item in (int, float)}
    return float if float in items else int if items else None


def _cannot_be_typed(annotation: Any) -> bool:
    return isinstance(annotation, type) and _kind(annotation) is object and annotation not in (Any, list, tuple, dict)


def _choices(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return tuple(annotation) if isinstance(annotation, enum.EnumType) else ()
