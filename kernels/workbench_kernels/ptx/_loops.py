"""Ranges that tell the compiler whether to unroll their loop."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from workbench_kernels.compiling.compat import intrinsic, types
from workbench_kernels.ptx._ir import Builder, Context, NumbaType, Signature, Typed, Value


def _hinted_range(name: str, hint: str, doc: str) -> Any:
    def define(typing_context: Context, stop: NumbaType) -> Typed:
        def generate(context: Context, builder: Builder, signature: Signature, values: Sequence[Value]) -> Value:
            made = context.get_function(range, signature)(builder, values)
            # The loop has no branches yet; finish_module finds them from this block.
            builder.block.loop_hint = hint
            return made

        return types.range_state64_type(types.int64), generate

    define.__name__, define.__doc__ = name, doc
    return intrinsic(define)


unrolled = _hinted_range(
    "unrolled",
    "llvm.loop.unroll.full",
    """`range(stop)` under `#pragma unroll`, which keeps local arrays in registers. `stop` must fold to a constant.

    >>> @launch.kernel
    ... def example(x: launch.In[np.float32], y: launch.Out[np.float32]):
    ...     for i in unrolled(4):
    ...         y[i] = x[3 - i]
    >>> x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    >>> example.launch(x, y, grid=1, block=1)
    >>> y.tolist()
    [4.0, 3.0, 2.0, 1.0]
    """,
)
rolled = _hinted_range(
    "rolled",
    "llvm.loop.unroll.disable",
    """`range(stop)` under `#pragma unroll 1`, which keeps the code small.

    >>> @launch.kernel
    ... def example(x: launch.In[np.float32], y: launch.Out[np.float32]):
    ...     for i in rolled(4):
    ...         y[i] = x[3 - i]
    >>> x, y = np.float32([1, 2, 3, 4]), np.zeros(4, np.float32)
    >>> example.launch(x, y, grid=1, block=1)
    >>> y.tolist()
    [4.0, 3.0, 2.0, 1.0]
    """,
)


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
