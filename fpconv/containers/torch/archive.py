"""What `torch.save` and `torch.jit.save` write: a pickle, and the storages that it refers to."""

import io
import struct
import zipfile
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fpconv.containers.torch.dtypes import element_of
from fpconv.containers.torch.limits import (
    MAX_INFLATION,
    MAX_PICKLE_BYTES,
    LimitError,
    UnsupportedError,
)
from fpconv.containers.torch.parser import parse
from fpconv.containers.torch.pickles import Global, Node, Pickle, sequence
from fpconv.containers.torch.records import Record, Source, Window

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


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


def load(source: Source, start: int, size: int, *, to_edit: bool = False) -> Archive:
    """The archive that fills this part of the file. No tensor's data is read."""
    head = source.bytes_at(start, min(size, 2))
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
    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source, self.start, self.size = source, start, size
        with zipfile.ZipFile(Window(source, start, size)) as archive:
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
        header = self.source.bytes_at(self.start + info.header_offset, LOCAL_HEADER.size)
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


def _load_legacy(source: Source, start: int, size: int, to_edit: bool) -> Archive:
    """Five pickles, then each storage's length and values."""
    stream = Window(source, start, min(size, MAX_PICKLE_BYTES))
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
        if int.from_bytes(source.bytes_at(start + offset, 8), "little") != storage.count:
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
    return Archive(pickle, source.bytes_at(start, pickle.span.end))


def _part_of(storage: Storage, name: str, offset: int, count: int) -> Record:
    whole = storage.record
    if not 0 <= offset <= offset + count <= storage.count:
        raise ValueError("a view lies outside its storage")
    each = whole.size // max(storage.count, 1)
    return Record(whole.source, name, whole.start + offset * each, count * each)
