"""The engine's contract. Latencies are measured by the benchmark; here only what happens is checked."""

import _thread
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mining.reference import winners_by_hashing
from workbench.mining import Job, Miner, SearchError, SearchResult, _schedule, _workers

HEADER = bytes(range(32))
LARGEST = 2**512 - 1
HOPELESS = Job(HEADER, 2**200)


@pytest.fixture(params=[["cpu", "cpu", "cpu"], pytest.param(["cuda", "cpu"], marks=pytest.mark.gpu)], ids="+".join)
def several(request):
    return request.param


def intercept(miner, index, replacement):
    """Makes a device's batches go through `replacement(number, scan, arguments)`, where `scan()` is the real one."""
    worker, numbers = miner._workers[index], itertools.count()
    real = worker.scan

    def scan(*arguments):
        is_warm_up = arguments[0].algorithm not in worker.sizes
        return real(*arguments) if is_warm_up else replacement(next(numbers), lambda: real(*arguments), arguments)

    worker.scan = scan


def check_known(miner, case, variant):
    job = Job(case["header"], int(case["difficulty"]), variant)
    result = miner.search(job, int(case["start"], 16), int(case["end"], 16))
    assert (result.status, result.hash_count) == (case["status"], int(case["hash_count"])), case["note"]
    if result.status == "found":
        assert (result.nonce, result.hash) == (int(case["nonce"], 16), int(case["hash"], 16))
        assert result.work.hex() == case["nonce"]
    else:
        assert result.nonce is result.hash is result.work is None


@pytest.mark.parametrize("batch_size", [None, 7])
def test_known_searches(vectors, variant, device, batch_size):
    miner = Miner(device, batch_size=batch_size)
    for case in vectors(f"search_{variant}")["cases"]:
        check_known(miner, case, variant)


def test_known_searches_on_several_devices(vectors, variant, several):
    miner = Miner(several, batch_size=3)
    for case in vectors(f"search_{variant}")["cases"]:
        check_known(miner, case, variant)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_known_long_searches(vectors, device):
    miner = Miner(device)
    for case in vectors("search_current")["long"]:
        check_known(miner, case, "current")


def test_targets_at_and_near_the_hash(vectors, variant, device):
    miner, known = Miner(device), vectors(f"hash_{variant}")["compare"]
    nonce = int(known["nonce"], 16)
    for case in known["cases"]:
        job = Job(known["header"], variant=variant, target=int(case["target"], 16))
        assert (miner.search(job, nonce, nonce).status == "found") == case["wins"], case["note"]


def test_rare_carries_win_exactly_when_they_should(vectors, device):
    miner = Miner(device)
    for case in vectors("hash_current")["rare_carries"]:
        nonce, value = int(case["nonce"], 16), int(case["hash"], 16)
        assert miner.search(Job(case["header"], target=value + 1), nonce, nonce).hash == value
        assert miner.search(Job(case["header"], target=value), nonce, nonce).status == "exhausted"


@pytest.mark.parametrize("bit", range(32, 512, 32))
def test_carries_into_every_limb(variant, device, bit):
    job, start, end = Job(HEADER, 3, variant), 2**bit - 12, 2**bit + 12
    assert [each.nonce for each in Miner(device).winners(job, start, end)] == winners_by_hashing(job, start, end)


def test_more_winners_than_a_batch_can_report(device):
    found = list(Miner(device).winners(Job(HEADER, 1), 5, 5 + 2 * _workers.CAPACITY))
    assert [each.nonce for each in found] == list(range(5, 6 + 2 * _workers.CAPACITY))
    assert found[-1] == SearchResult("found", len(found), found[-1].nonce, Job(HEADER, 1).hash(found[-1].nonce))


def test_a_batch_that_overflows_is_split(device):
    miner, count = Miner(device), _workers.CAPACITY + 1
    miner.search(HOPELESS, 0, 0)
    found = miner._workers[0].candidates(Job(HEADER, 1)._prepared(), 9, count, threading.Event())
    assert [each.nonce for each in found] == list(range(9, 9 + count))


def test_winners_of_an_endless_range_come_lazily(device):
    job = Job(HEADER, 50)
    first = [each.nonce for each in itertools.islice(Miner(device).winners(job), 10)]
    assert first == winners_by_hashing(job, 0, first[-1])
    assert list(Miner(device).winners(job, 1, 0)) == []


