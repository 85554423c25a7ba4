"""What a checked kernel reports about a mistake, on the simulator or a GPU, and the error that is made of it."""

import builtins
import enum
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.launch.errors import SimulatorError
from workbench_kernels.compiling.subscripts import out_of_bounds, quote

_LENGTH_DIGITS = 6
NEEDS_A_GPU = "Launch it on a GPU; kernel.report(...) works without one"


class Failure(enum.IntEnum):
    """The comments name the numbers that come with each."""

    INDEX = 1  # the index, the axis's length, and the axis (-1 for a flat array)
    SPAN = 2  # the first index, the array's size, and how many elements were accessed
    MISALIGNED = 3  # the index, and the alignment in bytes
    RAISED = 4
    STACK = 5
    UNSUPPORTED = 6  # the address of a Site whose detail names the instruction
    TRAPPED = 7
    NOT_IN_MASK = 8  # the mask


class Access(enum.IntEnum):
    READ = 0
    WRITE = 1
    ATOMIC = 2
    ATOMIC_SUM = 3  # unlike a maximum or a swap, it has no use for a plain read before it


class Site(NamedTuple):
    """A line of source. The detail is the name of the array that it accesses, or the exception that it raises."""

    path: str
    line: int
    detail: str = ""

    def to_bytes(self) -> bytes:
        text = json.dumps(self)
        return f"{len(text):{_LENGTH_DIGITS}}{text}".encode()

    @classmethod
    def at(cls, address: int, read: Callable[[int, int], bytes]) -> "Site":
        """From the compiled code's memory, of which `read(address, size)` gives the bytes."""
        return cls(*json.loads(read(address + _LENGTH_DIGITS, int(read(address, _LENGTH_DIGITS)))))

    def __str__(self) -> str:
        return quote(self.path, self.line)


def position(axes: Sequence[int]) -> str:
    """A thread's or a block's, without the axes that are zero at its end."""
    x, y, z = map(int, axes)
    return str((x, y, z) if z else (x, y) if y else x)


def error_for(kernel: str, failure: Failure, site: Site, numbers: Sequence[int], who: str) -> Exception:
    """`who` is as in "thread 3 of block 0"."""
    first, second, third = map(int, numbers)
    kind: type[Exception] = IndexError
    if failure is Failure.INDEX:
        cause = out_of_bounds(site.detail, first, second, third)
    elif failure is Failure.SPAN:
        elements = f"index {first} is" if third == 1 else f"indices {first} to {first + third - 1} are"
        cause = f"{elements} out of bounds for {site.detail}, which has {second} elements"
    elif failure is Failure.MISALIGNED:
        cause = f"index {first} of {site.detail} is not aligned to {second} bytes, as this access needs"
    elif failure is Failure.RAISED:
        name, _, text = site.detail.partition(": ")
        is_plain = hasattr(builtins, name) and not name.startswith("Unicode")
        kind, cause = (getattr(builtins, name), text or name) if is_plain else (RuntimeError, site.detail)
    elif failure is Failure.UNSUPPORTED:
        return SimulatorError(f"{kernel} uses {site.detail}, which the simulator cannot run. {NEEDS_A_GPU}\n{site}")
    else:
        causes = {
            Failure.STACK: "the stack ran out, through a large local array or deep recursion",
            Failure.TRAPPED: "the kernel reached a trap",
            Failure.NOT_IN_MASK: f"a warp function's mask, {first & 0xFFFFFFFF:#010x}, leaves out the calling lane",
        }
        kind, cause = RecursionError if failure is Failure.STACK else RuntimeError, causes[failure]
    return kind(f"{kernel}: {cause}, in {who}\n{site}")
