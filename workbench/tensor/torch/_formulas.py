"""The operators behind `wrap`, and the functions that choose between them."""

import inspect
from collections.abc import Callable
from typing import Any

from workbench.tensor.formulas import Elementwise
from workbench.tensor.row_formulas import Rowwise
from workbench.tensor.torch._arrays import Tensor, check_tensors, promoted, run, torch
from workbench.tensor.torch._library import gradient_of, operator

Context = Any  # autograd's

# An operator's arguments are tensors, numbers and strings, so an operation goes by a name.
_OPERATIONS: dict[str, Any] = {}


def wrapped(operation: Elementwise | Rowwise) -> Callable[..., Tensor]:
    names, defaults = tuple(inspect.signature(operation.formula).parameters), operation.formula.__defaults__ or ()
    required, title, name = len(names) - len(defaults), operation.name, _register(operation.name, operation)
    default_values, is_rowwise = dict(zip(names[required:], defaults, strict=True)), isinstance(operation, Rowwise)
    by_rows = [] if is_rowwise else [_register(f"{name} by rows", _by_rows(operation, names, each)) for each in names]

    def call(*positional: Any, **named: Any) -> Tensor:
        rest, values = names[len(positional) :], {**default_values, **named}
        if (
            len(positional) > len(names)
            or any(each not in rest for each in named)
            or any(each not in values for each in rest)
        ):
            raise TypeError(f"{title} takes the arguments ({', '.join(names)})")
        arguments = [*positional, *(values[each] for each in rest)]
        is_plain = [isinstance(each, int | float) or (is_rowwise and each is None) for each in arguments]
        arrays = {key: each for key, each, plain in zip(names, arguments, is_plain, strict=True) if not plain}
        check_tensors(**(arrays if arrays and not (is_rowwise and is_plain[0]) else {names[0]: arguments[0]}))
        return _call_rowwise(name, arguments) if is_rowwise else _call_elementwise(name, by_rows, required, arguments)

    call.__name__, call.__doc__ = title, operation.__doc__
    return call


def _register(name: str, operation: Any) -> str:
    unique = f"{name}#{len(_OPERATIONS)}" if name in _OPERATIONS else name
    _OPERATIONS[unique] = operation
    return unique


def _operation(name: str) -> Any:
    if name not in _OPERATIONS:
        raise ValueError(f"this program uses the operation {name!r}; define it and call wrap on it first")
    return _OPERATIONS[name]


def _by_rows(operation: Any, names: tuple[str, ...], first: str) -> Rowwise:
    """An elementwise operation as a row formula, with one of its arguments moved to the front."""
    own = {name: f"x{position}" for position, name in enumerate(names)}
    parameters = [own[first], *(own[each] for each in names if each != first)]
    formula = eval(f"lambda {', '.join(parameters)}: operation({', '.join(own.values())})", {"operation": operation})
    formula.__name__ = operation.name
    return Rowwise(formula)


def _call_elementwise(name: str, by_rows: list[str], required: int, arguments: list[Any]) -> Tensor:
    is_array = [isinstance(each, torch.Tensor) for each in arguments]
    given = [each for each in arguments if isinstance(each, torch.Tensor)]
    tensors, shape = promoted(given), given[0].shape
    if all(each.shape == shape for each in given) and not any(is_array[required:]):
        return elementwise(tensors, name, _numbers(arguments), is_array)
    # A row formula takes a [D] or 0-d parameter as it is, and sums its gradient in float32.
    shape = torch.broadcast_shapes(*(each.shape for each in given))
    rows = shape or (1,)
    leader = [each.ndim for each in given].index(len(shape))
    for number, each in enumerate(given):
        if number == leader or not (each.ndim == 0 or each.shape == rows[-1:]):
            tensors[number] = tensors[number].expand(rows)
        else:
            tensors[number] = each
    fitted = _arguments(tensors, _numbers(arguments), is_array)
    first = [position for position, each in enumerate(is_array) if each][leader]
    return _call_rowwise(by_rows[first], [fitted[first], *fitted[:first], *fitted[first + 1 :]]).reshape(shape)


