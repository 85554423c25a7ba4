"""Declaring operators. Whatever is wrong with a declaration is found here, before the runtime sees it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from workbench import _checks
from workbench.operators import _types

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_LAST_VERSION = 1000  # the runtime gives every custom domain the versions 1 to 1,000
_MAX_ARITY = 2**31 - 1


@dataclass(frozen=True)
class Argument:
    """One declared input or output. A `dtype` of None admits any type."""

    dtype: np.dtype | None
    presence: Literal["required", "optional", "variadic"] = "required"
    at_least: int = 1
    same_type: bool = True
    is_on_host: bool = False

    def __repr__(self) -> str:
        name = "any" if self.dtype is None else self.dtype.name
        name = f"on_host({name})" if self.is_on_host else name
        return name if self.presence == "required" else f"{self.presence}({name})"


@dataclass(frozen=True, eq=False)
class Declaration:
    """One overload: a signature on one provider, and the function that creates its nodes."""

    domain: str
    name: str
    provider: str
    versions: tuple[int, int]
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    copy: bool
    create: Callable[..., Any]

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(repr, each)) for each in (self.inputs, self.outputs))
        return f"{self.domain}.{self.name}({inputs}) -> ({outputs}) on {self.provider}"


class Operator:
    """What `operator` makes of a function, for `register`. It holds one declaration or several overloads."""

    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self._declarations = tuple(declarations)
        self.__doc__ = declarations[0].create.__doc__

    def __repr__(self) -> str:
        return f"<operator {'; '.join(map(str, self._declarations))}>"


def operator(
    domain: str,
    name: str,
    *,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    provider: str | Sequence[str] = "cpu",
    versions: tuple[int, int | None] = (1, None),
    copy: bool = False,
) -> Callable[[Callable[..., Any] | Operator], Operator]:
    """Declare the decorated `create(node)`, which returns `compute(context)`, as an ONNX operator.

    Stack the decorator to give one function several overloads.

    Args:
        domain: Your own domain, such as "my.domain".
        name: The operator's name in a model.
        inputs: A NumPy type or "any" for each input, bare or inside `optional`, `variadic` or `on_host`.
        outputs: The same for each output.
        provider: "cpu", "cuda" or a list of both.
        versions: The first and last versions of the domain that have this operator.
        copy: Whether compute works on private arrays, which it may keep.

    >>> @operators.operator("my.domain", "Negate", inputs=[np.float32], outputs=[np.float32])
    ... def negate(node):
    ...     def compute(context):
    ...         x = context.input(0)
    ...         np.negative(x, out=context.output(0, x.shape))
    ...     return compute
    >>> negate
    <operator my.domain.Negate(float32) -> (float32) on cpu>
    """
    for argument, text in (("domain", domain), ("name", name)):
        _check_name(argument, text)
    if domain == "ai.onnx":
        raise ValueError('domain must be your own, like "my.domain", not ONNX\'s "ai.onnx"')
    copy = _checks.flag("copy", copy)
    signature = _arguments("inputs", inputs), _arguments("outputs", outputs)
    _check_outputs(*signature)
    providers, span = _providers(provider), _versions(versions)

    def declare(function: Callable[..., Any] | Operator) -> Operator:
        declarations = list(function._declarations) if isinstance(function, Operator) else []
        create = declarations[0].create if declarations else function
        if not callable(create):
            raise TypeError(f"operator decorates a function that takes a node, got {function!r}")
        for each in providers:
            declaration = Declaration(domain, name, each, span, *signature, copy, create)
            check_overload(declaration, declarations)
            declarations.append(declaration)
        return Operator(declarations)

    return declare


def optional(dtype: Any) -> Argument:
    """An input or output that a node may omit. `dtype` is its element type."""
    return dataclasses.replace(_required(dtype), presence="optional")


def variadic(dtype: Any, *, at_least: int = 1, same_type: bool = True) -> Argument:
    """The last input or output, repeated.

    Args:
        dtype: The element type, or "any".
        at_least: The fewest times that a node may list it.
        same_type: With "any", False lets the types differ.
    """
    at_least = _checks.integer("at_least", at_least, 0, _MAX_ARITY)
    argument = _required(dtype)
    if argument.is_on_host:
        raise ValueError("a variadic input cannot be on_host: the runtime would bring only its first value there")
    return Argument(argument.dtype, "variadic", at_least, bool(same_type))


def on_host(dtype: Any) -> Argument:
    """An input that arrives as a NumPy array even on the CUDA provider, such as a shape or a count."""
    argument = _argument("dtype", dtype)
    if argument.presence == "variadic":
        return variadic(dataclasses.replace(argument, presence="required", is_on_host=True))
    return dataclasses.replace(argument, is_on_host=True)


def check_overload(new: Declaration, others: Sequence[Declaration]) -> None:
    """The runtime makes one schema of all declarations with a name, and picks among them by provider and input type."""
    for old in others:
        if (old.domain, old.name) != (new.domain, new.name):
            continue
        if _outline(old) != _outline(new):
            raise ValueError(f"{new} cannot overload {old}: overloads may differ only in element types and provider")
        if old.versions != new.versions:
            raise ValueError(
                f"{new} has versions {new.versions} and {old} has {old.versions}, but the runtime would run the first "
                "whatever version a model asks for. Give them different names, or register them on separate options"
            )
        pairs = zip(old.inputs, new.inputs, strict=True)
        if old.provider == new.provider and all(
            a.dtype is None or b.dtype is None or a.dtype == b.dtype for a, b in pairs
        ):
            raise ValueError(
                f"{new} takes the same inputs as {old}, which is already there. "
                "To replace an operator, register the new one on new SessionOptions"
            )


def _outline(declaration: Declaration) -> list[list[tuple[str, int, bool]]]:
    sides = declaration.inputs, declaration.outputs
    return [[(each.presence, each.at_least, each.same_type) for each in side] for side in sides]


def _check_name(argument: str, text: Any) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{argument} must be a string, got {text!r}")
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError(f"{argument} must be printable text with no space at either end, got {text!r}")


def _argument(what: str, value: Any) -> Argument:
    if isinstance(value, Argument):
        return value
    if isinstance(value, str) and value == "any":
        return Argument(None)
    return Argument(_types.as_dtype(value, what, alternative=' or "any"'))


def _required(dtype: Any) -> Argument:
    argument = _argument("dtype", dtype)
    if argument.presence != "required":
        raise ValueError(f"dtype is already {argument!r}; an argument is optional or variadic, and only once")
    return argument


def _arguments(side: str, values: Any) -> tuple[Argument, ...]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{side} must be a list of element types, like [np.float32], got {values!r}")
    arguments = tuple(_argument(f"{side}[{index}]", value) for index, value in enumerate(values))
    for index, each in enumerate(arguments[:-1]):
        if each.presence == "variadic":
            raise ValueError(f"{side}[{index}] is variadic, which only the last may be")
    return arguments


def _check_outputs(inputs: tuple[Argument, ...], outputs: tuple[Argument, ...]) -> None:
    if not outputs:
        raise ValueError("outputs must have at least one element type, got none")
    untyped_inputs = sum(each.dtype is None for each in inputs)
    for index, each in enumerate(outputs):
        if each.is_on_host:
            raise ValueError(f"outputs[{index}] is on_host, which only an input can be")
        if each.dtype is None and untyped_inputs != 1:
            raise ValueError(
                f'outputs[{index}] is "any", so exactly one input must be "any" to give it a type; {untyped_inputs} are'
            )


def _providers(provider: Any) -> list[str]:
    short_names = {spelling: short for short, full in PROVIDERS.items() for spelling in (short, full.lower())}
    given = provider if isinstance(provider, list | tuple) else [provider]
    if not given or not all(isinstance(each, str) and each.lower() in short_names for each in given):
        raise ValueError(f'provider must be "cpu", "cuda" or a list of both, got {provider!r}')
    return list(dict.fromkeys(short_names[each.lower()] for each in given))


def _versions(versions: Any) -> tuple[int, int]:
    if isinstance(versions, list | tuple) and len(versions) == 2:
        first, last = versions[0], _LAST_VERSION if versions[1] is None else versions[1]
        if _checks.is_integer(first) and _checks.is_integer(last) and 1 <= first <= last <= _LAST_VERSION:
            return int(first), int(last)
    raise ValueError(
        f"versions must be (first, last) or (first, None), with 1 <= first <= last <= {_LAST_VERSION}; got {versions!r}"
    )
