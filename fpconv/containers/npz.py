"""NumPy's .npz: a zip archive of .npy files, compressed or not, streamed front to back."""

import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from fpconv.containers import npy, npy_header
from fpconv.containers.base import Checkpoint, Entry, Read, ReadOptions, Tensor, Write, Writer
from fpconv.containers.npy_header import Header
from fpconv.errors import Error, InputError, first_line, some_of
from fpconv.kernels.conversion import Words


class _Archive:
    """Keeps one member open, so that consecutive reads never start it over."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip: zipfile.ZipFile | None = None
        self._member: IO[bytes] | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        for opened in (self._member, self._zip):
            if opened:
                opened.close()
        self._member = self._zip = None

    def listing(self) -> list[zipfile.ZipInfo]:
        self._zip = self._zip or zipfile.ZipFile(self.path)
        return self._zip.infolist()

    @contextmanager
    def member(self, name: str, offset: int) -> Iterator[IO[bytes]]:
        try:
            with self._lock:
                self._zip = self._zip or zipfile.ZipFile(self.path)
                if (
                    self._member is None
                    or self._member.name != name
                    or self._member.tell() > offset
                ):
                    self._member = self._zip.open(name)
                # Seeking would turn the checksum off.
                while (gap := offset - self._member.tell()) and self._member.read(
                    min(gap, 1 << 20)
                ):
                    pass
                yield self._member
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            if isinstance(error, Error):
                raise
            raise InputError(
                f"{self.path}: {name} is damaged ({first_line(error)}); download or save it again"
            ) from error

    def values(self, name: str, header: Header) -> Read:
        def in_c_order(start: int, buffer: Words) -> Words:
            with self.member(name, header.data_start + start * buffer.itemsize) as member:
                buffer.view(np.uint8)[:] = np.frombuffer(member.read(buffer.nbytes), np.uint8)
            return npy.in_native_order(buffer, header)

        @contextmanager
        def unpacked() -> Iterator[IO[bytes]]:
            with tempfile.TemporaryFile() as spill, self.member(name, 0) as member:
                shutil.copyfileobj(member, spill)
                spill.flush()
                yield spill

        return npy.in_fortran_order(unpacked, header) if header.fortran else in_c_order


def read(path: Path, options: ReadOptions) -> Checkpoint:
    archive = _Archive(path)
    tensors, notices, others = [], set(), []
    with closing(archive):
        members = [info for info in archive.listing() if not info.is_dir()]
        if len({info.filename for info in members}) < len(members):
            raise InputError(f"{path}: it holds two arrays of one name; save it again")
        for info in members:
            if not info.filename.endswith(".npy"):
                others.append(info.filename)
                continue
            name = info.filename.removesuffix(".npy")
            with archive.member(info.filename, 0) as member:
                header = npy_header.read_header(
                    member, f"{path}: {name}", info.file_size, options.source_format
                )
            values = npy.masked(archive.values(info.filename, header), header.dtype)
            tensors.append(Tensor(name, header.shape, header.dtype, values))
            notices.add(header.notice)
    warnings = sorted(filter(None, notices))
    if others:
        warnings.append(f"left out, as they are not arrays: {some_of(others)}")
    compressed = any(info.compress_type != zipfile.ZIP_STORED for info in members)
    return Checkpoint(
        path,
        "npz",
        tensors,
        warnings=warnings,
        in_order=True,
        origin=compressed,
        release=archive.close,
    )


class Output(Writer):
    in_order = True
    stores = staticmethod(npy_header.stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        self.warnings += npy_header.loading_advice(entries, "np.load(FILE)[NAME]")
        self._started = 0
        self._member: IO[bytes] | None = None

    def open(self, path: Path) -> list[Write]:
        compressed = self.source.container == "npz" and self.source.origin
        self._method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
        self._zip = self.resources.enter_context(zipfile.ZipFile(path, "x"))
        self.resources.callback(self._close_member)
        return [partial(self._write, index) for index in range(len(self.entries))]

    def _write(self, index: int, start: int, words: Words) -> None:
        self._start_members(index + 1)
        assert self._member
        self._member.write(words.view(np.uint8).data)

    def _start_members(self, count: int) -> None:
        """Empty arrays are never written to, so they are started on the way."""
        while self._started < count:
            entry = self.entries[self._started]
            self._close_member()
            info = zipfile.ZipInfo(
                f"{entry.tensor.local_name}.npy"
            )  # no time: the same bytes each run
            info.compress_type = self._method
            self._member = self._zip.open(info, "w", force_zip64=True)
            self._member.write(npy_header.encode_header(entry))
            self._started += 1

    def _close_member(self) -> None:
        if self._member:
            self._member.close()

    def finish(self) -> None:
        self._start_members(len(self.entries))
