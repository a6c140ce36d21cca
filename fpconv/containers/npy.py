"""NumPy's .npy, as `numpy.lib.format` specifies it: one array, alone or in a .npz.

NumPy's own reader fails on the headers that `np.save` writes for some of ml_dtypes' types.
"""

import ast
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from fpconv.arrays.dtypes import format_of, has_dtype
from fpconv.arrays.strided import Strided, gather
from fpconv.containers.base import (
    Checkpoint,
    DType,
    Entry,
    Read,
    ReadOptions,
    Tensor,
    Write,
    Writer,
)
from fpconv.containers.registry import NPY
from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import BFLOAT16, BY_NAME, Format
from fpconv.kernels.conversion import Words, word_type
from fpconv.storage.positional import Reader

MAX_HEADER_BYTES = 100_000
MAX_DIMENSIONS = 64  # NumPy's own


class PickledArrayError(InputError):
    """An array of Python objects."""


class _OverLimit(ValueError):
    pass


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    fortran: bool
    on_disk: np.dtype[Any]  # the words, in the file's byte order
    data_start: int
    notice: str | None
    values: int

    @property
    def file_size(self) -> int:
        return self.data_start + self.values * self.on_disk.itemsize


def read_header(file: IO[bytes], where: str, size: int, hint: Format | None) -> Header:
    """Read and check a header. `size` is the whole file's, and `hint` is what --from says."""
    try:
        major, minor = npy_format.read_magic(file)
        if major not in (1, 2, 3) or minor:
            raise ValueError("no such version")
        length = int.from_bytes(file.read(2 if major == 1 else 4), "little")
        if length > MAX_HEADER_BYTES:
            raise _OverLimit(f"{MAX_HEADER_BYTES:,} bytes")
        text = file.read(length).decode("utf-8" if major > 2 else "latin-1")
        shape, fortran, stated, named = _parse(text)
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
        cause = f"over the limit of {error}" if isinstance(error, _OverLimit) else "damaged"
        raise InputError(f"{where}: its .npy header is {cause}; save the array again") from error
    if stated.hasobject:
        raise PickledArrayError(
            f"{where}: this is an array of pickled objects, which fpconv never runs; "
            "save it as plain numbers"
        )
    dtype, notice = _interpret(stated, named or hint, where)
    swapped = dtype.numpy is None and stated.byteorder == ">"
    on_disk = dtype.word.newbyteorder(">") if swapped else dtype.word
    fortran = fortran and len(shape) > 1
    header = Header(shape, dtype, fortran, on_disk, file.tell(), notice, prod(shape))
    if header.file_size != size:
        cause = "truncated" if size < header.file_size else "longer than its one array"
        raise InputError(
            f"{where}: it is {cause} ({size:,} bytes, not {header.file_size:,}); save it again"
        )
    return header


@lru_cache(256)  # the members of a .npz repeat a few headers many times
def _parse(text: str) -> tuple[tuple[int, ...], bool, np.dtype[Any], Format | None]:
    with warnings.catch_warnings(action="ignore"):  # damage can look like a bad escape
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 wrote 3L
    shape, fortran, descr = tuple(fields["shape"]), fields["fortran_order"], fields["descr"]
    if len(shape) > MAX_DIMENSIONS:
        raise _OverLimit(f"{MAX_DIMENSIONS} dimensions")
    if type(fortran) is not bool or not all(
        type(extent) is int and 0 <= extent < 1 << 63 for extent in shape
    ):
        raise ValueError("a bad shape")
    # np.save spells e5m2 as a float of one byte, and other writers give ml_dtypes' names.
    spelled = "float8_e5m2" if descr in ("<f1", "|f1") else str(descr)
    named = BY_NAME.get(spelled) if not hasattr(np, spelled) else None
    stated = (
        np.dtype(f"V{word_type(named).itemsize}") if named else npy_format.descr_to_dtype(descr)
    )
    return shape, fortran, stated, named


