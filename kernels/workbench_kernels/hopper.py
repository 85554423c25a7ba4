"""Hopper's instructions by name: the TMA, barriers in shared memory, and warpgroup products (wgmma).

A kernel that uses them is made with `@kernel(arch="sm_90a")`. Shared memory is named by 32-bit addresses, from
`shared_address(array, index)`. A *warpgroup* is four consecutive warps, starting at a multiple of 128 threads.

Matrices in shared memory have the layout that a tensor map with `swizzle=128` writes: a *box* is some rows of 64
16-bit elements, starting at a multiple of 1,024 bytes, and a wider matrix is several boxes, one after another.

A product of 64 x N has N / 2 sums in each thread of the warpgroup. Sum 4 n + 2 h + e of a thread is at

    row 16 * warp + 8 * h + lane // 4,  column 8 * n + 2 * (lane % 4) + e
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import models, register_model

from workbench_kernels import ptx
from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.params import Count, SharedAddress, Word64

__all__ = [
    "BOX_ROW_BYTES",
    "WARPGROUP",
    "accumulator",
    "await_stores",
    "barrier_arrive",
    "barrier_sync",
    "claim_registers",
    "descriptor",
    "fence_async_proxy",
    "fragments",
    "load_box",
    "mbarrier_arrive",
    "mbarrier_expect_bytes",
    "mbarrier_init",
    "mbarrier_wait",
    "pin",
    "release_registers",
    "store_box",
    "warp_uniform",
    "wgmma",
    "wgmma_both_transposed",
    "wgmma_commit",
    "wgmma_fence",
    "wgmma_transposed",
    "wgmma_wait",
]

WARPGROUP = 128
BOX_ROW_BYTES = 128
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_OPERAND_FORMATS = {"float16": "f16", "bfloat16": "bf16"}


def _instruction(text: str, takes: str = "", *, doc: str) -> Any:
    return ptx.instruction(text, "", takes, memory=True, since=90, doc=doc)


def _with_literal(name: str, text: str, *, doc: str) -> Any:
    """An instruction whose one operand, the `{}` in `text`, must be known when it is assembled."""

    def define(typing_context: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            ptx.assembly(builder, text.format(count.literal_value), "~{memory}", [], [])
            return context.get_dummy_value()

        return types.none(count), generate

    define.__name__, define.__doc__ = name, doc
    return intrinsic(define)


# Warps and their roles

warp_uniform = ptx.instruction(
    "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;",
    "s32",
    "s32",
    volatile=True,
    doc="""`warp_uniform(x)` is lane 0's int32. The assembler then knows that all lanes agree.""",
)

release_registers = _with_literal(
    "release_registers",
    "setmaxnreg.dec.sync.aligned.u32 {};",
    doc="""`release_registers(n)`: the warpgroup keeps n registers a thread, a multiple of 8 from 24 to 256.""",
)

claim_registers = _with_literal(
    "claim_registers",
    "setmaxnreg.inc.sync.aligned.u32 {};",
    doc="""`claim_registers(n)` waits until other warpgroups have released enough for this one to have n a thread.""",
)

barrier_sync = _instruction(
    "bar.sync $0, $1;",
    "u32 u32",
    doc="""`barrier_sync(number, threads)` waits at a numbered barrier, 1 to 15, until that many threads have come.""",
)

barrier_arrive = _instruction(
    "bar.arrive $0, $1;",
    "u32 u32",
    doc="""`barrier_arrive(number, threads)` counts as having come, and does not wait.""",
)


# Barriers in shared memory. One takes 8 bytes. Its phase ends when all its arrivals and expected bytes have come.

mbarrier_init = _instruction(
    "mbarrier.init.shared::cta.b64 [$0], $1;",
    "u32 u32",
    doc="""`mbarrier_init(barrier, arrivals)`. Follow it with `fence_async_proxy()` and `cuda.syncthreads()`.""",
)

mbarrier_arrive = _instruction(
    "mbarrier.arrive.shared::cta.b64 _, [$0];", "u32", doc="""`mbarrier_arrive(barrier)` is one arrival."""
)

mbarrier_expect_bytes = _instruction(
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
    "u32 u32",
    doc="""`mbarrier_expect_bytes(barrier, count)` is one arrival, and makes the phase wait for `count` bytes.""",
)

mbarrier_wait = _instruction(
    "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra AGAIN; }",
    "u32 u32",
    doc="""`mbarrier_wait(barrier, parity)` waits for the end of an even (0) or an odd (1) phase.

    On a new barrier, a wait for parity 1 returns at once.
""",
)


# The TMA

