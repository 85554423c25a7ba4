"""Finding out which kernels a call runs, with a GPU or without one."""

import contextlib
import functools
import inspect
import math
import re
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench._checks import describe, flag
from workbench._runtime.executors import Action, Executor, current
from workbench._runtime.work import Submission, Work
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve
from workbench.launch import _cupti
from workbench.launch._call.launcher import Launch
from workbench.launch._compile import side_by_side
from workbench.launch._compile.compiler import place_of
from workbench.launch._compile.variants import every_variant
from workbench.launch.report import Report
from workbench_kernels.compiling import compat

if TYPE_CHECKING:
    import pandas as pd

# A typical card of each architecture: its multiprocessors, and the kilobytes of shared memory that a block may have.
_CARDS = {"sm_75": (40, 64), "sm_80": (108, 163), "sm_86": (82, 99), "sm_89": (128, 99), "sm_90": (132, 227)}
_CARDS |= {"sm_100": (148, 227), "sm_120": (170, 99)}
_CARD_MEMORY_BYTES = 16 << 30


@contextlib.contextmanager
def dry_run(arch: str = "sm_90", *, simulate: bool = False) -> Iterator[list[Launch]]:
    """List the launches that this thread would make on a GPU of architecture `arch`. It needs none.

    Inside the block, tensor operations take their GPU's path on NumPy arrays. Each launch is checked, and has `kernel`,
    `arguments`, `grid`, `block` and `report()`. It writes nothing, unless `simulate` runs it on the simulator.

    >>> @launch.kernel
    ... def fill(x: launch.Out[np.float32]):
    ...     x[0] = 1
    >>> with launch.dry_run() as launches:
    ...     fill.launch(np.zeros(1, np.float32), over=1000)
    >>> launches
    [Launch(kernel=<kernel fill(x)>, grid=(4, 1, 1), block=(256, 1, 1))]
    """
    if arch not in _CARDS:
        raise ValueError(f"arch must be one of {', '.join(_CARDS)}, got {describe(arch)}")
    processors, shared_kilobytes = _CARDS[arch]
    card = Device(
        "cuda:0", f"a dry run for {arch}", _CARD_MEMORY_BYTES, processors, int(arch[3:]), shared_kilobytes << 10
    )
    with _DryRun(card, flag("simulate", simulate)) as executor:
        yield executor.launches


class _DryRun(Executor):
    def __init__(self, card: Device, simulates: bool) -> None:
        self.pretended_gpu, self.simulates = card, simulates
        self.launches: list[Any] = []

    def run(self, action: Action, origin: object) -> None:
        if self.simulates:
            super().run(action, origin)

    def before_operation(self, call: Action) -> None:
        """It takes the GPU's path already, so a profile has nothing to preview."""

    def after_pretended_launch(self, launch: object) -> None:
        self.launches.append(launch)


@short_traceback
def profile(call: Callable[[], Any], *, device: DeviceLike = "auto") -> "pd.DataFrame":
    """Run `call()` once, and give a row for each kernel that it ran on `device`, the slowest first.

    The columns are `kernel`, `source` (its file and line), `launches`, `time_us` (of all its launches together),
    `share` (of the time), `registers`, `lints`, `note` and `report`, so `table.report[0]` is the first row's report.

    On a GPU the times are the device's own, and the table includes graphs, cuBLAS, other libraries' kernels and
    copies. On the CPU it times each operation's loop and each simulated kernel, and lists without a time the kernels
    that a GPU would run in their place. There the first call's times include compiling, so call it once beforehand.
    """
    import pandas as pd

    if not callable(call):
        raise TypeError(f"call must be a function, such as lambda: tensor.softmax(x), got {describe(call)}")
    if current.executor.is_capturing:
        raise RuntimeError("a capture runs nothing, so there is nothing to profile; profile the graph's replay")
    chosen = resolve(device)
    rows = _on_gpu(call, chosen) if chosen.is_gpu else _CpuProfile().of(call)
    rows.sort(key=lambda row: math.inf if math.isnan(row.seconds) else -row.seconds)
    total = sum(row.seconds for row in rows if not math.isnan(row.seconds))
    columns = {
        "kernel": [row.kernel for row in rows],
        "source": [row.source for row in rows],
        "launches": [row.launches for row in rows],
        "time_us": [row.seconds * 1e6 for row in rows],
        "share": [row.seconds / total if total else math.nan for row in rows],
        "registers": pd.array([row.report.registers if row.report else row.registers for row in rows], "Int64"),
        "lints": [", ".join(row.report.lints) if row.report else "" for row in rows],
        "note": [row.note for row in rows],
        "report": [row.report for row in rows],
    }
    return pd.DataFrame(columns)


