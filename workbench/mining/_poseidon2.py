"""The two hashes of the Quantus network: the byte orders, the padding, and the sponge on either device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._runtime import streams
from workbench.device import Device
from workbench.launch import Kernel, kernel
from workbench.mining._algorithm import BLOCK, Algorithm, NonceFormat, PreparedJob
from workbench_kernels.mining.poseidon2 import on_cpu, search, sponge
from workbench_kernels.mining.poseidon2.constants import LANES

HASH_BYTES = 64

# The permutation's float64 is deliberate: see `field.add_limb`.
sponge_kernel = kernel(sponge.sponge, max_threads=BLOCK, lints={"double-precision": "allow"}, boundscheck=False)
search_kernel = kernel(search.search, max_threads=BLOCK, lints={"double-precision": "allow"}, boundscheck=False)


class Poseidon2(Algorithm):
    bits, nonce_format, header_bytes = 8 * HASH_BYTES, NonceFormat(512, "big"), 32

    def __init__(self, name: str, rate: int, sponges: int) -> None:
        self.name, self._rate, self._sponges = name, rate, sponges

    def __reduce__(self) -> str:
        return self.name.upper()

    def hashes(self, job: PreparedJob, nonces: Sequence[int], device: Device | None = None) -> list[int]:
        words = self._messages(job.header, nonces)
        for _ in range(self._sponges):
            words = run_sponge(_padded(words, self._rate), self._rate, device).view(np.uint32)
        digests = words.tobytes()
        return [int.from_bytes(digests[at : at + HASH_BYTES], "big") for at in range(0, len(digests), HASH_BYTES)]

    def for_batch(self, prepared: bytes, start: int) -> tuple[Any, ...]:
        """The midstate: the sponge with all of the message absorbed but its last word, the nonce's lowest 32 bits."""
        state = np.zeros(LANES, np.uint64)
        on_cpu.absorb(state, self._messages(prepared, [start])[0, :-1], self._rate)
        return (tuple(state),)

    def search_on_cpu(self, *arguments: Any) -> int:
        return on_cpu.search(*arguments, self is LEGACY)

    def gpu_search(self, prepared: bytes, device: Device) -> tuple[Kernel, tuple[Any, ...]]:
        return search_kernel, (self is LEGACY, _has_fast_doubles(device.index), False)

    def _messages(self, header: bytes, nonces: Sequence[int]) -> np.ndarray:
        messages = bytearray().join(header + self.nonce_format.to_bytes(nonce) for nonce in nonces)
        return np.frombuffer(messages, "<u4").reshape(len(nonces), (len(header) + self.nonce_format.length) // 4)


CURRENT, LEGACY = Poseidon2("current", rate=8, sponges=1), Poseidon2("legacy", rate=4, sponges=2)


@functools.cache
def _has_fast_doubles(index: int) -> bool:
    return bool(streams.cupy().cuda.Device(index).attributes.get("SingleToDoublePrecisionPerfRatio", 64) <= 4)


def run_sponge(words: np.ndarray, rate: int, device: Device | None) -> np.ndarray:
    digests = np.empty((len(words), HASH_BYTES // 8), np.uint64)
    if device is None or not device.is_gpu:
        on_cpu.sponge(words, rate, digests)
        return digests
    unsure = np.empty(len(words), np.bool_)
    sponge_kernel.launch(words, rate, digests, unsure, over=len(words), device=device)
    if unsure.any():
        digests[unsure] = run_sponge(words[unsure], rate, None)
    return digests


def _padded(words: np.ndarray, rate: int) -> np.ndarray:
    """Our messages fill whole blocks, so the padding is a block of its own: the byte 1, then the element 1."""
    length = words.shape[1]
    padded = np.zeros((len(words), length + rate), np.uint32)
    padded[:, :length], padded[:, length : length + 2] = words, 1
    return padded
