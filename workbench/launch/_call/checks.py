"""Checking one call's arguments against the signature, before anything is compiled or queued."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench._checks import describe
from workbench._runtime import arrays
from workbench._runtime.aliasing import overlaps_itself, share_memory
from workbench._runtime.arrays import ArrayInfo
from workbench.launch._call import map_encoding, values
from workbench.launch._call.signature import ARRAYS, WRITTEN, Parameter, Signature, is_supported
from workbench.launch.errors import AliasingError
from workbench.launch.tensor_maps import MappedArray
from workbench_kernels import params
from workbench_kernels.arithmetic import round_up
from workbench_kernels.compiling.dependencies import token
from workbench_kernels.params import Kind

SHARED_ALIGNMENT = 16
_ALIASING_ADVICE = "Work in place through one InOut parameter, pass a copy, or launch with allow_aliasing=True"


class Argument(NamedTuple):
    """A parameter with its type settled, and its value: an ArrayInfo, a number, a constant or a SharedSlot."""

    parameter: Parameter
    value: Any

    @property
    def key(self) -> Hashable:
        """What the compiled code depends on."""
        parameter = self.parameter
        if parameter.kind is Kind.CONST:
            return "Const", token(self.value)
        layout = parameter.rank, parameter.strided, parameter.alignment, parameter.is_tensor_map
        return parameter.kind.value, _spelled(parameter.dtype), *layout

    @property
    def declares_double(self) -> bool:
        dtype = self.parameter.dtype
        if self.parameter.is_like_literal:
            return False
        return any(
            each in (np.float64, np.complex128) for each in (dtype, *(dtype[name] for name in dtype.names or ()))
        )


@functools.lru_cache(maxsize=256)
def _spelled(dtype: np.dtype) -> str:
    """NumPy takes longer over this than a launch does."""
    return repr(dtype)


@functools.lru_cache(maxsize=4096)
def _settled(parameter: Parameter, dtype: np.dtype, rank: int | None) -> Parameter:
    return replace(parameter, dtype=dtype, rank=rank)


class SharedSlot(NamedTuple):
    offset: int
    length: int


@dataclass
class Call:
    arguments: list[Argument]
    shared_bytes: int

    @property
    def arrays(self) -> list[tuple[Parameter, ArrayInfo]]:
        return [(parameter, value) for parameter, value in self.arguments if parameter.kind in ARRAYS]

    @property
    def has_host_arrays(self) -> bool:
        return any(info.device is None for _, info in self.arrays)

    def after_static_shared(self, static_bytes: int) -> "Call":
        """nvJitLink starts dynamic shared memory 16-byte aligned after the static, whatever the kernel asks for."""
        alignment = max((parameter.alignment for parameter, _ in self.arguments), default=1)
        if not (padding := -round_up(static_bytes, SHARED_ALIGNMENT) % alignment):
            return self
        arguments = [
            Argument(
                parameter, value._replace(offset=value.offset + padding) if parameter.kind is Kind.SHARED else value
            )
            for parameter, value in self.arguments
        ]
        return Call(arguments, self.shared_bytes + padding)


def check(signature: Signature, flat: Sequence[Any], *, allow_aliasing: bool, specialize: bool) -> Call:
    settled: dict[int, Argument] = {}
    bound: dict[TypeVar, tuple[np.dtype, str]] = {}
    # Arrays go first, because they settle the type variables.
    for position, (parameter, value) in enumerate(zip(signature.parameters, flat, strict=True)):
        if parameter.kind in ARRAYS:
            settled[position] = _array(parameter, value, bound)
    shared_bytes = 0
    for position, (parameter, value) in enumerate(zip(signature.parameters, flat, strict=True)):
        if position in settled:
            continue
        if isinstance(parameter.dtype, TypeVar):
            parameter = _settled(parameter, bound[parameter.dtype][0], None)
        if parameter.kind is Kind.SHARED:
            offset = round_up(shared_bytes, max(parameter.dtype.alignment, parameter.alignment))
            slot = SharedSlot(offset, values.length(parameter, value))
            shared_bytes = offset + slot.length * parameter.dtype.itemsize
            settled[position] = Argument(parameter, slot)
        elif parameter.kind is Kind.CONST:
            frozen = Argument(parameter, values.constant(parameter, value))
            settled[position] = frozen if specialize else _unspecialised(frozen)
        else:
            settled[position] = Argument(parameter, values.converter(parameter, parameter.dtype)(value))
    call = Call([settled[position] for position in range(len(flat))], shared_bytes)
    if not allow_aliasing:
        refuse_aliasing(call.arrays)
    return call


def _unspecialised(argument: Argument) -> Argument:
    parameter, value = argument
    if isinstance(value, np.ndarray):
        return _array(replace(parameter, kind=Kind.IN, dtype=value.dtype), value, {})
    if value is None or isinstance(value, str | tuple):
        return argument
    parameter = replace(parameter, kind=Kind.VALUE, dtype=parameter.dtype or np.asarray(value).dtype)
    return Argument(parameter, values.converter(parameter, parameter.dtype)(value))


def _array(parameter: Parameter, value: Any, bound: dict[TypeVar, tuple[np.dtype, str]]) -> Argument:
    if value is None and parameter.optional:
        return Argument(replace(parameter, kind=Kind.CONST, dtype=None, is_tensor_map=False), None)
    if parameter.is_tensor_map:
        if not isinstance(value, MappedArray):
            raise parameter.refuse(TypeError, "a launch.tensor_map(array, box)", describe(value))
        parameter, value = replace(parameter, tiling=value.tiling), value.array
    info = arrays.inspect(value)
    if info is None:
        raise parameter.refuse(TypeError, "a NumPy, CuPy, Numba or PyTorch array", describe(value))
    _check_dtype(parameter, info, bound)
    if parameter.rank not in (None, len(info.shape)):
        raise parameter.refuse(ValueError, f"an array of rank {parameter.rank}", describe(info.array))
    if parameter.is_tensor_map:
        map_encoding.check_array(parameter, info)
    if not (parameter.strided or info.array.flags.c_contiguous):
        got = f"a view with shape {info.shape} and strides {info.strides}"
        raise parameter.refuse(ValueError, "a C-contiguous array", f"{got}. Copy it, or annotate the parameter Strided")
    if info.device is not None and any(each % info.dtype.alignment for each in (info.pointer, *info.strides)):
        raise parameter.refuse(ValueError, f"elements aligned to {info.dtype.alignment} bytes", "a misaligned view")
    if parameter.kind in WRITTEN and not info.writable:
        raise parameter.refuse(ValueError, f"a writable array, as it is {parameter.kind.value}", "a read-only one")
    return Argument(_settled(parameter, info.dtype, len(info.shape)), info)


def _check_dtype(parameter: Parameter, info: ArrayInfo, bound: dict[TypeVar, tuple[np.dtype, str]]) -> None:
    wanted, dtype = parameter.dtype, info.dtype
    if not isinstance(wanted, TypeVar):
        if dtype == wanted:
            return
        expected = str(wanted)
    elif wanted in bound:
        if dtype == bound[wanted][0]:
            return
        expected = "{}, like '{}'".format(*bound[wanted])
    else:
        choices = [np.dtype(each) for each in wanted.__constraints__]
        if dtype in choices if choices else is_supported(dtype):
            if wanted is not params.T:  # a bare In, with no type at all, is tied to no other parameter
                bound[wanted] = dtype, parameter.name
            return
        expected = " or ".join(map(str, choices)) or "numbers"
    raise parameter.refuse(TypeError, f"an array of {expected}", describe(info.array))


def refuse_aliasing(arrays: Sequence[tuple[Parameter, ArrayInfo]]) -> None:
    for parameter, info in arrays:
        if parameter.kind in WRITTEN and overlaps_itself(info):
            raise AliasingError(
                f"{parameter.kernel}: parameter '{parameter.name}' is written, but its elements share memory "
                f"(shape {info.shape}, strides {info.strides}). Pass a copy, or launch with allow_aliasing=True"
            )
    for (first, a), (second, b) in itertools.combinations(arrays, 2):
        written = [each.name for each in (first, second) if each.kind in WRITTEN]
        if written and (shared := share_memory(a, b)) is not False:
            verb = "share memory" if shared else "interleave too intricately to prove that they share no memory"
            raise AliasingError(
                f"{first.kernel}: parameters '{first.name}' and '{second.name}' {verb}, "
                f"and '{written[0]}' is written. {_ALIASING_ADVICE}"
            )
