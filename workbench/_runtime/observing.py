"""What stands between this thread and its work: watchers, a dry run, a profile, or a recording on the CPU."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.device import Device

Watcher = Callable[[Any, Any], None]


@dataclass
class DryRun:
    """Code that could use a GPU acts as if it had this one, on NumPy arrays. Its launches are only listed."""

    device: Device
    simulate: bool  # whether they also run, on the simulator
    launches: list[Any] = field(default_factory=list)


class _ThreadState(threading.local):
    watchers: tuple[Watcher, ...] = ()
    dry_run: DryRun | None = None
    profile: Any = None  # of CPU work; it has `preview(call)` and `run(action, function)`
    uncompiled: dict[Any, Any] | None = None  # where launches that need compiling are noted, in place of being made
    recording: Any = None  # a recording.CpuRecording


this_thread = _ThreadState()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change this thread's state for a while."""
    before = {name: getattr(this_thread, name) for name in values}
    try:
        vars(this_thread).update(values)
        yield
    finally:
        vars(this_thread).update(before)


def watch(watcher: Watcher) -> contextlib.AbstractContextManager[None]:
    """Call `watcher(work, values)` for everything that this thread submits to a GPU."""
    return setting(watchers=(*this_thread.watchers, watcher))


def pretended_gpu() -> Device | None:
    """The GPU of the dry run that this thread is in, if any."""
    return None if this_thread.dry_run is None else this_thread.dry_run.device


def preview(operation: Callable[[], Any]) -> None:
    """Let a profile on the CPU list the kernels that `operation` would launch on a GPU. Otherwise does nothing."""
    if this_thread.recording is not None:
        this_thread.recording.steps.append(lambda: preview(operation))
    elif this_thread.profile is not None:
        this_thread.profile.preview(operation)
