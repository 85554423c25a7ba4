"""Searching block sizes and constants for the fastest variant that still gives the right output."""

import contextlib
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from workbench._checks import describe, flag, integer
from workbench._driver import DeviceFault
from workbench._runtime import arrays, memory, streams
from workbench.device import Device, DeviceLike
from workbench.launch._call.checks import check
from workbench.launch._call.geometry import MAX_THREADS
from workbench.launch._call.launcher import Launcher, Settings
from workbench.launch._call.signature import ARRAYS, WRITTEN
from workbench.launch.errors import RecompileWarning
from workbench.launch.tensor_maps import MappedArray
from workbench.launch.timing import measure_interleaved
from workbench_kernels.params import Kind

if TYPE_CHECKING:
    import pandas as pd

_BLOCKS = (64, 128, 256, 512, 1024)
_COLUMNS = ("block", "time_us", "spread_us", "status")
_MAX_VARIANTS = 4096
# Variants may add in another order, which moves a result by some units in the last place of the largest one.
_TOLERANCE_ULPS = {2: 2, 4: 128, 8: 4096}


def tune(
    launcher: Launcher,
    arguments: Sequence[Any],
    *,
    over: Any,
    grid: Any,
    block: Any,
    constants: Mapping[str, Any] | None,
    reference: Callable[..., Any] | None,
    tolerance: float | None,
    repeats: int,
    progress: bool,
    flush_l2: bool,
    debug: bool,
    device: DeviceLike,
) -> "pd.DataFrame":
    """See `Kernel.tune`."""
    import pandas as pd  # it takes half a second, which a plain launch should not pay
    from tqdm.auto import tqdm

    flat = launcher.signature.flatten(arguments)
    check(launcher.signature, flat, allow_aliasing=False, specialize=True)
    trial = _Trial(launcher, flat, launcher.choose_device(flat, device), {"over": over, "grid": grid})
    rows = _combinations(launcher, block, {} if constants is None else constants)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise ValueError(f"{launcher.name}: tolerance must be a number of zero or more, got {tolerance!r}")
    repeats, flush_l2, debug = integer("repeats", repeats, 1), flag("flush_l2", flush_l2), flag("debug", debug)
    if reference is not None:
        trial.run_reference(reference)
    outcomes: list[Any] = []  # for each row, its status or the error that refused it
    launches: dict[str, Callable[[], Any]] = {}
    disputed: dict[str, None] = {}  # the outputs that some variant got differently
    on_device = streams.using(trial.device.index) if trial.device.is_gpu else contextlib.nullcontext()
    with on_device, warnings.catch_warnings():
        warnings.simplefilter("ignore", RecompileWarning)
        for number, row in enumerate(tqdm(rows, f"tuning {launcher.name}", disable=not progress, leave=False)):
            try:
                again = trial.run(row, debug)
            except DeviceFault:
                raise
            except Exception as error:  # a checked kernel can raise anything
                outcomes.append(error)
                continue
            wrong = trial.wrong_outputs(tolerance)
            disputed |= dict.fromkeys(wrong)
            outcomes.append(f"wrong output in {', '.join(wrong)}" if wrong else "ok")
            if not wrong:
                launches[str(number)] = again
    if all(isinstance(outcome, Exception) for outcome in outcomes):
        raise outcomes[0]
    if disputed and reference is None:
        outcomes, launches = [_undecided(each, ", ".join(disputed)) for each in outcomes], {}
    timings = {}
    if trial.device.is_gpu and launches:
        timings = measure_interleaved(launches, repeats=repeats, flush_l2=flush_l2, device=trial.device)
    for number, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
        timing = timings.get(str(number))
        row["time_us"] = timing.median_s * 1e6 if timing else math.nan
        row["spread_us"] = timing.spread_s * 1e6 if timing else math.nan
        row["status"] = outcome if isinstance(outcome, str) else f"refused: {str(outcome).splitlines()[0]}"
    rows.sort(key=lambda row: ("refused:" in row["status"], row["status"] != "ok", np.nan_to_num(row["time_us"])))
    return pd.DataFrame(rows)


def _undecided(outcome: str | Exception, names: str) -> str | Exception:
    """With no reference, the first variant may be the wrong one, and so may the majority."""
    if isinstance(outcome, Exception):
        return outcome
    return f"needs reference=, as variants disagree on {names} ({'like' if outcome == 'ok' else 'unlike'} the first)"


