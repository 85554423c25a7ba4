"""The one part of the CPU loop that depends on the models: taking a tile's cells through a step.

The rest of the loop calls it by its address. So that is compiled only once, and a new model is ready in a second.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from workbench_kernels import cpu

_FLOATS = types.float32[::1]
_PARAMETERS = _FLOATS, types.int64, types.int64, types.int64[::1], types.int32[::1], _FLOATS, types.int64, types.float32


def specialise(step_cell: Callable[..., tuple[int, bool]]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def step_tile(
        values: np.ndarray,
        stride: int,
        first: int,
        row: np.ndarray,
        current_columns: np.ndarray,
        currents: np.ndarray,
        first_current: int,
        dt: float,
    ) -> int:
        """Each cell's spikes take the place of its excitation in `row`. Gives the first that is not finite, or -1."""
        size, failed = np.uint64(row.size >> 1), -1
        for local in range(size):
            cell = np.uint64(first) + local
            current = currents[first_current + current_columns[cell]] if current_columns.size else np.float32(0)
            row[local], is_finite = step_cell(values, cell, stride, row[local], row[local + size], current, dt)
            if not is_finite and failed < 0:
                failed = np.int64(cell)  # type: ignore[assignment]
        return failed

    return step_tile


def address_of(step_tile: cpu.Compiled) -> int:
    dispatcher = step_tile.dispatcher
    if _PARAMETERS not in dispatcher.overloads:
        dispatcher.compile(_PARAMETERS)
    compiled = dispatcher.overloads[_PARAMETERS]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the `step_tile` at an address with a tuple of arguments."""
    result, kinds = types.int64, tuple(arguments)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(result, kinds).as_pointer())
        given = [builder.extract_value(values[1], i) for i in range(len(kinds))]
        status, returned = convention.call_function(builder, function, result, kinds, given)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return returned

    return (result(types.int64, arguments), generate) if kinds == _PARAMETERS else None
