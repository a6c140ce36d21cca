"""NumPy's .npy: one array."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np

from fpconv.arrays.strided import read_range
from fpconv.containers import npy_header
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
from fpconv.containers.npy_header import Header
from fpconv.containers.positional import OutputFile, Reader
from fpconv.errors import UsageError
from fpconv.kernels.conversion import Words


def read(path: Path, options: ReadOptions) -> Checkpoint:
    hint = options.source_format
    with path.open("rb") as stream:
        header = npy_header.read_header(stream, str(path), path.stat().st_size, hint)
    dtype = header.dtype
    if hint and dtype.format != hint:
        # People also keep bfloat16 and float8 patterns in integer arrays.
        if "int" not in dtype.name or dtype.word != DType.of(hint).word:
            raise UsageError(f"{path}: it holds {dtype.name}, not {hint}; leave out --from")
        dtype = DType.of(hint)
    file = Reader(path)

    def in_c_order(start: int, buffer: Words) -> Words:
        file.read_into(buffer, header.data_start + start * buffer.itemsize)
        return in_native_order(buffer, header)

    values = in_fortran_order(lambda: path.open("rb"), header) if header.fortran else in_c_order
    tensor = Tensor(path.stem, header.shape, dtype, masked(values, dtype))
    warnings = [header.notice] if header.notice else []
    return Checkpoint(path, "npy", [tensor], warnings=warnings, release=file.close)


def in_native_order(buffer: Words, header: Header) -> Words:
    return buffer if header.on_disk.isnative else buffer.byteswap(inplace=True)


def masked(values: Read, dtype: DType) -> Read:
    """A value of less than a byte has a byte to itself here, whose other bits mean nothing."""
    if dtype.bits >= 8:
        return values
    return lambda start, buffer: values(start, buffer) & (1 << dtype.bits) - 1


def in_fortran_order(
    opened: Callable[[], AbstractContextManager[IO[bytes]]], header: Header
) -> Read:
    """C order jumps all over such a file, so it is mapped, on first use."""

    @cache
    def mapped() -> Words:
        with opened() as file:
            array = np.memmap(file, header.on_disk, "r", header.data_start, header.shape, "F")
        return np.asarray(array)

    return lambda start, buffer: read_range(mapped(), start, buffer)


class Output(Writer):
    stores = staticmethod(npy_header.stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        entry = self.only_entry("a .npy file")
        self._header = npy_header.encode_header(entry)
        self.size = len(self._header) + entry.tensor.count * entry.dtype.word.itemsize
        self.warnings += npy_header.loading_advice(entries, "np.load(FILE)")

    def open(self, path: Path) -> list[Write]:
        file = OutputFile(path, self.size)
        self.resources.callback(file.close)
        file.write(self._header, 0)
        dtype = self.entries[0].dtype
        return [file.values_at(len(self._header), replace(dtype, bits=max(dtype.bits, 8)))]
