import numpy as np
import pytest

from workbench.launch import AliasingError, In, Out, Shared, SimulatorError, load_ptx

pytestmark = pytest.mark.compiler

SOURCE = b"""extern "C" __global__ void reverse(char shift, const float* x, double scale, float* y) {
    extern __shared__ float tile[];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    y[threadIdx.x] = scale * tile[blockDim.x - 1 - threadIdx.x] + shift;
}"""
PARAMS = {"shift": np.int8, "x": In[np.float32], "scale": float, "y": Out[np.float32], "tile": Shared[np.float32]}
X = np.arange(4, dtype=np.float32)


@pytest.fixture(scope="module")
def ptx():
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"reverse.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_80"])[0] == 0
    text = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, text)
    return text


@pytest.mark.gpu
def test_nvrtc_ptx_runs(ptx, cupy):
    y = cupy.zeros(4, np.float32)
    load_ptx(ptx, "reverse", PARAMS).launch(1, X, 2.0, y, 4, grid=1, block=4)
    assert y.get().tolist() == [7, 5, 3, 1]


def test_it_has_the_same_report_and_checks(ptx):
    reverse = load_ptx(ptx, "reverse", PARAMS)
    assert reverse.report(1, X, 2.0, X, 4).registers > 0
    with pytest.raises(AliasingError):
        reverse.launch(1, X, 2.0, X, 4, grid=1, block=4)
    with pytest.raises(SimulatorError, match="reverse is PTX"):
        reverse.launch(1, X, 2.0, X.copy(), 4, grid=1, block=4, device="cpu")


def test_params_must_match_the_ptx(ptx):
    with pytest.raises(ValueError, match="which has: reverse"):
        load_ptx(ptx, "revers", PARAMS)
    with pytest.raises(TypeError, match="takes 4 parameters, but params lists 1"):
        load_ptx(ptx, "reverse", [np.int8])
    for wrong in (np.float32, np.int64):
        with pytest.raises(TypeError, match=r"'scale' is \.f64 in the PTX"):
            load_ptx(ptx, "reverse", PARAMS | {"scale": wrong})
