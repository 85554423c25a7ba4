"""`neuron_model`, which reads a user's class, and the function that takes a cell of any model through a step.

In compiled code, `self` is a record of float32 fields on the stack. It is filled from the table of values, handed to
the model's `step`, and its state variables are stored again. Once `step` is inlined, the record is only registers.
"""

import dis
import functools
import inspect
import linecache
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, overload

import numba
import numpy as np
from numba.core import cgutils

from workbench_kernels.compiling import compat, literals, safety
from workbench_kernels.spiking.floating import tables

State: TypeAlias = Annotated[float, "State"]
Class = TypeVar("Class", bound=type)

CURRENT = "I_e"
_NEGLIGIBLE = np.float32(1e-30)
_RESERVED = ("name", "size", "model", "population", "self")


@dataclass(frozen=True, eq=False)
class Model:
    """What `neuron_model` found in a class. A default of None means that the value must be given."""

    cls: type
    name: str
    parameters: dict[str, float | None]
    states: dict[str, float | None]
    constants: tuple[str, ...]  # what `prepare` works out for `step`
    fields: tuple[str, ...]  # the rows of the table of values: the state variables, and then all else that `step` reads
    step: FunctionType
    prepare: Callable[..., None] | None

    def row(self, field: str) -> int:
        return tables.FIRST_FIELD + self.fields.index(field)

    @functools.cached_property
    def current_problem(self) -> str | None:
        """Why a current that is added to I_e in each step would not take full effect, or None if it would."""
        if CURRENT not in self.parameters or CURRENT not in self.fields or not _mentions(self.step, CURRENT):
            return f"{self.name}.step reads none"
        if any(_mentions(each, CURRENT) for each in _prepare_methods(self.cls)):
            return f"{self.name}.prepare reads that too, and does not run in each step; read it only in step"
        return None

    def code(self) -> "Code":
        """Equal from call to call until something that `step` uses is edited."""
        step = self.step if self.step is getattr(self.cls, "_unchecked_step", None) else safety.checked(self.step)
        return Code(self.fields, tuple(self.states), literals.with_precision(step, np.float32))


class Code(NamedTuple):
    """All of a model that shapes the compiled loop."""

    fields: tuple[str, ...]
    states: tuple[str, ...]
    step: FunctionType


@overload
def neuron_model(cls: Class, /, *, boundscheck: bool = ...) -> Class: ...
@overload
def neuron_model(*, boundscheck: bool = ...) -> Callable[[Class], Class]: ...
def neuron_model(cls: Any = None, /, *, boundscheck: bool = True) -> Any:
    """Make a class into a neuron model, which is compiled into the simulator's own loop on a GPU and on the CPU.

    An attribute annotated `spiking.State` is a state variable, and any other is a parameter. Each is float32, and
    `Network.population` takes one value for all neurons or one for each.

    `step(self, excitation, inhibition, dt)` takes one neuron through one step of `dt` ms, and returns whether it
    spikes. `excitation` is the sum of the positive weights that arrive, and `inhibition` that of the negative ones. It
    may use arithmetic, `math`, loops and plain functions. An optional `prepare(self, dt)` runs on the host in float64
    whenever parameters change, and sets further attributes for `step` to read.

    A bad index or endless recursion in `step` raises, unless the decorator is `@neuron_model(boundscheck=False)`.

    >>> @spiking.neuron_model
    ... class Integrator:
    ...     drive: float = 0.25
    ...     v: spiking.State = 0.0
    ...
    ...     def step(self, excitation, inhibition, dt):
    ...         self.v += dt * self.drive + excitation + inhibition
    ...         if self.v >= 1:
    ...             self.v = 0
    ...             return True
    ...         return False
    >>> net = spiking.Network(dt_ms=1.0)
    >>> net.population("p", 2, model=Integrator, drive=[0.25, 0.5])
    >>> spiking.Simulator(net).run(8).counts("p").tolist()
    [2, 4]
    """
    if cls is None:
        return functools.partial(neuron_model, boundscheck=boundscheck)
    if not isinstance(cls, type):
        raise TypeError(f"neuron_model decorates a class, got {cls!r}")
    setattr(cls, "_is_neuron_model", True)  # noqa: B010
    step = describe(cls).step
    setattr(cls, "_unchecked_step", None if boundscheck else step)  # noqa: B010  (a subclass's own step is checked)
    return cls


