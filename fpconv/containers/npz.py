"""NumPy's .npz: a zip archive of .npy files, compressed or not, streamed front to back."""

import lzma
import os
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from fpconv.containers import npy
from fpconv.containers.base import Checkpoint, Entry, ReadOptions, Tensor, Write, Writer
from fpconv.containers.registry import NPZ
from fpconv.core.errors import Error, InputError, first_line, some_of
from fpconv.core.gates import Unread
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import Spool

_MAX_NAME_BYTES = 65_535  # zip's own
_DIRECTORY_ENTRY = b"PK\x01\x02"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
    OverflowError,
)


class _NpzFile:
    """A .npz to read. It keeps one member open, so that consecutive reads never start it over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip: zipfile.ZipFile | None = None
        self._member: IO[bytes] | None = None
        self._spool = Spool(path)
        self._lock = threading.RLock()

    def close(self) -> None:
        for opened in (self._member, self._spool, self._zip):
            if opened:
                opened.close()
        self._member = self._zip = None

    def listing(self) -> list[zipfile.ZipInfo]:
        with self._reading("its list of arrays") as archive:
            members = archive.infolist()
            # The list has no checksum. One wrong length in it swallows the entries that follow.
            if any(_DIRECTORY_ENTRY in info.comment + info.extra[28:] for info in members):
                raise ValueError("some are missing")
            if len({info.filename for info in members}) < len(members):
                raise ValueError("two have one name")
            for info in members:
                if not info.filename.endswith(".npy"):
                    archive.open(info).close()  # which compares it with the member's own header
        return [info for info in members if not info.is_dir()]

    @contextmanager
    def _reading(self, what: str) -> Iterator[zipfile.ZipFile]:
        try:
            with self._lock:
                self._zip = self._zip or zipfile.ZipFile(self.path)
                yield self._zip
        except Error:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{self.path}: {what} is damaged ({first_line(error)}); download or save it again"
            ) from error

    @contextmanager
    def member(self, name: str, offset: int) -> Iterator[IO[bytes]]:
        with self._reading(name) as archive:
            if self._member is None or self._member.name != name or self._member.tell() > offset:
                self._member = archive.open(name)
            # Seeking would turn the checksum off.
            while (gap := offset - self._member.tell()) and self._member.read(min(gap, 1 << 20)):
                pass
            yield self._member

    def read_in_order(self, name: str, buffer: Words, offset: int) -> None:
        with self.member(name, offset) as member:
            data = member.read(buffer.nbytes)
            if len(data) < buffer.nbytes:
                raise EOFError("it ends early")
            buffer.view(np.uint8)[:] = np.frombuffer(data, np.uint8)

    def read_anywhere(self, name: str, buffer: Words, offset: int) -> None:
        """Read a Fortran array, all over which C order jumps. One at a time is unpacked to disk."""
        with self._lock:
            if name not in self._spool.starts:
                self._spool.close()
            self._spool.read_into(name, self.blocks(name), buffer, offset)

    def blocks(self, name: str) -> Iterator[bytes]:
        done = 0
        while True:
            with self.member(name, done) as member:
                if not (block := member.read(1 << 20)):
                    break
            done += len(block)
            yield block
        with self._reading(name) as archive:
            if done != archive.getinfo(name).file_size:
                raise EOFError("it ends early")


class _NpzOrigin(NamedTuple):
    archive: _NpzFile
    compressed: bool
    others: list[str]  # members that are not arrays of numbers


def read(path: Path, options: ReadOptions) -> Checkpoint:
    archive, hint = _NpzFile(path), options.source_format
    result = Checkpoint(path, NPZ, [], in_order=True, release=archive.close)
    notices, others = set(), []
    with closing(archive):
        members = archive.listing()
        for info in members:
            name = info.filename.removesuffix(".npy")
            if options.drops(name):
                result.dropped.append(name)
                continue
            if name == info.filename:
                others.append(name)
                result.unread.append(Unread(name, "it is not an array"))
                continue
            try:
                with archive.member(info.filename, 0) as member:
                    header = npy.read_header(member, f"{path}: {name}", info.file_size, hint)
            except npy.PickledArrayError:
                others.append(info.filename)
                result.unread.append(
                    Unread(name, "it holds pickled objects, which fpconv never runs")
                )
                continue
            read_into = archive.read_anywhere if header.fortran else archive.read_in_order
            values = npy.value_reader(partial(read_into, info.filename), header)
            result.tensors.append(Tensor(name, header.shape, header.dtype, values))
            notices.add(header.notice)
    result.warnings = sorted(filter(None, notices))
    if others:
        result.warnings.append(
            f"{path.name}: not read, as they are not arrays of numbers: "
            f"{some_of(item.name for item in result.unread)}"
        )
    compressed = any(info.compress_type != zipfile.ZIP_STORED for info in members)
    result.origin = _NpzOrigin(archive, compressed, others)
    return result


class NpzWriter(Writer):
    in_order = True
    stores = staticmethod(npy.numpy_stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        self._origin = source.origin if isinstance(source.origin, _NpzOrigin) else None
        self._headers = [npy.encode_header(e.tensor, e.dtype, source.path) for e in entries]
        for entry in entries:
            name = f"{entry.tensor.local_name}.npy"
            if (
                re.search(r"[\0\ud800-\udfff]", name)
                or (os.sep != "/" and os.sep in name)
                or len(name.encode()) > _MAX_NAME_BYTES
            ):
                raise InputError(
                    f"{source.path}: a zip archive cannot hold the name {name[:-4][:60]!r}; "
                    "write a .safetensors file"
                )
        self.warnings += npy.loading_advice(entries, "np.load(FILE)[NAME]")
        self._started = 0
        self._member: IO[bytes] | None = None

    def open(self, path: Path) -> list[Write]:
        self._zip = self.resources.enter_context(zipfile.ZipFile(path, "x"))
        self.resources.callback(self._close_member)
        self._started = 0
        return [partial(self._write, index) for index in range(len(self.entries))]

    def _write(self, index: int, start: int, words: Words) -> None:
        self._start_arrays(index + 1)
        assert self._member
        self._member.write(words.view(np.uint8).data)

    def _start_arrays(self, count: int) -> None:
        """Start members until `count` have begun. Empty arrays get no write to start them."""
        while self._started < count:
            name = self.entries[self._started].tensor.local_name
            self._start_member(f"{name}.npy").write(self._headers[self._started])
            self._started += 1

    def _start_member(self, name: str) -> IO[bytes]:
        self._close_member()
        info = zipfile.ZipInfo(name)  # with no time, so that each run gives the same bytes
        if self._origin and self._origin.compressed:
            info.compress_type = zipfile.ZIP_DEFLATED
        self._member = self._zip.open(info, "w", force_zip64=True)
        return self._member

    def _close_member(self) -> None:
        if self._member:
            self._member.close()

    def finish(self) -> None:
        self._start_arrays(len(self.entries))
        if self._origin:
            for name in self._origin.others:
                self._start_member(name).writelines(self._origin.archive.blocks(name))
