"""What compute is given: one node in one run."""

import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from workbench import _checks
from workbench.operators import _memory, _types
from workbench.operators._borrowed import Borrow
from workbench.operators._native import guard
from workbench.operators._native.api import ApiError, api, check, fetch
from workbench.operators.node import Logger, Node
from workbench_kernels.interrupts import with_native_threads

_CUDA_RESOURCES = {"stream": 10000, "cudnn": 10001, "cublas": 10002}


class Context:
    """A node's inputs and outputs in one run: NumPy arrays on the CPU provider, and CuPy arrays on the CUDA provider.

    It is valid until compute returns, and so are its arrays.
    """

    __slots__ = ("_blocks", "_borrows", "_copies", "_handle", "_made", "_node", "_stream")

    def __init__(self, node: Node, handle: int, copy: bool) -> None:
        self._node = node
        self._handle: c_void_p | None = c_void_p(handle)
        self._stream: Any = None
        self._made: dict[int, _memory.Shape] = {}
        self._borrows: list[Borrow] = []
        self._blocks: list[Any] = []
        # In copying mode: for each output, the array that compute was given and the runtime's own.
        self._copies: dict[int, tuple[Any, Any]] | None = {} if copy else None

    @property
    def input_count(self) -> int:
        """How many inputs the node lists, counting omitted ones that come before others."""
        self._open()
        return len(self._node.inputs)

    @property
    def output_count(self) -> int:
        """How many outputs the node lists."""
        self._open()
        return len(self._node.outputs)

    @property
    def stream(self) -> Any:
        """The runtime's CUDA stream as a CuPy stream, which is already current; None on the CPU provider."""
        self._open()
        return self._stream

    @property
    def logger(self) -> Logger:
        """The log of this run."""
        return Logger(fetch(c_void_p, api.KernelContext_GetLogger, self._open()), lambda: self._handle)

    def input(self, index: int) -> Any:
        """A read-only view of an input, or None if the node omits it."""
        handle, node, value = self._open(), self._node, c_void_p()
        if node._description("input", index) is None:
            return None
        if status := api.KernelContext_GetInput(handle, c_size_t(index), byref(value)):
            check(status)
        code, shape = _memory.layout(value) if value else (_types.ANY, ())
        if (dtype := _types.DTYPES.get(code)) is None:
            raise _types.unsupported(f"input {index}", code)
        array, base = node._memory.view(value, shape, dtype, False)
        if self._copies is not None:
            return array.copy()
        self._borrows.append((weakref.ref(base), "input", index))
        return array

    def output(self, index: int, shape: int | Sequence[int]) -> Any:
        """A writable, uninitialised view of an output with this shape, or None if the node omits it."""
        handle, node, value = self._open(), self._node, c_void_p()
        if (description := node._description("output", index)) is None:
            return None
        if (dtype := description.dtype) is None:
            raise _types.unsupported(f"output {index}", description._code)
        shape, packed = node._memory.checked_shape(shape, dtype)
        if self._made.get(index, shape) != shape:
            raise ValueError(f"output {index} already has shape {self._made[index]}, so it cannot be given {shape}")
        if status := api.KernelContext_GetOutput(handle, c_size_t(index), packed, c_size_t(len(shape)), byref(value)):
            check(status)
        array, base = node._memory.view(value, shape, dtype, True)
        self._made[index] = shape
        if self._copies is not None:
            return self._copies.setdefault(index, (np.empty_like(array), array))[0]
        self._borrows.append((weakref.ref(base), "output", index))
        return array

    def scratch(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """An uninitialised array from the runtime's allocator, freed when compute and the GPU work it queued end."""
        self._open()
        array, base = self._node._memory.allocate(shape, dtype)
        if self._stream is not None:
            self._blocks.append(base.block)
        if self._copies is None:
            self._borrows.append((weakref.ref(base), "a scratch array", None))
        return array

    def par_for(self, total: int, body: Callable[..., Any], batches: int = 0, *, arguments: Sequence[Any] = ()) -> None:
        """Call `body(index, *arguments)` for each index below `total` on the runtime's threads, and wait for all.

        `batches` is the number of pieces that the range is cut into: 0 lets the runtime choose, and 1 is serial. An
        `@njit` body runs without the GIL. A Python body costs microseconds a call, so give it a chunk for each index.
        After an exception the remaining indices are skipped, and it is raised here.
        """
        total, batches = (
            _checks.integer("total", total, 0, 2**63 - 1),
            _checks.integer("batches", batches, 0, 2**63 - 1),
        )
        if not callable(body):
            raise TypeError(f"body must be a function that takes an index, got {body!r}")
        if not isinstance(arguments, list | tuple):
            raise TypeError(f"arguments must be a tuple, got {type(arguments).__name__}")
        context = self._open().value or 0
        with_native_threads(lambda: _parallel_for(context, total, min(batches, total), body, tuple(arguments)))

    def resource(self, resource: str | int, version: int = 1) -> int:
        """A CUDA provider's resource as an integer: the "stream", "cudnn" or "cublas" handle, or one by its id."""
        handle = self._open()
        number = _CUDA_RESOURCES.get(resource) if isinstance(resource, str) else resource
        if not all(_checks.is_integer(each) and 0 <= each < 2**31 for each in (number, version)):  # type: ignore[operator]
            raise ValueError(
                f'resource must be "stream", "cudnn", "cublas" or an id, and version an integer; '
                f"got {resource!r} and {version!r}"
            )
        if self._stream is None:
            raise RuntimeError(f"resource {resource!r} needs the CUDA provider, and this node is on the CPU provider")
        try:
            found = fetch(c_void_p, api.KernelContext_GetResource, handle, version, number)
        except ApiError as error:
            raise ValueError(f"the provider has no resource {resource!r} of version {version}: {error}") from None
        # Null is how the runtime answers an unknown id, but it is also the default stream.
        if found is None and number != _CUDA_RESOURCES["stream"]:
            raise ValueError(f"the provider has no resource {resource!r}")
        return found or 0

    def _open(self) -> c_void_p:
        if self._handle is None:
            raise RuntimeError("this context's compute has returned; a context cannot be used after that")
        return self._handle


def _parallel_for(context: int, total: int, batches: int, body: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if type(body).__module__.startswith("numba."):
        from workbench.operators import _compiled_loop

        if _compiled_loop.accepts(body):
            return check(_compiled_loop.run(context, total, batches, body, arguments))
    errors: list[BaseException] = []
    loop = guard.Loop((lambda index: body(index, *arguments)) if arguments else body, errors)
    check(api.KernelContext_ParallelFor(context, guard.trampolines()["step"], total, batches, byref(loop)))
    # An interrupt must not be lost because another thread happened to fail first.
    errors.sort(key=lambda error: not isinstance(error, KeyboardInterrupt))
    del errors[1:]
    if errors:
        raise errors.pop()
