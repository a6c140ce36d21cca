"""NumPy's .npy: one array."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fpconv.arrays.strided import Strided, gather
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
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import OutputFile, Reader


def read(path: Path, options: ReadOptions) -> Checkpoint:
    hint = options.source_format
    with path.open("rb") as stream:
        header = npy_header.read_header(stream, str(path), path.stat().st_size, hint)
    dtype = header.dtype
    file = Reader(path)
    tensor = Tensor(path.stem, header.shape, dtype, values_of(file.read_into, header, dtype))
    warnings = [header.notice] if header.notice else []
    return Checkpoint(path, "npy", [tensor], warnings=warnings, release=file.close)


def values_of(read_into: Callable[[Words, int], None], header: Header, dtype: DType) -> Read:
    """`read_into` fills a buffer from an offset in the file."""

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
        return buffer & (1 << dtype.bits) - 1 if 0 < dtype.bits < 8 else buffer

    return read_values


class Output(Writer):
    stores = staticmethod(npy_header.stores)

    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        entry = self.only_entry("a .npy file")
        self._header = npy_header.encode_header(entry, source.path)
        self.size = len(self._header) + entry.tensor.count * entry.dtype.word.itemsize
        self.warnings += npy_header.loading_advice(entries, "np.load(FILE)")

    def open(self, path: Path) -> list[Write]:
        file = OutputFile(path, self.size)
        self.resources.callback(file.close)
        file.write(self._header, 0)
        dtype = self.entries[0].dtype
        return [file.values_at(len(self._header), replace(dtype, bits=max(dtype.bits, 8)))]
