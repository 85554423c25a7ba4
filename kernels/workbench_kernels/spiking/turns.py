"""How CPU threads share the steps of a simulation without returning to Python between them.

The work is a series of *rounds*, each cut into as many tasks as there are threads. A round starts once the one before
is complete. A thread claims its own task, whose data is in its cache, and after a while any that nobody has claimed.
So it waits only for tasks that others are working on, and any number of threads gets through, even one.

A cache line can take a quarter of a microsecond to pass between two cores. So no counter is common to all tasks, and
the only line that changes hands in a round is the one in which a task says that it is done.
"""

import numpy as np

from workbench_kernels.cpu_atomics import add, load, pause, replace
from workbench_kernels.params import Array, Count, Index

FINISHED, TIRED_OF_WAITING = -1, -2

# Counters lie two cache lines apart, since CPUs fetch lines in pairs. A task has the first two, and a thread the third.
_APART = 16
_DONE, _CLAIMED, _PATIENCE = range(_APART, 4 * _APART, _APART)
_END, _PER_TASK = 0, 3 * _APART
_PATIENT_POLLS = 256
_MOST_POLLS = 10_000  # a few hundred microseconds, after which the other thread has probably lost its core


def new(rounds: int, tasks: int) -> np.ndarray:
    counters = np.zeros(_APART + tasks * _PER_TASK, np.int64)
    counters[_END] = rounds
    return counters


def cancel(counters: np.ndarray) -> None:
    counters[_END] = 0


def take(counters: np.ndarray, tasks: Count, thread: Index) -> Index:
    """Gives round * tasks + task, FINISHED or TIRED_OF_WAITING."""
    patience, searched = thread * _PER_TASK + _PATIENCE, -1
    for poll in range(_MOST_POLLS):
        current = load(counters, _DONE)
        for task in range(1, tasks):
            current = min(current, load(counters, task * _PER_TASK + _DONE))
        if current >= load(counters, _END):
            return FINISHED
        if _claim(counters, thread, current):
            return current * tasks + thread
        if poll >= counters[patience] and current > searched:
            for offset in range(1, tasks):
                if _claim(counters, (thread + offset) % tasks, current):
                    counters[patience] = 0  # a thread is missing, and will probably be so in the next round
                    return current * tasks + (thread + offset) % tasks
            counters[patience], searched = _PATIENT_POLLS, current
        pause()
    return TIRED_OF_WAITING


def complete(counters: np.ndarray, task: Index) -> None:
    add(counters, task * _PER_TASK + _DONE, 1)


def end_with(counters: np.ndarray, last_round: Index) -> None:
    lower(counters, _END, last_round + 1)


def is_last(counters: np.ndarray, current: Index) -> bool:
    return current + 1 >= load(counters, _END)


def lower(array: np.ndarray | Array, index: Index, bound: Index) -> None:
    """An atomic `array[index] = min(array[index], bound)`."""
    old = load(array, index)
    while old > bound and not replace(array, index, old, bound):
        old = load(array, index)


def _claim(counters: np.ndarray, task: Index, current: Index) -> bool:
    place = task * _PER_TASK + _CLAIMED
    return load(counters, place) == current and replace(counters, place, current, current + 1)
