"""From what the user named to a path on this machine."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fpconv.containers.base import ReadOptions
from fpconv.errors import Error, InputError, UsageError, first_line
from fpconv.models.folder_files import is_index

StrPath = str | os.PathLike[str]
STREAM = "-"
HUB = "hf://"


@dataclass
class Source:
    label: str  # as the user gave it
    path: Path
    options: ReadOptions
    namesake: Path | None  # what a default output is named after, and lies beside
    warnings: list[str] = field(default_factory=list)


@contextmanager
def located(given: StrPath, options: ReadOptions, *, whole: bool = False) -> Iterator[Source]:
    """`whole`: from the hub, fetch a folder's other files as well as its weights."""
    label = os.fspath(given)
    if not label:
        raise UsageError("the source's name is empty; name a file or a folder")
    if label.startswith(HUB):
        from fpconv.models.hub import fetch

        fetched = fetch(label, whole)
        options = replace(options, only=fetched.files)
        yield Source(label, fetched.path, options, Path(fetched.name), fetched.warnings)
        return
    path = Path(label)
    if label == STREAM or path.is_fifo():
        with _spooled(label) as copy:
            yield Source(label, copy, options, None)
    elif path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{label}: not an ordinary file or a folder; name one of those")
    else:
        namesake = path.parent if is_index(path) else path
        named = namesake.name not in ("", "..")
        yield Source(label, path, options, namesake if named else namesake.resolve())


@contextmanager
def _spooled(label: str) -> Iterator[Path]:
    """A stream's length and kind must be known before anything is written, so it waits on disk."""
    name = "standard input" if label == STREAM else label
    if label == STREAM and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("nothing is piped to standard input; pipe data in, or name a file")
    with tempfile.TemporaryDirectory(prefix="fpconv-") as folder:
        copy = Path(folder, "stdin")
        try:
            with ExitStack() as stack, copy.open("wb") as out:
                stream = (
                    sys.stdin.buffer
                    if label == STREAM
                    else stack.enter_context(Path(label).open("rb"))
                )
                shutil.copyfileobj(stream, out, 1 << 20)
        except OSError as error:
            raise InputError(
                f"{name}: cannot keep it in {Path(folder).parent} ({first_line(error)}); "
                "point TMPDIR at a disk with room"
            ) from error
        try:
            yield copy
        except Error as error:
            error.args = (str(error).replace(str(copy), name),)
            raise
