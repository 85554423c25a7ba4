"""A kernel's annotations, read into a flat list of parameters. Tuples and records contribute one for each field."""

import collections
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import ml_dtypes
import numpy as np

from workbench._checks import describe
from workbench.launch.tensor_maps import Tiling
from workbench_kernels import params
from workbench_kernels.params import Aligned, Kind, Rank, Strided, TensorMap

WRITTEN = (Kind.OUT, Kind.INOUT, Kind.ATOMIC)
ARRAYS = (Kind.IN, *WRITTEN)
_SHARED_ALIGNMENTS = [2**power for power in range(11)]
_PYTHON_TYPES = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}


@dataclass(frozen=True, eq=False)
class Parameter:
    kernel: str
    name: str
    kind: Kind
    dtype: Any  # a NumPy dtype, a TypeVar, or None for a constant of any type
    python_type: type | None = None
    rank: int | None = None
    strided: bool = False
    optional: bool = False
    alignment: int = 1  # of a shared array, in bytes, where that is more than its element's
    is_tensor_map: bool = False
    tiling: Tiling | None = None  # a tensor map's, once its argument is known

    @property
    def is_like_literal(self) -> bool:
        """Whether this is a constant with no NumPy type, such as Const[float]."""
        return self.kind is Kind.CONST and (self.dtype is None or self.python_type is not None)

    def refuse(self, error: type[Exception], expected: str, got: str) -> Exception:
        return error(f"{self.kernel}: parameter '{self.name}' expects {expected}, got {got}")


@dataclass(frozen=True)
class Group:
    """A tuple, or a named tuple when `named` is its class."""

    name: str
    fields: tuple["Group | Parameter", ...]
    named: Any = None


