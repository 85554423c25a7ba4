"""The `OrtCustomOp` struct, which is how the runtime sees a declaration.

It is a version and 25 function pointers, most of them getters. A getter has no way to report a failure, so none of
them may enter Python, where an interrupt can strike. They are native, and read their answers from a table that follows
the struct, slot for slot.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_int64
from typing import Any

from workbench.operators import _types
from workbench.operators._native import api, guard
from workbench.operators._native.llvm import compile_ir
from workbench.operators.declaration import PROVIDERS, Argument, Declaration

# InferOutputShapeFn stays null: some releases crash on it when an input is omitted, and none heeds its errors.
_SLOTS = (
    "version", "CreateKernel", "GetName", "GetExecutionProviderType",
    "GetInputType", "GetInputTypeCount", "GetOutputType", "GetOutputTypeCount",
    "KernelCompute", "KernelDestroy", "GetInputCharacteristic", "GetOutputCharacteristic", "GetInputMemoryType",
    "GetVariadicInputMinArity", "GetVariadicInputHomogeneity",
    "GetVariadicOutputMinArity", "GetVariadicOutputHomogeneity",
    "CreateKernelV2", "KernelComputeV2", "InferOutputShapeFn", "GetStartVersion", "GetEndVersion",
    "GetMayInplace", "ReleaseMayInplace", "GetAliasMap", "ReleaseAliasMap",
)  # fmt: skip
_CHARACTERISTICS = {"required": 0, "optional": 1, "variadic": 2}
_PROVIDER_MEMORY, _HOST_MEMORY = 0, -2

# A getter that is declared to return an int is read from the lower half of the same register.
_GETTERS = """
define i64 @answer_{slot}(ptr %operator) {{
  %answer_at = getelementptr i64, ptr %operator, i64 {position}
  %answer = load i64, ptr %answer_at
  ret i64 %answer
}}

define i64 @answer_for_index_{slot}(ptr %operator, i64 %index) {{
  %list_at = getelementptr i64, ptr %operator, i64 {position}
  %list = load ptr, ptr %list_at
  %answer_at = getelementptr i64, ptr %list, i64 %index
  %answer = load i64, ptr %answer_at
  ret i64 %answer
}}
"""


def build(declaration: Declaration, creator: Callable[[int], Any]) -> int:
    """The address of a new struct, which stays valid for the life of the process."""
    trampolines, getters = guard.trampolines(), _getters()
    slots = {
        "version": api.VERSION,
        "CreateKernelV2": trampolines["create"],
        "KernelComputeV2": trampolines["compute"],
        "KernelDestroy": trampolines["destroy"],
    }
    table = {}
    for slot, answer in _answers(declaration).items():
        is_indexed = isinstance(answer, list)
        slots[slot] = getters.get_function_address(f"answer_for_index_{slot}" if is_indexed else f"answer_{slot}")
        table[slot] = answer if isinstance(answer, int) else _permanent(answer)
    words = [id(creator), *(part.get(slot, 0) for part in (slots, table) for slot in _SLOTS)]
    api.keep_for_ever(creator)
    return _permanent(words) + ctypes.sizeof(c_int64)


def _answers(declaration: Declaration) -> dict[str, int | str | list[int]]:
    return {
        "GetName": declaration.name,
        "GetExecutionProviderType": PROVIDERS[declaration.provider],
        "GetStartVersion": declaration.versions[0],
        "GetEndVersion": declaration.versions[1],
        "GetInputMemoryType": [_HOST_MEMORY if each.is_on_host else _PROVIDER_MEMORY for each in declaration.inputs],
        **_answers_about("Input", declaration.inputs),
        **_answers_about("Output", declaration.outputs),
    }


def _answers_about(side: str, arguments: tuple[Argument, ...]) -> dict[str, int | str | list[int]]:
    last = arguments[-1] if arguments else Argument(None)
    return {
        f"Get{side}TypeCount": len(arguments),
        f"Get{side}Type": [_types.code_of(each.dtype) for each in arguments],
        f"Get{side}Characteristic": [_CHARACTERISTICS[each.presence] for each in arguments],
        f"GetVariadic{side}MinArity": last.at_least,
        f"GetVariadic{side}Homogeneity": int(last.same_type),
    }


def _permanent(value: str | list[int]) -> int:
    stored = ctypes.create_string_buffer(value.encode()) if isinstance(value, str) else (c_int64 * len(value))(*value)
    api.keep_for_ever(stored)
    return ctypes.addressof(stored)


@functools.cache
def _getters() -> Any:
    slots = [(slot, len(_SLOTS) + index) for index, slot in enumerate(_SLOTS) if slot.startswith("Get")]
    return compile_ir("".join(_GETTERS.format(slot=slot, position=position) for slot, position in slots))
