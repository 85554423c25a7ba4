"""Operations made from a NumPy formula for one row."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from workbench._checks import describe
from workbench._runtime.executors import current
from workbench._tracebacks import drop_our_frames, short_traceback
from workbench.tensor._calls import profiled, repeatable
from workbench.tensor._copying import fill_zeros
from workbench.tensor._dtypes import F32, FLOATS, Array, Stream
from workbench.tensor._formula_operation import FormulaOperation, checked_formula
from workbench.tensor._rowwise.formula import RowFormula, Trace
from workbench.tensor._rowwise.source import Kind
from workbench.tensor._rowwise.tracing import Traced
from workbench.tensor.operation import Operation

Function = Callable[..., Any]


class Rowwise(FormulaOperation):
    """An operation that applies a formula to each row of its arrays. `tensor.rowwise` makes one.

    It is called with the formula's own arguments and, like every operation, with `out=` and `stream=`.

    Attributes:
        name: The formula's name, which errors and profiles use.
        formula: The NumPy function for one row.
    """

    @short_traceback
    def __init__(self, formula: Function) -> None:
        super().__init__(_checked_formula(formula))
        self._latest: RowFormula | None = None

    def backward(
        self,
        dy: Array,
        /,
        *arguments: Any,
        wrt: Sequence[int] | None = None,
        out: Array = None,
        stream: Stream = None,
        **named: Any,
    ) -> Any:
        """The gradients of the arrays among the formula's arguments: one array, or a tuple if there are several.

        Args:
            dy: The gradient of the result, with its shape and type.
            arguments: Those of the forward call.
            wrt: The positions of the arguments whose gradients are wanted, if not all are.
            out: An array for each gradient, as a tuple if there are several. The gradient of a [D] or 0-d array is
                float32, unless an array of that argument's type is given for it.
            stream: The stream to queue the work on.
        """
        try:
            arguments = self._current().bind(arguments, named)
            return self._backward(dy, tuple(wrt) if type(wrt) is list else wrt, *arguments, out=out, stream=stream)
        except Exception as error:
            drop_our_frames(error)
            raise

    @short_traceback
    def source(self, /, *arguments: Any, backward: bool = False, **named: Any) -> str:
        """The text of the GPU kernel for a call with these arguments, or with `backward` for its gradients."""
        formula = self._current()
        arguments = formula.bind(arguments, named)
        with Operation(self.name, arguments[0]) as op:
            _, trace, _ = _operands(op, formula, arguments)
        program = trace.backward(_wanted(formula, trace, None)) if backward else trace.forward()
        return program.source()

    def _current(self) -> RowFormula:
        latest = self._latest
        if not (latest and latest.function is self.formula and latest.is_current()):
            latest = self._latest = RowFormula(self.name, _checked_formula(self.formula))
            declared = repeatable if latest.notices_edits else profiled
            self._forward = declared(functools.partial(_forward, latest))
            self._backward = declared(functools.partial(_backward, latest))
        current.executor.depends_on(latest.is_current)
        return latest

    def _gives_rows(self, arguments: Sequence[Any]) -> bool:
        """For arguments that need only have their shapes. PyTorch's compiler may not know the width yet."""
        width = arguments[0].shape[-1]
        kinds = Kind.ROWS, *map(_kind_of, arguments[1:])
        return self._current().trace(kinds, width if type(width) is int else 2, _settings(kinds, arguments)).gives_rows

    def _by_value(self) -> tuple[Any, ...]:
        return (self.formula,)

    @property
    def _for_duals(self) -> Function:
        return self.formula


def rowwise(formula: Function, /) -> Rowwise:
    """Turn a NumPy formula for one row into an operation with both passes, compiled for the GPU and for the CPU.

    Args:
        formula: A function that returns a row or one number. It may use NumPy's arithmetic, `np.where`, a row's `sum`,
            `mean`, `max` and `min`, helper functions and `elementwise` operations, and it is worked out in float32. In
            a call, the first argument is an array [..., D]. Each of the others has that shape and type, or is a [D] or
            0-d array of that type or float32, a number, or None.

    >>> @tensor.rowwise
    ... def centred(x, gain=1.0):
    ...     return gain * (x - x.mean())
    >>> x = tensor.array([[1.0, 3.0]])
    >>> tensor.to_numpy(centred(x)), tensor.to_numpy(centred.backward(tensor.array([[1.0, 0.0]]), x))
    (array([[-1.,  1.]], dtype=float32), array([[ 0.5, -0.5]], dtype=float32))
    """
    return Rowwise(formula)


def _checked_formula(formula: Any) -> Any:
    return checked_formula("rowwise", formula, reserved=("wrt", "backward"), allows_none=True)


