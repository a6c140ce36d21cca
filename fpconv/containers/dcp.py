"""A folder that `torch.distributed.checkpoint` wrote, read as the tree given to `dcp.save`.

Its `.metadata`, or one such index for each rank, says where each chunk of each tensor lies in the
ranks' `.distcp` files. `HuggingFaceStorageWriter` saves the chunks as safetensors instead.
"""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import prod
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from fpconv.arrays.strided import Strided, boxes
from fpconv.containers import safetensors
from fpconv.containers.base import Checkpoint, DType, Read, ReadOptions
from fpconv.containers.detect import METADATA, SLICE_FILE
from fpconv.containers.registry import DCP
from fpconv.containers.torch.archive import ArchiveFile, Window, dtype_named, load
from fpconv.containers.torch.leaves import Leaf, Opaque, as_tensor, sizes
from fpconv.containers.torch.limits import (
    MAX_DEPTH,
    MAX_PICKLE_BYTES,
    LimitError,
    UnsupportedError,
    damaged,
    explain_errors,
)
from fpconv.containers.torch.pickles import DICT, Node, by_name, parse, sequence
from fpconv.containers.torch.reader import read_tree
from fpconv.containers.torch.tree import Tree
from fpconv.core.errors import InputError, some_of
from fpconv.kernels.conversion import Words
from fpconv.kernels.threads import scratch
from fpconv.storage.positional import Reader

_MAX_SPLIT_AXES = 8
_MAX_OPEN = 32


class ByteRange(NamedTuple):
    """Bytes of a shard that hold what `torch.save` wrote of one chunk or one object."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    extent: ByteRange


@dataclass
class Item:
    """A tensor, or with no `dtype` any other object, which is one chunk."""

    name: str
    keys: tuple[str, ...]
    dtype: DType | None = None
    shape: tuple[int, ...] = ()
    chunks: list[Chunk] = field(default_factory=list)


def items_of(root: Any) -> list[Item]:
    """List what an unpickled `.metadata` describes."""
    fields = _fields(root)
    if "state_dict_metadata" not in fields:
        raise UnsupportedError("torch.distributed.checkpoint did not write it")
    extents: dict[tuple[str, tuple[int, ...]], ByteRange] = {}
    table = fields["storage_data"]
    for index, info in table.pairs if isinstance(table, Node) else ():
        where = _fields(index)
        if not isinstance(name := where["fqn"], str):
            raise TypeError("a tensor has no name")
        extents[name, sizes(where.get("offset") or ())] = _extent(_fields(info))
    paths = by_name(fields.get("planner_data"))
    return [
        _item(name, paths.get(name), _fields(described), extents)
        for name, described in by_name(fields["state_dict_metadata"]).items()
    ]


def _fields(value: Any) -> dict[str, Any]:
    return value.attributes() if isinstance(value, Node) else {}


def _extent(info: dict[str, Any]) -> ByteRange:
    if info.get("transform_descriptors") is not None:
        raise UnsupportedError("its shards are compressed or encrypted by an extension")
    file = PureWindowsPath(name := info["relative_path"])
    if file.anchor or ".." in file.parts or not file.parts or "\0" in name:
        raise ValueError(f"it points outside its folder, to {name}")
    return ByteRange(name, *sizes((info["offset"], info["length"])))


def _item(
    name: str,
    path: Any,
    described: dict[str, Any],
    extents: dict[tuple[str, tuple[int, ...]], ByteRange],
) -> Item:
    def chunk(corner: tuple[int, ...], shape: tuple[int, ...]) -> Chunk:
        if (name, corner) not in extents:
            raise ValueError(f"it does not say where {name} lies")
        return Chunk(corner, shape, extents[name, corner])

    is_path = isinstance(path, tuple) and path and all(isinstance(key, str | int) for key in path)
    item = Item(name, tuple(map(str, path)) if is_path else (name,))
    if "chunks" not in described:
        item.chunks = [chunk((), ())]
        return item
    properties = described["properties"]
    state = properties.state if isinstance(properties, Node) else None
    item.dtype = dtype_named(state[0] if isinstance(state, tuple) else _fields(properties)["dtype"])
    if item.dtype is None:
        raise UnsupportedError(f"{name} has a type that fpconv does not know")
    item.shape = sizes(described["size"])
    listed = map(_fields, sequence(described["chunks"]))
    boxes = dict.fromkeys((sizes(box["offsets"]), sizes(box["sizes"])) for box in listed)
    item.chunks = [chunk(corner, shape) for corner, shape in boxes if prod(shape)]
    return item


def _is_tiled(item: Item) -> bool:
    """Whether the chunks fill the tensor exactly.

    They do if their corners, counted with signs, all cancel but for the tensor's own.
    """
    if not prod(item.shape):
        return not item.chunks
    split = {
        axis
        for corner, shape, _ in item.chunks
        for axis, side in enumerate(zip(corner, shape, item.shape, strict=True))
        if side[0] or side[1] != side[2]
    }
    if len(split) > _MAX_SPLIT_AXES:
        raise LimitError(_MAX_SPLIT_AXES, "axes that a tensor is split on")
    corners: Counter[tuple[int, ...]] = Counter()
    whole = (0,) * len(item.shape), item.shape, -1
    for corner, shape, sign in (whole, *((c.corner, c.shape, 1) for c in item.chunks)):
        for far in product((0, 1), repeat=len(split)):
            point = (corner[axis] + shape[axis] * end for axis, end in zip(split, far, strict=True))
            corners[tuple(point)] += sign * (-1) ** sum(far)
    return not any(corners.values())


class _Shard(Reader):
    """A rank's file. Each tensor may lie in all of them, so the least recently used is closed."""

    def __init__(self, path: Path, users: Counter[Reader], lock: "threading.Lock") -> None:
        super().__init__(path)
        self._users, self._users_lock = users, lock  # shared by the checkpoint's files

    def read_into(self, buffer: Words, offset: int) -> None:
        users = self._users
        with self._users_lock:
            users[self] = users.pop(self, 0) + 1
            if len(users) > _MAX_OPEN and (idle := next((f for f in users if not users[f]), None)):
                del users[idle]
                idle.close()
        try:
            super().read_into(buffer, offset)
        finally:
            with self._users_lock:
                users[self] -= 1


