"""The functions that run a model's methods on one neuron or synapse, written out from the model's attributes.

`self` is a record on the stack. It is filled from a table of 32-bit words, handed to the methods, and its state
variables are stored again. Once the methods are inlined, the record is only registers. `post` is a named tuple, so
that no store to it compiles.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import cgutils

from workbench_kernels import ptx
from workbench_kernels.compiling import compat
from workbench_kernels.params import Float32, Index, Real, Word64
from workbench_kernels.spiking import random
from workbench_kernels.spiking.floating import plastic, tables
from workbench_kernels.spiking.model import CURRENT, WEIGHT, Code, Shape

Function = Callable[..., Any]
Place = Callable[[int], str]  # the expression for one of a model's words

_NEGLIGIBLE = np.float32(1e-30)


class SynapseCode(NamedTuple):
    own: Code
    post: tuple[tuple[str, int], ...]  # what it reads of its target, and which of the target's words that is
    post_dtype: np.dtype


def neuron_step(code: Code, *, on_gpu: bool) -> Function:
    """It gives whether the neuron spikes, and whether its state is finite. `row` is the ring's for this step.

    On the CPU, the words that neurons can share are read from `constants`, whose rows are `size` apart.
    """
    shape, index = code.shape, "np.uint32" if on_gpu else "np.uint64"

    def place(word: int) -> str:
        table, stride = ("values", "stride") if on_gpu or 0 <= word < shape.own_width else ("constants", "size")
        return f"{table}[{index}({tables.FIRST_FIELD + word} * {stride} + np.int64(local))]"

    inputs = "".join(f"Real(row[{index}({i} * size + np.int64(local))]) * quantum, " for i in range(shape.inputs))
    takes_current = CURRENT in dict(shape.words) and CURRENT not in (*shape.states, *dict(shape.noises))
    lines = [
        f"quantum = {place(tables.QUANTUM - tables.FIRST_FIELD)}",
        *_loads(shape, place, "tables.draw_number(trial, now)"),
        f"self.{CURRENT} += current" if takes_current else "",
        f"fires = step(self, {inputs}dt)",
        *_stores(shape, place),
        "return np.int32(0 if fires is None else 1 if fires else 0), is_finite",
    ]
    parameters = "layout, values, stride, row, size, local, current, trial, now" + ("" if on_gpu else ", constants")
    step = _function(f"step_neuron({parameters})", lines, code, on_gpu)
    # Compiled by itself, it would have two addresses for a word's load and its store, and the CPU's loop no SIMD.
    vars(step)["inline_before_typing"] = not on_gpu
    return step


def synapse_event(code: SynapseCode, method: str, *, on_gpu: bool) -> Function:
    """For "on_pre" or "on_post". It gives the result in quanta, its magnitude, and whether the state is finite."""
    shape = code.own.shape

    def place(word: int) -> str:
        if word >= shape.own_width:
            return f"constants[{word - shape.own_width}]"
        return f"word{plastic.FIRST_STATE + word}" if on_gpu else f"synapse[{plastic.FIRST_STATE + word}]"

    def post_place(word: int) -> str:
        return f"values[np.uint32({tables.FIRST_FIELD + word} * stride + np.int64(local))]"

    post = ", ".join(_value(code.post_dtype, post_place, word) for _, word in code.post)
    last_event = place(plastic.LAST_EVENT - plastic.FIRST_STATE)
    firsts = range(0, plastic.FIRST_STATE + shape.own_width, plastic.QUAD) if on_gpu else ()
    quads = {first: ", ".join(f"word{first + i}" for i in range(plastic.QUAD)) for first in firsts}
    keep_weight = f"self.{WEIGHT} = self.{WEIGHT} if learns else weight"
    lines = [
        *(f"{words} = ptx.load_floats(synapse, {first}, {plastic.QUAD})" for first, words in quads.items()),
        *_loads(shape, place, "tables.draw_number(trial, now), event"),
        f"weight, steps = self.{WEIGHT}, np.uint32(np.uint32(now) - tables.as_word({last_event}))",
        *(["advance(self, Real(steps) * dt)", keep_weight] if "advance" in dict(code.own.methods) else []),
        f"returned = {method}(self, {f'Post({post})' if post else None})",
        keep_weight,
        *_stores(shape, place),
        f"{last_event} = tables.as_float(now)",
        *(f"ptx.store_floats(synapse, {first}, ({words}))" for first, words in quads.items()),
        f"result = {'Real(returned)' if method == 'on_pre' else 'Real(0)'}",
        "return np.int64(result * scale), abs(np.float32(result)), is_finite",
    ]
    head = "run_event(layout, synapse, constants, values, stride, local, scale, trial, now, event, learns)"
    return _function(head, lines, code.own, on_gpu, Post=_post_type(tuple(name for name, _ in code.post)))


def by_kind(functions: Mapping[int, Function]) -> Function:
    """`choose(kind, arguments)` calls that kind's function. Any other kind gets the last."""
    (own_kind, own), *others = functions.items()
    if not others:
        return lambda kind, arguments: own(*arguments)
    rest = by_kind(dict(others))

    def choose(kind: Index, arguments: tuple[Any, ...]) -> Any:
        if kind == own_kind:
            return own(*arguments)
        return rest(kind, arguments)

    return choose


