"""Reading and writing at known offsets, from many threads."""

import ctypes
import io
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from fpconv.core.errors import InputError, first_line
from fpconv.kernels.conversion import Words, join_nibbles, spread_nibbles

_POSITIONAL = hasattr(os, "preadv") and hasattr(os, "pwrite")  # Windows has neither
_WRITEBACK = 2 << 20
BINARY = getattr(os, "O_BINARY", 0)  # Windows would translate line ends


class ByteSource(Protocol):
    """Bytes that any thread can read at any offset. A read after `close` opens them again."""

    @property
    def path(self) -> Path:
        """What an error names."""

    def read_into(self, buffer: Words, offset: int) -> None: ...

    def close(self) -> None: ...


class ValueType(Protocol):
    @property
    def bits(self) -> int: ...


def read_bytes(source: ByteSource, offset: int, size: int) -> bytes:
    source.read_into(buffer := np.empty(size, np.uint8), offset)
    return buffer.tobytes()


class Reader:
    """A file as a `ByteSource`. It opens late, as a model may have more shards than handles."""

    def __init__(self, path: Path | str) -> None:
        self._name = path
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    @property
    def path(self) -> Path:
        return Path(self._name)

    def close(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = None

    def read_into(self, buffer: Words, offset: int) -> None:
        rest = buffer.view(np.uint8).data
        try:
            while rest:
                count = self._read_some(rest, offset)
                if not count:
                    raise InputError(
                        f"{self.path}: it ends early; was it changed while being read?"
                    )
                rest, offset = rest[count:], offset + count
        except OSError as error:
            raise InputError(f"{self.path}: cannot read it ({first_line(error)})") from error

    def _read_some(self, buffer: memoryview, offset: int) -> int:
        with self._lock:
            if self._descriptor is None:
                self._descriptor = os.open(self._name, os.O_RDONLY | BINARY)
            if not _POSITIONAL:
                os.lseek(self._descriptor, offset, os.SEEK_SET)
                data = os.read(self._descriptor, len(buffer))
                buffer[: len(data)] = data
                return len(data)
        return os.preadv(self._descriptor, [buffer], offset)

    def values_at(self, offset: int, dtype: ValueType) -> Callable[[int, Words], Words]:
        """Return the `read` of a tensor whose little-endian values start at `offset`."""
        return partial(self._read_values, offset, dtype.bits)

    def _read_values(self, offset: int, bits: int, start: int, buffer: Words) -> Words:
        if bits >= 8:
            self.read_into(buffer, offset + start * bits // 8)
            return buffer
        packed = np.empty(-(-buffer.size * bits // 8), np.uint8)
        self.read_into(packed, offset + start * bits // 8)
        return unpack(packed, bits, buffer)


class Spool:
    """Reads at any offset in what unpacks only from front to back, through a temporary file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.starts: dict[Hashable, int] = {}  # of each member that has been unpacked
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self.starts = None, {}

    def read_into(self, key: Hashable, blocks: Iterable[bytes], buffer: Words, offset: int) -> None:
        """Read from the member `key`. Its `blocks` are consumed the first time only."""
        import tempfile

        try:
            with self._lock:
                file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                if key not in self.starts:
                    start = file.seek(0, io.SEEK_END)
                    file.writelines(blocks)
                    self.starts[key] = start
                file.seek(self.starts[key] + offset)
                buffer.view(np.uint8)[:] = np.frombuffer(file.read(buffer.nbytes), np.uint8)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot unpack it in {tempfile.gettempdir()} "
                f"({first_line(error)}); point TMPDIR at a disk with room"
            ) from error


class OutputFile:
    """A new file of a known size, which threads fill in any order."""

    def __init__(self, path: Path, size: int) -> None:
        self._file = path.open("xb", buffering=0)
        self._lock = threading.Lock()
        if sys.platform == "linux" and size > _WRITEBACK:
            # Writes to reserved blocks are quicker. os.posix_fallocate would emulate this slowly
            # on file systems that lack it, and a real lack of space shows when we write.
            ctypes.CDLL(None).fallocate(
                self._file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size)
            )

    def close(self) -> None:
        self._file.close()

    def write(self, data: bytes | memoryview, offset: int) -> None:
        rest, end = memoryview(data), offset + len(data)
        while rest:
            if _POSITIONAL:
                count = os.pwrite(self._file.fileno(), rest, end - len(rest))
            else:
                with self._lock:
                    self._file.seek(end - len(rest))
                    count = self._file.write(rest)
            rest = rest[count:]
        if offset // _WRITEBACK != end // _WRITEBACK and hasattr(os, "posix_fadvise"):
            # This starts the disk on what lies behind, so that little is left for the last fsync.
            behind = (end // _WRITEBACK - 1) * _WRITEBACK
            os.posix_fadvise(self._file.fileno(), behind, _WRITEBACK, os.POSIX_FADV_DONTNEED)

    def values_at(self, offset: int, dtype: ValueType) -> Callable[[int, Words], None]:
        return partial(self._write_values, offset, dtype.bits)

    def _write_values(self, offset: int, bits: int, start: int, words: Words) -> None:
        data = words.view(np.uint8) if bits >= 8 else pack(words, bits)
        self.write(data.data, offset + start * bits // 8)


def unpack(packed: Words, bits: int, out: Words) -> Words:
    """Give each packed value a byte. They lie end to end, the first in the lowest bits."""
    if bits == 4:
        out[:] = spread_nibbles(packed)[: out.size]
        return out
    stream = np.unpackbits(packed, count=out.size * bits, bitorder="little")
    out[:] = np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little")[:, 0]
    return out


def pack(words: Words, bits: int) -> Words:
    if bits == 4 and words.size % 2 == 0:
        return join_nibbles(words)
    stream = np.unpackbits(words[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(stream, bitorder="little")
