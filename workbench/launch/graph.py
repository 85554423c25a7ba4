"""Recording launches as a CUDA graph, which replays them for about a microsecond each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench._runtime import order, recording, streams
from workbench._runtime.order import Handle, Span, Work
from workbench.device import DeviceLike, resolve


class _Replay(Work):
    def __init__(self, graph: Any, device: int, recorded: list[tuple[Work, Any]], resources: Any) -> None:
        names = ", ".join(dict.fromkeys(work.name for work, _ in recorded))
        super().__init__(f"a graph of [{names}]", device, _merge([span for work, _ in recorded for span in work.spans]))
        # The graph owns its buffers for life, so a replay in flight holds no extra memory.
        self.weight = Work("", device, ()).weight
        self._graph, self._kept = graph, (recorded, resources)

    def queue(self, stream: Any, scalars: Sequence[Any]) -> None:
        self._graph.launch(stream)


class Graph:
    """What `capture` recorded. It keeps the arrays alive, and reads their contents anew at each replay."""

    def __init__(self) -> None:
        self._recorded: _Replay | list[Callable[[], Any]] | None = None

    def replay(self, stream: Any = None) -> Handle:
        """Queue the recorded work, in order with other launches on the same arrays."""
        recorded = self._recorded
        if recorded is None:
            raise RuntimeError("this graph's capture has failed or has not ended")
        if isinstance(recorded, list):
            for launch in recorded:
                launch()
            return Handle()
        with streams.using(recorded.device, stream) as chosen:
            return order.submit(recorded, chosen, None)


@contextlib.contextmanager
def capture(device: DeviceLike = "auto") -> Iterator[Graph]:
    """Record, without running it, the work that this thread queues on the current stream."""
    chosen, graph = resolve(device), Graph()
    if recording.is_capturing():
        raise RuntimeError("a capture is already under way; captures do not nest")
    if not chosen.is_gpu:
        launches: list[Callable[[], Any]] = []
        recording.on_cpu.launches = launches
        try:
            yield graph
        finally:
            recording.on_cpu.launches = None
        graph._recorded = launches
        return
    cuda = streams.cupy().cuda
    # Temporaries come from a pool of the graph's own, so that nothing else is ever given their memory.
    pool = cuda.MemoryPool()
    with cuda.Device(chosen.index), cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
        recorded = order.recordings[stream.ptr] = []
        stream.begin_capture()
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        finally:
            del order.recordings[stream.ptr]
        graph._recorded = _Replay(stream.end_capture(), chosen.index, recorded, (pool, stream))


def _merge(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end, written in sorted(set(spans), key=lambda span: (span[2], span[0])):
        if merged and merged[-1][2] == written and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1]), written
        else:
            merged.append((start, end, written))
    return merged
