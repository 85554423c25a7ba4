"""Continuing a stored run from its checkpoint.

The continued run is a new one, which begins with a copy of the earlier run's rows and artefacts up to the checkpoint.
The earlier run is never changed, so an attempt that fails costs nothing.
"""

import functools
import itertools
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from workbench._files import PathLike, as_path
from workbench.lab import stored
from workbench.lab._storage import artifacts, reader, values
from workbench.lab._storage.writer import name_in_folders
from workbench.lab.definition import Artifact, Checkpoint, Experiment, Params, Row, name_of
from workbench.lab.parameters import Signature
from workbench.lab.stored import Run

Resume = bool | PathLike | Run

_RECENT_RUNS = 20


@dataclass(frozen=True)
class Continuation:
    """An earlier run, and the checkpoint of it that has been checked."""

    run: Run
    filename: str
    saved: artifacts.Saved

    @classmethod
    def of(cls, run: Run) -> "Continuation":
        if run.status == "running":
            raise ValueError(f"{run.path} is still running; stop it first")
        if (filename := checkpoint_name(run)) is None:
            raise ValueError(f"{run.path} cannot be continued, because it saved no lab.Checkpoint")
        return cls(run, filename, artifacts.verified(run.path, reader.saved_artifacts(run._record)[filename]))

    @property
    def checkpoint(self) -> Path:
        made = self.saved.top_level_names()
        return self.run.path / (made[0] if made and self.filename not in made else self.filename)

    def rows(self) -> Iterator[Row]:
        return filter(None, itertools.islice(reader.Rows(self.run.path), self.saved.rows))

    def artifacts(self) -> Iterator[Artifact]:
        """Copies of those that are no newer than the checkpoint, and last the checkpoint itself."""
        for filename, (*_, saved) in reader.saved_artifacts(self.run._record).items():
            names = [name for name in saved.top_level_names() if (self.run.path / name).exists()]
            if names and filename != self.filename and saved.rows <= self.saved.rows:
                yield Artifact(filename, functools.partial(self._copy, names))
        yield Checkpoint(self.filename, functools.partial(self._copy, self.saved.top_level_names()))

    def _copy(self, names: list[str], path: Path) -> None:
        for name in names:
            copy = shutil.copytree if (self.run.path / name).is_dir() else shutil.copyfile
            copy(self.run.path / name, path.with_name(name))


def checkpoint_name(run: Run) -> str | None:
    """The filename of the run's newest checkpoint."""
    listed = reader.saved_artifacts(run._record)
    rows = {filename: saved.rows for filename, (*_, saved) in reversed(listed.items()) if saved.is_checkpoint}
    return max(rows, key=rows.__getitem__, default=None)


def newest_with_checkpoint(experiment: Experiment, directory: Path, *, quickly: bool = False) -> Run | None:
    """With `quickly`, only the experiment's most recent folders are read, going by their names."""
    name = name_of(experiment)
    recent = sorted(directory.glob(f"*-{name_in_folders(name)}-*"))[-_RECENT_RUNS:] if quickly else None
    found, _ = stored.scan(directory, recent)
    return next((run for run in reversed(found) if run.experiment == name and checkpoint_name(run)), None)


def find(experiment: Experiment, resume: Resume, directory: Path) -> Run:
    """The run that `resume` means: a Run, its folder or that folder's name in `directory`, or True for the newest."""
    name = name_of(experiment)
    if isinstance(resume, bool):
        if (newest := newest_with_checkpoint(experiment, directory)) is None:
            raise FileNotFoundError(f"{directory} has no run of {name} with a checkpoint to continue from")
        return newest
    path = resume.path if isinstance(resume, Run) else as_path(resume, "resume")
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
    if run.status == "finished" and all(values.plain(new) == run.params.get(name) for name, new in changes.items()):
        raise ValueError(f"{run.path} has finished. To take it further, raise the parameter that sets its length")
    return restored | changes
