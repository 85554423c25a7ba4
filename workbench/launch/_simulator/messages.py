"""What the simulator says: the lines that a kernel prints, and the errors for its mistakes."""

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np

import workbench_kernels
from workbench.launch._compile.failures import Failure, Site, error_for, position
from workbench.launch._simulator.scheduler import Outcome
from workbench.launch._simulator.state import WARP, State

_PRINTED: dict[str, Any] = {
    "%lld": ctypes.c_int64,
    "%llu": ctypes.c_uint64,
    "%d": ctypes.c_int32,
    "%f": ctypes.c_double,
    "%s": ctypes.c_char_p,
}


def printed(thread: Any) -> str:
    """The thread has called CUDA's vprintf, with a format and the address of its values."""
    address = int(thread["argument"])

    def field(found: re.Match[str]) -> str:
        nonlocal address
        kind = _PRINTED[found[0]]
        address += -address % ctypes.sizeof(kind)
        value = kind.from_address(address).value
        address += ctypes.sizeof(kind)
        return value.decode() if isinstance(value, bytes) else f"{value:f}" if isinstance(value, float) else str(value)

    return re.sub("|".join(_PRINTED), field, ctypes.string_at(int(thread["value"])).decode())


def error(kernel: str, outcome: Outcome, worker: Any, threads: np.ndarray) -> Exception:
    block = f"block {position([worker[f'ctaid_{axis}'] for axis in 'xyz'])}"
    if outcome is Outcome.STUCK:
        return _stuck(kernel, block, threads)
    thread = threads[worker["culprit"]]
    failure, site = Failure(thread["operation"]), _site(thread["site"])
    if failure is Failure.UNSUPPORTED:
        site = site._replace(detail=_site(thread["mask"]).detail)
    numbers = thread["mask"], thread["value"], thread["argument"]
    found = error_for(kernel, failure, site, numbers, f"{_name(thread)} of {block}")
    found.args = ("\n".join([found.args[0], *map(str, sites_of(thread)[1:])]),)
    return found


def sites_of(record: Any) -> list[Site]:
    """The record's site and, if that is in one of our helpers, the user's call."""
    site, caller = _site(record["site"]), _site(record["caller"])
    return [site, caller] if _is_ours(site) and caller.path and not _is_ours(caller) else [site]


def _site(address: int) -> Site:
    return Site.at(int(address), ctypes.string_at) if address else Site("", 0)


def _is_ours(site: Site) -> bool:
    return Path(site.path).is_relative_to(Path(workbench_kernels.__file__).parent)


def _name(thread: Any) -> str:
    return f"thread {position([thread[f'tid_{axis}'] for axis in 'xyz'])}"


def _stuck(kernel: str, block: str, threads: np.ndarray) -> Exception:
    states = threads["state"]
    if (states == State.IN_WARP_CALL).any():
        number = int(np.argmax(states == State.IN_WARP_CALL))
        waiting, lanes = threads[number], threads[number - number % WARP :][:WARP]
        others = [each for each in lanes if waiting["mask"] >> each["laneid"] & 1 and each["state"] != State.DONE]
        absent = next(
            each for each in others if any(each[key] != waiting[key] for key in ("state", "operation", "mask"))
        )
        call, rule = "a warp function", "Every lane in its mask must call it, with the same mask"
    else:
        waiting = threads[np.argmax(states == State.AT_BARRIER)]
        absent = next(each for each in threads if any(each[key] != waiting[key] for key in ("state", "site", "caller")))
        call, rule = (
            "a barrier",
            "Every thread of a block must reach each barrier, so keep it out of branches and return after it",
        )
    has_ended = absent["state"] == State.DONE
    lines = [
        f"{kernel}: in {block}, {_name(waiting)} waits at {call} that {_name(absent)} never reaches, because it "
        f"{'has ended' if has_ended else 'waits elsewhere'}. {rule}.",
        *_places(waiting),
        *([] if has_ended else _places(absent)),
    ]
    return RuntimeError("\n".join(lines))


def _places(thread: Any) -> list[str]:
    sites = dict.fromkeys(_site(thread[key]) for key in ("caller", "site"))
    return [f"{site}   ({_name(thread)})" for site in sites]
