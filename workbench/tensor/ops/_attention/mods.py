"""A user's `score_mod` or `mask_mod`: checking it, converting it for a device, and putting it into our kernels."""

import contextlib
import dis
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Annotated, Any, NamedTuple

import numpy as np

from workbench._checks import describe
from workbench._runtime import arrays
from workbench._runtime.executors import current
from workbench.launch import CompileError, In, Kernel, Strided, kernel
from workbench.tensor._elementwise import errors, fast_math
from workbench.tensor._elementwise.formula import snapshot_for_duals
from workbench.tensor.ops._attention import positions
from workbench_kernels import cpu, ptx
from workbench_kernels.compiling import dependencies, rewriting, safety
from workbench_kernels.compiling.compat import NumbaError
from workbench_kernels.compiling.dependencies import Helper, Snapshot
from workbench_kernels.tensor.attention import variants
from workbench_kernels.tensor.attention.variants import Variant
from workbench_kernels.tensor.cpu_views import cpu_loop_for_views

Function = Callable[..., Any]

PARAMETERS = {"score_mod": ("score", "batch", "head", "query", "key"), "mask_mod": ("batch", "head", "query", "key")}
_MOST_KEPT = 256
# A user's function may need more registers than there are, or the slow paths that sin, cos and ** keep.
_USERS_LINTS = dict.fromkeys(("register-spills", "local-memory", "double-precision"), "allow")


@dataclass(frozen=True)
class Mod:
    """A function as it stood at one call. Two are equal if they compile to the same code."""

    keyword: str
    digest: str
    # For each of its own arguments, a number's type or an array's type and rank. A 0-d array arrives as a number.
    kinds: tuple[type | tuple[np.dtype, int], ...]
    snapshot: Snapshot = field(compare=False)

    @classmethod
    def of(cls, keyword: str, function: Any, kinds: tuple[Any, ...]) -> "Mod":
        snapshot = snapshot_of(keyword, function)
        current.executor.depends_on(snapshot.is_current)
        return cls(keyword, snapshot.root.digest + snapshot.locations, kinds, snapshot)

    def uses(self, parameter: str) -> bool:
        """False only if the result cannot depend on this one of `PARAMETERS`, since the code never names it."""
        return _is_named(self.snapshot.root.function.__code__, PARAMETERS[self.keyword].index(parameter))


def snapshot_of(keyword: str, function: Any) -> Snapshot:
    function = getattr(function, "py_func", function)
    if not isinstance(function, FunctionType):
        parameters = ", ".join(PARAMETERS[keyword])
        raise TypeError(f"{keyword} must be a Python function of ({parameters}, ...), got {describe(function)}")
    return _snapshot(function)


def _snapshot(function: Function) -> Snapshot:
    latest = _latest(function)
    if not (latest and latest[0].is_current()):
        latest[:] = [snapshot_for_duals(function)]
    return latest[0]


@functools.lru_cache(maxsize=_MOST_KEPT)
def _latest(function: Function) -> list[Snapshot]:
    return []


def frozen(
    snapshot: Snapshot, marks: Sequence[str] = (), replacing: Mapping[Any, Function] | None = None
) -> FunctionType:
    """A plain copy of a function and its helpers, which later edits do not reach."""

    def wrap(helper: Helper, copy: FunctionType) -> Function:
        if replacing and helper.function in replacing:
            return replacing[helper.function]
        if helper.options is not None:
            return cpu.Compiled(copy, helper.options)
        rewriting.add_marks(copy, *marks)
        return ptx.inline(copy) if helper.inline else copy

    return dependencies.private_copy(snapshot.root, {}, wrap)  # type: ignore[no-any-return]


def _check(mod: Mod) -> None:
    fixed, function, own = PARAMETERS[mod.keyword], mod.snapshot.root.function, mod.keyword.replace("mod", "args")
    try:
        inspect.signature(function).bind(*fixed, *mod.kinds)
    except TypeError:
        raise TypeError(
            f"{mod.keyword} is called with ({', '.join(fixed)}) and the {len(mod.kinds)} of {own}, "
            f"but it is {function.__name__}{inspect.signature(function)}"
        ) from None
    for name, value in (each for helper in mod.snapshot.helpers.values() for each in helper.names.items()):
        if not isinstance(value, np.ndarray | np.generic) and arrays.inspect(value) is not None:
            raise TypeError(f"{mod.keyword} uses the array '{name}'; make it a parameter, and pass it in {own}")


@functools.lru_cache(maxsize=_MOST_KEPT)
def _is_named(code: Any, position: int) -> bool:
    """Past the named parameters, it looks for the one that gathers the rest."""
    at = position if position < code.co_argcount else code.co_argcount + code.co_kwonlyargcount
    named = [each.argval if type(each.argval) is tuple else (each.argval,) for each in dis.Bytecode(code)]
    return any(name in each for name in code.co_varnames[at : at + 1] for each in named)


