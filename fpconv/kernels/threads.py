"""Threads that live for one job, so that forking afterwards is safe, and their buffers."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fpconv.kernels.conversion import Words
from fpconv.options import check_threads

Task = TypeVar("Task")
Result = TypeVar("Result")

# Memory and disks are saturated well before this, and each thread holds its own buffers.
_DEFAULT_LIMIT = 8
_local = threading.local()


def scratch(name: str, dtype: np.dtype[Any], count: int) -> Words:
    """Lend this thread a buffer, until it next asks for the same name.

    A reused buffer stays in the core's cache and costs no page faults.
    """
    size = count * dtype.itemsize
    buffer: Words | None = _local.__dict__.get(name)
    if buffer is None or buffer.size < size:
        padded = np.empty(size + 64, np.uint8)
        buffer = _local.__dict__[name] = padded[-padded.ctypes.data % 64 :]  # a cache line's edge
    return buffer[:size].view(dtype)


def thread_count(threads: int | None) -> int:
    """Check `threads`, or for None choose from the cores that this process may use."""
    if threads is None:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        return min(usable or 1, _DEFAULT_LIMIT)
    check_threads(threads)
    return threads


def map_on_threads(
    work: Callable[[Task], Result], tasks: Sequence[Task], threads: int | None
) -> list[Result]:
    """Run `work` on each task, and return the results in the tasks' order.

    The first error, or Ctrl-C, stops all threads and is raised.
    """
    pending = iter(range(len(tasks)))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors and (index := next(pending, None)) is not None:
                results[index] = work(tasks[index])
        except BaseException as error:
            errors.append(error)

    others = [
        threading.Thread(target=drain) for _ in range(min(thread_count(threads), len(tasks)) - 1)
    ]
    try:
        for thread in others:
            thread.start()
        drain()
    except BaseException as error:
        errors.append(error)
    for thread in others:
        while thread.is_alive():  # the caller may close files that a task still uses
            try:
                thread.join()
            except KeyboardInterrupt as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(tasks))]
