"""Recording launches as a CUDA graph, which replays them for about a microsecond each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench import _driver
from workbench._checks import describe
from workbench._runtime import memory, observing, order, recording, streams
from workbench._runtime.order import Handle, Span, Submission, Work
from workbench.device import DeviceLike, resolve
from workbench.launch._compile import side_by_side


class _Replay(Work):
    def __init__(self, graph: Any, device: int, recorded: list[Submission], resources: Any) -> None:
        names = ", ".join(dict.fromkeys(work.name for work, _, _ in recorded))
        spans = [span for work, values, _ in recorded for span in work.spans_at(values)]
        super().__init__(f"a graph of [{names}]", device, _merge(spans))
        # The graph owns its buffers for life, so a replay in flight holds no extra memory.
        self.weight = Work("", device, ()).weight
        self._graph, self._kept = graph, (recorded, resources)
        self._works = {work for work, _, _ in recorded}

    def is_current(self) -> bool:
        return all(work.is_current() for work in self._works)

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        self._graph.launch(stream)


class Graph:
    """What `capture` recorded. It keeps the arrays alive, and reads their contents anew at each replay.

    Scalars, constants and the kernels' code stay as they were during the capture.

    >>> x, y = tensor.array([1.0]), tensor.zeros(1)
    >>> graph = launch.record(lambda: tensor.add(x, y, out=y))
    >>> graph.replay().wait()
    >>> tensor.to_numpy(y).tolist()
    [1.0]
    """

    def __init__(self) -> None:
        self._recorded: _Replay | recording.CpuRecording | None = None
        self._compiles_ahead = False

    def is_current(self) -> bool:
        """False once a kernel or formula that was recorded has been edited. Record the graph again to get the edit."""
        return not isinstance(self._recorded, _Replay) or self._recorded.is_current()

    def replay(self, stream: Any = None) -> Handle:
        """Queue the recorded work on `stream` or the current one, in order with other launches on the same arrays."""
        recorded = self._recorded
        if recorded is None:
            raise RuntimeError("this graph's capture has failed or has not ended")
        if isinstance(recorded, recording.CpuRecording):
            recording.run_or_record(lambda: self._run_on_cpu(recorded))
            return Handle()
        if stream is None:
            return memory.submit_on_current_stream(recorded, None)
        with streams.using(recorded.device, stream) as chosen:
            return order.submit(recorded, chosen, None)

    def _run_on_cpu(self, recorded: recording.CpuRecording) -> None:
        compiles_ahead, self._compiles_ahead = self._compiles_ahead, False
        if compiles_ahead and recorded.private_bytes is not None:
            side_by_side.run_steps(recorded.steps, recorded.private_bytes)
        else:
            for step in recorded.steps:
                step()


@contextlib.contextmanager
def capture(device: DeviceLike = "auto") -> Iterator[Graph]:
    """Record, without running it, the work that this thread queues on the current stream of `device`.

    A replay repeats kernels and tensor operations, but no other Python. On the CPU, the arrays that they use are
    therefore read-only until the capture ends. A `CaptureWarning` tells of other work that a replay would skip.

    >>> x = tensor.array([1.0, 2.0])
    >>> with launch.capture() as graph:
    ...     _ = tensor.add(x, x, out=x)
    >>> for _ in range(3):
    ...     graph.replay().wait()
    >>> tensor.to_numpy(x).tolist()
    [8.0, 16.0]
    """
    chosen, graph = resolve(device), Graph()
    if recording.is_capturing():
        raise RuntimeError("a capture is already under way; captures do not nest")
    with observing.watch(_warn_if_not_recorded), _on_gpu(graph, chosen.index) if chosen.is_gpu else _on_cpu(graph):
        yield graph


def record(call: Callable[[], Any], *, device: DeviceLike = "auto") -> Graph:
    """The graph of `call()`, as `capture` would record it, with its kernels compiled on several cores at once.

    That shortens the first run of a step that has many kernels. `call` may be called twice, and its operations may
    also run in other processes, so they should do nothing but compute. Only Linux compiles side by side.

    >>> x = tensor.array([1.0, 2.0])
    >>> graph = launch.record(lambda: tensor.scale(x, 3.0, out=x))
    >>> graph.replay().wait()
    >>> tensor.to_numpy(x).tolist()
    [3.0, 6.0]
    """
    if not callable(call):
        raise TypeError(f"call must be a function, such as lambda: tensor.softmax(x), got {describe(call)}")
    uncompiled: dict[Any, tuple[int, Callable[[], Any]]] = {}
    with observing.setting(uncompiled=uncompiled if side_by_side.processes() > 1 else None), capture(device) as graph:
        call()
    if uncompiled:
        side_by_side.compile_all(uncompiled.values())
        del graph  # and its temporaries
        with capture(device) as graph:
            call()
    graph._compiles_ahead = True
    return graph


@contextlib.contextmanager
def _on_cpu(graph: Graph) -> Iterator[None]:
    with recording.on_cpu() as recorded:
        yield
    if recorded.is_empty:
        _warn_of_emptiness()
    graph._recorded = recorded


@contextlib.contextmanager
def _on_gpu(graph: Graph, device: int) -> Iterator[None]:
    cuda = streams.cupy().cuda
    # Temporaries come from a pool of the graph's own, so that nothing else is ever given their memory.
    pool = cuda.MemoryPool()
    with cuda.Device(device), cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
        recorded = order.recordings[stream.ptr] = []
        stream.begin_capture()
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        finally:
            del order.recordings[stream.ptr]
        captured = stream.end_capture()
    # CuPy's own operations are in the graph, but not in our list.
    if (
        not (recorded or observing.this_thread.uncompiled)
        and _driver.bindings().cuGraphGetNodes(captured.graph)[-1] == 0
    ):
        _warn_of_emptiness()
    graph._recorded = _Replay(captured, device, recorded, (pool, stream))


def _warn_if_not_recorded(work: Work, values: Sequence[Any]) -> None:
    if not streams.is_capturing(streams.cupy().cuda.get_current_stream()):
        recording.warn(f"{work.name} is not on the capture's device and stream, so it runs now and a replay skips it")


def _warn_of_emptiness() -> None:
    recording.warn("nothing was recorded, so a replay does nothing. Only kernels and tensor operations are recorded")


def _merge(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end, written in sorted(set(spans), key=lambda span: (span[2], span[0])):
        if merged and merged[-1][2] == written and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1]), written
        else:
            merged.append((start, end, written))
    return merged
