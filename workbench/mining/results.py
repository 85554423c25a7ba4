"""How a search ends."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.device import DeviceError


@dataclass(frozen=True)
class SearchResult:
    """What `Miner.search` found. A search goes on at `start + hash_count`.

    Attributes:
        status: "found", "exhausted" when no nonce in the range wins, or "cancelled".
        hash_count: How many nonces from the start were checked without a gap.
        nonce: The winner, if there is one.
        hash: Its hash.
        work: The winner as a node expects it: 64 big-endian bytes for Quantus, 4 little-endian ones for Bitcoin.
    """

    status: Literal["found", "exhausted", "cancelled"]
    hash_count: int
    nonce: int | None = None
    hash: int | None = None
    work: bytes | None = field(default=None, repr=False, compare=False)


class SearchError(DeviceError):
    """A device failed, or gave a hash that the host does not confirm.

    Attributes:
        device: The name of the device, or the address of the Dask worker.
        resume: The nonce to go on from. Every one before it has been checked.
        hash_count: How many those were.
    """

    def __init__(self, device: str, cause: str, resume: int, hash_count: int) -> None:
        super().__init__(device, cause, resume, hash_count)
        self.device, self.resume, self.hash_count = device, resume, hash_count

    def __str__(self) -> str:
        return f"{self.device} failed: {self.args[1]}. {how_to_resume(self.resume, self.hash_count)}"


def how_to_resume(resume: int, checked: int) -> str:
    return f"{checked:,} nonces were checked; resume the search with start={resume}"
