import numpy as np
import pytest

from workbench.spiking._engine.integer import layout
from workbench.spiking._engine.integer.circuit import Bounds


@pytest.fixture
def force(monkeypatch):
    """Makes small networks take the paths that otherwise only large ones do."""

    def apply(tiles=1, window=64, is_tiled=False, wide=False, guarded=False):
        def choose(circuit, trials, device):
            tiling = layout.cut(circuit, tiles, window * -(-circuit.neurons // tiles), is_tiled=is_tiled)
            return tiling._replace(word=np.int64, offset=np.uint64) if wide else tiling

        monkeypatch.setattr(layout, "choose", choose)
        if guarded:
            monkeypatch.setattr(Bounds, "safe_steps", lambda *_: 0)

    return apply
