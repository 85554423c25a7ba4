"""Atomic operations on an element of an int64 array, by which CPU threads share work without returning to Python."""

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench_kernels import cpu

MOST_POLLS = 10_000  # a few hundred microseconds, which covers Python's work between two operations
_MACHINE = platform.machine().lower()


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, values), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic
def add(typing_context: Any, array: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, signature, values), values[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def replace(typing_context: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outcome = builder.cmpxchg(_address(context, builder, signature, values), *values[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.int64, types.int64, types.int64), generate


@intrinsic
def pause(typing_context: Any) -> Any:
    """Wait some tens of cycles, in which the core's other hardware thread has it to itself."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def call(name: str, *arguments: Any) -> None:
            kind = ir.FunctionType(ir.VoidType(), [each.type for each in arguments])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

        if _MACHINE in ("x86_64", "amd64"):
            call("llvm.x86.sse2.pause")
        elif _MACHINE in ("aarch64", "arm64"):
            call("llvm.aarch64.isb", ir.IntType(32)(15))
        return context.get_dummy_value()

    return types.none(), generate


@cpu.compiled(allocates=False, boundscheck=False)
def signal_and_wait(signalled: np.ndarray, awaited: np.ndarray, later_polls: int) -> None:
    """Raise one flag of one element. Then wait for the other, or for MOST_POLLS, and after that for `later_polls`."""
    add(signalled, 0, 1)
    for _ in range(MOST_POLLS):
        if load(awaited, 0):
            break
        pause()
    for _ in range(later_polls):
        pause()
