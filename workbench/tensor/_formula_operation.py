"""What the operations that `elementwise` and `rowwise` make have in common: their call, and its parameters."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from workbench import _checks
from workbench._checks import describe
from workbench._tracebacks import drop_our_frames
from workbench.tensor._dtypes import Array, Stream

Function = Callable[..., Any]

_KEYWORDS = "out", "stream"


class FormulaOperation:
    _forward: Function  # set by `_current`

    def __init__(self, formula: Function) -> None:
        self.formula, self.name = formula, formula.__name__.strip("<>")
        functools.update_wrapper(self, formula, ("__module__", "__name__", "__qualname__", "__doc__"), ())  # type: ignore[arg-type]
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(formula).parameters.values()]
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _KEYWORDS]
        self.__signature__ = inspect.Signature([*parameters, *keywords])

    def __call__(self, /, *arguments: Any, out: Array = None, stream: Stream = None, **named: Any) -> Array:
        try:
            formula = self._current()
            if named or len(arguments) != len(formula.names):
                arguments = formula.bind(arguments, named)
            return self._forward(*arguments, out=out, stream=stream)
        except Exception as error:
            drop_our_frames(error)
            raise

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}{self.__signature__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """One that a module defines travels by name. A notebook's goes by value, without what has been compiled."""
        home = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        return self.name if getattr(home, self.name, None) is self else (type(self), self._by_value())

    def _current(self) -> "Parameters":
        """The formula as it is now, which is made anew after an edit."""
        raise NotImplementedError

    def _by_value(self) -> tuple[Any, ...]:
        """The arguments that make an equal operation."""
        raise NotImplementedError


class Parameters:
    def __init__(self, name: str, function: Any) -> None:
        self.name, self._signature = name, inspect.signature(function)
        self.names = tuple(self._signature.parameters)
        self.defaults = function.__defaults__ or ()
        self.required = len(self.names) - len(self.defaults)

    def bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter, in order."""
        if not named and self.required <= len(arguments) <= len(self.names):
            return arguments + self.defaults[len(arguments) - self.required :]
        try:
            bound = self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(self.names)}): {error}") from None
        bound.apply_defaults()
        return bound.args


def plain_function(maker: str, role: str, value: Any) -> Any:
    function = value.formula if isinstance(value, FormulaOperation) else getattr(value, "py_func", value)
    if not isinstance(function, FunctionType):
        raise TypeError(f"{maker}: the {role} must be a Python function or a lambda, got {describe(value)}")
    return function


def checked_formula(maker: str, formula: Any, reserved: Sequence[str] = (), allows_none: bool = False) -> Any:
    function, taken = plain_function(maker, "formula", formula), (*reserved, *_KEYWORDS)
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].default is not inspect.Parameter.empty:
        raise TypeError(f"{maker}: {function.__name__} needs at least one parameter with no default")
    for each in parameters:
        if each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) or each.name in taken:
            rule = f"must be positional and not named {' or '.join(taken)}"
            raise TypeError(f"{maker}: the parameters of {function.__name__} {rule}, got '{each}'")
        if each.default is not each.empty and not (
            allows_none and (each.default is None or type(each.default) is bool)
        ):
            _checks.real(f"{maker}: the default of {each.name}", each.default)
    return function
