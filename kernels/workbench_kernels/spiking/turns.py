"""How CPU threads share the steps of a simulation without returning to Python between them.

Each step is cut into as many tasks as there are threads. A thread claims its own task, whose data is in its cache, and
then any that nobody has claimed. Whoever completes a step's last task opens the next step. A thread waits only for
tasks that others are working on, so any number of threads gets through, even one.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from workbench_kernels.params import Count, Index

FINISHED, TIRED_OF_WAITING = -1, -2

# The counters lie a cache line apart. Each task has one more, for the next step in which it can be claimed.
_LINE = 8
_COMPLETED, _STEP, _END, _CLAIMS = range(0, 4 * _LINE, _LINE)
_MOST_POLLS = 200_000  # a few hundred microseconds, after which the other thread has probably lost its core


def new(steps: int, tasks: int) -> np.ndarray:
    counters = np.zeros(_CLAIMS + tasks * _LINE, np.int64)
    counters[_END] = steps
    return counters


def steps_done(counters: np.ndarray, tasks: int) -> int:
    return int(counters[_COMPLETED]) // tasks


def cancel(counters: np.ndarray) -> None:
    counters[_END] = 0


def take(counters: np.ndarray, tasks: Count, thread: Index) -> Index:
    """Gives step * tasks + task, FINISHED or TIRED_OF_WAITING."""
    searched = -1
    for _ in range(_MOST_POLLS):
        step = _load(counters, _STEP)
        if step >= _load(counters, _END):
            return FINISHED
        for offset in range(tasks if step > searched else 0):
            task = (thread + offset) % tasks
            claim = _CLAIMS + task * _LINE
            if _load(counters, claim) == step and _replace(counters, claim, step, step + 1):
                return step * tasks + task
        searched = step
    return TIRED_OF_WAITING


def completes_step(counters: np.ndarray, tasks: Count) -> bool:
    """Count a task as done, and say whether it was the last of its step."""
    return (_add(counters, _COMPLETED, 1) + 1) % tasks == 0


def open_next_step(counters: np.ndarray, stops: bool) -> None:
    if stops:
        _replace(counters, _END, _load(counters, _END), 0)
    else:
        _add(counters, _STEP, 1)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def _load(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, values), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic
def _add(typing_context: Any, array: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _address(context, builder, signature, values), values[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def _replace(typing_context: Any, array: Any, index: Any, old: Any, new: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outcome = builder.cmpxchg(_address(context, builder, signature, values), *values[2:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.int64, types.int64, types.int64), generate
