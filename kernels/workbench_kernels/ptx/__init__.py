"""Names for what Numba lacks on the GPU: instructions, wide accesses, 16-bit floats and loop hints.

An `index` here counts elements from the array's first, whatever its rank, and is not wrapped. Only the simulator and
`debug=True` check it. Counts must be literals: a number, a global or a `Const` parameter, but not the result of
arithmetic.
"""

from workbench_kernels.ptx._arrays import (
    address,
    at_address,
    at_shared_address,
    is_shared,
    item_bytes,
    load_words,
    shared_address,
    store_words,
    take,
    view,
)
from workbench_kernels.ptx._common import (
    FULL_WARP,
    await_copies,
    await_older_copies,
    await_previous_kernel,
    commit_copies,
    copy_async,
    exp2,
    log2,
    maximum,
    maximum_or_nan,
    pack_bf16,
    reciprocal,
    reciprocal_root,
    release_next_kernel,
    shuffle_xor,
    start_copy,
    unpack_bf16,
)
from workbench_kernels.ptx._floats import (
    float_bits,
    float_from_bits,
    load_floats,
    pack,
    store_floats,
    unpack,
    vector_length,
)
from workbench_kernels.ptx._instruction import inline, instruction, never, nothing, trap
from workbench_kernels.ptx._ir import SIMULATOR, assembly, items
from workbench_kernels.ptx._loops import finish_module, rolled, unrolled
from workbench_kernels.ptx._matrices import accumulate, load_matrices, load_transposed, mma_bf16, mma_f16

__all__ = [
    "FULL_WARP",
    "SIMULATOR",
    "accumulate",
    "address",
    "assembly",
    "at_address",
    "at_shared_address",
    "await_copies",
    "await_older_copies",
    "await_previous_kernel",
    "commit_copies",
    "copy_async",
    "exp2",
    "finish_module",
    "float_bits",
    "float_from_bits",
    "inline",
    "instruction",
    "is_shared",
    "item_bytes",
    "items",
    "load_floats",
    "load_matrices",
    "load_transposed",
    "load_words",
    "log2",
    "maximum",
    "maximum_or_nan",
    "mma_bf16",
    "mma_f16",
    "never",
    "nothing",
    "pack",
    "pack_bf16",
    "reciprocal",
    "reciprocal_root",
    "release_next_kernel",
    "rolled",
    "shared_address",
    "shuffle_xor",
    "start_copy",
    "store_floats",
    "store_words",
    "take",
    "trap",
    "unpack",
    "unpack_bf16",
    "unrolled",
    "vector_length",
    "view",
]
