"""Writing a row formula's expressions out as the Python source of a GPU kernel or a CPU loop.

Either one makes a pass over the row for each round of reductions, and a last one for the results. A pass works out
again whatever it needs of the row, so only single numbers are kept from one pass to the next.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from workbench.tensor._derivatives import expressions
from workbench.tensor._derivatives.expressions import OPERATORS, REDUCTIONS, Expression
from workbench.tensor._rowwise.tracing import WIDTH

Lines = list[str]


class Kind(enum.StrEnum):
    ROWS = "[rows, D]"
    COLUMNS = "[D]"  # as a result, summed over the rows
    PER_ROW = "[rows]"
    SINGLE = "[1]"  # a 0-d array
    NUMBER = "a number"


class Variable(NamedTuple):
    """An input or a result. Its name has a suffix wherever it stands in the source, so that none is ever taken."""

    name: str
    kind: Kind
    expression: Expression


class Writer:
    """What the two devices have in common. The first of the inputs holds rows, and so gives the shape."""

    def __init__(self, name: str, inputs: Sequence[Variable], results: Sequence[Variable]) -> None:
        self.name, self.inputs, self.results, self.like = name, inputs, results, f"{inputs[0].name}_in"
        self.steps = expressions.in_order(each.expression for each in results)
        self.calls = {each.detail: None for each in self.steps if each.name == "call"}
        self.names = {each.expression: f"{each.name}_" for each in inputs} | {WIDTH: "width"}
        unnamed = [each for each in self.steps if each not in self.names and not each.is_constant()]
        self.names |= {each: f"v{number}" for number, each in enumerate(unnamed)}
        self.names |= {each: _literal(each.detail) for each in self.steps if each.is_constant()}

    def source(self) -> str:
        raise NotImplementedError

    def passes(self) -> Lines:
        """All the work for one row."""
        lines = []
        for stage in range(max(each.stage for each in self.steps) + 1):
            reductions = [each for each in self.steps if each.name in REDUCTIONS and each.stage == stage]
            lines += self.reduce(reductions) if reductions else []
            lines += self.assignments(each for each in self.steps if each.stage == stage and not each.is_row)
        if in_columns := of_kind(self.results, Kind.ROWS, Kind.COLUMNS):
            lines += self.write_columns(in_columns)
        return lines + [line for each in of_kind(self.results, Kind.PER_ROW) for line in self.write_number(each)]

    def reduce(self, reductions: list[Expression]) -> Lines:
        raise NotImplementedError

    def write_columns(self, results: list[Variable]) -> Lines:
        raise NotImplementedError

    def write_number(self, result: Variable) -> Lines:
        raise NotImplementedError

    def for_one_column(self, results: Iterable[Expression]) -> tuple[list[Variable], Lines]:
        """The inputs that these expressions read in each column, and the lines that work them out from those."""
        steps = expressions.in_order(results, lambda each: each.is_row)
        needed = set(steps)
        return [each for each in self.inputs if each.expression in needed], self.assignments(steps)

    def assignments(self, steps: Iterable[Expression]) -> Lines:
        return [
            f"{self.names[each]} = {self.formula(each, [self.names[operand] for operand in each.operands])}"
            for each in steps
            if each.operands and each.name not in REDUCTIONS
        ]

    def formula(self, step: Expression, operands: list[str]) -> str:
        if step.name in OPERATORS:
            return f" {OPERATORS[step.name][0]} ".join(operands)
        if step.name == "negative":
            return f"-{operands[0]}"
        if step.name == "divide" and step.operands[1] is WIDTH:
            return f"per_column({', '.join(operands)})"
        if step.name == "clip":
            return "minimum(maximum({}, {}), {})".format(*operands)
        function = f"call{list(self.calls).index(step.detail)}" if step.name == "call" else step.name
        return f"{function}({', '.join(operands)})"


class CpuWriter(Writer):
    """A loop over a piece of the rows. It returns that piece's part of each sum over the rows."""

    def source(self) -> str:
        sums = [f"{each.name}_sums" for each in of_kind(self.results, Kind.COLUMNS)]
        parameters = [
            *(f"{each.name}_in" for each in of_kind(self.inputs, Kind.ROWS, Kind.PER_ROW)),
            *(f"{each.name}_out" for each in of_kind(self.results, Kind.ROWS, Kind.PER_ROW)),
            *(f"{each.name}_in" for each in of_kind(self.inputs, Kind.COLUMNS, Kind.SINGLE)),
            *(f"{each.name}_" for each in of_kind(self.inputs, Kind.NUMBER)),
        ]
        of_row = [
            *(f"{each.name}_row = {each.name}_in[row]" for each in of_kind(self.inputs, Kind.ROWS)),
            *(f"{each.name}_ = {each.name}_in[row]" for each in of_kind(self.inputs, Kind.PER_ROW)),
            *(f"{each.name}_results = {each.name}_out[row]" for each in of_kind(self.results, Kind.ROWS)),
        ]
        body = [
            f"count, columns = {self.like}.shape",
            "width = float32(columns)",
            *(f"{each.name}_ = {each.name}_in[0]" for each in of_kind(self.inputs, Kind.SINGLE)),
            *(f"{each} = np.zeros(columns)" for each in sums),
            *_block("for row in range(count):", of_row, self.passes()),
            f"return ({''.join(f'{each}, ' for each in sums)})",
        ]
        return "\n".join(_block(f"def {self.name}({', '.join(parameters)}):", body))

    def reduce(self, reductions: list[Expression]) -> Lines:
        forms = {
            "sum": ("{0}_so_far = 0.0", "{0}_so_far = add_in_any_order({0}_so_far, {1})", "{0} = float32({0}_so_far)"),
            "max": ("{0}_so_far = LOWEST_RANK", "{0}_so_far = max({0}_so_far, rank({1}))", "{0} = ranked({0}_so_far)"),
        }
        starts, updates, ends = (
            [forms[each.name][part].format(self.names[each], self.names[each.operands[0]]) for each in reductions]
            for part in range(3)
        )
        return [*starts, *self._loop([each.operands[0] for each in reductions], updates), *ends]

    def write_columns(self, results: list[Variable]) -> Lines:
        forms = {Kind.ROWS: "{}_results[j] = {}", Kind.COLUMNS: "{}_sums[j] += {}"}
        stores = [forms[each.kind].format(each.name, self.names[each.expression]) for each in results]
        return self._loop([each.expression for each in results], stores)

    def write_number(self, result: Variable) -> Lines:
        return [f"{result.name}_out[row] = {self.names[result.expression]}"]

    def _loop(self, results: list[Expression], uses: Lines) -> Lines:
        inputs, lines = self.for_one_column(results)
        loads = [f"{each.name}_ = {each.name}_{'row' if each.kind is Kind.ROWS else 'in'}[j]" for each in inputs]
        return _block("for j in range(columns):", loads, lines, uses)


