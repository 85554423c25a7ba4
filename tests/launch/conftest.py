import numpy as np
import pytest


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def xp(device):
    """The array library of the device under test."""
    return np if device == "cpu" else pytest.importorskip("cupy")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
