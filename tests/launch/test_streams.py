"""`slow_copy` waits before it reads and writes, so that a missing wait gives a wrong value."""

import asyncio
import gc
import signal
import threading
import weakref

import numpy as np
import pytest

from tests.launch.samples import axpy, copy, run_python
from workbench import launch
from workbench._runtime import memory, order, streams
from workbench.launch import In, Out, kernel
from workbench_kernels import ptx

now_ns = ptx.instruction("mov.u64 $0, %globaltimer;", "u64", memory=True)


@kernel
def slow_copy(source: In[np.float32], target: Out[np.float32]):
    started = now_ns()
    while now_ns() - started < 300_000_000:
        pass
    target[0] = source[0]


ONE = {"grid": 1, "block": 1}


@pytest.fixture
def lab(cupy):
    """Two streams and three arrays, holding 1, 2 and 3, with both kernels loaded and the GPU idle."""
    x, y, z = (cupy.full(1, value, np.float32) for value in (1, 2, 3))
    for each in (slow_copy, copy):
        each.bind(x, y, **ONE)
    cupy.cuda.Device().synchronize()
    yield cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True), x, y, z
    launch.synchronize()


def values(*arrays):
    launch.synchronize()
    return [float(each.get()[0]) for each in arrays]


def test_a_simulated_handle_is_complete():
    y = np.zeros(1, np.float32)
    done = axpy.launch_async(2, y + 1, y, **ONE, device="cpu")

    async def main():
        await done

    asyncio.run(main())
    assert done.ready()
    assert y[0] == 2


def test_the_slow_kernel_compiles(compiles_cleanly):
    assert "globaltimer" in compiles_cleanly(slow_copy, np.zeros(1, np.float32), np.zeros(1, np.float32)).ptx


@pytest.mark.gpu
class TestOrdering:
    def test_a_read_waits_for_a_write_through_a_view_without_blocking_the_host(self, lab):
        a, b, x, y, z = lab
        slow_copy.launch_async(x, y, **ONE, stream=a)
        assert not copy.launch_async(y[:], z, **ONE, stream=b).ready()
        assert values(z) == [1]

    def test_a_write_waits_for_a_read(self, lab):
        a, b, x, y, z = lab
        slow_copy.launch_async(x, y, **ONE, stream=a)
        copy.launch_async(z, x, **ONE, stream=b)
        assert values(x, y) == [3, 1]

    def test_a_write_waits_for_a_write(self, lab):
        a, b, x, y, z = lab
        slow_copy.launch_async(x, y, **ONE, stream=a)
        copy.launch_async(z, y, **ONE, stream=b)
        assert values(y) == [3]

    def test_reads_do_not_wait_for_each_other(self, lab):
        a, b, x, y, z = lab
        slow = slow_copy.launch_async(x, y, **ONE, stream=a)
        copy.launch(x, z, **ONE, stream=b)
        assert not slow.ready()

    def test_bound_launches_and_graphs_are_ordered(self, lab):
        a, b, x, y, z = lab
        with launch.capture() as graph:
            copy.launch(y, z, **ONE)
        slow_copy.bind(x, y, **ONE, stream=a)()
        graph.replay(b)
        assert values(z) == [1]

    def test_a_move_orders_another_librarys_work(self, lab):
        a, b, x, y, _ = lab
        slow_copy.launch_async(x, y, **ONE, stream=a)
        launch.move(x, b)
        with b:
            x.fill(7)
        b.synchronize()
        assert values(x, y) == [7, 1]

    def test_the_host_waits_for_writes_and_before_writing_for_reads(self, lab):
        a, _, x, y, _ = lab
        slow = slow_copy.launch_async(x, y, **ONE, stream=a)
        launch.synchronize(x, write=False)
        assert not slow.ready()
        launch.synchronize(x)
        assert a.done

    def test_pytorchs_stream_is_waited_for(self, lab):
        torch = pytest.importorskip("torch")
        a, _, _, y, _ = lab
        with torch.cuda.stream(torch.cuda.Stream()):
            source = torch.zeros(1, device="cuda").add_(1)
            torch.cuda._sleep(300_000_000)
            source.add_(4)
            copy.launch_async(source, y, **ONE, stream=a)
        assert values(y) == [5]

    def test_the_stream_of_a_cuda_array_interface_is_waited_for(self, lab, cupy):
        a, b, x, y, z = lab
        out = cupy.zeros(1, np.float32)
        with a:
            z[...] = y  # allocating memory or loading a kernel can wait for the whole GPU, so both come first
        cupy.cuda.Device().synchronize()
        slow_copy.launch_async(x, y, **ONE, stream=a)
        with a:
            z[...] = y  # unseen by the launcher
            foreign = type("Foreign", (), {"__cuda_array_interface__": z.__cuda_array_interface__})()
        assert not copy.launch_async(foreign, out, **ONE, stream=b).ready()
        assert values(out) == [1]

    def test_one_stream_pays_for_almost_no_events(self, lab, monkeypatch):
        _, _, x, y, _ = lab
        recorded, record = [], streams.record_event
        monkeypatch.setattr(streams, "record_event", lambda *given: recorded.append(1) or record(*given))
        for _ in range(1000):
            copy.launch_async(x, y, **ONE)
        assert len(recorded) <= 5

    def test_a_refused_launch_records_nothing(self, lab):
        a, _, x, _, _ = lab
        launch.synchronize()
        with pytest.raises(launch.AliasingError):
            copy.launch_async(x, x, **ONE, stream=a)
        assert not order._timelines

    def test_threads_on_their_own_streams_take_turns(self, lab, cupy):
        _, _, x, y, _ = lab

        def add():
            with cupy.cuda.Stream(non_blocking=True):
                for _ in range(200):
                    axpy.launch_async(1, x, y, **ONE)

        threads = [threading.Thread(target=add) for _ in range(4)]
        [each.start() for each in threads]
        [each.join() for each in threads]
        assert values(y) == [802]


