"""Operations made from a formula for one element."""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, overload

from workbench import _checks
from workbench._checks import describe
from workbench._runtime.executors import current
from workbench._tracebacks import short_traceback
from workbench.tensor._calls import repeatable
from workbench.tensor._dtypes import Array, Stream
from workbench.tensor._elementwise.formula import Formula, for_dual_numbers
from workbench.tensor._elementwise.mapping import has_rows_of_packs
from workbench.tensor._formula_operation import FormulaOperation, checked_formula, plain_function
from workbench.tensor._rowwise import tracing
from workbench.tensor.operation import Operation

Function = Callable[..., Any]


class Elementwise(FormulaOperation):
    """An operation that applies a formula to each element of its arrays. `tensor.elementwise` makes one.

    It is called with the formula's own arguments and, like every operation, with `out=` and `stream=`.

    Attributes:
        name: The formula's name, which errors and profiles use.
        formula: The function for one element.
        derivative: The function that gives its partial derivatives, or None if they are derived.
    """

    @short_traceback
    def __init__(self, formula: Function, derivative: Function | None = None, boundscheck: bool = True) -> None:
        super().__init__(checked_formula("elementwise", formula))
        self.derivative = _checked_derivative(derivative, formula)
        self._boundscheck = _checks.flag("boundscheck", boundscheck)
        self._latest: tuple[Formula, Function, Function | None] | None = None

    def _apply(self, formula: Formula, *arguments: Any, out: Array, stream: Stream) -> Array:
        if any(isinstance(each, tracing.Traced) for each in arguments):  # inside a row formula
            return tracing.called(formula, arguments)
        with Operation(self.name, _first_array(arguments), stream) as op:
            arrays, scalars, is_array = _operands(op, formula, arguments)
            y = op.output("out", out, arrays[0].shape, arrays[0].dtype, may_be=arrays)
            formula.forward(is_array).run(op, arrays, [y], scalars)
            return op.result(y)

    @short_traceback
    def backward(self, dy: Array, /, *arguments: Any, out: Array = None, stream: Stream = None, **named: Any) -> Any:
        """The gradients of the arrays among the formula's arguments: one array, or a tuple if there are several.

        Args:
            dy: The gradient of the result, with its shape and type.
            arguments: Those of the forward call.
            out: An array for each gradient, as a tuple if there are several. Each may be one of the inputs.
            stream: The stream to queue the work on.
        """
        formula = self._current()
        return self._backward(dy, *formula.bind(arguments, named), out=out, stream=stream)

    def _apply_backward(self, formula: Formula, dy: Array, *arguments: Any, out: Array, stream: Stream) -> Any:
        with Operation(f"{self.name}_backward", _first_array(arguments), stream) as op:
            arrays, scalars, is_array = _operands(op, formula, arguments)
            shape, dtype = arrays[0].shape, arrays[0].dtype
            inputs = [op.input("dy", dy, (dtype,), shape, usable=has_rows_of_packs), *arrays]
            names = [f"d{name}" for name, each in zip(formula.names, is_array, strict=True) if each]
            given = {"out": out} if len(names) == 1 else dict(zip(names, op.outputs(out, *names), strict=True))
            gradients = [op.output(name, each, shape, dtype, may_be=inputs) for name, each in given.items()]
            formula.backward(is_array).run(op, inputs, gradients, scalars)
            return op.result(gradients[0]) if len(names) == 1 else tuple(map(op.result, gradients))

    @property
    def arrays(self) -> int:
        """How many of the formula's parameters have no default, and so may be arrays."""
        return self._current().required

    @property
    def digest(self) -> str:
        """A hash of the formula, its derivative and everything that they use. It changes with any edit to those."""
        return self._current().digest

    @property
    def on_gpu(self) -> Function:
        """The formula as a float32 function for a `@kernel` to call. After an edit it is a new function."""
        return self._current().scalar(True)

    @property
    def on_cpu(self) -> Function:
        """Like `on_gpu`, for a compiled CPU loop."""
        return self._current().scalar(False)

    @property
    def _for_duals(self) -> Function:
        """What a formula that calls this operation is differentiated through."""
        return for_dual_numbers(self.formula, self.derivative)  # type: ignore[no-any-return]

    def _current(self) -> Formula:
        latest = self._latest
        if not (latest and latest[1] is self.formula and latest[2] is self.derivative and latest[0].is_current()):
            latest = self._latest = self._renewed(latest[0] if latest else None), self.formula, self.derivative
        current.executor.depends_on(latest[0].is_current)
        return latest[0]

    def _renewed(self, old: Formula | None) -> Formula:
        functions = checked_formula("elementwise", self.formula), _checked_derivative(self.derivative, self.formula)
        found = Formula(self.name, *functions, self._boundscheck)
        if old and old.digest == found.digest:
            old.renew(found)
            return old
        self._forward = repeatable(functools.partial(self._apply, found))
        self._backward = repeatable(functools.partial(self._apply_backward, found))
        return found

    def _by_value(self) -> tuple[Any, ...]:
        return self.formula, self.derivative, self._boundscheck


