"""What to search for: a header, a target and a hash."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from workbench import _checks
from workbench._tracebacks import short_traceback
from workbench.device import DeviceLike, resolve
from workbench.mining import _poseidon2
from workbench.mining._algorithm import Algorithm, PreparedJob
from workbench.mining.hashes import SHA256D, Hash, block_target

_BUILT_IN = {each.name: each for each in (_poseidon2.CURRENT, _poseidon2.LEGACY, SHA256D._algorithm)}
# Hashes are made this many at a time, to bound their memory and to let Ctrl-C in.
_CPU_CHUNK, _GPU_CHUNK = 1 << 10, 1 << 16


@dataclass(frozen=True, init=False, repr=False)
class Job:
    """A nonce wins when its hash is below `target`.

    Args:
        header: Bytes, or their hex text: 32 bytes for "current" and "legacy", 76 or 80 for "sha256d".
        difficulty: How many nonces it takes to win, on average. The target is (2^bits - 1) // difficulty. This is
            about 2^32 times the difficulty that Bitcoin publishes.
        variant: "current" or "legacy" for the Poseidon2 hashes of Quantus, "sha256d" for Bitcoin's, or a `Hash`.
        target: The target itself, in place of `difficulty`. With neither, "sha256d" takes the header's own nBits.

    >>> job = mining.Job("00" * 32, difficulty=1000)
    >>> job.hash(704) < job.target, job.hash(705) < job.target
    (False, True)
    """

    header: bytes
    difficulty: int | None
    variant: str | Hash
    target: int

    @short_traceback
    def __init__(
        self,
        header: bytes | str,
        difficulty: int | None = None,
        variant: str | Hash = "current",
        *,
        target: int | None = None,
    ) -> None:
        if not (isinstance(variant, Hash) or (isinstance(variant, str) and variant in _BUILT_IN)):
            wanted = "mining.Hash(top), not the bare function" if callable(variant) else "a mining.Hash"
            raise ValueError(f'variant must be "current", "legacy", "sha256d" or {wanted}, got {variant!r}')
        vars(self)["variant"] = variant
        header = _header_bytes(header, self._algorithm.header_bytes)
        if variant == "sha256d" and difficulty is None and target is None:
            target = block_target(header)
        if (difficulty is None) == (target is None):
            raise TypeError(f"Job takes either difficulty or target, got {'neither' if target is None else 'both'}")
        largest = 2**self.bits - 1
        if difficulty is None:
            target = _checks.integer("target", target, 0, largest)
        else:
            difficulty = _checks.integer("difficulty", difficulty, 1, largest)
            target = largest // difficulty
        vars(self).update(header=header, difficulty=difficulty, target=target)
        self._prepared()  # so that a header which the hash refuses is refused here

    def __repr__(self) -> str:
        goal = f"target={self.target:#x}" if self.difficulty is None else self.difficulty
        return f"Job({self.header.hex()!r}, {goal}, variant={self.variant!r})"

    @property
    def bits(self) -> int:
        """The length of a hash."""
        return self._algorithm.bits

    @property
    def last_nonce(self) -> int:
        """The largest nonce that the hash takes."""
        return self._algorithm.nonce_format.last

    @short_traceback
    def hash(self, nonce: int | bytes | str) -> int:
        """The hash of one nonce, computed on the CPU.

        Args:
            nonce: An integer, a result's `work` bytes, or hex text. Hex without "0x" that is as long as `work.hex()`
                is read as those bytes, and any other as a number.
        """
        return self._prepared().hash(self._nonce("nonce", nonce))

    @short_traceback
    def hashes(self, nonces: Iterable[int | bytes | str], device: DeviceLike = "auto") -> list[int]:
        """The hashes of many nonces, which need not be consecutive.

        Args:
            nonces: Each as for `hash`.
            device: Where Poseidon2 is computed. A `Hash` is computed on the CPU, by its `digest` if it has one.
        """
        if isinstance(nonces, str | bytes | bytearray) or not isinstance(nonces, Iterable):
            raise TypeError(f"nonces must be integers in a list, range or array, got {type(nonces).__name__}")
        chosen, prepared, found = resolve(device), self._prepared(), []
        checked = (self._nonce("each nonce", nonce) for nonce in nonces)
        while chunk := list(itertools.islice(checked, _GPU_CHUNK if chosen.is_gpu else _CPU_CHUNK)):
            found += self._algorithm.hashes(prepared, chunk, chosen)
        return found

    @property
    def _algorithm(self) -> Algorithm:
        return _BUILT_IN[self.variant] if isinstance(self.variant, str) else self.variant._algorithm

    def _prepared(self) -> PreparedJob:
        """Prepared anew for each use, so that an edit to a user's `prepare` takes effect."""
        return PreparedJob(self._algorithm, self.header, self.target, self._algorithm.prepare(self.header))

    def _nonce(self, name: str, value: Any) -> int:
        form = self._algorithm.nonce_format
        if isinstance(value, str):
            digits = _hex_digits(name, value)
            if not digits:
                raise ValueError(f"{name} must be hex text, but it holds no digits")
            is_work = len(digits) == len(value.strip()) == 2 * form.length
            value = bytes.fromhex(digits) if is_work else int(digits, 16)
        if isinstance(value, bytes | bytearray | memoryview):
            if len(work := bytes(value)) != form.length:
                raise ValueError(f"{name} must be {form.length} bytes, like a result's work, got {len(work)}")
            value = int.from_bytes(work, form.byte_order)
        return _checks.integer(name, value, 0, form.last)


def _hex_digits(name: str, text: str) -> str:
    digits = text.strip().lower().removeprefix("0x")
    if stray := re.search("[^0-9a-f]", digits):
        raise ValueError(f"{name} must be hex text, but it holds {stray[0]!r}")
    return digits


def _header_bytes(header: Any, length: int | None) -> bytes:
    if isinstance(header, str):
        digits = _hex_digits("header", header)
        if length is not None and len(digits) != 2 * length:
            raise ValueError(f"header must be {2 * length} hex digits ({length} bytes), got {len(digits)}")
        if len(digits) % 2:
            raise ValueError(f"header must have two hex digits for each byte, got {len(digits)}")
        return bytes.fromhex(digits)
    if not isinstance(header, bytes | bytearray | memoryview):
        raise TypeError(f"header must be bytes or their hex text, got {type(header).__name__}")
    if length not in (None, len(header := bytes(header))):
        raise ValueError(f"header must be {length} bytes (give hex as a str), got {len(header)}")
    return header