def _combinations(launcher: Launcher, block: Any, constants: Mapping[str, Any]) -> list[dict[str, Any]]:
    tunable = [each.name for each in launcher.signature.parameters if each.kind in (Kind.CONST, Kind.SHARED)]
    if not isinstance(constants, Mapping):
        raise TypeError(f"{launcher.name}: constants must be a dict of lists by parameter name, got {constants!r}")
    for name, tried in constants.items():
        if isinstance(tried, str) or not (np.iterable(tried) or callable(tried)):
            raise TypeError(f"{launcher.name}: constants[{name!r}] must be a list of values to try, got {tried!r}")
        if name not in tunable or name in _COLUMNS:
            choices = ", ".join(each for each in tunable if each not in _COLUMNS) or "none"
            raise ValueError(f"{launcher.name}: constants names {name!r}; the parameters that can be tuned: {choices}")
    limit = launcher.options.max_threads or MAX_THREADS
    if block is None:
        block = [size for size in _BLOCKS if size <= limit] or [limit]
    block = block.tolist() if isinstance(block, np.ndarray) else block
    given = {"block": block if isinstance(block, list | range) or callable(block) else [block], **constants}
    axes = {name: list(choices) for name, choices in given.items() if not callable(choices)}
    if not 1 <= (count := math.prod(map(len, axes.values()))) <= _MAX_VARIANTS:
        raise ValueError(f"{launcher.name}: tune takes 1 to {_MAX_VARIANTS} combinations, got {count}")
    rows = [dict(zip(axes, choice, strict=True)) for choice in itertools.product(*axes.values())]
    return [{name: each(row) if callable(each) else row[name] for name, each in given.items()} for row in rows]


class _Trial:
    """Runs variants on copies of the written arrays, restored before each run."""

    def __init__(self, launcher: Launcher, flat: Sequence[Any], device: Device, shape: dict[str, Any]) -> None:
        self.launcher, self.device, self._shape = launcher, device, shape
        self._parameters = launcher.signature.parameters
        self._values = dict(zip((each.name for each in self._parameters), flat, strict=True))
        self._initial: dict[str, Any] = {}  # the written arrays as they came, on the device
        self._expected: dict[str, np.ndarray] = {}
        self._maps: dict[str, MappedArray] = {}
        self._accepted: dict[str, Any] = {}  # the bytes of an output that agreed, on the device
        for parameter, value in zip(self._parameters, flat, strict=True):
            if parameter.kind not in ARRAYS or value is None:
                continue
            if isinstance(value, MappedArray):
                self._maps[parameter.name], value = value, value.array
            array = arrays.as_array(value)
            if parameter.kind in WRITTEN:
                array = memory.to_host(array)
                self._initial[parameter.name] = self._place(array)
            self._values[parameter.name] = array if arrays.on_gpu(array) else self._place(array)

    def _place(self, host: np.ndarray) -> Any:
        return memory.to_device(host, self.device.index if self.device.is_gpu else None)

    def run_reference(self, reference: Callable[..., Any]) -> None:
        advice = f"{self.launcher.name}: reference must be a function that writes into its arguments as the kernel does"
        if not callable(reference):
            raise TypeError(f"{advice}, got {describe(reference)}")
        copies = {name: memory.to_host(each) if arrays.on_gpu(each) else each for name, each in self._values.items()}
        self._expected = {name: memory.to_host(initial) for name, initial in self._initial.items()}
        returned = reference(*self.launcher.signature.rebuild(list((copies | self._expected).values())))
        if isinstance(returned, np.ndarray) and all(
            not np.may_share_memory(returned, array)
            and array.tobytes() == memory.to_host(self._initial[name]).tobytes()
            for name, array in self._expected.items()
        ):
            raise TypeError(f"{advice}, such as `y[...] = result`; this one only returned an array")

    def run(self, row: dict[str, Any], debug: bool) -> Callable[[], Any]:
        for name, initial in self._initial.items():
            _bytes(self._values[name])[...] = _bytes(initial)
        values = self._values | {name: each._replace(array=self._values[name]) for name, each in self._maps.items()}
        chosen = [value if name == "block" else row.get(name, value) for name, value in values.items()]
        shape = {name: each(row) if callable(each) else each for name, each in self._shape.items()}
        settings = Settings(shape["over"], shape["grid"], row["block"], self.device)
        again = self.launcher.bind(chosen, settings, None)
        (self.launcher.bind(chosen, settings._replace(debug=True), None) if debug else again)().wait()
        return again

    def wrong_outputs(self, tolerance: float | None) -> list[str]:
        return [name for name in self._initial if not self._is_right(name, tolerance)]

    def _is_right(self, name: str, tolerance: float | None) -> bool:
        output = self._values[name]
        # Most variants give the very same bytes, and that is found without a slow trip to the host.
        if name in self._accepted and not (_bytes(output) != self._accepted[name]).any():
            return True
        if name not in self._expected:
            self._expected[name] = memory.to_host(output)
        elif not _agrees(memory.to_host(output), self._expected[name], tolerance):
            return False
        self._accepted[name] = _bytes(output).copy()
        return True


def _bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _agrees(got: np.ndarray, expected: np.ndarray, tolerance: float | None) -> bool:
    if got.dtype.kind in "biu" or got.dtype.names:
        return bool(np.array_equal(got, expected))
    if tolerance is None:
        limits = ml_dtypes.finfo(got.dtype)
        tolerance = float(limits.eps) * _TOLERANCE_ULPS[limits.bits // 8]
    wide = np.complex128 if got.dtype.kind == "c" else np.float64
    got, expected = got.astype(wide), expected.astype(wide)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return bool(np.allclose(got, expected, rtol=0.0, atol=tolerance * scale, equal_nan=True))
