"""What every operation does around its kernel: check the operands, lay them out, and deliver the results.

    with Operation("silu", x, stream) as op:
        x = op.input("x", x)
        y = op.output("out", out, x.shape, x.dtype, may_be=[x])
        ...                      # kernel.launch_async(...) if op.on_gpu else op.on_cpu(function, ...)
        return op.result(y)

Kernels see only C-contiguous arrays, on a GPU 16-byte aligned, that overlap nothing unless `may_be` allows it.
Anything else goes through a copy.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench import device as devices
from workbench._checks import describe
from workbench._runtime import aliasing, arrays, memory, pieces, recording, streams
from workbench._runtime.arrays import ArrayInfo
from workbench._runtime.recording import run_on_host
from workbench.device import Device
from workbench.launch import kernel
from workbench.tensor import _data_errors
from workbench.tensor._widening import call_widened
from workbench_kernels.tensor import strided

F32, F16, BF16, I32 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.int32)
FLOATS = F32, F16, BF16
IDS = I32, np.dtype(np.int64)
INTEGERS = tuple(map(np.dtype, (np.int32, np.int64, np.uint32, np.uint64)))
ALIGNMENT = 16
_WORD_BYTES = 8

_copy_strided = kernel(strided.copy_strided)
_used_by_foreign_graphs: list[Any] = []  # nothing tells us when another library's graph has had its last replay


class _Operand(NamedTuple):
    name: str
    given: Any  # the caller's own object
    info: ArrayInfo
    working: Any  # what the kernel sees
    span: tuple[int, int]

    def overlaps(self, info: ArrayInfo, span: tuple[int, int]) -> bool:
        """The spans settle nearly every case, and quickly enough for all pairs of a model's gradients."""
        return span[0] < self.span[1] and self.span[0] < span[1] and aliasing.share_memory(info, self.info) is not False