def is_model(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "_is_neuron_model")


def describe(cls: type) -> Model:
    """The class as it is now."""
    name, (parameters, states) = cls.__name__, declarations(cls)
    step, prepare = getattr(cls, "step", None), getattr(cls, "prepare", None)
    if not isinstance(step, FunctionType) or step.__code__.co_argcount != 4:
        place = _place(step, step.__code__.co_firstlineno) if isinstance(step, FunctionType) else ""
        raise TypeError(f"{name} needs a method step(self, excitation, inhibition, dt){place}")
    if prepare is not None and (not isinstance(prepare, FunctionType) or prepare.__code__.co_argcount != 2):
        raise TypeError(f"{name}.prepare must be a method prepare(self, dt)")
    constants: dict[str, float | None] = {}
    for method in _prepare_methods(cls):
        for attribute, is_stored, line in _uses_of_self(method):
            if attribute in states:
                raise TypeError(f"{name}.prepare cannot use the state variable {attribute!r}{_place(method, line)}")
            if is_stored:
                constants[attribute] = None
    known, read = states | parameters | constants, set()
    for attribute, is_stored, line in _uses_of_self(step):
        if attribute is None:  # self is handed to a function, which may read anything
            read |= set(known)
        elif problem := _misuse(cls, attribute, is_stored, states, known):
            raise TypeError(f"{name}.step {problem}{_place(step, line)}")
        read.add(attribute)
    for helper in _with_helpers(step)[1:]:
        for store in (each for each in dis.get_instructions(helper) if each.opname == "STORE_ATTR"):
            if store.argval in known and (problem := _misuse(cls, store.argval, True, states, known)):
                raise TypeError(f"{name}.step calls {helper.__name__}, which {problem}{_place(helper, _line(store))}")
    fields = tuple(each for each in known if each in states or each in read)
    return Model(
        cls, name, parameters, states, tuple(each for each in constants if each in fields), fields, step, prepare
    )


def defaults(cls: type) -> dict[str, float | None]:
    parameters, states = declarations(cls)
    return parameters | states


def declarations(cls: type) -> tuple[dict[str, float | None], dict[str, float | None]]:
    """The defaults of the parameters, and those of the state variables."""
    is_state: dict[str, bool] = {}
    for base in reversed(cls.__mro__[:-1]):
        for name, annotation in inspect.get_annotations(base).items():
            is_state[name] = annotation == State or (isinstance(annotation, str) and annotation.endswith("State"))
        for name, value in vars(base).items():
            if isinstance(value, numbers.Real) and not name.startswith("_"):
                is_state.setdefault(name, False)
    parameters: dict[str, float | None] = {}
    states: dict[str, float | None] = {}
    for name, changes in is_state.items():
        default = getattr(cls, name, None)
        if name in _RESERVED:
            raise TypeError(f"{cls.__name__} cannot have an attribute {name!r}, which Network.population uses itself")
        if not isinstance(default, numbers.Real | None):
            raise TypeError(f"the default of {cls.__name__}.{name} must be one number, got {default!r}")
        (states if changes else parameters)[name] = None if default is None else float(default)
    return parameters, states


def _prepare_methods(cls: type) -> list[FunctionType]:
    """One `prepare` may call its parent's."""
    return [vars(base)["prepare"] for base in reversed(cls.__mro__) if vars(base).get("prepare")]


def _with_helpers(function: FunctionType) -> list[FunctionType]:
    """The function, and those that it names, and so on."""
    found = [function]
    for each in found:
        names = _names(each.__code__)
        outside = [cell.cell_contents for cell in each.__closure__ or () if _is_set(cell)]
        outside += [each.__globals__[name] for name in names if name in each.__globals__]
        owners = [vars(value) for value in outside if isinstance(value, ModuleType | type)]
        for value in [*outside, *(owner[name] for owner in owners for name in names if name in owner)]:
            helper = getattr(value, "py_func", value)
            if isinstance(helper, FunctionType) and helper not in found:
                found.append(helper)
    return found


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that the code uses, with those of the functions inside it."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _is_set(cell: CellType) -> bool:
    """The cell of a helper that is defined after the class is still empty when the class is decorated."""
    return cell != CellType()


