"""What to search for: a header, a target and a hash."""

import itertools
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench.device import DeviceLike, resolve
from workbench.mining import hashing

LARGEST = 2**512 - 1
HEADER_BYTES = 32
# Hashes are made this many at a time, to bound their memory and to let Ctrl-C in.
_CPU_CHUNK, _GPU_CHUNK = 1 << 10, 1 << 16


@dataclass(frozen=True, init=False, repr=False)
class Job:
    """A nonce wins when its hash is below `target`, which is (2^512 - 1) // `difficulty`. Give one of the two.

    `header` is 32 bytes, or their hex text. `variant` is "current" or "legacy".
    """

    header: bytes
    difficulty: int | None
    variant: str
    target: int

    def __init__(
        self, header: bytes | str, difficulty: int | None = None, variant: str = "current", *, target: int | None = None
    ) -> None:
        header = _header_bytes(header)
        if (difficulty is None) == (target is None):
            raise TypeError(f"Job takes either difficulty or target, got {'neither' if target is None else 'both'}")
        if not isinstance(variant, str) or variant not in hashing.RATES:
            raise ValueError(f'variant must be "current" or "legacy", got {variant!r}')
        if difficulty is None:
            target = checked_integer("target", target)
        else:
            difficulty = checked_integer("difficulty", difficulty, least=1)
            target = LARGEST // difficulty
        vars(self).update(header=header, difficulty=difficulty, variant=variant, target=target)

    def __repr__(self) -> str:
        goal = f"target={self.target:#x}" if self.difficulty is None else self.difficulty
        return f"Job({self.header.hex()!r}, {goal}, variant={self.variant!r})"

    def hash(self, nonce: int) -> int:
        """The 512-bit hash of one nonce, computed on the CPU."""
        return hashing.hashes(self.header, [checked_integer("nonce", nonce)], self.variant)[0]

    def hashes(self, nonces: Iterable[int], device: DeviceLike = "auto") -> list[int]:
        """The hashes of many nonces, which need not be consecutive."""
        if isinstance(nonces, str | bytes | bytearray) or not isinstance(nonces, Iterable):
            raise TypeError(f"nonces must be integers in a list, range or array, got {type(nonces).__name__}")
        chosen, found = resolve(device), []
        checked = (checked_integer("each nonce", nonce) for nonce in nonces)
        while chunk := list(itertools.islice(checked, _GPU_CHUNK if chosen.is_gpu else _CPU_CHUNK)):
            found += hashing.hashes(self.header, chunk, self.variant, chosen)
        return found


def checked_integer(name: str, value: Any, least: int = 0, bits: int = 512) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", None):
        advice = " (write 10**6, not 1e6)" if isinstance(value, float) else ""
        raise TypeError(f"{name} must be an integer{advice}, got {type(value).__name__} {value!r:.60}")
    number = operator.index(value)
    if not least <= number < 2**bits:
        shown = f"{'a negative' if number < 0 else 'a'} number of {number.bit_length()} bits"
        raise ValueError(f"{name} must be from {least} to 2^{bits} - 1, got {shown if abs(number) >> 64 else number}")
    return number


def _header_bytes(header: Any) -> bytes:
    if isinstance(header, str):
        digits = header.strip().lower().removeprefix("0x")
        if stray := re.search("[^0-9a-f]", digits):
            raise ValueError(f"header must be hex text, but it holds {stray[0]!r}")
        if len(digits) != 2 * HEADER_BYTES:
            raise ValueError(f"header must be {2 * HEADER_BYTES} hex digits ({HEADER_BYTES} bytes), got {len(digits)}")
        return bytes.fromhex(digits)
    if not isinstance(header, bytes | bytearray | memoryview):
        raise TypeError(f"header must be {HEADER_BYTES} bytes or their hex text, got {type(header).__name__}")
    if len(header := bytes(header)) != HEADER_BYTES:
        raise ValueError(f"header must be {HEADER_BYTES} bytes (give hex as a str), got {len(header)}")
    return header
