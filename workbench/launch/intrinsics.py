"""The functions that make the built-in kernels fast, for use inside your own. They run on the simulator too."""

from workbench_kernels import hopper, mma
from workbench_kernels.collectives import (
    block_max,
    block_scan,
    block_sum,
    grid_barrier,
    warp_max,
    warp_scan,
    warp_sum,
)
from workbench_kernels.ptx import (
    address,
    await_copies,
    await_previous_kernel,
    copy_async,
    instruction,
    load_floats,
    load_words,
    pack_bf16,
    release_next_kernel,
    rolled,
    shared_address,
    store_floats,
    store_words,
    take,
    unpack_bf16,
    unrolled,
    vector_length,
)
from workbench_kernels.tensor import rows
from workbench_kernels.tensor.gpu_math import exp as fast_exp

__all__ = [
    "address",
    "await_copies",
    "await_previous_kernel",
    "block_max",
    "block_scan",
    "block_sum",
    "copy_async",
    "fast_exp",
    "grid_barrier",
    "hopper",
    "instruction",
    "load_floats",
    "load_words",
    "mma",
    "pack_bf16",
    "release_next_kernel",
    "rolled",
    "rows",
    "shared_address",
    "store_floats",
    "store_words",
    "take",
    "unpack_bf16",
    "unrolled",
    "vector_length",
    "warp_max",
    "warp_scan",
    "warp_sum",
]
