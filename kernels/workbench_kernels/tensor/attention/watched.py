"""Checking the indices into a user's arrays with no branch, for a function that is unrolled over a tile of scores.

An ordinary check has a branch for each read, and so the compiler repeats `slopes[head]` for every score. A bad index
into a *watched* array only sets a flag and reads the first element, so equal reads and their checks merge into one.
"""

import operator
from typing import Any

from llvmlite import ir

from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import intrinsic, types

_I64, _GLOBAL_SPACE = ir.IntType(64), 1


class Watched(types.Array):
    """Its `parent`, which a GPU has no other use for, points to the flag."""

    checks_own_indices = True

    def __init__(self, plain: Any) -> None:
        super().__init__(plain.dtype, plain.ndim, plain.layout, readonly=True, name=f"watched {plain.name}")


@intrinsic
def watched(typing_context: Any, arguments: Any, flag: Any) -> Any:
    """A tuple of arguments, with its arrays watched. `flag` is a local array of one int32."""
    kinds = types.Tuple([Watched(each) if isinstance(each, types.Array) else each for each in arguments])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = [builder.extract_value(values[0], i) for i in range(len(kinds))]
        flag_address = context.make_array(flag)(context, builder, values[1]).data
        for i in (i for i, kind in enumerate(kinds) if isinstance(kind, Watched)):
            array = context.make_array(kinds[i])(context, builder, items[i])
            is_empty = builder.icmp_signed("==", array.nitems, _I64(0))
            array.data = builder.select(is_empty, _spare(builder, array.data.type), array.data)
            array.parent = builder.bitcast(flag_address, array.parent.type)
            items[i] = array._getvalue()
        return context.make_tuple(builder, kinds, items)

    return kinds(arguments, flag), generate


def _spare(builder: Any, pointer_type: Any) -> Any:
    """Stands for the first element of an empty array."""
    spare = ir.GlobalVariable(builder.module, _I64, builder.module.get_unique_name("spare_element"), _GLOBAL_SPACE)
    spare.linkage, spare.initializer = "internal", _I64(0)
    return builder.addrspacecast(spare, pointer_type)


def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (kind, index_kind), (value, index) = signature.args, values
    parts = [(index_kind, index)]
    if isinstance(index_kind, types.BaseTuple):
        parts = [(each, builder.extract_value(index, i)) for i, each in enumerate(index_kind)]
    if len(parts) == kind.ndim and all(isinstance(each, types.Integer) for each, _ in parts):
        array, indices, is_bad = context.make_array(kind)(context, builder, value), [], ir.IntType(1)(0)
        for axis, (part_kind, part) in enumerate(parts):
            length, at = builder.extract_value(array.shape, axis), context.cast(builder, part, part_kind, types.int64)
            indices.append(builder.select(builder.icmp_signed("<", at, _I64(0)), builder.add(at, length), at))
            is_bad = builder.or_(is_bad, builder.icmp_unsigned(">=", indices[-1], length))
        flag = builder.bitcast(array.parent, ir.IntType(32).as_pointer())
        builder.store(builder.or_(builder.load(flag), builder.zext(is_bad, ir.IntType(32))), flag)
        index_kind = types.UniTuple(types.uint64, kind.ndim)
        index = context.make_tuple(builder, index_kind, [builder.select(is_bad, _I64(0), each) for each in indices])
    plainly = context.get_function(operator.getitem, signature.return_type(kind.copy(), index_kind))
    return plainly(builder, [value, index])


for _front_end in compat.front_ends():
    if _front_end.is_cuda:
        _front_end.extending.register_model(Watched)(_front_end.extending.core_models.ArrayModel)
        for _index in types.Integer, types.BaseTuple:
            _front_end.extending.lower_builtin(operator.getitem, Watched, _index)(_read)
