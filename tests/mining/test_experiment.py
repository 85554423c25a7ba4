import pandas as pd
import pytest

from workbench import lab
from workbench.experiments import mining


def test_a_run_stores_its_figure_and_its_winners(device, tmp_path):
    run = lab.run(mining, {"duration": 0.5, "device": device}, directory=tmp_path)
    last, table = run.metrics.iloc[-1], pd.read_csv(run.path / "winners.csv")
    assert (run.status, len(table)) == ("finished", last.winners)
    assert abs(last.winners - last.expected) < 6 * last.expected**0.5 + 1
    assert table.nonce.is_monotonic_increasing
    assert all(int(text, 16) < 2**512 // int(last.difficulty) for text in table.hash)
    assert list(run.path.glob("*.png"))


@pytest.mark.parametrize(("difficulty", "share"), [(1, 1), (2**511, 0)])
def test_the_ends_of_the_difficulty_range(difficulty, share, tmp_path):
    run = lab.run(mining, {"difficulty": difficulty, "duration": 0.1, "device": "cpu"}, directory=tmp_path)
    assert run.metrics.winners.iloc[-1] == share * run.metrics.nonces.iloc[-1]


@pytest.mark.parametrize("name", ["difficulty", "duration"])
def test_zero_is_refused(name):
    with pytest.raises(ValueError, match=name):
        next(mining(**{name: 0}))