@dataclass
class _Row:
    kernel: str
    source: str
    note: str = ""
    report: Report | None = None
    registers: int | None = None
    launches: int = 0
    seconds: float = 0.0

    def count(self, seconds: float) -> None:
        self.launches += 1
        self.seconds += seconds


class _KeepsVariants(Executor):
    """The profiled call may drop a kernel that it made, before its name has been looked up."""

    def __init__(self) -> None:
        self._used: set[Work] = set()

    def before_submit(self, submission: Submission, stream: Any) -> None:
        super().before_submit(submission, stream)
        self._used.add(submission[0])


def _on_gpu(call: Callable[[], Any], device: Device) -> list[_Row]:
    with _KeepsVariants() as _kept, _cupti.tracing(device.index) as activities:
        call()
    ours = {each._symbol: each for each in list(every_variant)}
    rows: dict[str, _Row] = {}
    for name, seconds, registers in activities:
        if name in ours and name not in rows:
            rows[name] = _Row(ours[name].report.name, ours[name]._place, report=ours[name].report)
        elif name not in rows:
            origin = "the driver" if registers is None else "a library, such as cuBLAS"
            rows[name] = _Row(_readable(name), origin, registers=registers)
        rows[name].count(seconds)
    return list(rows.values())


def _readable(symbol: str) -> str:
    """The names in a C++ symbol, without its template arguments and parameters."""
    names, rest = [], re.sub(r"^_ZN?", "", symbol)
    while symbol.startswith("_Z") and (length := re.match(r"\d+", rest)):
        end = length.end() + int(length[0])
        names.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(names) or symbol


def _name_and_source(function: Any) -> tuple[str, str]:
    while isinstance(function, functools.partial):
        function = function.func
    # A lambda around another function, such as one that spreads a loop over threads, stands for that function.
    if inspect.isfunction(function) and function.__name__ == "<lambda>":
        enclosed = inspect.getclosurevars(function).nonlocals.values()
        function = next((each for each in enclosed if inspect.isfunction(getattr(each, "py_func", each))), function)
    function = getattr(function, "py_func", function)
    if not hasattr(function, "__code__"):
        return getattr(function, "__name__", type(function).__name__), "a library, such as NumPy"
    # Any other lambda goes by the name of the function that made it.
    return function.__code__.co_qualname.partition(".<locals>")[0], place_of(function)


class _CpuProfile(Executor):
    def __init__(self) -> None:
        self._rows: dict[Hashable, _Row] = {}
        self._launches: dict[Hashable, Launch] = {}
        self._preview_s = 0.0

    def of(self, call: Callable[[], Any]) -> list[_Row]:
        started = time.perf_counter()
        with self:
            call()
        elapsed = time.perf_counter() - started - self._preview_s
        self._add_reports()
        timed = sum(row.seconds for row in self._rows.values() if not math.isnan(row.seconds))
        rest = _Row("everything else", "", "Python and NumPy, outside any operation")
        rest.count(max(0.0, elapsed - timed))
        return [*self._rows.values(), rest]

    def _add_reports(self) -> None:
        if problem := compat.compiler_problem():
            for key in self._launches:
                self._rows[key].note += f"; no report, as {problem}"
            return
        side_by_side.compile_all([(each._work_to_compile(), each.report) for each in self._launches.values()])
        for key, launch in self._launches.items():
            self._rows[key].report = launch.report()

    def run(self, action: Action, origin: object) -> None:
        started = time.perf_counter()
        with self.stepped_aside():
            super().run(action, origin)
        seconds = time.perf_counter() - started
        if isinstance(origin, Launch):
            self._row(origin, "simulated; a GPU's time would differ").count(seconds)
        else:
            name, source = _name_and_source(origin)
            self._rows.setdefault((name, source), _Row(name, source, "on the CPU")).count(seconds)

    def before_operation(self, call: Action) -> None:
        """List the kernels that it would launch on a GPU."""
        started = time.perf_counter()
        # What a GPU would refuse is no reason to stop the CPU, which makes its own checks next.
        with self.stepped_aside(), dry_run() as launches, contextlib.suppress(TypeError, ValueError):
            call()
        for launch in launches:
            self._row(launch, "not run; an sm_90 GPU would run it").count(math.nan)
        self._preview_s += time.perf_counter() - started

    def _row(self, launch: Launch, note: str) -> _Row:
        key = launch.kernel, note, *(each.key for each in launch._call.arguments)
        self._launches.setdefault(key, launch)
        return self._rows.setdefault(key, _Row(launch._launcher.name, launch._launcher.source.place, note))
