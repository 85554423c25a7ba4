"""Addresses, views, and wide loads and stores of raw words."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.ptx._ir import (
    BYTE,
    I32,
    I64,
    SIMULATOR,
    Builder,
    Context,
    NumbaType,
    Signature,
    Typed,
    Value,
    item_size,
    items,
)

_BIT = ir.IntType(1)
_SHARED_SPACE = 3
_VECTOR_BYTES = 16


def _pointer(context: Context, builder: Builder, array_type: NumbaType, array: Value, index: Value) -> Value:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index], inbounds=True)


def checked_access(
    context: Context,
    builder: Builder,
    array_type: NumbaType,
    values: Sequence[Value],
    size: int,
    access: Callable[[Value], Value | None],
    *,
    written: bool = False,
) -> Value:
    """`access(pointer)`, which loads or stores `size` bytes at `values`. Those begin with the array and the index."""
    pointer = _pointer(context, builder, array_type, *values[:2])
    if checks := getattr(builder, "checks", None):  # set while a kernel is compiled with checks
        return checks.wide_access(array_type, *values[:2], pointer, size, written, lambda: access(pointer))
    return access(pointer)


@intrinsic
def may_copy(typing_context: Context, array: NumbaType, index: NumbaType) -> Typed:
    """Check an access to 16 bytes that an instruction is to make. False if it is bad, and must be skipped."""

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        return checked_access(context, builder, array, values, _VECTOR_BYTES, lambda pointer: _BIT(1))

    return types.boolean(array, types.int64), generate


@intrinsic
def is_simulated(typing_context: Context) -> Typed:
    return types.boolean(), lambda *_: _BIT(compat.target_capability() == SIMULATOR)


@intrinsic
def address(typing_context: Context, array: NumbaType, index: NumbaType) -> Typed:
    """The 64-bit address of element `index` of an array in device memory, for an `instruction`."""

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        return builder.ptrtoint(_pointer(context, builder, array, *values), I64)

    return types.uint64(array, types.int64), generate


@intrinsic
def shared_address(typing_context: Context, array: NumbaType, index: NumbaType) -> Typed:
    """The 32-bit address of element `index` of a shared array, for an `instruction` on the .shared space."""

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        pointer = _pointer(context, builder, array, *values)
        return builder.ptrtoint(builder.addrspacecast(pointer, ir.PointerType(BYTE, _SHARED_SPACE)), I32)

    return types.uint32(array, types.int64), generate


@intrinsic
def is_shared(typing_context: Context, array: NumbaType) -> Typed:
    """Whether an array is in a GPU's shared memory, which the compiler nearly always knows. False on the simulator."""

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        if compat.target_capability() == SIMULATOR:
            return _BIT(0)
        kind, name = ir.FunctionType(_BIT, [BYTE.as_pointer()]), "llvm.nvvm.isspacep.shared"
        pointer = builder.bitcast(_pointer(context, builder, array, values[0], I64(0)), BYTE.as_pointer())
        return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), [pointer])

    return types.boolean(array), generate


@intrinsic
def item_bytes(typing_context: Context, array: NumbaType) -> Typed:
    """The element size as a constant; `array.itemsize` is read at run time."""
    return types.int64(array), lambda context, *_: I64(item_size(context, array.dtype))


def _flat_array(dtype: NumbaType, *, readonly: bool = False) -> Any:
    element = dtype.instance_type if hasattr(dtype, "instance_type") else dtype.dtype
    return types.Array(element, 1, "C", readonly=readonly)


