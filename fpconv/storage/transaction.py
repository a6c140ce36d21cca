"""Publishing outputs: each appears whole or not at all, and replaces only what it was told to.

An output grows in a hidden staging folder, and is then moved into its place:

    lock         held while a cast works here
    new/NAME     the output so far
    old/NAME     what it replaces, between the first move and the last
    moves.json   there only for that long, so that a killed cast can be undone

A model's folder is never replaced whole, as it may hold files that are not ours. Its old weights
go out before any new ones come in, so a loader finds the old model, the new one, or files missing.
"""

# A data set has so many files that pathlib would take longer than moving them does.
# ruff: noqa: PTH104, PTH112, PTH114, PTH118

import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Protocol
from zlib import crc32

from fpconv.core.errors import InputError, OutputError, first_line

MOVES_VERSION = 1
_FLUSHED_APART = 16  # files; each flush waits for the disk, so more than these share one
_WINDOWS = os.name == "nt"


class Input(Protocol):
    """A source of the job, whose files no output may replace unless it is meant to."""

    @property
    def label(self) -> str: ...

    @property
    def files(self) -> Iterable[Path | str]: ...

    def check_unchanged(self) -> None: ...


class ReplacedInput(Input, Protocol):
    """The source of a cast in place."""

    def stop_watching(self) -> None: ...

    def leaves_out(self, path: Path) -> bool: ...


@dataclass(eq=False)
class Place:
    """Where one output goes, and what is known of it beforehand."""

    path: Path
    files: list[Path]  # those that it writes where something may be: `path`, or in or beside it
    is_folder: bool = False
    size: int = 0
    stale: list[Path] = field(default_factory=list)  # parts of the old output that have no heir
    source: ReplacedInput | None = None  # that it is meant to replace: a cast in place
    adds: bool = False  # it only adds files to a folder, which takes no --force
    refusal: str | None = None  # why not even --force may write there


class Staging:
    """The staging folder of outputs that lie side by side. An existing folder holds its own."""

    def __init__(self, places: Sequence[Path]) -> None:
        first = places[0]
        names = os.fsencode("/".join(place.name for place in places))
        tag = first.name if len(names) < 200 and len(places) == 1 else f"{crc32(names):08x}"
        inside = len(places) == 1 and os.path.isdir(first) and not first.is_symlink()
        self.label, self.base = first, first.parent
        self.root = (first if inside else first.parent) / f".{tag}.fpconv-partial"
        self.new, self.old = self.root / "new", self.root / "old"
        self.moves = self.root / "moves.json"

    @contextmanager
    def locked(self, mode: int = 0o777) -> Iterator[None]:
        """Hold the lock, which the system drops when its holder dies, however it dies."""
        if self.root.is_symlink():
            self.root.unlink()
        self.root.mkdir(mode, exist_ok=True)
        lock = self.root / "lock"
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(lock.open("ab")).fileno()
                is_ours = _lock(descriptor) and os.path.samestat(os.fstat(descriptor), lock.stat())
            except FileNotFoundError:  # the holder before us removed it just now
                is_ours = False
            if not is_ours:
                raise OutputError(f"{self.label}: another cast is writing it; wait for that one")
            try:
                self.undo()
                yield
            finally:
                with suppress(OSError):
                    if list(self.root.iterdir()) == [lock]:
                        if sys.platform == "win32":
                            stack.close()  # an open file cannot be removed there
                        lock.unlink()
                        self.root.rmdir()

    def clear(self) -> None:
        """Empty the staging folder, unless old files still wait here to be put back."""
        if not self.moves.exists():
            # The stamp goes first, as it vouches for the rest.
            for path in sorted(self.root.iterdir(), key=Path.is_dir):
                if path.name != "lock":
                    remove(path)

    def move_in(self, added: Sequence[str], removed: Sequence[str]) -> None:
        """Make all of the moves, or none. Paths are relative to the outputs' folder."""
        if (
            len(added) == 1
            and set(removed) <= set(added)
            and not (removed and (self.new / added[0]).is_dir())
        ):
            _allow_removal(self.base / added[0])
            (self.new / added[0]).replace(self.base / added[0])
            return
        new, base = f"{self.new}/", f"{self.base}/"
        record = {
            "version": MOVES_VERSION,
            "added": {name: os.lstat(new + name).st_ino for name in added},
            "removed": removed,
        }
        draft = self.moves.with_suffix(".draft")
        draft.write_text(json.dumps(record))
        flush([draft])
        draft.replace(self.moves)
        try:
            for folder in set(map(os.path.dirname, removed)):
                (self.old / folder).mkdir(parents=True, exist_ok=True)
            for name in sorted(removed, key=_is_entry, reverse=True):
                os.rename(base + name, f"{self.old}/{name}")
            for name in sorted(added, key=_is_entry):
                os.rename(new + name, base + name)
            flush(self.base / folder for folder in set(map(os.path.dirname, (*added, *removed))))
            self.moves.unlink()
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """Put back what an unfinished `move_in` moved."""
        if not self.moves.exists():
            return
        stuck = OutputError(
            f"{self.label}: a cast was stopped while replacing it, and the old files cannot be put "
            f"back; take them from {self.old}, then delete {self.root}"
        )
        try:
            record = json.loads(self.moves.read_bytes())
            paths = map(Path, (*record["added"], *record["removed"]))
            if record["version"] != MOVES_VERSION or any(
                p.anchor or ".." in p.parts for p in paths
            ):
                raise stuck
            for name, inode in record["added"].items():
                with suppress(FileNotFoundError):
                    if (self.base / name).lstat().st_ino == inode:
                        (self.base / name).rename(self.new / name)
            for name in record["removed"]:
                if os.path.lexists(self.old / name):
                    if os.path.lexists(self.base / name):
                        raise stuck
                    (self.old / name).rename(self.base / name)
            self.moves.unlink()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise stuck from error


