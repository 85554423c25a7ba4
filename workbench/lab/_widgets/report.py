"""What a panel says about its job, as HTML."""

from pathlib import Path

from workbench.lab import _wording, stored
from workbench.lab._recording import Recording
from workbench.lab._widgets import markup
from workbench.lab._widgets.job import Job
from workbench.lab.stored import Run


def status(job: Job, has_ended: bool) -> str:
    recording = job.recording
    facts = [_wording.duration(recording.elapsed_s)]
    if "device" in recording.place:
        facts.append(f"{recording.place['device']} ({recording.place['device_model']})")
    if has_ended:
        return markup.status_line(recording.status, facts)
    is_compiling = job.is_compiling()
    if recording.stop_requested:
        return markup.status_line("stopping", [f"when {'compiling' if is_compiling else 'this step'} ends", *facts])
    if recording.progress is not None:
        facts.insert(0, f"{recording.progress:.0%}")
    return markup.status_line("compiling" if is_compiling else "running", [*filter(None, [recording.message]), *facts])


def problems(recording: Recording) -> str:
    if recording.error:
        return markup.problem(recording.error, recording.traceback)
    if failure := recording.illustrator.error:
        reason = failure.strip().splitlines()[-1]
        return markup.problem(f"The figure failed, which does not harm the run. {reason}", failure)
    return ""


def footer(recording: Recording) -> str:
    if recording.path is None:
        return ""
    path = recording.path
    try:
        path = path.relative_to(Path.cwd())
    except (ValueError, OSError):
        path = recording.path
    return markup.element("div", "help", f"{_wording.counted(recording.rows, 'row')} stored in {path}")


def offer(run: Run) -> str:
    """What the Continue button would do."""
    which = f"the {run.status} run of {stored.started_at(run):%d %b %H:%M}"
    if run.status == "finished":
        return markup.element("div", "help", f"To take {which} further, make it longer above and press Continue.")
    return markup.element("div", "help", f"Continue takes up {which} at its checkpoint.")
