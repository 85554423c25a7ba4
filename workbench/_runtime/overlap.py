"""Recording a CUDA graph in which each launch waits only for those whose memory it uses.

A backward pass is a chain, but each weight's gradient hangs off it as a leaf. On branches of their own, those products
fill the multiprocessors that the chain leaves idle as each of its kernels starts and drains. No result changes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from workbench import _driver
from workbench._runtime import streams
from workbench._runtime.executors import Executor
from workbench._runtime.work import Span, Submission

_REPLACE_DEPENDENCIES = 1


class Dependencies:
    """Works out, launch by launch, the fewest earlier launches that each must follow."""

    def __init__(self) -> None:
        self._uses = np.empty((0, 4), np.int64)  # a span, and the number of the launch that has it
        self._ancestors: list[int] = []  # for each launch, a bit for every launch that ends before it starts

    def add(self, spans: Sequence[Span]) -> list[int]:
        """The numbers of the launches that one with these spans must wait for directly."""
        starts, ends, written, owners = self._uses.T
        conflicts = np.zeros(len(owners), bool)
        for start, end, is_written in spans:
            conflicts |= (starts < end) & (start < ends) & (written.astype(bool) | is_written)
        own = np.array([(*span, len(self._ancestors)) for span in spans], np.int64).reshape(-1, 4)
        self._uses = np.concatenate([self._uses, own])
        return self._follow(np.unique(owners[conflicts]).tolist())

    def add_last(self) -> list[int]:
        """The same for a launch that must follow all the others."""
        return self._follow(range(len(self._ancestors)))

    def _follow(self, earlier: Sequence[int]) -> list[int]:
        direct, ancestors = [], 0
        for launch in reversed(earlier):
            if not ancestors >> launch & 1:
                direct.append(launch)
                ancestors |= self._ancestors[launch] | 1 << launch
        self._ancestors.append(ancestors)
        return direct


@contextlib.contextmanager
def by_memory() -> Iterator[None]:
    """Inside a capture on a GPU, order the block's launches by the memory that they declare, and by nothing else.

    The block must hold no plain CuPy operations, since those declare nothing.
    """
    with _Branching() as branching:
        yield
    branching.wait_for(branching.dependencies.add_last())


class _Branching(Executor):
    def __init__(self) -> None:
        self.dependencies, self._stream = Dependencies(), streams.cupy().cuda.get_current_stream()
        # The nodes from before the block, and then those of each launch. A cuBLAS call may be several.
        self._nodes: list[list[int]] = []

    def before_submit(self, submission: Submission, stream: Any) -> None:
        super().before_submit(submission, stream)
        work, values, _ = submission
        self.wait_for(self.dependencies.add(work.spans_at(values)))

    def wait_for(self, launches: list[int]) -> None:
        self._nodes.append(_newest_nodes(self._stream))
        _continue_after(
            self._stream, {node for each in launches for node in self._nodes[1 + each]} or {*self._nodes[0]}
        )


# cuda-bindings 12 and 13 give these two functions different parameters, whereas the driver's own symbols stay the same.
def _newest_nodes(stream: Any) -> list[int]:
    nodes, count = POINTER(c_void_p)(), c_size_t()
    _driver.call(
        "cuStreamGetCaptureInfo_v2", c_void_p(stream.ptr), byref(c_int()), None, None, byref(nodes), byref(count)
    )
    return [nodes[index] for index in range(count.value)]


def _continue_after(stream: Any, nodes: set[int]) -> None:
    handles = (c_void_p * len(nodes))(*nodes) if nodes else None
    _driver.call(
        "cuStreamUpdateCaptureDependencies", c_void_p(stream.ptr), handles, c_size_t(len(nodes)), _REPLACE_DEPENDENCIES
    )