class Readers:
    """Which sources read which files. One serves all of a job's transactions."""

    def __init__(self, sources: Sequence[Input]) -> None:
        self._sources = sources
        self._real = cache(os.path.realpath)

    @cached_property
    def _by_name(self) -> dict[str, list[Input]]:
        readers: dict[str, list[Input]] = {}
        for source in self._sources:
            for file in source.files:
                target = [os.path.realpath(file)] if os.path.islink(file) else []
                for name in (self._locate(file), *target):
                    readers.setdefault(name, []).append(source)
        return readers

    def of(self, path: Path) -> list[Input]:
        """List the sources that read a file, by its own name or through a link."""
        return self._by_name.get(self._locate(path), [])

    def _locate(self, path: Path | str) -> str:
        """Resolve links to a file's folder, but not a link that the file itself is."""
        folder, name = os.path.split(path)
        return os.path.join(self._real(folder), name)


class Output:
    """An open `transaction`. Write each place's output at `staged(place)`, then `publish`."""

    def __init__(
        self, staging: Staging, sources: Sequence[Input], others: Readers | None, force: bool
    ) -> None:
        self.staging, self.sources, self.force = staging, sources, force
        self._readers = [Readers(sources), *filter(None, [others])]
        self.keep = False  # leave the staging folder, for --resume

    def staged(self, place: Place) -> Path:
        return (self.staging.new / place.path.name).absolute()

    def check_space(self, needed: int) -> None:
        usage = shutil.disk_usage(self.staging.root)
        if usage.total and usage.free < needed:  # some network file systems report no sizes
            raise OutputError(
                f"{self.staging.label}: it needs {needed / 1e6:,.0f} MB, and the disk has "
                f"{usage.free / 1e6:,.0f} MB free; make space, or write elsewhere with -o"
            )

    def check(self, places: Sequence[Place]) -> None:
        """Refuse, before the work starts, any output that could not be published."""
        for place in places:
            self._check_place(place)
            self._check_replaced(place, [*place.files, *place.stale])

    def _check_place(self, place: Place) -> None:
        path = place.path
        if not os.path.lexists(path):
            return
        if not (path.is_symlink() or (path.is_dir() if place.is_folder else path.is_file())):
            wanted = "a folder" if place.is_folder else "an ordinary file"
            raise OutputError(f"{path}: it exists, and is not {wanted}; choose another name")
        if place.refusal:
            raise OutputError(f"{path}: {place.refusal}")
        vacant = _is_real_folder(path) and set(path.iterdir()) <= {self.staging.root}
        if not (self.force or place.adds or vacant):
            what = "its files with the cast's own" if place.is_folder else "it"
            raise OutputError(
                f"{path}: it exists; add --force to replace {what}, or choose another name"
            )

    def _check_replaced(self, place: Place, paths: Sequence[Path]) -> None:
        for path in filter(os.path.lexists, paths):
            readers = (model for group in self._readers for model in group.of(path))
            if model := next((model for model in readers if model is not place.source), None):
                raise OutputError(
                    f"{path}: {model.label} reads this file, and would be ruined; "
                    "choose another name for the output"
                )
            if place.source and place.source.leaves_out(path):
                raise OutputError(
                    f"{path}: it is not among the weights that are cast, and would be lost; "
                    "move it, or give -o a new name"
                )
            if _is_real_folder(path):
                raise OutputError(f"{path}: a folder is in the way of this file; move it")
            if not self.force:
                raise OutputError(
                    f"{path}: it exists; add --force to replace it, or choose another name"
                )

    def publish(self, places: Sequence[Place]) -> None:
        """Flush what was staged, and move it into place."""
        new, base = self.staging.new, self.staging.base
        added = list(_entries(new, base))
        for model in self.sources:
            model.check_unchanged()
        for place in places:
            self._check_place(place)
            self._check_replaced(place, place.stale)
        by_name = {place.path.name: place for place in places}
        replaced = [name for name in added if os.path.lexists(f"{base}/{name}")]
        for path in replaced:
            name = path.partition("/")[0]  # an ONNX model's data lies beside it
            place = by_name.get(name) or by_name[name.removesuffix(".data")]
            self._check_replaced(place, [base / path])
        flush(_everything_in(new))
        for path in replaced:  # only now, as Windows cannot flush a read-only file
            if stat.S_ISREG(mode := (base / path).lstat().st_mode) and (new / path).is_file():
                (new / path).chmod(stat.S_IMODE(mode))
        stale = [path.relative_to(base).as_posix() for place in places for path in place.stale]
        self.staging.move_in(added, list(dict.fromkeys((*replaced, *stale))))
        flush([base])
        for place in places:
            if place.source:
                place.source.stop_watching()  # its files have changed, as they were meant to