def test_a_target_of_zero_has_no_winner(device):
    assert Miner(device).search(Job(HEADER, target=0), 0, 99) == SearchResult("exhausted", 100)


def test_an_easy_job_takes_no_full_batch(device):
    miner = Miner(device, batch_size=10**7, threads=2)
    assert miner.search(Job(HEADER, 2)).status == "found"
    assert miner.stats().nonces_evaluated[0] <= 4096


def test_an_empty_range_is_decided_before_the_signal(device):
    cancel, miner = threading.Event(), Miner(device)
    cancel.set()
    assert miner.search(HOPELESS, 5, 4, cancel) == SearchResult("exhausted", 0)
    assert miner.search(Job(HEADER, 1), 4, 5, cancel) == SearchResult("cancelled", 0)
    assert miner.stats().nonces_evaluated[0] == 0


def test_a_cancelled_search_counts_only_the_unbroken_run(several):
    miner, cancel, release = Miner(several, batch_size=10, threads=1), threading.Event(), threading.Event()
    held = []

    def hold_the_third(number, scan, arguments):
        if number == 2:
            held.append(arguments[1])
            threading.Timer(0.05, cancel.set).start()
            release.wait(30)
        return scan()

    intercept(miner, -1, hold_the_third)
    result = miner.search(HOPELESS, 1000, cancel=cancel)
    release.set()
    assert result.status == "cancelled"
    assert 1000 + result.hash_count <= held[0]
    assert result.hash_count % 10 == 0


def test_resuming_after_cancels_finds_the_same_winner(device):
    job, start, cancels = Job(HEADER, 1500), 2**64 - 100, 0
    expected = winners_by_hashing(job, start, start + 10_000)[0]
    miner, cancel = Miner(device, batch_size=20, threads=1), threading.Event()
    intercept(miner, 0, lambda number, scan, _: (number % 7 == 6 and cancel.set()) or scan())
    while (result := miner.search(job, start, cancel=cancel)).status == "cancelled":
        start, cancels = start + result.hash_count, cancels + 1
        cancel.clear()
    assert cancels
    assert result.nonce == expected


def test_cancelling_does_not_wait_for_the_compiler():
    miner, cancel, release = Miner("cpu"), threading.Event(), threading.Event()
    miner._workers[0].compile = lambda *_: (cancel.set(), release.wait(30))
    assert miner.search(HOPELESS, cancel=cancel) == SearchResult("cancelled", 0)
    release.set()


def test_ctrl_c_stops_the_search_and_says_where(device):
    miner = Miner(device, batch_size=100)
    intercept(miner, 0, lambda number, scan, _: (number == 40 and _thread.interrupt_main()) or scan())
    with pytest.raises(KeyboardInterrupt) as caught:
        miner.search(HOPELESS)
    assert "resume the search with start=" in caught.value.__notes__[0]
    for thread in threading.enumerate():
        if thread.name.startswith("miner"):
            thread.join(30)
            assert not thread.is_alive()
    assert miner.search(Job(HEADER, 1), 3).nonce == 3


def test_devices_cover_a_range_once(several):
    miner, job, seen = Miner(several, batch_size=64), Job(HEADER, 40), []
    for index in range(len(several)):
        intercept(miner, index, lambda _, scan, arguments: seen.append(arguments[1:3]) or scan())
    assert [each.nonce for each in miner.winners(job, 10, 5009)] == winners_by_hashing(job, 10, 5009)
    assert [nonce for first, count in sorted(seen) for nonce in range(first, first + count)] == list(range(10, 5010))
    stats = miner.stats()
    assert stats.nonces_evaluated.sum() == 5000
    assert (stats.nonces_evaluated > 0).all()


def test_a_slow_devices_lower_winner_beats_a_fast_ones():
    miner, job, others_done = Miner(["cpu", "cpu"], batch_size=8, threads=1), Job(HEADER, 1), threading.Event()
    intercept(miner, 0, lambda _, scan, __: others_done.wait(30) and scan())
    intercept(miner, 1, lambda number, scan, _: (number == 3 and others_done.set()) or scan())
    assert miner.search(job, 100).nonce == 100


