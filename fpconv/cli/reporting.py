"""Running a job for a command: its progress bar, its warnings, and its report."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

from fpconv.core.errors import GateError
from fpconv.report.json import print_json
from fpconv.report.progress import progress_bar
from fpconv.report.text import printable

if TYPE_CHECKING:
    from rich.text import Text


def run_and_report(
    label: str,
    job: Callable[..., Any],
    lines: Callable[[Any, int], Iterable["Text"]],
    *,
    as_json: bool,
    quiet: bool,
    data_on_stdout: bool = False,
) -> Any:
    """`job` takes `progress`. If `quiet`, a gate that fails says only why, on standard error."""
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    failure = None
    try:
        with progress_bar(label, not quiet) as progress:
            report = job(progress=progress)
    except GateError as error:
        report, failure = error.report, error
    for warning in report.warnings:
        warn(warning)
    with redirect_stdout(sys.stderr) if data_on_stdout else nullcontext():
        if as_json:
            print_json(report.to_dict())
        elif not quiet:
            from fpconv.report.columns import Page

            page = Page()
            page.show(lines(report, page.width))
        sys.stdout.flush()
    if failure:
        raise failure
    return report


def warn(warning: str) -> None:
    line = f"fpconv: warning: {printable(warning)}"
    if sys.stderr.isatty():  # a log keeps each warning on one line
        from fpconv.report.columns import folded

        line = "\n  ".join(folded(line, (os.get_terminal_size(2).columns or 80) - 2))
    print(line, file=sys.stderr)
