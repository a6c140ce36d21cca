"""How a long job tells of its progress, and the bar that shows it in a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fpconv.report.text import printable


class Progress:
    """What a job reports to: bytes as it reads them, or stages as it runs a model.

    This one passes each to a caller's function, if there is one.
    """

    def __init__(
        self,
        on_bytes: Callable[[int, int], None] | None = None,
        on_stage: Callable[[str], None] | None = None,
    ) -> None:
        self._on_bytes, self._on_stage = on_bytes, on_stage

    @staticmethod
    def of(callback: Callable[[int, int], None] | None) -> "Progress":
        """Wrap the `progress(done, total)` of a job that counts bytes."""
        return callback if isinstance(callback, Progress) else Progress(on_bytes=callback)

    @staticmethod
    def of_stages(callback: "Progress | Callable[[str], None] | None") -> "Progress":
        """Wrap the `progress(words)` of a job that only runs a model."""
        return callback if isinstance(callback, Progress) else Progress(on_stage=callback)

    def __call__(self, done: int, total: int) -> None:
        """Report the bytes done and the bytes in all, from any thread."""
        if self._on_bytes:
            self._on_bytes(done, total)

    def stage(self, words: str, total: int | None = None) -> None:
        """Start a stage. With the `total` of its steps, a bar shows the time left."""
        if self._on_stage:
            self._on_stage(words)

    def advance(self, steps: int = 1) -> None:
        """Report that more steps of the current stage are done."""


class _Bar(Progress):
    """Draws on standard error, from the first report on: a download draws bars of its own."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label
        self._bar: Any = None
        self._counts_bytes = False

    def __call__(self, done: int, total: int) -> None:
        if not self._counts_bytes:
            self._start(self._label, total, counts_bytes=True)
        self._bar.update(self._task, completed=done, total=total)

    def stage(self, words: str, total: int | None = None) -> None:
        self._start(f"{self._label}: {words}", total, counts_bytes=False)

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._task, steps)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _start(self, words: str, total: int | None, *, counts_bytes: bool) -> None:
        from rich import progress
        from rich.console import Console

        self.close()
        text = progress.TextColumn("{task.description}", markup=False)
        columns: list[progress.ProgressColumn] = [progress.SpinnerColumn(), text]
        if total is not None:
            sizes = [progress.DownloadColumn(), progress.TransferSpeedColumn()] * counts_bytes
            columns = [text, progress.BarColumn(None), *sizes, progress.TimeRemainingColumn()]
        console = Console(stderr=True)
        console.width -= 3  # a ^C that wrapped to the next line would leave the bar behind
        self._bar = progress.Progress(
            *columns, console=console, transient=True, expand=bool(total), redirect_stdout=False
        )
        self._task = self._bar.add_task(printable(words), total=total)
        self._counts_bytes = counts_bytes
        self._bar.start()


@contextmanager
def progress_bar(label: str, wanted: bool = True) -> Iterator[Progress | None]:
    """Show a job's progress on standard error, if that is a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    bar = _Bar(label)
    try:
        yield bar
    finally:
        bar.close()
