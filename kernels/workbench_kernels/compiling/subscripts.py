"""Finding the subscripts in Numba's IR, testing them in LLVM's, and naming a bad one, for a GPU and the CPU alike.

`lower` is Numba's object that turns one function into LLVM IR, statement by statement.
"""

import linecache
import operator
import re
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

FRACTIONAL_POWER = "an integer to a negative power is a fraction; make the base a float, as in 2.0 ** -n"
_I64 = ir.IntType(64)
_FAR_BEYOND = 2**63 - 1
POWERS = operator.pow, operator.ipow, pow, np.power


class Subscript(NamedTuple):
    """`variable[index]`. Where `index` is None, `constant` stands for it."""

    variable: Any
    index: Any
    constant: Any
    is_written: bool


class Bound(NamedTuple):
    """The test of one integer in a subscript, as LLVM's values."""

    is_outside: Any
    index: Any
    length: Any
    axis: int  # -1 for a flat array
    offset: Any  # in bytes, or None for `array.flat`


def subscript_in(statement: Any) -> Subscript | None:
    kind = type(statement).__name__
    if kind in ("SetItem", "StaticSetItem"):
        index = statement.index if kind == "SetItem" else statement.index_var
        return Subscript(statement.target, index, statement.index, True)
    if (operation := _operation(statement)) in ("getitem", "static_getitem"):
        value = statement.value
        return Subscript(value.value, value.index if operation == "getitem" else value.index_var, value.index, False)
    return None


def callee_in(lower: Any, statement: Any) -> Any:
    """Numba's type of what the statement calls, if it is a call."""
    return lower.typeof(statement.value.func.name) if _operation(statement) == "call" else None


def _operation(statement: Any) -> str | None:
    return getattr(statement.value, "op", None) if type(statement).__name__ == "Assign" else None


def loop_ends(lower: Any) -> set[int]:
    """The ids of some jumps. However the blocks are numbered, every loop has one that goes to no higher number."""
    ends = {label: block.terminator for label, block in lower.blocks.items()}
    return {id(end) for label, end in ends.items() if any(target <= label for target in end.get_targets())}


def is_fractional_power(lower: Any, statement: Any) -> Any:
    """For a power of integers, the test of whether its exponent is negative. Numba would give 0, and NumPy raises."""
    if _operation(statement) in ("binop", "inplace_binop") and statement.value.fn in POWERS:
        name = statement.value.rhs.name
    elif getattr(callee_in(lower, statement), "typing_key", None) in POWERS and len(statement.value.args) == 2:
        name = statement.value.args[1].name
    else:
        return None
    result = lower.fndesc.calltypes[statement.value].return_type
    if not isinstance(result, types.Integer) or not getattr(kind := lower.typeof(name), "signed", False):
        return None
    exponent = lower.context.cast(lower.builder, lower.loadvar(name), kind, types.int64)
    return lower.builder.icmp_signed("<", exponent, _I64(0))


def bounds(lower: Any, subscript: Subscript) -> list[Bound]:
    """There are none for a slice, or for anything but an array. Numba itself tests an index into a tuple or a list."""
    builder, context, array_type = lower.builder, lower.context, lower.typeof(subscript.variable.name)
    if not isinstance(array_type, types.Buffer | types.NumpyFlatType):
        return []
    indices = [each for each in _indices(lower, subscript) if each[0] is not types.none]
    if getattr(array_type, "checks_own_indices", False):  # when it is read at one element
        is_integer = [isinstance(kind, types.Integer) for kind, _ in _indices(lower, subscript)]
        if is_integer == [True] * array_type.ndim:
            return []
    value = lower.loadvar(subscript.variable.name)
    if isinstance(array_type, types.NumpyFlatType):
        length = context.get_function(len, types.intp(array_type))(builder, [value])
        bound = _bound(lower, *indices[0], length, -1, None)
        # Numba does not count a negative one from the end here, and would read before the array.
        return [bound._replace(is_outside=builder.icmp_unsigned(">=", bound.index, length))]
    array, found = context.make_array(array_type)(context, builder, value), []
    for axis, (kind, index) in enumerate(indices):
        if isinstance(kind, types.Integer):
            if any(earlier is types.ellipsis for earlier, _ in indices[:axis]):
                axis += array_type.ndim - len(indices)
            length, stride = (builder.extract_value(each, axis) for each in (array.shape, array.strides))
            found.append(_bound(lower, kind, index, length, axis if array_type.ndim > 1 else -1, stride))
    return found


def _indices(lower: Any, subscript: Subscript) -> list[tuple[Any, Any]]:
    """The type and the value of each."""
    if subscript.index is None:
        items = subscript.constant if isinstance(subscript.constant, tuple) else (subscript.constant,)
        return [(types.int64, _I64(each)) if isinstance(each, int) else (types.Any, None) for each in items]
    kind, value = lower.typeof(subscript.index.name), lower.loadvar(subscript.index.name)
    if not isinstance(kind, types.BaseTuple):
        return [(kind, value)]
    return [(each, lower.builder.extract_value(value, i)) for i, each in enumerate(kind)]


def _bound(lower: Any, kind: Any, index: Any, length: Any, axis: int, stride: Any) -> Bound:
    builder = lower.builder
    index = wrapped = lower.context.cast(builder, index, kind, types.int64)
    if kind.signed:  # a negative one counts from the end
        wrapped = builder.select(builder.icmp_signed("<", index, _I64(0)), builder.add(index, length), index)
    else:  # so that a huge one is not taken for a negative one when it is reported
        index = builder.select(builder.icmp_signed("<", index, _I64(0)), _I64(_FAR_BEYOND), index)
    offset = None if stride is None else builder.mul(wrapped, stride)
    return Bound(builder.icmp_unsigned(">=", wrapped, length), index, length, axis, offset)


def name_of(lower: Any, variable: Any) -> str:
    """What the source calls this variable. Numba adds a prefix when it inlines, and numbers each assignment."""
    if variable is None:
        return "an array"
    definitions = lower.func_ir._definitions.get(variable.name, [])
    name = re.sub(r"^.*_v\d+_|\.\d+$", "", variable.name)
    if name.isidentifier() and not re.match(r"_?v(\d|phi)", name):
        return name
    definition: Any = definitions[0] if definitions else None
    if getattr(definition, "op", None) == "getattr":
        return f"{name_of(lower, definition.value)}.{definition.attr}"
    if getattr(definition, "op", None) in ("getitem", "static_getitem"):
        return f"{name_of(lower, definition.value)}[...]"
    if type(definition).__name__ == "Var":
        return name_of(lower, definition)
    return str(definition.name) if definition and type(definition).__name__ in ("Global", "FreeVar") else "an array"


def out_of_bounds(name: str, index: int, length: int, axis: int) -> str:
    extent = f"which has {length} elements" if axis < 0 else f"whose axis {axis} has length {length}"
    return f"index {index} is out of bounds for {name}, {extent}"


def quote(path: str, line: int) -> str:
    """A line with its place. A notebook cell's file name would mean nothing to its user."""
    place = "In a cell" if re.search(r"ipykernel_\d+|<ipython-input", path) else f'File "{path}"'
    return f"{place}, line {line}: {linecache.getline(path, line).strip()}".removesuffix(": ")
