"""From the LLVM IR that Numba-CUDA makes of a kernel to machine code for this CPU.

The kernel has been typed and lowered exactly as for a GPU, so it has the same types and the same operations. What is
changed here is what LLVM leaves to the target, such as a shift by too much, and where shared memory is.
"""

import functools
import json
import re
from typing import Any, NamedTuple

from llvmlite import binding, ir

from workbench.launch._compile.failures import Failure, Site
from workbench.launch._simulator import library, runtime
from workbench.launch._simulator.state import SHARED_OFFSET
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.compiling import compat

EXPORTS = ("fiber", "switch")
_SHARED_SPACE = 3
_DYNAMIC_ALIGNMENT = 1024
_BYTES, _I64 = ir.IntType(8).as_pointer(), ir.IntType(64)
_VALUE = r'(?:%"[^"]*"|[-\w.+]+)'


class Translation(NamedTuple):
    code: bytes  # an object file
    watched_code: bytes  # another, which logs its accesses
    static_shared_bytes: int
    dynamic_shared_offset: int
    prints: bool
    has_wide_accesses: bool

    def to_bytes(self) -> bytes:
        return json.dumps([len(self.code), *self[2:]]).encode() + b"\0" + self.code + self.watched_code

    @classmethod
    def from_bytes(cls, data: bytes) -> "Translation":
        header, _, code = data.partition(b"\0")
        length, *rest = json.loads(header)
        return cls(code[:length], code[length:], *rest)


@functools.cache
def machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    # The linker maps code and constants apart, and with the small model it aborts if they end up over 2 GB apart.
    return binding.Target.from_default_triple().create_target_machine(*host(), opt=1, codemodel="large")


@functools.cache
def host() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def translate(lowered: compat.Lowered) -> Translation:
    from numba.cuda.cudadrv import nvvm

    translator = _Translator(lowered.modules)
    # llvm_replace writes out the atomic operations that a GPU makes of compare-and-swap.
    texts = [translator.rewrite(module, nvvm.llvm_replace(str(module))) for module in lowered.modules]
    kernel = next(found for module in lowered.modules if (found := module.globals.get(lowered.symbol)) and found.blocks)
    translator.add_caller(kernel)
    declaration = "declare void @call_kernel(i64)"
    linked = _parse(runtime.text(declaration))
    for text in texts:
        linked.link_in(_parse(text))
    translator.add_missing({each.name for each in linked.functions if each.is_declaration})
    linked.link_in(_parse(str(translator.additions)))
    for each in (*linked.functions, *linked.global_variables):
        if not each.is_declaration and each.name not in (*EXPORTS, "log_access"):
            each.linkage = "internal"
    linked.verify()
    _optimise(linked)
    prints, is_wide = (any(mark in text for text in texts) for mark in ('@"vprintf"', " x i32>"))
    plain, watched = (_emit(linked.clone(), runtime.access_text(is_watched=each)) for each in (False, True))
    return Translation(plain, watched, translator.static_bytes, translator.dynamic_offset, prints, is_wide)


def _emit(module: Any, access: str) -> bytes:
    module.link_in(_parse(access))
    passes = binding.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, binding.create_pass_builder(machine(), binding.create_pipeline_tuning_options()))
    return bytes(machine().emit_object(module))


def _parse(text: str) -> Any:
    module = binding.parse_assembly(re.sub(r"^target .*", "", text, flags=re.MULTILINE))
    module.triple, module.data_layout = machine().triple, str(machine().target_data)
    return module


def _optimise(module: Any) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = binding.create_pass_builder(machine(), options)
    builder.getModulePassManager().run(module, builder)


