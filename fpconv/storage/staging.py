"""The hidden folder in which an output grows, and the moves that put it in its place.

    lock         held while a cast works here
    new/NAME     the output so far
    old/NAME     what it replaces, between the first move and the last
    moves.json   there only for that long, so that a killed cast can be undone

A model's folder is never replaced whole, as it may hold files that are not ours. Its old weights
go out before any new ones come in, so a loader finds the old model, the new one, or files missing.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from zlib import crc32

from fpconv.core.errors import InputError, OutputError

MOVES_VERSION = 1


class Staging:
    """The staging folder of outputs that lie side by side. An existing folder holds its own."""

    def __init__(self, places: Sequence[Path]) -> None:
        first = places[0]
        names = os.fsencode("/".join(place.name for place in places))
        tag = first.name if len(names) < 200 and len(places) == 1 else f"{crc32(names):08x}"
        inside = len(places) == 1 and os.path.isdir(first) and not first.is_symlink()  # noqa: PTH112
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

    def move_in(self, added: Sequence[Path], removed: Sequence[Path]) -> None:
        """Make all of the moves, or none. Paths are relative to the outputs' folder."""
        if (
            len(added) == 1
            and set(removed) <= set(added)
            and not (removed and (self.new / added[0]).is_dir())
        ):
            (self.new / added[0]).replace(self.base / added[0])
            return
        record = {
            "version": MOVES_VERSION,
            "added": {str(path): (self.new / path).lstat().st_ino for path in added},
            "removed": list(map(str, removed)),
        }
        draft = self.moves.with_suffix(".draft")
        draft.write_text(json.dumps(record))
        flush([draft])
        draft.replace(self.moves)
        try:
            for path in sorted(removed, key=_is_entry, reverse=True):
                (self.old / path).parent.mkdir(parents=True, exist_ok=True)
                (self.base / path).rename(self.old / path)
            for path in sorted(added, key=_is_entry):
                (self.new / path).rename(self.base / path)
            flush([*{(self.base / path).parent for path in (*added, *removed)}])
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


def check_not_interrupted(source: Path) -> None:
    """Refuse a source that a killed cast left half replaced."""
    staging = Staging([source])
    if os.path.lexists(staging.moves):
        raise InputError(
            f"{source}: a cast was stopped while replacing it, and its old files are in "
            f"{staging.old}; run that cast again, which puts them back first"
        )


def _is_entry(path: Path) -> bool:
    """Whether loaders start from this file. Such files go out first, and come in last."""
    return path.suffix in (".json", ".onnx")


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


def remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        with suppress(OSError):
            path.unlink()
        return
    try:
        shutil.rmtree(path, ignore_errors=True)
    except KeyboardInterrupt:  # a second Ctrl-C
        shutil.rmtree(path, ignore_errors=True)
        raise


def flush(paths: Sequence[Path]) -> None:
    """Get files' contents, and folders' lists of names, onto the disk."""
    at_once = len(paths) > 16 and sys.platform == "linux"  # each flush waits for the disk
    for path in paths[:1] if at_once else paths:
        with suppress(OSError) if path.is_dir() else nullcontext():  # Windows cannot flush one
            descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                (_flush_file_system if at_once else os.fsync)(descriptor)
            finally:
                os.close(descriptor)


def _flush_file_system(descriptor: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