def _open_shards(folder: Path, items: list[Item]) -> dict[str, ArchiveFile]:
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
    return {name: ArchiveFile(file) for name, file in _open_files(folder, needed).items()}


def _open_files(folder: Path, names: Iterable[str]) -> dict[str, Reader]:
    users, lock = Counter[Reader](), threading.Lock()
    return {name: _Shard(folder / name, users, lock) for name in sorted(names)}


class ChunkReader:
    """A tensor's `read`, which puts each range together from the chunks that hold it."""

    def __init__(self, item: Item, open_chunk: Callable[[Chunk], Read]) -> None:
        self._item, self._open_chunk = item, open_chunk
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
        """Return a chunk's `read`. It is opened late, so what is left out costs nothing."""
        with self._lock:
            if index not in self._reads:
                self._reads[index] = self._open_chunk(self._item.chunks[index])
            return self._reads[index]


def _open_chunk(item: Item, shards: dict[str, ArchiveFile], chunk: Chunk) -> Read:
    file = shards[chunk.extent.file]
    with explain_errors(file.path):
        leaf = as_tensor(load(file, *chunk.extent[1:]).pickle.root)
        if not (isinstance(leaf, Leaf) and leaf.view and leaf.layout == "dense"):
            raise ValueError(f"{item.name} is not a dense tensor")
        if (leaf.shape, leaf.dtype) != (chunk.shape, item.dtype):
            raise ValueError(f"{item.name} is not as .metadata says")
    return leaf.view.reader()


def read(folder: Path, options: ReadOptions) -> Checkpoint:
    names = sorted(path.name for path in folder.iterdir())
    indexes = [folder / name for name in names if METADATA.fullmatch(name)]
    if ".metadata" in names:
        indexes = [folder / ".metadata"]
    with ExitStack() as stack, explain_errors(folder):
        if indexes:
            _check_ranks(folder, names)
            items = _join(folder, (item for index in indexes for item in _read_index(index)))
            shards = _open_shards(folder, items)
            files = [stack.enter_context(closing(file)) for file in shards.values()]
            root = _tree_of(items, partial(_value_of, shards))
        else:
            slices = _open_files(folder, filter(SLICE_FILE.fullmatch, names))
            files = [stack.enter_context(closing(ArchiveFile(file))) for file in slices.values()]
            root = _read_slices(folder, slices)
        checkpoint, _ = read_tree(folder, DCP, files, Tree({}), root, options)
    checkpoint.data_files = [*indexes, *(file.path for file in files)]
    return checkpoint


