"""What every operation does around its kernels: check the operands, lay them out, and deliver the results."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from workbench import device as devices
from workbench._checks import describe
from workbench._runtime import arrays, memory, pieces, streams
from workbench._runtime.arrays import ArrayInfo
from workbench._runtime.executors import current
from workbench._runtime.recording import run_on_host
from workbench.device import Device
from workbench.tensor import _layouts, data_errors
from workbench.tensor._copying import address, copy
from workbench.tensor._dtypes import ALIGNMENT, FLOATS, Array, DTypeLike, Stream
from workbench.tensor._widening import with_widening
from workbench_kernels import cpu

_used_by_foreign_graphs: list[Array] = []  # nothing tells us when another library's graph has had its last replay


class _Output(NamedTuple):
    name: str
    given: Any  # the caller's own object
    array: Array  # the same memory, as a NumPy or CuPy array
    working: Array  # what the kernel writes: that array, or a stand-in that is copied to it at the end
    span: tuple[int, int]


class Operation:
    """One call of an operation. It gives a kernel the rules that the built-in operations have.

    Declare the inputs, then the outputs, and launch on what those calls return. The kernel then sees only C-contiguous
    arrays on one device, 16-byte aligned on a GPU, and no output overlaps an input unless `may_be` allows it. Any other
    layout goes through a copy. Inside the `with` block, the arrays' GPU and `stream` are current.

    Args:
        name: What errors call the operation.
        leader: The array whose device the operation runs on.
        stream: The caller's `stream=`.

    Attributes:
        on_gpu: Whether to launch kernels, or else to call CPU code through `in_pieces` or `on_cpu`.

    >>> def negative(x, *, out=None, stream=None):
    ...     with tensor.Operation("negative", x, stream) as op:
    ...         x = op.input("x", x)
    ...         y = op.output("out", out, x.shape, x.dtype, may_be=[x])
    ...         op.in_pieces(np.negative, [x, y])  # on a GPU: my_kernel.launch_async(x, y, ...)
    ...         return op.result(y)
    >>> negative(np.ones(2, np.float16))
    array([-1., -1.], dtype=float16)
    """

    def __init__(self, name: str, leader: Array, stream: Stream = None) -> None:
        self.name, self.gpu = name, arrays.gpu_index(leader)
        self._pretended = current.executor.pretended_gpu if self.gpu is None else None
        self.on_gpu = self.gpu is not None or self._pretended is not None
        if stream is not None and self.gpu is None:
            raise ValueError(f"{name}: stream= needs arrays on a GPU, got {describe(leader)} on the CPU")
        self._stream = stream
        self._array_type: Any = np.ndarray if self.gpu is None else streams.cupy().ndarray
        self._scope: AbstractContextManager[Any] | None = None
        self._read: list[Array] = []  # the inputs that the kernel reads where they lie
        self._written: list[_Output] = []
        self._made: list[Array] = []
        self._operands: list[Any] = []  # on the CPU, all that the caller gave
        self._awaited: tuple[Array, str] | None = None

    def __enter__(self) -> "Operation":
        if self.gpu is not None:
            devices.gpu(self.gpu)
            if self._stream is not None or not streams.is_current(self.gpu):
                self._scope = streams.using(self.gpu, self._stream)
                self._scope.__enter__()
        return self

    def __exit__(self, error: type | None, value: object, traceback: object) -> None:
        try:
            if error is None:
                self._deliver()
        finally:
            if self._scope is not None:
                self._scope.__exit__(None, None, None)

    @property
    def device(self) -> Device:
        """The device, from which to size a launch."""
        return (self._pretended or devices.resolve("cpu")) if self.gpu is None else devices.gpu(self.gpu)

    # Operands

    def input(
        self,
        name: str,
        value: Array,
        dtypes: Sequence[np.dtype] = FLOATS,
        shape: Sequence[int] | None = None,
        *,
        min_rank: int = 0,
        usable: Callable[[ArrayInfo], bool] | None = None,
    ) -> Array:
        """An array to read: `value` itself, or a contiguous copy.

        It must have one of `dtypes`, the `shape` if one is given, and at least `min_rank` axes. `usable(info)` says
        which other layouts the kernel takes uncopied, from the `pointer`, `shape`, `strides` and `dtype` of `info`.
        """
        array, is_usable = self._checked(name, value, dtypes, shape, usable)
        if array.ndim < min_rank:
            raise ValueError(f"{self.name}: {name} must have {min_rank} or more axes, got shape {array.shape}")
        if not is_usable:
            return self.copy_of(array)
        self._read.append(array)
        return array

    def output(
        self,
        name: str,
        value: Array | None,
        shape: Sequence[int],
        dtype: DTypeLike,
        *,
        may_be: Sequence[Array] = (),
        keep: bool = False,
        usable: Callable[[ArrayInfo], bool] | None = None,
    ) -> Array:
        """An array to write, for the caller's `value`, or a new one if that is None.

        `may_be` lists the inputs that the kernel can overwrite as it goes; launch it with `allow_aliasing=True`. With
        `keep` the kernel also reads the array's contents. `usable` is as for `input`.
        """
        if value is None:
            return self.empty(shape, dtype)
        array, is_direct = self._checked(name, value, (np.dtype(dtype),), shape, usable)
        if not _layouts.is_writable(value, array):
            raise ValueError(f"{self.name}: {name} must be writable, got a read-only or broadcast array")
        if value is not array and arrays.is_tensor(value):
            current.executor.writes_tensor(value)
        span = _layouts.span(array)
        for other in self._written:
            if _layouts.overlap(array, span, other.array, other.span):
                raise ValueError(f"{self.name}: {name} and {other.name} are both written, so they must not overlap")
        for read in self._read:
            is_allowed = any(read is each for each in may_be) and _layouts.is_same_view(read, array)
            is_direct = is_direct and (is_allowed or not _layouts.overlap(array, span, read, _layouts.span(read)))
        working = array if is_direct else self.copy_of(array) if keep else self.empty(shape, dtype)
        self._written.append(_Output(name, value, array, working, span))
        return working

    def in_place(
        self, name: str, value: Array, dtypes: Sequence[np.dtype] = FLOATS, shape: Sequence[int] | None = None
    ) -> Array:
        """An array to read and write."""
        array, _ = self._checked(name, value, dtypes, shape, None)
        return self.output(name, value, array.shape, array.dtype, keep=True)

    def outputs(self, out: Sequence[Array | None] | None, *names: str) -> Sequence[Array | None]:
        """Take apart the `out=` of an operation with several results: one array or None for each of `names`."""
        if out is None:
            return [None] * len(names)
        if not isinstance(out, tuple | list) or len(out) != len(names):
            raise TypeError(f"{self.name}: out must be a tuple ({', '.join(names)}), got {describe(out)}")
        return out

    def result(self, working: Array) -> Array:
        """What to return for something that `output` gave: the caller's own `out`, if there was one."""
        for each in self._written:
            if each.working is working:
                return each.given
        return working

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """Uninitialised scratch memory on the operation's device."""
        made = np.empty(shape, dtype) if self.gpu is None else memory.empty(tuple(shape), dtype, self.gpu)
        self._made.append(made)
        current.executor.after_allocation(made)
        return made

    def copy_of(self, array: Array) -> Array:
        """A contiguous copy of an operand, in scratch memory."""
        made = self.empty(array.shape, array.dtype)
        copy(array, made)
        return made

    def live_scalar(self, name: str, value: Any, dtypes: Sequence[np.dtype]) -> Array | None:
        """A 0-d array on this device as shape [1], which a replayed graph reads anew; None for anything else."""
        if isinstance(value, np.generic) or not hasattr(value, "shape") or arrays.gpu_index(value) != self.gpu:
            return None
        return self.input(name, value, dtypes, (), usable=lambda _: True).reshape(1)

    def dtype_of(self, name: str, value: Array, dtypes: Sequence[np.dtype]) -> np.dtype:
        """Which of `dtypes` an array has, for an output whose type the caller may choose."""
        dtype: np.dtype = self._checked(name, value, dtypes, None, None)[0].dtype
        return dtype

    def inspect(
        self, name: str, value: Array, dtypes: Sequence[np.dtype] = FLOATS, shape: Sequence[int] | None = None
    ) -> ArrayInfo:
        """Check an array's device, type and shape without declaring it, and return those facts."""
        # A subclass such as np.matrix would keep its two axes through every reshape.
        info = arrays.inspect(np.asarray(value) if isinstance(value, np.ndarray) else value)
        if info is None:
            raise TypeError(f"{self.name}: {name} must be an array (see tensor.array), got {describe(value)}")
        if info.device != self.gpu:
            place = "the CPU" if info.device is None else f"cuda:{info.device}"
            raise ValueError(f"{self.name}: {name} must be on {self.device.name} like the other arrays, not on {place}")
        if info.dtype not in dtypes:
            wanted = " or ".join(dict.fromkeys(map(str, dtypes)))
            raise TypeError(f"{self.name}: {name} must be {wanted}, got {info.dtype}; tensor.array converts")
        if shape is not None and info.shape != tuple(shape):
            raise ValueError(f"{self.name}: {name} must have shape {tuple(shape)}, got {info.shape}")
        return info

    # Running on the CPU

    def on_cpu(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function(*arguments)`, now or at each replay of a graph.

        It sees 16-bit float arrays as float32 copies, which for outputs are rounded back.
        """
        written, loop = self._writable(), _as_it_is_now(function)
        run_on_host(with_widening(loop, arguments, written), function)

    def in_pieces(
        self,
        function: Callable[..., Any],
        split: Sequence[Array],
        *shared: Any,
        finish: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Like `on_cpu`, on several threads: each call gets a piece of the `split` arrays' first axis, then `shared`.

        `finish` gets the calls' results in order. With it, the pieces depend only on the first array's shape.
        """
        written, loop = self._writable(), _as_it_is_now(function)
        calls: list[Callable[[], Any]] = []

        def call_for(piece: slice) -> Callable[[], Any]:
            return with_widening(loop, [*(None if each is None else each[piece] for each in split), *shared], written)

        def run() -> None:
            if not calls:  # and not before, because views that are taken during a capture may stay read-only
                # The float32 copies of 16-bit pieces should stay small enough for the cache.
                are_fixed = finish is not None or split[0].itemsize == 2
                calls.extend([*map(call_for, pieces.slices(split[0].shape, are_fixed=are_fixed))])
            results = pieces.in_threads(operator.call, calls, stays_awake=True)
            if finish is not None:
                finish(results)

        run_on_host(run, function)

    # Bad data

    def error_flag(self, message: str, check: bool) -> Array:
        """An int32 [1] array that the kernel sets to 1 on bad data, such as an id outside a table.

        With `check` the operation waits and raises ValueError(message). Otherwise, and in a graph, `tensor.check` does.
        """
        message, errors = f"{self.name}: {message}", data_errors.current()
        if not check or current.executor.is_capturing or self._is_in_foreign_graph():
            return errors._flag(message, self.gpu)
        # They cannot be allocated once another library has begun to record a graph, so its warm-up must do it.
        errors._flags_on(self.gpu)
        self._awaited = data_errors.new_flag(self.gpu), message
        return self._awaited[0]

    def raise_if_flagged(self) -> None:
        """With `check`, wait and raise now, so that bad data stops the operation before it overwrites anything."""
        awaited, self._awaited = self._awaited, None
        if awaited is not None and memory.to_host(awaited[0])[0]:
            raise ValueError(awaited[1])

    def _checked(
        self, name: str, value: Any, dtypes: Sequence[np.dtype], shape: Any, usable: Callable[[ArrayInfo], bool] | None
    ) -> tuple[Array, bool]:
        """The value as a NumPy or CuPy array, and whether the kernel can use it where it lies."""
        if self.gpu is None:
            current.executor.before_use(value)
            self._operands.append(value)
        # The usual operand passes without the cost of describing it.
        if type(value) is self._array_type and value.dtype in dtypes and (shape is None or value.shape == shape):
            is_here = self.gpu is None or value.data.device_id == self.gpu
            if is_here and value.flags.c_contiguous and address(value) % ALIGNMENT == 0:
                return value, True
        info = self.inspect(name, value, dtypes, shape)
        if self._pretended:
            info = info._replace(device=self._pretended.index)
        return info.array, _layouts.is_plain(info) or (usable is not None and usable(info))

    def _is_in_foreign_graph(self) -> bool:
        is_recorded = self.gpu is not None and streams.is_capturing(streams.cupy().cuda.get_current_stream())
        return is_recorded and not current.executor.is_capturing

    def _writable(self) -> list[Array]:
        return [each.working for each in self._written] + self._made

    def _deliver(self) -> None:
        if self._made and self._is_in_foreign_graph():
            # Memory from that library's own allocator is its own to look after.
            borrowed = streams.cupy().cuda.UnownedMemory
            _used_by_foreign_graphs.extend(each for each in self._made if not isinstance(each.data.mem, borrowed))
        for each in self._written:
            if each.working is not each.array:
                copy(each.working, each.array)
        if self.gpu is None:
            current.executor.after_use(self._operands, [*self._made, *(each.array for each in self._written)])
        if self._awaited is not None:
            self.raise_if_flagged()


def as_rows(array: Array) -> Array:
    """A contiguous [..., D] array as a [rows, D] view, for row kernels. The array must not be empty."""
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _as_it_is_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph keeps the code that it recorded, on the CPU as on a GPU."""
    if not isinstance(function, cpu.Compiled):
        return function
    snapshot, dispatcher = function.latest()
    current.executor.depends_on(snapshot.is_current)
    return dispatcher