def _forward(formula: RowFormula, *arguments: Any, out: Array, stream: Stream) -> Any:
    if any(isinstance(each, Traced) for each in arguments):  # inside another row formula
        return formula.function(*(each.copy() if isinstance(each, Traced) else each for each in arguments))
    with Operation(formula.name, arguments[0], stream) as op:
        x, trace, inputs = _operands(op, formula, arguments)
        if trace.gives_rows:
            y = op.output("out", out, x.shape, x.dtype, may_be=_replaceable(op, inputs, x))
        else:
            y = op.output("out", out, x.shape[:-1], F32)
            if y.size and not x.size:
                raise ValueError(f"{op.name}: {formula.names[0]} must have at least one column, got shape {x.shape}")
        if x.size:
            trace.forward().run(op, inputs, [y])
        return op.result(y)


def _backward(formula: RowFormula, dy: Array, wrt: Any, *arguments: Any, out: Array, stream: Stream) -> Any:
    with Operation(f"{formula.name}_backward", arguments[0], stream) as op:
        x, trace, inputs = _operands(op, formula, arguments)
        dy = op.input("dy", dy, (x.dtype,), x.shape) if trace.gives_rows else op.input("dy", dy, FLOATS, x.shape[:-1])
        wanted, inputs = _wanted(formula, trace, wrt), [*inputs, dy]
        names = [f"d{formula.names[each]}" for each in wanted]
        given = [("out", out)] if len(names) == 1 else zip(names, op.outputs(out, *names), strict=True)
        gradients = []
        for position, (name, array) in zip(wanted, given, strict=True):
            if trace.kinds[position] is Kind.ROWS:
                gradients.append(op.output(name, array, x.shape, x.dtype, may_be=_replaceable(op, inputs, x)))
            else:
                dtype = F32 if array is None else op.dtype_of(name, array, (F32, inputs[position].dtype))
                gradients.append(op.output(name, array, inputs[position].shape, dtype))
        if x.size:
            trace.backward(wanted).run(op, inputs, gradients)
        else:
            for each in gradients:
                fill_zeros(each)
        return op.result(gradients[0]) if len(names) == 1 else tuple(map(op.result, gradients))


def _operands(op: Operation, formula: RowFormula, arguments: Sequence[Any]) -> tuple[Array, Trace, list[Any]]:
    """The first argument, the formula's trace for such arguments, and all of them, checked."""
    x = op.input(formula.names[0], arguments[0], min_rank=1)
    kinds, inputs = (Kind.ROWS, *map(_kind_of, arguments[1:])), [x]
    for name, kind, value in zip(formula.names[1:], kinds[1:], arguments[1:], strict=True):
        if kind is None or kind is Kind.NUMBER:
            inputs.append(value)
            continue
        shapes = x.shape, x.shape[-1:], ()
        if not hasattr(value, "shape"):
            raise TypeError(f"{op.name}: {name} must be an array (see tensor.array) or a number, got {describe(value)}")
        if tuple(value.shape) not in shapes:
            fitting = " or ".join(map(str, dict.fromkeys(shapes)))
            raise ValueError(f"{op.name}: {name} must have shape {fitting}, got {tuple(value.shape)}")
        inputs.append(op.input(name, value, (x.dtype,) if kind is Kind.ROWS else (x.dtype, F32)))
    return x, formula.trace(kinds, x.shape[-1], _settings(kinds, inputs)), inputs


def _kind_of(argument: Any) -> Kind | None:
    if argument is None or isinstance(argument, numbers.Real):
        return None if argument is None else Kind.NUMBER
    rank = len(getattr(argument, "shape", ()))
    return Kind.ROWS if rank > 1 else Kind.COLUMNS if rank else Kind.SINGLE


def _settings(kinds: Sequence[Kind | None], arguments: Sequence[Any]) -> tuple[float, ...]:
    return tuple([float(each) for kind, each in zip(kinds, arguments, strict=True) if kind is Kind.NUMBER])


def _wanted(formula: RowFormula, trace: Trace, wrt: Any) -> tuple[int, ...]:
    arrays = tuple(i for i, kind in enumerate(trace.kinds) if kind not in (None, Kind.NUMBER))
    if wrt is None:
        return arrays
    wanted = tuple(wrt) if isinstance(wrt, Sequence) else ()
    if not wanted or any(each not in arrays for each in wanted) or len(set(wanted)) < len(wanted):
        choices = ", ".join(f"{each} for {formula.names[each]}" for each in arrays)
        raise ValueError(
            f"{formula.name}_backward: wrt must list positions of arrays, each once ({choices}), got {wrt!r}"
        )
    return tuple(map(int, wanted))


def _replaceable(op: Operation, inputs: Sequence[Any], x: Array) -> list[Array]:
    """The inputs that a result may overwrite. A CPU loop whose output is its input would lose its SIMD."""
    return [each for each in inputs if op.on_gpu and getattr(each, "shape", None) == x.shape]