def _mentions(function: FunctionType, attribute: str) -> bool:
    return any(attribute in _names(each.__code__) for each in _with_helpers(function))


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _uses_of_self(function: FunctionType) -> Iterator[tuple[Any, bool, int]]:
    """Each attribute that a method takes from `self` (None for `self` as a whole), whether it stores, and the line."""
    own_name, follows_self, line = function.__code__.co_varnames[0], False, function.__code__.co_firstlineno
    previous_attribute = None
    for step in dis.get_instructions(function):
        line = _line(step) or line
        if step.opname in ("EXTENDED_ARG", "COPY"):
            continue
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
        if follows_self:
            yield (step.argval if is_attribute else None), step.opname == "STORE_ATTR", line
        elif step.opname == "STORE_ATTR" and previous_attribute == "SWAP":  # as in self.v += 1
            yield step.argval, True, line
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        follows_self = ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and names[-1] == own_name
        previous_attribute = step.opname


def _misuse(cls: type, attribute: str, is_stored: bool, states: dict[str, Any], known: dict[str, Any]) -> str | None:
    if attribute not in known and callable(getattr(cls, attribute, None)):
        return f"calls the method {attribute!r}; make it a plain function outside the class, which may be passed self"
    if attribute not in known:
        return f"uses self.{attribute}, which is not declared; the model has {', '.join(known) or 'no attributes'}"
    if is_stored and attribute not in states:
        return f"changes the parameter {attribute!r}; declare it as `{attribute}: spiking.State` to keep the change"
    return None


def _place(function: Any, line: int) -> str:
    path = function.__code__.co_filename
    return f'\n  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'.rstrip()


def cell_stepper(codes: Sequence[Code], *, on_gpu: bool) -> Callable[..., Any]:
    """A function that takes a cell through a step, and gives its count of spikes and whether its state is finite."""
    scope: dict[str, Any] = {"__name__": __name__, "np": np, "flushed": _flushed}
    lines = [
        "def step_cell(values, cell, stride, excitation, inhibition, current, dt):",
        f"    kind, quantum = {_element(tables.KIND)}, {_element(tables.QUANTUM)}",
        "    arriving = np.float32(excitation) * quantum, np.float32(inhibition) * quantum",
    ]
    for kind, model in enumerate(codes):
        place = {name: _element(tables.FIRST_FIELD + row) for row, name in enumerate(model.fields)}
        scope |= {f"step{kind}": model.step, f"blank{kind}": _blank_record(model.fields, on_gpu)}
        is_finite = " & ".join(f"(abs(self{kind}.{name}) < np.float32(np.inf))" for name in model.states) or "True"
        body = [
            f"self{kind} = blank{kind}()",
            *(f"self{kind}.{name} = {place[name]}" for name in model.fields),
            f"self{kind}.{CURRENT} += current" if CURRENT in model.fields and CURRENT not in model.states else "pass",
            f"fires{kind} = step{kind}(self{kind}, arriving[0], arriving[1], dt)",
            *(f"{place[name]} = flushed(self{kind}.{name})" for name in model.states),
            f"return np.int32(0 if fires{kind} is None else 1 if fires{kind} else 0), {is_finite}",
        ]
        lines += [f"    if kind == np.float32({kind}):", *(f"        {line}" for line in body)]
    lines.append("    return np.int32(excitation), True")  # an input line sends on what it was given
    exec(compile("\n".join(lines), "<step_cell>", "exec"), scope)
    return scope["step_cell"]


def _flushed(value: float) -> float:
    """A decaying current would end as a subnormal number for good, and those make a CPU several times slower."""
    return np.float32(0) if abs(value) < _NEGLIGIBLE else value  # type: ignore[return-value]


def _element(row: int) -> str:
    return f"values[np.uint32({row} * stride + np.int64(cell))]"


@functools.cache
def _blank_record(fields: tuple[str, ...], on_gpu: bool) -> Any:
    dtype = np.dtype([(name, np.float32) for name in fields or ("unused",)], align=True)
    record = compat.element_type(dtype) if on_gpu else numba.from_dtype(dtype)

    def blank(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return cgutils.alloca_once(builder, context.get_data_type(record))

        return record(), generate

    return (compat.intrinsic if on_gpu else numba.extending.intrinsic)(blank)
