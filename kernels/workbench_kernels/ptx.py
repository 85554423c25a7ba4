"""Names for what Numba lacks on the GPU. This is the one module that builds LLVM IR for it.

An `index` here counts elements from the array's first, whatever its rank, and is not wrapped. Only the simulator and
`debug=True` check it. Counts must be literals: a number, a global or a `Const` parameter, but not the result of
arithmetic.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import libdevice

from workbench_kernels import compat, dependencies
from workbench_kernels.compat import intrinsic, types

F = TypeVar("F", bound=Callable[..., Any])

SIMULATOR = 0  # the simulator's `compat.target_capability()`, so that it counts as older than every card
OLDEST_CAPABILITY = 75
FULL_WARP = 0xFFFFFFFF

_PACKED_CONVERSIONS_SINCE = 80
_BYTE, _I16, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_SHARED_SPACE = 3
_VECTOR_BYTES = 16
_OPERANDS = {
    "u16": (types.uint16, "h"),
    "u32": (types.uint32, "r"),
    "s32": (types.int32, "r"),
    "u64": (types.uint64, "l"),
    "s64": (types.int64, "l"),
    "f32": (types.float32, "f"),
    "f64": (types.float64, "d"),
}


def inline(function: F) -> F:
    """Mark a helper to be pasted into its caller before typing, so that literal arguments stay literal."""
    setattr(function, "inline_before_typing", True)  # noqa: B010
    return function


def instruction(
    text: str,
    returns: str = "",
    takes: str = "",
    *,
    volatile: bool = False,
    memory: bool = False,
    since: int = OLDEST_CAPABILITY,
    plain: Callable[..., Any] | None = None,
) -> Any:
    """Make a function, for use in kernels, of the PTX in `text`, where $0, $1, ... are the results, then the arguments.

    `returns` and `takes` list operand types (u16, u32, s32, u64, s64, f32, f64), as in "u32 u32 f32". Several results
    come as a tuple. Results may share registers with arguments, so write them last. `volatile` keeps the instruction
    from being moved, merged or dropped (shuffles, mma), and `memory` also keeps loads and stores from crossing it.

    `plain` is an ordinary kernel helper that does the same. It takes the instruction's place on the simulator and on
    cards before sm_`since`; its arguments and results are converted to the operand types. Without it, the kernel does
    not compile for those cards, and the simulator raises an error if a thread reaches the instruction.

    >>> larger = instruction("max.u32 $0, $1, $2;", "u32", "u32 u32", plain=lambda a, b: max(a, b))
    """
    name = next((word for word in re.findall(r"(?:^|[{;])\s*(?:@\S+\s+)?([a-z][\w.:]*)", text)), "instruction")
    if unknown := set(f"{returns} {takes}".split()) - set(_OPERANDS):
        raise ValueError(f"{name}: operand types are {', '.join(_OPERANDS)}, not {', '.join(sorted(unknown))}")
    results, operands = returns.split(), takes.split()

    def define(typing_context: Any, *arguments: Any) -> Any:
        given = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], types.BaseTuple) else arguments
        if len(given) != len(operands):
            return None
        result_types = [_OPERANDS[each][0] for each in results]
        result_type = result_types[0] if len(results) == 1 else types.Tuple(result_types) if results else types.none

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, builder.extract_value(packed[0], i), given[i], _OPERANDS[each][0])
                for i, each in enumerate(operands)
            ]
            capability = compat.target_capability()
            if capability < since and plain is not None:
                return _call_plain(context, builder, plain, operands, values, result_type)
            if SIMULATOR < capability < since:
                raise compat.NumbaError(f"{name} needs sm_{since} or newer, and has no plain= for sm_{capability}")
            raw_types = [context.get_value_type(each) for each in result_types]
            constraints = ["=" + _OPERANDS[each][1] for each in results] + [_OPERANDS[each][1] for each in operands]
            if memory:
                constraints.append("~{memory}")
            outputs = _asm(builder, text, ",".join(constraints), raw_types, values, volatile or memory)
            if len(outputs) > 1:
                return context.make_tuple(builder, result_type, outputs)
            return outputs[0] if outputs else context.get_dummy_value()

        return result_type(types.StarArgTuple.from_types(list(given))), generate

    define.__name__ = name
    return intrinsic(define)


def nothing(*arguments: Any) -> None:
    """The `plain=` of a hint, such as a prefetch, and of a wait for work that its own equivalent has finished."""


def never(*arguments: Any) -> None:
    """The `plain=` of an instruction with no result that a condition keeps older cards from. It stops the kernel."""
    trap()


_plain_copies: dict[int, dict[str, Any]] = {}  # for each architecture, by digest


def _call_plain(context: Any, builder: Any, plain: Any, operands: Sequence[str], values: Any, result_type: Any) -> Any:
    def wrap(helper: dependencies.Helper, copy: Any) -> Any:
        is_root = helper.function is plain
        return compat.device_function(copy, inline=helper.inline and not is_root, fastmath=False, lineinfo=False)

    copies = _plain_copies.setdefault(compat.target_capability(), {})
    helper = dependencies.private_copy(dependencies.Snapshot(plain).root, copies, wrap)
    kind = context.typing_context.resolve_value_type(helper)
    signature = context.typing_context.resolve_function_type(kind, [_OPERANDS[each][0] for each in operands], {})
    if signature.pysig.parameters and isinstance(signature.args[-1], types.BaseTuple):  # def plain(*arguments)
        named = len(signature.args) - 1
        values = [*values[:named], context.make_tuple(builder, signature.args[-1], values[named:])]
    result = context.get_function(kind, signature)(builder, values)
    if result_type is types.none:
        return context.get_dummy_value()
    return context.cast(builder, result, signature.return_type, result_type)


def _asm(
    builder: Any, text: str, constraints: str, results: Sequence[Any], values: Sequence[Any], volatile: bool = False
) -> list[Any]:
    result = results[0] if len(results) == 1 else ir.LiteralStructType(results) if results else ir.VoidType()
    function = ir.FunctionType(result, [value.type for value in values])
    call = builder.asm(function, text.replace("\n", "\\0A"), constraints, values, volatile or not results)
    # A volatile instruction may involve the whole warp, so it must not be copied into divergent branches.
    call.attributes.add("convergent" if volatile or not results else "readnone")
    return [call] if len(results) == 1 else [builder.extract_value(call, i) for i in range(len(results))]


# Addresses and views


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index], inbounds=True)


def _access(context: Any, builder: Any, array_type: Any, values: Any, size: int, *, written: bool = False) -> Any:
    """The pointer for one wide access of `size` bytes to `values`, which begin with the array and the index."""
    pointer = _pointer(context, builder, array_type, *values[:2])
    if checks := getattr(builder, "checks", None):  # set while the simulator or debug=True compiles
        checks.wide_access(array_type, *values[:2], pointer, size, written)
    return pointer


def _item_bytes(context: Any, element: Any) -> int:
    return int(context.get_abi_sizeof(context.get_data_type(element)))


@intrinsic
def address(typing_context: Any, array: Any, index: Any) -> Any:
    """The 64-bit address of an element in device memory."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(_pointer(context, builder, array, *values), _I64)

    return types.uint64(array, types.int64), generate


