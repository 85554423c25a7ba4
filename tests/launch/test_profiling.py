import inspect
import time

import numpy as np
import pytest

from tests.launch.samples import axpy, copy, host
from workbench import launch, tensor
from workbench._runtime import recording
from workbench._runtime.executors import current


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_profile_names_each_kernel_with_its_source_and_report(xp, device, as_graph):
    x, y = xp.ones(4, np.float32), xp.zeros(4, np.float32)

    def call():
        for _ in range(3):
            axpy.launch_async(1, x, y, over=4, block=4, device=device)
        copy.launch_async(y, x, over=4, block=4, device=device)

    if as_graph:
        with launch.capture(device) as graph:
            call()
    table = launch.profile(graph.replay if as_graph else call, device=device).set_index("kernel")
    assert host(x).tolist() == [3] * 4
    assert table.launches[["axpy", "copy"]].tolist() == [3, 1]
    assert table.source["axpy"].endswith(f"samples.py:{inspect.getsourcelines(axpy._source.function)[1]}")
    assert (table.time_us > 0).all()
    assert table.share.sum() == pytest.approx(1)
    if table.report["axpy"] is not None:
        assert table.registers["axpy"] == table.report["axpy"].registers > 0


@pytest.mark.gpu
def test_a_profile_includes_libraries_and_copies():
    x = tensor.zeros((256, 256), device="cuda")
    table = launch.profile(lambda: tensor.to_numpy(tensor.gemm(x, x)))
    assert {"a library, such as cuBLAS", "the driver"} <= set(table.source)
    assert (table.time_us > 0).all()


def test_the_cpu_lists_what_a_gpu_would_run_without_running_it():
    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)

    def add_on_cpu():
        y[...] += x

    def operation():
        if current.executor.pretended_gpu:
            axpy.launch(1, x, y, over=4)
        else:
            current.executor.before_operation(operation)
            recording.run_on_host(add_on_cpu)

    with launch.capture("cpu") as graph:
        operation()
    table = launch.profile(lambda: (operation(), graph.replay()), device="cpu")
    assert y.tolist() == [2] * 4
    assert table.launches[table.note == "on the CPU"].tolist() == [2]
    last = table.iloc[-1]
    assert (last.kernel, last.launches, np.isnan(last.time_us), last.note[:7]) == ("axpy", 2, True, "not run")


@pytest.mark.parametrize("simulate", [False, True])
def test_a_dry_run_lists_launches_and_writes_only_if_asked(simulate):
    x, y = np.ones(4, np.float32), np.zeros(4, np.float32)
    with launch.dry_run("sm_86", simulate=simulate) as launches:
        assert current.executor.pretended_gpu.max_shared_bytes == 99 * 1024
        axpy.launch(2, x, y, over=4, block=2)
        with pytest.raises(launch.AliasingError):
            axpy.launch(2, y, y, over=4)
    assert current.executor.pretended_gpu is None
    (made,) = launches
    assert (made.kernel, made.grid, made.block) == (axpy, (2, 1, 1), (2, 1, 1))
    assert made.arguments[2] is y
    assert y.tolist() == [2 * simulate] * 4


def test_what_cannot_be_profiled_or_timed_is_refused():
    for function in (launch.profile, launch.measure):
        with pytest.raises(TypeError, match="must be a function"):
            function(np.zeros(3))
    with pytest.raises(ValueError, match="arch must be one of"), launch.dry_run("sm_50"):
        pass
    with pytest.raises(ValueError, match="flush_l2 needs"):
        launch.measure(list, clock="host", flush_l2=True)


@pytest.mark.parametrize("options", [{"clock": "host"}, {"flush_l2": True}])
def test_every_clock_counts_a_call_that_keeps_the_device_waiting(device, options):
    timing = launch.measure(lambda: time.sleep(0.004), repeats=1, warmup=0, device=device, **options)
    assert timing.per(2).median_s == timing.median_s / 2 > 0.001
