"""What the search needs to know about a hash. `Hash` provides it from plain functions, and Poseidon2 by hand."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.device import Device
from workbench.launch import Kernel
from workbench_kernels.arithmetic import ceil_div

BLOCK = 128  # threads in a block of every search kernel
TOP_BITS = 64  # how much of a hash the search kernels compute


class NonceFormat(NamedTuple):
    bits: int
    byte_order: Literal["big", "little"]

    @property
    def last(self) -> int:
        return (1 << self.bits) - 1

    @property
    def length(self) -> int:
        """In bytes."""
        return ceil_div(self.bits, 8)

    def to_bytes(self, nonce: int) -> bytes:
        return nonce.to_bytes(self.length, self.byte_order)


class Algorithm(abc.ABC):
    """The search functions follow `workbench_kernels.mining.search`, after the arguments that `for_batch` gives."""

    name: str
    bits: int
    nonce_format: NonceFormat
    header_bytes: int | None = None  # if only one length will do
    functions: Sequence[Callable[..., Any]] = ()  # a user's, which have to travel to Dask workers
    mismatch_advice = ""

    def prepare(self, header: bytes) -> Any:
        """What every nonce of this header has in common."""
        return header

    @abc.abstractmethod
    def hashes(self, job: "PreparedJob", nonces: Sequence[int], device: Device | None = None) -> list[int]:
        """The whole hashes. With no device, they are computed on the CPU."""

    @abc.abstractmethod
    def for_batch(self, prepared: Any, start: int) -> tuple[Any, ...]:
        """A search function's first arguments, for nonces that share all but their lowest 32 bits with `start`."""

    @abc.abstractmethod
    def search_on_cpu(self, *arguments: Any) -> int: ...

    @abc.abstractmethod
    def gpu_search(self, prepared: Any, device: Device) -> tuple[Kernel, tuple[Any, ...]]:
        """The kernel, and the constants that end its arguments."""


@dataclass(frozen=True, eq=False)
class PreparedJob:
    """A job as the workers see it, with its header prepared."""

    algorithm: Algorithm
    header: bytes
    target: int
    prepared: Any

    def hash(self, nonce: int) -> int:
        return self.algorithm.hashes(self, [nonce])[0]

    def top_of(self, value: int) -> int:
        return value >> max(self.algorithm.bits - TOP_BITS, 0)

    def search_arguments(self, start: int, count: int) -> tuple[Any, ...]:
        target_top = np.uint64(self.top_of(self.target))
        return *self.algorithm.for_batch(self.prepared, start), start % 2**32, count, target_top
