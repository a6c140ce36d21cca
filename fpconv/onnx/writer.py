"""Putting a skeleton and its data together again: in memory, in one file, or in two."""

from pathlib import Path

from onnx import ModelProto

from fpconv.containers.onnx_model import tensors_in
from fpconv.containers.onnx_wire import (
    Hole,
    forget_place,
    location_of,
    refer,
    size_of_piece,
    with_holes,
)
from fpconv.onnx.graphs import copied
from fpconv.onnx.store import Store
from fpconv.pipeline.options import Progress

PROTOBUF_LIMIT = (1 << 31) - 1

# Runtimes map external data into memory, for which Windows wants multiples of 64 KiB.
_MAPPED_FROM, _MAPPED_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64


class DataFile:
    """An external data file, which holds each tensor once for any number of models."""

    def __init__(self, path: Path, store: Store) -> None:
        self.path, self.store, self.size = path, store, 0
        self._offsets: dict[str, int] = {}
        self._unwritten: list[tuple[str, int]] = []

    def referring(self, skeleton: ModelProto) -> ModelProto:
        """The model with its large tensors in this file, once that is flushed."""
        model = copied(skeleton)
        for tensor in tensors_in(model):
            if location := location_of(tensor):
                size = self.store.size_of(location)
                if location not in self._offsets:
                    self.size += -self.size % (
                        _MAPPED_ALIGNMENT if size >= _MAPPED_FROM else _ALIGNMENT
                    )
                    self._offsets[location] = self.size
                    self._unwritten.append((location, self.size))
                    self.size += size
                refer(tensor, self.path.name, offset=self._offsets[location], length=size)
        return model

    def flush(self, progress: Progress | None = None) -> None:
        if self._unwritten:
            self.path.touch()
            self.store.pour(self._unwritten, self.path, progress)
            self._unwritten = []


def in_memory(skeleton: ModelProto, store: Store) -> ModelProto:
    model = copied(skeleton)
    for tensor in tensors_in(model):
        if location := location_of(tensor):
            forget_place(tensor)
            tensor.raw_data = store.read(location)
    return model


def size_in_one_file(skeleton: ModelProto, store: Store) -> int:
    return sum(map(size_of_piece, with_holes(skeleton, store.size_of)))


def write_one_file(
    skeleton: ModelProto, store: Store, path: Path, progress: Progress | None
) -> None:
    holes = []
    with path.open("wb") as file:
        for piece in with_holes(skeleton, store.size_of):
            if isinstance(piece, Hole):
                holes.append((piece.location, file.tell()))
                file.seek(piece.size, 1)
            else:
                file.write(piece)
    store.pour(holes, path, progress)
