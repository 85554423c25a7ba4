"""`neuron_model` and `synapse_model`, which read a user's class. `floating.generated` turns it into compiled code."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, overload

import numpy as np

from workbench_kernels.compiling import literals, safety
from workbench_kernels.spiking import bytecode

State: TypeAlias = Annotated[float, "State"]
Noise: TypeAlias = Annotated[Any, "Noise"]
Time: TypeAlias = Annotated[float, "Time"]
Class = TypeVar("Class", bound=type)

CURRENT, WEIGHT = "I_e", "weight"
NEURON, SYNAPSE = "neuron", "synapse"
_ROLES = {"State": State, "Noise": Noise, "Time": Time}
# The keywords and columns beside which a model's own names appear.
_RESERVED = {
    NEURON: ("name", "size", "model", "population", "self"),
    SYNAPSE: ("source", "target", "delay", "trial", "weights", "delays", "inhibitory", "limit", "population", "self"),
}
_SYNAPSE_METHODS = {"advance": "elapsed", "on_pre": "post", "on_post": "post"}


class Called:
    """A base that tells type checkers about the constructor which `synapse_model` writes."""

    def __init__(self, *values: Any, **named: Any) -> None: ...


class Options(NamedTuple):
    """What a decorator was told. A subclass inherits it, but its own methods are checked."""

    kind: str
    dtype: np.dtype
    unchecked: tuple[FunctionType, ...] = ()


class Declarations(NamedTuple):
    """A default of None means that the value must be given."""

    parameters: dict[str, float | None]
    states: dict[str, float | None]
    noises: dict[str, Any]  # each one's Normal or Uniform
    times: tuple[str, ...]


class Shape(NamedTuple):
    """What a model's compiled code depends on, apart from its methods."""

    dtype: np.dtype
    # Where each lies among the model's 32-bit words: the state variables, the keys of the noises, and then the rest.
    words: tuple[tuple[str, int], ...]
    states: tuple[str, ...]
    noises: tuple[tuple[str, tuple[float, ...]], ...]  # with the numbers of a `random.Distribution`
    times: tuple[str, ...]
    inputs: int
    own_width: int  # the words of the state variables and the keys, which no two neurons or synapses share
    width: int


