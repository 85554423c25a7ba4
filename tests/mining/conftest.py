import json
from pathlib import Path

import pytest


@pytest.fixture(params=["selection", "all"])
def vectors(request):
    """Reads a file of known answers, from the selection kept here or from the full reference data."""
    folder = Path(__file__).parent / "vectors"
    if request.param == "all":
        folder = request.getfixturevalue("reference_data") / "vectors" / "mining"
    return lambda name: json.loads((folder / f"{name}.json").read_text())


@pytest.fixture(params=["current", "legacy"])
def variant(request):
    return request.param