def test_a_failed_device_is_named_and_nothing_is_skipped(several):
    miner, job, lost, found = Miner(several, batch_size=16, threads=1), Job(HEADER, 10), [], []

    def fail_the_third(number, scan, arguments):
        if number == 2:
            lost.append(arguments[1])
            raise OSError("fell off the bus")
        return scan()

    intercept(miner, 0, fail_the_third)
    with pytest.raises(SearchError, match=f"{miner.devices[0].name} failed: OSError: fell off the bus") as caught:
        for each in miner.winners(job, 7):
            found.append(each.nonce)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.device, error.resume, error.hash_count) == (miner.devices[0].name, lost[0], lost[0] - 7)
    assert f"start={error.resume}" in str(error)
    found += [each.nonce for each in miner.winners(job, error.resume, error.resume + 500)]
    assert found == winners_by_hashing(job, 7, error.resume + 500)


def test_a_device_that_cannot_start_is_named():
    miner = Miner("cpu")
    miner._workers[0].compile = lambda *_: 1 / 0
    with pytest.raises(SearchError, match=r"cpu failed: ZeroDivisionError.*start=12"):
        miner.search(HOPELESS, 12)


def test_a_device_that_hangs_is_given_up(monkeypatch):
    miner, release = Miner(["cpu", "cpu"], batch_size=8, threads=1), threading.Event()
    monkeypatch.setattr(_schedule, "PATIENCE_POLLS", 20)
    intercept(miner, 0, lambda *_: release.wait(30) and [])
    with pytest.raises(SearchError, match=r"no answer.*start=5$"):
        miner.search(HOPELESS, 5)
    release.set()


def test_a_wrong_claim_is_an_error_but_an_alarm_is_not():
    miner = Miner("cpu")
    intercept(miner, 0, lambda number, *_: [_workers.Candidate(3, 0 if number else None)])
    assert miner.search(HOPELESS, 3, 3).status == "exhausted"
    with pytest.raises(SearchError, match="wrong hash for nonce 0x3"):
        miner.search(HOPELESS, 3, 3)


def test_threads_share_a_miner(several):
    miner = Miner(several)
    jobs = [Job(bytes([i]) * 32, 300, ("current", "legacy")[i % 2]) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: miner.search(job).nonce, jobs))
    assert [[nonce] for nonce in found] == [winners_by_hashing(job, 0, n) for job, n in zip(jobs, found, strict=True)]


@pytest.mark.gpu
def test_buffers_are_reused():
    miner = Miner("cuda")
    for _ in range(5):
        miner.search(HOPELESS, 0, 0)
    assert len(miner._workers[0]._spare_buffers) == 1


def test_statistics_count_work_really_done(device):
    miner = Miner(device, batch_size=1000)
    miner.search(HOPELESS, 0, 2999)
    (row,) = miner.stats().itertuples()
    assert (row.device, row.model) == (miner.devices[0].name, miner.devices[0].model)
    assert (row.nonces_evaluated, row.batch_size) == (3000, 1000)
    assert row.hashes_per_s == pytest.approx(3000 / row.busy_s)
    assert min(row.blocks, row.threads) > 0
    assert miner.search(Job(HEADER, 1)).hash_count == 1
    assert miner.stats().nonces_evaluated[0] > 3001


def test_batches_adapt_to_the_time_they_take():
    adapted = Miner("cpu")._workers[0]._adapted
    assert adapted(1000, 1000, _workers.Worker.batch_s / 8) == 8000
    assert adapted(1000, 1000, _workers.Worker.batch_s * 2) == 500
    assert adapted(1000, 10, _workers.Worker.batch_s / 2) == 1000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Miner([]), ValueError, "at least one device"),
        (lambda: Miner(["cpu", "tpu"]), ValueError, "tpu"),
        (lambda: Miner("cpu", batch_size=0), ValueError, "batch_size must be from 1"),
        (lambda: Miner("cpu", threads=0), ValueError, "threads must be from 1"),
        (lambda: Miner("cpu").search(HEADER, 0, 1), TypeError, "job must be"),
        (lambda: Miner("cpu").search(HOPELESS, -1, 1), ValueError, "start"),
        (lambda: Miner("cpu").search(HOPELESS, 0, LARGEST + 1), ValueError, "end"),
        (lambda: Miner("cpu").search(HOPELESS, 0, 1, cancel=True), TypeError, "cancel"),
        (lambda: Miner("cpu").winners(HOPELESS, 0.5, 1), TypeError, "start"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
