"""Mistakes that show only when a kernel runs: on the simulator, and on a GPU with debug=True."""

import signal
import threading
import time
from typing import Annotated

import numpy as np
import pytest
from numba import cuda

from tests.lab.samples import wait_until
from tests.launch.samples import axpy
from tests.launch.unlinted import unlinted  # noqa: F401
from workbench.launch import CompileError, Const, In, InOut, Out, Shared, SimulatorError, Strided, intrinsics, kernel

FULL = 0xFFFFFFFF


def floats(*shape):
    return np.zeros(shape, np.float32)


def test_an_index_error_names_array_index_thread_and_line_and_the_device_stays_usable(device, xp):
    @kernel
    def unguarded(x: Out[np.float32]):
        x[cuda.grid(1)] = 7

    memory = xp.zeros(256, np.float32)
    with pytest.raises(IndexError) as caught:
        unguarded.launch(memory[:100], over=100, block=101, device=device, debug=True)
    first, second = str(caught.value).splitlines()
    assert first == "unguarded: index 100 is out of bounds for x, which has 100 elements, in thread 100 of block 0"
    assert second.startswith(f'File "{__file__}", line ') and second.endswith(": x[cuda.grid(1)] = 7")
    assert not memory[100:].any()
    unguarded.launch(memory, over=256, device=device, debug=True)
    assert (memory == 7).all()


def element(rows, i):
    return rows[0, i]


@kernel(lints={"local-memory": "allow"})
def mistaken(x: InOut[np.float32], which: int, i: int):
    tile, own = cuda.shared.array(8, np.float32), cuda.local.array(3, np.float32)
    if which == 0:
        x[0, 0] = element(x, i)
    elif which == 1:
        x[i][0] = 1
    elif which == 2:
        tile[i] = 1
    elif which == 3:
        own[i] = 1
    elif which == 4:
        cuda.atomic.add(x, (1, i), 1)
    elif which == 5:
        x[0, 0] = intrinsics.load_floats(x, i, 4)[0]
    elif which == 6:
        x[5, 0] = 1
    elif which == 7:
        raise ValueError("too hot")
    elif which == 8:
        x[0, 0] = (1, 2, 3)[i]
    elif which == 9:
        x[0, 0] = x.view(np.int32)[0, i]
    cuda.syncthreads()


@pytest.mark.parametrize(
    ("which", "index", "kind", "message"),
    [
        (0, 4, IndexError, r"index 4 is out of bounds for rows, whose axis 1 has length 4.*\n.*return rows\[0, i\]"),
        (0, -5, IndexError, "index -5 is out of bounds for rows"),
        (1, 2, IndexError, "index 2 is out of bounds for x, whose axis 0 has length 2"),
        (2, 8, IndexError, "index 8 is out of bounds for tile, which has 8 elements"),
        (3, 3, IndexError, "index 3 is out of bounds for own"),
        (4, 4, IndexError, "index 4 is out of bounds for x, whose axis 1"),
        (5, 8, IndexError, "indices 8 to 11 are out of bounds for x, which has 8 elements"),
        (5, 1, IndexError, "index 1 of x is not aligned to 16 bytes"),
        (6, 0, IndexError, "index 5 is out of bounds for x"),
        (8, 3, IndexError, "tuple index out of range"),
        (9, 4, IndexError, "index 4 is out of bounds for an array"),
        (7, 0, ValueError, "too hot, in thread 0 of block 0\n.*raise ValueError"),
    ],
)
def test_every_kind_of_access_is_checked(device, which, index, kind, message):
    with pytest.raises(kind, match=message):
        mistaken.launch(floats(2, 4), which, index, grid=1, block=1, device=device, debug=True)


def test_a_wide_access_may_reach_all_the_memory_that_a_strided_array_spans(device, xp):
    @kernel
    def peek(x: Annotated[In[np.float32], Strided], i: int, out: Out[np.float32]):
        out[0] = intrinsics.load_floats(x, i, 1)[0]

    view, out = xp.arange(12, dtype=np.float32).reshape(3, 4)[::-1, :2], xp.zeros(1, np.float32)
    for index in (-8, 1):
        peek.launch(view, index, out, grid=1, block=1, device=device, debug=True)
        assert out[0] == 8 + index
    for index in (-9, 2):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
            peek.launch(view, index, out, grid=1, block=1, device=device, debug=True)


def test_a_failure_ends_the_threads_that_wait_for_it(device):
    @kernel
    def waits(x: InOut[np.float16], flag: InOut[np.int32]):
        if cuda.threadIdx.x == 32:
            x[1] += x[0]
            cuda.atomic.exch(flag, 0, 1)
        for _ in range(10**7):
            if cuda.atomic.add(flag, 0, 0):
                return
        flag[1] = 1

    flag = np.zeros(2, np.int32)
    with pytest.raises(IndexError, match="thread 32"):
        waits.launch(np.zeros(1, np.float16), flag, grid=1, block=33, device=device, debug=True)
    assert not flag[1]


def test_the_first_block_to_fail_is_the_one_reported():
    @kernel
    def shifted(x: Out[np.float32]):
        x[cuda.blockIdx.y * 1000] = 1

    with pytest.raises(IndexError, match=r"index 7000 .* thread 0 of block \(0, 7\)"):
        shifted.launch(floats(7000), grid=(50, 50), block=64, device="cpu")


