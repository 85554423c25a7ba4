"""Running a block's threads in turns. Each is a fiber: it has its own stack, and runs until it must wait for others.

The warps take turns. In its turn each runnable lane runs, and then the warp functions at which all the lanes concerned
have arrived are answered. When no thread can run, all must be at the same barrier, or have ended.
"""

import enum
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench.launch._simulator.state import (
    EVENT,
    LOG_BUDGET,
    LOOP_BUDGET,
    THREAD,
    THREADS_OFFSET,
    WARP,
    WORKER,
    Event,
    State,
    WarpCall,
)
from workbench_kernels import cpu

_SAVED_REGISTERS = 6  # as many as `switch` pushes
_WORK_PER_CALL = 1 << 20  # in turns of a thread: some milliseconds, after which Python can handle Ctrl-C
_WORK_PER_PAUSE = LOOP_BUDGET // 8
_POISON = -1
_THREAD_BYTES, _STACK_POINTER = THREAD.itemsize, WORKER.fields["stack_pointer"][1]  # type: ignore[index]
_EVENT_BYTES = EVENT.itemsize


class Outcome(enum.IntEnum):
    UNFINISHED = 0
    FINISHED = 1
    PRINT = 2
    FAILURE = 3
    STUCK = 4


@intrinsic
def _call_switch(typing_context: Any, function: Any, save_at: Any, stack_pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), generate


@intrinsic
def _store(typing_context: Any, address: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@cpu.compiled(allocates=False, boundscheck=False)
def run_blocks(workers: np.ndarray, threads: np.ndarray, shared: np.ndarray) -> int:
    """Go on with the blocks from `worker.block` to `worker.stop_block`, for a while. Gives an `Outcome`."""
    worker, arena, work = workers[0], np.int64(workers.ctypes.data), 0
    while work < _WORK_PER_CALL and worker.log <= worker.log_full:
        if worker.warp < 0:
            if worker.block >= worker.stop_block:
                return Outcome.FINISHED.value
            _start_block(worker, threads, shared)
        first = worker.warp * WARP
        stop, waiting = min(first + WARP, len(threads)), 0
        for number in range(first, stop):
            thread = threads[number]
            if thread.state <= State.PAUSED.value:
                _resume(worker, arena, thread, number)
                # A thread that ends hands its stack to the next new one, so another may have come back.
                worker.culprit = (worker.current - arena - THREADS_OFFSET) // _THREAD_BYTES
                last = threads[worker.culprit]
                work += _WORK_PER_PAUSE if last.state == State.PAUSED.value else 1
                if last.state == State.PRINTING.value:
                    last.state = State.READY.value
                    return Outcome.PRINT.value
                if last.state == State.FAILED.value:
                    return Outcome.FAILURE.value
            waiting += thread.state == State.IN_WARP_CALL.value
        if waiting:
            _answer_warp_calls(worker, threads, first, stop)
        work += WARP
        worker.warp = worker.warp + 1 if stop < len(threads) else 0
        if worker.warp == 0 and not _end_round(worker, threads):
            return Outcome.STUCK.value
    return Outcome.UNFINISHED.value


def _start_block(worker: Any, threads: np.ndarray, shared: np.ndarray) -> None:
    worker.ctaid_x, row = worker.block % worker.nctaid_x, worker.block // worker.nctaid_x
    worker.ctaid_y, worker.ctaid_z = row % worker.nctaid_y, row // worker.nctaid_y
    worker.warp = 0
    _log(worker, Event.BLOCK.value, 0, worker.block)
    for number in range(len(threads)):
        threads[number].state = State.NEW.value
    # All ones, a NaN in every float type, shows up a read of shared memory that nothing wrote.
    for byte in range(len(shared)):
        shared[byte] = 0xFF


def _log(worker: Any, kind: int, thread: int, address: int) -> None:
    """These are the first three words of an EVENT."""
    if worker.log:
        _store(worker.log, kind)
        _store(worker.log + 8, thread)
        _store(worker.log + 16, address)
        worker.log += _EVENT_BYTES


def _resume(worker: Any, arena: np.int64, thread: Any, number: int) -> None:
    if thread.state == State.NEW.value:
        _store(thread.stack_top, worker.entry)
        thread.stack_pointer = thread.stack_top - 8 * _SAVED_REGISTERS
    worker.current, worker.budget = arena + THREADS_OFFSET + number * _THREAD_BYTES, LOOP_BUDGET
    worker.log_limit = worker.log + LOG_BUDGET * _EVENT_BYTES
    _call_switch(worker.switch, arena + _STACK_POINTER, thread.stack_pointer)


def _end_round(worker: Any, threads: np.ndarray) -> bool:
    """Open the barrier or end the block, if it is time. False if the block can never go on."""
    first, is_uniform = threads[0], True
    for number in range(len(threads)):
        thread = threads[number]
        if thread.state <= State.PAUSED.value:
            return True
        is_uniform &= thread.state == first.state
    if is_uniform and first.state == State.DONE.value:
        worker.block, worker.warp = worker.block + 1, -1
        return True
    if not is_uniform or first.state != State.AT_BARRIER.value:
        return False
    votes = 0
    for number in range(len(threads)):
        thread = threads[number]
        if thread.site != first.site or thread.caller != first.caller:
            return False
        votes += thread.value
    for number in range(len(threads)):
        threads[number].state, threads[number].result = State.READY.value, votes
    _log(worker, Event.BARRIER.value, 0, 0)
    return True


def _answer_warp_calls(worker: Any, threads: np.ndarray, first: int, stop: int) -> None:
    alive, is_settled = 0, True
    for number in range(first, stop):
        alive |= (threads[number].state != State.DONE.value) << (number - first)
        is_settled &= threads[number].state > State.PAUSED.value
    for number in range(first, stop):
        leader = threads[number]
        if leader.state != State.IN_WARP_CALL.value:
            continue
        group = _lanes_with(leader, threads, first, stop)
        # As on a GPU, lanes that have ended are not waited for.
        if is_settled if leader.operation == WarpCall.ACTIVE_MASK.value else leader.mask & alive & ~group == 0:
            _answer(threads, first, stop, group)
            _log(worker, Event.WARP_CALL.value, first, group)


def _lanes_with(leader: Any, threads: np.ndarray, first: int, stop: int) -> int:
    """The lanes that wait in the same call, as a mask."""
    group = 0
    for number in range(first, stop):
        other = threads[number]
        is_same = (other.state, other.operation, other.mask) == (leader.state, leader.operation, leader.mask)
        if leader.operation == WarpCall.ACTIVE_MASK.value:
            is_same &= other.site == leader.site and other.caller == leader.caller
        group |= is_same << (number - first)
    return group


def _answer(threads: np.ndarray, first: int, stop: int, group: int) -> None:
    ballot = 0
    for lane in range(stop - first):
        ballot |= (threads[first + lane].value != 0) << lane
    for lane in range(stop - first):
        if not group >> lane & 1:
            continue
        thread = threads[first + lane]
        if thread.operation == WarpCall.SHUFFLE.value:
            thread.result = threads[first + thread.argument].value if group >> thread.argument & 1 else _POISON
        elif thread.operation == WarpCall.MATCH.value:
            thread.result = 0
            for other in range(stop - first):
                thread.result |= (threads[first + other].value == thread.value) << other & group
        else:
            thread.result = ballot & group
        thread.state, thread.mask = State.READY.value, group
