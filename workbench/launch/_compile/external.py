"""A kernel given as PTX from another compiler."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence

from workbench.launch._call.checks import Argument
from workbench.launch._call.signature import ARRAYS, Signature
from workbench.launch._compile import compiler
from workbench.launch._compile.binary import Binary
from workbench.launch._compile.options import Options
from workbench_kernels.params import Kind

_POINTER_BYTES = 8


class PtxSource:
    """An array is passed as a pointer. A Shared parameter only adds to the size of dynamic shared memory."""

    passes_whole_arrays = False
    place = "PTX"

    def __init__(self, ptx: str, signature: Signature, options: Options) -> None:
        self.ptx, self.signature, self.options = ptx, signature, options
        self.digest = hashlib.sha256(ptx.encode()).hexdigest()
        self.compiles = 0
        self._check_parameters()

    def currency(self) -> Callable[[], bool]:
        return lambda: True

    def work_to_compile(self, arguments: Sequence[Argument], capability: int) -> int:
        """Assembling alone is not worth another process."""
        return 0

    def binary(self, arguments: Sequence[Argument], capability: int, *, lineinfo: bool = False) -> Binary:
        name = self.signature.kernel
        key = self.digest, name, self.options.max_registers
        build = functools.partial(compiler.assemble, name, name, [self.ptx], capability, self.options)
        return compiler.cached(self, key, capability, build)

    def _check_parameters(self) -> None:
        name = self.signature.kernel
        code = re.sub(r"//[^\n]*|/\*.*?\*/", "", self.ptx, flags=re.DOTALL)
        entries = dict(re.findall(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?", code))
        if name not in entries:
            raise ValueError(f"entry {name!r} is not in this PTX, which has: {', '.join(entries) or 'no kernel'}")
        declared = re.findall(r"\.param\b[^,]*?\.([busf])(\d+)\b[^,\[]*(?:\[(\d+)\])?", entries[name])
        passed = [each for each in self.signature.parameters if each.kind is not Kind.SHARED]
        if len(passed) != len(declared):
            raise TypeError(f"{name}: the PTX takes {len(declared)} parameters, but params lists {len(passed)}")
        for each, (letter, bits, count) in zip(passed, declared, strict=True):
            is_pointer = each.kind in ARRAYS
            if each.kind is Kind.CONST or each.strided or not (is_pointer or hasattr(each.dtype, "itemsize")):
                raise TypeError(f"{name}: parameter '{each.name}' must be a scalar of one type or a contiguous array")
            size, is_float = (_POINTER_BYTES, False) if is_pointer else (each.dtype.itemsize, each.dtype.kind == "f")
            if size != int(bits) // 8 * int(count or 1) or (letter != "b" and is_float != (letter == "f")):
                given = "a pointer" if is_pointer else each.dtype
                raise TypeError(f"{name}: parameter '{each.name}' is .{letter}{bits} in the PTX, but {given} in params")