def test_memory_that_nothing_wrote_is_nan():
    @kernel(lints={"local-memory": "allow"})
    def unwritten(out: Out[np.float32], dynamic: Shared[np.float32]):
        block, tile, own = cuda.blockIdx.x, cuda.shared.array(2, np.float32), cuda.local.array(2, np.float32)
        out[block, 0], out[block, 1], out[block, 2] = tile[1], dynamic[1], own[block]
        tile[1] = dynamic[1] = 0

    out = floats(2, 3)
    unwritten.launch(out, 2, grid=2, block=1, device="cpu")
    assert np.isnan(out).all()


@kernel
def diverges(x: InOut[np.float32], which: int):
    t = cuda.threadIdx.x
    if which == 0:
        if t >= 40:
            return
        cuda.syncthreads()  # after a return
    elif which == 1:
        if t < 32:
            cuda.syncthreads()  # in one branch
        else:
            x[t] = intrinsics.block_sum(x[t])
    elif which == 2:
        if t < 16:
            x[t] = cuda.shfl_sync(FULL, x[t], 0)
        cuda.syncthreads()
    else:
        cuda.syncwarp(0xFFFF)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        (0, "thread 0 waits at a barrier that thread 40 never reaches, because it has ended.*after a return"),
        (1, "thread 32 never reaches, because it waits elsewhere.*in one branch.*block_sum"),
        (2, "thread 0 waits at a warp function that thread 16 never reaches.*shfl_sync.*syncthreads"),
        (3, "mask, 0x0000ffff, leaves out the calling lane, in thread 16.*syncwarp"),
    ],
)
def test_a_barrier_that_some_threads_never_reach_is_an_error(which, message):
    with pytest.raises(RuntimeError, match=f"(?s)diverges: .*{message}"):
        diverges.launch(floats(64), which, grid=1, block=64, device="cpu")


def test_ctrl_c_ends_an_endless_kernel():
    @kernel
    def endless(counts: InOut[np.int64], stop: int):
        while counts[cuda.grid(1)] != stop:
            counts[cuda.grid(1)] += 1
            if cuda.blockIdx.x % 2:
                cuda.syncthreads()

    counts = np.zeros(4096, np.int64)
    endless.launch(counts, 1, over=counts.size, device="cpu")

    def interrupt_once_it_runs():
        wait_until(lambda: counts.max() > 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_once_it_runs).start()
    with pytest.raises(KeyboardInterrupt):
        endless.launch(counts, -1, over=counts.size, device="cpu")
    stopped = counts.copy()
    time.sleep(0.05)
    assert stopped.max() > 1 and np.array_equal(counts, stopped)
    axpy.launch(1, np.ones(4, np.float32), y := floats(4), over=4, device="cpu")
    assert y.all()


def depth(n):
    return 0 if n == 0 else depth(n - 1) % 1000 + depth(n - 1 - (n - 1))


def test_deep_recursion_is_an_error_and_no_crash():
    @kernel(lints={"dynamic-stack": "allow", "local-memory": "allow", "register-spills": "allow"})
    def recurses(n: In[np.int64], out: Out[np.int64]):
        out[0] = depth(n[0])

    recurses.launch(np.int64([100]), np.ones(1, np.int64), over=1, block=1, device="cpu")
    with pytest.raises(RuntimeError, match="stack ran out"):
        recurses.launch(np.int64([10**9]), np.ones(1, np.int64), over=1, block=1, device="cpu")


def test_a_large_local_array_works_or_is_refused():
    @kernel
    def large(x: InOut[np.float32], length: Const[int]):
        own = cuda.local.array(length, np.float32)
        own[length - 1] = cuda.threadIdx.x
        cuda.syncthreads()
        x[cuda.threadIdx.x] = own[length - 1 - int(x[-1])]

    large.launch(x := floats(1024), 100_000, grid=1, block=2, device="cpu")
    assert x[:3].tolist() == [0, 1, 0]
    with pytest.raises(RuntimeError, match="stack ran out"):
        large.launch(x, 100_000, grid=1, block=1024, device="cpu")
    with pytest.raises(CompileError, match="at most 524,288 bytes"):
        large.launch(x, 10**8, grid=1, block=1, device="cpu")


def test_an_instruction_with_no_equivalent_is_named_when_it_is_reached():
    clock = intrinsics.instruction("mov.u64 $0, %globaltimer;", "u64", volatile=True)

    @kernel
    def timed(out: Out[np.uint64], wanted: bool):
        out[0] = clock() if wanted else np.uint64(1)

    timed.launch(np.zeros(1, np.uint64), False, over=1, block=1, device="cpu")
    with pytest.raises(SimulatorError, match=r"(?s)timed uses .*globaltimer.*plain=.*out\[0\] = clock\(\)"):
        timed.launch(np.zeros(1, np.uint64), True, over=1, block=1, device="cpu")


def test_a_failed_assert_is_raised(device):
    scope = {"np": np, "In": In, "__name__": "cell"}
    exec("def positive(x: In[np.float32]):\n    assert x[0] > 0, 'not positive'", scope)  # pytest rewrites this file's
    with pytest.raises(AssertionError, match="positive: not positive, in thread 0"):
        kernel(scope["positive"]).launch(floats(1), grid=1, block=1, device=device, debug=True)
