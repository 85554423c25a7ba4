"""How a search ends."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from workbench.device import DeviceError
from workbench.mining._algorithm import NonceFormat


@dataclass(frozen=True)
class SearchResult:
    """What `Miner.search` found. A search goes on at `start + hash_count`.

    Attributes:
        status: "found", "exhausted" when no nonce in the range wins, or "cancelled".
        hash_count: How many nonces from the start were checked without a gap.
        nonce: The winner, if there is one.
        hash: Its hash.

    >>> result = mining.Miner().search(mining.Job(bytes(32), difficulty=1000))
    >>> result.status, result.nonce, result.hash_count
    ('found', 705, 706)
    """

    status: Literal["found", "exhausted", "cancelled"]
    hash_count: int
    nonce: int | None = None
    hash: int | None = None

    # Not a field, so that results compare, print and fill a table by their values alone.
    _format: ClassVar[NonceFormat] = NonceFormat(512, "big")

    @property
    def work(self) -> bytes | None:
        """The winner as the bytes that a node expects: 64 big-endian ones for Quantus, 4 little-endian for Bitcoin."""
        return None if self.nonce is None else self._format.to_bytes(self.nonce)


def found(hash_count: int, nonce: int, value: int, nonce_format: NonceFormat) -> SearchResult:
    result = SearchResult("found", hash_count, nonce, value)
    vars(result)["_format"] = nonce_format
    return result


class SearchError(DeviceError):
    """A device failed, or gave a hash that the host does not confirm.

    Attributes:
        device: The name of the device, or the address of the Dask worker.
        resume: The nonce to go on from. Every one before it has been checked.
        hash_count: How many those were.

    >>> print(mining.SearchError("cuda:0", "no answer in 60 s", resume=1500, hash_count=500))
    cuda:0 failed: no answer in 60 s. 500 nonces were checked; resume the search with start=1500
    """

    def __init__(self, device: str, cause: str, resume: int, hash_count: int) -> None:
        super().__init__(device, cause, resume, hash_count)
        self.device, self.resume, self.hash_count = device, resume, hash_count

    def __str__(self) -> str:
        return f"{self.device} failed: {self.args[1]}. {how_to_resume(self.resume, self.hash_count)}"


def how_to_resume(resume: int, checked: int) -> str:
    return f"{checked:,} nonces were checked; resume the search with start={resume}"
