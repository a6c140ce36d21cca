"""What `torch.save` and `torch.jit.save` write: a pickle, and the storages that it refers to.

Both the zip and the legacy layout follow `torch/serialization.py`.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from zlib_ng import zlib_ng
from zlib_ng.zlib_ng import crc32, crc32_combine  # twenty times as fast as zlib's

from fpconv.containers.base import DType
from fpconv.containers.torch.limits import (
    MAX_INFLATION,
    MAX_PICKLE_BYTES,
    LimitError,
    UnsupportedError,
    damaged,
)
from fpconv.containers.torch.pickles import Global, Node, Pickle, parse, sequence
from fpconv.core.errors import first_line
from fpconv.core.formats import BY_NAME
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import ByteSource, Spool, read_bytes

_WITH_STORAGE_CLASS = {
    "Double": ("float64", 64),
    "Float": ("float32", 32),
    "Half": ("float16", 16),
    "BFloat16": ("bfloat16", 16),
    "Long": ("int64", 64),
    "Int": ("int32", 32),
    "Short": ("int16", 16),
    "Char": ("int8", 8),
    "Byte": ("uint8", 8),
    "Bool": ("bool", 8),
    "ComplexDouble": ("complex128", 128),
    "ComplexFloat": ("complex64", 64),
    "QInt32": ("qint32", 32),
    "QInt8": ("qint8", 8),
    "QUInt8": ("quint8", 8),
    "QUInt4x2": ("quint4x2", 8),
    "QUInt2x4": ("quint2x4", 8),
}
_BITS = {
    **dict(_WITH_STORAGE_CLASS.values()),
    **{f"float8_{kind}": 8 for kind in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz", "e8m0fnu")},
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 8),
    **{"bits16": 16, "complex32": 32, "uint16": 16, "uint32": 32, "uint64": 64},
}

DTYPES = {
    name: DType.of(BY_NAME[name]) if name in BY_NAME else DType(name, bits)
    for name, bits in _BITS.items()
}
UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
STORAGE_CLASSES = {
    name: Global("torch", f"{kind}Storage") for kind, (name, _) in _WITH_STORAGE_CLASS.items()
}
_BY_STORAGE_CLASS = {cls.name: DTYPES[name] for name, cls in STORAGE_CLASSES.items()}
BLOCK = 1 << 20  # bytes, wherever they are only copied or checked
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def dtype_named(value: object) -> DType | None:
    return DTYPES.get(value.name) if isinstance(value, Global) and value.module == "torch" else None


def element_of(storage_class: Global) -> DType | None:
    """Return the type that a storage of this class is counted in."""
    if storage_class.name.endswith("UntypedStorage"):
        return DTYPES["uint8"]
    return _BY_STORAGE_CLASS.get(storage_class.name)


def holds_floats(dtype: DType) -> bool:
    return "float" in dtype.name or "complex" in dtype.name


def part_size(dtype: DType) -> int:
    """Return the bytes of one number, of which a complex value has two."""
    return dtype.bits // (16 if "complex" in dtype.name else 8)


class Checksum:
    """The CRC-32 of bytes that pass by in pieces, on any thread and in any order."""

    __slots__ = ("_runs",)

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, int]] = {}  # by their end: the start and the CRC

    def add(self, data: Words, offset: int) -> None:
        # No lock: a thread owns the run that it pops, and a run that is overwritten is read again.
        start, crc = self._runs.pop(offset, (offset, 0))
        self._runs[offset + data.nbytes] = start, crc32(data.view(np.uint8).data, crc)

    def finish(self, size: int, read_into: Callable[[Words, int], object]) -> int:
        """Return the CRC after reading whatever did not pass by, and start afresh."""
        runs = sorted((start, -end, crc) for end, (start, crc) in self._runs.items())
        self._runs = {}
        total = done = 0
        for start, negative_end, crc in (*runs, (size, -size, 0)):
            if start < done:
                continue
            for offset in range(done, start, BLOCK):
                gap = np.empty(min(BLOCK, start - offset), np.uint8)
                read_into(gap, offset)
                total = crc32(gap.data, total)
            done = -negative_end
            total = crc32_combine(total, crc, done - start)
        return total


class ArchiveFile:
    """A file that holds archives, and which of its records were read since the last check."""

    def __init__(self, data: ByteSource) -> None:
        self.data, self.path, self.spool = data, data.path, Spool(data.path)
        self.unchecked: dict[Record, None] = {}

    def verify(self) -> None:
        while self.unchecked:
            self.unchecked.popitem()[0].verify()

    def close(self) -> None:
        self.data.close()
        self.spool.close()


@dataclass(slots=True, eq=False)
class Record:
    """The stretch of a file that holds a pickle or a storage. It is checked as it is read."""

    source: ArchiveFile
    name: str
    start: int
    size: int
    crc: int = 0  # torch writes 0 when checksums are off, and the legacy format has none
    deflated_size: int | None = None
    big_endian: bool = False
    _checksum: Checksum = field(default_factory=Checksum)

    def read_into(self, buffer: Words, offset: int, *, scattered: bool = False) -> None:
        """Fill the buffer. `scattered` marks one of many small reads, too many to checksum."""
        self._read(buffer, offset)
        if self.crc:
            self.source.unchecked[self] = None
            if not scattered:
                self._checksum.add(buffer, offset)

    def read_all(self) -> bytes:
        if self.deflated_size is None:
            data = read_bytes(self.source.data, self.start, self.size)
        else:
            data = b"".join(self.inflate())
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
            self.source.data.read_into(buffer, self.start + offset)
        else:
            self.source.spool.read_into(self, self.inflate(), buffer, offset)

    def inflate(self) -> Iterator[bytes]:
        inflater, left, packed = zlib_ng.decompressobj(-15), self.size, self.deflated_size or 0
        try:
            for offset in range(0, packed, BLOCK):
                data = read_bytes(
                    self.source.data, self.start + offset, min(BLOCK, packed - offset)
                )
                while left >= 0 and (block := inflater.decompress(data, BLOCK)):
                    data, left = inflater.unconsumed_tail, left - len(block)
                    yield block
        except zlib_ng.error as error:  # type: ignore[misc]  # its stub calls it an instance
            raise damaged(self.source.path, f"{self.name}: {first_line(error)}") from error
        if left:
            raise damaged(self.source.path, f"{self.name} unpacks to the wrong size")


class _RawWindow(io.RawIOBase):
    def __init__(self, source: ByteSource, start: int, size: int) -> None:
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

    def __init__(self, source: ByteSource, start: int, size: int) -> None:
        super().__init__(_RawWindow(source, start, size))
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))


@dataclass(slots=True, eq=False)
class Storage:
    """One mention of a storage. Those of the same storage have the same record."""

    cls: Global
    key: str
    count: int
    part: tuple[str, int, int] | None = None  # an old view of a storage: its key, offset and count
    record: Record = field(init=False)


@dataclass(eq=False)
class Archive:
    pickle: Pickle
    data: bytes  # what the pickle's spans point into
    constants: Pickle | None = None  # of TorchScript, as is `code`
    code: dict[str, Record] = field(default_factory=dict)


def load(source: ArchiveFile, start: int, size: int, *, to_edit: bool = False) -> Archive:
    """Parse the archive that fills this part of the file. No tensor's data is read."""
    head = read_bytes(source.data, start, min(size, 2))
    if head == b"PK":
        return _Zip(source, start, size).load(to_edit)
    if not head.startswith((b"\x80", b"L1")):
        raise UnsupportedError("torch.save did not write it")
    return _load_legacy(source, start, size, to_edit)


