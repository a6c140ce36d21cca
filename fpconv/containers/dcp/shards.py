"""Putting a tensor together from its chunks, a range at a time."""

import threading
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from fpconv.arrays.strided import Strided, boxes
from fpconv.containers.base import Read
from fpconv.containers.dcp.metadata import Extent, Item
from fpconv.containers.torch.archive import Archive, load
from fpconv.containers.torch.leaves import Leaf, as_tensor
from fpconv.containers.torch.limits import damaged, explained
from fpconv.containers.torch.records import Source
from fpconv.core.errors import InputError, some_of
from fpconv.kernels.conversion import Words
from fpconv.kernels.scratch import scratch
from fpconv.storage.positional import Reader

_MAX_OPEN = 32


class Shards:
    """The .distcp files. Every rank has one, and each tensor may lie in all of them."""

    def __init__(self, folder: Path, items: list[Item]) -> None:
        needed: Counter[str] = Counter()
        for file, offset, length in (chunk.extent for item in items for chunk in item.chunks):
            needed[file] = max(needed[file], offset + length)
        if missing := sorted(file for file in needed if not (folder / file).is_file()):
            raise InputError(
                f"{folder}: a shard is missing ({some_of(missing)}); "
                "copy the .distcp files of every rank into this folder"
            )
        for file, size in needed.items():
            if (folder / file).stat().st_size < size:
                raise damaged(folder / file, "it ends before its tensors do")
        self.sources = {
            file: Source(folder / file, partial(self._read_into, Reader(folder / file)))
            for file in sorted(needed)
        }
        self._users: Counter[Reader] = Counter()  # of each open file, the least recently used first
        self._lock = threading.Lock()

    def _read_into(self, file: Reader, buffer: Words, offset: int) -> None:
        with self._lock:
            self._users[file] = self._users.pop(file, 0) + 1
            if len(self._users) > _MAX_OPEN:
                self._close([file for file, users in self._users.items() if not users][:1])
        try:
            file.read_into(buffer, offset)
        finally:
            with self._lock:
                self._users[file] -= 1

    def _close(self, files: list[Reader]) -> None:
        for file in files:
            del self._users[file]
            file.close()

    def load(self, extent: Extent) -> Archive:
        return load(self.sources[extent.file], extent.offset, extent.length)

    def verify(self) -> None:
        for source in self.sources.values():
            source.verify()

    def release(self) -> None:
        self._close(list(self._users))
        for source in self.sources.values():
            source.release()


class Assembled:
    """A tensor's `read`."""

    def __init__(self, item: Item, shards: Shards) -> None:
        self._item, self._shards = item, shards
        self._shape = item.shape or (1,)
        self._starts = np.array([chunk.corner or (0,) for chunk in item.chunks], np.int64)
        self._ends = self._starts + np.array([c.shape or (1,) for c in item.chunks], np.int64)
        self._reads: dict[int, Read] = {}
        self._lock = threading.Lock()

    def __call__(self, start: int, buffer: Words) -> Words:
        for box, part in boxes(self._shape, start, buffer):
            corner = np.array([side.start for side in box])
            lows, highs = (
                np.maximum(self._starts, corner),
                np.minimum(self._ends, corner + part.shape),
            )
            for index in np.flatnonzero((lows < highs).all(axis=1)).tolist():
                low, high, own = lows[index], highs[index], self._starts[index]
                target = part[tuple(map(slice, low - corner, high - corner))]
                # What a range of the tensor has of a chunk is a range of that chunk.
                strides = Strided.dense(tuple((self._ends[index] - own).tolist())).strides
                first = int((low - own) @ strides)
                if target.flags.c_contiguous:
                    self._chunk(index)(first, target.reshape(-1))
                else:
                    words = self._chunk(index)(first, scratch("chunk", part.dtype, target.size))
                    target[...] = words.reshape(target.shape)
        return buffer

    def _chunk(self, index: int) -> Read:
        """A chunk's own pickle is read on first use, so what is left out costs nothing."""
        with self._lock:
            if index not in self._reads:
                item, (_, shape, extent) = self._item, self._item.chunks[index]
                with explained(self._shards.sources[extent.file].path):
                    leaf = as_tensor(self._shards.load(extent).pickle.root)
                    if not (isinstance(leaf, Leaf) and leaf.view and leaf.layout == "dense"):
                        raise ValueError(f"{item.name} is not a dense tensor")
                    if (leaf.shape, leaf.dtype) != (shape, item.dtype):
                        raise ValueError(f"{item.name} is not as .metadata says")
                self._reads[index] = leaf.view.reader()
            return self._reads[index]
