"""The lints of a kernel on every supported card, for as little compiling as is faithful."""

import re

from workbench.launch import report as reports
from workbench.launch._compile.binary import Binary
from workbench_kernels import compat

# sm_86 has the instructions of sm_80, and so the same PTX. Its registers are allotted anew, which is where it spills.
COMPILED = ("sm_75", "sm_80", "sm_90", "sm_120")


def lints_of(kernel, report):
    """By architecture. Those that the kernel itself allows are left out, since they give its users no warning."""
    found = {report.arch: report}
    if report.arch == "sm_80":
        cubin, log = compat.assemble([report.ptx], 86, kernel._options.max_registers)
        symbol = re.search(r"\.entry\s+([\w$]+)", report.ptx)[1]
        found["sm_86"] = reports.analyse(report.name, 86, [], Binary(symbol, "", log, cubin), None)
    return {
        (arch, lint): each.lints.get(lint, "unknown")
        for arch, each in found.items()
        for lint in (*each.lints, *each.unknown)
        if kernel._options.lints.get(lint) != "allow"
    }
