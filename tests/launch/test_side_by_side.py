import multiprocessing
import os
import time

import numpy as np
import pytest

from workbench import launch
from workbench._runtime import recording
from workbench._runtime.executors import current
from workbench.launch._compile import side_by_side
from workbench_kernels import cpu

pytestmark = pytest.mark.skipif(side_by_side.processes() < 2, reason="needs Linux and two cores")


def adder(amount):
    def add(x: launch.InOut[np.int64]):
        x[0] = 10 * x[0] + amount

    return add


def on_cpu(loops, x):
    for loop in loops:
        current.executor.before_use(x)
        recording.run_on_host(lambda loop=loop: loop(x))
        current.executor.after_use([], [x])


def compiled_here(loop):
    return sum(loop.dispatcher.stats.cache_misses.values())


def test_copies_compile_the_later_steps_and_leave_our_arrays_alone(empty_cache):
    loops, x = [cpu.compiled(adder(amount)) for amount in (1, 2, 3)], np.zeros(1, np.int64)
    graph = launch.record(lambda: on_cpu([*loops, loops[1]], x), device="cpu")
    graph.replay()
    assert x[0] == 1232
    assert [*map(compiled_here, loops)] == [1, 0, 0]
    graph.replay()
    assert x[0] == 12321232


def test_memory_that_other_processes_share_is_written_once(empty_cache, tmp_path):
    loops, x = [cpu.compiled(adder(amount)) for amount in (1, 2, 3)], np.memmap(tmp_path / "x", np.int64, "w+", shape=1)
    launch.record(lambda: on_cpu(loops, np.asarray(x)), device="cpu").replay()
    assert x[0] == 123


def test_a_copy_that_dies_costs_only_its_job(empty_cache):
    done = multiprocessing.RawArray("i", 3)

    def finish(number):
        done[number] += 1

    jobs = [
        lambda: finish(1),
        lambda: finish(0),
        lambda: os._exit(1),
        lambda: 1 / 0,
        lambda: finish(2),
    ]
    side_by_side.compile_all(enumerate(jobs))
    assert list(done) == [1, 0, 1]


def test_this_process_takes_the_smallest_job_while_a_copy_takes_another(empty_cache):
    owners, both = multiprocessing.RawArray("i", 2), multiprocessing.Barrier(2)

    def note(number):
        both.wait(30)
        owners[number] = os.getpid()

    side_by_side.compile_all([(2, lambda: note(0)), (1, lambda: note(1))])
    assert owners[0] not in (0, os.getpid())
    assert owners[1] == os.getpid()


def test_work_that_was_started_goes_on_beside_this_process_until_it_is_awaited(empty_cache):
    done, go = multiprocessing.RawValue("i"), multiprocessing.Event()

    def job():
        done.value = go.wait(30)

    copies = side_by_side.start_all([(1, job)])
    assert not done.value
    go.set()
    copies.wait()
    assert done.value


def test_work_that_nobody_can_await_any_more_is_stopped(empty_cache):
    owners = multiprocessing.SimpleQueue()
    copies = side_by_side.start_all([(1, lambda: (owners.put(os.getpid()), time.sleep(60)))])
    owner = owners.get()
    del copies
    with pytest.raises(ProcessLookupError):
        os.kill(owner, 0)


@pytest.mark.gpu
def test_kernels_that_were_compiled_ahead_have_not_run_and_are_not_compiled_again(empty_cache, cupy):
    kernels, x = [launch.kernel(adder(amount)) for amount in (1, 2)], cupy.zeros(1, np.int64)

    def step():
        for each in kernels:
            each.launch_async(x, over=1, block=1)

    launch.compile_ahead(step)()
    step()
    launch.synchronize()
    assert x.get()[0] == 12
    assert [each.cache_info().compiles for each in kernels] == [0, 0]


@pytest.mark.gpu
def test_copies_compile_a_graphs_kernels(empty_cache, cupy):
    kernels, x = [launch.kernel(adder(amount)) for amount in (1, 2, 3)], cupy.zeros(1, np.int64)
    graph = launch.record(lambda: [each.launch_async(x, over=1, block=1) for each in (*kernels, kernels[1])])
    assert [each.cache_info().compiles for each in kernels] == [0, 0, 1]
    graph.replay().wait()
    assert x.get()[0] == 1232