@functools.lru_cache(maxsize=_MOST_KEPT)
def _stand_in(mod: Mod, quick_forms: ModuleType) -> Function:
    """What takes the place of `variants.score_mod` or `variants.mask_mod`."""
    _check(mod)
    fixed = PARAMETERS[mod.keyword]
    own = [f"arguments[{i}]" + "[0]" * (type(kind) is tuple and kind[1] == 0) for i, kind in enumerate(mod.kinds)]
    call = f"f({', '.join([*(each if each == 'score' else f'int32({each})' for each in fixed), *own])})"
    marked = Snapshot(frozen(mod.snapshot, marks=[positions.MARK]))
    if mod.keyword == "score_mod":
        function = fast_math.value_and_slope(fast_math.converted(marked, quick_forms, takes_duals=True))
    else:  # `|` takes no float, so a mask of 0 and -inf is refused, and not read the wrong way round
        function, call = fast_math.converted(marked, quick_forms), f"({call} | False) != 0"
    scope = {"__name__": __name__, "f": function, "int32": np.int32}
    exec(f"def {mod.keyword}({', '.join(fixed)}, arguments): return {call}", scope)
    return scope[mod.keyword]  # type: ignore[return-value]


def _refuse_index() -> None:
    raise IndexError("score_mod read outside an array of score_args. On the CPU, this error names the line")


class Mods(NamedTuple):
    """All that a call's functions add to the code of a kernel."""

    score: Mod | None
    mask: Mod | None
    quick_forms: ModuleType  # of math's functions

    @property
    def given(self) -> list[Mod]:
        return [each for each in (self.score, self.mask) if each]

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Put a compiler's error in terms of the user's functions."""
        try:
            yield
        except (CompileError, NumbaError, AttributeError) as error:
            if ">>> or_(float" in getattr(error, "details", str(error)):
                raise CompileError("mask_mod must return True or False, not a float") from None
            name = " or ".join(each.keyword for each in self.given)
            raise errors.explained(name, error, [each.snapshot for each in self.given], 1) from None

    def inside(self, snapshot: Snapshot) -> FunctionType:
        """A copy of a kernel or a CPU loop that calls these, and takes their arguments in its `variant`."""
        given = {getattr(variants, each.keyword): _stand_in(each, self.quick_forms) for each in self.given}
        made = frozen(snapshot, replacing={**given, variants.refuse_index: safety.checked(_refuse_index)})
        variant = _variant_type(self.score and self.score.kinds, self.mask and self.mask.kinds)
        made.__annotations__ = {**snapshot.root.function.__annotations__, "variant": variant}
        return made


@functools.cache
def _variant_type(score_kinds: tuple[Any, ...] | None, mask_kinds: tuple[Any, ...] | None) -> type:
    fields = typing.get_type_hints(Variant, include_extras=True)
    for name, kinds in ("score_args", score_kinds), ("mask_args", mask_kinds):
        if kinds is not None:
            annotations = (Annotated[In[each[0]], Strided] if type(each) is tuple else each for each in kinds)  # type: ignore
            fields[name] = tuple[*annotations]  # type: ignore
    return NamedTuple("Variant", list(fields.items()))  # type: ignore


class KernelTemplate:
    """One of our kernels, of which there is a copy for each pair of a user's functions."""

    def __init__(self, function: Function, **options: Any) -> None:
        self._function, self._options = function, {"boundscheck": False, **options}
        self.plain = kernel(function, **self._options)

    def of(self, mods: Mods | None) -> Kernel:
        return self.plain if mods is None else _kernel_with(mods, _snapshot(self._function), self)


@functools.lru_cache(maxsize=_MOST_KEPT)
def _kernel_with(mods: Mods, snapshot: Snapshot, template: KernelTemplate) -> Kernel:
    return kernel(mods.inside(snapshot), **{**template._options, "lints": _USERS_LINTS})


def cpu_loop(function: Function, outputs: tuple[str, ...], mods: Mods | None, variant: Variant) -> Function:
    """One of our CPU loops. It keeps the types of its first call, so a call with documents needs its own."""
    return _loop_with(mods, mods and _snapshot(function), function, outputs, variant.documents is None)


@functools.lru_cache(maxsize=_MOST_KEPT)
def _loop_with(
    mods: Mods | None, snapshot: Snapshot, function: Function, outputs: tuple[str, ...], _: bool
) -> Function:
    return cpu_loop_for_views(*outputs, allocates=False)(function if mods is None else mods.inside(snapshot))