def _function(head: str, lines: list[str], code: Code, on_gpu: bool, **more: Any) -> Function:
    shape = code.shape
    scope = {
        "__name__": __name__,
        "np": np,
        "ptx": ptx,
        "random": random,
        "tables": tables,
        **dict(code.methods),
        **more,
    }
    scope |= {"Real": shape.dtype.type, "flushed": _flushed, "noise_word": _noise_word}
    scope["blank"] = _blank_record((*dict(shape.words), *shape.times), shape.dtype, on_gpu)
    first = f"self, dt = blank(), layout.{'dt' if shape.dtype == np.float32 else 'exact_dt'}"
    exec(compile("\n    ".join([f"def {head}:", first, *lines]), "<model>", "exec"), scope)
    return scope[head.partition("(")[0]]


def _value(dtype: np.dtype, place: Place, word: int) -> str:
    return place(word) if dtype == np.float32 else f"tables.as_double({place(word)}, {place(word + 1)})"


def _loads(shape: Shape, place: Place, draw: str) -> list[str]:
    lines, noises = [f"self.{name} = now * layout.exact_dt" for name in shape.times], dict(shape.noises)
    for name, word in shape.words:
        if name not in noises:
            lines.append(f"self.{name} = {_value(shape.dtype, place, word)}")
            continue
        kind, _, mean, deviation, low, high = noises[name]
        bits = f"noise_word({place(word)}, {place(word + 1)}, {draw})"
        if kind == random.UNIFORM or not deviation:
            lines.append(f"self.{name} = Real({low}) + Real({high - low}) * random.unit({bits})")
        else:
            bounds = ", ".join(f"np.float32({(each - mean) / deviation})" for each in (low, high))
            lines.append(f"self.{name} = Real({mean}) + Real({deviation}) * random.standard_normal({bits}, {bounds})")
    return lines


def _stores(shape: Shape, place: Place) -> list[str]:
    lines, words = [], dict(shape.words)
    for name in shape.states:
        if shape.dtype == np.float32:
            lines.append(f"{place(words[name])} = flushed(self.{name})")
        else:
            lines.append(f"{place(words[name])}, {place(words[name] + 1)} = tables.as_halves(flushed(self.{name}))")
    is_finite = " & ".join(f"(abs(self.{name}) < Real(np.inf))" for name in shape.states)
    return [*lines, f"is_finite = {is_finite or True}"]


def _flushed(value: Real) -> Real:
    """A decaying current would end as a subnormal number for good, and those make a CPU several times slower."""
    return np.float32(0) if abs(value) < _NEGLIGIBLE else value


def _noise_word(low: Float32, high: Float32, number: Index, event: Index = 0) -> Word64:
    word = random.bits(tables.joined(low, high), number)
    return random.bits(word, event) if event else word


@functools.cache
def _post_type(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Post", names, rename=True)


@functools.cache
def _blank_record(fields: tuple[str, ...], element: np.dtype, on_gpu: bool) -> Any:
    dtype = np.dtype([(name, element) for name in fields or ("unused",)], align=True)
    record = compat.element_type(dtype) if on_gpu else numba.from_dtype(dtype)

    def blank(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            slot = cgutils.alloca_once(builder, context.get_data_type(record))
            slot.align = element.itemsize
            return slot

        return record(), generate

    return (compat.intrinsic if on_gpu else numba.extending.intrinsic)(blank)
