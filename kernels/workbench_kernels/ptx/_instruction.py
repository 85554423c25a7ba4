"""Inline PTX as a function, with its plain equivalent."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from workbench_kernels.compiling import compat, dependencies
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.ptx._ir import (
    SIMULATOR,
    Builder,
    Context,
    NumbaType,
    Signature,
    Typed,
    Value,
    assembly,
)

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_CAPABILITY = 75
_OPERANDS = {
    "u16": (types.uint16, "h"),
    "u32": (types.uint32, "r"),
    "s32": (types.int32, "r"),
    "u64": (types.uint64, "l"),
    "s64": (types.int64, "l"),
    "f32": (types.float32, "f"),
    "f64": (types.float64, "d"),
}


def inline(function: F) -> F:
    """Mark a helper to be pasted into its caller before typing, so that literal arguments stay literal."""
    setattr(function, "inline_before_typing", True)  # noqa: B010
    return function


def instruction(
    text: str,
    returns: str = "",
    takes: str = "",
    *,
    volatile: bool = False,
    memory: bool = False,
    since: int = OLDEST_CAPABILITY,
    plain: Callable[..., Any] | None = None,
    doc: str | None = None,
) -> Any:
    """Make a function, for use in kernels, of the PTX in `text`, where $0, $1, ... are the results, then the arguments.

    `returns` and `takes` list operand types (u16, u32, s32, u64, s64, f32, f64), as in "u32 u32 f32". Several results
    come as a tuple. Results may share registers with arguments, so write them last. `volatile` keeps the instruction
    from being moved, merged or dropped (shuffles, mma), and `memory` also keeps loads and stores from crossing it.

    `plain` is an ordinary kernel helper that does the same. It takes the instruction's place on the simulator and on
    cards before sm_`since`; its arguments and results are converted to the operand types. Without it, the kernel does
    not compile for those cards, and the simulator raises an error if a thread reaches the instruction.
    `doc` is the new function's docstring.

    >>> larger = instruction("max.f32 $0, $1, $2;", "f32", "f32 f32", plain=lambda a, b: max(a, b))
    >>> @launch.kernel
    ... def example(x: launch.In[np.float32], y: launch.Out[np.float32]):
    ...     y[0] = larger(x[1], x[2])
    >>> x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    >>> example.launch(x, y, grid=1, block=1)
    >>> y.tolist()
    [3.0, 0.0, 0.0, 0.0]
    """
    name = next((word for word in re.findall(r"(?:^|[{;])\s*(?:@\S+\s+)?([a-z][\w.:]*)", text)), "instruction")
    if unknown := set(f"{returns} {takes}".split()) - set(_OPERANDS):
        raise ValueError(f"{name}: operand types are {', '.join(_OPERANDS)}, not {', '.join(sorted(unknown))}")
    results, operands = returns.split(), takes.split()

    def define(typing_context: Context, *arguments: NumbaType) -> Typed:
        given = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], types.BaseTuple) else arguments
        if len(given) != len(operands):
            return None
        result_types = [_OPERANDS[each][0] for each in results]
        result_type = result_types[0] if len(results) == 1 else types.Tuple(result_types) if results else types.none

        def generate(context: Context, builder: Builder, signature: Signature, packed: Sequence[Value]) -> Value:
            values = [
                context.cast(builder, builder.extract_value(packed[0], i), given[i], _OPERANDS[each][0])
                for i, each in enumerate(operands)
            ]
            capability = compat.target_capability()
            if capability < since and plain is not None:
                return _call_plain(context, builder, plain, operands, values, result_type)
            if SIMULATOR < capability < since:
                raise compat.NumbaError(f"{name} needs sm_{since} or newer, and has no plain= for sm_{capability}")
            raw_types = [context.get_value_type(each) for each in result_types]
            constraints = ["=" + _OPERANDS[each][1] for each in results] + [_OPERANDS[each][1] for each in operands]
            if memory:
                constraints.append("~{memory}")
            outputs = assembly(builder, text, ",".join(constraints), raw_types, values, volatile or memory)
            if len(outputs) > 1:
                return context.make_tuple(builder, result_type, outputs)
            return outputs[0] if outputs else context.get_dummy_value()

        return result_type(types.StarArgTuple.from_types(list(given))), generate

    define.__name__, define.__doc__ = name, doc or f"The PTX instruction {name}."
    return intrinsic(define)


def nothing(*arguments: Any) -> None:
    """The `plain=` of a hint, such as a prefetch, and of a wait for work that its own equivalent has finished."""


def never(*arguments: Any) -> None:
    """The `plain=` of an instruction with no result that a condition keeps older cards from. It stops the kernel."""
    trap()


_plain_copies: dict[int, dict[str, Any]] = {}  # for each architecture, by digest


def _call_plain(
    context: Context,
    builder: Builder,
    plain: Callable[..., Any],
    operands: Sequence[str],
    values: Sequence[Value],
    result_type: NumbaType,
) -> Value:
    def wrap(helper: dependencies.Helper, copy: Any) -> Any:
        is_root = helper.function is plain
        return compat.device_function(copy, inline=helper.inline and not is_root, fastmath=False, lineinfo=False)

    copies = _plain_copies.setdefault(compat.target_capability(), {})
    helper = dependencies.private_copy(dependencies.Snapshot(plain).root, copies, wrap)
    kind = context.typing_context.resolve_value_type(helper)
    signature = context.typing_context.resolve_function_type(kind, [_OPERANDS[each][0] for each in operands], {})
    if signature.pysig.parameters and isinstance(signature.args[-1], types.BaseTuple):  # def plain(*arguments)
        named = len(signature.args) - 1
        values = [*values[:named], context.make_tuple(builder, signature.args[-1], values[named:])]
    result = context.get_function(kind, signature)(builder, values)
    if result_type is types.none:
        return context.get_dummy_value()
    return context.cast(builder, result, signature.return_type, result_type)


trap = instruction("trap;", memory=True)
