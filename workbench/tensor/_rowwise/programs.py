"""Compiling and running what `source` writes: a forward or a backward pass, on either device."""

import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numba import cuda

from workbench.launch import Kernel, kernel
from workbench.tensor import _column_sums
from workbench.tensor._derivatives import expressions, rules
from workbench.tensor._derivatives.expressions import REDUCTIONS, Expression
from workbench.tensor._dtypes import F32, Array
from workbench.tensor._elementwise import errors
from workbench.tensor._rowwise.source import (
    ColumnSumWriter,
    CpuWriter,
    GpuWriter,
    Kind,
    Variable,
    Writer,
    of_kind,
)
from workbench.tensor.operation import Operation, as_rows
from workbench.tensor.rows import RowKernel
from workbench_kernels import cpu, params, ptx
from workbench_kernels.compiling.compat import NumbaError
from workbench_kernels.tensor import column_sums, cpu_math, gpu_math, row_formulas, rows

# Large formulas may spill, and the other two come from the slow paths that sin, cos and ** keep for huge arguments.
_OPTIONS: dict[str, Any] = {
    "lints": dict.fromkeys(("double-precision", "local-memory", "register-spills"), "allow"),
    "boundscheck": False,
}
_PACKS_PER_THREAD = 5
_HELD_REGISTERS = 80  # for sums and inputs together, of a thread's 128
_QUICK = "exp", "expm1", "log", "log1p", "tanh", "erf"


class Program:
    """Some results, as expressions of some inputs. A result of the kind SINGLE is summed over the rows."""

    def __init__(self, name: str, inputs: Sequence[Variable | None], results: Sequence[Variable]) -> None:
        self._given, self._written = inputs, results
        used = set(expressions.in_order(each.expression for each in results))
        kept = [each for each in inputs if each and (each.expression in used or each is inputs[0])]
        self._name, self._inputs = name, sorted(kept, key=lambda each: list(Kind).index(each.kind))
        self._singles = {each.name for each in of_kind(results, Kind.SINGLE)}
        self._results = [each._replace(kind=Kind.PER_ROW) if each.name in self._singles else each for each in results]
        self._sums = of_kind(results, Kind.COLUMNS)
        self._column_sum_kernel = functools.cache(self._make_column_sum_kernel)

    def run(self, op: Operation, arguments: Sequence[Any], outputs: Sequence[Array]) -> None:
        """For checked values in the order of the inputs and the results, with at least one row and one column."""
        inputs, results = _by_name(self._given, arguments), _by_name(self._written, outputs)
        of_rows = {name: op.empty((len(as_rows(arguments[0])),), F32) for name in sorted(self._singles)}
        (self._queue if op.on_gpu else self._run_on_cpu)(op, inputs, results | of_rows)
        for name, terms in of_rows.items():
            _column_sums.add_all(op, terms, results[name])

    def source(self) -> str:
        """That of the GPU's kernel, for rows that are not very wide."""
        if self._sums:
            return ColumnSumWriter(self._name, self._inputs, self._results, held=()).source()
        return GpuWriter(self._name, self._inputs, self._results).source()

    def _queue(self, op: Operation, inputs: Mapping[str, Any], results: Mapping[str, Array]) -> None:
        given = [inputs[each.name] for each in self._inputs]
        if not self._sums:
            self._row_kernel.launch(op, *given, *(results[each.name] for each in self._results))
            return
        (count, width), buffers = given[0].shape, len(of_kind(self._inputs, Kind.ROWS))
        tiling = _column_sums.tiling(op.device, count, width, given[0].itemsize, buffers, len(self._sums))
        if tiling.blocks_per_row > 1 and self._split is not None:
            first, second = self._split
            reduced = {each.name: op.empty((count,), F32) for each in first._results}
            first._queue(op, inputs, reduced)
            second._queue(op, {**inputs, **reduced}, results)
            return
        parts = {each.name: op.empty((tiling.parts, width), F32) for each in self._sums}
        written = [parts.get(each.name, results[each.name]) for each in self._results]
        chosen = self._column_sum_kernel(self._held(tiling.columns))
        chosen.launch_async(
            *given,
            *written,
            tiling.packs,
            tiling.is_full,
            tiling.layout,
            *[tiling.buffer_length] * buffers,
            **tiling.shape,
        )
        for name, each in parts.items():
            _column_sums.add_parts(each, results[name])

    @functools.cached_property
    def _row_kernel(self) -> RowKernel:
        function = _defined(GpuWriter(self._name, self._inputs, self._results), on_gpu=True)
        return RowKernel(function, _PACKS_PER_THREAD, **_OPTIONS)

    def _held(self, columns: int) -> tuple[Kind, ...]:
        """The kinds of input that fit into the registers of a thread with this many columns."""
        choices = (Kind.COLUMNS, Kind.ROWS), (Kind.COLUMNS,)
        counts = {kinds: len(self._sums) + len(of_kind(self._inputs, *kinds)) for kinds in choices}
        return next((kinds for kinds, count in counts.items() if count * columns <= _HELD_REGISTERS), ())

    def _make_column_sum_kernel(self, held: tuple[Kind, ...]) -> Kernel:
        function = _defined(ColumnSumWriter(self._name, self._inputs, self._results, held), on_gpu=True)
        return kernel(function, max_threads=_column_sums.MAX_THREADS, min_blocks=1, **_OPTIONS)

    @functools.cached_property
    def _split(self) -> "tuple[Program, Program] | None":
        """For rows that are too wide for a block: a program for the reductions, if any, and one that is given them."""
        steps = expressions.in_order(each.expression for each in self._results)
        reductions = [each for each in steps if each.name in REDUCTIONS]
        if not reductions:
            return None
        reduced = [Variable(f"reduced{i}", Kind.PER_ROW, each) for i, each in enumerate(reductions)]
        given = [each._replace(expression=expressions.argument(each.name)) for each in reduced]
        new: dict[Expression, Expression] = {old: each.expression for old, each in zip(reductions, given, strict=True)}
        for step in steps:
            if step not in new:
                operands = (new[each] for each in step.operands)
                new[step] = expressions.node(step.name, *operands, detail=step.detail) if step.operands else step
        results = [each._replace(expression=new[each.expression]) for each in self._results]
        return (
            Program(f"{self._name}_reductions", self._inputs, reduced),
            Program(self._name, [*self._inputs, *given], results),
        )

    def _run_on_cpu(self, op: Operation, inputs: Mapping[str, Any], results: Mapping[str, Array]) -> None:
        def finish(parts: list[tuple[np.ndarray, ...]]) -> None:
            for each, of_pieces in zip(self._sums, zip(*parts, strict=True), strict=True):
                np.copyto(results[each.name], sum(of_pieces), casting="unsafe")

        split = [inputs[each.name] for each in of_kind(self._inputs, Kind.ROWS, Kind.PER_ROW)]
        split += [results[each.name] for each in of_kind(self._results, Kind.ROWS, Kind.PER_ROW)]
        shared = [inputs[each.name] for each in of_kind(self._inputs, Kind.COLUMNS, Kind.SINGLE)]
        shared += [np.float32(inputs[each.name]) for each in of_kind(self._inputs, Kind.NUMBER)]
        try:
            op.in_pieces(self._loop, split, *shared, finish=finish)
        except NumbaError as error:  # in an elementwise operation that the formula calls
            calls = Writer(self._name, self._inputs, self._results).calls
            snapshots = [each for formula, _ in calls for each in formula.snapshots]
            raise errors.explained(self._name, error, snapshots, partials=1) from None

    @functools.cached_property
    def _loop(self) -> cpu.Compiled:
        # With no fused multiply-add, each pass rounds an element alike, as the search for a maximum's ties needs.
        return cpu.compiled(boundscheck=False)(_defined(CpuWriter(self._name, self._inputs, self._results), False))


