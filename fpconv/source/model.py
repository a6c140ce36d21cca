"""A source as every command sees it: its tensors, its files, and what was not understood."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.core.errors import Error, InputError
from fpconv.core.gates import Unread
from fpconv.source.folder import Folder, Index
from fpconv.source.loaders import Loader

Identity = tuple[int, int, int, int]


def identity(path: Path) -> Identity | None:
    """Return what changes if a file is replaced, cut or rewritten, even with its time put back."""
    try:
        status = os.stat(path)  # noqa: PTH116 (three times as quick, for 100,000 files)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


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
    files: dict[Path, Identity | None] = field(default_factory=dict)  # all that it reads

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

    def size_of(self, shard: Checkpoint) -> int:
        known = map(self.files.get, {shard.path, *shard.data_files})
        on_disk = sum(size for size, *_ in filter(None, known))
        return on_disk or sum(tensor.size for tensor in shard.tensors)

    def leaves_out(self, path: Path) -> bool:
        """Whether this file of its folder is in no output, so that a cast in place must keep it."""
        if not (self.folder and self.folder.files.left_out):
            return False
        name = os.path.relpath(path.parent.resolve() / path.name, self.folder.root.resolve())
        return PurePosixPath(Path(name).as_posix()) in self.folder.files.left_out

    def watch(self, *paths: Path) -> None:
        """Note files before they are read, so that `check_unchanged` covers every byte."""
        for path in paths:
            if path not in self.files:
                self.files[path] = identity(path)

    def check_unchanged(self) -> None:
        for path, before in self.files.items():
            if identity(path) != before:
                raise InputError(
                    f"{path}: it changed while it was being read, so no result can be trusted; "
                    "run this again once nothing writes to it"
                )
