"""QK-norm and the RoPE that follows it, as in Qwen3. On a GPU each pass is one kernel for heads of the usual widths."""

from workbench import _checks
from workbench.launch import kernel
from workbench.tensor._calls import repeatable
from workbench.tensor._column_sums import add_parts
from workbench.tensor._dtypes import ALIGNMENT, F32, Array, Stream
from workbench.tensor.operation import Operation
from workbench.tensor.ops.rmsnorm import rmsnorm, rmsnorm_backward
from workbench.tensor.ops.rope import as_heads, checked_table, has_plain_rows, rope, rope_backward
from workbench.tensor.rows import power_of_two
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import rmsnorm_rope as kernels
from workbench_kernels.tensor.rmsnorm_rope import THREADS

_BYTES_PER_THREAD, _MAX_ROWS = 2 * ALIGNMENT, 2**31
_BACKWARD_BLOCKS = 2  # on a multiprocessor

_forward = kernel(kernels.rmsnorm_rope, max_threads=THREADS, boundscheck=False)
_backward = kernel(kernels.rmsnorm_rope_backward, max_threads=THREADS, min_blocks=_BACKWARD_BLOCKS, boundscheck=False)


@repeatable
def rmsnorm_rope(
    x: Array,
    weight: Array,
    table: Array,
    eps: float = 1e-5,
    *,
    start: int = 0,
    out: Array = None,
    stream: Stream = None,
) -> Array:
    """rope(rmsnorm(x, weight, eps), table, start=start), for queries or keys x [..., T, d]. `out` may be x."""
    with Operation("rmsnorm_rope", x, stream) as op:
        x, weight, table = _checked(op, x, weight, table, eps, start)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x], usable=has_plain_rows)
        if _fuses(op, x):
            block, blocks = _geometry(x)
            arguments = as_heads(x), weight, table, as_heads(y), start, eps
            _forward.launch_async(*arguments, grid=blocks, block=block, allow_aliasing=True)
        else:
            rope(rmsnorm(x, weight, eps), table, start=start, out=y)
        return op.result(y)


@repeatable
def rmsnorm_rope_backward(
    d_out: Array,
    x: Array,
    weight: Array,
    table: Array,
    eps: float = 1e-5,
    *,
    start: int = 0,
    out: tuple[Array, Array] | None = None,
    stream: Stream = None,
) -> tuple[Array, Array]:
    """The gradients (dx, dweight) of `rmsnorm_rope`, given that of its result. `out` is as for `rmsnorm_backward`."""
    with Operation("rmsnorm_rope_backward", x, stream) as op:
        x, weight, table = _checked(op, x, weight, table, eps, start)
        d_out = op.input("d_out", d_out, (x.dtype,), x.shape, usable=has_plain_rows)
        dx, dweight = op.outputs(out, "dx", "dweight")
        dx = op.output("dx", dx, x.shape, x.dtype, may_be=[d_out, x], usable=has_plain_rows)
        dtype = F32 if dweight is None else op.dtype_of("dweight", dweight, (F32, weight.dtype))
        dweight = op.output("dweight", dweight, weight.shape, dtype)
        if _fuses(op, x):
            block, blocks = _geometry(x)
            parts = op.empty((min(blocks, _BACKWARD_BLOCKS * op.device.processors), len(weight)), F32)
            arguments = as_heads(d_out), as_heads(x), weight, table, as_heads(dx), parts, start, eps
            _backward.launch_async(*arguments, grid=len(parts), block=block, allow_aliasing=True)
            add_parts(parts, dweight)
        else:
            rmsnorm_backward(rope_backward(d_out, table, start=start), x, weight, eps, out=(dx, dweight))
        return op.result(dx), op.result(dweight)


def _checked(op: Operation, x: Array, weight: Array, table: Array, eps: float, start: int) -> tuple[Array, ...]:
    _checks.real("eps", eps, 0)
    x = op.input("x", x, min_rank=2, usable=has_plain_rows)
    table = checked_table(op, "table", table, _checks.integer("start", start, 0) + x.shape[-2], x.shape[-1])
    return x, op.input("weight", weight, (x.dtype, F32), x.shape[-1:]), table


def _fuses(op: Operation, x: Array) -> bool:
    threads, left_over = divmod(x.shape[-1] * x.itemsize, _BYTES_PER_THREAD)
    return bool(op.on_gpu and threads <= WARP and not left_over and 0 < x.size < _MAX_ROWS * x.shape[-1])


def _geometry(x: Array) -> tuple[tuple[int, int], int]:
    """A block, and how many of those hold every row."""
    threads = power_of_two(x.shape[-1] * x.itemsize // _BYTES_PER_THREAD)
    return (threads, THREADS // threads), ceil_div(x.size // x.shape[-1], THREADS // threads)
