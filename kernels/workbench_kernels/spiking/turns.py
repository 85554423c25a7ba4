"""How CPU threads share the steps of a simulation without returning to Python between them.

Each step is cut into tasks, numbered on through all the steps. A thread takes the next number as its turn, and
whoever completes a step's last task opens the next step. A thread waits only for tasks that others are working on, so
any number of threads gets through, even one.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from workbench_kernels.params import Count, Index

FINISHED, TIRED_OF_WAITING = -1, -2

# The counters lie a cache line apart.
_NEXT, _COMPLETED, _OPEN, _END = 0, 8, 16, 24
_MOST_POLLS = 200_000  # a few hundred microseconds, after which the other thread has probably lost its core


def new(steps: int, tasks: int) -> np.ndarray:
    counters = np.zeros(32, np.int64)
    counters[_OPEN], counters[_END] = tasks, steps * tasks
    return counters


def steps_done(counters: np.ndarray, tasks: int) -> int:
    return int(counters[_COMPLETED]) // tasks


def cancel(counters: np.ndarray) -> None:
    """Let no further step begin."""
    counters[_END] = min(counters[_END], counters[_OPEN])


def take(counters: np.ndarray) -> Index:
    """The number of a task, FINISHED or TIRED_OF_WAITING."""
    for _ in range(_MOST_POLLS):
        turn = _load(counters, _NEXT)
        if turn >= _load(counters, _END):
            return FINISHED
        if turn < _load(counters, _OPEN) and _replace(counters, _NEXT, turn, turn + 1):
            return turn
    return TIRED_OF_WAITING


def completes_step(counters: np.ndarray, tasks: Count) -> bool:
    """Count a task as done, and say whether it was the last of its step."""
    return (_add(counters, _COMPLETED, 1) + 1) % tasks == 0


def open_next_step(counters: np.ndarray, tasks: Count, stops: bool) -> None:
    if stops:
        _replace(counters, _END, _load(counters, _END), _load(counters, _OPEN))
    else:
        _add(counters, _OPEN, tasks)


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
