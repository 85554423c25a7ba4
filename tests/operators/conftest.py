import pytest


@pytest.fixture(autouse=True)
def _needs_the_cuda_provider(request):
    if request.node.get_closest_marker("gpu"):
        providers = pytest.importorskip("onnxruntime").get_available_providers()
        if "CUDAExecutionProvider" not in providers:
            pytest.skip("needs onnxruntime-gpu in place of onnxruntime")
