"""safetensors: a JSON header, then the tensors' bytes end to end.

It follows the format that github.com/huggingface/safetensors describes.
"""

import json
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

from fpconv.containers.base import Checkpoint, DType, Entry, ReadOptions, Tensor, Write, Writer
from fpconv.containers.detect import SLICE_FILE
from fpconv.containers.registry import SAFETENSORS
from fpconv.core.errors import InputError, OutputError, first_line
from fpconv.core.formats import get_format
from fpconv.storage.positional import Reader

MAX_HEADER_BYTES = 100_000_000  # the library's own limit
MAX_DIMENSIONS = 1000


def _float(name: str) -> DType:
    return DType.of(get_format(name))


# In the format's own order. Files list the last first, which keeps every tensor aligned.
DTYPES = {
    "BOOL": DType("bool", 8),
    "F4": _float("e2m1"),
    "F6_E2M3": _float("e2m3"),
    "F6_E3M2": _float("e3m2"),
    "U8": DType("uint8", 8),
    "I8": DType("int8", 8),
    "F8_E5M2": _float("e5m2"),
    "F8_E4M3": _float("e4m3fn"),
    "F8_E8M0": _float("e8m0"),
    "F8_E4M3FNUZ": _float("e4m3fnuz"),
    "F8_E5M2FNUZ": _float("e5m2fnuz"),
    "I16": DType("int16", 16),
    "U16": DType("uint16", 16),
    "F16": _float("fp16"),
    "BF16": _float("bf16"),
    "I32": DType("int32", 32),
    "U32": DType("uint32", 32),
    "F32": _float("fp32"),
    "C64": DType("complex64", 64),
    "F64": _float("fp64"),
    "I64": DType("int64", 64),
    "U64": DType("uint64", 64),
}
_TAGS = {dtype.name: tag for tag, dtype in DTYPES.items()}
_RANKS = {dtype.name: -rank for rank, dtype in enumerate(DTYPES.values())}

# Metadata that holds a SHA-256 of all that follows the header, and how each is spelled.
_HASH_PREFIXES = {"sshs_model_hash": "", "modelspec.hash_sha256": "0x"}
_STALE_HASH = "sshs_legacy_hash"
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def read(path: Path, options: ReadOptions) -> Checkpoint:
    checkpoint = read_from(Reader(path))
    corners = slice_corners(checkpoint)
    if corners and (SLICE_FILE.fullmatch(path.name) or any(map(any, corners.values()))):
        raise InputError(
            f"{path}: it holds one rank's slices of a distributed checkpoint; name the folder that "
            "has every rank's files, under the names that torch gave them"
        )
    return checkpoint


def slice_corners(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Return where each tensor starts in its whole, if `HuggingFaceStorageWriter` wrote it."""
    try:
        table = json.loads(checkpoint.metadata.get("DCP_SHARDING_INFO", "{}"))
        return {name: tuple(entry["saved_offsets"]) for name, entry in table.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{checkpoint.path}: its DCP_SHARDING_INFO is malformed; save it again"
        ) from error


def read_from(file: Reader) -> Checkpoint:
    path, tensors = file.path, []
    try:
        header, data_start = _read_header(path)
        metadata = header.pop("__metadata__", None)
        metadata = {} if metadata is None else metadata
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata holds what is not a string")
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = _type_of(path, name, entry)
            start, stop = entry["data_offsets"]
            if start != end:
                raise ValueError(f"the offsets of {name} leave a gap or overlap")
            if prod(shape) * dtype.bits != 8 * (stop - start):
                raise ValueError(f"the shape of {name} does not fit its bytes")
            tensors.append(Tensor(name, shape, dtype, file.values_at(data_start + start, dtype)))
            end = stop
        if data_start + end != path.stat().st_size:
            raise ValueError("it is truncated, or has bytes that its header does not list")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = first_line(error) if type(error) is ValueError else "its header is malformed"
        raise InputError(
            f"{path}: not a whole safetensors file ({cause}); download or save it again"
        ) from error
    return Checkpoint(path, SAFETENSORS, tensors, metadata, release=file.close)


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the header, and where the data starts. The library would map the whole file."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("its header gives a name twice")
        return members

    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > path.stat().st_size:
            raise ValueError("it is truncated, or its header's length is wrong")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        return json.loads(file.read(length).decode(), object_pairs_hook=without_repeats), 8 + length


def _type_of(path: Path, name: str, entry: dict[str, Any]) -> tuple[tuple[int, ...], DType]:
    shape = entry["shape"]
    name.encode()  # JSON can spell half a character
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"{name} is over the limit of {MAX_DIMENSIONS:,} dimensions")
    if not all(type(n) is int and 0 <= n < 1 << 64 for n in shape + entry["data_offsets"]):
        raise ValueError(f"the shape or the offsets of {name} are not counts")
    if entry["dtype"] not in DTYPES:
        raise InputError(f"{path}: {name} has the type {entry['dtype']}; upgrade fpconv")
    return tuple(shape), DTYPES[entry["dtype"]]


class SafetensorsWriter(Writer):
    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        self._metadata = dict(source.metadata)
        if self._metadata.pop(_STALE_HASH, None) is not None:
            self.warnings.append(f"{_STALE_HASH} was dropped from the metadata: it no longer holds")
        self._offsets = [0] * len(entries)
        self._members: list[str] = []  # of the header, as JSON: far smaller than as objects
        end = 0
        keys = [(_RANKS[dtype.name], tensor.local_name) for tensor, dtype, _ in entries]
        for index in sorted(range(len(entries)), key=keys.__getitem__):
            tensor, dtype, _ = entries[index]
            self._offsets[index], end = end, end + entries[index].size
            self._members.append(
                f'{_to_json(tensor.local_name)}:{{"dtype":"{_TAGS[dtype.name]}",'
                f'"shape":[{",".join(map(str, tensor.shape))}],'
                f'"data_offsets":[{self._offsets[index]},{end}]}}'
            )
        if any(name == "__metadata__" for _, name in keys):
            raise OutputError(
                f"{source.path}: safetensors has no room for a tensor called __metadata__; "
                "write a .pt file"
            )
        try:
            self._header = self._encode_header("0" * 64)
        except UnicodeEncodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise OutputError(
                f"{source.path}: safetensors holds only valid Unicode, which {near!a} is not; "
                "write a .pt file"
            ) from error
        if len(self._header) > MAX_HEADER_BYTES:
            raise OutputError(
                f"{source.path}: too many tensors for one safetensors file; write a .pt file"
            )
        self.size = len(self._header) + end

    @staticmethod
    def stores(dtype: DType) -> bool:
        return dtype.name in _TAGS

    def _encode_header(self, digest: str) -> bytes:
        hashes = {
            key: lead + digest for key, lead in _HASH_PREFIXES.items() if key in self._metadata
        }
        metadata = [f'"__metadata__":{_to_json(self._metadata | hashes)}'] if self._metadata else []
        encoded = f"{{{','.join(metadata + self._members)}}}".encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    def open(self, path: Path) -> list[Write]:
        self._path, self._file = path, self.create(path)
        self._file.write(self._header, 0)
        return [
            self._file.values_at(len(self._header) + offset, entry.dtype)
            for offset, entry in zip(self._offsets, self.entries, strict=True)
        ]

    def finish(self) -> None:
        if _HASH_PREFIXES.keys() & self._metadata.keys():
            import hashlib

            with self._path.open("rb") as file:
                file.seek(len(self._header))
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            self._file.write(self._encode_header(digest), 0)
