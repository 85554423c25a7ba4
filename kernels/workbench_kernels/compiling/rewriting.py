"""Passes over a function's Numba IR before its types are inferred, for a GPU and for the CPU alike.

A pass applies to the functions that are marked for it. A mark is an unused constant in the function's code, so it needs
no source, and is part of every cache key.
"""

from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import FrontEnd

UNKNOWN = object()
INSERTED = "inserted"  # what the functions that a pass inserts are called in the IR


def add_marks(function: FunctionType, *texts: str) -> None:
    function.__code__ = function.__code__.replace(co_consts=(*function.__code__.co_consts, *texts))


def marks(code: CodeType) -> list[str]:
    return [each for each in code.co_consts if isinstance(each, str)]


class Rewriter:
    """One pass over one function. A subclass changes each `assignment`, and may put new ones before it."""

    def __init__(self, front_end: FrontEnd, function: Any) -> None:
        self.front_end, self.ir, self._function = front_end, front_end.ir, function
        self.definitions = defaultdict(list)
        for block in function.blocks.values():
            for statement in (each for each in block.body if kind_of(each) == "Assign"):
                self.definitions[statement.target.name].append(statement.value)
        self._body: list[Any] = []

    def assignment(self, statement: Any) -> None:
        raise NotImplementedError

    def run(self) -> None:
        for block in self._function.blocks.values():
            self._body = []
            for statement in block.body:
                if kind_of(statement) == "Assign":
                    self.assignment(statement)
                self._body.append(statement)
            block.body = self._body

    def definition(self, value: Any) -> Any:
        """What a variable was assigned, or None if that happens in several places."""
        while kind_of(value) == "Var":
            found = self.definitions[value.name]
            value = found[0] if len(found) == 1 else None
        if operation_of(value) == "exhaust_iter":
            return self.definition(value.value)
        # `total, count = 0.0, 0` builds a tuple and takes it apart.
        if operation_of(value) == "static_getitem" and type(value.index) is int:
            whole = self.definition(value.value)
            if operation_of(whole) == "build_tuple" and 0 <= value.index < len(whole.items):
                return self.definition(whole.items[value.index])
        return value

    def constant(self, value: Any) -> Any:
        """A variable's value, or UNKNOWN."""
        value = self.definition(value)
        if kind_of(value) in ("Const", "Global", "FreeVar"):
            return value.value
        if operation_of(value) == "getattr":
            owner = self.constant(value.value)
            return getattr(owner, value.attr, UNKNOWN) if isinstance(owner, ModuleType) else UNKNOWN
        return UNKNOWN

    def call(self, function: Any, *arguments: Any) -> Any:
        return self.ir.Expr.call(self.named(function, arguments[0]), list(arguments), (), arguments[0].loc)

    def named(self, value: Any, beside: Any) -> Any:
        """A new variable that holds a Python object."""
        return self.assigned(self.ir.Global(INSERTED, value, beside.loc), beside)

    def assigned(self, value: Any, beside: Any) -> Any:
        """A new variable, which errors place on the line of the variable `beside`."""
        variable = beside.scope.redefine("$inserted", beside.loc)
        self._body.append(self.ir.Assign(value, variable, beside.loc))
        self.definitions[variable.name].append(value)
        return variable


def kind_of(node: Any) -> str:
    """Numba and numba-cuda each have their own classes for the same IR."""
    return type(node).__name__


def operation_of(node: Any) -> str | None:
    return node.op if kind_of(node) == "Expr" else None


_passes: list[tuple[type[Rewriter], Callable[[list[str]], Any]]] = []


def register(rewriter: type[Rewriter], applies: Callable[[list[str]], Any], *, first: bool = False) -> None:
    """Run a pass over every function for whose marks `applies` is true."""
    _passes.insert(0 if first else len(_passes), (rewriter, applies))


def _join_pipeline(front_end: FrontEnd) -> None:
    class Passes(front_end.rewrites.Rewrite):  # type: ignore[name-defined]
        def __init__(self, state: Any) -> None:
            """Numba offers a rewrite one block at a time, but ours need the whole function."""
            function = state.func_ir
            for rewriter, applies in _passes:
                if applies(marks(function.func_id.code)):
                    rewriter(front_end, function).run()
                    state.typingctx.refresh()  # so that it knows the intrinsics that were made just now
                    function._definitions = front_end.build_definitions(function.blocks)

    front_end.rewrites.register_rewrite("before-inference")(Passes)


for _front_end in compat.front_ends():
    _join_pipeline(_front_end)