def _interpret(stated: np.dtype[Any], hint: Format | None, where: str) -> tuple[DType, str | None]:
    """Decide what the values are, with a notice if that is a guess."""
    anonymous = stated.kind == "V" and not stated.names
    # People also keep bfloat16 and float8 patterns in integer arrays.
    if hint and (anonymous or stated.kind in "iu") and word_type(hint).itemsize == stated.itemsize:
        return DType.of(hint), None
    if anonymous and stated.itemsize == 2:
        return DType.of(BFLOAT16), "2-byte values with no type (V2) were read as bfloat16"
    if anonymous and stated.itemsize == 1:
        raise UsageError(
            f"{where}: its 1-byte values have no type (V1); say which with --from, "
            "such as --from e4m3"
        )
    if fmt := format_of(stated):
        return DType.of(fmt), None
    if stated.kind in "biu" or (stated.kind == "c" and stated.isnative):
        return DType(stated.name, 8 * stated.itemsize), None
    return DType(str(stated), 8 * stated.itemsize, numpy=stated), None


def numpy_stores(dtype: DType) -> bool:
    if dtype.format:
        return has_dtype(dtype.format)
    return dtype.numpy is not None or dtype.name in np.sctypeDict


def _is_anonymous(dtype: DType) -> bool:
    return dtype.format is not None and not hasattr(np, dtype.name)


def encode_header(tensor: Tensor, dtype: DType, where: object) -> bytes:
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise InputError(
            f"{where}: {tensor.name} has over the {MAX_DIMENSIONS} dimensions that NumPy "
            "allows; write a .safetensors file"
        )
    return _encode_header(dtype, tensor.shape)


@lru_cache(4096)
def _encode_header(dtype: DType, shape: tuple[int, ...]) -> bytes:
    if dtype.numpy is not None:
        stated = dtype.numpy
    else:
        stated = np.dtype(f"V{dtype.word.itemsize}" if _is_anonymous(dtype) else dtype.name)
    fields = {"descr": npy_format.dtype_to_descr(stated), "fortran_order": False, "shape": shape}
    text = ascii(fields).encode()
    version, length_size = (1, 2) if len(text) < 65_000 else (2, 4)
    text += b" " * (-(len(text) + 9 + length_size) % 64) + b"\n"
    return npy_format.magic(version, 0) + len(text).to_bytes(length_size, "little") + text


def loading_advice(entries: Sequence[Entry], expression: str = "np.load(FILE)") -> list[str]:
    dtypes = {entry.dtype.name: entry.dtype for entry in entries}
    names = sorted(name for name, dtype in dtypes.items() if _is_anonymous(dtype))
    return [
        f"NumPy files cannot name {name}: load it with {expression}.view(ml_dtypes.{name})"
        for name in names
    ]


def read(path: Path, options: ReadOptions) -> Checkpoint:
    hint = options.source_format
    with path.open("rb") as stream:
        header = read_header(stream, str(path), path.stat().st_size, hint)
    file = Reader(path)
    tensor = Tensor(path.stem, header.shape, header.dtype, value_reader(file.read_into, header))
    warnings = [header.notice] if header.notice else []
    return Checkpoint(path, NPY, [tensor], warnings=warnings, release=file.close)


def value_reader(read_into: Callable[[Words, int], None], header: Header) -> Read:
    """Return an array's `read`. `read_into` fills a buffer from an offset in its file."""

    def fetch(run: Words, first: int) -> None:
        read_into(run, header.data_start + first * run.itemsize)

    def read_values(start: int, buffer: Words) -> Words:
        if header.fortran:
            strides = Strided.dense(header.shape[::-1]).strides[::-1]
            gather(fetch, Strided(0, header.shape, strides), start, buffer)
        else:
            fetch(buffer, start)
        if not header.on_disk.isnative:
            buffer.byteswap(inplace=True)
        # A value of less than a byte has a byte to itself here, whose other bits mean nothing.
        return buffer & (1 << bits) - 1 if 0 < (bits := header.dtype.bits) < 8 else buffer

    return read_values


class NpyWriter(Writer):
    stores = staticmethod(numpy_stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        entry = self.only_entry("a .npy file")
        self._header = encode_header(entry.tensor, entry.dtype, source.path)
        self.size = len(self._header) + entry.tensor.count * entry.dtype.word.itemsize
        self.warnings += loading_advice(entries)

    def open(self, path: Path) -> list[Write]:
        file = self.create(path)
        file.write(self._header, 0)
        dtype = self.entries[0].dtype
        return [file.values_at(len(self._header), replace(dtype, bits=max(dtype.bits, 8)))]