class Code(NamedTuple):
    shape: Shape
    methods: tuple[tuple[str, FunctionType], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What a decorator found in a class."""

    cls: type
    name: str
    dtype: np.dtype
    parameters: dict[str, float | None]
    states: dict[str, float | None]
    noises: dict[str, Any]
    times: tuple[str, ...]
    constants: tuple[str, ...]  # what `prepare` works out
    read: frozenset[str]  # by compiled code; the other parameters and constants are not stored
    methods: dict[str, FunctionType]
    prepare: Callable[..., None] | None

    @functools.cached_property
    def shape(self) -> Shape:
        size, words, width = self.dtype.itemsize // 4, [], 0
        for name in dict.fromkeys([*self.states, *self.noises, *self.parameters, *self.constants]):
            if name in self.states or name in self.noises or name in self.read:
                words.append((name, width))
                width += 2 if name in self.noises else size
        noises = tuple((name, tuple(map(float, each._keyed(0)))) for name, each in self.noises.items())
        own_width, inputs = size * len(self.states) + 2 * len(noises), len(input_names(self.cls))
        return Shape(self.dtype, tuple(words), tuple(self.states), noises, self.times, inputs, own_width, width)

    @property
    def read_constants(self) -> list[str]:
        return [name for name in self.constants if name in self.read]

    @functools.cached_property
    def words(self) -> dict[str, int]:
        return dict(self.shape.words)

    @functools.cached_property
    def current_problem(self) -> str | None:
        """Why a current that is added to I_e in each step would not take full effect, or None if it would."""
        if CURRENT not in self.parameters or not bytecode.mentions(self.methods["step"], CURRENT):
            return f"{self.name}.step reads none"
        if any(bytecode.mentions(each, CURRENT) for each in _prepare_methods(self.cls)):
            return f"{self.name}.prepare reads that too, and does not run in each step; read it only in step"
        return None

    def code(self) -> Code:
        """Equal from call to call until something that a method uses is edited."""
        unchecked = _options(self.cls).unchecked
        methods = (
            (name, literals.with_precision(each if each in unchecked else safety.checked(each), self.dtype))
            for name, each in self.methods.items()
        )
        return Code(self.shape, tuple(methods))

    def reads_of(self, target: "Model") -> tuple[str, ...]:
        """What a synapse's methods take from `post`, where that is a neuron of this model."""
        known, read = dict.fromkeys([*target.states, *target.parameters, *target.constants]), set()
        for name, method in self.methods.items():
            for attribute, _, line in bytecode.uses(method, 1) if name != "advance" else ():
                if attribute is not None and attribute not in known:
                    raise TypeError(
                        f"{self.name}.{name} uses post.{attribute}, and its target is a {target.name}, which has "
                        f"{', '.join(known) or 'no attributes'}{bytecode.place(method, line)}"
                    )
                read |= {attribute} if attribute else {each for each in known if bytecode.mentions(method, each)}
        return tuple(each for each in known if each in read)

    def also_read(self, names: Iterable[str]) -> "Model":
        return dataclasses.replace(self, read=self.read.union(names))


@overload
def neuron_model(cls: Class, /, *, dtype: Any = ..., boundscheck: bool = ...) -> Class: ...
@overload
def neuron_model(*, dtype: Any = ..., boundscheck: bool = ...) -> Callable[[Class], Class]: ...
def neuron_model(cls: Any = None, /, *, dtype: Any = None, boundscheck: bool = True) -> Any:
    """Make a class into a neuron model, which is compiled into the simulator's own loop on a GPU and on the CPU.

    An attribute annotated `spiking.State` is a state variable. One annotated `spiking.Noise` is drawn anew in each step
    from its `Normal` or `Uniform`, and one annotated `spiking.Time` is the step's start in ms. Any other is a
    parameter. `Network.population` takes one value of a parameter or state variable for all neurons, or one for each.

    `step(self, excitation, inhibition, dt)` takes one neuron through one step of `dt` ms, and returns whether it
    spikes. The arguments before `dt` are its inputs, of which it may have any number: each is the sum of what arrives
    there in this step. It may use arithmetic, `math`, loops and plain functions. An optional `prepare(self, dt)` runs
    on the host in float64 whenever parameters change, and sets further attributes for `step` to read.

    Args:
        dtype: "float64" for the state and the arithmetic, which are otherwise float32, or as in the parent class.
        boundscheck: With False, a bad index or endless recursion in `step` does not raise.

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
        return functools.partial(neuron_model, dtype=dtype, boundscheck=boundscheck)
    _register(cls, NEURON, dtype, boundscheck)
    return cls


@overload
def synapse_model(cls: Class, /, *, dtype: Any = ..., boundscheck: bool = ...) -> Class: ...
@overload
def synapse_model(*, dtype: Any = ..., boundscheck: bool = ...) -> Callable[[Class], Class]: ...
def synapse_model(cls: Any = None, /, *, dtype: Any = None, boundscheck: bool = True) -> Any:
    """Make a class into a synapse model, whose instances are passed as `Network.connect(..., plasticity=)`.

    Attributes, `prepare`, `dtype` and `boundscheck` are as for `neuron_model`. The state variable `weight` starts at
    connect's weights. The class is called with its other values: one for all, one for each synapse, or a distribution.

    `on_pre(self, post)` runs when a spike arrives, and returns what the target gets. An optional `on_post(self, post)`
    runs when the target has spiked. Both may read the target's state variables and parameters from `post`. An optional
    `advance(self, elapsed)` runs before either, with the ms since the synapse's last event. An optional `limit(self)`
    runs on the host, and gives the largest magnitude that `on_pre` can return.

    >>> @spiking.synapse_model
    ... class Fading:
    ...     kept: float = 0.9
    ...     weight: spiking.State
    ...
    ...     def on_pre(self, post):
    ...         self.weight *= self.kept
    ...         return self.weight
    >>> net = spiking.Network(dt_ms=1.0)
    >>> net.input("in", 1)
    >>> net.population("p", 1, model=spiking.LIF)
    >>> net.connect("in", "p", sources=0, targets=0, weights=8, plasticity=Fading(kept=0.5), name="fading")
    >>> recording = spiking.Simulator(net).run(4, {"in": [[0, 0], [2, 0]]}, states={"fading": {"weight": [0]}})
    >>> recording.state("fading", "weight")[0].tolist()
    [8.0, 4.0, 4.0, 2.0]
    """
    if cls is None:
        return functools.partial(synapse_model, dtype=dtype, boundscheck=boundscheck)
    model, fields, has_default = _register(cls, SYNAPSE, dtype, boundscheck), [], False
    for name, default in (model.parameters | model.states).items():
        is_keyword = name in model.states or (default is None and has_default)
        has_default |= default is not None
        field = dataclasses.field(default=dataclasses.MISSING if default is None else default, kw_only=is_keyword)
        fields += [(name, Any, field)] if name != WEIGHT else []
    # The class itself cannot be the dataclass, since not every attribute of it is an argument.
    made = dataclasses.make_dataclass(cls.__name__, fields, unsafe_hash=True)
    for name in ("__init__", "__repr__", "__hash__", "__eq__", "__dataclass_fields__"):
        setattr(cls, name, vars(made)[name])
    return cls


def _register(cls: Any, kind: str, dtype: Any, boundscheck: bool) -> Model:
    if not isinstance(cls, type):
        raise TypeError(f"{kind}_model decorates a class, got {cls!r}")
    if dtype is None:
        dtype = _options(cls).dtype if is_model(cls, kind) else np.float32
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f'dtype must be "float32" or "float64", got {dtype!r}')
    cls._model_options = options = Options(kind, np.dtype(dtype))  # type: ignore[attr-defined]
    model = describe(cls)
    if not boundscheck:
        cls._model_options = options._replace(unchecked=tuple(model.methods.values()))  # type: ignore[attr-defined]
    return model


def _options(cls: Any) -> Options:
    return cls._model_options


def is_model(value: object, kind: str = NEURON) -> bool:
    return isinstance(value, type) and hasattr(value, "_model_options") and _options(value).kind == kind


def dtype_of(cls: type) -> np.dtype:
    return _options(cls).dtype


def input_names(cls: type) -> tuple[str, ...]:
    if not is_model(cls):
        return ()
    code = cls.step.__code__  # type: ignore[attr-defined]
    return code.co_varnames[1 : code.co_argcount - 1]


def describe(cls: type) -> Model:
    """The class as it is now."""
    name, declared, methods = cls.__name__, declarations(cls), _methods(cls)
    prepare, varying = getattr(cls, "prepare", None), [*declared.states, *declared.noises, *declared.times]
    if prepare is not None and not _takes(prepare, 2):
        raise TypeError(f"{name}.prepare must be a method prepare(self, dt)")
    constants: dict[str, None] = {}
    for method in _prepare_methods(cls):
        for attribute, is_stored, line in bytecode.uses(method):
            if attribute in varying:
                what = "the state variable " * (attribute in declared.states)
                raise TypeError(f"{name}.prepare cannot use {what}{attribute!r}{bytecode.place(method, line)}")
            if is_stored:
                constants[attribute] = None
    known = list(dict.fromkeys([*varying, *declared.parameters, *constants]))
    read = frozenset().union(*(_reads(cls, key, each, declared, known) for key, each in methods.items()))
    return Model(cls, name, dtype_of(cls), *declared, tuple(constants), read, methods, prepare)


def defaults(cls: type) -> dict[str, float | None]:
    declared = declarations(cls)
    return declared.parameters | declared.states


def declarations(cls: type) -> Declarations:
    kind = SYNAPSE if is_model(cls, SYNAPSE) else NEURON
    roles: dict[str, str | None] = {WEIGHT: "State"} if kind == SYNAPSE else {}
    for base in reversed(cls.__mro__[:-1]):
        for name, annotation in inspect.get_annotations(base).items():
            text = annotation.rpartition(".")[2] if isinstance(annotation, str) else None
            roles[name] = next((key for key, role in _ROLES.items() if annotation == role or text == key), None)
        for name, value in vars(base).items():
            if isinstance(value, numbers.Real) and not name.startswith("_"):
                roles.setdefault(name, None)
    if kind == SYNAPSE and roles[WEIGHT] != "State":
        raise TypeError(f"{cls.__name__} must declare `weight: spiking.State`, which starts at connect's weights")
    found: dict[str | None, dict[str, Any]] = {role: {} for role in (None, *_ROLES)}
    for name, role in roles.items():
        default = getattr(cls, name, None)
        if name in _RESERVED[kind]:
            raise TypeError(f"{cls.__name__} cannot have an attribute {name!r}, a name that the network uses itself")
        if role == "Noise" and not hasattr(default, "_keyed"):
            raise TypeError(f"the noise {cls.__name__}.{name} needs a spiking.Normal or Uniform, got {default!r}")
        if role != "Noise" and not isinstance(default, numbers.Real | None):
            raise TypeError(f"the default of {cls.__name__}.{name} must be one number, got {default!r}")
        found[role][name] = float(default) if isinstance(default, numbers.Real) else default
    return Declarations(found[None], found["State"], found["Noise"], tuple(found["Time"]))


def _methods(cls: type) -> dict[str, FunctionType]:
    """Those that are compiled."""

    def refuse(method: Any, wanted: str) -> TypeError:
        place = bytecode.place(method) if isinstance(method, FunctionType) else ""
        return TypeError(f"{cls.__name__} needs a method {wanted}{place}")

    if is_model(cls):
        step: Any = getattr(cls, "step", None)
        names = step.__code__.co_varnames[: step.__code__.co_argcount] if isinstance(step, FunctionType) else ()
        if len(names) != 4 and (len(names) < 2 or not names[-1].lstrip("_").startswith("dt")):
            raise refuse(step, "step(self, excitation, inhibition, dt), or one with other inputs before dt")
        return {"step": step}
    methods = {name: getattr(cls, name, None) for name in _SYNAPSE_METHODS}
    for name, method in methods.items():
        if (method is not None or name == "on_pre") and not _takes(method, 2):
            raise refuse(method, f"{name}(self, {_SYNAPSE_METHODS[name]})")
    return {name: method for name, method in methods.items() if method is not None}


def _takes(method: Any, arguments: int) -> bool:
    return isinstance(method, FunctionType) and method.__code__.co_argcount == arguments


def _prepare_methods(cls: type) -> list[FunctionType]:
    """One `prepare` may call its parent's."""
    return [vars(base)["prepare"] for base in reversed(cls.__mro__) if vars(base).get("prepare")]


def _reads(cls: type, name: str, method: FunctionType, declared: Declarations, known: list[str]) -> set[str]:
    """The attributes that a compiled method reads. Its mistakes are raised here."""

    def refuse(problem: str, function: FunctionType, line: int) -> TypeError:
        helper = "" if function is method else f"calls {function.__name__}, which "
        return TypeError(f"{cls.__name__}.{name} {helper}{problem}{bytecode.place(function, line)}")

    read = set()
    for attribute, _, line in bytecode.uses(method):
        if attribute is not None and attribute not in known:
            if callable(getattr(cls, attribute, None)):
                advice = "make it a plain function outside the class, which may be passed self"
                raise refuse(f"calls the method {attribute!r}; {advice}", method, line)
            has = ", ".join(known) or "no attributes"
            raise refuse(f"uses self.{attribute}, which is not declared; the model has {has}", method, line)
        read |= {attribute} if attribute else set(known)  # a function that is handed self may read anything
    for attribute, is_stored, line in bytecode.uses(method, 1) if name in ("on_pre", "on_post") else ():
        if is_stored:
            advice = "a synapse changes only itself, and what on_pre returns goes to the target's input"
            raise refuse(f"changes post.{attribute}; {advice}", method, line)
    for function in bytecode.with_helpers(method):
        for attribute, line in bytecode.stores(function):
            if attribute in known and attribute not in declared.states:
                advice = f"declare it as `{attribute}: spiking.State` to keep the change"
                raise refuse(f"changes the parameter {attribute!r}; {advice}", function, line)
    for place in bytecode.random_draws(method):
        raise TypeError(
            f"{cls.__name__}.{name} draws random numbers of its own, which no run could repeat; declare "
            f"`xi: spiking.Noise = spiking.Normal(0, 1)` or a Uniform, and read self.xi{place}"
        )
    return read
