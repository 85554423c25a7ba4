"""The single instructions that several kernels use, each with its plain equivalent."""

import numpy as np
from numba import cuda
from numba.cuda import libdevice

from workbench_kernels.params import Address, Array, Float32, Index, SharedAddress
from workbench_kernels.ptx._arrays import (
    address,
    at_address,
    at_shared_address,
    is_simulated,
    load_words,
    may_copy,
    shared_address,
    store_words,
)
from workbench_kernels.ptx._floats import float_from_bits, round_to_bf16_pair
from workbench_kernels.ptx._instruction import instruction, nothing

FULL_WARP = 0xFFFFFFFF
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _flush_to_zero(x: Float32) -> Float32:
    return x * np.float32(0) if abs(x) < _SMALLEST_NORMAL else x


def _copy_16_bytes(target: SharedAddress, source: Address) -> None:
    store_words(at_shared_address(target, 4, np.uint32), 0, load_words(at_address(source, 4, np.uint32), 0, 4))


pack_bf16 = instruction(
    "cvt.rn.bf16x2.f32 $0, $2, $1;",
    "u32",
    "f32 f32",
    since=80,
    plain=lambda low, high: round_to_bf16_pair(low, high),
    doc="""The floats `low` and `high`, rounded to bfloat16, as one 32-bit word.""",
)
unpack_bf16 = instruction(
    "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }",
    "f32 f32",
    "u32",
    plain=lambda word: (float_from_bits(np.uint32(word << 16)), float_from_bits(np.uint32(word & 0xFFFF0000))),
    doc="""The two bfloat16 values in a 32-bit word as float32, the low half first.""",
)
exp2 = instruction("ex2.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: _flush_to_zero(libdevice.exp2f(x)))
reciprocal = instruction(
    "rcp.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: _flush_to_zero(np.float32(1) / _flush_to_zero(x))
)
reciprocal_root = instruction("rsqrt.approx.f32 $0, $1;", "f32", "f32", plain=lambda x: libdevice.rsqrtf(x))
log2 = instruction("lg2.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: libdevice.log2f(_flush_to_zero(x)))
maximum = instruction("max.f32 $0, $1, $2;", "f32", "f32 f32", plain=lambda a, b: libdevice.fmaxf(a, b))
maximum_or_nan = instruction(
    "max.NaN.f32 $0, $1, $2;", "f32", "f32 f32", since=80, plain=lambda a, b: a if (a > b) | (a != a) else b
)
shuffle_xor = instruction(
    "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;",
    "f32",
    "f32 u32",
    volatile=True,
    plain=lambda value, lanes: cuda.shfl_xor_sync(FULL_WARP, value, lanes),
)
prefetch = instruction(
    "prefetch.global.L2 [$0];", "", "u64", plain=nothing, doc="""Start to bring the line at an address into L2."""
)
# start_copy(shared_address(...), address(...)) copies 16 bytes. They are there once the thread has called await_copies.
start_copy = instruction(
    "cp.async.cg.shared.global [$0], [$1], 16;", "", "u32 u64", memory=True, since=80, plain=_copy_16_bytes
)
await_copies = instruction(
    "cp.async.wait_all;",
    memory=True,
    since=80,
    plain=nothing,
    doc="""Wait for the copies that this thread has started with `copy_async`.""",
)
# commit_copies closes a group of copies, and await_older_copies waits for every group but the last.
commit_copies = instruction("cp.async.commit_group;", memory=True, since=80, plain=nothing)
await_older_copies = instruction("cp.async.wait_group 1;", memory=True, since=80, plain=nothing)
# For kernels launched with early_start=True. On older cards a kernel starts only when the one before it has ended.
await_previous_kernel = instruction(
    "griddepcontrol.wait;",
    memory=True,
    since=90,
    plain=nothing,
    doc="""Wait until the kernel before this one has ended. With `early_start=True`, call it before using its data.

    >>> @launch.kernel(early_start=True)
    ... def double(x: launch.InOut[np.float32]):
    ...     launch.intrinsics.release_next_kernel()
    ...     launch.intrinsics.await_previous_kernel()
    ...     x[0] += x[0]
    >>> double.launch(np.ones(1, np.float32), grid=1, block=1)
    """,
)
release_next_kernel = instruction(
    "griddepcontrol.launch_dependents;",
    memory=True,
    since=90,
    plain=nothing,
    doc="""Let the next kernel begin, if it has `early_start=True`.""",
)


def copy_async(shared: Array, shared_index: Index, array: Array, index: Index) -> None:
    """Start to copy 16 aligned bytes from `array[index]` to `shared[shared_index]`. Follow it with `await_copies`.

    >>> @launch.kernel
    ... def example(x: launch.In[np.float32], y: launch.Out[np.float32], tile: launch.Shared[np.float32]):
    ...     copy_async(tile, 0, x, 0)
    ...     await_copies()
    ...     y[0] = tile[3]
    >>> x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    >>> example.launch(x, y, 4, grid=1, block=1)
    >>> y.tolist()
    [4.0, 0.0, 0.0, 0.0]
    """
    if is_simulated():  # where ordinary accesses are also watched for races
        store_words(shared, shared_index, load_words(array, index, 4))
    elif may_copy(array, index) and may_copy(shared, shared_index):
        start_copy(shared_address(shared, shared_index), address(array, index))