def _read_index(index: Path) -> list[Item]:
    with closing(Reader(index)) as file, explain_errors(index):
        if (size := index.stat().st_size) > MAX_PICKLE_BYTES:
            raise LimitError(MAX_PICKLE_BYTES, "bytes of pickle")
        return items_of(parse(Window(file, 0, size)).root)


def _check_ranks(folder: Path, names: list[str]) -> None:
    """Refuse a checkpoint with an index for each rank, if one of those is missing."""
    ranks = {int(m[1]) for name in names if (m := re.match(r"__(\d{1,9})[_.]", name))}
    wanted = (f"__{rank}.metadata" for rank in sorted(ranks.union(range(len(ranks)))))
    if ".metadata" not in names and (missing := some_of(n for n in wanted if n not in names)):
        raise InputError(f"{folder}: it lacks {missing}; copy every rank's files into this folder")


def _join(folder: Path, parts: Iterable[Item]) -> list[Item]:
    """Gather each tensor's chunks from all ranks. Of a chunk that several saved, take the first."""
    items: dict[str, Item] = {}
    chunks: dict[str, dict[object, Chunk]] = defaultdict(dict)
    for part in parts:
        item = items.setdefault(part.name, part)
        if (item.dtype, item.shape) != (part.dtype, part.shape):
            raise UnsupportedError(f"its ranks disagree on the type or the shape of {item.name}")
        for chunk in part.chunks:
            chunks[item.name].setdefault((chunk.corner, chunk.shape), chunk)
    for item in items.values():
        item.chunks = list(chunks[item.name].values())
        if item.dtype and not _is_tiled(item):
            raise InputError(
                f"{folder}: the chunks of {item.name} overlap or leave a gap; copy every rank's "
                "files into this folder, and no others"
            )
    return list(items.values())


def _read_slices(folder: Path, files: dict[str, Reader]) -> Node:
    """Join slices in safetensors files. They state no whole shapes, so the furthest sets each."""
    parts: list[Item] = []
    reads: dict[tuple[str, str], Read] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, file in files.items():
        checkpoint = safetensors.read_from(file)
        corners = safetensors.slice_corners(checkpoint)
        for tensor in checkpoint.tensors:
            if tensor.name not in corners or tensor.dtype.bits < 8:
                raise UnsupportedError(f"{name} does not say where its slice of {tensor.name} lies")
            chunk = Chunk(sizes(corners[tensor.name]), tensor.shape, ByteRange(name, 0, 0))
            end = tuple(map(sum, zip(chunk.corner, chunk.shape, strict=True)))
            shapes[tensor.name] = tuple(map(max, end, shapes.get(tensor.name, end)))
            reads[tensor.name, name] = tensor.read
            own = [chunk] if tensor.count else []
            parts.append(Item(tensor.name, (tensor.name,), tensor.dtype, chunks=own))

    def value_of(item: Item) -> Leaf:
        assert item.dtype
        read = ChunkReader(item, lambda chunk: reads[item.name, chunk.extent.file])
        return Leaf(item.shape, item.dtype, read=read)

    return _tree_of(_join(folder, (replace(p, shape=shapes[p.name]) for p in parts)), value_of)


def _tree_of(items: list[Item], value_of: Callable[[Item], Any]) -> Node:
    tables: dict[tuple[str, ...], Node] = {(): Node(DICT)}

    def table(keys: tuple[str, ...]) -> Node:
        if keys not in tables:
            tables[keys] = Node(DICT)
            table(keys[:-1]).add_pairs([(keys[-1], tables[keys])])
        return tables[keys]

    for item in items:
        if len(item.keys) > MAX_DEPTH:
            raise LimitError(MAX_DEPTH, "levels of nesting")
        table(item.keys[:-1]).add_pairs([(item.keys[-1], value_of(item))])
    return tables[()]


def _value_of(shards: dict[str, ArchiveFile], item: Item) -> Any:
    if item.dtype:
        return Leaf(
            item.shape, item.dtype, read=ChunkReader(item, partial(_open_chunk, item, shards))
        )
    extent = item.chunks[0].extent
    with explain_errors(shards[extent.file].path):
        try:
            return load(
                shards[extent.file], *extent[1:]
            ).pickle.root  # which may hold tensors and arrays too
        except UnsupportedError:
            return Opaque("it is an object that torch.save did not write")
