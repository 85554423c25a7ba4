"""Mining for a while: the hash rate, and the winners found against the number that chance promises."""

import hashlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from workbench import _checks, lab
from workbench.device import resolve

if TYPE_CHECKING:
    from workbench.mining import Job, Miner

_STEP_S = 0.2
_SAVE_S = 2.0
_WINS_PER_S = 30  # what an automatic difficulty aims for, to the nearest power of ten
_LEAST_GPU_DIFFICULTY = 10**6  # a card that was busy while it was measured must not get an easy job
_MOST_SAVED = 100_000
_BITCOIN_HEADER_BYTES = 76


def draw(figure: Any, metrics: Any, latest_row: dict[str, Any]) -> None:
    from matplotlib.ticker import EngFormatter

    rate, wins = figure.subplots(1, 2)
    lab.plots.hash_rate(metrics, rate)
    nonces, expected = metrics["nonces"].astype(float), metrics["expected"]
    # The count is binomial.
    band = 2 * (expected * (1 - 1 / float(latest_row["difficulty"]))) ** 0.5
    wins.fill_between(nonces, (expected - band).clip(lower=0), expected + band, color="0.5", alpha=0.18, linewidth=0)
    wins.plot(nonces, expected, color="0.35", linestyle="--", linewidth=1, label="expected, ± 2 standard deviations")
    lab.plots.curve(wins, nonces, metrics["winners"], color="C1", label="found")
    lab.plots.legend(wins, loc="upper left")
    lab.plots.label(wins, "nonces searched", f"winners at difficulty {float(latest_row['difficulty']):,.10g}")
    wins.xaxis.set_major_formatter(EngFormatter())
    wins.set_ylim(bottom=0)


_LABELS = {
    "seconds": "time searching (s)",
    "hashes_per_s": "hashes per second",
    "nonces": "nonces searched",
    "winners": "winners found",
    "expected": "winners expected",
}


@lab.experiment(figure=draw, labels=_LABELS)
def mining(
    difficulty: Annotated[int | None, "nonces to a win, on average; auto suits the device"] = None,
    duration: Annotated[float, lab.Range(1, 120, step=1), "seconds"] = 10.0,
    variant: Literal["current", "legacy", "sha256d"] | object = "current",
    seed: Annotated[int, "chooses the header"] = 0,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """Search consecutive nonces for hashes below a target.

    `variant` may be a `mining.Hash` of your own. When a header's nonces run out, the search goes on with another.
    Time spent drawing does not count.
    """
    from workbench.mining import Miner

    duration = _checks.positive("duration", duration)
    jobs = _Jobs(Miner(device), variant, seed, difficulty)
    lab.status("measuring the device")
    jobs.search(0, 1)
    _, count, seconds = jobs.search(0, 1000)
    while seconds < _STEP_S / 8 and count < jobs.nonces_per_header:
        _, count, seconds = jobs.search(0, 4 * count)
    if difficulty is None:
        suitable = 10 ** max(1, round(math.log10(count / seconds / _WINS_PER_S)))
        difficulty = min(max(suitable, _LEAST_GPU_DIFFICULTY if resolve(device).is_gpu else 1), 2**jobs.bits - 1)
        jobs.difficulty = difficulty

    lines, nonces, wins, elapsed = ["nonce,hash,header\n"], 0, 0, 0.0
    while elapsed < duration:
        found, count, seconds = jobs.search(nonces, math.ceil(count * min(_STEP_S / seconds, 8)))
        nonces, wins, elapsed = nonces + count, wins + len(found), elapsed + seconds
        lines.extend(found[: _MOST_SAVED + 1 - len(lines)])
        yield {
            "seconds": elapsed,
            "hashes_per_s": count / seconds,
            "nonces": nonces,
            "winners": wins,
            "expected": nonces / difficulty,
            "difficulty": difficulty,
            "progress": min(elapsed / duration, 1),
            "table": lab.Artifact("winners.csv", lambda path: path.write_text("".join(lines)), every_s=_SAVE_S),
        }


class _Jobs:
    """The nonces of one header after another, as one long range. With no difficulty, nothing wins."""

    def __init__(self, miner: "Miner", variant: Any, seed: int, difficulty: int | None) -> None:
        self._miner, self._variant, self._seed, self.difficulty = miner, variant, seed, difficulty
        first = self._job(0)
        self.bits, self.nonces_per_header = first.bits, first.last_nonce + 1

    def search(self, first: int, count: int) -> tuple[list[str], int, float]:
        """The winners as lines of a table, how many nonces were searched before the header ran out, and the time."""
        number, start = divmod(first, self.nonces_per_header)
        job, count = self._job(number), min(count, self.nonces_per_header - start)
        started = time.perf_counter()
        winners = list(self._miner.winners(job, start, start + count - 1))
        seconds, digits = time.perf_counter() - started, math.ceil(self.bits / 4)
        return [f"{each.nonce},0x{each.hash:0{digits}x},{job.header.hex()}\n" for each in winners], count, seconds

    def _job(self, number: int) -> "Job":
        from workbench.mining import Job

        header = hashlib.sha256((f"{self._seed} {number}" if number else str(self._seed)).encode()).digest()
        if self._variant == "sha256d":
            header = header.ljust(_BITCOIN_HEADER_BYTES, b"\0")
        return Job(header, self.difficulty, self._variant, target=0 if self.difficulty is None else None)
