"""GGUF: typed metadata, a list of tensors, then their aligned bytes.

It follows docs/gguf.md of github.com/ggml-org/ggml. The `gguf` package numbers the types. Its own
reader takes seconds over a vocabulary, and its writer wants whole tensors in order.
"""

import mmap
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType, GGUFValueType, LlamaFileType

from fpconv.containers.base import Checkpoint, DType, Entry, ReadOptions, Tensor, Write, Writer
from fpconv.containers.registry import GGUF
from fpconv.core.errors import InputError, first_line
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fpconv.core.gates import Unread
from fpconv.storage.positional import Reader

Metadata = Mapping[str, bytes]  # each value as the file has it, after the number of its type

MAX_HEADER_BYTES = 250_000_000
MAX_DIMENSIONS = 4


def _blocks(kind: GGMLQuantizationType) -> DType:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return DType(kind.name.lower(), 8 * size, block=values)


DTYPES = {
    GGMLQuantizationType.F16: DType.of(FLOAT16),
    GGMLQuantizationType.BF16: DType.of(BFLOAT16),
    GGMLQuantizationType.F32: DType.of(FLOAT32),
    GGMLQuantizationType.F64: DType.of(FLOAT64),
    **{GGMLQuantizationType[f"I{bits}"]: DType(f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{
        kind: _blocks(kind)
        for kind in GGMLQuantizationType
        if kind.name in ("Q8_0", "MXFP4", "NVFP4")
    },
}
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
_FILE_TYPES = {
    "float16": LlamaFileType.MOSTLY_F16,
    "bfloat16": LlamaFileType.MOSTLY_BF16,
    "q8_0": LlamaFileType.MOSTLY_Q8_0,
    "mxfp4": LlamaFileType.MOSTLY_MXFP4_MOE,
    "nvfp4": LlamaFileType.MOSTLY_NVFP4,
}
_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by type
_LENGTH = struct.Struct("<Q")


def encode_value(value: Any, kind: GGUFValueType) -> bytes:
    """Encode one value of the metadata. An array's items take the type of its first."""
    head, items = struct.pack("<I", kind), [value]
    if kind == GGUFValueType.ARRAY:
        items, kind = value, GGUFValueType.get_type(value[0])
        head += struct.pack("<IQ", kind, len(items))
    if kind == GGUFValueType.STRING:
        return head + _encode_strings(items)
    return head + struct.pack(f"<{len(items)}{_CODES[kind]}", *items)


def _encode_strings(texts: Sequence[str]) -> bytes:
    joined = bytearray()
    for data in map(str.encode, texts):
        joined += _LENGTH.pack(len(data))
        joined += data
    return bytes(joined)


def find_value(metadata: Metadata, key: str) -> Any:
    """Decode a value of the metadata. Return None if it is absent."""
    if not (data := metadata.get(key)):
        return None
    header = _Cursor(data)
    kind, count, is_array = header.value_type()
    if kind == GGUFValueType.STRING:
        items = [header.text().decode(errors="replace") for _ in range(count)]
    else:
        items = list(header.numbers(f"{count}{_CODES[kind]}"))
    return items if is_array else items[0]


class _Cursor:
    """Reads a header from front to back. Raises ValueError or struct.error where it is damaged."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data, self.position = data, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self.data, self.position)
        self.position += struct.calcsize(f"<{codes}")
        return values

    def text(self) -> bytes:
        start = self.position + _LENGTH.size
        self._skip(GGUFValueType.STRING, 1)
        return self.data[start : self.position]

    def value_type(self) -> tuple[int, int, bool]:
        """Read the type of a value's items, their number, and whether they are an array."""
        (kind,) = self.numbers("I")
        is_array = kind == GGUFValueType.ARRAY
        kind, count = self.numbers("IQ") if is_array else (kind, 1)
        return kind, count, is_array

    def value(self) -> bytes:
        start = self.position
        self._skip(*self.value_type()[:2])
        return self.data[start : self.position]

    def _skip(self, kind: int, count: int) -> None:
        data, position = self.data, self.position
        if kind in _CODES:
            position += count * struct.calcsize(_CODES[kind])
        elif kind != GGUFValueType.STRING:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        elif count > len(data) // _LENGTH.size:
            position = len(data) + 1
        else:
            for _ in range(count):
                position += _LENGTH.size + _LENGTH.unpack_from(data, position)[0]
        if position > len(data):
            raise ValueError("it is truncated, or a length in its header is wrong")
        self.position = position


def read(path: Path, options: ReadOptions) -> Checkpoint:
    size, file = path.stat().st_size, Reader(path)
    checkpoint = Checkpoint(path, GGUF, [], release=file.close)
    try:
        with (
            path.open("rb") as opened,
            mmap.mmap(
                opened.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ
            ) as data,
        ):
            checkpoint.origin, listed, start = _read_header(path, _Cursor(data))
        end = 0
        for offset, name, shape, number in sorted(listed):
            if number not in DTYPES:
                checkpoint.unread.append(_unread(name, number))
                continue
            dtype = DTYPES[number]
            if shape[-1] % dtype.block:
                raise ValueError(f"the rows of {name} are not whole blocks")
            if offset < end:
                raise ValueError(f"{name} overlaps another tensor")
            shape = (*shape[:-1], shape[-1] // dtype.block)
            end = offset + dtype.size_of(prod(shape))
            checkpoint.tensors.append(
                Tensor(name, shape, dtype, file.values_at(start + offset, dtype))
            )
        if listed and start + max(end, max(listed)[0]) > size:
            raise ValueError("it is truncated")
    except (ValueError, struct.error, OverflowError) as error:
        cause = first_line(error) if type(error) is ValueError else "its header is malformed"
        raise InputError(
            f"{path}: not a whole GGUF file ({cause}); download or save it again"
        ) from error
    return checkpoint


def _read_header(path: Path, header: _Cursor) -> tuple[Metadata, list[tuple[Any, ...]], int]:
    """Return the metadata, each tensor's offset, name, shape and type, and the data's start."""
    _, version, tensors, keys = header.numbers("4sIQQ")
    if version not in (2, 3):
        raise InputError(
            f"{path}: fpconv reads only little-endian GGUF of versions 2 and 3; "
            "convert the original model again"
        )
    metadata: dict[str, bytes] = {}
    for _ in range(keys):
        if (key := header.text().decode()) in metadata:
            raise ValueError("its metadata gives a key twice")
        metadata[key] = header.value()
    if find_value(metadata, gguf.Keys.Split.LLM_KV_SPLIT_COUNT) not in (None, 0, 1):
        raise InputError(
            f"{path}: this is one part of a split model; join them with llama-gguf-split --merge"
        )
    listed = {}
    for _ in range(tensors):
        name, (rank,) = header.text().decode(), header.numbers("I")
        if name in listed or rank > MAX_DIMENSIONS:
            raise ValueError(f"{name:.64} is listed twice, or has too many dimensions")
        *shape, number, offset = header.numbers(f"{rank}QIQ")
        listed[name] = offset, name, tuple(reversed(shape)) or (1,), number
    return metadata, list(listed.values()), _align(header.position, metadata)


def _unread(name: str, number: int) -> Unread:
    kind = next((each.name for each in GGMLQuantizationType if each == number), f"type {number}")
    return Unread(name, f"it is {kind}, which fpconv does not read")


def _align(offset: int, metadata: Metadata) -> int:
    step = find_value(metadata, gguf.Keys.General.ALIGNMENT) or gguf.GGUF_DEFAULT_ALIGNMENT
    if not (isinstance(step, int) and 0 < step <= 1 << 20 and step.bit_count() == 1):
        raise ValueError("its alignment is no small power of two")
    return -(-offset // step) * step


class GgufWriter(Writer):
    """Writes tensors under the metadata that is its source's `origin`."""

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        metadata = {**source.origin, gguf.Keys.General.FILE_TYPE: self._file_type()}
        header = [struct.pack("<4sIQQ", b"GGUF", gguf.GGUF_VERSION, len(entries), len(metadata))]
        for key, value in metadata.items():
            header += _encode_strings([key]), value
        self._offsets, end = [], 0
        for entry in entries:
            tensor, dtype, _ = entry
            shape = (tensor.shape[-1] * dtype.block, *tensor.shape[-2::-1])
            header.append(_encode_strings([tensor.local_name]))
            header.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, _KINDS[dtype], end))
            self._offsets.append(end)
            end = _align(end + entry.size, metadata)
        self._header = b"".join(header)
        self._start = _align(len(self._header), metadata)
        self.size = self._start + end

    def _file_type(self) -> bytes:
        """Name the type of most values, which is only ever shown."""
        values = Counter({"": 0})
        for tensor, dtype, _ in self.entries:
            values[dtype.name] += tensor.count * dtype.block
        commonest = _FILE_TYPES.get(values.most_common(1)[0][0], LlamaFileType.ALL_F32)
        return encode_value(commonest, GGUFValueType.UINT32)

    @staticmethod
    def stores(dtype: DType) -> bool:
        return dtype in _KINDS

    def open(self, path: Path) -> list[Write]:
        file = self.create(path)
        file.write(b"\0", self.size - 1)  # the last tensor is padded too
        file.write(self._header, 0)
        return [
            file.values_at(self._start + offset, entry.dtype)
            for offset, entry in zip(self._offsets, self.entries, strict=True)
        ]
