import pytest

from workbench.lab import _figures, _signals
from workbench.lab._plotter import Plotter


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    _signals.stop_background_runs()


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing is most of the cost of a small run."""
    monkeypatch.setattr(_figures, "render", lambda *arguments: b"")
    monkeypatch.setattr(Plotter, "draw", lambda *arguments, **options: None)
