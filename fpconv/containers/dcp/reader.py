"""A distributed checkpoint as one Checkpoint, with the tree that was given to `dcp.save`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fpconv.containers.base import Checkpoint, ReadOptions
from fpconv.containers.dcp.layout import METADATA
from fpconv.containers.dcp.metadata import Item, items_of
from fpconv.containers.dcp.shards import Assembled, Shards
from fpconv.containers.torch.leaves import Leaf, Opaque
from fpconv.containers.torch.limits import (
    MAX_DEPTH,
    MAX_PICKLE_BYTES,
    LimitError,
    UnsupportedError,
    explained,
)
from fpconv.containers.torch.naming import contents_of
from fpconv.containers.torch.parser import parse
from fpconv.containers.torch.pickles import DICT, Node
from fpconv.containers.torch.records import Source, Window
from fpconv.containers.torch.tree import Tree
from fpconv.storage.positional import Reader


def read(folder: Path, options: ReadOptions) -> Checkpoint:
    index = folder / METADATA
    with closing(Reader(index)) as file, explained(index):
        if (size := index.stat().st_size) > MAX_PICKLE_BYTES:
            raise LimitError(MAX_PICKLE_BYTES, "bytes of pickle")
        items = items_of(parse(Window(Source(index, file.read_into), 0, size)).root)
    shards = Shards(folder, items)
    with ExitStack() as stack, explained(folder):
        stack.callback(shards.release)
        size = sum(source.path.stat().st_size for source in shards.sources.values())
        contents = contents_of(folder, size, Tree({}), _tree_of(items, shards), options)

    def release() -> None:
        shards.release()
        contents.bands.clear()

    return Checkpoint(
        folder,
        "dcp",
        list(contents.leaves),
        {"format": "pt"},
        contents.warnings,
        release=release,
        verify=shards.verify,
        unread=contents.unread,
        data_files=[index, *(source.path for source in shards.sources.values())],
        dropped=contents.dropped,
    )


def _tree_of(items: list[Item], shards: Shards) -> Node:
    tables: dict[tuple[str, ...], Node] = {(): Node(DICT)}

    def table(keys: tuple[str, ...]) -> Node:
        if keys not in tables:
            tables[keys] = Node(DICT)
            table(keys[:-1]).add_pairs([(keys[-1], tables[keys])])
        return tables[keys]

    for item in items:
        if len(item.keys) > MAX_DEPTH:
            raise LimitError(MAX_DEPTH, "levels of nesting")
        table(item.keys[:-1]).add_pairs([(item.keys[-1], _value_of(item, shards))])
    return tables[()]


def _value_of(item: Item, shards: Shards) -> Any:
    if item.dtype:
        return Leaf(item.shape, item.dtype, read=Assembled(item, shards))
    extent = item.chunks[0].extent
    with explained(shards.sources[extent.file].path):
        try:
            return shards.load(extent).pickle.root  # which may hold tensors and arrays too
        except UnsupportedError:
            return Opaque("it is an object that torch.save did not write")
