"""What the compiler made of a kernel, and the lints that follow from it."""

import html
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from workbench._tracebacks import users_stacklevel
from workbench.device import assembled_for
from workbench.launch._call.checks import Argument
from workbench.launch._compile import doubles
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.options import LINTS, Options
from workbench.launch.errors import LintError, LintWarning
from workbench_kernels.compiling.subscripts import quote

_MAX_LINES = 5
# On sm_90 alone, the linker counts the driver's own kilobyte whenever a kernel has any shared memory.
_RESERVED_SHARED_BYTES = 1024
_PATTERNS = {"double-precision": r"^\s*(@\S+\s+)?[a-z][\w.]*\.f64\b", "local-memory": r"\b(ld|st)\.local\b"}


@dataclass
class Report:
    """What `kernel.report(...)` gives. It prints as a list, and a notebook shows it as a table.

    `lints` maps each lint that fired to its evidence. A figure that the compiler withheld is None, and the lints that
    rest on it are listed in `unknown`. `unchecked` maps a lint that does not apply to the reason. `occupancy` is the
    share of a multiprocessor's threads that can be resident, and needs a GPU.
    """

    name: str
    arch: str
    registers: int | None
    stack_bytes: int | None
    spill_bytes: int | None
    shared_bytes: int | None
    lints: dict[str, str]
    unknown: tuple[str, ...]
    ptx: str = field(repr=False)
    occupancy: float | None = None
    unchecked: dict[str, str] = field(default_factory=dict)
    float64_instructions: int = 0

    def _rows(self) -> list[tuple[str, str]]:
        figures = {
            "registers per thread": self.registers,
            "stack frame (bytes)": self.stack_bytes,
            "spills (bytes)": self.spill_bytes,
            "static shared memory (bytes)": self.shared_bytes,
        }
        rows = [(label, "unknown" if value is None else f"{value:,}") for label, value in figures.items()]
        if self.occupancy is not None:
            rows.append(("occupancy", f"{self.occupancy:.0%}"))
        shown = [lint for lint in LINTS if lint != "serialized-wgmma" or lint in self.lints or "wgmma" in self.ptx]
        verdicts = dict.fromkeys(self.unknown, "unknown") | self.unchecked | self.lints
        return rows + [(lint, verdicts.get(lint, "clean")) for lint in shown]

    def __str__(self) -> str:
        return "\n".join([f"{self.name} for {self.arch}", *(f"  {label}: {value}" for label, value in self._rows())])

    def _repr_html_(self) -> str:
        cell = "text-align:left;white-space:pre-wrap"
        fired = f"{cell};color:var(--jp-error-color1,#c62828)"
        rows = "".join(
            f'<tr><th style="{cell}">{label}</th>'
            f'<td style="{fired if label in self.lints else cell}">{html.escape(value)}</td></tr>'
            for label, value in self._rows()
        )
        title = html.escape(f"{self.name} for {self.arch}")
        return f'<table class="mathjax_ignore"><tr><th colspan="2" style="{cell}">{title}</th></tr>{rows}</table>'