def storages_in(pickle: Pickle) -> list[Storage]:
    return [value for _, value in pickle.persistent if isinstance(value, Storage)]


def _persistent(given: Any) -> Any:
    match given:
        case ("storage", Global() as cls, str() | int() as key, _, int(count), *rest) if count >= 0:
            match rest:
                case [] | [None]:
                    return Storage(cls, str(key), count)
                case [(str() | int() as name, int(offset), int(length))]:
                    return Storage(cls, str(key), count, (str(name), offset, length))
        case ("module", Global() | Node() as cls, *_):  # with its source code, which is dropped
            return cls
    raise UnsupportedError("its pickle refers to data in a way that torch.save does not")


class _Zip:
    def __init__(self, source: ArchiveFile, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size
        with zipfile.ZipFile(Window(source.data, start, size)) as archive:
            infos = archive.infolist()
        pickles = (i.filename for i in infos if i.filename.partition("/")[2] == "data.pkl")
        folder = next(pickles, "").removesuffix("data.pkl")
        self.infos = {info.filename.removeprefix(folder): info for info in infos}
        self.big_endian = False
        self.big_endian = "byteorder" in self.infos and read_text(self.record("byteorder")) == "big"

    def load(self, to_edit: bool) -> Archive:
        archive = Archive(*self._pickle("data", to_edit))
        if "constants.pkl" in self.infos:
            archive.constants = self._pickle("constants", False)[0]
            names = (n for n in self.infos if n.startswith("code/") and n.endswith(".py"))
            archive.code = {name: self.record(name) for name in names}
        return archive

    def _pickle(self, name: str, to_edit: bool) -> tuple[Pickle, bytes]:
        data = _read_whole(self.record(f"{name}.pkl"))
        pickle = parse(io.BytesIO(data), _persistent, to_edit=to_edit)
        records: dict[str, Record] = {}
        for storage in storages_in(pickle):
            if storage.key not in records:
                records[storage.key] = self.record(f"{name}/{storage.key}")
            record = storage.record = records[storage.key]
            element = element_of(storage.cls)
            if element and element.size_of(storage.count) > record.size:
                raise ValueError(f"{record.name} is too short")
        return pickle, data

    def record(self, name: str) -> Record:
        if not (info := self.infos.get(name)):
            raise ValueError(f"{name} is missing")
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if info.flag_bits & 1 or not (deflated or info.compress_type == zipfile.ZIP_STORED):
            raise ValueError(f"{name} is encrypted or packed in a way that torch cannot read")
        if not 0 <= info.header_offset <= self.size - LOCAL_HEADER.size:
            raise ValueError(f"{name} lies outside the file")
        header = read_bytes(self.source.data, self.start + info.header_offset, LOCAL_HEADER.size)
        signature, *_, name_size, extra_size = LOCAL_HEADER.unpack(header)
        offset = info.header_offset + LOCAL_HEADER.size + name_size + extra_size
        packed = info.compress_size if deflated else info.file_size
        # Deflate cannot shrink anything by more than 1032 to 1.
        if signature != b"PK\3\4" or offset + packed > self.size or info.file_size > 1032 * packed:
            raise ValueError(f"{name} is not as the zip's directory says")
        record = Record(self.source, name, self.start + offset, info.file_size, info.CRC)
        record.deflated_size, record.big_endian = packed if deflated else None, self.big_endian
        return record


def _read_whole(record: Record) -> bytes:
    if record.size > MAX_PICKLE_BYTES:
        raise LimitError(MAX_PICKLE_BYTES, "bytes of pickle")
    if record.size > 1e6 + MAX_INFLATION * (record.deflated_size or record.size):
        raise LimitError(MAX_INFLATION, "to 1 for the compression of a pickle")
    return record.read_all()


def read_text(record: Record) -> str:
    return _read_whole(record).decode(errors="replace")


def _load_legacy(source: ArchiveFile, start: int, size: int, to_edit: bool) -> Archive:
    """Parse the layout before torch 1.6: five pickles, then each storage's length and values."""
    stream = Window(source.data, start, min(size, MAX_PICKLE_BYTES))
    next_pickle = partial(parse, stream, _persistent, to_edit=to_edit)
    try:
        if next_pickle().root != _LEGACY_MAGIC:
            raise UnsupportedError("torch.save did not write it")
        _version, _system, pickle, keys = (next_pickle() for _ in range(4))
    except ValueError:
        if stream.tell() == MAX_PICKLE_BYTES:
            raise LimitError(MAX_PICKLE_BYTES, "bytes of pickle") from None
        raise
    storages = storages_in(pickle)
    by_key = {storage.key: storage for storage in reversed(storages)}
    records: dict[str, Record] = {}
    offset = keys.span.end
    for key in sequence(keys.root):
        if not isinstance(key, str | int) or not (storage := by_key.get(str(key))):
            raise ValueError("it lists a storage that it does not use")
        if not (element := element_of(storage.cls)):
            raise UnsupportedError(f"it holds a {storage.cls}, which fpconv does not know")
        length = element.size_of(storage.count)
        if offset + 8 + length > size:
            raise ValueError("it ends before its tensors do")
        if int.from_bytes(read_bytes(source.data, start + offset, 8), "little") != storage.count:
            raise ValueError("a storage has the wrong length")
        records[storage.key] = Record(source, storage.key, start + offset + 8, length)
        offset += 8 + length
    for storage in storages:
        if storage.key not in records:
            raise ValueError("a storage is missing")
        storage.record = records[storage.key]
        if storage.part:
            storage.record = records.setdefault(storage.part[0], _part_of(storage, *storage.part))
            storage.count = storage.part[2]
    return Archive(pickle, read_bytes(source.data, start, pickle.span.end))


def _part_of(storage: Storage, name: str, offset: int, count: int) -> Record:
    whole = storage.record
    if not 0 <= offset <= offset + count <= storage.count:
        raise ValueError("a view lies outside its storage")
    each = whole.size // max(storage.count, 1)
    return Record(whole.source, name, whole.start + offset * each, count * each)
