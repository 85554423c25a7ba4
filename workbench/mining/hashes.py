"""A hash written as plain Python functions, and Bitcoin's as the first of them."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import numpy as np

from workbench import _checks
from workbench._checks import UINT64_MAX
from workbench._compile_errors import explanation
from workbench.device import Device
from workbench.launch import CompileError, Kernel, kernel
from workbench.mining._algorithm import BLOCK, TOP_BITS, Algorithm, NonceFormat, PreparedJob
from workbench_kernels.arithmetic import round_up
from workbench_kernels.compiling import compat, safety
from workbench_kernels.compiling.dependencies import Snapshot
from workbench_kernels.mining import search, sha256d
from workbench_kernels.mining.search import Top, Words

MAX_BITS = 4096
MAX_PREPARED_WORDS = 256  # they are a kernel's parameters, which hold 4 KB
_WIDTH_ADVICE = (
    "Compiled code computes in 64 bits, and treats a bare constant as signed: "
    "write constants as np.uint64(...), and cut narrower results back with np.uint32(...)"
)


@dataclass(frozen=True, repr=False)
class Hash:
    """A proof-of-work hash of your own, to give to `Job` as its `variant`.

    Args:
        top: `top(prepared, nonce)` gives the hash's highest 64 bits, or all of a shorter hash. It is compiled for the
            GPU and the CPU, with any plain functions that it calls. `nonce` is a uint64.
        prepare: `prepare(header)` runs on the host, and gives `prepared`: a tuple of 1 to 256 integers, which `top`
            sees as uint64. The default is the header as big-endian words, with zeros after its end.
        bits: The length of the hash. The target is (2^bits - 1) // difficulty.
        nonce_bits: The length of a nonce, up to 64.
        digest: `digest(header, nonce)` is the whole hash in plain Python, as an integer or as bytes. It confirms every
            candidate, and is needed when `bits` is over 64.
        byte_order: How to read the bytes of a digest, and how to write those of a winner's `work`.
        name: For messages and stored runs. The default is the name of `top`.
        boundscheck: Whether a bad index or endless recursion in `top` raises, and Ctrl-C ends a loop on the CPU.

    >>> def top(prepared, nonce):
    ...     x = (prepared[0] ^ nonce) * np.uint64(0x9E3779B97F4A7C15)
    ...     return x ^ (x >> np.uint64(31))
    >>> job = mining.Job(b"my block", difficulty=1000, variant=mining.Hash(top))
    >>> winner = mining.Miner().search(job)
    >>> winner.hash == job.hash(winner.nonce) < 2**64 // 1000
    True
    """

    top: Top
    prepare: Callable[[bytes], Sequence[int]] | None = None
    _: KW_ONLY
    bits: int = 64
    nonce_bits: int = 64
    digest: Callable[[bytes, int], int | bytes] | None = None
    byte_order: Literal["big", "little"] = "big"
    name: str = ""
    boundscheck: bool = True

    def __post_init__(self) -> None:
        function = getattr(self.top, "py_func", self.top)
        if not inspect.isfunction(function) or len(inspect.signature(function).parameters) != 2:
            raise TypeError(f"top must be a Python function of (prepared, nonce), got {_checks.describe(self.top)}")
        for role, given in (("prepare", self.prepare), ("digest", self.digest)):
            if given is not None and not callable(given):
                raise TypeError(f"{role} must be a function, got {_checks.describe(given)}")
        if self.byte_order not in ("big", "little"):
            raise ValueError(f'byte_order must be "big" or "little", got {self.byte_order!r}')
        vars(self).update(
            bits=_checks.integer("bits", self.bits, 1, MAX_BITS),
            nonce_bits=_checks.integer("nonce_bits", self.nonce_bits, 1, 64),
            name=str(self.name or function.__name__),
            boundscheck=_checks.flag("boundscheck", self.boundscheck),
        )
        if self.bits > TOP_BITS and self.digest is None:
            raise ValueError(f"top gives only 64 of this hash's {self.bits} bits, so digest(header, nonce) is needed")

    def __repr__(self) -> str:
        return f"<Hash {self.name}, {self.bits} bits>"

    def __getstate__(self) -> dict[str, Any]:
        """Compiled code stays behind."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @functools.cached_property
    def _algorithm(self) -> Algorithm:
        return _FromFunctions(self)


class _Searches:
    """What is compiled from one `top`."""

    def __init__(self, top: Top) -> None:
        self.top, self.on_cpu, self.top_on_cpu = top, search.search_on_cpu(top), search.top_on_cpu(top)
        self.on_gpu = functools.cache(self._on_gpu)

    def _on_gpu(self, words: int) -> Kernel:
        return kernel(search.search_on_gpu(self.top, words), max_threads=BLOCK, boundscheck=False)


