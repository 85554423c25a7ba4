import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import grid

from tests.launch.samples import axpy, run_python
from workbench.device import gpu_problem
from workbench.launch import In, InOut, Out, SimulatorError, intrinsics, kernel
from workbench.launch._simulator import entry, translation


@pytest.fixture
def interpreted(monkeypatch):
    """As on a machine that the compiled simulator does not serve."""
    monkeypatch.setattr("workbench.device.simulator_problem", lambda: "the compiled simulator needs x86-64 Linux")
    entry._announce_interpreter.cache_clear()
    with pytest.warns(RuntimeWarning, match="slow simulator here, because .* needs x86-64 Linux"):
        axpy.launch(1, np.ones(1, np.float32), np.ones(1, np.float32), grid=1, block=1, device="cpu")


def test_print_keeps_the_order_of_threads_and_blocks(capsys):
    @kernel(lints={"double-precision": "allow", "local-memory": "allow"})
    def speaks(x: In[np.float32]):
        if cuda.threadIdx.x % 512 == 0:
            print("100% µ", cuda.blockIdx, cuda.threadIdx.x, x[0], x[0] > 1)

    speaks.launch(np.float32([1.5]), grid=3, block=1024, device="cpu")
    lines = [f"100% µ ({block}, 0, 0) {thread} 1.500000 True" for block in range(3) for thread in (0, 512)]
    assert capsys.readouterr().out.splitlines() == lines


def test_a_host_array_need_not_be_aligned_for_wide_accesses(device):
    @kernel
    def doubles(x: InOut[np.float32]):
        a, b, c, d = intrinsics.load_floats(x, 0, 4)
        intrinsics.store_floats(x, 0, (a + a, b + b, c + c, d + d))

    x = np.arange(6, dtype=np.float32)
    doubles.launch(x[1:5], grid=1, block=1, device=device)
    assert x.tolist() == [0, 2, 4, 6, 8, 5]


def test_compiled_code_comes_from_the_disk_until_a_line_moves(monkeypatch, tmp_path):
    def define(blank_lines):
        path = tmp_path / "cell.py"
        text = "def helper(x):\n    x[1] = 0\ndef fails(x: Out[np.float32]):\n    helper(x)\n"
        exec(compile("\n" * blank_lines + text, str(path), "exec"), scope := {"np": np, "Out": Out, "__name__": "cell"})
        with pytest.raises(IndexError, match=f"line {blank_lines + 2}"):
            kernel(scope["fails"]).launch(np.zeros(1, np.float32), over=1, device="cpu")

    define(0)
    define(5)
    entry._program.cache_clear()
    monkeypatch.delattr(translation, "translate")
    define(0)


@pytest.mark.parametrize(
    ("call", "advice"), [(lambda: cuda.to_device(np.ones(1)), "NumPy"), (cuda.synchronize, "waits")]
)
def test_numbas_own_gpu_functions_name_what_works_without_one(call, advice):
    if "no NVIDIA driver" not in str(gpu_problem()):
        pytest.skip("there is a driver")
    with pytest.raises(Exception, match=f"needs a GPU. Without one, .*{advice}"):
        call()


def test_what_needs_a_whole_gpu_is_refused_by_name():
    cooperative = kernel(cooperative=True)(axpy._source.function)
    x = np.zeros(512, np.float32)
    with pytest.raises(SimulatorError, match=r"uses cooperative=.*report"):
        cooperative.launch(1, x, x.copy(), over=x.size, device="cpu")


def test_the_slow_simulator_refuses_large_launches_and_warp_functions(interpreted):
    @kernel
    def shuffles(out: Out[np.float32]):
        out[0] = cuda.shfl_sync(-1, out[0], 0) + intrinsics.warp_sum(out[0])

    with pytest.raises(SimulatorError, match=r"uses .*cuda\.shfl_sync.*warp_sum"):
        shuffles.launch(np.zeros(1, np.float32), over=1, device="cpu")
    x = np.zeros(65_537, np.float32)
    with pytest.raises(SimulatorError, match="limit of 65,536"):
        axpy.launch(1, x, x.copy(), over=x.size, device="cpu")


def test_the_slow_simulator_reports_a_missing_bounds_check_with_its_line(interpreted):
    @kernel
    def unguarded(x: In[np.int32], y: Out[np.int32]):
        y[cuda.grid(1)] = x[0]

    with pytest.raises(IndexError, match=r"(?s)unguarded.*out of bounds.*y\[cuda.grid\(1\)\] = x\[0\]"):
        unguarded.launch(np.ones(3, np.int32), np.ones(3, np.int32), over=3, block=4, device="cpu")


WITHOUT_THE_EXTRA = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "NumbaCuda" not in type(finder).__name__]
sys.modules["numba_cuda"] = sys.modules["cupy"] = None
import numpy as np
from numba import cuda
from workbench.launch import *
from tests.launch.samples import axpy

@cuda.jit(device=True)
def position():
    return cuda.threadIdx.x

@kernel
def reverse(x: InOut[np.float32], tile: Shared[np.float32]):
    tile[position()] = x[position()]
    cuda.syncthreads()
    x[position()] = tile[tile.size - 1 - position()]

@kernel
def writes(x: In[np.float32]):
    cuda.atomic.add(x, 0, 1)

x = np.arange(4, dtype=np.float32)
reverse[1, 4](x, 4)
print(x)
for attempt in (lambda: writes[1, 1](x), lambda: axpy.report(1, x, x)):
    try:
        attempt()
    except (CompileError, ModuleNotFoundError) as error:
        print(error)
"""


def test_it_works_without_numba_cuda():
    output = run_python(WITHOUT_THE_EXTRA, WORKBENCH_DEVICE="cpu")
    assert "[3. 2. 1. 0.]" in output
    assert "writes to an In parameter" in output
    assert "pip install" in output
    assert "[compiler]" in output


@pytest.mark.parametrize("is_slow", [False, True])
def test_every_spelling_of_cuda_is_simulated(is_slow, request):
    if is_slow:
        request.getfixturevalue("interpreted")

    @kernel
    def positions(y: Out[np.int32]):
        y[grid(1)] = numba.int32(numba.cuda.threadIdx.x)

    y = np.zeros(4, np.int32)
    positions.launch(y, grid=2, block=2, device="cpu")
    assert y.tolist() == [0, 1, 0, 1]


def test_the_slow_simulator_refuses_an_overflow_that_a_gpu_would_not_have(interpreted):
    @kernel
    def add(x: In[np.uint8], y: Out[np.int64]):
        y[0] = x[0] + x[1]

    with pytest.raises(SimulatorError, match=r"add: arithmetic overflowed in the slow simulator\. If it was on x,"):
        add.launch(np.uint8([200, 200]), np.zeros(1, np.int64), grid=1, block=1, device="cpu")
