"""What the modules that build LLVM IR share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

# An intrinsic is called with its arguments' types, and gives its signature and a function that generates its code.
Context: TypeAlias = Any  # Numba's, for typing or for generating code
NumbaType: TypeAlias = Any
Signature: TypeAlias = Any
Typed: TypeAlias = tuple[Signature, Callable[..., Any]] | None
Builder: TypeAlias = Any  # llvmlite's
Value: TypeAlias = Any  # in LLVM IR

SIMULATOR = 0  # the simulator's `compat.target_capability()`, so that it counts as older than every card
BYTE, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def assembly(
    builder: Builder, text: str, constraints: str, results: Sequence[Any], values: Sequence[Any], volatile: bool = False
) -> list[Any]:
    result = results[0] if len(results) == 1 else ir.LiteralStructType(results) if results else ir.VoidType()
    function = ir.FunctionType(result, [value.type for value in values])
    call = builder.asm(function, text.replace("\n", "\\0A"), constraints, values, volatile or not results)
    # A volatile instruction may involve the whole warp, so it must not be copied into divergent branches.
    call.attributes.add("convergent" if volatile or not results else "readnone")
    return [call] if len(results) == 1 else [builder.extract_value(call, i) for i in range(len(results))]


def item_size(context: Context, element: NumbaType) -> int:
    return int(context.get_abi_sizeof(context.get_data_type(element)))


def items(context: Context, builder: Builder, kinds: NumbaType, values: Value, wanted: NumbaType) -> list[Value]:
    return [context.cast(builder, builder.extract_value(values, i), kind, wanted) for i, kind in enumerate(kinds)]
