"""The memory of one worker, which runs blocks one after another. Compiled kernels and the scheduler both use it.

It is one arena, aligned to its own size, so that any code finds the start from its stack pointer:

    | WORKER | THREAD × 1,024 | shared memory | a gap | a stack for each thread |
"""

import enum

import numpy as np

WARP = 32
MAX_THREADS = 1024
MAX_SHARED_BYTES = 227 * 1024  # as on sm_90
ARENA_BYTES = 1 << 28
THREADS_OFFSET, SHARED_OFFSET, STACKS_OFFSET = 1 << 10, 1 << 18, 1 << 24
LOOP_BUDGET = 1 << 14  # iterations that a thread runs before the others get a turn


class State(enum.IntEnum):
    NEW = 0
    READY = 1
    PAUSED = 2  # its budget ran out
    ACCESSED = 3  # it read or wrote shared memory, and races are being looked for
    PRINTING = 4
    FAILED = 5
    IN_WARP_CALL = 6
    AT_BARRIER = 7
    DONE = 8


class WarpCall(enum.IntEnum):
    SYNC = 0
    SHUFFLE = 1  # the value of lane `argument`
    VOTE = 2  # the lanes whose value is not zero
    MATCH = 3  # the lanes that have the same value
    ACTIVE_MASK = 4


def _words(names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


WORKER = _words(
    "current "  # the address of the running THREAD
    "stack_pointer "  # the scheduler's, while a thread runs
    "threads_end arguments budget entry switch "  # addresses, except the budget
    "ntid_x ntid_y ntid_z nctaid_x nctaid_y nctaid_z ctaid_x ctaid_y ctaid_z "  # as PTX names them
    "dynamic_shared_bytes stack_bytes "
    "block stop_block "  # by their flat numbers
    "warp "  # whose turn it is, or -1 before a block starts
    "clock barrier_clock "  # how often threads have synchronised, and when all last did
    "culprit"  # the thread that failed or is printing
)
THREAD = _words(
    "state stack_pointer stack_top "
    "stack_in_use "  # the top of the stack that it runs on, which an earlier thread may have left to it
    "tid_x tid_y tid_z laneid "
    "site caller "  # of its last call, and of the last one in the kernel's own body
    "operation mask value argument result "  # what it asks of the scheduler, and the answer
    "unused"
)
