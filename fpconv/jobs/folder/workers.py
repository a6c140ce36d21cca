"""Running shards in this process, on an executor, or on a Dask cluster with a shared disk."""

import os
import threading
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fpconv.containers.base import ReadOptions
from fpconv.errors import Error, first_line, needs_extra
from fpconv.models.model import open_model
from fpconv.pipeline.cast import PlannedCast
from fpconv.pipeline.options import CastOptions
from fpconv.pipeline.publish import flush, remove
from fpconv.pipeline.run import Advance
from fpconv.pipeline.shard import ShardResult

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 60
_remote = threading.local()


class ClusterError(Error):
    """The cluster failed, and not the cast."""


@dataclass(frozen=True)
class Delivery:
    """Where a shard goes, and the folder in which it is written first."""

    path: Path
    work: Path


@dataclass(frozen=True)
class Order:
    """All that another process needs to arrive at the same plan."""

    token: str
    source: Path
    reading: ReadOptions
    options: CastOptions
    held: Mapping[str, str]


def run_shards(
    planned: PlannedCast,
    reading: ReadOptions,
    shards: Mapping[int, Delivery | None],
    executor: Executor | None,
    advance: Advance,
) -> Generator[tuple[int, ShardResult]]:
    """Results as they come. A shard with no delivery is only measured."""
    if executor is None:
        for shard, delivery in shards.items():
            yield shard, _deliver(planned, shard, delivery, advance)
        return
    order = Order(
        os.urandom(8).hex(), planned.model.path.absolute(), reading, planned.options, planned.held
    )
    futures = {}
    try:
        for shard, delivery in shards.items():
            futures[executor.submit(cast_remotely, order, shard, delivery)] = shard
        for future in as_completed(futures):
            result = future.result()
            advance(planned.bytes_read(futures[future]))
            yield futures[future], result
    except (Error, OSError):
        raise
    except Exception as error:
        raise ClusterError(
            f"{planned.model.path}: the cluster failed ({first_line(error)}); "
            "check that its workers are up, with this version of fpconv"
        ) from error
    finally:
        for future in futures:
            future.cancel()


def cast_remotely(order: Order, shard: int, delivery: Delivery | None) -> ShardResult:
    if getattr(_remote, "token", None) != order.token:
        if not order.source.exists():
            raise ClusterError(
                f"{order.source}: a worker cannot see it; put it on a shared file system"
            )
        model = open_model(order.source, order.reading)
        _remote.planned = PlannedCast(model, order.options, None, order.held)
        _remote.token = order.token
    return _deliver(_remote.planned, shard, delivery, None)


def _deliver(
    planned: PlannedCast, shard: int, delivery: Delivery | None, advance: Advance | None
) -> ShardResult:
    if delivery is None:
        return planned.run(shard, None, advance)
    # A worker that was given up for dead may still be writing the same shard.
    private = delivery.work / os.urandom(8).hex()
    private.mkdir()
    try:
        written = private / delivery.path.name
        result = planned.run(shard, written, advance)
        flush(written)
        written.replace(delivery.path)
    finally:
        remove(private)
    return result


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
