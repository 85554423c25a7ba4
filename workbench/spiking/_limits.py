"""The limits of KNP's types and of its CUDA backend, and the checks that hold users' numbers to them."""

import itertools
import numbers
import reprlib
from typing import Any, NamedTuple

import numpy as np

from workbench import _checks as checks
from workbench._runtime import memory
from workbench_kernels.spiking.models.altai_lif import EXACT_LIMIT

# Those of KNP's models that are simulated here.
NEURON_MODELS = ("AltAILIF",)
SYNAPSE_MODELS = ("DeltaSynapse",)

MAX_POPULATION = 10_000_000
MAX_SYNAPSES = 2**32 - 1  # in one projection
MAX_WEIGHT = 65_535
MAX_DELAY = 64
MAX_REPEATS = 1024
MAX_TOTAL_WEIGHT = (2**63 - 1) // (MAX_REPEATS * (MAX_DELAY + 1))
MAX_INDEX = 2**31 - 1
MAX_STEP = 2**53
# Of the classes of quantities and Pint, of Astropy, of Brian2, and of unyt.
_UNIT_ATTRIBUTES = "units", "unit", "dimensions", "in_units"


class Range(NamedTuple):
    low: int
    high: int
    dtype: type

    def __str__(self) -> str:
        if self.dtype is np.bool_:
            return "True or False (1 or 0)"
        if self.low >= self.high:
            return str(self.low) if self.low == self.high else "empty, as there is nothing to index"
        return f"whole numbers from {self.low:,} to {self.high:,}"


WORD = Range(0, 2**32 - 1, np.uint32)
ANY_STEP = Range(0, MAX_STEP, np.int64)
FLAG = Range(0, 1, np.bool_)
WEIGHT = Range(-MAX_WEIGHT, MAX_WEIGHT, np.int32)
DELAY = Range(1, MAX_DELAY, np.uint8)
_MAGNITUDE = Range(0, 65_535, np.uint16)
NEURON_RANGES = {
    "threshold": _MAGNITUDE,
    "negative_threshold": _MAGNITUDE,
    "leak": Range(-32_768, 32_767, np.int16),
    "reset_value": _MAGNITUDE,
    "potential": Range(1 - EXACT_LIMIT, EXACT_LIMIT - 1, np.int32),
    "is_diff": FLAG,
    "is_reset": FLAG,
    "leak_rev": FLAG,
    "saturate": FLAG,
    "do_not_save": FLAG,
    "activity_time": Range(-(2**63), 2**63 - 1, np.int64),
    "pre_impact_potential": Range(-EXACT_LIMIT, EXACT_LIMIT, np.int32),
    "additional_threshold": Range(0, 0, np.uint8),
}


def indices_of(size: int) -> Range:
    return Range(0, size - 1, np.int32)


def seed(value: Any) -> int | None:
    return None if value is None else checks.integer("seed", value, 0, checks.UINT64_MAX)


def check_synapse_count(count: int) -> None:
    if count > MAX_SYNAPSES:
        raise ValueError(f"a projection holds at most {MAX_SYNAPSES:,} synapses, and this has {count:,} synapses")


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def as_array(name: str, value: Any) -> Any:
    """A NumPy or CuPy array of numbers, uncopied where `value` is one."""
    _refuse_annotated(name, value)
    if is_on_gpu(value):
        import cupy

        array = cupy.asarray(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"{name} must have rows of equal length, got {reprlib.repr(value)}") from None
        if array.dtype == object and all(isinstance(each, numbers.Real) for each in array.flat):
            try:
                array = array.astype(float)  # Python integers past 64 bits, which are then out of every range
            except OverflowError:
                raise ValueError(f"{name} holds a number far too large for 64 bits") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a number or an array of numbers, got {reprlib.repr(value)}")
    return array


def _refuse_annotated(name: str, value: Any) -> None:
    """NumPy would drop a unit or a mask in silence, also from the items of a list."""
    items = [value]
    for _ in range(4):  # the value, and up to three axes of lists
        kinds = set(map(type, items))
        if any(hasattr(kind, attribute) for kind in kinds for attribute in _UNIT_ATTRIBUTES):
            raise TypeError(
                f"{name} has a unit, and must be plain numbers. The units are ms, mV, pA, pF, nS and Hz, so with "
                "quantities pass something like value.rescale('ms').magnitude"
            )
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds) and any(map(np.ma.is_masked, items)):
            raise ValueError(f"{name} has masked values; say what they are, as in array.filled(0)")
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return
        items = list(itertools.chain.from_iterable(each for each in items if isinstance(each, list | tuple)))


def refuse_mask(name: str, value: Any, advice: str) -> None:
    """Booleans where indices belong would pass as the indices 0 and 1."""
    if as_array(name, value).dtype == bool:
        raise TypeError(f"{name} must be indices, got booleans; {advice}")


def on_host(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    return memory.to_host(array) if is_on_gpu(array) else array


def compact(array: Any) -> Any:
    """One element in place of a row that only repeats it, as `np.broadcast_to` makes."""
    return array[:1] if array.ndim == 1 and array.strides == (0,) else array


def integers(name: str, value: Any, allowed: Range) -> np.ndarray:
    """A read-only copy on the host. What would have to be rounded, clipped or wrapped is refused."""
    whole = as_array(name, value)
    array = compact(whole)
    if array.size:
        is_float = array.dtype.kind == "f"
        low, high = array.min().item(), array.max().item()
        if not allowed.low <= low <= high <= allowed.high or (is_float and (array != array.round()).any()):
            raise ValueError(f"{name} must be {allowed}, got {_first_misfit(on_host(name, array), allowed)}")
        if is_float and allowed is WEIGHT and (np.signbit(array) & (array == 0)).any():
            raise ValueError(f"{name} holds the floating-point -0, which KNP refuses; pass integers, or add 0.0")
    copy = on_host(name, array.astype(allowed.dtype, order="C", copy=not is_on_gpu(array)))
    return np.broadcast_to(copy, whole.shape)


def _first_misfit(array: np.ndarray, allowed: Range) -> str:
    values = array.astype(float) if array.dtype.kind in "fb" else array
    fits = (values >= allowed.low) & (values < allowed.high + 1)
    if array.dtype.kind == "f":
        fits &= values == values.round()
    position = np.unravel_index(np.argmin(fits), array.shape)
    return f"{array[position].item():,}" + (f" at index {', '.join(map(str, position))}" if position else "")


def spread(name: str, array: np.ndarray, size: int, each: str = "synapse") -> np.ndarray:
    if array.shape not in ((), (size,)):
        raise ValueError(f"{name} must be one number, or {size:,} (one for each {each}), got shape {list(array.shape)}")
    return np.broadcast_to(array, size)


def named(name: Any, choices: Any, what: str) -> Any:
    """`choices[name]`, or an error that lists them."""
    if not isinstance(name, str) or name not in choices:
        known = ", ".join(map(repr, list(choices)[:20])) or "none"
        raise ValueError(f"there is no {what} named {reprlib.repr(name)}; there are: {known}")
    return choices[name]
