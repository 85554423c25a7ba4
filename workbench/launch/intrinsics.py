"""The GPU-only functions that make the built-in kernels fast, for use inside your own."""

from workbench_kernels.collectives import block_max, block_sum, warp_max, warp_sum
from workbench_kernels.ptx import (
    instruction,
    load_floats,
    load_words,
    pack_bf16,
    store_floats,
    store_words,
    take,
    unpack_bf16,
    unrolled,
)

__all__ = [
    "block_max",
    "block_sum",
    "instruction",
    "load_floats",
    "load_words",
    "pack_bf16",
    "store_floats",
    "store_words",
    "take",
    "unpack_bf16",
    "unrolled",
    "warp_max",
    "warp_sum",
]
