"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fpconv.report.text import printable


@contextmanager
def progress_bar(label: str, wanted: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    console.width -= 3  # a ^C that wrapped to the next line would leave the bar behind
    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(bar_width=None),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        expand=True,
        redirect_stdout=False,
    )
    columns = bar.columns
    task = bar.add_task(label, total=None)

    def update(done: int, total: int) -> None:
        bar.columns = columns
        bar.update(task, completed=done, total=total)
        bar.start()  # not before there is work to show: a download draws bars of its own

    def say(stage: str) -> None:
        """Running a model has stages, and no bytes to count."""
        bar.columns = (
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        bar.update(task, description=f"Running the model: {printable(stage)}")
        bar.start()

    vars(update)["say"] = say
    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
