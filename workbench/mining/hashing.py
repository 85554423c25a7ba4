"""From a header and nonces to hashes: the byte orders, the padding, and the sponge on either device."""

from collections.abc import Sequence

import numpy as np

from workbench.device import Device
from workbench.launch import kernel
from workbench_kernels.mining import cpu, sponge
from workbench_kernels.mining.constants import LANES

RATES = {"current": 8, "legacy": 4}
NONCE_BYTES = HASH_BYTES = 64

# The permutation's float64 is deliberate: see `field.add_limb`.
sponge_kernel = kernel(sponge.sponge, max_threads=128, lints={"double-precision": "allow"})


def hashes(header: bytes, nonces: Sequence[int], variant: str, device: Device | None = None) -> list[int]:
    rate = RATES[variant]
    messages = b"".join(_message(header, nonce) for nonce in nonces)
    words = np.frombuffer(messages, "<u4").reshape(len(nonces), (len(header) + NONCE_BYTES) // 4)
    for _ in range(2 if variant == "legacy" else 1):
        words = run_sponge(_padded(words, rate), rate, device).view(np.uint32)
    digests = words.tobytes()
    return [int.from_bytes(digests[at : at + HASH_BYTES], "big") for at in range(0, len(digests), HASH_BYTES)]


def midstate(header: bytes, nonce: int, variant: str) -> np.ndarray:
    """The sponge with all of the message absorbed but its last word, which holds the nonce's lowest 32 bits."""
    state = np.zeros(LANES, np.uint64)
    cpu.absorb(state, np.frombuffer(bytearray(_message(header, nonce)), "<u4")[:-1], RATES[variant])
    return state


def run_sponge(words: np.ndarray, rate: int, device: Device | None) -> np.ndarray:
    digests = np.empty((len(words), HASH_BYTES // 8), np.uint64)
    if device is None or not device.is_gpu:
        cpu.sponge(words, rate, digests)
        return digests
    unsure = np.empty(len(words), np.bool_)
    sponge_kernel.launch(words, rate, digests, unsure, over=len(words), device=device)
    if unsure.any():
        digests[unsure] = run_sponge(words[unsure], rate, None)
    return digests


def _message(header: bytes, nonce: int) -> bytes:
    return header + nonce.to_bytes(NONCE_BYTES, "big")


def _padded(words: np.ndarray, rate: int) -> np.ndarray:
    """Our messages fill whole blocks, so the padding is a block of its own: the byte 1, then the element 1."""
    length = words.shape[1]
    padded = np.zeros((len(words), length + rate), np.uint32)
    padded[:, :length], padded[:, length : length + 2] = words, 1
    return padded