@contextmanager
def transaction(
    places: Sequence[Place],
    sources: Sequence[Input],
    *,
    force: bool,
    resume: bool = False,
    others: Readers | None = None,
) -> Iterator[Output]:
    """Lock and stage outputs that lie in one folder.

    They are made from `sources`, and may replace no file of those or of `others` by accident.
    Unless `resume` is set, what an earlier cast left in the staging folder is cleared.
    """
    first = places[0].path
    if not first.parent.is_dir():
        raise OutputError(f"{first}: there is no folder {first.parent}; create it first")
    output = Output(Staging([place.path for place in places]), sources, others, force)
    staging = output.staging
    # While it grows, the successor of a private file is private too.
    with writing(first), staging.locked(0o700 if first.is_file() else 0o777):
        output.keep = any(path.name != "lock" for path in staging.root.iterdir())
        try:
            output.check(places)
            if not resume:
                staging.clear()
            output.keep = False
            staging.new.mkdir(exist_ok=True)
            yield output
        finally:
            if not output.keep:
                staging.clear()


def undo_interrupted(path: Path) -> bool:
    """Put the old files back if a cast was killed while replacing them. Return whether it was."""
    staging = Staging([path])
    if not os.path.lexists(staging.moves):
        return False
    with writing(path), staging.locked():
        return True


@contextmanager
def writing(destination: Path) -> Iterator[None]:
    """Turn the system's complaints into one line about the output."""
    try:
        yield
    except OSError as error:
        ways_out = dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "make space")
        ways_out[errno.ENAMETOOLONG] = "shorten its name"
        ways_out[errno.EMFILE] = "name the sources' common folder"  # each one's holds a lock open
        way_out = ways_out.get(error.errno or 0, "check its permissions")
        refusal = OutputError(
            f"{destination}: cannot write it ({first_line(error)}); {way_out}, or write elsewhere"
        )
        for note in getattr(error, "__notes__", ()):
            refusal.add_note(note)
        raise refusal from error


def _entries(new: Path, old: Path, within: str = "") -> Iterator[str]:
    """Name what has to be moved. A folder goes whole, unless there is one to merge it into."""
    with os.scandir(new / within) as entries:
        are_folders = {within + entry.name: entry.is_dir() for entry in entries}
    for name in sorted(are_folders):
        if are_folders[name] and _is_real_folder(old / name):
            yield from _entries(new, old, f"{name}/")
        else:
            yield name


def _everything_in(folder: Path | str) -> Iterator[str]:
    """Yield the files and folders at any depth, listing no more than is asked for."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir(follow_symlinks=False):
                yield from _everything_in(entry.path)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def check_not_interrupted(source: Path) -> None:
    """Refuse a source that a killed cast left half replaced."""
    staging = Staging([source])
    if os.path.lexists(staging.moves):
        raise InputError(
            f"{source}: a cast was stopped while replacing it, and its old files are in "
            f"{staging.old}; run that cast again, which puts them back first"
        )


def _is_entry(name: str) -> bool:
    """Whether loaders start from this file. Such files go out first, and come in last."""
    return name.endswith((".json", ".onnx"))


def _lock(descriptor: int) -> bool:
    """Try to lock a file. The lock belongs to the open file, so it holds between threads too."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # a file system without locks
        pass
    return True


def _allow_removal(path: Path) -> None:
    """Clear the read-only mark, with which Windows neither replaces nor deletes a file."""
    if _WINDOWS and not path.is_symlink():
        for file in path.rglob("*") if path.is_dir() else [path]:
            with suppress(OSError):
                if not file.is_symlink():
                    file.chmod(file.stat().st_mode | stat.S_IWRITE)


def remove(path: Path) -> None:
    _allow_removal(path)
    if path.is_symlink() or not path.is_dir():
        with suppress(OSError):
            path.unlink()
        return
    try:
        shutil.rmtree(path, ignore_errors=True)
    except KeyboardInterrupt:  # a second Ctrl-C
        shutil.rmtree(path, ignore_errors=True)
        raise


def flush(paths: Iterable[Path | str]) -> None:
    """Get files' contents, and folders' lists of names, onto the disk."""
    rest = iter(paths)
    first = list(islice(rest, _FLUSHED_APART + 1))
    at_once = len(first) > _FLUSHED_APART and sys.platform == "linux"
    for path in map(Path, first[:1] if at_once else chain(first, rest)):
        with suppress(OSError) if path.is_dir() else nullcontext():  # Windows cannot flush one
            descriptor = os.open(path, os.O_RDWR if _WINDOWS else os.O_RDONLY)
            try:
                (_flush_file_system if at_once else os.fsync)(descriptor)
            finally:
                os.close(descriptor)


def _flush_file_system(descriptor: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
