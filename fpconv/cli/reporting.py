"""Running a job for a command: its progress bar, its warnings, and its report."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from textwrap import fill
from typing import Any

import click

from fpconv.core.errors import GateError
from fpconv.report.progress import progress_bar
from fpconv.report.terminal import terminal_text
from fpconv.report.text import print_json, printable


def run_and_report(
    label: str,
    job: Callable[..., Any],
    *,
    as_json: bool,
    quiet: bool,
    verbose: bool,
    data_on_stdout: bool = False,
    **layout: Any,
) -> Any:
    """Call `job(progress=...)` and print its report, even if a gate fails.

    `layout` goes to the report's `document()`. If `quiet`, only a failure's cause is printed.
    """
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
            document, width = report.document(**layout), shutil.get_terminal_size().columns
            colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
            # click drops the colours from anything but a terminal.
            click.echo(terminal_text(document, width, verbose=verbose, colour=colour), sys.stdout)
        sys.stdout.flush()
    if failure:
        raise failure
    return report


def warn(warning: str) -> None:
    line = f"fpconv: warning: {printable(warning)}"
    with suppress(OSError):  # a log has no width, nor has NUL, which Windows calls a terminal
        width = max(os.get_terminal_size(sys.stderr.fileno()).columns or 80, 20)
        line = fill(line, width, subsequent_indent="  ", break_on_hyphens=False)
    print(line, file=sys.stderr)
