import pytest

from workbench.lab import _figures
from workbench.lab._widgets import job


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    job._stop_all()


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing is most of the cost of a small run."""
    monkeypatch.setattr(_figures, "render", lambda *arguments: b"")
