"""`fpconv.stats`, `fpconv.diff` and `fpconv.load`, which only read. Each imports its job late."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

from fpconv.casting.options import Progress, Strings
from fpconv.core.errors import check_tolerance
from fpconv.render.with_page import reading, with_page
from fpconv.source.source import Source, StrPath, open_source, open_sources

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from fpconv.compare.report import DiffReport
    from fpconv.survey.report import StatsReport


def stats(
    src: Source,
    to: object = ("fp16", "bf16"),
    *,
    select: Strings = (),
    drop: Strings = (),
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
    """What `src` holds, and what a cast to each format of `to` would cost. Nothing is converted.

    Args:
        src: What `cast_file` takes; or an array, a tensor, a torch module or a state dict.
        to: The formats or scaled schemes to try.
        progress: Called with the bytes done and the bytes in all, from any thread.
        The other keywords are the flags of `fpconv stats`, with `from_` for `--from`.

    Raises:
        UsageError, InputError, OutputError, MissingExtraError: As `cast_file` does.
        GateError: A gate of `fail_on` failed. Its `report` holds the evidence.
    """
    from fpconv.survey.survey import StatsOptions, survey

    options = StatsOptions.parse(locals())
    how = reading(from_, key, drop, backend, flat=False)
    with open_sources(src, how, side_files=bool(options.fail_on)) as models:
        if fail_on and not options.fail_on:
            models[0].notices.append("it names no event, so --fail-on did nothing")
        if force and html is None:
            models[0].notices.append("there is no --html page to replace, so --force did nothing")
        return with_page(html, force, partial(survey, models, options), models)


def diff(
    a: Source,
    b: Source,
    *,
    tolerance: float | None = None,
    drop: Strings = (),
    from_a: object = None,
    from_b: object = None,
    key_a: str | None = None,
    key_b: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare the values of two sources. Errors are relative to `a`.

    Args:
        a, b: Each is a path or an address, or an array, a tensor, a torch module or a state dict.
        tolerance: The relative error that each tensor may have.
        The other keywords are the flags of `fpconv diff`.

    Raises:
        UsageError, InputError, MissingExtraError: As `cast_file` does.
        GateError: They differ by more than `tolerance`. Its `report` holds the evidence.
    """
    from fpconv.compare.compare import compare
    from fpconv.kernels.backends import check_backend

    check_tolerance(tolerance)
    check_backend(backend)
    gated = tolerance is not None
    with (
        open_source(a, reading(from_a, key_a, drop, backend), side_files=gated) as first,
        open_source(b, reading(from_b, key_b, drop, backend), side_files=gated) as second,
    ):
        report = compare(first, second, backend, threads, progress)
        if tolerance is not None:
            report.enforce(tolerance)
    return report


def load(path: StrPath, *, from_: object = None, key: str | None = None) -> dict[str, NDArray[Any]]:
    """Every tensor of a source, by name. bfloat16 and float8 have ml_dtypes' types.

    Args:
        path: A file, a folder or an `hf://` address.
        from_: The format of raw bytes, or of a NumPy file that cannot say.
        key: The subtree of a nested PyTorch file.

    Raises:
        UsageError, InputError, MissingExtraError: As `cast_file` does.
    """
    from fpconv.source.load import load

    with open_source(path, reading(from_, key)) as model:
        for warning in model.warnings:
            warnings.warn(f"{model.label}: {warning}", stacklevel=2)
        return load(model)
