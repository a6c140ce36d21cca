"""Output appears whole or not at all: it is staged beside its place, flushed, and renamed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fpconv.errors import OutputError, first_line


def check_vacant(destination: Path, force: bool, *, folder: bool = False) -> None:
    if not destination.parent.is_dir():
        raise OutputError(
            f"{destination}: there is no folder {destination.parent}; create it first"
        )
    if not os.path.lexists(destination):
        return
    fits = destination.is_dir() if folder else destination.is_file()
    if not (fits or destination.is_symlink()):
        wanted = "a folder" if folder else "an ordinary file"
        raise OutputError(f"{destination}: it exists, and is not {wanted}; choose another name")
    if not force:
        what = "it and all that it holds" if folder else "it"
        raise OutputError(
            f"{destination}: it exists; add --force to replace {what}, or choose another name"
        )


def check_space(destination: Path, needed: int) -> None:
    usage = shutil.disk_usage(destination.parent)
    if usage.total and usage.free < needed:  # some network file systems report no sizes at all
        raise OutputError(
            f"{destination}: it needs {needed / 1e6:,.0f} MB, and the disk has "
            f"{usage.free / 1e6:,.0f} MB free; make space, or write elsewhere with -o"
        )


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turn the system's complaints into one line about the output."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "make space" if full else "check its permissions"
        refusal = OutputError(
            f"{destination}: cannot write it ({first_line(error)}); {way_out}, or write elsewhere"
        )
        for note in getattr(error, "__notes__", ()):
            refusal.add_note(note)
        raise refusal from error


def staging_path(destination: Path, tag: str) -> Path:
    return destination.with_name(f".{destination.name[:100]}.fpconv-{tag}")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path with the destination's name, in a hidden folder beside it that is always removed."""
    staging = staging_path(destination, os.urandom(4).hex())
    with writing(destination):
        try:
            staging.mkdir()
            yield staging / destination.name
        finally:
            remove(staging)


def remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except KeyboardInterrupt:  # a second Ctrl-C
        shutil.rmtree(folder, ignore_errors=True)
        raise


def flush(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some file systems cannot
            _fsync(path, os.O_RDONLY)
    else:
        _fsync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(moves: dict[Path, Path], force: bool) -> None:
    """Move staged files or folders to their places: all of them, or none."""
    for ready, destination in moves.items():
        for path in (*ready.rglob("*"), ready):
            flush(path)
        check_vacant(destination, force, folder=ready.is_dir())
    (ready, destination), *others = moves.items()
    if others or ready.is_dir():
        _swap_in(moves)
    else:
        ready.replace(destination)
    flush(destination.parent)


def _swap_in(moves: dict[Path, Path]) -> None:
    """What is replaced waits in the staging folder, and goes back if we cannot finish."""
    renames = []
    for ready, destination in moves.items():
        if os.path.lexists(destination):
            renames.append((destination, ready.with_name(f"{ready.name[:100]}.replaced")))
        renames.append((ready, destination))
    started = []
    try:
        for old, new in renames:
            started.append((old, new))
            old.rename(new)
    except BaseException:
        for old, new in reversed(started):
            if os.path.lexists(new) and not os.path.lexists(old):
                new.rename(old)
        raise