class GpuWriter(Writer):
    """A kernel for `RowKernel`, in which each thread works on one row."""

    pack_loop: tuple[str, ...] = ("for pack in ptx.rolled(row.packs):",)
    tuning_parameters: tuple[str, ...] = ()
    fetch = "rows.fetch({0}_in, {0}_buffer, {1})"

    def __init__(self, name: str, inputs: Sequence[Variable], results: Sequence[Variable]) -> None:
        super().__init__(name, inputs, results)
        # Later passes look for the elements that equal a maximum, so each must round them in the same way.
        self._compared = set(expressions.in_order(each for each in self.steps if each.name == "max"))

    def source(self) -> str:
        def element(number: int, each: Variable) -> str:
            return "T" if each.kind is Kind.ROWS else f"T{number}"

        parameters = [
            *(
                f"{each.name}_: float32" if each.kind is Kind.NUMBER else f"{each.name}_in: In[{element(i, each)}]"
                for i, each in enumerate(self.inputs)
            ),
            *(f"{each.name}_out: Out[{'T' if each.kind is Kind.ROWS else 'float32'}]" for each in self.results),
            *self.tuning_parameters,
            "layout: rows.Layout",
            *(f"{each.name}_buffer: Shared[T]" for each in of_kind(self.inputs, Kind.ROWS)),
        ]
        start = [
            f"row = rows.locate({self.like}, layout)",
            "ptx.release_next_kernel()",
            *self.fetches("row"),
            f"vector, width = ptx.vector_length({self.like}), float32({self.like}.shape[1])",
            *(f"{each.name}_ = ptx.load_floats({each.name}_in, 0, 1)[0]" for each in of_kind(self.inputs, Kind.SINGLE)),
            *(f"{each.name}_results = cuda.local.array(vector, float32)" for each in of_kind(self.results, Kind.ROWS)),
        ]
        head = _block(f"def {self.name}(", [f"{each}," for each in parameters])
        return "\n".join([*head, *_block("):", start, self.body())])

    def body(self) -> Lines:
        return [*self.read_numbers(), "rows.wait()", *self.passes()]

    def fetches(self, row: str) -> Lines:
        return [self.fetch.format(each.name, row) for each in of_kind(self.inputs, Kind.ROWS)]

    def read_numbers(self) -> Lines:
        return [f"{each.name}_ = rows.read_number({each.name}_in, row)" for each in of_kind(self.inputs, Kind.PER_ROW)]

    def read(self, each: Variable) -> str:
        if each.kind is Kind.ROWS:
            return f"rows.read({each.name}_in, {each.name}_buffer, row, pack, ZERO)"
        return f"rows.read_columns({each.name}_in, {self.like}, row, pack)"

    def formula(self, step: Expression, operands: list[str]) -> str:
        if step.is_row and step in self._compared and step.name in ("add", "subtract", "multiply"):
            first, second = operands
            return f"unfused_{step.name}({first}, {second})"
        return super().formula(step, operands)

    def reduce(self, reductions: list[Expression]) -> Lines:
        starts, updates, ends = [], [], []
        for name, neutral, update in (
            ("sum", "ZERO", "{0} += {1}"),
            ("max", "MINUS_INFINITY", "{0} = maximum({0}, {1})"),
        ):
            pairs = [(self.names[each], self.names[each.operands[0]]) for each in reductions if each.name == name]
            totals = [so_far for so_far, _ in pairs]
            starts += [f"{each} = {neutral}" for each in totals]
            updates += [update.format(so_far, f"rows.inside(row, pack, i, {new}, {neutral})") for so_far, new in pairs]
            for start in range(0, len(totals), 2):
                ends += self.across_threads(name, totals[start : start + 2])
        return [*starts, *self._loop([each.operands[0] for each in reductions], updates, []), *ends]

    def write_columns(self, results: list[Variable]) -> Lines:
        forms = {Kind.ROWS: "{}_results[i] = {}", Kind.COLUMNS: "{}_sums[pack, i] += {}"}
        stores = [forms[each.kind].format(each.name, self.names[each.expression]) for each in results]
        writes = [
            f"rows.write({each.name}_out, {self.like}, row, pack, {each.name}_results)"
            for each in of_kind(results, Kind.ROWS)
        ]
        return self._loop([each.expression for each in results], stores, writes)

    def write_number(self, result: Variable) -> Lines:
        return _block("if rows.is_leader(row):", [f"{result.name}_out[row.number] = {self.names[result.expression]}"])

    def across_threads(self, name: str, values: list[str]) -> Lines:
        """Finish one or two reductions of this name."""
        function = {"sum": ("total", "totals"), "max": ("largest", "two_largest")}[name][len(values) - 1]
        return [f"{', '.join(values)} = rows.{function}(row, {', '.join(values)})"]

    def each_pack(self, lines: Lines) -> Lines:
        for head in reversed(self.pack_loop):
            lines = _block(head, lines)
        return lines

    def _loop(self, results: list[Expression], uses: Lines, after: Lines) -> Lines:
        inputs, lines = self.for_one_column(results)
        reads = [f"{each.name}_pack = {self.read(each)}" for each in inputs]
        elements = [f"{each.name}_ = {each.name}_pack[i]" for each in inputs]
        return self.each_pack([*reads, *_block("for i in ptx.unrolled(vector):", elements, lines, uses), *after])