def _array_at(context: Context, builder: Builder, array_type: NumbaType, pointer: Value, length: Value) -> Value:
    made = context.make_array(array_type)(context, builder)
    data, size = builder.bitcast(pointer, made.data.type), I64(item_size(context, array_type.dtype))
    context.populate_array(made, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return made._getvalue()


@intrinsic
def view(typing_context: Context, array: NumbaType, index: NumbaType, length: NumbaType, dtype: NumbaType) -> Typed:
    """The memory from `index` on, as a flat array of `length` elements of `dtype`."""
    result = _flat_array(dtype, readonly=not array.mutable)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        return _array_at(context, builder, result, _pointer(context, builder, array, *values[:2]), values[2])

    return result(array, types.int64, types.int64, dtype), generate


@intrinsic
def at_address(typing_context: Context, address: NumbaType, length: NumbaType, dtype: NumbaType) -> Typed:
    """The memory at a result of `address`, as a flat array of `length` elements of `dtype`."""
    result = _flat_array(dtype)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        return _array_at(context, builder, result, builder.inttoptr(values[0], BYTE.as_pointer()), values[1])

    return result(types.uint64, types.int64, dtype), generate


@intrinsic
def at_shared_address(typing_context: Context, address: NumbaType, length: NumbaType, dtype: NumbaType) -> Typed:
    """The same for a result of `shared_address`."""
    result = _flat_array(dtype)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        if compat.target_capability() == SIMULATOR:
            kind, name = ir.FunctionType(BYTE.as_pointer(), [I32]), "simulator.shared_pointer"
            pointer = builder.call(
                builder.module.globals.get(name) or ir.Function(builder.module, kind, name), values[:1]
            )
        else:
            in_shared = builder.inttoptr(values[0], ir.PointerType(BYTE, _SHARED_SPACE))
            pointer = builder.addrspacecast(in_shared, BYTE.as_pointer())
        return _array_at(context, builder, result, pointer, values[1])

    return result(types.uint32, types.int64, dtype), generate


@intrinsic
def take(typing_context: Context, array: NumbaType, index: NumbaType, count: NumbaType) -> Typed:
    """`count` elements from `index` on as a tuple, read one by one: the way to pass a local array to a store."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(array.dtype, count.literal_value)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        size = item_size(context, array.dtype)
        indices = [builder.add(values[1], I64(i)) for i in range(len(result))]
        loaded = [checked_access(context, builder, array, (values[0], index), size, builder.load) for index in indices]
        return context.make_tuple(builder, result, loaded)

    return result(array, types.int64, count), generate


# Wide loads and stores. The address must be a multiple of the access's size, or of 16 if it is larger.


def _vectors(builder: Builder, pointer: Value, words: int) -> list[tuple[Value, int]]:
    width = min(words, _VECTOR_BYTES // 4)
    if width == 3 or words % width:
        raise compat.NumbaError(f"a wide access moves 4, 8 or a multiple of 16 bytes, not {4 * words}")
    first = builder.bitcast(pointer, ir.VectorType(I32, width).as_pointer())
    return [(builder.gep(first, [I64(i)], inbounds=True), width) for i in range(words // width)]


def load_vectors(builder: Builder, pointer: Value, count: int) -> list[Value]:
    loaded = [(builder.load(part, align=4 * width), width) for part, width in _vectors(builder, pointer, count)]
    return [builder.extract_element(vector, I32(i)) for vector, width in loaded for i in range(width)]


def store_vectors(builder: Builder, pointer: Value, words: Sequence[Value]) -> None:
    for number, (part, width) in enumerate(_vectors(builder, pointer, len(words))):
        vector = ir.Constant(part.type.pointee, ir.Undefined)
        for i in range(width):
            vector = builder.insert_element(vector, words[number * width + i], I32(i))
        builder.store(vector, part, align=4 * width)


def require_writable(array: NumbaType) -> None:
    if not array.mutable:
        raise compat.NumbaError("cannot store to a readonly array")


@intrinsic
def load_words(typing_context: Context, array: NumbaType, index: NumbaType, count: NumbaType) -> Typed:
    """`count` 32-bit words from element `index` of an array of any type. Four words are one 16-byte load."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(types.uint32, count.literal_value)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        def load(pointer: Value) -> Value:
            return context.make_tuple(builder, result, load_vectors(builder, pointer, len(result)))

        return checked_access(context, builder, array, values, 4 * len(result), load)

    return result(array, types.int64, count), generate


@intrinsic
def store_words(typing_context: Context, array: NumbaType, index: NumbaType, words: NumbaType) -> Typed:
    """Store a tuple of 32-bit words together, from element `index` of an array of any type.

    >>> @launch.kernel
    ... def example(x: launch.In[np.float32], y: launch.Out[np.float32]):
    ...     store_words(y, 0, load_words(x, 0, 4))
    >>> x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    >>> example.launch(x, y, grid=1, block=1)
    >>> y.tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    require_writable(array)

    def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
        def store(pointer: Value) -> None:
            store_vectors(builder, pointer, items(context, builder, words, values[2], types.uint32))

        checked_access(context, builder, array, values, 4 * len(words), store, written=True)
        return context.get_dummy_value()

    return types.none(array, types.int64, words), generate
