"""What can be queued on a GPU's stream, and the memory that it touches."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from workbench._runtime.arrays import ArrayInfo, byte_span

Span = tuple[int, int, bool]  # first byte, one past the last, and whether it is written

LEAST_WEIGHT = 256 << 10  # so that a long run of tiny launches is let go of too


class Check(Protocol):
    """Where a kernel reports a bad index."""

    def has_failed(self) -> bool: ...

    def take_error(self) -> Exception:
        """Once the kernel has ended. It has then no longer failed."""


class Work:
    """Something to queue on a stream, and the memory that it touches."""

    address_slots: Sequence[int] | None = None  # which of its values are addresses, if it can be given others
    checks: Sequence[Check] = ()

    def __init__(self, name: str, device: int, spans: Iterable[Span]) -> None:
        self.name, self.device = name, device
        self.spans = tuple(span for span in spans if span[0] < span[1])
        # The bytes that it keeps alive, which say when a stream should let go of finished work.
        self.weight = sum(end - start for start, end, _ in self.spans) + LEAST_WEIGHT

    def queue(self, stream: Any, values: Sequence[Any]) -> None:
        """Plain Work queues nothing, and only takes its place in the order."""

    def spans_at(self, values: Sequence[Any]) -> Sequence[Span]:
        return self.spans

    def is_current(self) -> bool:
        """False once the code that it was made from has been edited."""
        return True


class Region(NamedTuple):
    """The bytes of an array, counted from the address that is the value at `slot`."""

    slot: int
    start: int
    end: int
    is_written: bool

    @classmethod
    def of(cls, slot: int, info: ArrayInfo, is_written: bool) -> "Region":
        return cls(slot, *byte_span(0, info.shape, info.strides, info.dtype.itemsize), is_written)


class MovableWork(Work):
    """Work that is told where its arrays are each time that it is submitted."""

    address_slots: Sequence[int]

    def __init__(self, name: str, device: int, regions: Sequence[Region]) -> None:
        super().__init__(name, device, ())
        self.address_slots = [each.slot for each in regions]
        self.regions = [each for each in regions if each.start < each.end]
        self.weight += sum(each.end - each.start for each in regions)

    def spans_at(self, values: Sequence[Any]) -> Sequence[Span]:
        moved = [(values[slot] + start, values[slot] + end, written) for slot, start, end, written in self.regions]
        return [*moved, *self.spans]


Submission = tuple[Work, Sequence[Any], Any]  # with its values, and what must stay alive until it ends


def conflict(some: Iterable[Span], others: Sequence[Span]) -> bool:
    return any(
        start < other_end and other_start < end and (written or other_written)
        for start, end, written in some
        for other_start, other_end, other_written in others
    )
