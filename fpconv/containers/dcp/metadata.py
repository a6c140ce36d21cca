"""The `.metadata` of a distributed checkpoint: its tensors, and where each piece of them lies."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from fpconv.containers.base import DType
from fpconv.containers.torch.dtypes import dtype_named
from fpconv.containers.torch.leaves import sizes
from fpconv.containers.torch.limits import LimitError, UnsupportedError
from fpconv.containers.torch.pickles import Node, by_name, sequence

_MAX_SPLIT_AXES = 8


class Extent(NamedTuple):
    """Bytes of a shard that hold what `torch.save` wrote of one chunk or one object."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    extent: Extent


@dataclass
class Item:
    """A tensor, or with no `dtype` any other object, which is one chunk."""

    name: str
    keys: tuple[str, ...]
    dtype: DType | None = None
    shape: tuple[int, ...] = ()
    chunks: list[Chunk] = field(default_factory=list)


def items_of(root: Any) -> list[Item]:
    fields = _fields(root)
    if "state_dict_metadata" not in fields:
        raise UnsupportedError("torch.distributed.checkpoint did not write it")
    extents: dict[tuple[str, tuple[int, ...]], Extent] = {}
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


def _extent(info: dict[str, Any]) -> Extent:
    if info.get("transform_descriptors") is not None:
        raise UnsupportedError("its shards are compressed or encrypted by an extension")
    file = PureWindowsPath(name := info["relative_path"])
    if file.anchor or ".." in file.parts or not file.parts or "\0" in name:
        raise ValueError(f"it points outside its folder, to {name}")
    return Extent(name, *sizes((info["offset"], info["length"])))


def _item(
    name: str,
    path: Any,
    described: dict[str, Any],
    extents: dict[tuple[str, tuple[int, ...]], Extent],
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
    if not _tiled(item):
        raise UnsupportedError(f"the chunks of {name} overlap or leave a gap")
    return item


def _tiled(item: Item) -> bool:
    """Boxes fill another exactly if their corners, counted with signs, cancel but for its own."""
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