class ColumnSumWriter(GpuWriter):
    """A kernel in which a thread works through many rows, and keeps its part of the sums over them in registers.

    It has the shape of RMSNorm's backward kernel; see `workbench_kernels.tensor.column_sums`.
    """

    pack_loop = "for pack in ptx.unrolled(packs):", "if pack < busy:"
    tuning_parameters = "packs: Const[int]", "is_full: Const[bool]"
    fetch = "column_sums.fetch({0}_in, {0}_buffer, {1}, packs)"

    def __init__(
        self, name: str, inputs: Sequence[Variable], results: Sequence[Variable], held: Sequence[Kind]
    ) -> None:
        """The inputs of the `held` kinds are kept in registers too."""
        super().__init__(name, inputs, results)
        self._held = of_kind(inputs, *held)

    def body(self) -> Lines:
        sums, buffer = of_kind(self.results, Kind.COLUMNS), f"{self.inputs[0].name}_buffer"
        registers = [*(f"{each.name}_sums" for each in sums), *(f"{each.name}_held" for each in self._held)]
        held = {kind: [each.name for each in of_kind(self._held, kind)] for kind in Kind}
        one_row = [
            f"following = column_sums.following({self.like}, row, layout, {sums[0].name}_out)",
            *self.fetches("following"),
            "ptx.commit_copies()",
            *self.read_numbers(),
            "busy = packs if is_full else row.packs",
            "ptx.await_older_copies()",
            *(f"column_sums.hold_row({e}_in, {e}_buffer, row, packs, busy, {e}_held)" for e in held[Kind.ROWS]),
            *self.passes(),
            "row = following",
        ]
        return [
            "ptx.commit_copies()",
            "turn = 0",
            *(f"{each} = cuda.local.array((packs, vector), float32)" for each in registers),
            *(f"column_sums.clear({each}, packs, vector)" for each in registers),
            *(f"column_sums.hold({e}_in, {self.like}, row, packs, {e}_held)" for e in held[Kind.COLUMNS]),
            *_block(f"while row.number - cuda.threadIdx.y < {self.like}.shape[0]:", one_row),
            *(f"column_sums.write_part({e.name}_out, {buffer}, row, layout, packs, {e.name}_sums)" for e in sums),
        ]

    def across_threads(self, name: str, values: list[str]) -> Lines:
        call = f"column_sums.{'totals' if name == 'sum' else 'maxima'}({values[0]}, {values[-1]}, turn)"
        return [f"{values[0]}, {values[1] if values[1:] else '_'} = {call}", "turn ^= 1"]

    def read(self, each: Variable) -> str:
        is_held = any(each is held for held in self._held)
        return f"ptx.take({each.name}_held, pack * vector, vector)" if is_held else super().read(each)


def of_kind(variables: Iterable[Variable], *kinds: Kind) -> list[Variable]:
    return [each for each in variables if each.kind in kinds]


def _literal(value: float) -> str:
    return f"float32({repr(value).replace('inf', 'math.inf').replace('nan', 'math.nan')})"


def _block(head: str, *parts: Lines) -> Lines:
    return [head, *(f"    {line}" for part in parts for line in part)]
