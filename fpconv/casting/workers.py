"""Writing a folder's files in batches: here, on an executor, or on a cluster with a shared disk."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fpconv.casting.destination import Destination
from fpconv.casting.journal import ClusterError, Journal
from fpconv.casting.passes import plan_cast
from fpconv.casting.plan import Measurements, Plan, TensorFile
from fpconv.casting.publish import Stage
from fpconv.casting.write import FileResult, FileWriter
from fpconv.containers.base import ReadOptions
from fpconv.core.errors import Error, first_line, needs_extra
from fpconv.options import Options
from fpconv.source.model import Model
from fpconv.source.reading import read_weights
from fpconv.storage.transaction import flush, remove
from fpconv.stream.runner import Advance

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MOST_BATCHES = 256
_FLUSHED_AT_ONCE = 1000  # a flush of so many small files takes little longer than that of one
_SMALL_FILE = 1 << 24  # bytes
_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_worker = threading.local()


class Assignment(NamedTuple):
    """What a worker needs to open the model and arrive at the same plan."""

    token: str  # tells a worker whether the plan that it holds is this one
    source: Path
    reading: ReadOptions
    destination: Destination
    options: Options
    measured: Measurements


def write_folder(
    plan: Plan,
    stage: Stage | None,
    options: Options,
    measured: Measurements,
    finished: dict[str, list[FileResult]],
    executor: Executor | None,
    advance: Advance,
) -> list[FileResult]:
    """Write the tensor files at a stage, or only measure them, and return a result for each.

    A batch is skipped if its fingerprint is in `finished`, to which this adds, or in the journal.
    """
    journal = Journal(stage.root, stage.path) if stage else None
    batches = {_fingerprint(plan.files[batch]): batch for batch in _batch_files(plan.files)}
    todo = {}
    for key, batch in batches.items():
        if results := finished.get(key) or (journal and journal.recall(key, plan.files[batch])):
            finished[key] = results
            advance(sum(file.bytes_read for file in plan.files[batch]))
        else:
            todo[key] = batch
    folders = (journal.out, journal.work) if journal else None
    if executor:
        arrivals = _write_remotely(plan, todo, folders, options, measured, executor, advance)
    else:
        writer = FileWriter(plan, options, advance)
        arrivals = ((key, _write_batch(writer, batch, folders)) for key, batch in todo.items())
    with closing(arrivals):
        for key, results in arrivals:
            finished[key] = results
            if journal:
                journal.record(key, plan.files[todo[key]], results)
    return [result for key in batches for result in finished[key]]


def _batch_files(files: Sequence[TensorFile]) -> Iterator[slice]:
    """Group files into tasks: one for each shard, with small files batched to share a flush."""
    counts = [len(file.names) for file in files]
    total = sum(counts)
    are_small = sum(file.writer.size for file in files) < total * _SMALL_FILE
    size = max(total / _MOST_BATCHES, min(total // 16, _FLUSHED_AT_ONCE)) if are_small else 1
    first = filled = 0
    for stop, count in enumerate(counts, 1):
        filled += count
        if filled >= size or stop == len(files):
            yield slice(first, stop)
            first, filled = stop, 0


def _fingerprint(files: Sequence[TensorFile]) -> str:
    """Digest all that a new plan, for the same source and options, could change in these files."""
    digest = hashlib.sha256()
    for file in files:
        steps = [
            (s.tensor.name, s.stored.name, s.size, str(s.target), str(s.loaded_as))
            for s in file.steps
        ]
        digest.update(ascii((str(file.path), file.writer.source.metadata, steps)).encode())
    return digest.hexdigest()


def _write_batch(
    writer: FileWriter, batch: slice, folders: tuple[Path, Path] | None
) -> list[FileResult]:
    """Write files in the second of `folders`, flush them, and move them into the first."""
    files = writer.plan.files[batch]
    if not folders:
        return [writer.write(file, None) for file in files]
    # A worker that was given up for dead may still be writing the same files.
    out, private = folders[0], folders[1] / os.urandom(8).hex()
    for subfolder in {file.path.parent for file in files}:
        (private / subfolder).mkdir(parents=True, exist_ok=True)
        (out / subfolder).mkdir(parents=True, exist_ok=True)
    try:
        results = [writer.write(file, private / file.path) for file in files]
        paths = [path for file in files for path in file.paths]
        flush(f"{private}/{path}" for path in paths)
        for path in paths:
            os.replace(f"{private}/{path}", f"{out}/{path}")  # noqa: PTH105 (pathlib is slow)
    finally:
        remove(private)
    return results


def _write_remotely(
    plan: Plan,
    batches: Mapping[str, slice],
    folders: tuple[Path, Path] | None,
    options: Options,
    measured: Measurements,
    executor: Executor,
    advance: Advance,
) -> Generator[tuple[str, list[FileResult]]]:
    """Hand each batch to a worker, and yield the results as they come."""
    from concurrent.futures import as_completed

    model = plan.model
    portable = replace(options, given={}, inputs=(), executor=None, progress=None)
    assignment = Assignment(
        os.urandom(8).hex(),
        model.path.absolute(),
        model.options,
        plan.destination,
        portable,
        measured,
    )
    futures = {}
    try:
        for key, batch in batches.items():
            futures[executor.submit(run_assignment, assignment, batch, folders)] = key
        for future in as_completed(futures):
            key, results = futures[future], future.result()
            advance(sum(file.bytes_read for file in plan.files[batches[key]]))
            yield key, results
    except (Error, OSError):
        raise
    except Exception as error:
        raise ClusterError(
            f"{model.label}: the cluster failed ({first_line(error)}); "
            "check that its workers are up, with this version of fpconv"
        ) from error
    finally:
        for future in futures:
            future.cancel()


def run_assignment(
    job: Assignment, batch: slice, folders: tuple[Path, Path] | None
) -> list[FileResult]:
    """Write one batch on a worker, which plans the cast when its first batch comes."""
    if getattr(_worker, "token", None) != job.token:
        if not job.source.exists():
            raise ClusterError(
                f"{job.source}: a worker cannot see it; put it on a shared file system"
            )
        model = Model(str(job.source), job.source, job.reading)
        read_weights(model)
        plan = plan_cast(model, job.destination, job.options, job.measured)
        _worker.writer, _worker.token = FileWriter(plan, job.options), job.token
    return _write_batch(_worker.writer, batch, folders)


@contextmanager
def connect(scheduler: str) -> Iterator[Executor]:
    """Connect to a Dask scheduler, and wait until it has a worker."""
    with needs_extra("dask", "--scheduler"):
        from distributed import Client

    with ExitStack() as stack:
        try:
            client = stack.enter_context(
                Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
            )
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"{scheduler}: no Dask scheduler answers ({first_line(error)}); "
                "start one with `dask scheduler`"
            ) from error
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except OSError as error:
            raise ClusterError(
                f"{scheduler}: it has no workers; start some with `dask worker {scheduler}`"
            ) from error
        yield client.get_executor(pure=False)
