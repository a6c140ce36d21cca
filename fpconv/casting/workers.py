"""Writing files in this process, on an executor, or on a Dask cluster with a shared disk."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fpconv.casting.shard import ShardResult
from fpconv.casting.weights import PlannedCast, Recipe
from fpconv.containers.base import ReadOptions
from fpconv.core.errors import Error, first_line, needs_extra
from fpconv.source.model import Model
from fpconv.source.reading import read_weights
from fpconv.storage.staging import flush, remove
from fpconv.stream.runner import Advance

if TYPE_CHECKING:
    from concurrent.futures import Executor

_MOST_LOTS = 256
_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_remote = threading.local()


class ClusterError(Error):
    """The cluster failed, and not the cast."""


@dataclass(frozen=True)
class Lot:
    """Files that are written, flushed and recorded together. With no `out`, they are measured."""

    files: range
    out: Path | None = None  # the output's folder
    work: Path | None = None  # where they are written first


@dataclass(frozen=True)
class Order:
    """What a worker needs to open the model and plan its cast."""

    token: str
    source: Path
    reading: ReadOptions
    recipe: Recipe


def lots_of(planned: PlannedCast) -> list[range]:
    """A shard is a lot to itself. The many small files of a data set share the cost of a flush."""
    count = len(planned.files)
    size = -(-count // _MOST_LOTS) if sum(w.size for w in planned.writers) < count << 24 else 1
    return [range(first, min(first + size, count)) for first in range(0, count, size or 1)]


def run_lots(
    planned: PlannedCast, lots: Mapping[int, Lot], executor: Executor | None, advance: Advance
) -> Generator[tuple[int, list[ShardResult]]]:
    """Results as they come."""
    if executor is None:
        for number, lot in lots.items():
            yield number, _run_lot(planned, lot, advance)
        return
    from concurrent.futures import as_completed

    model = planned.model
    order = Order(os.urandom(8).hex(), model.path.absolute(), model.options, planned.recipe)
    futures = {}
    try:
        for number, lot in lots.items():
            futures[executor.submit(cast_remotely, order, lot)] = number
        for future in as_completed(futures):
            results = future.result()
            advance(sum(map(planned.bytes_read, lots[futures[future]].files)))
            yield futures[future], results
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


def cast_remotely(order: Order, lot: Lot) -> list[ShardResult]:
    if getattr(_remote, "token", None) != order.token:
        if not order.source.exists():
            raise ClusterError(
                f"{order.source}: a worker cannot see it; put it on a shared file system"
            )
        model = Model(str(order.source), order.source, order.reading)
        read_weights(model)
        _remote.planned, _remote.token = PlannedCast(model, order.recipe), order.token
    return _run_lot(_remote.planned, lot, None)


def _run_lot(planned: PlannedCast, lot: Lot, advance: Advance | None) -> list[ShardResult]:
    if lot.out is None or lot.work is None:
        return [planned.run(file, None, advance) for file in lot.files]
    # A worker that was given up for dead may still be writing the same files.
    private = lot.work / os.urandom(8).hex()
    paths = [planned.files[file].path for file in lot.files]
    for subfolder in {path.parent for path in paths}:
        (private / subfolder).mkdir(parents=True, exist_ok=True)
        (lot.out / subfolder).mkdir(parents=True, exist_ok=True)
    try:
        written = [private / path for path in paths]
        results = [
            planned.run(f, path, advance) for f, path in zip(lot.files, written, strict=True)
        ]
        flush(written)
        for path, ready in zip(paths, written, strict=True):
            ready.replace(lot.out / path)
    finally:
        remove(private)
    return results


@contextmanager
def connected(scheduler: str | Executor | None) -> Iterator[Executor | None]:
    if not isinstance(scheduler, str):
        yield scheduler
        return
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