@intrinsic
def shared_address(typing_context: Any, array: Any, index: Any) -> Any:
    """The 32-bit address of an element in shared memory, for instructions on the .shared space."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(context, builder, array, *values)
        return builder.ptrtoint(builder.addrspacecast(pointer, ir.PointerType(_BYTE, _SHARED_SPACE)), _I32)

    return types.uint32(array, types.int64), generate


@intrinsic
def item_bytes(typing_context: Any, array: Any) -> Any:
    """The element size as a constant; `array.itemsize` is read at run time."""
    return types.int64(array), lambda context, *_: _I64(_item_bytes(context, array.dtype))


@intrinsic
def vector_length(typing_context: Any, array: Any) -> Any:
    """How many elements of a float array make 16 bytes. The result is a literal, so it can be a count."""
    length = 4 if _format_of(array) == "f32" else 8
    return types.IntegerLiteral(length)(array), lambda *_: _I64(length)


def _flat_array(dtype: Any, *, readonly: bool = False) -> Any:
    element = dtype.instance_type if hasattr(dtype, "instance_type") else dtype.dtype
    return types.Array(element, 1, "C", readonly=readonly)


def _array_at(context: Any, builder: Any, array_type: Any, pointer: Any, length: Any) -> Any:
    made = context.make_array(array_type)(context, builder)
    data, size = builder.bitcast(pointer, made.data.type), _I64(_item_bytes(context, array_type.dtype))
    context.populate_array(made, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return made._getvalue()


@intrinsic
def view(typing_context: Any, array: Any, index: Any, length: Any, dtype: Any) -> Any:
    """The memory from `index` on, as a flat array of `length` elements of `dtype`."""
    result = _flat_array(dtype, readonly=not array.mutable)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _array_at(context, builder, result, _pointer(context, builder, array, *values[:2]), values[2])

    return result(array, types.int64, types.int64, dtype), generate


@intrinsic
def at_address(typing_context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The memory at a result of `address`, as a flat array of `length` elements of `dtype`."""
    result = _flat_array(dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _array_at(context, builder, result, builder.inttoptr(values[0], _BYTE.as_pointer()), values[1])

    return result(types.uint64, types.int64, dtype), generate


@intrinsic
def at_shared_address(typing_context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The same for a result of `shared_address`."""
    result = _flat_array(dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if compat.target_capability() == SIMULATOR:
            kind, name = ir.FunctionType(_BYTE.as_pointer(), [_I32]), "simulator.shared_pointer"
            pointer = builder.call(
                builder.module.globals.get(name) or ir.Function(builder.module, kind, name), values[:1]
            )
        else:
            in_shared = builder.inttoptr(values[0], ir.PointerType(_BYTE, _SHARED_SPACE))
            pointer = builder.addrspacecast(in_shared, _BYTE.as_pointer())
        return _array_at(context, builder, result, pointer, values[1])

    return result(types.uint32, types.int64, dtype), generate


@intrinsic
def take(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """`count` elements as a tuple, read one by one: the way to pass part of a register array to a store."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = _item_bytes(context, array.dtype)
        indices = [builder.add(values[1], _I64(i)) for i in range(len(result))]
        items = [builder.load(_access(context, builder, array, (values[0], index), size)) for index in indices]
        return context.make_tuple(builder, result, items)

    return result(array, types.int64, count), generate


# Wide loads and stores. The address must be a multiple of the access's size, or of 16 if it is larger.


def _vectors(builder: Any, pointer: Any, words: int) -> list[tuple[Any, int]]:
    width = min(words, _VECTOR_BYTES // 4)
    if width == 3 or words % width:
        raise compat.NumbaError(f"a wide access moves 4, 8 or a multiple of 16 bytes, not {4 * words}")
    first = builder.bitcast(pointer, ir.VectorType(_I32, width).as_pointer())
    return [(builder.gep(first, [_I64(i)], inbounds=True), width) for i in range(words // width)]


def _load(builder: Any, pointer: Any, count: int) -> list[Any]:
    loaded = [(builder.load(part, align=4 * width), width) for part, width in _vectors(builder, pointer, count)]
    return [builder.extract_element(vector, _I32(i)) for vector, width in loaded for i in range(width)]


def _store(builder: Any, pointer: Any, words: Sequence[Any]) -> None:
    for number, (part, width) in enumerate(_vectors(builder, pointer, len(words))):
        vector = ir.Constant(part.type.pointee, ir.Undefined)
        for i in range(width):
            vector = builder.insert_element(vector, words[number * width + i], _I32(i))
        builder.store(vector, part, align=4 * width)


def _items(context: Any, builder: Any, kinds: Any, values: Any, wanted: Any) -> list[Any]:
    return [context.cast(builder, builder.extract_value(values, i), kind, wanted) for i, kind in enumerate(kinds)]


def _require_writable(array: Any) -> None:
    if not array.mutable:
        raise compat.NumbaError("cannot store to a readonly array")


@intrinsic
def load_words(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """`count` 32-bit words as a tuple of uint32, from an array of any type. Four words are one 16-byte load."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(types.uint32, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _access(context, builder, array, values, 4 * len(result))
        return context.make_tuple(builder, result, _load(builder, pointer, len(result)))

    return result(array, types.int64, count), generate


@intrinsic
def store_words(typing_context: Any, array: Any, index: Any, words: Any) -> Any:
    """Store a tuple of 32-bit words."""
    _require_writable(array)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _access(context, builder, array, values, 4 * len(words), written=True)
        _store(builder, pointer, _items(context, builder, words, values[2], types.uint32))
        return context.get_dummy_value()

    return types.none(array, types.int64, words), generate


# Floats of 16 and 32 bits, always float32 in registers


def _format_of(array: Any) -> str:
    if (name := compat.float_format(array.dtype)) is None:
        raise compat.NumbaError(f"expected an array of float32, float16 or bfloat16, not {array.dtype}")
    return name


def _widen(builder: Any, form: str, words: Sequence[Any]) -> list[Any]:
    if form == "f32":
        return [builder.bitcast(word, _F32) for word in words]
    if form == "bf16":
        halves = [(builder.shl(word, _I32(16)), builder.and_(word, _I32(0xFFFF0000))) for word in words]
        return [builder.bitcast(half, _F32) for pair in halves for half in pair]
    if compat.target_capability() == SIMULATOR:
        halves = [builder.trunc(half, _I16) for word in words for half in (word, builder.lshr(word, _I32(16)))]
        return [builder.fpext(builder.bitcast(half, ir.HalfType()), _F32) for half in halves]
    text = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }"
    return [value for word in words for value in _asm(builder, text, "=f,=f,r", [_F32, _F32], [word])]


def _narrow(builder: Any, form: str, floats: Sequence[Any]) -> list[Any]:
    if form == "f32":
        return [builder.bitcast(value, _I32) for value in floats]
    if compat.target_capability() < _PACKED_CONVERSIONS_SINCE:
        halves = [_narrow_one(builder, form, value) for value in floats]
        return [builder.or_(halves[i], builder.shl(halves[i + 1], _I32(16))) for i in range(0, len(halves), 2)]
    text = f"cvt.rn.{form}x2.f32 $0, $2, $1;"
    return [_asm(builder, text, "=r,f,f", [_I32], floats[i : i + 2])[0] for i in range(0, len(floats), 2)]


def _narrow_one(builder: Any, form: str, value: Any) -> Any:
    """The 16 bits, in the low half of a word."""
    if form == "bf16":
        bits = builder.bitcast(value, _I32)
        is_odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        nearest_even = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), is_odd), _I32(16))
        return builder.select(builder.fcmp_unordered("uno", value, value), _I32(0x7FFF), nearest_even)
    if compat.target_capability() == SIMULATOR:
        return builder.zext(builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16), _I32)
    return builder.zext(_asm(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", [_I16], [value])[0], _I32)


@intrinsic
def unpack(typing_context: Any, like: Any, words: Any) -> Any:
    """The float32 values in a tuple of words that hold elements of the array `like`."""
    form = _format_of(like)
    result = types.UniTuple(types.float32, len(words) * (1 if form == "f32" else 2))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats = _widen(builder, form, _items(context, builder, words, values[1], types.uint32))
        return context.make_tuple(builder, result, floats)

    return result(like, words), generate


@intrinsic
def pack(typing_context: Any, like: Any, floats: Any) -> Any:
    """A tuple of floats, rounded to the type of the array `like`, as a tuple of words."""
    form = _format_of(like)
    result = types.UniTuple(types.uint32, len(floats) // (1 if form == "f32" else 2))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = _narrow(builder, form, _items(context, builder, floats, values[1], types.float32))
        return context.make_tuple(builder, result, words)

    return result(like, floats), generate


def _read_floats(builder: Any, form: str, pointer: Any, count: int) -> list[Any]:
    if form != "f32" and count == 1:
        half = builder.load(builder.bitcast(pointer, _I16.as_pointer()))
        return _widen(builder, form, [builder.zext(half, _I32)])[:1]
    return _widen(builder, form, _load(builder, pointer, count if form == "f32" else count // 2))


@intrinsic
def load_floats(typing_context: Any, array: Any, index: Any, count: Any) -> Any:
    """`count` elements (1, 2, 4, 8, ...) of a float32, float16 or bfloat16 array, as a tuple of float32."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    form, result = _format_of(array), types.UniTuple(types.float32, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _access(context, builder, array, values, _item_bytes(context, array.dtype) * len(result))
        return context.make_tuple(builder, result, _read_floats(builder, form, pointer, len(result)))

    return result(array, types.int64, count), generate


@intrinsic
def store_floats(typing_context: Any, array: Any, index: Any, floats: Any) -> Any:
    """Round a tuple of floats to the array's type (nearest, ties to even) and store them together."""
    _require_writable(array)
    form = _format_of(array)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = _item_bytes(context, array.dtype) * len(floats)
        pointer = _access(context, builder, array, values, size, written=True)
        items = _items(context, builder, floats, values[2], types.float32)
        if form != "f32" and len(items) == 1:
            half = builder.trunc(_narrow(builder, form, items * 2)[0], _I16)
            builder.store(half, builder.bitcast(pointer, _I16.as_pointer()))
        else:
            _store(builder, pointer, _narrow(builder, form, items))
        return context.get_dummy_value()

    return types.none(array, types.int64, floats), generate


@intrinsic
def float_bits(typing_context: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, signature, values: builder.bitcast(values[0], _I32)


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda context, builder, signature, values: builder.bitcast(values[0], _F32)


# Loops


def _hinted_range(name: str, hint: str) -> Any:
    def define(typing_context: Any, stop: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            made = context.get_function(range, signature)(builder, values)
            # The loop has no branches yet; finish_module finds them from this block.
            builder.block.loop_hint = hint
            return made

        return types.range_state64_type(types.int64), generate

    define.__name__ = name
    return intrinsic(define)


unrolled = _hinted_range("unrolled", "llvm.loop.unroll.full")
"""`for i in unrolled(n)` is `range(n)` under `#pragma unroll`; n is any expression that folds to a constant."""

rolled = _hinted_range("rolled", "llvm.loop.unroll.disable")
"""`for i in rolled(n)` is `range(n)` under `#pragma unroll 1`."""


def finish_module(module: Any) -> None:
    """Attach the loop hints, which LLVM wants on the branches back to each loop's head."""
    for block in [block for function in module.functions for block in function.blocks]:
        if hint := block.__dict__.pop("loop_hint", None):
            loop = ir.values.MDValue(module, [], name=str(len(module.metadata)))
            loop.operands = (loop, module.add_metadata([hint]))
            for latch in _latches_of_next_loop(block):
                latch.terminator.set_metadata("llvm.loop", loop)


def _latches_of_next_loop(start: Any) -> list[Any]:
    def successors(block: Any) -> Any:
        branch = block.terminator
        targets = [*branch.operands, getattr(branch, "default", None), *(b for _, b in getattr(branch, "cases", ()))]
        return (target for target in targets if isinstance(target, ir.Block))

    latches: dict[Any, list[Any]] = {start: []}
    path = {start: successors(start)}
    while path:
        block = next(reversed(path))
        target = next(path[block], None)
        if target is None:
            del path[block]
        elif target in path:
            latches[target].append(block)
        elif target not in latches:
            latches[target], path[target] = [], successors(target)
    return next((found for head, found in latches.items() if found and head is not start), [])


# Single instructions


@intrinsic
def _round_to_bf16_pair(typing_context: Any, low: Any, high: Any) -> Any:
    signature = types.uint32(types.float32, types.float32)
    return signature, lambda context, builder, _, values: _narrow(builder, "bf16", values)[0]


_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _flush_to_zero(x: Any) -> Any:
    return x * np.float32(0) if abs(x) < _SMALLEST_NORMAL else x


def _copy_16_bytes(target: Any, source: Any) -> None:
    store_words(at_shared_address(target, 4, np.uint32), 0, load_words(at_address(source, 4, np.uint32), 0, 4))


pack_bf16 = instruction(
    "cvt.rn.bf16x2.f32 $0, $2, $1;", "u32", "f32 f32", since=80, plain=lambda low, high: _round_to_bf16_pair(low, high)
)
unpack_bf16 = instruction(
    "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }",
    "f32 f32",
    "u32",
    plain=lambda word: (float_from_bits(np.uint32(word << 16)), float_from_bits(np.uint32(word & 0xFFFF0000))),
)
trap = instruction("trap;", memory=True)
exp2 = instruction("ex2.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: _flush_to_zero(libdevice.exp2f(x)))
reciprocal = instruction(
    "rcp.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: _flush_to_zero(np.float32(1) / _flush_to_zero(x))
)
reciprocal_root = instruction("rsqrt.approx.f32 $0, $1;", "f32", "f32", plain=lambda x: libdevice.rsqrtf(x))
log2 = instruction("lg2.approx.ftz.f32 $0, $1;", "f32", "f32", plain=lambda x: libdevice.log2f(_flush_to_zero(x)))
maximum = instruction("max.f32 $0, $1, $2;", "f32", "f32 f32", plain=lambda a, b: libdevice.fmaxf(a, b))
shuffle_xor = instruction(
    "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;",
    "f32",
    "f32 u32",
    volatile=True,
    plain=lambda value, lanes: cuda.shfl_xor_sync(FULL_WARP, value, lanes),
)
# start_copy(shared_address(...), address(...)) copies 16 bytes. They are there once the thread has called await_copies.
start_copy = instruction(
    "cp.async.cg.shared.global [$0], [$1], 16;", "", "u32 u64", memory=True, since=80, plain=_copy_16_bytes
)
await_copies = instruction("cp.async.wait_all;", memory=True, since=80, plain=nothing)
# commit_copies closes a group of copies, and await_older_copies waits for every group but the last.
commit_copies = instruction("cp.async.commit_group;", memory=True, since=80, plain=nothing)
await_older_copies = instruction("cp.async.wait_group 1;", memory=True, since=80, plain=nothing)
# For kernels launched with early_start=True. On older cards a kernel starts only when the one before it has ended.
await_previous_kernel = instruction("griddepcontrol.wait;", memory=True, since=90, plain=nothing)
release_next_kernel = instruction("griddepcontrol.launch_dependents;", memory=True, since=90, plain=nothing)


def copy_async(shared: Any, shared_index: Any, array: Any, index: Any) -> None:
    """Start to copy 16 aligned bytes from `array` to `shared`. Call `await_copies` before they are read."""
    start_copy(shared_address(shared, shared_index), address(array, index))
