"""The public functions that work on files. Their keywords are the commands' flags.

Each imports its job late, so that a command loads only what it runs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fpconv.containers.base import ReadOptions
from fpconv.containers.registry import container_by_extension
from fpconv.errors import GateError, UsageError
from fpconv.formats import get_format
from fpconv.models.source import StrPath
from fpconv.pipeline.options import (
    CastOptions,
    Progress,
    Rules,
    Strings,
    as_tuple,
    parse_events,
)
from fpconv.pipeline.publish import check_vacant, publish, staged

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from numpy.typing import NDArray

    from fpconv.jobs.diff.report import DiffReport
    from fpconv.jobs.stats.report import StatsReport
    from fpconv.onnx.options import Sample
    from fpconv.pipeline.report import Report


Result = TypeVar("Result", "Report", "StatsReport")


def cast_file(
    src: StrPath,
    dst: StrPath | None = None,
    to: object = "bf16",
    *,
    force: bool = False,
    dry_run: bool = False,
    rule: Rules = (),
    keep: Strings = (),
    all: bool = False,
    keep_on: Strings = (),
    fail_on: Strings = (),
    from_: object = None,
    key: str | None = None,
    rounding: str = "nearest-even",
    seed: int = 0,
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    backend: str = "auto",
    threads: int | None = None,
    resume: bool = False,
    scheduler: str | Executor | None = None,
    executor: Executor | None = None,
    html: StrPath | None = None,
    inputs: Sample | Sequence[Sample] = (),
    tolerance: float = 0.01,
    verify: bool = True,
    convert_io: bool = False,
    weights_only: bool = False,
    keep_op: Strings = (),
    engine: str = "fpconv",
    progress: Progress | None = None,
) -> Report:
    """Do all that `fpconv cast SRC -o DST --to TO` does, and return the report.

    A gate that fails raises GateError, whose `report` holds the evidence. `progress` is called
    with the bytes done and the bytes in all, from any thread.
    """
    from fpconv.jobs.cast import cast
    from fpconv.jobs.request import Request
    from fpconv.onnx.options import OnnxOptions, as_samples

    if scheduler and executor:
        raise UsageError("give a scheduler or an executor, not both")
    options = CastOptions.parse(locals())
    onnx = OnnxOptions(
        convert_io, as_tuple(keep_op), weights_only, engine, as_samples(inputs), tolerance, verify
    )
    output = None if dst is None else os.fspath(dst)
    request = Request(
        options, output, force, dry_run, resume, scheduler or executor, onnx, progress
    )
    return _with_page(
        html, force, lambda: cast(src, _reading(from_, key, backend), request), src, dst
    )


def stats(
    src: StrPath,
    to: object = ("fp16", "bf16"),
    *,
    select: Strings = (),
    sort: str | None = None,
    fail_on: Strings = (),
    from_: object = None,
    key: str | None = None,
    html: StrPath | None = None,
    force: bool = False,
    backend: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> StatsReport:
    """What `src` holds, and what a cast to each format of `to` would cost. Nothing is converted."""
    from fpconv.jobs.stats.report import sort_key
    from fpconv.jobs.stats.survey import enforce, survey
    from fpconv.pipeline.run import Runner

    listed = to.split(",") if isinstance(to, str) else to if isinstance(to, list | tuple) else [to]
    targets = list(dict.fromkeys(map(get_format, listed)))
    if not targets:
        raise UsageError("no format to try; name one, such as fp16")
    for target in targets:
        CastOptions(target, backend=backend, threads=threads)  # it refuses what a cast would
    events = parse_events(fail_on)
    order = sort_key(sort, [target.name for target in targets]) if sort else None

    def job() -> StatsReport:
        runner = Runner(backend, threads, profile=True)
        report = survey(
            src,
            _reading(from_, key, backend, flat=False),
            targets,
            as_tuple(select),
            runner,
            progress,
        )
        if events and select and not report.tensors:
            raise UsageError(
                f"{report.source}: --select matches no tensor, "
                "so --fail-on would check nothing; mend the pattern"
            )
        if order:
            report.tensors.sort(key=order)
        enforce(report, events)
        return report

    return _with_page(html, force, job, src)


def diff(
    a: StrPath,
    b: StrPath,
    *,
    tolerance: float | None = None,
    from_a: object = None,
    from_b: object = None,
    key_a: str | None = None,
    key_b: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare the values of two sources. Past `tolerance`, this raises GateError."""
    from fpconv.jobs.diff.compare import compare
    from fpconv.kernels.backends import check_backend

    if tolerance is not None and not 0 <= tolerance < inf:
        raise UsageError(
            f"the tolerance {tolerance!r} is not a relative error; give a number such as 0.01"
        )
    reading = _reading(from_a, key_a, backend), _reading(from_b, key_b, backend)
    report = compare((a, b), reading, check_backend(backend), threads, progress)
    if tolerance is not None:
        report.enforce(tolerance)
    return report


def load(path: StrPath, *, from_: object = None, key: str | None = None) -> dict[str, NDArray[Any]]:
    """Every tensor of any source, by name. bfloat16 and float8 have ml_dtypes' types."""
    from fpconv.jobs.load import load

    return load(path, _reading(from_, key))


def _reading(
    from_: object, key: str | None, backend: str = "auto", *, flat: bool = True
) -> ReadOptions:
    return ReadOptions(None if from_ is None else get_format(from_), key, flat, backend=backend)


def _with_page(
    html: StrPath | None, force: bool, job: Callable[[], Result], *files: StrPath | None
) -> Result:
    """Run the job, and write its report as a page, even if a gate fails."""
    if html is None:
        return job()
    from fpconv.render.html import page_of

    path = Path(html)
    named = (Path(file).resolve() for file in files if file)
    if container_by_extension(path) or path.suffix == ".json" or path.resolve() in named:
        raise UsageError(
            f"{path}: that is a name for a model's file; give --html one like report.html"
        )
    check_vacant(path, force)
    with staged(path) as ready:
        ready.touch()  # so that a folder which cannot be written stops the job before it starts
    failure = None
    try:
        report = job()
    except GateError as error:
        report, failure = error.report, error
    with staged(path) as ready:
        ready.write_text(page_of(report), encoding="utf-8")
        publish({ready: path}, force)
    if failure:
        raise failure
    return report