@pytest.mark.gpu
class TestCompletion:
    def test_a_handle_can_be_polled_awaited_and_waited_on_twice(self, lab):
        _, _, x, y, _ = lab
        done, ticks = slow_copy.launch_async(x, y, **ONE), []

        async def main():
            asyncio.get_running_loop().call_soon(lambda: ticks.append(done.ready()))
            await done

        asyncio.run(main())
        done.wait()
        done.wait()
        assert (ticks, done.ready(), y.get()[0]) == ([False], True, 1)

    def test_a_handle_does_not_wait_for_later_launches(self, lab):
        _, _, x, y, z = lab
        first = copy.launch_async(x, y, **ONE)
        second = slow_copy.launch_async(x, z, **ONE)
        first.wait()
        assert not second.ready()

    def test_an_interrupted_wait_leaves_the_handle_usable(self, lab):
        out = np.zeros(1, np.float32)
        done = slow_copy.launch_async(lab[2], out, **ONE)
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            with pytest.raises(KeyboardInterrupt):
                done.wait()
        finally:
            signal.signal(signal.SIGALRM, previous)
        assert not done.ready()
        done.wait()
        assert out[0] == 1

    def test_arguments_live_until_the_work_ends_and_no_longer(self, lab, cupy):
        a, _, _, y, _ = lab
        source = cupy.full(1, 8, np.float32)
        alive = weakref.ref(source)
        slow_copy.launch_async(source, y, **ONE, stream=a)
        del source
        gc.collect()
        usurper = cupy.full(1, -1, np.float32)
        assert values(y, usurper) == [8, -1]
        assert alive() is None

    def test_a_dropped_handle_still_copies_back(self, lab):
        out = np.zeros(1, np.float32)
        slow_copy.launch_async(lab[2], out, **ONE)
        for thread in threading.enumerate():
            if thread.name == "workbench copy-back":
                thread.join()
        assert out[0] == 1

    def test_a_host_array_is_ordered_between_launches(self, lab):
        a, b, x, _, z = lab
        middle = np.zeros(1, np.float32)
        slow_copy.launch_async(x, middle, **ONE, stream=a)
        copy.launch_async(middle, z, **ONE, stream=b)
        assert values(z) == [1]

    def test_out_of_memory_is_survived(self, lab):
        _, _, x, y, _ = lab
        with pytest.raises(MemoryError, match=r"cuda:0 is out of memory.*still works"):
            memory.empty(2**40, np.uint8, 0)
        copy.launch(x, y, **ONE)
        assert values(y) == [1]

    def test_a_fault_names_the_launches_each_time(self):
        output = run_python(FAULT)
        assert output.count("launches in flight: trips") == output.count("restarts") == 2


FAULT = """
import cupy, numpy as np
from workbench.launch import *
from workbench_kernels import ptx
trap = ptx.instruction("trap;")

@kernel
def trips(out: Out[np.float32]):
    trap()

done = trips.launch_async(cupy.empty(1, np.float32), over=1)
for _ in range(2):
    try:
        done.wait()
    except DeviceFault as error:
        print(error)
"""
