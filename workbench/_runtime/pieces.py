"""Running a CPU loop on several threads, each on pieces of an array's first axis.

The loops release the GIL. Unlike Numba's `parallel=True` they compile in a fraction of a second, and leave no thread
spinning for long while another library wants the cores.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from workbench._runtime import threads
from workbench_kernels import interrupts
from workbench_kernels.arithmetic import ceil_div

_LEAST_ELEMENTS = 1 << 17  # for less, waking a thread costs more than it saves
_MOST_ELEMENTS = 1 << 22  # bounds the float32 copies of 16-bit pieces
_USUAL_COUNT = 16
_FLAT_STEP = 1024  # so that the same elements are left to the scalar end of a SIMD loop, however many pieces there are


def each(call: Callable[[slice], Any], shape: Sequence[int]) -> list[Any]:
    """The results of `call(piece)`, in order."""
    return in_threads(call, slices(shape))


def slices(shape: Sequence[int], *, are_fixed: bool = True) -> list[slice]:
    """The pieces of the first axis. Unless they `are_fixed` by the shape alone, a few threads get fewer of them."""
    size = math.prod(shape)
    # Between pieces the threads wait for each other's GIL. With 4 in place of 16, SiLU of 2^21 floats is 20% faster.
    wanted = _USUAL_COUNT if are_fixed else max(2 * thread_count(), size // (4 * _LEAST_ELEMENTS))
    count = max(1, min(size // _LEAST_ELEMENTS, wanted, _USUAL_COUNT), size // _MOST_ELEMENTS)
    step = _FLAT_STEP if len(shape) == 1 else 1
    length = max(1, ceil_div(shape[0], count * step)) * step
    return [slice(start, start + length) for start in range(0, shape[0], length)]


def threaded(loop: Callable[..., None], tasks: int, elements: int) -> Callable[..., Any]:
    """`loop(first task, stop, *arguments)` on several threads. A task costs about as much as a pass over `elements`."""
    return lambda *arguments: each(lambda piece: loop(*piece.indices(tasks)[:2], *arguments), (tasks, elements))


def thread_count() -> int:
    """The usable cores, or as few as NUMBA_NUM_THREADS or `numba.set_num_threads` asks for."""
    # Asking Numba would start its own thread pool, after which a forked child can abort.
    has_own_pool = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
    return int(numba.get_num_threads() if has_own_pool else numba.config.NUMBA_NUM_THREADS)


def in_threads(call: Callable[[Any], Any], items: Sequence[Any], *, stays_awake: bool = False) -> list[Any]:
    """The results of `call(item)`, in order. This thread takes its share of the items.

    With `stays_awake` the other threads wait a moment for more, which suits short operations that follow each other.
    """
    if len(items) <= 1:
        return [call(item) for item in items]
    results: list[Any] = [None] * len(items)
    waiting = list(enumerate(items))[::-1]

    def work() -> None:
        with np.errstate(all="ignore"):
            while True:
                try:
                    index, item = waiting.pop()
                except IndexError:
                    return
                results[index] = call(item)

    def help_out() -> None:
        with interrupts.stopping(*conditions, lambda: is_abandoned):
            work()

    conditions, is_abandoned = interrupts.conditions(), False
    helpers = [threads.start(help_out, stays_awake=stays_awake) for _ in range(min(thread_count(), len(items)) - 1)]
    try:
        work()
        for helper in helpers:
            helper.finish()
    except BaseException:
        # Even after Ctrl-C, no thread may go on writing once the call has ended.
        is_abandoned = True
        waiting.clear()
        for helper in helpers:
            helper.finish()
        raise
    for helper in helpers:
        if not helper.cancelled():
            helper.result()
    return results
