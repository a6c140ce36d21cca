"""Publishing outputs: each appears whole or not at all, and replaces only what it was told to."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from fpconv.core.errors import OutputError, first_line
from fpconv.storage.staging import Staging, flush


class Input(Protocol):
    """A source of the job, whose files no output may replace unless it is meant to."""

    label: str
    files: dict[Path, Any]

    def check_unchanged(self) -> None: ...


@dataclass
class Place:
    """Where one output goes, and what is known of it beforehand."""

    path: Path
    is_folder: bool = False
    size: int = 0
    files: list[Path] = field(default_factory=list)  # that it will write, in or beside `path`
    stale: list[Path] = field(default_factory=list)  # parts of the old output that have no heir
    source: Input | None = None  # that it is meant to replace: a cast in place
    adds: bool = False  # it only adds files to a folder, which takes no --force
    refusal: str | None = None  # why not even --force may write there


class Output:
    """An open `transaction`. Write each place's output at `staged(place)`, then `publish`."""

    def __init__(self, staging: Staging, sources: Sequence[Input], force: bool) -> None:
        self.staging, self.sources, self.force = staging, sources, force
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
            self._check_replaced(place, [*(place.files or [place.path]), *place.stale])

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

    @cached_property
    def _readers(self) -> dict[str, list[Input]]:
        """Map each file to the sources that read it, by its own name and its link's target."""
        readers: dict[str, list[Input]] = {}
        for model in self.sources:
            for file in model.files:
                for name in {_locate(file), os.path.realpath(file)}:
                    readers.setdefault(name, []).append(model)
        return readers

    def _check_replaced(self, place: Place, paths: Sequence[Path]) -> None:
        for path in filter(os.path.lexists, paths):
            readers = self._readers.get(_locate(path), ())
            if model := next((model for model in readers if model is not place.source), None):
                raise OutputError(
                    f"{path}: {model.label} reads this file, and would be ruined; "
                    "choose another name for the output"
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
        added = [entry.relative_to(new) for entry in _entries(new, base)]
        for model in self.sources:
            model.check_unchanged()
        for place in places:
            self._check_place(place)
            self._check_replaced(place, place.stale)
        by_name = {place.path.name: place for place in places}
        replaced = [path for path in added if os.path.lexists(base / path)]
        for path in replaced:
            name = path.parts[0]  # an ONNX model's data lies beside it
            place = by_name.get(name) or by_name[name.removesuffix(".data")]
            self._check_replaced(place, [base / path])
            if stat.S_ISREG(mode := (base / path).lstat().st_mode) and (new / path).is_file():
                (new / path).chmod(stat.S_IMODE(mode))
        flush(list(new.rglob("*")))
        stale = [path.relative_to(base) for place in places for path in place.stale]
        self.staging.move_in(added, list(dict.fromkeys((*replaced, *stale))))
        flush([base])
        for place in places:
            if place.source:
                place.source.files.clear()  # they have changed, as they were meant to


@contextmanager
def transaction(
    places: Sequence[Place], sources: Sequence[Input], *, force: bool, resume: bool = False
) -> Iterator[Output]:
    """Lock and stage outputs that lie in one folder.

    Unless `resume` is set, what an earlier cast left in the staging folder is cleared.
    """
    first = places[0].path
    if not first.parent.is_dir():
        raise OutputError(f"{first}: there is no folder {first.parent}; create it first")
    output = Output(Staging([place.path for place in places]), sources, force)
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


def _entries(new: Path, old: Path) -> Iterator[Path]:
    """Yield what has to be moved. A folder goes whole, unless there is one to merge it into."""
    for entry in sorted(new.iterdir()):
        if entry.is_dir() and _is_real_folder(old / entry.name):
            yield from _entries(entry, old / entry.name)
        else:
            yield entry


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _locate(path: Path) -> str:
    """Resolve links to a file's folder, but not a link that the file itself is."""
    return os.path.join(os.path.realpath(path.parent), path.name)  # noqa: PTH118
