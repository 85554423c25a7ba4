"""A fixture for test files that launch many kernels on the simulator and do not look at their lints."""

import pytest

from workbench.launch._call.launcher import Launcher


@pytest.fixture(autouse=True)
def unlinted(monkeypatch):
    """Linting compiles a kernel for a GPU as well, which takes longer than compiling it for the simulator."""
    monkeypatch.setattr(Launcher, "_lint", lambda *arguments: None)
