"""Machine code from LLVM IR, by way of the llvmlite that Numba brings, so that users need no C compiler."""

from typing import Any

from workbench.operators._native.api import keep_for_ever


def compile_ir(text: str) -> Any:
    """An engine that knows the address of each function and global. Declarations resolve to this process's symbols."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    module = binding.parse_assembly(text)
    module.verify()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    keep_for_ever(engine)
    return engine
