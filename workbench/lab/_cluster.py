"""A sweep's points on Dask workers.

A worker records its point in a temporary folder of its own and returns the files. Only the client writes to the runs
directory, once for each point, so workers need no shared disk and a point that Dask repeats is still stored once.
A file that a parameter names goes along, for the workers that have nothing at its path.
"auto" and "cuda" are resolved on the worker: to the first GPU in its CUDA_VISIBLE_DEVICES, as dask-cuda arranges.
"""

import contextlib
import pickle
import secrets
import tempfile
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import _dask
from workbench._extras import require
from workbench._files import replacing_files
from workbench.lab import _wording
from workbench.lab._recording import Recording
from workbench.lab._storage.provenance import Request
from workbench.lab._storage.record import Record
from workbench.lab._storage.writer import RunWriter
from workbench.lab.definition import underlying
from workbench_kernels import interrupts

if TYPE_CHECKING:
    from distributed import Client

_LARGEST_SENT_FILE_BYTES = 256 << 20

# On a worker: the sweeps whose client has given up. Dask itself cannot stop a task that has begun.
_abandoned: set[str] = set()


@dataclass(frozen=True)
class _Point:
    params: bytes  # pickled
    record: Record
    figures: bool
    sweep_id: str


def run_all(
    client: "Client", requests: list[Request], directory: Path, figures: bool
) -> Generator[tuple[Request, Path], None, None]:
    """Store each request's run as it comes back, and yield the request with its path."""
    if not requests:
        return
    distributed = require("distributed", "dask")
    directory.mkdir(parents=True, exist_ok=True)
    sweep_id = secrets.token_hex(8)
    # The function may bring large arrays with it, so it is one piece of the graph that every point refers to.
    function = client.submit(bytes, _pickled(requests[0].function, requests[0]), key=f"experiment-{sweep_id}")
    named = {path for request in requests for path in _files_named(request).values()}
    sent = {path: client.submit(bytes, path.read_bytes(), key=f"file-{secrets.token_hex(8)}") for path in named}
    waiting: dict[Any, Request] = {}
    batches = [requests]
    try:
        for batch in batches:
            for request in batch:
                copies = {name: sent[path] for name, path in _files_named(request).items() if path in sent}
                point = _Point(_pickled(request.params, request), request.record, figures, sweep_id)
                future = client.submit(_run_point, function, copies, point, key=f"point-{secrets.token_hex(8)}")
                waiting[future] = request
            for future in distributed.as_completed(list(waiting), loop=client.loop):
                try:
                    name, files = future.result()
                except Exception as error:  # the point kept killing its workers, or they could not load it
                    if client.status != "running":
                        raise
                    if isinstance(error, distributed.KilledWorker) and len(batch) > 1:
                        # Dask blames every point that a dying worker held, so each is tried once more, alone.
                        batches.append([waiting[future]])
                    else:
                        yield waiting[future], _store_failure(waiting[future], error, directory)
                else:
                    yield waiting[future], _store_files(name, files, directory)
                del waiting[future]
                future.release()
    finally:
        if waiting and client.status == "running":
            with contextlib.suppress(OSError):
                client.cancel(list(waiting))
                client.run(_abandon, sweep_id, on_error="ignore")


def _files_named(request: Request) -> dict[str, Path]:
    """The parameters that are files of a size to send along."""
    return {
        name: value
        for name, value in request.params.items()
        if isinstance(value, Path) and value.is_file() and value.stat().st_size <= _LARGEST_SENT_FILE_BYTES
    }


def _pickled(value: object, request: Request) -> bytes:
    return _dask.pickled(value, [underlying(request.function)], "experiment")


def _run_point(function: bytes, copies: dict[str, bytes], point: _Point) -> tuple[str, dict[str, bytes | None]]:
    """On a worker: the run's folder name, and its contents by relative path, with None for a folder."""
    own_folder = require("distributed", "dask").get_worker().local_directory  # Dask clears it after a worker dies
    with tempfile.TemporaryDirectory(prefix="workbench-", dir=own_folder) as scratch:
        request = Request(pickle.loads(function), pickle.loads(point.params), point.record)
        for name, content in copies.items():
            if not request.params[name].exists():
                copy = request.stand_ins[name] = Path(tempfile.mkdtemp(dir=scratch), request.params[name].name)
                copy.write_bytes(content)
        recording = Recording(request, Path(scratch), figures=point.figures)

        def stop_if_abandoned() -> None:
            recording.stop_requested = point.sweep_id in _abandoned

        try:
            with interrupts.stopping(lambda: point.sweep_id in _abandoned):
                folder = recording.play_point(stop_if_abandoned)
        except interrupts.Stopped:  # which Dask would take for Ctrl-C, and close the worker
            raise RuntimeError("the sweep was interrupted") from None
        return folder.name, {
            path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
            for path in sorted(folder.rglob("*"))
        }


def _abandon(sweep_id: str) -> None:
    _abandoned.add(sweep_id)


def _store_files(name: str, files: dict[str, bytes | None], directory: Path) -> Path:
    # A save looks through the folder that it is made in, and `directory` may hold 100,000 runs.
    with tempfile.TemporaryDirectory(prefix=".incoming-", dir=directory) as incoming:
        with replacing_files(Path(incoming, name)) as folder:
            for relative, content in files.items():
                if content is None:
                    (folder / relative).mkdir(parents=True, exist_ok=True)
                else:
                    (folder / relative).write_bytes(content)
        Path(incoming, name).rename(directory / name)
    return directory / name


def _store_failure(request: Request, error: Exception, directory: Path) -> Path:
    writer = RunWriter(directory, request.record)
    writer.close(status="failed", error=_wording.error_line(error), duration_s=0.0)
    return writer.path