class Operation:
    """One call of an operation, on the device that holds `leader`. Declare inputs before outputs."""

    def __init__(self, name: str, leader: Any, stream: Any = None) -> None:
        self.name, self.gpu = name, arrays.gpu_index(leader)
        self.on_gpu = self.gpu is not None
        if stream is not None and not self.on_gpu:
            raise ValueError(f"{name}: stream= needs arrays on a GPU, got {describe(leader)} on the CPU")
        self._stream = stream
        self._scope: AbstractContextManager[Any] | None = None
        self._read: list[_Operand] = []
        self._written: list[_Operand] = []
        self._made: list[Any] = []
        self._awaited: tuple[Any, str] | None = None

    def __enter__(self) -> "Operation":
        if self.gpu is not None:
            devices.gpu(self.gpu)
            if self._stream is not None or streams.cupy().cuda.runtime.getDevice() != self.gpu:
                self._scope = streams.using(self.gpu, self._stream)
                self._scope.__enter__()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        try:
            if error is None:
                self._deliver()
        finally:
            if self._scope is not None:
                self._scope.__exit__(None, None, None)

    @property
    def device(self) -> Device:
        return devices.resolve("cpu") if self.gpu is None else devices.gpu(self.gpu)

    def inspect(self, name: str, value: Any, dtypes: Sequence[Any] = FLOATS, shape: Any = None) -> ArrayInfo:
        """Check an array's device, type and shape, and leave its layout as it is."""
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

    def input(
        self,
        name: str,
        value: Any,
        dtypes: Sequence[Any] = FLOATS,
        shape: Any = None,
        *,
        min_rank: int = 0,
        usable: Callable[[ArrayInfo], bool] | None = None,
    ) -> Any:
        """An array to read. `usable` tells which other layouts the kernel takes uncopied."""
        info = self.inspect(name, value, dtypes, shape)
        if len(info.shape) < min_rank:
            raise ValueError(f"{self.name}: {name} must have {min_rank} or more axes, got shape {info.shape}")
        working = info.array if _is_plain(info) or (usable and usable(info)) else self.copy_of(info.array)
        self._read.append(_Operand(name, value, info, working, _span(info)))
        return working

    def output(
        self,
        name: str,
        value: Any,
        shape: Sequence[int],
        dtype: Any,
        *,
        may_be: Sequence[Any] = (),
        keep: bool = False,
        usable: Callable[[ArrayInfo], bool] | None = None,
    ) -> Any:
        """An array to write: `value`, or a new one for None. With `keep` the kernel also reads its contents.

        `may_be` lists the inputs that the kernel can overwrite as it goes (launch it with `allow_aliasing=True`).
        """
        if value is None:
            return self.empty(shape, dtype)
        info = self.inspect(name, value, (np.dtype(dtype),), shape)
        if not info.writable or (not info.array.flags.c_contiguous and aliasing.overlaps_itself(info)):
            raise ValueError(f"{self.name}: {name} must be writable, got a read-only or broadcast array")
        span = _span(info)
        for other in self._written:
            if other.overlaps(info, span):
                raise ValueError(f"{self.name}: {name} and {other.name} are both written, so they must not overlap")
        direct = _is_plain(info) or (usable is not None and usable(info))
        for other in self._read:
            if direct and other.working is other.info.array and other.overlaps(info, span):
                direct = info[1:5] == other.info[1:5] and any(other.working is each for each in may_be)
        working = info.array if direct else self.copy_of(info.array) if keep else self.empty(shape, dtype)
        self._written.append(_Operand(name, value, info, working, span))
        return working

    def in_place(self, name: str, value: Any, dtypes: Sequence[Any] = FLOATS, shape: Any = None) -> Any:
        """An array to read and write."""
        info = self.inspect(name, value, dtypes, shape)
        return self.output(name, value, info.shape, info.dtype, keep=True)

    def outputs(self, out: Any, *names: str) -> Sequence[Any]:
        """The `out=` of an operation with several results, as one array or None for each."""
        if out is None:
            return [None] * len(names)
        if not isinstance(out, tuple | list) or len(out) != len(names):
            raise TypeError(f"{self.name}: out must be a tuple ({', '.join(names)}), got {describe(out)}")
        return out

    def result(self, working: Any) -> Any:
        """What to return for an output: the caller's own `out`, if there was one."""
        return next((each.given for each in self._written if each.working is working), working)

    def live_scalar(self, name: str, value: Any, dtypes: Sequence[Any]) -> Any:
        """A 0-d array on this device as shape [1], for a kernel to read when it runs; None for anything else."""
        if isinstance(value, np.generic) or not hasattr(value, "shape") or arrays.gpu_index(value) != self.gpu:
            return None
        return self.input(name, value, dtypes, (), usable=lambda _: True).reshape(1)

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        made = np.empty(shape, dtype) if self.gpu is None else memory.empty(tuple(shape), dtype, self.gpu)
        self._made.append(made)
        return made

    def copy_of(self, array: Any) -> Any:
        made = self.empty(array.shape, array.dtype)
        copy(array, made)
        return made

    def error_flag(self, message: str, check: bool) -> Any:
        """An int32 [1] array that the kernel sets to 1 on bad data. The call, or `tensor.check`, then raises."""
        message = f"{self.name}: {message}"
        if not check or recording.is_capturing() or self._is_in_foreign_graph():
            return _data_errors.lasting_flag(message, self.gpu)
        # They cannot be allocated once another library has begun to record a graph, so its warm-up must do it.
        _data_errors.lasting_flags(self.gpu)
        self._awaited = _data_errors.cleared(1, self.gpu), message
        return self._awaited[0]

    def on_cpu(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Run a CPU kernel. It sees 16-bit float arrays as float32 copies, which for outputs are rounded back."""
        run_on_host(lambda: call_widened(function, arguments, self._writable()))

    def in_pieces(
        self,
        function: Callable[..., Any],
        split: Sequence[Any],
        *shared: Any,
        finish: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Like `on_cpu`, on several threads: each call gets a piece of the `split` arrays' first axis, then `shared`.

        `finish` gets the calls' results in order. The pieces depend on the first array's shape and on nothing else.
        """

        def call(piece: slice) -> Any:
            parts = [None if each is None else each[piece] for each in split]
            return call_widened(function, (*parts, *shared), self._writable())

        def run() -> None:
            results = pieces.each(call, split[0].shape)
            if finish is not None:
                finish(results)

        run_on_host(run)

    def raise_if_flagged(self) -> None:
        """With `check=True`, wait and raise now, so that bad data stops the operation before it overwrites anything."""
        awaited, self._awaited = self._awaited, None
        if awaited is not None and _data_errors.read(awaited[0])[0]:
            raise ValueError(awaited[1])

    def _is_in_foreign_graph(self) -> bool:
        is_recorded = self.on_gpu and streams.is_capturing(streams.cupy().cuda.get_current_stream())
        return is_recorded and not recording.is_capturing()

    def _writable(self) -> list[Any]:
        return [each.working for each in self._written] + self._made

    def _deliver(self) -> None:
        if self._made and self._is_in_foreign_graph():
            # Memory from that library's own allocator is its own to look after.
            borrowed = streams.cupy().cuda.UnownedMemory
            _used_by_foreign_graphs.extend(each for each in self._made if not isinstance(each.data.mem, borrowed))
        for each in self._written:
            if each.working is not each.info.array:
                copy(each.working, each.info.array)
        self.raise_if_flagged()


def as_rows(array: Any) -> Any:
    """[..., D] as [rows, D]. The array must not be empty."""
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def copy(source: Any, target: Any) -> None:
    """Between arrays of one device, shape and type, whatever their strides."""
    if isinstance(source, np.ndarray):
        run_on_host(lambda: np.copyto(target, source))
    elif source.size:
        if source.flags.c_contiguous and target.flags.c_contiguous:
            source, target = source.reshape(-1), target.reshape(-1)
        bits = f"u{_widest_unit(source, target)}"
        source, target = source.view(bits), target.view(bits)
        _copy_strided.launch_async(source, target, over=source.size)


def _widest_unit(*views: Any) -> int:
    """The most bytes that a thread can copy at once."""
    itemsize = int(views[0].itemsize)
    if any(each.strides[-1] != itemsize for each in views):
        return itemsize
    offsets = [offset for each in views for offset in (each.data.ptr, *each.strides[:-1], each.shape[-1] * itemsize)]
    return _WORD_BYTES if all(offset % _WORD_BYTES == 0 for offset in offsets) else itemsize


def _span(info: ArrayInfo) -> tuple[int, int]:
    return (info.pointer, info.pointer + info.array.nbytes) if info.array.flags.c_contiguous else info.span


def _is_plain(info: ArrayInfo) -> bool:
    if info.pointer % ALIGNMENT == 0:
        return bool(info.array.flags.c_contiguous)
    alignment = info.dtype.itemsize if info.device is None else min(ALIGNMENT, info.array.nbytes or 1)
    return bool(info.array.flags.c_contiguous) and info.pointer % (1 << (alignment.bit_length() - 1)) == 0
