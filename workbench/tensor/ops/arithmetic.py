"""Addition, multiplication and scaling."""

from workbench.tensor._dtypes import Array, DTypeLike
from workbench.tensor._elementwise.mapping import Mapping
from workbench.tensor.formulas import elementwise
from workbench.tensor.operation import Operation


@elementwise
def add(a: float, b: float) -> float:
    """a + b, for two arrays of one shape and type, or an array and a number. `out` may be a or b.

    The gradient of the sum goes to both unchanged.
    """
    return a + b


@elementwise
def multiply(a: float, b: float) -> float:
    """a * b, for two arrays of one shape and type, or an array and a number. `out` may be a or b."""
    return a * b


@elementwise
def scale(x: float, factor: float) -> float:
    """x * factor, for an array of any shape and a number, which is taken in float32. `out` may be x."""
    return x * factor


_cast = Mapping("cast", lambda on_gpu: lambda elements, numbers: elements, inputs=1, outputs=1, numbers=0)
_fill = Mapping("fill", lambda on_gpu: lambda elements, numbers: numbers, inputs=1, outputs=1, numbers=1)


def ones(op: Operation, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    made = op.empty(shape, dtype)
    _fill.run(op, [made], [made], [1.0])
    return made


def cast(x: Array, dtype: DTypeLike) -> Array:
    """A float array as a new one of another float type."""
    with Operation("array", x) as op:
        x = op.input("data", x)
        y = op.empty(x.shape, dtype)
        _cast.run(op, [x], [y])
        return y