class _FromFunctions(Algorithm):
    def __init__(self, definition: Hash) -> None:
        self._definition = definition
        self.name, self.bits = definition.name, definition.bits
        self.nonce_format = NonceFormat(definition.nonce_bits, definition.byte_order)
        self.functions = [each for each in (definition.top, definition.prepare, definition.digest) if each]
        if definition.digest:
            self.mismatch_advice = f"top and digest must agree on the hash's highest 64 bits. {_WIDTH_ADVICE}"
        self._latest: _Searches | None = None
        self._checked: Any = None  # the dispatcher and the number of words for which `top` is known to be sound

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._definition, "_algorithm")

    @property
    def _searches(self) -> _Searches:
        top = safety.checked(self._definition.top) if self._definition.boundscheck else self._definition.top
        if self._latest is None or self._latest.top is not top:
            self._latest = _Searches(top)
        return self._latest

    def prepare(self, header: bytes) -> Words:
        words = (self._definition.prepare or _header_words)(header)
        if not isinstance(words, tuple | list | np.ndarray):
            raise TypeError(f"prepare must return a tuple of integers, as in (x,), got {_checks.describe(words)}")
        if not 1 <= len(words) <= MAX_PREPARED_WORDS:
            raise ValueError(
                f"top takes 1 to {MAX_PREPARED_WORDS} prepared words, and this header gives {len(words):,}; "
                "let prepare reduce a long header, for example to its SHA-256"
            )
        return tuple(np.uint64(_checks.integer("each prepared word", word, 0, UINT64_MAX)) for word in words)

    def hashes(self, job: PreparedJob, nonces: Sequence[int], device: Device | None = None) -> list[int]:
        if digest := self._definition.digest:
            values = [self._as_integer(digest(job.header, nonce)) for nonce in nonces]
        else:
            top = self._sound_top(job.prepared)
            values = [top(job.prepared, np.uint64(nonce)) % 2**64 for nonce in nonces]
        if (largest := max(values, default=0)) >> self.bits:
            raise ValueError(f"{self.name} has bits={self.bits}, but gave a hash of {largest.bit_length()} bits")
        return values

    def for_batch(self, prepared: Words, start: int) -> tuple[Any, ...]:
        return prepared, np.uint64(start >> 32 << 32)

    def search_on_cpu(self, *arguments: Any) -> int:
        with self._compiling():
            return self._searches.on_cpu(*arguments)

    def gpu_search(self, prepared: Words, device: Device) -> tuple[Kernel, tuple[Any, ...]]:
        return self._searches.on_gpu(len(prepared)), ()

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except (compat.NumbaError, AttributeError) as error:
            cause = explanation(error, [Snapshot(getattr(self._definition.top, "py_func", self._definition.top))])
            raise CompileError(f"{self.name} does not compile: {cause}") from None

    def _as_integer(self, digest: Any) -> int:
        if isinstance(digest, bytes | bytearray):
            return int.from_bytes(digest, self._definition.byte_order)
        return _checks.integer("digest's result", digest, 0)

    def _sound_top(self, prepared: Words) -> Callable[[Words, np.uint64], int]:
        """With no digest, the reference for the compiled `top` is what Python itself makes of it."""
        compiled = self._searches.top_on_cpu.dispatcher
        if self._checked == (compiled, len(prepared)):
            return compiled
        for nonce in map(np.uint64, (0, 1, self.nonce_format.last // 3, self.nonce_format.last)):
            with self._compiling():
                value = compiled(prepared, nonce)
            if not _checks.is_integer(value):
                raise CompileError(f"{self.name} must return an integer, not {type(value).__name__}. {_WIDTH_ADVICE}")
            in_python = value
            # Not everything that compiles runs in Python.
            with contextlib.suppress(ArithmeticError, AttributeError, TypeError), np.errstate(all="ignore"):
                in_python = int(self._definition.top(prepared, nonce))
            if (in_python - value) % 2**64:
                raise ValueError(
                    f"for nonce {nonce}, {self.name} gives {in_python:#x} in Python but {value % 2**64:#x} when "
                    f"compiled. {_WIDTH_ADVICE}"
                )
        self._checked = compiled, len(prepared)
        return compiled


def _header_words(header: bytes) -> list[int]:
    padded = header.ljust(round_up(len(header) or 1, 8), b"\0")
    return np.frombuffer(padded, ">u8").tolist()


@functools.lru_cache(maxsize=8)  # the midstate takes a millisecond in Python, and `job.hash` asks at every call
def _prepare_block_header(header: bytes) -> tuple[int, ...]:
    if len(header) not in (76, 80):
        raise ValueError(f"a sha256d header must be 76 bytes, or 80 with a nonce that is ignored, got {len(header)}")
    words = tuple(np.frombuffer(header[:76], ">u4").astype(np.uint32))
    with np.errstate(over="ignore"):
        return tuple(map(int, sha256d.midstate(words[:16]) + words[16:]))


def block_target(header: bytes) -> int:
    """The target that a Bitcoin header states in its nBits: a count of bytes, and then the highest three of them."""
    _prepare_block_header(header)  # which checks its length
    n_bits = int.from_bytes(header[72:76], "little")
    length, is_negative, mantissa = n_bits >> 24, n_bits & 0x800000, n_bits & 0x7FFFFF
    target = (mantissa << 8 * length) >> 24
    if is_negative or not 0 < target < 2**256:
        raise ValueError(
            f"this header's nBits is {n_bits:#010x}, which is no valid target. A header holds it in little-endian "
            "order, so 0x1d00ffff is written ffff001d; or else give difficulty or target"
        )
    return target


def _block_hash(header: bytes, nonce: int) -> bytes:
    return hashlib.sha256(hashlib.sha256(header[:76] + nonce.to_bytes(4, "little")).digest()).digest()


SHA256D = Hash(
    sha256d.top,
    _prepare_block_header,
    bits=256,
    nonce_bits=32,
    digest=_block_hash,
    byte_order="little",
    name="sha256d",
    boundscheck=False,
)
