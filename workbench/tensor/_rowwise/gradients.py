"""The gradients of a row formula, by applying the rules of differentiation from its result back to its arguments.

Each reduction in the backward pass costs a pass over the row, unless it can share one. So a gradient is kept as a sum
of terms, each a row times a number. Its total is then a sum of the rows' totals, which need not wait for the numbers.
LayerNorm's backward pass has two rounds of reductions in this way, and would otherwise have four.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workbench.tensor._derivatives import expressions, rules
from workbench.tensor._derivatives.expressions import Expression, as_float, node
from workbench.tensor._rowwise.tracing import WIDTH, total

Term = tuple[Expression, Expression]  # a row, or else 1, and the number that multiplies it

_ONE = as_float(1)
_MOST_TERMS = 2  # that are multiplied by a row one by one; more are added up first


def gradients(result: Expression, is_row: bool, dy: Expression, wanted: Sequence[Expression]) -> list[Expression]:
    """Those of the `wanted` arguments, for one row. `is_row` says whether the formula gives a row."""
    steps, changing = expressions.in_order([result]), set(wanted)
    for step in steps:
        if not step.is_condition and not changing.isdisjoint(step.operands):
            changing.add(step)
    terms: dict[Expression, list[Term]] = defaultdict(list)
    terms[result] = [(_ONE, dy)] if not is_row else [(dy, _ONE)] if result.is_row else [(_ONE, total(dy))]
    for step in reversed(steps):
        if step in changing and step.operands and terms[step]:
            for operand, passed in _passed_back(step, _merged(terms[step]), changing):
                terms[operand] += _summed(passed) if step.is_row and not operand.is_row else passed
    return [_added(_merged(terms[each])) for each in wanted]


def _passed_back(
    step: Expression, terms: list[Term], changing: set[Expression]
) -> Iterator[tuple[Expression, list[Term]]]:
    if step.name == "sum":
        yield step.operands[0], terms
    elif step.name == "max":
        ties = as_float(step.operands[0] == step)
        yield step.operands[0], [(ties, _added(terms) / total(ties))]
    else:
        for operand, slope in _slopes(step):
            if slope is not None and operand in changing:
                yield operand, _times(step.name, as_float(slope), terms)


def _slopes(step: Expression) -> Iterable[tuple[Expression, Any]]:
    if step.name == "call":
        formula, _ = step.detail
        return [(each, node("call", *step.operands, detail=(formula, i))) for i, each in enumerate(step.operands)]
    inner = step.operands
    if step.name == "log":
        inner = tuple(each for each in inner[0].operands if inner[0].name == "add" and not each.is_constant(1))
    if step.name in ("log", "log1p") and len(inner) == 1 and inner[0].name == "exp":
        return zip(inner[0].operands, rules.RULES["softplus"](step, *inner[0].operands), strict=True)
    return zip(step.operands, rules.RULES[step.name](step, *step.operands), strict=True)


def _times(name: str, slope: Expression, terms: list[Term]) -> list[Term]:
    if not slope.is_row:
        return [(row, rules.chained(name, slope, number)) for row, number in terms]
    if len(terms) > _MOST_TERMS:
        terms = [(_added(terms), _ONE)]
    return [(rules.chained(name, slope, row), number) for row, number in terms]


def _summed(terms: list[Term]) -> list[Term]:
    """For a number that was used in every column."""
    return [(_ONE, _product(total(row), number)) for row, number in terms if not _is_centred(row)]


def _is_centred(row: Expression) -> bool:
    """Whether it is x - x.mean(), whose total is 0."""
    return row.name == "subtract" and row.operands[1] is total(row.operands[0]) / WIDTH


def _merged(terms: list[Term]) -> list[Term]:
    """The same sum with each row once, and then with each number once."""
    by_row: dict[Expression, Expression] = {}
    for row, number in terms:
        by_row[row] = by_row[row] + number if row in by_row else number
    by_number: dict[Expression, Expression] = {}
    for row, number in by_row.items():
        by_number[number] = by_number[number] + row if number in by_number else row
    return [(row, number) for number, row in by_number.items()]


def _product(row: Expression, number: Expression) -> Expression:
    return rules.chained("multiply", number, row)


def _added(terms: list[Term]) -> Expression:
    """A plain number goes first, so that each other term is one fused multiply-add."""
    products = sorted((_product(*each) for each in terms), key=lambda each: each.is_row)
    return functools.reduce(operator.add, products, as_float(0))
