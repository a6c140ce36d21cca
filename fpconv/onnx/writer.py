"""Putting a skeleton and its data together again: in memory, in one file, or in two."""

from contextlib import closing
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
from fpconv.graph.edit import copied
from fpconv.onnx.store import Store
from fpconv.storage.positional import OutputFile

PROTOBUF_LIMIT = (1 << 31) - 1

# Runtimes map external data into memory, for which Windows wants multiples of 64 KiB.
_MAPPED_FROM, _MAPPED_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64


class DataFile:
    """External data, which holds each tensor once for any number of models."""

    def __init__(self, store: Store) -> None:
        self.store, self.size = store, 0
        self._places: dict[str, tuple[str, int]] = {}
        self._unwritten: list[tuple[str, int]] = []

    def referring(self, skeleton: ModelProto, name: str) -> ModelProto:
        """The model with its large tensors in files. Those that are new go in the file `name`."""
        model, self.size = copied(skeleton), 0
        for tensor in tensors_in(model):
            if location := location_of(tensor):
                size = self.store.size_of(location)
                if location not in self._places:
                    self.size += -self.size % (
                        _MAPPED_ALIGNMENT if size >= _MAPPED_FROM else _ALIGNMENT
                    )
                    self._places[location] = name, self.size
                    self._unwritten.append((location, self.size))
                    self.size += size
                file, offset = self._places[location]
                refer(tensor, file, offset=offset, length=size)
        return model

    def write(self, path: Path) -> None:
        """The tensors that were new to the last model."""
        if self._unwritten:
            with closing(OutputFile(path, self.size)) as file:
                self.store.write(self._unwritten, file)
            self._unwritten = []


def in_place(skeleton: ModelProto, store: Store) -> tuple[ModelProto, Path] | None:
    """The model with its large tensors left in the source's one file, and the folder of that."""
    model, home, file = copied(skeleton), None, None
    for tensor in tensors_in(model):
        if location := location_of(tensor):
            place = store.place_in_source(location)
            if not place or place[0] != (home := home or place[0]):
                return None
            file = file or place[0].resolve()
            refer(tensor, file.name, offset=place[1], length=store.size_of(location))
    return (model, file.parent) if file else None


def in_memory(skeleton: ModelProto, store: Store) -> ModelProto:
    model = copied(skeleton)
    for tensor in tensors_in(model):
        if location := location_of(tensor):
            forget_place(tensor)
            tensor.raw_data = store.read(location)
    return model


def size_in_one_file(skeleton: ModelProto, store: Store) -> int:
    return sum(map(size_of_piece, with_holes(skeleton, store.size_of)))


def write_one_file(skeleton: ModelProto, store: Store, path: Path, size: int) -> None:
    holes, offset = [], 0
    with closing(OutputFile(path, size)) as file:
        for piece in with_holes(skeleton, store.size_of):
            if isinstance(piece, Hole):
                holes.append((piece.location, offset))
            else:
                file.write(piece, offset)
            offset += size_of_piece(piece)
        store.write(holes, file)
