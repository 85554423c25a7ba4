"""Continuing a stored run from its checkpoint.

The continued run is a new one, which begins with a copy of the earlier run's rows and artefacts up to the checkpoint.
The earlier run is never changed, so an attempt that fails costs nothing.
"""

import functools
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from workbench._files import PathLike, as_path
from workbench.lab import stored
from workbench.lab._storage import artifacts, values
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.record import Continued, Saved
from workbench.lab._storage.rows import RowReader
from workbench.lab.definition import Artifact, Checkpoint, Experiment, Params, Row, name_of
from workbench.lab.parameters import Signature
from workbench.lab.stored import Run

Resume = bool | PathLike | Run


class Continuation:
    """An earlier run, all of which that will be copied has been compared with its checksums."""

    def __init__(self, run: Run) -> None:
        if run.status == "running":
            raise ValueError(f"{run.path} is still running; stop it first")
        if (filename := checkpoint_name(run)) is None:
            raise ValueError(f"{run.path} cannot be continued, because it saved no lab.Checkpoint")
        self.run, self._filename = run, filename
        self.saved = self._verified(filename)
        self.checkpoint = artifacts.path_of(run.path, filename, self.saved)
        self._kept = {
            name: self._verified(name)
            for name, versions in run._record.artifacts.items()
            if name != filename and versions[-1].rows <= self.saved.rows
            if any((run.path / made).exists() for made in versions[-1].top_level_names())  # unless it was deleted
        }

    def rows(self) -> Iterator[Row]:
        return filter(None, itertools.islice(RowReader(self.run.path, self.run._record), self.saved.rows))

    def artifacts(self) -> Iterator[Artifact]:
        """Copies of those that are no newer than the checkpoint, and last the checkpoint itself."""
        for filename, saved in self._kept.items():
            yield Artifact(filename, functools.partial(self._copy, saved))
        yield Checkpoint(self._filename, functools.partial(self._copy, self.saved))

    def history(self, request: Request) -> list[Continued]:
        """The new run's `continued`: the earlier run's, and what changes now."""
        earlier, count, last = self.run._record, 0, {}
        for row in self.rows():
            count += 1
            last.update(row)
        changed = {
            name: (earlier.params.get(name), request.record.params[name])
            for name, value in request.params.items()
            if not values.is_same(earlier, name, value)
        }
        notes = [f"salvaged: {self.run.damage}"] if self.run.damage else []
        if earlier.code_digest != request.record.code_digest:
            notes.append("its function was edited" if earlier.code_digest else "begun by an earlier version")
        x_axis = dict(itertools.islice(last.items(), 1))
        return [*earlier.continued, Continued(self.run.path.name, count, x_axis, changed, notes)]

    def _verified(self, filename: str) -> Saved:
        versions = self.run._record.artifacts[filename]
        return artifacts.verified(self.run.path, versions, allow_edited_json=self.run._salvage)

    def _copy(self, saved: Saved, path: Path) -> None:
        for name in saved.top_level_names():
            copy = shutil.copytree if (self.run.path / name).is_dir() else shutil.copyfile
            copy(self.run.path / name, path.with_name(name))


def checkpoint_name(run: Run) -> str | None:
    """The filename of the run's newest checkpoint."""
    listed = reversed(run._record.artifacts.items())
    rows = {filename: saved.rows for filename, (*_, saved) in listed if saved.is_checkpoint}
    return max(rows, key=rows.__getitem__, default=None)


def find(experiment: Experiment, resume: Resume, directory: Path) -> Run:
    """The run that `resume` means: a Run, its folder or that folder's name in `directory`, or True for the newest."""
    name = name_of(experiment)
    if isinstance(resume, bool):
        if (newest := stored.newest(directory, name, checkpoint_name)) is None:
            raise FileNotFoundError(f"{directory} has no run of {name} with a checkpoint to continue from")
        resume = newest
    if isinstance(resume, Run):
        run = stored.load(resume.path, salvage=resume._salvage)
    else:
        path = as_path(resume, "resume")
        run = stored.load(directory / path if not path.exists() and (directory / path).exists() else path)
    if run.experiment != name:
        raise ValueError(f"{run.path} is a run of {run.experiment}, so {name} cannot continue it")
    return run


def params_for(run: Run, experiment: Experiment, changes: Params | None, at_hand: Params) -> dict[str, object]:
    """The run's own parameters, with the user's changes."""
    changes = Signature(experiment).check(changes)
    restored, refused = values.restore(run._record, experiment, at_hand)
    if reasons := [reason for name, reason in refused.items() if name not in changes]:
        raise ValueError(f"{run.path} cannot be continued as it is: {'; '.join(reasons)}. Pass that value again")
    if run.status == "finished" and all(values.is_same(run._record, name, new) for name, new in changes.items()):
        raise ValueError(f"{run.path} has finished. To take it further, raise the parameter that sets its length")
    return restored | changes
