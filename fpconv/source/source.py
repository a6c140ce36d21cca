"""Opening a source: from what the user named to a `Model`."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeGuard

from fpconv.containers.base import ReadOptions
from fpconv.core.errors import Error, GateError, InputError, UsageError, first_line
from fpconv.core.globs import Glob
from fpconv.options import Options
from fpconv.source.loaders import is_index
from fpconv.source.model import Model
from fpconv.source.reading import read_weights
from fpconv.storage.transaction import check_not_interrupted

StrPath = str | os.PathLike[str]
Source = Any  # a path, or arrays and tensors in memory
STREAM = "-"
HUB = "hf://"


@contextmanager
def open_source(
    given: Source, options: ReadOptions | None = None, *, side_files: bool = False
) -> Iterator[Model]:
    """Open a file, a folder, an index, a hub address, a stream, or arrays in memory.

    `side_files`: from the hub, fetch a folder's other files as well as its weights.
    Leaving the block raises InputError if any of the files changed in the meantime.
    """
    options = options or ReadOptions()
    with ExitStack() as stack:
        if is_path(given):
            model = stack.enter_context(_locate(os.fspath(given), options, side_files))
            read_weights(model)
        else:
            from fpconv.source.memory import model_in_memory

            model = model_in_memory(given, options)
        try:
            yield model
        except GateError:
            model.check_unchanged()
            raise
        model.check_unchanged()


@contextmanager
def open_sources(
    given: Source, options: ReadOptions, *, side_files: bool = False
) -> Iterator[list[Model]]:
    """Open one source, or a list of paths. Of several, each prefixes its tensors' names."""
    given = list(given) if isinstance(given, Iterator) else given  # such as a glob's paths
    several = isinstance(given, list | tuple) and all(map(is_path, given))
    sources = list(dict.fromkeys(map(os.fspath, given))) if several else [given]
    if not sources:
        raise UsageError("there is no source; name a file or a folder")
    with ExitStack() as stack:
        models = []
        for source in sources:
            own = (
                options if len(sources) == 1 else options._replace(prefix=f"{source.rstrip('/')}/")
            )
            models.append(stack.enter_context(open_source(source, own, side_files=side_files)))
        yield models


def is_path(given: object) -> TypeGuard[StrPath]:
    return isinstance(given, str | os.PathLike)


@contextmanager
def _locate(label: str, options: ReadOptions, side_files: bool) -> Iterator[Model]:
    if not label:
        raise UsageError("the source's name is empty; name a file or a folder")
    path = Path(label)
    if label.startswith(HUB):
        from fpconv.source.hub import fetch

        yield fetch(label, options, side_files)
    elif label == STREAM or stat.S_ISFIFO(mode := _mode_of(path)):
        with _spool(label) as copy:
            yield Model(label, copy, options)
    elif mode and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InputError(f"{label}: not an ordinary file or a folder; name one of those")
    else:
        name = path.parent if is_index(path) else path
        name = name.resolve() if name.name in ("", "..") else name
        check_not_interrupted(name)
        yield Model(label, path, options, name)


def _mode_of(path: Path) -> int:
    """Return a file's mode, or 0 if it is not there."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({first_line(error)}); check the path") from error


@contextmanager
def _spool(label: str) -> Iterator[Path]:
    """Copy a stream to disk, as its length and kind must be known before anything is written."""
    import tempfile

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


def read_options(options: Options, *, flat: bool = True) -> ReadOptions:
    """Pick out the options that decide how a source is read."""
    drop = tuple(map(Glob, options.drop))
    return ReadOptions(options.source_format, options.key, flat, backend=options.backend, drop=drop)
