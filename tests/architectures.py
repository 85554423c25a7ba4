"""The lints of a kernel on every supported card, for as little compiling as is faithful."""

import re

from workbench.launch import report as reports
from workbench.launch._compile.binary import Binary
from workbench_kernels.compiling import compat


def lints_of(kernel, report):
    """By architecture. Those that the kernel itself allows are left out, since they give its users no warning.

    A report for sm_80 also stands for sm_86, which has the same instructions and so the same PTX. That is assembled
    again, since registers are allotted then.
    """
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