class _Translator:
    def __init__(self, modules: list[Any]) -> None:
        self.additions = ir.Module()
        self._modules = modules
        self._shared: dict[str, int] = {}  # the offset of each shared array
        self.static_bytes = 0
        arrays = [each for module in modules for each in module.global_values if each.type.addrspace == _SHARED_SPACE]
        for array in arrays:
            if array.value_type.count:
                self._shared[array.name] = ceil_div(self.static_bytes, array.align) * array.align
                self.static_bytes = self._shared[array.name] + array.value_type.get_abi_size(machine().target_data)
        self.dynamic_offset = ceil_div(self.static_bytes, _DYNAMIC_ALIGNMENT) * _DYNAMIC_ALIGNMENT

    def rewrite(self, module: Any, text: str) -> str:
        used: dict[str, Any] = {}

        def use(name: str, kind: Any, body: library.Body) -> str:
            used[name] = kind
            self._define(name, kind, body)
            return f'@"{name}"'

        def shared_array(found: re.Match[str]) -> str:
            offset = SHARED_OFFSET + self._shared.get(found[1], self.dynamic_offset)
            kind = ir.FunctionType(_BYTES, [])
            name = use(f"shared.{offset}", kind, lambda b: library.call(b, "in_arena", _BYTES, _I64(offset)))
            return f"call i8* {name}()"

        def conversion(found: re.Match[str]) -> str:
            sign, source, value, bits = found.groups()
            kind = ir.FunctionType(ir.IntType(int(bits)), [ir.FloatType() if source == "float" else ir.DoubleType()])
            body = functools.partial(library.to_integer, kind=kind.return_type, signed=sign == "s")
            return f"= call i{bits} {use(f'convert.{source}.{sign}{bits}', kind, body)}({source} {value})"

        def shift(found: re.Match[str]) -> str:
            operation, bits, value, amount = found.groups()
            kind = ir.FunctionType(ir.IntType(int(bits)), [ir.IntType(int(bits))] * 2)
            name = use(f"{operation}.{bits}", kind, lambda b, *values: library.shift(b, operation, *values))
            return f"= call i{bits} {name}(i{bits} {value}, i{bits} {amount})"

        for assembly in _inline_assembly(module):
            written: list[str] = []
            assembly.descr(written)
            name = f"ptx.{len(self.additions.globals)}"
            text = text.replace("".join(written), use(name, assembly.function_type, _for_assembly(assembly.asm)))
        text = text.replace('@"llvm.nvvm.', '@"nvvm.')
        text = re.sub(r'addrspacecast .* addrspace\(3\)\* @"([^"]+)" to i8\*', shared_array, text)
        text = re.sub(rf"= fpto([su])i (float|double) ({_VALUE}) to i(\d+)", conversion, text)
        text = re.sub(rf"= (shl|lshr|ashr) i(\d+) ({_VALUE}), ({_VALUE})", shift, text)
        # Numba clears a local array with one store of its whole length, which takes LLVM minutes if it is long.
        text = re.sub(r'^ *store \[.*\] zeroinitializer, .* %"_cudapy_lmem[^"]*"$', "", text, flags=re.MULTILINE)
        # A GPU fuses a product with the sum that follows it.
        text = re.sub(r"= (fadd|fsub|fmul)( fast)? ", r"= \1 contract ", text)
        # Unrolling and inlining keep a GPU's arrays in registers. Here they would only slow the compiler.
        text = re.sub(r', !llvm\.loop !\d+| alwaysinline\b|^@"llvm\.used".*|^!nvvm.*', "", text, flags=re.MULTILINE)
        declarations = [
            f'declare {kind.return_type} @"{name}"({", ".join(map(str, kind.args))})' for name, kind in used.items()
        ]
        return "\n".join([re.sub(r"^entry:\n.*?^}", _with_allocations_first, text, flags=re.M | re.S), *declarations])

    def add_caller(self, kernel: Any) -> None:
        """`call_kernel` takes the address of the kernel's arguments, which have eight bytes each."""

        def body(builder: Any, address: Any) -> None:
            slots = [builder.add(address, _I64(8 * i)) for i in range(len(kernel.args))]
            pointers = [
                builder.inttoptr(slot, each.type.as_pointer()) for slot, each in zip(slots, kernel.args, strict=True)
            ]
            library.call(builder, kernel.name, ir.VoidType(), *map(builder.load, pointers))

        self._define("call_kernel", ir.FunctionType(ir.VoidType(), [_I64]), body)

    def add_missing(self, undefined: set[str]) -> None:
        for function in [function for module in self._modules for function in module.functions]:
            name = function.name.replace("llvm.nvvm.", "nvvm.")
            if name in undefined and not name.startswith(("llvm.", "check.")):
                shown = "cuda.cg" if name.startswith("cudaCG") else re.sub("^__nv_", "libdevice.", name)
                self._define(name, function.ftype, library.for_function(name) or _refusal(shown))

    def _define(self, name: str, kind: Any, body: library.Body) -> None:
        if name in self.additions.globals:
            return
        function = ir.Function(self.additions, kind, name)
        builder = ir.IRBuilder(function.append_basic_block())
        result = body(builder, *function.args)
        if isinstance(kind.return_type, ir.VoidType):
            builder.ret_void()
        else:
            builder.ret(ir.Constant(kind.return_type, ir.Undefined) if result is None else result)


def _inline_assembly(module: Any) -> list[Any]:
    steps = (step for function in module.functions for block in function.blocks for step in block.instructions)
    callees = (step.callee for step in steps if isinstance(step, ir.CallInstr))
    return list(
        {
            (each.asm, each.constraint, each.side_effect): each for each in callees if isinstance(each, ir.InlineAsm)
        }.values()
    )


def _for_assembly(text: str) -> library.Body:
    if text.strip() in ("trap;", "brkpt;"):
        return lambda builder, *_: _fail(builder, Failure.TRAPPED, _I64(0))
    shown = " ".join(text.replace("\\0A", " ").split())
    return library.for_assembly(text) or _refusal(f"the PTX `{shown[:80]}` with no plain= equivalent")


def _refusal(what: str) -> library.Body:
    def body(builder: Any, *arguments: Any) -> None:
        data = bytearray(Site("", 0, what).to_bytes())
        stored = ir.GlobalVariable(
            builder.module, ir.ArrayType(_BYTES.pointee, len(data)), f"{builder.function.name}.name"
        )
        stored.initializer = ir.Constant(stored.value_type, data)
        _fail(builder, Failure.UNSUPPORTED, builder.ptrtoint(stored, _I64))

    return body


def _fail(builder: Any, failure: Failure, number: Any) -> None:
    library.call(builder, "fail_here", ir.VoidType(), _I64(int(failure)), number)


def _with_allocations_first(function: re.Match[str]) -> str:
    """Numba-CUDA's 16-bit arithmetic allocates where it stands, which in a loop would use up the stack."""
    label, *lines = function[0].split("\n")
    return "\n".join([label, *sorted(lines, key=lambda line: " = alloca " not in line)])