@overload
def elementwise(
    formula: Function, /, *, derivative: Function | None = None, boundscheck: bool = True
) -> Elementwise: ...
@overload
def elementwise(
    *, derivative: Function | None = None, boundscheck: bool = True
) -> Callable[[Function], Elementwise]: ...
def elementwise(
    formula: Function | None = None, /, *, derivative: Function | None = None, boundscheck: bool = True
) -> Any:
    """Turn a formula for one element into an operation on arrays, compiled for the GPU and for the CPU.

    Args:
        formula: A function of numbers that returns a number. It may use `math`, `min`, `max`, `abs`, `if`, helper
            functions and other elementwise operations, and it is worked out in float32, literals included. In a call,
            each argument is an array or a number, and the arrays have one shape and type. A parameter with a default is
            always a number.
        derivative: A function of the same parameters, to use in place of the derived derivative. It returns the partial
            derivative for each parameter that has no default, as a tuple if there are several.
        boundscheck: Whether a bad index or endless recursion raises, and Ctrl-C ends a loop on the CPU.

    >>> @tensor.elementwise
    ... def relu2(x):
    ...     return max(x, 0) ** 2
    >>> x = tensor.array([-1.0, 3.0])
    >>> tensor.to_numpy(relu2(x)), tensor.to_numpy(relu2.backward(tensor.array([1.0, 1.0]), x))
    (array([0., 9.], dtype=float32), array([0., 6.], dtype=float32))
    """
    make = functools.partial(Elementwise, derivative=derivative, boundscheck=boundscheck)
    return make if formula is None else make(formula)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _first_array(arguments: Sequence[Any]) -> Any:
    return next((each for each in arguments if not _is_number(each)), arguments[0])


def _operands(
    op: Operation, formula: Formula, arguments: Sequence[Any]
) -> tuple[list[Any], list[float], tuple[bool, ...]]:
    """The checked arrays, the checked numbers, and which of the arguments are the arrays."""
    is_array = [i < formula.required and not _is_number(each) for i, each in enumerate(arguments)]
    if not any(is_array):
        raise TypeError(f"{op.name}: {formula.names[0]} must be an array, got {describe(arguments[0])}")
    arrays: list[Any] = []
    scalars = []
    for name, value, wanted in zip(formula.names, arguments, is_array, strict=True):
        if not wanted:
            scalars.append(_checks.real(name, value))
        elif arrays:
            arrays.append(op.input(name, value, (arrays[0].dtype,), arrays[0].shape, usable=has_rows_of_packs))
        else:
            arrays.append(op.input(name, value, usable=has_rows_of_packs))
    return arrays, scalars, tuple(is_array)


def _checked_derivative(derivative: Any, formula: Any) -> Any:
    if derivative is None:
        return None
    function, wanted = (
        plain_function("elementwise", "derivative", derivative),
        inspect.signature(plain_function("elementwise", "formula", formula)),
    )
    if function.__code__.co_argcount != len(wanted.parameters):
        got = inspect.signature(function)
        raise TypeError(f"elementwise: the derivative must take the formula's parameters {wanted}, but takes {got}")
    return function
