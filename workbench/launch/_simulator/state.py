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
LOG_BUDGET = 1 << 14  # and accesses, in a watched launch


class State(enum.IntEnum):
    NEW = 0
    READY = 1
    PAUSED = 2  # its budget ran out
    PRINTING = 3
    FAILED = 4
    IN_WARP_CALL = 5
    AT_BARRIER = 6
    DONE = 7


class Event(enum.IntEnum):
    """What the log of a watched launch holds. The first four are a kernel's `Access`."""

    READ = 0
    WRITE = 1
    ATOMIC = 2
    ATOMIC_SUM = 3
    UPDATE = 4  # a WRITE that the search finds to follow the thread's read of the same element
    SIGNAL = 5  # or to follow its fence, as when a lock is released
    FENCE = 6
    BLOCK = 7  # block number `address` starts
    BARRIER = 8
    WARP_CALL = 9  # of the lanes in the mask `address`, in the warp that begins with `thread`


class WarpCall(enum.IntEnum):
    SYNC = 0
    SHUFFLE = 1  # the value of lane `argument`
    VOTE = 2  # the lanes whose value is not zero
    MATCH = 3  # the lanes that have the same value
    ACTIVE_MASK = 4


def words(names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


WORKER = words(
    "current "  # the address of the running THREAD
    "stack_pointer "  # the scheduler's, while a thread runs
    "threads_end arguments budget entry switch "  # addresses, except the budget
    "ntid_x ntid_y ntid_z nctaid_x nctaid_y nctaid_z ctaid_x ctaid_y ctaid_z "  # as PTX names them
    "dynamic_shared_bytes stack_bytes "
    "block stop_block "  # by their flat numbers
    "warp "  # whose turn it is, or -1 before a block starts
    "log "  # the address of the next EVENT, or 0 if races are not looked for
    "log_limit log_full "  # the addresses at which a thread's turn ends, and at which it is time for a search
    "culprit"  # the thread that failed or is printing
)
THREAD = words(
    "state stack_pointer stack_top "
    "stack_in_use "  # the top of the stack that it runs on, which an earlier thread may have left to it
    "tid_x tid_y tid_z laneid "
    "site caller "  # of its last call, and of the last one in the kernel's own body
    "operation mask value argument result "  # what it asks of the scheduler, and the answer
    "unused"
)
EVENT = words("kind thread address size site caller low high")  # the last two are the first 16 bytes that were stored
