"""Floats of 16 and 32 bits in memory, which are always float32 in registers."""

from collections.abc import Sequence

from llvmlite import ir

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.ptx._arrays import checked_access, load_vectors, require_writable, store_vectors
from workbench_kernels.ptx._ir import (
    F32,
    I16,
    I32,
    I64,
    SIMULATOR,
    Builder,
    Context,
    NumbaType,
    Signature,
    Typed,
    Value,
    assembly,
    item_size,
    items,
)

_PACKED_CONVERSIONS_SINCE = 80


def _format_of(array: NumbaType) -> str:
    if (name := compat.float_format(array.dtype)) is None:
        raise compat.NumbaError(f"expected an array of float32, float16 or bfloat16, not {array.dtype}")
    return name


def _widen(builder: Builder, form: str, words: Sequence[Value]) -> list[Value]:
    if form == "f32":
        return [builder.bitcast(word, F32) for word in words]
    if form == "bf16":
        halves = [(builder.shl(word, I32(16)), builder.and_(word, I32(0xFFFF0000))) for word in words]
        return [builder.bitcast(half, F32) for pair in halves for half in pair]
    if compat.target_capability() == SIMULATOR:
        halves = [builder.trunc(half, I16) for word in words for half in (word, builder.lshr(word, I32(16)))]
        return [builder.fpext(builder.bitcast(half, ir.HalfType()), F32) for half in halves]
    text = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }"
    return [value for word in words for value in assembly(builder, text, "=f,=f,r", [F32, F32], [word])]


def _narrow(builder: Builder, form: str, floats: Sequence[Value]) -> list[Value]:
    if form == "f32":
        return [builder.bitcast(value, I32) for value in floats]
    if compat.target_capability() < _PACKED_CONVERSIONS_SINCE:
        halves = [_narrow_one(builder, form, value) for value in floats]
        return [builder.or_(halves[i], builder.shl(halves[i + 1], I32(16))) for i in range(0, len(halves), 2)]
    text = f"cvt.rn.{form}x2.f32 $0, $2, $1;"
    return [assembly(builder, text, "=r,f,f", [I32], floats[i : i + 2])[0] for i in range(0, len(floats), 2)]


def _narrow_one(builder: Builder, form: str, value: Value) -> Value:
    """The 16 bits, in the low half of a word."""
    if form == "bf16":
        bits = builder.bitcast(value, I32)
        is_odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
        nearest_even = builder.lshr(builder.add(builder.add(bits, I32(0x7FFF)), is_odd), I32(16))
        return builder.select(builder.fcmp_unordered("uno", value, value), I32(0x7FFF), nearest_even)
    if compat.target_capability() == SIMULATOR:
        return builder.zext(builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16), I32)
    return builder.zext(assembly(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", [I16], [value])[0], I32)


@intrinsic
def unpack(typing_context: Context, like: NumbaType, words: NumbaType) -> Typed:
    """The float32 values in a tuple of words that hold elements of the array `like`."""
    form = _format_of(like)
    result = types.UniTuple(types.float32, len(words) * (1 if form == "f32" else 2))

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        floats = _widen(builder, form, items(context, builder, words, values[1], types.uint32))
        return context.make_tuple(builder, result, floats)

    return result(like, words), generate


@intrinsic
def pack(typing_context: Context, like: NumbaType, floats: NumbaType) -> Typed:
    """A tuple of floats, rounded to the type of the array `like`, as a tuple of words."""
    form = _format_of(like)
    result = types.UniTuple(types.uint32, len(floats) // (1 if form == "f32" else 2))

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        words = _narrow(builder, form, items(context, builder, floats, values[1], types.float32))
        return context.make_tuple(builder, result, words)

    return result(like, floats), generate


def _read_floats(builder: Builder, form: str, pointer: Value, count: int) -> list[Value]:
    if form != "f32" and count == 1:
        half = builder.load(builder.bitcast(pointer, I16.as_pointer()))
        return _widen(builder, form, [builder.zext(half, I32)])[:1]
    return _widen(builder, form, load_vectors(builder, pointer, count if form == "f32" else count // 2))


@intrinsic
def load_floats(typing_context: Context, array: NumbaType, index: NumbaType, count: NumbaType) -> Typed:
    """`count` elements (1, 2, 4, 8, ...) of a float32, float16 or bfloat16 array, as a tuple of float32.

    They start at `index`, which must be aligned to their size in all, or to 16 bytes.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    form, result = _format_of(array), types.UniTuple(types.float32, count.literal_value)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        def load(pointer: Value) -> Value:
            return context.make_tuple(builder, result, _read_floats(builder, form, pointer, len(result)))

        return checked_access(context, builder, array, values, item_size(context, array.dtype) * len(result), load)

    return result(array, types.int64, count), generate


@intrinsic
def store_floats(typing_context: Context, array: NumbaType, index: NumbaType, floats: NumbaType) -> Typed:
    """Round a tuple of floats to the array's type (nearest, ties to even), and store them together from `index` on."""
    require_writable(array)
    form = _format_of(array)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        def store(pointer: Value) -> None:
            singles = items(context, builder, floats, values[2], types.float32)
            if form != "f32" and len(singles) == 1:
                half = builder.trunc(_narrow(builder, form, singles * 2)[0], I16)
                builder.store(half, builder.bitcast(pointer, I16.as_pointer()))
            else:
                store_vectors(builder, pointer, _narrow(builder, form, singles))

        size = item_size(context, array.dtype) * len(floats)
        checked_access(context, builder, array, values, size, store, written=True)
        return context.get_dummy_value()

    return types.none(array, types.int64, floats), generate


@intrinsic
def float_bits(typing_context: Context, value: NumbaType) -> Typed:
    return types.uint32(types.float32), lambda context, builder, signature, values: builder.bitcast(values[0], I32)


@intrinsic
def float_from_bits(typing_context: Context, bits: NumbaType) -> Typed:
    return types.float32(types.uint32), lambda context, builder, signature, values: builder.bitcast(values[0], F32)


@intrinsic
def vector_length(typing_context: Context, array: NumbaType) -> Typed:
    """How many elements of a float array make 16 bytes. The result is a literal, so it can be a count."""
    length = 4 if _format_of(array) == "f32" else 8
    return types.IntegerLiteral(length)(array), lambda *_: I64(length)


@intrinsic
def round_to_bf16_pair(typing_context: Context, low: NumbaType, high: NumbaType) -> Typed:
    signature = types.uint32(types.float32, types.float32)
    return signature, lambda context, builder, _, values: _narrow(builder, "bf16", values)[0]