def _call_rowwise(name: str, arguments: list[Any]) -> Tensor:
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    rows = [number for number, each in enumerate(tensors) if number == 0 or each.ndim > 1]
    for number, each in zip(rows, promoted([tensors[number] for number in rows]), strict=True):
        tensors[number] = each
    x = tensors[0]
    for number in range(len(tensors)):
        if number not in rows:
            each = tensors[number]
            # As in PyTorch, a 0-d tensor on the CPU goes with tensors on any device.
            device = each.device if each.ndim else x.device
            tensors[number] = each.to(device, x.dtype if each.dtype == x.dtype else torch.float32)
    kinds = [_ARRAY if isinstance(each, torch.Tensor) else _NONE if each is None else _NUMBER for each in arguments]
    return rowwise(tensors, name, _numbers(arguments), kinds)


# An operator gets the tensors and the numbers in two lists, and a third that says how they take turns.
_NUMBER, _ARRAY, _NONE = 0, 1, 2


def _numbers(arguments: list[Any]) -> list[float]:
    return [float(each) for each in arguments if each is not None and not isinstance(each, torch.Tensor)]


def _arguments(arrays: Any, numbers: list[float], kinds: list[Any]) -> list[Any]:
    left = {_ARRAY: list(arrays), _NUMBER: list(numbers)}
    return [None if each == _NONE else left[int(each)].pop(0) for each in kinds]


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _keep(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.settings, ctx.wanted = inputs[1:], [number for number, each in enumerate(inputs[0]) if each.requires_grad]


def _with_settings(ctx: Context, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    """Autograd takes an empty list of numbers for a list of tensors, and then wants a list of gradients for it."""
    return gradients, None, None if ctx.settings[1] else [], None


@operator(
    "elementwise(Tensor[] arrays, str name, float[] numbers, bool[] is_array) -> Tensor",
    lambda arrays, *_: _like(arrays[0]),
)
def elementwise(y: Tensor, arrays: list[Tensor], name: str, numbers: list[float], is_array: list[bool]) -> None:
    run(_operation(name), *_arguments(arrays, numbers, is_array), out=y)


@operator(
    "elementwise_backward(Tensor dy, Tensor[] arrays, str name, float[] numbers, bool[] is_array) -> Tensor[]",
    lambda dy, arrays, *_: [_like(each) for each in arrays],
)
def elementwise_backward(
    results: list[Tensor], dy: Tensor, arrays: list[Tensor], name: str, numbers: list[float], is_array: list[bool]
) -> None:
    out = tuple(results) if len(results) > 1 else results[0]
    run(_operation(name).backward, dy, *_arguments(arrays, numbers, is_array), out=out)


@gradient_of(elementwise, _keep)
def _(ctx: Context, dy: Tensor) -> tuple[Any, ...]:
    return _with_settings(ctx, elementwise_backward(dy, ctx.saved_tensors, *ctx.settings))


def _empty_result(arrays: list[Tensor], name: str, numbers: list[float], kinds: list[int]) -> Tensor:
    x = arrays[0]
    if x.ndim == 0 or _operation(name)._gives_rows(_arguments(arrays, numbers, kinds)):
        return _like(x)
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


@operator("rowwise(Tensor[] arrays, str name, float[] numbers, int[] kinds) -> Tensor", _empty_result)
def rowwise(y: Tensor, arrays: list[Tensor], name: str, numbers: list[float], kinds: list[int]) -> None:
    run(_operation(name), *_arguments(arrays, numbers, kinds), out=y)


@operator(
    "rowwise_backward(Tensor dy, Tensor[] arrays, int[] wanted, str name, float[] numbers, int[] kinds) -> Tensor[]",
    lambda dy, arrays, wanted, *_: [_like(arrays[each]) for each in wanted],
)
def rowwise_backward(
    results: list[Tensor],
    dy: Tensor,
    arrays: list[Tensor],
    wanted: list[int],
    name: str,
    numbers: list[float],
    kinds: list[int],
) -> None:
    positions = [position for position, each in enumerate(kinds) if each == _ARRAY]
    wrt, out = tuple([positions[each] for each in wanted]), tuple(results) if len(results) > 1 else results[0]
    run(_operation(name).backward, dy, *_arguments(arrays, numbers, kinds), wrt=wrt, out=out)


@gradient_of(rowwise, _keep)
def _(ctx: Context, dy: Tensor) -> tuple[Any, ...]:
    arrays = ctx.saved_tensors
    found = dict(zip(ctx.wanted, rowwise_backward(dy, arrays, ctx.wanted, *ctx.settings), strict=True))
    return _with_settings(ctx, [found.get(number) for number in range(len(arrays))])
