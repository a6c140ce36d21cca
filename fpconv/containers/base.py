"""What containers read and write. Values pass as native-order words, one value to a word."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from fpconv.containers.registry import Container
from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.gates import Unread
from fpconv.core.globs import Glob
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import OutputFile


@dataclass(frozen=True)
class DType:
    """A float format of ours, or any other type, which can only be copied."""

    name: str
    bits: int
    format: Format | None = None
    numpy: np.dtype[Any] | None = None  # for types that only NumPy has, such as strings
    block: int = 1  # the values that a word holds, along with their scales

    def __hash__(self) -> int:
        return hash(self.name)

    @staticmethod
    @cache
    def of(fmt: Format) -> "DType":
        return DType(fmt.name, fmt.bits, fmt)

    @cached_property
    def word(self) -> np.dtype[Any]:
        size = -(-self.bits // 8)
        return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")

    @property
    def may_hide_floats(self) -> bool:
        """Whether floats of no format of ours may lie in it, as in complex numbers or records."""
        return self.numpy is not None or self.name.startswith("complex")

    def size_of(self, count: int) -> int:
        return -(-count * self.bits // 8)


# (first index in C order, a buffer of the wanted size) -> the buffer, or a view to only read
Read = Callable[[int, Words], Words]
Write = Callable[[int, Words], None]


@dataclass(slots=True, eq=False)
class Tensor:
    """A tensor's description, and a function that reads any range of its values."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    read: Read
    count: int = -1  # stored values: the shape's product, unless it is sparse
    layout: str = "dense"
    local_name: str = ""  # without the subfolder or the subtree that it lies in
    tied_to: "Tensor | None" = None  # an earlier name for the same values
    positions: "tuple[Tensor, ...]" = ()  # a sparse tensor's indices
    parts: "tuple[Tensor, ...]" = ()  # what a scaled weight is decoded from, its elements first
    element: str | None = None  # the type of those elements
    marker: bool = False  # it only means something beside scaled weights
    may_scale: str | None = None  # a weight whose scale it may be, in a layout that we do not know
    fixed: str | None = None  # why no cast may change it
    follows_model: bool = False  # it must have the model's type, however fragile its name is

    def __post_init__(self) -> None:
        if self.count < 0:
            self.count = prod(self.shape)
        self.local_name = self.local_name or self.name

    @property
    def type_name(self) -> str:
        """The name of its format in a report."""
        return self.element or self.dtype.name

    @property
    def names(self) -> tuple[str, ...]:
        """The names that a pattern may match it by."""
        return self.name, self.local_name, *(part.name for part in self.parts[:1])

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum(part.size for part in self.parts) or self.dtype.size_of(self.count)

    def read_all(self) -> Words:
        buffer = np.empty(self.count, self.dtype.word)
        return self.read(0, buffer) if self.count else buffer


class ReadOptions(NamedTuple):
    source_format: Format | None = None  # for bytes that do not say what they are
    key: str | None = None  # a subtree of a nested checkpoint
    flat: bool = True  # of a nested checkpoint, only the weights, under their usual names
    unwrap: bool = False  # name those weights for the plain model, as a config will load them
    only: frozenset[PurePosixPath] | None = None  # of a folder, the files to see
    backend: str = "auto"  # for decoding scaled weights
    drop: tuple[Glob, ...] = ()  # tensors, subtrees and files to leave out
    prefix: str = ""  # what a folder puts before the names in this file

    def drops(self, *names: str) -> bool:
        full = [self.prefix + name for name in names]
        return any(glob.covers(*names, *full) for glob in self.drop)


@dataclass(eq=False)
class Checkpoint:
    """The tensors of one file."""

    path: Path
    container: Container
    tensors: list[Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    in_order: bool = False  # it is only quick to read from front to back
    origin: Any = None  # what the container's own writer needs to keep the file's structure
    release: Callable[[], None] = lambda: None  # closes its files, which a later read reopens
    verify: Callable[[], None] = lambda: None  # after a pass: raises if what was read is damaged
    unread: list[Unread] = field(default_factory=list)
    data_files: list[Path] = field(default_factory=list)  # what it reads besides `path`
    dropped: list[str] = field(default_factory=list)  # the names that `ReadOptions.drop` took out
    size: int = 0  # the bytes of its files, if it has any
    bundled: bool = False  # each tensor is a small file of its own, beside `path`

    @property
    def folder(self) -> Path:
        """Where its config would lie."""
        return self.path if self.container.is_folder else self.path.parent

    @property
    def file_names(self) -> list[str]:
        """The name of each file of a bundle."""
        suffix = self.path.suffix
        return [tensor.local_name + suffix for tensor in self.tensors]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap a pass over its tensors, to verify what was read and then close the files."""
        try:
            yield
            self.verify()
        finally:
            self.release()


class Entry(NamedTuple):
    """A tensor to be written, and the type that it will have."""

    tensor: Tensor
    dtype: DType
    changed: bool

    @property
    def size(self) -> int:
        return self.dtype.size_of(self.tensor.count)


class Writer(ABC):
    """Writes one file. Making one lays the file out, and refuses what it cannot hold."""

    holds_sparse = False
    keeps_ties = False
    resources: ExitStack  # what `open` opens; its caller provides and closes this
    in_order = False  # entries must be written front to back, by one thread

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        self.entries, self.source = entries, source
        self.warnings: list[str] = []
        self.size = sum(entry.size for entry in entries)  # exact if known, or else a close guess

    @staticmethod
    @abstractmethod
    def stores(dtype: DType) -> bool: ...

    @abstractmethod
    def open(self, path: Path) -> list[Write]:
        """Create the file, and return a function that writes each entry's values."""

    def reorder(self) -> dict[Tensor, Read]:
        """Let values come in any order, and return the new `read` of each tensor that gains by it.

        Call it before `open`, or not at all.
        """
        return {}

    def create(self, path: Path) -> OutputFile:
        """Make the output, of `size` bytes, and have it closed with `resources`."""
        return self.resources.enter_context(closing(OutputFile(path, self.size)))

    def only_entry(self, kind: str) -> Entry:
        if len(self.entries) != 1:
            raise UsageError(
                f"{self.source.path}: it holds {len(self.entries):,} tensors, "
                f"and {kind} holds one; write .safetensors or .npz instead"
            )
        return self.entries[0]

    def finish(self) -> None:
        """Complete the file, once every value is written and before `resources` is closed."""
        return