fence_async_proxy = _instruction(
    "fence.proxy.async.shared::cta;",
    doc="""Makes this thread's ordinary writes to shared memory visible to the TMA and to `wgmma`.""",
)

await_stores = _instruction(
    "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
    doc="""Waits until this thread's `store_box` copies are complete.""",
)


def _box_copy(text: str, operands: Sequence[Any], corner: Any) -> Any:
    """The signature and code of a copy. In `text`, RANK is the number of axes and CORNER their coordinates."""
    if not isinstance(corner, types.BaseTuple) or not 1 <= len(corner) <= 5:
        raise compat.NumbaError(f"a box's corner is a tuple of one to five indices, not {corner}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        innermost_first = ptx.items(context, builder, corner, values[2], types.int32)[::-1]
        others = [*values[:2], *values[3:]]
        numbers = ", ".join(f"${len(others) + axis}" for axis in range(len(corner)))
        constraints = ["l" if each is types.uint64 else "r" for each in operands] + ["r"] * len(corner)
        filled = text.replace("RANK", str(len(corner))).replace("CORNER", numbers)
        ptx.assembly(builder, filled, ",".join([*constraints, "~{memory}"]), [], others + innermost_first)
        return context.get_dummy_value()

    return types.none(*operands[:2], corner, *operands[2:]), generate


@intrinsic
def load_box(typing_context: Any, target: Any, tensor_map: Any, corner: Any, barrier: Any) -> Any:
    """Start to copy a box to the shared address `target`, and count its bytes at `barrier`. One thread calls it.

    `corner` is the index of the box's first element, in NumPy's order. What lies outside the array is read as zeros.
    """
    text = "cp.async.bulk.tensor.RANKd.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {CORNER}], [$2];"
    return _box_copy(text, (types.uint32, types.uint64, types.uint32), corner)


@intrinsic
def store_box(typing_context: Any, source: Any, tensor_map: Any, corner: Any) -> Any:
    """Start to copy a box from the shared address `source`. `corner` is not negative; what overhangs is dropped."""
    text = "cp.async.bulk.tensor.RANKd.global.shared::cta.bulk_group [$1, {CORNER}], [$0];"
    return _box_copy(text, (types.uint32, types.uint64), corner)


# Warpgroup products


def _registers(columns: Any, element: Any, columns_per_register: int) -> Any:
    if not isinstance(columns, types.IntegerLiteral):
        return None
    if columns.literal_value not in range(8, 257, 8):
        raise compat.NumbaError(f"a product has a multiple of 8 columns up to 256, not {columns.literal_value}")
    result = _RegisterArray(element, columns.literal_value // columns_per_register)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(context.get_data_type(element), result.length))
        made = context.make_array(result)(context, builder)
        data = builder.bitcast(memory, made.data.type)
        shape = [_I64(result.length)]
        context.populate_array(made, data=data, shape=shape, strides=[_I64(4)], itemsize=_I64(4), meminfo=None)
        return made._getvalue()

    return result(columns), generate


class _RegisterArray(types.Array):
    """A local array whose length is part of its type, since an instruction must name each of its registers."""

    def __init__(self, element: Any, length: int) -> None:
        self.length = length
        super().__init__(element, 1, "C", name=f"registers({element}, {length})")

    @property
    def key(self) -> Any:
        return self.dtype, self.length


register_model(_RegisterArray)(models.ArrayModel)


@intrinsic
def accumulator(typing_context: Any, columns: Any) -> Any:
    """This thread's float32 sums of a 64 x `columns` product, as an uninitialised local array."""
    return _registers(columns, types.float32, 2)


@intrinsic
def fragments(typing_context: Any, columns: Any) -> Any:
    """This thread's words of a 64 x `columns` left operand. Word i packs what would be sums 2 i and 2 i + 1."""
    return _registers(columns, types.uint32, 4)


def _update(context: Any, builder: Any, kind: Any, array: Any, text: str, constraints: str, more: list[Any]) -> Any:
    """Run `text` on a register array. Each result is tied to its argument, or the assembler would serialise wgmma."""
    data = context.make_array(kind)(context, builder, array).data
    places = [builder.gep(data, [_I64(i)]) for i in range(kind.length)]
    before = [builder.load(place) for place in places]
    outputs = ["=f" if kind.dtype == types.float32 else "=r"] * kind.length
    tied = ",".join([*outputs, *map(str, range(kind.length)), *constraints, "~{memory}"])
    after = ptx.assembly(builder, text, tied, [each.type for each in before], before + more, True)
    for place, value in zip(places, after, strict=True):
        builder.store(value, place)
    return context.get_dummy_value()


def _require_registers(array: Any) -> None:
    if not isinstance(array, _RegisterArray):
        raise compat.NumbaError(f"expected an array from hopper.accumulator or hopper.fragments, not {array}")


@intrinsic
def pin(typing_context: Any, registers: Any) -> Any:
    """Keep the compiler from moving work on these registers past this line. Use it before a fence and after a wait."""
    _require_registers(registers)
    return types.none(registers), lambda context, builder, _, values: _update(
        context, builder, registers, values[0], "", "", []
    )


def _product(sums: Any, a: Any, like: Any, transposes_b: bool, transposes_a: bool = False) -> Any:
    _require_registers(sums)
    if isinstance(like, types.Array):
        form = compat.float_format(like.dtype)
    else:
        form = _OPERAND_FORMATS.get(getattr(like, "literal_value", ""))
    if form not in _OPERAND_FORMATS.values():
        raise compat.NumbaError(f'wgmma takes "float16", "bfloat16" or an array of either as its type, not {like}')
    in_registers = isinstance(a, types.BaseTuple)
    if in_registers and transposes_a:
        raise compat.NumbaError(f"wgmma transposes a left operand only if it is a descriptor, not {a}")
    if in_registers and len(a) != 4:
        raise compat.NumbaError(f"wgmma's left operand is a descriptor or four words, not {a}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left = ptx.items(context, builder, a, values[1], types.uint32) if in_registers else [values[1]]
        b, add, *rest = (f"${2 * sums.length + i}" for i in range(2 + len(left)))
        inputs = (
            f"{{{', '.join(rest)}}}, {b}, p, 1, 1" if in_registers else f"{rest[0]}, {b}, p, 1, 1, {transposes_a:d}"
        )
        text = (
            f"{{ .reg .pred p; setp.ne.b32 p, {add}, 0; "
            f"wgmma.mma_async.sync.aligned.m64n{2 * sums.length}k16.f32.{form}.{form} "
            f"{{{', '.join(f'${i}' for i in range(sums.length))}}}, {inputs}, {transposes_b:d}; }}"
        )
        operands = [values[2], builder.zext(values[4], _I32), *left]
        return _update(context, builder, sums, values[0], text, "lrrrrr" if in_registers else "lrl", operands)

    return types.none(sums, a if in_registers else types.uint64, types.uint64, like, types.boolean), generate


@intrinsic
def wgmma(typing_context: Any, sums: Any, a: Any, b: Any, like: Any, add: Any) -> Any:
    """Start sums = a @ b.T, or with `add`, sums += a @ b.T, for a [64, 16] and b [N, 16]. The warpgroup calls it.

    `sums` is an `accumulator(N)`, and `b` a `descriptor`. `a` is a descriptor too, or four words of `fragments`.
    `like` gives the operands' type: "float16", "bfloat16", or an array of that type.
    """
    return _product(sums, a, like, transposes_b=False)


@intrinsic
def wgmma_transposed(typing_context: Any, sums: Any, a: Any, b: Any, like: Any, add: Any) -> Any:
    """Like `wgmma`, for a @ b with b [16, N]. If N is over 64, b's descriptor needs its `box_bytes`."""
    return _product(sums, a, like, transposes_b=True)


@intrinsic
def wgmma_both_transposed(typing_context: Any, sums: Any, a: Any, b: Any, like: Any, add: Any) -> Any:
    """Like `wgmma_transposed`, for a.T @ b with a [16, 64], which is a descriptor."""
    return _product(sums, a, like, transposes_b=True, transposes_a=True)


wgmma_fence = _instruction(
    "wgmma.fence.sync.aligned;",
    doc="""Comes between ordinary work on registers and the first `wgmma` that uses them.""",
)

wgmma_commit = _instruction(
    "wgmma.commit_group.sync.aligned;", doc="""Makes a group of the products that were started since the last commit."""
)

wgmma_wait = _with_literal(
    "wgmma_wait",
    "wgmma.wait_group.sync.aligned {};",
    doc="""`wgmma_wait(n)` waits until at most the latest n groups are unfinished.""",
)


def descriptor(address: SharedAddress, box_bytes: Count = 16) -> Word64:
    """Describe to `wgmma` the matrix whose first element is at `address`, with its boxes `box_bytes` apart.

    The matrix may start at any eighth row of a box, and at any sixteenth column. Adding n to a descriptor moves it
    16 n bytes on.
    """
    eight_rows, swizzle_128 = 8 * BOX_ROW_BYTES, 1
    # In a cluster, the upper bits of an address hold the block's rank.
    low = np.uint32(np.uint32(address) >> 4 & 0x3FFF | (box_bytes >> 4) << 16)
    return np.uint64(low) | np.uint64((eight_rows >> 4) << 32 | swizzle_128 << 62)
