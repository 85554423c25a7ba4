"""c = a @ b.T on the CPU where a has few rows, as in decoding. The time goes to reading b once, in its own float type.

Such a product can be over before a sleeping thread has woken. So the caller posts it on a board, which is an int64
array, and helpers watch that board for a little while after each product. A task is some columns of c. The caller takes
tasks too, and waits only for those that others have begun, so it needs no helper to get through.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from workbench_kernels import cpu, cpu_atomics
from workbench_kernels.tensor.cpu_blocks import DOT_COLUMNS, DOT_ROWS, FLOAT32, dot_block


class Job(NamedTuple):
    """The matrices are C-contiguous, and a and c are float32."""

    a_address: int
    b_address: int
    c_address: int
    rows: int
    columns: int
    depth: int
    storage: int  # of b
    add: int
    task_columns: int
    threads: int
    tasks: int


# The job comes first, and each counter has a cache line of its own.
_JOB_SIZE, _UNCLAIMED, _UNFINISHED, BOARD_SIZE = len(Job._fields), 24, 40, 56
_THREADS, _TASKS = Job._fields.index("threads"), Job._fields.index("tasks")
_LONGEST_RUN = 32


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@cpu.compiled(boundscheck=False)
def _do_tasks(job: np.ndarray, first: int, count: int) -> None:
    a_address, b_address, c_address, rows, columns, depth, storage, add, task_columns, _, _ = job
    a = numba.carray(_pointer(a_address), (rows, depth), np.float32)
    b = numba.carray(_pointer(b_address), (columns, depth * (4 if storage == FLOAT32 else 2)), np.uint8)
    c = numba.carray(_pointer(c_address), (rows, columns), np.float32)
    for column in range(first * task_columns, min((first + count) * task_columns, columns), DOT_COLUMNS):
        for row in range(0, rows, DOT_ROWS):
            dot_block(c, a, b, storage, row, column, add != 0)


@cpu.compiled(allocates=False, boundscheck=False)
def gemv(board: np.ndarray, job: np.ndarray) -> None:
    """Post a `Job`, given as an array, and see it through. With an empty one, help others until they fall silent."""
    posted, polls = board[:_JOB_SIZE], 0
    if len(job):
        for i in range(_JOB_SIZE):
            posted[i] = job[i]
        cpu_atomics.add(board, _UNFINISHED, job[_TASKS])
        cpu_atomics.add(board, _UNCLAIMED, job[_TASKS])
    while cpu_atomics.load(board, _UNFINISHED) > 0 if len(job) else polls < cpu_atomics.MOST_POLLS:
        unclaimed = cpu_atomics.load(board, _UNCLAIMED)
        # Long runs of tasks suit prefetching, and the short ones at the end let the threads finish together.
        count = min(unclaimed // (2 * max(posted[_THREADS], 1)) + 1, unclaimed, _LONGEST_RUN)
        # A helper relies on the job only after its claim, which keeps the job from being replaced.
        if count and cpu_atomics.replace(board, _UNCLAIMED, unclaimed, unclaimed - count):
            _do_tasks(posted, posted[_TASKS] - unclaimed, count)
            cpu_atomics.add(board, _UNFINISHED, -count)
            polls = 0
        else:
            cpu_atomics.pause()
            polls += 1
