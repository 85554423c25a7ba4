import itertools
from types import SimpleNamespace

import pandas as pd
import pytest

from tests.mining.test_own_hash import mix
from workbench import lab
from workbench.experiments import hash_search, mining
from workbench.mining import Hash, Job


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
    run = lab.run(
        mining, {"difficulty": difficulty, "duration": 0.1, "device": "cpu"}, directory=tmp_path, figures=False
    )
    assert run.metrics.winners.iloc[-1] == share * run.metrics.nonces.iloc[-1]


@pytest.mark.parametrize("name", ["difficulty", "duration"])
def test_zero_is_refused(name):
    with pytest.raises(ValueError, match=name):
        next(mining(**{name: 0}))


def test_a_users_hash_goes_on_with_another_header_when_its_nonces_run_out(device, tmp_path, monkeypatch):
    # How many nonces fit in the duration would otherwise depend on the machine and its load.
    monkeypatch.setattr(hash_search, "time", SimpleNamespace(perf_counter=itertools.count(step=1 / 64).__next__))
    own = Hash(mix, nonce_bits=16)
    params = {"variant": own, "difficulty": 20_000, "duration": 5 / 64, "device": device}
    run = lab.run(mining, params, directory=tmp_path, figures=False)
    table, metrics = pd.read_csv(run.path / "winners.csv"), run.metrics
    assert metrics.nonces.iloc[-1] == 5 * 2**16 and table.header.nunique() > 1
    assert all(Job(row.header, 20_000, own).hash(row.nonce) == int(row.hash, 16) for row in table.itertuples())
    searched = (metrics.hashes_per_s * metrics.seconds.diff().fillna(metrics.seconds)).sum()
    assert searched == pytest.approx(metrics.nonces.iloc[-1])  # so the overall rate agrees with each row's
