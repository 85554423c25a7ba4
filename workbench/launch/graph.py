"""Recording launches as a graph, which on a GPU replays them for about a microsecond each."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from workbench._checks import describe
from workbench._runtime.executors import current
from workbench._runtime.order import Handle
from workbench._tracebacks import short_traceback
from workbench.device import Device, DeviceLike, resolve
from workbench.launch._capture.base import Capture
from workbench.launch._capture.on_cpu import CpuCapture
from workbench.launch._capture.on_gpu import GpuCapture
from workbench.launch._compile import side_by_side
from workbench.launch.errors import CaptureError


class Graph:
    """What `capture` recorded. It keeps the arrays alive, and reads their contents anew at each replay.

    Scalars, constants and the kernels' code stay as they were during the capture.
    """

    def __init__(self) -> None:
        self._capture: Capture | None = None

    def replay(self, stream: Any = None) -> Handle:
        """Queue the recorded work on `stream` or the current one, in order with other launches on the same arrays."""
        recorded = self._recorded
        for each in recorded.written_tensors:
            current.executor.writes_tensor(each)
        return recorded.replay(stream)

    def is_current(self) -> bool:
        """False once a kernel or formula that was recorded has been edited. Record the graph again to get the edit."""
        return self._recorded.is_current()

    @property
    def _recorded(self) -> Capture:
        if self._capture is None:
            raise CaptureError("this graph's capture has failed or has not ended")
        return self._capture


@contextlib.contextmanager
def capture(device: DeviceLike = "auto") -> Iterator[Graph]:
    """Record, without running it, the work that this thread queues on the current stream of `device`.

    A replay repeats kernels and tensor operations, but no other Python. On the CPU, the arrays that they use are
    therefore read-only until the capture ends. Other work that a replay would skip raises `CaptureError`.

    >>> x = tensor.array([1.0, 2.0])
    >>> with launch.capture() as graph:
    ...     _ = tensor.add(x, x, out=x)
    >>> for _ in range(3):
    ...     graph.replay().wait()
    >>> tensor.to_numpy(x).tolist()
    [8.0, 16.0]
    """
    with _capturing(resolve(device), compiles_ahead=False) as graph:
        yield graph


@short_traceback
def record(call: Callable[[], Any], *, device: DeviceLike = "auto") -> Graph:
    """The graph of `call()`, as `capture` would record it, with its kernels compiled on several cores at once.

    That shortens the first run of a step that has many kernels. `call` may be called twice, and its operations may
    also run in other processes, so they should do nothing but compute. Only Linux compiles side by side.
    """
    graph = _first_recording(call, resolve(device))
    if isinstance(graph._capture, GpuCapture) and graph._capture.postponed:
        side_by_side.compile_all(graph._capture.postponed.values())
        del graph  # and its temporaries
        with capture(device) as graph:
            call()
    return graph


@short_traceback
def compile_ahead(call: Callable[[], Any], *, device: DeviceLike = "auto") -> Callable[[], None]:
    """Start to compile, on other cores, the GPU kernels that `call()` would launch, and return at once.

    `call` is recorded as by `record`, and does not run. Call the result to wait for the compiler before you need the
    kernels. If you drop it, the compiling stops. It gains nothing on the CPU, or outside Linux.

    >>> x = tensor.array([1.0, 2.0])
    >>> wait = launch.compile_ahead(lambda: tensor.softmax(x))
    >>> wait()
    """
    recorded = _first_recording(call, resolve(device))._capture
    return side_by_side.start_all(recorded.postponed.values() if isinstance(recorded, GpuCapture) else ()).wait


def _first_recording(call: Callable[[], Any], device: Device) -> Graph:
    """On a GPU it lacks the kernels that have to be compiled, if other cores can do that."""
    if not callable(call):
        raise TypeError(f"call must be a function, such as lambda: tensor.softmax(x), got {describe(call)}")
    with _capturing(device, compiles_ahead=side_by_side.processes() > 1) as graph:
        call()
    return graph


@contextlib.contextmanager
def _capturing(device: Device, compiles_ahead: bool) -> Iterator[Graph]:
    if current.executor.is_capturing:
        raise CaptureError("a capture is already under way; captures do not nest")
    executor = GpuCapture(device.index, compiles_ahead) if device.is_gpu else CpuCapture(compiles_ahead)
    graph = Graph()
    with executor.recording():
        yield graph
    if executor.is_empty:
        raise CaptureError("nothing was recorded; a graph holds only kernels and tensor operations")
    graph._capture = executor
