"""The parts of the CPU loop that depend on the models: a step of some neurons, and an event of some synapses.

The rest of the loop calls them by their addresses. So that is compiled only once, and a new model is ready in a second.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench_kernels import cpu
from workbench_kernels.spiking.floating.plastic import NO_SUSPECT, TARGET_SPIKED, Plastic, Targets, lag_of
from workbench_kernels.spiking.floating.tables import Grouping, Layout

NOT_FINITE = -1
_AHEAD = 24  # the synapses onto a neuron are scattered, so each is asked for this many turns before it is needed

_INT, _FLOATS, _ROW = types.int64, types.float32[::1], types.int64[::1]
_WORDS, _ROWS, _TABLE = types.uint32[::1], types.uint32[:, ::1], types.float32[:, :, ::1]
_GROUPING = types.NamedUniTuple(types.int32, 2, Grouping)
_LAYOUT = types.NamedTuple([*[types.int32] * 5, _GROUPING, _GROUPING, _INT, types.float32, types.float64], Layout)
_PLASTIC = types.NamedTuple([_ROWS, _TABLE, _TABLE, _WORDS, _WORDS, _TABLE, _WORDS, _ROWS], Plastic)
_TARGETS = types.NamedTuple([_FLOATS, _INT, _INT, _INT, types.boolean], Targets)
NEURON_PARAMETERS = _LAYOUT, _TARGETS, _ROW, _FLOATS, _INT, _INT
SYNAPSE_PARAMETERS = _LAYOUT, _PLASTIC, _TARGETS, _ROW, _INT, _INT, _INT, _INT


def for_neurons(step_neuron: Callable[..., tuple[int, bool]]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def step_neurons(
        layout: Layout, cells: Targets, row: np.ndarray, currents: np.ndarray, start: int, end: int
    ) -> int:
        """Each neuron's spike, or NOT_FINITE, takes the place of its first input. The loop is fit for SIMD."""
        (values, stride, trial, now, _), size = cells, np.int64(layout.tile_size)
        for local in range(np.uint64(start), np.uint64(end)):
            fires, is_finite = step_neuron(layout, values, stride, row, size, local, currents[local], trial, now)
            row[local] = fires if is_finite else NOT_FINITE
        return 0

    return step_neurons


def for_arrivals(on_pre: Callable[..., Any]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def arrive(
        layout: Layout, plastic: Plastic, targets: Targets, row: np.ndarray, start: int, end: int, lag: int, count: int
    ) -> int:
        """`count` spikes reach the synapses of a segment that have this lag. Gives a suspect."""
        found = NO_SUSPECT
        for position in range(np.uint64(start), np.uint64(end)):
            label = plastic.labels[position]
            for number in range(count if lag_of(layout, label) == lag else 0):
                place, quanta, suspect = on_pre(layout, plastic, targets, position, label, number)
                row[place] += quanta
                found = max(found, suspect)
        return found

    return arrive


def for_spikes(on_post: Callable[..., Any]) -> cpu.Compiled:
    @cpu.compiled(allocates=False, boundscheck=False)
    def react(
        layout: Layout, plastic: Plastic, targets: Targets, row: np.ndarray, start: int, end: int, lag: int, count: int
    ) -> int:
        """The target of this part of `incoming` has spiked. It is called as `arrive` is."""
        found = NO_SUSPECT
        for i in range(start - _AHEAD, end):
            if i + _AHEAD < end:
                prefetch(plastic.synapses[targets.trial, plastic.incoming[i + _AHEAD, 0]], 0)
            if i >= start:
                position, label = plastic.incoming[np.uint64(i), 0], plastic.incoming[np.uint64(i), 1]
                found = max(found, on_post(layout, plastic, targets, position, label, TARGET_SPIKED)[2])
        return found

    return react


def address_of(function: cpu.Compiled, parameters: tuple[Any, ...]) -> int:
    dispatcher = function.dispatcher
    if parameters not in dispatcher.overloads:
        dispatcher.compile(parameters)
    compiled = dispatcher.overloads[parameters]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line of an element of the flattened array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, flag = context.make_array(array)(context, builder, values[0]).data, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        address = builder.bitcast(builder.gep(data, [values[1]]), cgutils.voidptr_t)
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # for reading, into all caches, as data

    return types.none(array, types.int64), generate


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call one of the functions above, by its address, with a tuple of arguments."""
    result, kinds = types.int64, tuple(map(types.unliteral, arguments))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(result, kinds).as_pointer())
        given = [builder.extract_value(values[1], i) for i in range(len(kinds))]
        status, returned = convention.call_function(builder, function, result, kinds, given)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return returned

    return (result(types.int64, arguments), generate) if kinds in (NEURON_PARAMETERS, SYNAPSE_PARAMETERS) else None
