"""The search for any hash: a filter that reports every nonce of a batch that might win. The host decides about those.

    offsets = [i for i in range(count) if top(prepared, high | (first + i)) <= target_top]

A batch is `count` nonces that differ only in their lowest 32 bits, from `first` on; `high` holds their other bits.
`top` gives the highest 64 bits of a nonce's hash. On a GPU, one thread hashes one nonce at a time.

`counters[0]` counts the nonces that pass. `reported` is uint64[capacity, 2], and receives the offset and the top of
each, in no order. Those that do not fit are only counted.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba import cuda

from workbench_kernels import cpu
from workbench_kernels.params import Array, Atomic, Out

Words: TypeAlias = tuple[np.uint64, ...]
Top: TypeAlias = Callable[[Words, np.uint64], np.uint64]

# A kernel adds this to an offset when it cannot vouch for its own arithmetic, and wants the host to redo that nonce.
UNSURE = 2**31
_STRIP = 256
_HALF = np.uint64(32)


def report(counters: Array[np.uint64], reported: Array[np.uint64], offset: np.uint32, top: np.uint64) -> None:
    slot = cuda.atomic.add(counters, 0, 1)
    if slot < np.uint64(len(reported)):
        reported[slot, 0], reported[slot, 1] = offset, top


def report_on_cpu(passed: int, reported: np.ndarray, offset: int, top: np.uint64) -> int:
    """Returns the new count."""
    if passed < len(reported):
        reported[passed, 0], reported[passed, 1] = offset, top
    return passed + 1


def search_on_gpu(top: Top, words: int) -> Callable[..., None]:
    """The kernel for a hash whose `prepared` tuple has this many words. They arrive as parameters, not in memory."""
    prepared_type: Any = tuple[(np.uint64,) * words]  # type: ignore[misc]

    def search(
        prepared: prepared_type,
        high: np.uint64,
        first: np.uint32,
        count: np.uint32,
        target_top: np.uint64,
        counters: Atomic[np.uint64],
        reported: Out[np.uint64],
    ) -> None:
        offset = np.uint32(cuda.grid(1))
        while offset < count:
            value = np.uint64(top(prepared, high | np.uint32(first + offset)))
            if value <= target_top:
                report(counters, reported, offset, value)
            offset = np.uint32(offset + cuda.gridsize(1))

    return search


def search_on_cpu(top: Top) -> cpu.Compiled:
    @cpu.compiled(boundscheck=False)
    def search(prepared: Words, high: np.uint64, first: int, count: int, target_top: np.uint64, reported: Any) -> int:
        # LLVM takes the number of SIMD lanes from the width of what a loop stores, and many hashes have 32-bit words.
        upper, lower, passed = np.empty(_STRIP, np.uint32), np.empty(_STRIP, np.uint32), 0
        for start in range(0, count, _STRIP):
            length = min(_STRIP, count - start)
            # With no branch in it, this loop becomes SIMD code that hashes several nonces at once.
            for i in range(length):
                value = np.uint64(top(prepared, high | np.uint32(first + start + i)))
                upper[i], lower[i] = value >> _HALF, value
            for i in range(length):
                value = np.uint64(upper[i]) << _HALF | lower[i]
                if value <= target_top:
                    passed = report_on_cpu(passed, reported, start + i, value)
        return passed

    return search


def top_on_cpu(top: Top) -> cpu.Compiled:
    return cpu.compiled(boundscheck=False)(lambda prepared, nonce: top(prepared, nonce))
