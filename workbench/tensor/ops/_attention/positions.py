"""Two rules for arithmetic on heads and positions in a user's function.

- Sums and differences of int32 stay int32, as in NumPy. Numba would make `query - key` an int64, and a GPU takes
  several times as long to turn one of those into a float.
- A power with a variable exponent is a float. Numba would make `2 ** -head` the integer 0.
"""

import functools
import hashlib
import operator
from pathlib import Path
from typing import Any

import numpy as np

from workbench_kernels.compiling import rewriting
from workbench_kernels.compiling.compat import FrontEnd, types

MARK = f"arithmetic on positions ({hashlib.sha256(Path(__file__).read_bytes()).hexdigest()})"
_SUMS = operator.add, operator.sub, operator.iadd, operator.isub, operator.neg
_POWERS = operator.pow, operator.ipow


class _Rewriter(rewriting.Rewriter):
    def assignment(self, statement: Any) -> None:
        step = statement.value
        is_power = rewriting.operation_of(step) in ("binop", "inplace_binop") and step.fn in _POWERS
        if is_power and not self._is_small_literal(step.rhs):
            step.lhs = self.assigned(self.call(np.float32, step.lhs), step.lhs)
        is_sum = rewriting.operation_of(step) in ("binop", "inplace_binop", "unary") and step.fn in _SUMS
        if is_sum and (operands := [each for each in step.list_vars() if not self._is_small_literal(each)]):
            result = self.assigned(step, statement.target)
            statement.value = self.call(_narrowed(self.front_end), result, operands[0], operands[-1])

    def _is_small_literal(self, variable: Any) -> bool:
        step = self.definition(variable)
        # The pass for literals has put each one through a conversion.
        if (
            rewriting.operation_of(step) == "call"
            and getattr(self.definition(step.func), "name", "") == rewriting.INSERTED
        ):
            return self._is_small_literal(step.args[0])
        return type(value := self.constant(variable)) is int and 0 <= value < 2**30


@functools.cache
def _narrowed(front_end: FrontEnd) -> Any:
    def narrow(typing_context: Any, result: Any, left: Any, right: Any) -> Any:
        kind = types.int32 if result == types.int64 and left == right == types.int32 else result

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if context.enable_nrt:
                context.nrt.incref(builder, result, values[0])
            return context.cast(builder, values[0], result, kind)

        return kind(result, left, right), generate

    return front_end.intrinsic(narrow)


rewriting.register(_Rewriter, lambda marks: MARK in marks)