def _by_name(variables: Sequence[Variable | None], values: Sequence[Any]) -> dict[str, Any]:
    """Each value in the shape that its kind stands for."""
    shaped = {Kind.ROWS: as_rows, Kind.NUMBER: float}
    pairs = zip(variables, values, strict=True)
    return {each.name: shaped.get(each.kind, lambda a: a.reshape(-1))(value) for each, value in pairs if each}


def _defined(writer: Writer, on_gpu: bool) -> Callable[..., Any]:
    """The function of the writer's source, which tracebacks, profiles and `inspect.getsource` can read."""
    text = writer.source() + "\n"
    path = f"<{writer.name} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    scope = {
        "__name__": __name__,
        **_names(on_gpu),
        **{f"T{number}": TypeVar(f"T{number}") for number in range(len(writer.inputs))},
        **{f"call{number}": formula.function(on_gpu, by) for number, (formula, by) in enumerate(writer.calls)},
    }
    # The function's own name must not hide one that it calls.
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(text, path, "exec"), scope, defined)
    return defined[writer.name]


@functools.cache
def _names(on_gpu: bool) -> dict[str, Any]:
    """All that the source may refer to on one device."""
    names = {"np": np, "math": math, "float32": np.float32, "where": row_formulas.where}
    in_math = {name: function.__name__ for name in rules.RULES if (function := rules.math_function(name))}
    if not on_gpu:
        names |= {name: getattr(np, name, None) or getattr(math, name) for name in (*in_math, "divide", "rint")}
        return names | {name: getattr(cpu_math, name) for name in _QUICK} | row_formulas.ON_CPU
    from numba.cuda import libdevice

    names |= {name: getattr(libdevice, f"{each}f") for name, each in (in_math | {"rint": "rint"}).items()}
    names |= {name: getattr(gpu_math, name) for name in _QUICK} | row_formulas.ON_GPU
    names |= {name: getattr(params, name) for name in ("In", "Out", "Const", "Shared")}
    names |= {"divide": libdevice.fast_fdividef, "T": TypeVar("T")}
    return names | {"cuda": cuda, "ptx": ptx, "rows": rows, "column_sums": column_sums}