class Signature:
    def __init__(self, kernel: str, annotations: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self.fields = tuple(_read(kernel, name, annotation) for name, annotation in annotations.items())
        self.parameters = tuple(_leaves(self.fields))
        self._groups = tuple(_groups(self.fields, 0))
        bound = {each.dtype for each in self.parameters if each.kind in ARRAYS and isinstance(each.dtype, TypeVar)}
        for each in self.parameters:
            if isinstance(each.dtype, TypeVar) and each.dtype not in bound:
                raise TypeError(f"{kernel}: parameter '{each.name}' has type {each.dtype}, which no array shares")

    @classmethod
    def of(cls, function: Callable[..., None]) -> "Signature":
        name = function.__name__
        try:
            hints = typing.get_type_hints(function, include_extras=True)
        except NameError as error:
            raise TypeError(f"{name}: an annotation cannot be evaluated: {error}") from None
        parameters = inspect.signature(function).parameters
        for each in parameters.values():
            if each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) or each.default is not each.empty:
                raise TypeError(f"{name}: parameter '{each.name}' must be positional, with no default")
            if each.name not in hints:
                raise TypeError(f"{name}: parameter '{each.name}' needs an annotation, such as In[np.float32] or int")
        return cls(name, {each: hints[each] for each in parameters})

    def flatten(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if len(arguments) != len(self.fields):
            names = ", ".join(field.name for field in self.fields)
            raise TypeError(f"{self.kernel} takes {len(self.fields)} arguments ({names}), got {len(arguments)}")
        if not self._groups:
            return arguments
        flat = list(arguments)
        for position, size, kind in self._groups:
            value = flat[position]
            if (type(value) is not kind and type(value) is not tuple) or len(value) != size:
                return list(self._flatten(self.fields, arguments))  # a record or a list, or else an error
            flat[position : position + 1] = value
        return flat

    def _flatten(self, fields: Sequence[Group | Parameter], values: Any) -> Iterator[Any]:
        for field, value in zip(fields, values, strict=True):
            if isinstance(field, Parameter):
                yield value
                continue
            expected = f"{self.kernel}: parameter '{field.name}' expects a tuple of {len(field.fields)}"
            is_record = isinstance(value, np.void) and value.dtype.names is not None
            if not (is_record or isinstance(value, tuple | list)) or len(value) != len(field.fields):
                raise TypeError(f"{expected}, got {describe(value)}")
            names = value.dtype.names if is_record else getattr(value, "_fields", None)
            if names and field.named and tuple(names) != field.named._fields:
                raise TypeError(f"{expected} with fields {field.named._fields}, got fields {names}")
            yield from self._flatten(field.fields, list(value))

    def rebuild(self, values: Sequence[Any], make: Callable[[Group, list[Any]], Any] | None = None) -> list[Any]:
        """The inverse of `flatten`."""
        remaining = iter(values)

        def build(field: Group | Parameter) -> Any:
            if isinstance(field, Parameter):
                return next(remaining)
            items = [build(each) for each in field.fields]
            return make(field, items) if make else field.named(*items) if field.named else tuple(items)

        return [build(field) for field in self.fields]


def _leaves(fields: Sequence[Group | Parameter]) -> Iterator[Parameter]:
    for field in fields:
        yield from [field] if isinstance(field, Parameter) else _leaves(field.fields)


def _groups(fields: Sequence[Group | Parameter], position: int) -> Iterator[tuple[int, int, Any]]:
    """Where each group lies once those before it have been flattened, its size, and its class."""
    for field in fields:
        if isinstance(field, Group):
            yield position, len(field.fields), field.named
            yield from _groups(field.fields, position)
        position += len(list(_leaves([field])))


def _read(kernel: str, name: str, annotation: Any, kind: Kind = Kind.VALUE) -> Group | Parameter:
    marks: list[Any] = []
    optional = False
    while True:
        origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            annotation, marks = parts[0], [*marks, *parts[1:]]
        elif origin in (typing.Union, types.UnionType) and len(parts) == 2 and type(None) in parts:
            annotation, optional = next(part for part in parts if part is not type(None)), True
        else:
            break
    kind = next((mark for mark in marks if isinstance(mark, Kind)), kind)
    if optional and kind not in (*ARRAYS, Kind.CONST):
        raise TypeError(f"{kernel}: parameter '{name}' cannot be None; only arrays and constants can")
    if kind in (*ARRAYS, Kind.SHARED):
        return _read_array(kernel, name, kind, parts[0], marks, optional)
    if origin is tuple and Ellipsis not in parts:
        return Group(name, tuple(_read(kernel, f"{name}[{i}]", part, kind) for i, part in enumerate(parts)))
    if fields := _record_fields(annotation):
        named = annotation if isinstance(annotation, type) else collections.namedtuple("Record", list(fields))
        return Group(name, tuple(_read(kernel, f"{name}.{key}", each, kind) for key, each in fields.items()), named)
    is_scalar = isinstance(annotation, np.dtype) or (
        isinstance(annotation, type) and issubclass(annotation, (np.generic, *_PYTHON_TYPES))
    )
    if kind is Kind.CONST and not is_scalar:
        return Parameter(kernel, name, kind, None, optional=optional)
    python_type = annotation if isinstance(annotation, type) and annotation in _PYTHON_TYPES else None
    return Parameter(kernel, name, kind, _dtype(kernel, name, annotation), python_type, optional=optional)


def _read_array(kernel: str, name: str, kind: Kind, element: Any, marks: list[Any], optional: bool) -> Parameter:
    is_tensor_map = kind in ARRAYS and TensorMap in (element, typing.get_origin(element))
    if is_tensor_map:
        (element,) = typing.get_args(element) or (params.T,)
    alignments = [mark.bytes for mark in marks if isinstance(mark, Aligned)]
    if alignments and (kind is not Kind.SHARED or alignments[-1] not in _SHARED_ALIGNMENTS):
        raise TypeError(f"{kernel}: parameter '{name}': Aligned is for Shared, and takes a power of two up to 1024")
    return Parameter(
        kernel,
        name,
        kind,
        _dtype(kernel, name, element),
        rank=next((mark.axes for mark in marks if isinstance(mark, Rank)), None),
        strided=is_tensor_map or any(mark is Strided or isinstance(mark, Strided) for mark in marks),
        optional=optional,
        alignment=alignments[-1] if alignments else 1,
        is_tensor_map=is_tensor_map,
    )


def _record_fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, np.dtype):
        return {name: annotation[name] for name in annotation.names or ()}
    if isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields"):
        return typing.get_type_hints(annotation, include_extras=True)
    return {}


def _dtype(kernel: str, name: str, annotation: Any) -> Any:
    if isinstance(annotation, TypeVar):
        return annotation
    try:
        dtype = np.dtype(_PYTHON_TYPES.get(annotation, annotation))
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if not is_supported(dtype):
        raise TypeError(
            f"{kernel}: parameter '{name}' is annotated {annotation!r}; use a NumPy number type, "
            "a tuple or record of them, or In, Out, InOut, Atomic, Shared or Const of one"
        )
    return dtype


def is_supported(dtype: np.dtype) -> bool:
    return dtype.isnative and (dtype.kind in "biufc" or dtype.type is ml_dtypes.bfloat16 or dtype.names is not None)
