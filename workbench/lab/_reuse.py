"""Which stored runs a sweep may use in place of running their points again."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.lab import stored
from workbench.lab._storage import sources
from workbench.lab._storage.provenance import Request
from workbench.lab.definition import module_of
from workbench.lab.stored import Run

# The models of device on which a point with this `device` parameter would run now; empty if that is not known.
DeviceModels = Callable[[Any], set[str | None]]

_MOST_NAMED = 5


def reusable(requests: list[Request], directory: Path, models_for: DeviceModels, *, stale: bool) -> dict[str, Run]:
    """The newest fitting run for each key that has one. Warns of every reason to doubt or pass over a run.

    With `stale`, a run of older code or from another device fits too, if there is no better one.
    """
    finished = defaultdict(list)
    for run in reversed(stored.scan(directory)[0]):
        if run.status == "finished" and stored.is_whole(run):
            finished[stored.detail(run, "key")].append(run)
    present = sources.Present()
    chosen: dict[str, Run] = {}
    passed_over: list[str] = []
    doubts: list[str] = []
    for request in (each for each in requests if each.key in finished):
        models = models_for(request.params.get("device"))
        objections = {run: _objections(run, present, models) for run in finished[request.key]}
        best = min(objections, key=lambda run: bool(objections[run]))
        if objections[best] and not stale:
            passed_over += objections[best]
        else:
            chosen[request.key] = best
            doubts += _doubts(request, best, models)
    if passed_over:
        _warn(f'running points again whose stored runs were made {_listed(passed_over)}; reuse="stale" keeps them')
    if doubts:
        _warn(f"reusing runs that were made {_listed(doubts)}; pass reuse=False to run them again")
    if unloaded := present.edited_but_not_reloaded(home=module_of(requests[0].function)):
        _warn(f"{_listed(unloaded)} changed on disk after being imported; restart Python to run the new code")
    return chosen


def _objections(run: Run, present: sources.Present, models: set[str | None]) -> list[str]:
    objections = [f"before {name} changed" for name in present.changed_since(stored.detail(run, "sources") or {})]
    if models and (model := stored.detail(run, "device_model")) not in models:
        objections.append(f"on another device ({model})")
    return objections


def _doubts(request: Request, run: Run, models: set[str | None]) -> list[str]:
    before = stored.detail(run, "inputs") or {}
    doubts = [f"before {name} changed" for name, digest in request.inputs.items() if before.get(name, digest) != digest]
    if stored.detail(run, "sources") is None:
        doubts.append("by an earlier gpu-workbench, whose kernels may have differed")
    if not models:
        doubts.append(f"on {stored.detail(run, 'device_model')}, with no worker yet to compare that with")
    return doubts


def _listed(reasons: list[str]) -> str:
    distinct = sorted(set(reasons))
    return ", ".join(distinct[:_MOST_NAMED]) + (" and more" if len(distinct) > _MOST_NAMED else "")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
