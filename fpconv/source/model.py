"""A source as every command sees it: its tensors, its files, and what was not understood."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.core.errors import Error, InputError
from fpconv.core.gates import Unread
from fpconv.source.loaders import Loader

if TYPE_CHECKING:
    from fpconv.source.folder import Folder, Index


class Watch:
    """The files that a job reads, each as it was before its first byte was read.

    A data set has many, so their names are kept in runs, and each one's state as two numbers.
    """

    def __init__(self) -> None:
        self._runs: list[str] = []
        self._marks = array("q")

    def __iter__(self) -> Iterator[str]:
        return (path for run in self._runs for path in run.split("\0"))

    def add(self, paths: Iterable[Path | str]) -> list[int]:
        """Note files that are about to be read, and return their sizes."""
        names, sizes = list(map(str, paths)), []
        for size, *marks in map(_state_of, names):
            sizes.append(size)
            self._marks.extend(marks)
        self._runs += ["\0".join(names)] if names else []
        return sizes

    def changed(self) -> str | None:
        """Name a file that was replaced, cut or rewritten, even with its time put back."""
        marks = zip(self, self._marks[::2], self._marks[1::2], strict=True)
        return next((path for path, a, b in marks if _state_of(path)[1:] != (a, b)), None)

    def states(self) -> Iterator[tuple[str, int]]:
        """Yield each file, with a number for its state that holds on any mount of its disk."""
        return zip(self, self._marks[::2], strict=True)


def _state_of(path: str) -> tuple[int, int, int]:
    """Return a file's size, a hash of its size and times, and one of its inode."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0, 0, 0
    size = status.st_size
    return size, hash((size, status.st_mtime_ns, status.st_ctime_ns)), hash(status.st_ino)


@dataclass(eq=False, slots=True)
class WeightSet:
    """The files that load as one: a single file, or shards."""

    name: PurePosixPath  # within the folder, and without shard numbers
    shards: list[Checkpoint]
    prefix: str = ""  # of its tensors' names
    indexes: tuple[Index, ...] = ()
    loader: Loader = field(default_factory=Loader)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def is_graph(self) -> bool:
        return self.shards[0].container.holds_graph


@dataclass(eq=False)
class Model:
    """One source, opened: its headers have been read, and its values have not."""

    label: str  # as the user gave it
    path: Path  # on this machine
    options: ReadOptions
    name: Path | None = None  # a default output is named after this, and lies beside it
    sets: list[WeightSet] = field(default_factory=list)
    folder: Folder | None = None
    notices: list[str] = field(default_factory=list)
    unread_files: list[Unread] = field(default_factory=list)
    missing: list[Unread] = field(default_factory=list)  # tensors that only an index has
    index_faults: list[str] = field(default_factory=list)
    dropped_files: list[str] = field(default_factory=list)
    broken_graphs: dict[PurePosixPath, Error] = field(default_factory=dict)
    files: Watch = field(default_factory=Watch)

    @property
    def shards(self) -> list[Checkpoint]:
        return [shard for weights in self.sets for shard in weights.shards]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    @property
    def warnings(self) -> list[str]:
        own = (warning for shard in self.shards for warning in shard.warnings)
        faults = (f"{fault}; the shards were trusted" for fault in self.index_faults)
        emptied = ["--drop leaves no tensor"] if self.dropped and not self.tensors else []
        return list(dict.fromkeys((*self.notices, *faults, *own, *emptied)))

    @property
    def unread(self) -> list[Unread]:
        """All that holds floats, or may, and is not among `tensors`."""
        inside = (item for shard in self.shards for item in shard.unread)
        return [*inside, *self.unread_files, *self.missing]

    @property
    def dropped(self) -> list[str]:
        return [*(name for shard in self.shards for name in shard.dropped), *self.dropped_files]

    @property
    def weight_files(self) -> Iterator[PurePosixPath]:
        """The files of its folder that hold its tensors, besides graphs."""
        yield from self.folder.files.weights if self.folder else ()
        for weights in self.sets:
            if weights.shards[0].bundled:
                yield from map(weights.name.with_name, weights.shards[0].file_names)

    def size_of(self, shard: Checkpoint) -> int:
        return shard.size or sum(tensor.size for tensor in shard.tensors)

    def leaves_out(self, path: Path) -> bool:
        """Whether this file of its folder is in no output, so that a cast in place must keep it."""
        if not (self.folder and self.folder.files.left_out):
            return False
        name = os.path.relpath(path.parent.resolve() / path.name, self.folder.root.resolve())
        return PurePosixPath(Path(name).as_posix()) in self.folder.files.left_out

    def check_unchanged(self) -> None:
        if path := self.files.changed():
            raise InputError(
                f"{path}: it changed while it was being read, so no result can be trusted; "
                "run this again once nothing writes to it"
            )

    def stop_watching(self) -> None:
        self.files = Watch()
