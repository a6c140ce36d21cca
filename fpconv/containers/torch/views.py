"""A tensor's values in its storage, read in C order."""

import threading
from dataclasses import dataclass

import numpy as np

from fpconv.arrays.strided import Strided, gather
from fpconv.containers.base import DType, Read
from fpconv.containers.torch.dtypes import part_size
from fpconv.containers.torch.records import Record
from fpconv.kernels.conversion import Words

# A few rows of a transposed matrix lie all over its storage, so many are moved at once.
BAND = 1 << 21  # values


@dataclass(frozen=True, slots=True)
class View:
    record: Record
    dtype: DType
    place: Strided
    negated: bool = False  # torch only notes these two, and leaves the storage as it is
    conjugated: bool = False

    def reader(self, bands: "Bands | None" = None) -> Read:
        if self.place.in_c_order:
            return self._read_run
        return (lambda start, buffer: bands.read(self, start, buffer)) if bands else self.gather

    def _read_run(self, start: int, buffer: Words) -> Words:
        self.record.read_into(buffer, (self.place.offset + start) * buffer.itemsize)
        return self._resolved(buffer)

    def gather(self, start: int, buffer: Words) -> Words:
        def fetch(run: Words, index: int) -> None:
            self.record.read_into(run, index * run.itemsize, scattered=True)

        return self._resolved(gather(fetch, self.place, start, buffer))

    def _resolved(self, buffer: Words) -> Words:
        if self.record.big_endian or self.negated or self.conjugated:
            parts = buffer.view(f"u{part_size(self.dtype)}")
            if self.record.big_endian:
                parts.byteswap(inplace=True)
            sign = 1 << 8 * parts.itemsize - 1
            if self.negated and "int" in self.dtype.name:
                np.negative(parts, out=parts)
            elif self.negated:
                parts ^= sign
            if self.conjugated:
                parts[1::2] ^= sign
        return buffer


class Bands:
    """What each thread has read ahead, of one view that is not in C order."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[View, int, Words]] = {}

    def clear(self) -> None:
        self._held.clear()

    def read(self, view: View, start: int, buffer: Words) -> Words:
        thread, end = threading.get_ident(), start + buffer.size
        held, first, band = self._held.pop(thread, (None, 0, buffer))
        if held is not view or start < first or end > first + band.size:
            del band
            size = max(min(BAND - start % BAND, view.place.count - start), buffer.size)
            first, band = start, view.gather(start, np.empty(size, buffer.dtype))
        buffer[:] = band[start - first : end - first]
        if end < first + band.size:
            self._held[thread] = view, first, band
        return buffer