def analyse(
    name: str,
    capability: int,
    arguments: Sequence[Argument],
    binary: Binary,
    with_lines: Callable[[], Binary] | None,
    unlocated: Sequence[str] = (),
) -> Report:
    """`with_lines` compiles again with line numbers, which is paid for only when a lint needs them.

    The lints in `unlocated` do without their lines.
    """

    def figure(pattern: str) -> int | None:
        found = re.findall(pattern, binary.log)
        return sum(map(int, found)) if found else None

    linked = rf"properties for '{re.escape(binary.symbol)}':\n.*?"
    registers, stack, shared = (figure(linked + each) for each in (r"(\d+) reg", r"(\d+) stack", r"(\d+) bytes smem"))
    spills = figure(r"(\d+) bytes spill")
    if not re.search(linked, binary.log) and "ptxas info" in binary.log:  # ptxas ran alone, with no linker
        registers, stack = figure(r"Used (\d+) registers"), figure(r"(\d+) bytes stack frame")
        shared = figure(r"(\d+) bytes smem") or 0
    elif shared and assembled_for(capability) == 90:
        shared -= _RESERVED_SHARED_BYTES
    lints, unchecked = {}, {}
    count = len(re.findall(_PATTERNS["double-precision"], binary.ptx, re.MULTILINE))
    if count and (declared := [each.parameter.name for each in arguments if each.declares_double]):
        unchecked["double-precision"] = f"not checked, since {declared[0]} is float64; {count} float64 instructions"
    elif count:
        lints["double-precision"] = f"{count} float64 instructions"
    if stack:
        lints["local-memory"] = f"a stack frame of {stack} bytes, from spills or an array indexed at run time"
    if spills:
        lints["register-spills"] = f"{spills} bytes of spill stores and loads"
    if re.search("stack size .* cannot be statically determined", binary.log, re.IGNORECASE):
        lints["dynamic-stack"] = "the stack's size is not known, because of recursion or an indirect call"
    if found := re.search(
        r"Potential Performance Loss: (.*?)(?: in (?:the )?function '.*)?$", binary.log, re.MULTILINE
    ):
        lints["serialized-wgmma"] = found[1]
    if with_lines and (locatable := [lint for lint in lints if lint in _PATTERNS and lint not in unlocated]):
        located = with_lines()
        for lint in locatable:
            lints[lint] += _float64_advice(located) if lint == "double-precision" else _local_memory_advice(located)
    known = {"local-memory": stack, "register-spills": spills, "dynamic-stack": stack}
    unknown = tuple(lint for lint, value in known.items() if value is None and lint not in lints)
    return Report(
        name,
        f"sm_{capability}",
        registers,
        stack,
        spills,
        shared,
        lints,
        unknown,
        binary.ptx,
        unchecked=unchecked,
        float64_instructions=count,
    )


def enforce(report: Report, options: Options) -> None:
    levels = {lint: options.lints.get(lint, "warn") for lint in LINTS}
    for lint in LINTS:
        evidence = report.lints.get(lint, "unknown, as the compiler gave no figure" if lint in report.unknown else "")
        if evidence and levels[lint] == "deny":
            raise LintError(f"{report.name}: {lint} is denied: {evidence}")
    for lint, evidence in report.lints.items():
        if levels[lint] == "warn":
            warnings.warn(f"{report.name}: {lint}: {evidence}", LintWarning, stacklevel=users_stacklevel())


def _float64_advice(located: Binary) -> str:
    """The option that would help, and then the lines to change."""
    places = _places(located.ptx, _PATTERNS["double-precision"])
    origins = [each for each in doubles.from_log(located.log) if (each.path, each.used_at) in places]
    advice: dict[tuple[str, int], dict[str, None]] = {}
    for each in origins:
        advice.setdefault((each.path, each.line), {})[each.advice] = None
    advised = ["\n    ".join([quote(*place), *texts]) for place, texts in advice.items()]
    # With a known origin, the other lines only carry its float64 further.
    lines = advised or [f"{quote(*each)}\n    what this line calls or converts to is float64" for each in places]
    if any(each.is_cured_by_literals for each in origins):
        cure = 'literals="data" in @kernel(...) gives literals and integers the precision of the data'
    else:
        cure = 'accept them with lints={"double-precision": "allow"} in @kernel(...)'
    return "\n".join([f". Change their source; or {cure}", *lines[:_MAX_LINES]])


def _local_memory_advice(located: Binary) -> str:
    slow_paths = {(each.path, each.line) for each in doubles.from_log(located.log) if each.advice == doubles.SLOW_PATH}
    places = _places(located.ptx, _PATTERNS["local-memory"])[:_MAX_LINES]
    return "".join(
        f"\n{quote(*each)}" + (f"\n    {doubles.SLOW_PATH}" if each in slow_paths else "") for each in places
    )


def _places(ptx: str, pattern: str) -> list[tuple[str, int]]:
    """The source lines whose PTX matches."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    places: dict[tuple[str, int], None] = {}
    place = None
    for line in ptx.splitlines():
        if found := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            # Code from the maths library and from Numba is charged to the line that called it.
            path = files.get(found[1], "")
            if int(found[2]) and not re.search(r"numba(_cuda)?[/\\]", path):
                place = path, int(found[2])
        elif place and re.search(pattern, line):
            places[place] = None
    return list(places)


def capability_of(arch: str) -> int:
    if not (isinstance(arch, str) and re.fullmatch(r"sm_[0-9]{2,3}a?", arch)):
        raise ValueError(f'arch must be like "sm_90", got {arch!r}')
    return int(arch[3:].removesuffix("a"))
