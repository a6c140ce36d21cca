"""The stretches of a file that hold a pickle or a storage, checked as they are read."""

import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from fpconv.containers.torch.checksum import BLOCK, Checksum
from fpconv.containers.torch.limits import damaged
from fpconv.core.errors import InputError, first_line
from fpconv.kernels.conversion import Words


class Source:
    """One file, and which of its records were read since they were last checked."""

    def __init__(self, path: Path, read_into: Callable[[Words, int], None]) -> None:
        self.path, self.read_into = path, read_into
        self.unchecked: dict[Record, None] = {}
        self._spill: IO[bytes] | None = None
        self._spilled: dict[Record, int] = {}
        self._lock = threading.Lock()

    def bytes_at(self, offset: int, size: int) -> bytes:
        buffer = np.empty(size, np.uint8)
        self.read_into(buffer, offset)
        return buffer.tobytes()

    def verify(self) -> None:
        while self.unchecked:
            self.unchecked.popitem()[0].verify()

    def release(self) -> None:
        if self._spill:
            self._spill.close()
        self._spill, self._spilled = None, {}

    def read_inflated(self, record: "Record", buffer: Words, offset: int) -> None:
        """A compressed record cannot be read at an offset, so it is unpacked to disk first."""
        try:
            with self._lock:
                spill = self._spill = self._spill or tempfile.TemporaryFile()  # noqa: SIM115
                if record not in self._spilled:
                    start = spill.seek(0, io.SEEK_END)
                    spill.writelines(record.inflated())
                    self._spilled[record] = start
                spill.seek(self._spilled[record] + offset)
                buffer.view(np.uint8)[:] = np.frombuffer(spill.read(buffer.nbytes), np.uint8)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot unpack it in {tempfile.gettempdir()} "
                f"({first_line(error)}); point TMPDIR at a disk with room"
            ) from error


@dataclass(slots=True, eq=False)
class Record:
    source: Source
    name: str
    start: int
    size: int
    crc: int = 0  # torch writes 0 when checksums are off, and the legacy format has none
    deflated_size: int | None = None
    big_endian: bool = False
    _checksum: Checksum = field(default_factory=Checksum)

    def read_into(self, buffer: Words, offset: int, *, scattered: bool = False) -> None:
        """`scattered`: one of many small reads, which are not worth keeping track of."""
        self._read(buffer, offset)
        if self.crc:
            self.source.unchecked[self] = None
            if not scattered:
                self._checksum.add(buffer, offset)

    def read_all(self) -> bytes:
        if self.deflated_size is None:
            data = self.source.bytes_at(self.start, self.size)
        else:
            data = b"".join(self.inflated())
        self._compare(zlib_ng.crc32(data))
        return data

    def verify(self) -> None:
        self._compare(self._checksum.finish(self.size, self._read))
        self.crc = 0  # once is enough, however many passes there are

    def _compare(self, crc: int) -> None:
        if self.crc not in (0, crc):
            raise damaged(self.source.path, f"the checksum of {self.name} does not match")

    def _read(self, buffer: Words, offset: int) -> None:
        if self.deflated_size is None:
            self.source.read_into(buffer, self.start + offset)
        else:
            self.source.read_inflated(self, buffer, offset)

    def inflated(self) -> Iterator[bytes]:
        inflater, left, packed = zlib_ng.decompressobj(-15), self.size, self.deflated_size or 0
        try:
            for offset in range(0, packed, BLOCK):
                data = self.source.bytes_at(self.start + offset, min(BLOCK, packed - offset))
                while left >= 0 and (block := inflater.decompress(data, BLOCK)):
                    data, left = inflater.unconsumed_tail, left - len(block)
                    yield block
        except zlib_ng.error as error:  # type: ignore[misc]  # its stub calls it an instance
            raise damaged(self.source.path, f"{self.name}: {first_line(error)}") from error
        if left:
            raise damaged(self.source.path, f"{self.name} unpacks to the wrong size")


class _RawWindow(io.RawIOBase):
    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source, self._start, self._size, self._at = source, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = np.frombuffer(buffer, np.uint8)[: max(self._size - self._at, 0)]
        self._source.read_into(part, self._start + self._at)
        self._at += part.size
        return part.size


class Window(io.BufferedReader):
    """Part of a source as a file. No length that it is asked for allocates more than it has."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        super().__init__(_RawWindow(source, start, size))
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))
