"""Running tasks on threads that live for one job, so that forking afterwards is safe."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from fpconv.options import check_threads

Task = TypeVar("Task")
Result = TypeVar("Result")

# Memory and disks are saturated well before this, and each thread holds its own buffers.
_DEFAULT_LIMIT = 8


def thread_count(threads: int | None) -> int:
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
    """Results in the tasks' order. The first error, or Ctrl-C, stops all threads and is raised."""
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
