"""A CUDA graph, with the memory that it touches and the arrays that it keeps alive."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from workbench import _driver
from workbench._runtime import memory, streams
from workbench._runtime.executors import Action
from workbench._runtime.order import Handle
from workbench._runtime.work import Span, Submission, Work
from workbench.launch._capture.base import Capture, elsewhere
from workbench.launch.errors import CaptureError


class GpuCapture(Capture):
    """With `compiles_ahead`, launches that would have to compile are left out, and listed in `postponed`."""

    def __init__(self, device: int, compiles_ahead: bool) -> None:
        super().__init__()
        self._device, self._compiles_ahead = device, compiles_ahead
        self._submissions: list[Submission] = []
        self.postponed: dict[Hashable, tuple[int, Action]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        cuda = streams.cupy().cuda
        # Temporaries come from a pool of the graph's own, so that nothing else is ever given their memory.
        pool = cuda.MemoryPool()
        with (
            self,
            cuda.Device(self._device),
            cuda.Stream(non_blocking=True) as stream,
            cuda.using_allocator(pool.malloc),
        ):
            stream.begin_capture()
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            graph = stream.end_capture()
        # The nodes include CuPy's own operations, which no executor hears of.
        if self.postponed or _driver.bindings().cuGraphGetNodes(graph.graph)[-1]:
            self.is_empty = False
        self._launch = _GraphLaunch(graph, self._device, self._submissions, (pool, stream))

    def replay(self, stream: Any) -> Handle:
        return memory.submit(self._launch, None, stream=stream)

    def run(self, action: Action, origin: object) -> None:
        raise CaptureError("a GPU's graph cannot record work on host arrays, so a replay would skip it")

    def postpones(self, variant: Hashable, size: Callable[[], int], compile_it: Action) -> bool:
        if self._compiles_ahead and variant not in self.postponed and (work := size()):
            self.postponed[variant] = work, compile_it
        return variant in self.postponed

    def before_submit(self, submission: Submission, stream: Any) -> None:
        if not streams.is_capturing(stream):
            raise elsewhere(submission[0])
        self._submissions.append(submission)
        self.depends_on(submission[0].is_current)


class _GraphLaunch(Work):
    def __init__(self, graph: Any, device: int, recorded: list[Submission], resources: Any) -> None:
        names = ", ".join(dict.fromkeys(work.name for work, _, _ in recorded))
        spans = [span for work, values, _ in recorded for span in work.spans_at(values)]
        super().__init__(f"a graph of [{names}]", device, _merge(spans))
        # The graph owns its buffers for life, so a replay in flight holds no extra memory.
        self.weight = Work("", device, ()).weight
        self.checks = tuple({check for work, _, _ in recorded for check in work.checks})
        self._graph, self._kept = graph, (recorded, resources)

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        self._graph.launch(stream)


def _merge(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end, written in sorted(set(spans), key=lambda span: (span[2], span[0])):
        if merged and merged[-1][2] == written and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1]), written
        else:
            merged.append((start, end, written))
    return merged
