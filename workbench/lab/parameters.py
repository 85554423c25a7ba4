"""An experiment's parameters, read from its signature: what each accepts, from Python and as typed text."""

import ast
import contextlib
import decimal
import enum
import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from workbench.device import Device
from workbench.lab.definition import Experiment, check_experiment, name_of, underlying

REQUIRED = inspect.Parameter.empty

_FLAG_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Range:
    """Makes a number a slider: `rate: Annotated[float, Range(0, 1)]`. Values beyond its ends are still accepted."""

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
        if self.choices:
            for choice in self.choices:
                if value == choice or (isinstance(choice, enum.Enum) and value == choice.name):
                    return choice
            raise ValueError(self._refusal(value))
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if self.kind is float and is_number:
            return float(value)
        if self.kind is Path and isinstance(value, str | os.PathLike):
            return Path(value).expanduser()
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
            return _FLAG_WORDS[word.lower()]
        if self.kind is Path:
            return word
        if self.kind in (int, float):
            return _read_number(word, whole=self.kind is int)
        try:
            return ast.literal_eval(word)
        except (ValueError, SyntaxError):
            if isinstance(self.default, list | tuple | dict):
                raise
            return word

    def _refusal(self, value: Any) -> str:
        return f"{self.name} must be {self.wanted}, not {reprlib.repr(value)}"


def _read_number(word: str, whole: bool) -> float:
    if word.lower().startswith("0x"):
        return int(word, 16)
    exact = decimal.Decimal(word)  # so that 1e6 is a whole number, and a 64-bit seed keeps its last digits
    if exact.is_nan():
        raise ValueError
    is_whole = exact.is_finite() and exact.adjusted() < 400 and exact == exact.to_integral_value()
    return int(exact) if whole and is_whole else float(exact)


def as_text(value: Any) -> str:
    """What a user would type for a value."""
    if isinstance(value, enum.Enum):
        return value.name
    return "" if value is REQUIRED else str(value)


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

    def check(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
        if params is not None and not isinstance(params, Mapping):
            raise TypeError(f"params must be a dict of names and values, not {reprlib.repr(params)}")
        return {name: self[name].check(value) for name, value in (params or {}).items()}

    def complete(self, params: Mapping[str, Any] | None) -> dict[str, Any]:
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
    kind = (
        float if kinds == {int, float} else Path if kinds == {str, Path} else kinds.pop() if len(kinds) == 1 else object
    )
    choices = [_choices(each) for each in alternatives]
    parameter = Parameter(
        declared.name,
        default,
        kind,
        annotated,
        optional,
        choices=sum(choices, ()) if all(choices) else (),
        range=next((note for note in notes if isinstance(note, Range)), None),
        help=next((note for note in notes if isinstance(note, str)), ""),
    )
    with contextlib.suppress(TypeError, ValueError):  # `rate: float = 1` and rate=1.0 are the same run
        object.__setattr__(parameter, "default", parameter.check(default))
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


def _choices(annotation: Any) -> tuple[Any, ...]:
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return tuple(annotation) if isinstance(annotation, enum.EnumType) else ()
