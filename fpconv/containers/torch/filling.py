"""Getting values into the storages of an output file, whatever the views that show them."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from itertools import pairwise

import numpy as np

from fpconv.arrays.strided import Strided, scatter
from fpconv.containers.base import DType, Write
from fpconv.containers.torch.checksum import BLOCK, Checksum
from fpconv.containers.torch.dtypes import part_size
from fpconv.containers.torch.records import Record
from fpconv.containers.torch.views import BAND
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import OutputFile


@dataclass(slots=True, eq=False)
class NewStorage:
    dtype: DType
    size: int
    copy_of: Record | None = None
    views: dict[Strided, int] = field(default_factory=dict)  # with the entry that writes each
    start: int = 0
    checksum: Checksum = field(default_factory=Checksum)

    def settle(self) -> None:
        """If one view shows all of it in order, the others need not be written."""
        for view, entry in self.views.items():
            if view.in_c_order and self.dtype.size_of(view.count) == self.size:
                self.views = {view: entry}
                return
        if self.copy_of:
            self.views = {}

    @property
    def views_overlap(self) -> bool:
        bounds = sorted((view.offset, view.end) for view in self.views)
        return any(end > start for (_, end), (start, _) in pairwise(bounds))


@dataclass(slots=True)
class _Band:
    storage: NewStorage
    view: Strided
    start: int
    words: Words
    filled: int = 0


class Filler:
    """`patched` is the output once more, for what must be read back."""

    def __init__(self, file: OutputFile, patched: FileIO) -> None:
        self._file, self._patched = file, patched
        self._bands: dict[int, _Band] = {}  # what each thread has yet to scatter
        self._lock = threading.Lock()

    def writes(self, storage: NewStorage) -> Iterator[tuple[int, Write]]:
        storage.checksum = Checksum()
        in_runs = all(view.in_c_order for view in storage.views) and not storage.views_overlap
        for view, entry in storage.views.items():
            if in_runs:
                yield entry, partial(self.write_run, storage, view.offset)
            else:
                yield entry, partial(self._collect, storage, view)

    def write_run(self, storage: NewStorage, offset: int, start: int, words: Words) -> None:
        at = (offset + start) * words.itemsize
        storage.checksum.add(words, at)
        self._file.write(words.view(np.uint8).data, storage.start + at)

    def _collect(self, storage: NewStorage, view: Strided, start: int, words: Words) -> None:
        thread = threading.get_ident()
        band = self._bands.pop(thread, None)
        if band and not (
            band.view is view
            and band.start + band.filled == start
            and band.filled + words.size <= band.words.size
        ):
            self._scatter(band)
            band = None
        if band is None:
            size = max(min(BAND - start % BAND, view.count - start), words.size)
            band = _Band(storage, view, start, np.empty(size, words.dtype))
        band.words[band.filled : band.filled + words.size] = words
        band.filled += words.size
        if band.filled == band.words.size:
            self._scatter(band)
        else:
            self._bands[thread] = band

    def _scatter(self, band: _Band) -> None:
        words = band.words[: band.filled]
        fetch, store = (
            partial(self._move, how, band.storage.start)
            for how in (self._patched.readinto, self._patched.write)
        )
        with self._lock:
            scatter(fetch, store, band.view, band.start, words)

    def _move(
        self, how: Callable[[memoryview], int | None], first: int, run: Words, index: int
    ) -> None:
        self._patched.seek(first + index * run.itemsize)
        rest = run.view(np.uint8).data
        while rest and (count := how(rest)):
            rest = rest[count:]

    def finish(self, storage: NewStorage) -> int:
        """Writes what no entry did, and returns the storage's CRC."""
        while self._bands:
            self._scatter(self._bands.popitem()[1])
        if (old := storage.copy_of) and not storage.views:
            for offset in range(0, storage.size, BLOCK):
                block = np.empty(min(BLOCK, storage.size - offset), np.uint8)
                old.read_into(block, offset)
                if old.big_endian:
                    size = part_size(storage.dtype)
                    block[: block.size // size * size].view(f"u{size}").byteswap(inplace=True)
                self.write_run(storage, 0, offset, block)
        read_back = partial(self._move, self._patched.readinto, storage.start)
        return storage.checksum.finish(storage.size, read_back)
