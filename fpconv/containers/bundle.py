"""Small .npy files of one folder, read and written as the tensors of one checkpoint.

A data set may have millions, and a checkpoint and a writer for each would cost far more time and
memory than its values do. A bundle's path is that of its first file.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

from fpconv.containers.base import Checkpoint, DType, Entry, Tensor, Write, Writer
from fpconv.containers.npy import (
    Header,
    encode_header,
    loading_advice,
    numpy_stores,
    read_header,
    value_reader,
)
from fpconv.containers.registry import NPY
from fpconv.core.errors import Error
from fpconv.core.formats import Format
from fpconv.kernels.conversion import Words
from fpconv.kernels.kernel import CHUNK
from fpconv.storage.positional import BINARY, Reader

_SUFFIX = NPY.extensions[0]
_MOST_FILES, _MOST_BYTES = 256, 1 << 24  # in a bundle
_FEWEST_BUNDLES = 16  # as a bundle is the least that a worker takes, or that --resume keeps
_MAGIC = b"\x93NUMPY\x01\x00"  # with version 1.0, after which two bytes give the header's length
_HEAD = 256  # bytes: more than the header of any plain array


def gather_bundles(
    folder: Path,
    names: Iterable[str],
    total: int,
    watch: Callable[[list[str]], list[int]],
    hint: Format | None,
) -> Iterator[tuple[str, Checkpoint | None]]:
    """Yield each bundle of a folder's files with its first name, and each other file with None.

    `total` counts the data set's files. `watch` is given files before they are read, and returns
    their sizes.
    """
    within, rest = _with_separator(folder), iter(names)
    most = min(max(total // _FEWEST_BUNDLES, 1), _MOST_FILES)
    while some := list(islice(rest, most)):
        paths = [within + name for name in some]
        headers: dict[str, Header] = {}
        filled = 0
        for name, path, size in zip(some, paths, watch(paths), strict=True):
            header = _read_small_header(path, size, hint) if name.endswith(_SUFFIX) else None
            if headers and (not header or filled + size > _MOST_BYTES):
                yield _bundle(folder, headers)
                headers, filled = {}, 0
            if header:
                headers[name.removesuffix(_SUFFIX)] = header
                filled += size
            else:
                yield name, None
        if headers:
            yield _bundle(folder, headers)


def _read_small_header(path: str, size: int, hint: Format | None) -> Header | None:
    """Read the header of a file that suits a bundle. Any other has its own reader say why not."""
    try:
        descriptor = os.open(path, os.O_RDONLY | BINARY)
        try:
            head = os.read(descriptor, _HEAD)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    length = len(_MAGIC) + 2 + int.from_bytes(head[len(_MAGIC) : len(_MAGIC) + 2], "little")
    is_whole = head.startswith(_MAGIC) and length <= len(head)
    return _parse_head(head[:length], size, hint) if is_whole else None


@lru_cache(4096)  # a data set repeats its headers, and its files then share one record
def _parse_head(head: bytes, size: int, hint: Format | None) -> Header | None:
    try:
        header = read_header(io.BytesIO(head), "", size, hint)
    except Error:
        return None
    return header if header.values <= CHUNK else None


class _Values:
    """The `read` of one file's array, which holds nothing open. A closure would be far larger."""

    __slots__ = ("folder", "header", "stem")

    def __init__(self, folder: str, stem: str, header: Header) -> None:
        self.folder, self.stem, self.header = folder, stem, header

    def __call__(self, start: int, buffer: Words) -> Words:
        file = Reader(f"{self.folder}{self.stem}{_SUFFIX}")
        try:
            return value_reader(file.read_into, self.header)(start, buffer)
        finally:
            file.close()


def _bundle(folder: Path, headers: dict[str, Header]) -> tuple[str, Checkpoint]:
    """Make one checkpoint of a folder's files, which are given by their stems."""
    within = _with_separator(folder)
    tensors = [
        Tensor(stem, header.shape, header.dtype, _Values(within, stem, header), header.values)
        for stem, header in headers.items()
    ]
    for tensor in tensors:
        tensor.follows_model = True
    first = tensors[0].name + _SUFFIX
    return first, Checkpoint(
        folder / first,
        NPY,
        tensors,
        warnings=[*{header.notice: None for header in headers.values() if header.notice}],
        size=sum(header.file_size for header in headers.values()),
        bundled=True,
    )


class BundleWriter(Writer):
    """Writes each entry to a .npy file of its own name, beside the path that it is given."""

    stores = staticmethod(numpy_stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        self.source, self.warnings = source, loading_advice(entries)
        self._arrays = [entry.tensor for entry in entries], [entry.dtype for entry in entries]
        self.size = sum(
            len(encode_header(tensor, dtype, source.path)) + tensor.count * dtype.word.itemsize
            for tensor, dtype, _ in entries
        )

    def open(self, path: Path) -> list[Write]:
        within = _with_separator(path.parent)
        writes: list[Write] = []
        for tensor, dtype in zip(*self._arrays, strict=True):
            writes.append(partial(self._write, within, tensor, dtype))
            if not tensor.count:  # no values will come
                writes[-1](0, tensor.read_all())
        return writes

    def _write(self, within: str, tensor: Tensor, dtype: DType, start: int, words: Words) -> None:
        assert words.size == tensor.count, "an array of a bundle fits in one chunk"
        content = encode_header(tensor, dtype, self.source.path) + words.tobytes()
        name = f"{within}{tensor.local_name}{_SUFFIX}"
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)


def _with_separator(folder: Path) -> str:
    return os.path.join(folder, "")  # noqa: PTH118
