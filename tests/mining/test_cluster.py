"""One search over Dask workers has the contract of a search on one device."""

import itertools
import os
import signal
import threading

import pytest

from tests.mining.reference import winners_by_hashing
from workbench.mining import Hash, Job, Miner, SearchResult

distributed = pytest.importorskip("distributed")

OPTIONS = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
NOTEBOOK = """
import numpy as np
def scramble(x): return x ^ (x >> np.uint64(29))
def top(prepared, nonce): return scramble((prepared[0] + nonce) * np.uint64(0x9E3779B97F4A7C15))
"""


@pytest.fixture(scope="module")
def client():
    with distributed.LocalCluster(n_workers=2, **OPTIONS) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def own():
    scope = {"__name__": "__main__"}
    exec(NOTEBOOK, scope)
    return Hash(scope["top"])


def test_a_notebooks_hash_travels_and_the_lowest_winner_comes_back(client, own, device):
    miner, job = Miner(device, executor=client, batch_size=500), Job(b"header", 3000, own)
    expected = winners_by_hashing(job, 77, 20_076)
    assert miner.search(job, 77) == SearchResult("found", expected[0] - 76, expected[0], job.hash(expected[0]))
    assert [each.nonce for each in miner.winners(job, 77, 20_076)] == expected
    assert miner.search(Job(b"header", target=0, variant=own), 5, 9004) == SearchResult("exhausted", 9000)
    assert sorted(miner.stats().device) == sorted(client.nthreads())
    assert (miner.stats().nonces_evaluated > 0).all()


def test_a_built_in_hash_and_cancelling(client):
    miner, cancel = Miner("cpu", executor=client), threading.Event()
    assert miner.search(Job(bytes(32), 1000)).nonce == 705
    threading.Timer(0.3, cancel.set).start()
    assert miner.search(Job(bytes(32), 2**100), cancel=cancel).status == "cancelled"


def test_a_worker_that_dies_loses_no_nonce_and_repeats_no_winner(client, own):
    job = Job(b"header", 100, own)
    winners = Miner("cpu", executor=client, batch_size=500).winners(job, 0, 29_999)
    found = list(itertools.islice(winners, 20))
    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
    assert [each.nonce for each in (*found, *winners)] == winners_by_hashing(job, 0, 29_999)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "with the cluster"])
def test_a_search_goes_on_when_its_only_worker_is_restarted(own, how):
    job = Job(b"header", 100, own)
    with (
        distributed.LocalCluster(n_workers=1, **OPTIONS) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        winners = Miner("cpu", executor=client, batch_size=500).winners(job, 0, 29_999)
        found = list(itertools.islice(winners, 20))
        (pid,) = client.run(os.getpid).values()
        restart = threading.Timer(
            0.05, client.restart if how == "with the cluster" else lambda: os.kill(pid, signal.SIGKILL)
        )
        restart.start()
        found += winners
        restart.join()
        assert client.run(os.getpid).popitem()[1] != pid
    assert [each.nonce for each in found] == winners_by_hashing(job, 0, 29_999)
