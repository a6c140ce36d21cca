"""Writing a PyTorch file: the source's own tree if it had one, or else a flat dict."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from fpconv.arrays.strided import Strided
from fpconv.containers.base import Checkpoint, DType, Entry, Read, Tensor, Write, Writer
from fpconv.containers.torch.archive import Storage
from fpconv.containers.torch.dtypes import DTYPES, STORAGE_CLASSES, UNTYPED_STORAGE, element_of
from fpconv.containers.torch.filling import Filler, NewStorage
from fpconv.containers.torch.leaves import Call
from fpconv.containers.torch.limits import explained
from fpconv.containers.torch.pickles import DICT, ORDERED_DICT, Global, Node, Pickle, Span
from fpconv.containers.torch.reader import Origin
from fpconv.containers.torch.records import Record
from fpconv.containers.torch.splice import Splicer
from fpconv.containers.torch.zip_layout import ZipLayout
from fpconv.core.errors import InputError, UsageError, some_of
from fpconv.storage.positional import OutputFile

# What `torch.load` accepts with weights_only=True.
_PLAIN = re.compile(
    r"torch\.\w+|torch\._(utils|tensor)\._rebuild\w+|torch\.nn\.parameter\.Parameter"
    r"|torch\.(cuda|sparse|storage)\.\w+(Tensor|Storage)|torch\.serialization\._get_layout"
    r"|collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|set|complex)"
)


class Output(Writer):
    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        origin = source.origin if isinstance(source.origin, Origin) else None
        self.holds_sparse = self.keeps_ties = origin is not None
        self._origin = origin
        self._keys: dict[NewStorage, str] = {}  # those that the pickle mentions, in its order
        self._copies: dict[Record, NewStorage] = {}
        splicer = Splicer(self._persistent_id)
        with explained(source.path):
            pickle = self._edited(origin, splicer) if origin else self._flat(splicer)
        names = (name for name in map(str, splicer.globals) if not _PLAIN.fullmatch(name))
        if foreign := sorted({"numpy.*" if name.startswith("numpy.") else name for name in names}):
            self.warnings.append(
                f"objects that are not tensors were copied as they are ({some_of(foreign, 6)}), "
                "so the output needs weights_only=False to load, as the source does"
            )
        self._settle()
        self._small = {"data.pkl": pickle, "byteorder": b"little", "version": b"3\n"}
        sizes = {name: len(data) for name, data in self._small.items()}
        sizes |= {f"data/{key}": storage.size for storage, key in self._keys.items()}
        self._layout = ZipLayout({f"archive/{name}": size for name, size in sizes.items()})
        for storage, member in zip(self._keys, self._layout.members[3:], strict=True):
            storage.start = member.start
        self.size = self._layout.size

    @staticmethod
    def stores(dtype: DType) -> bool:
        return dtype.numpy is None and dtype.name in DTYPES

    def _settle(self) -> None:
        for storage in self._keys:
            storage.settle()
        # Stochastic rounding must not depend on who writes last.
        self.in_order = any(storage.views_overlap for storage in self._keys)

    def reorder(self) -> dict[Tensor, Read]:
        """Strides are kept, so a transposed view can be read and written along its storage."""
        if not self._origin:
            return {}
        for storage in self._keys:
            storage.views = {view.in_storage_order(): n for view, n in storage.views.items()}
        self._settle()
        contents = self._origin.contents
        return {
            tensor: replace(view, place=view.place.in_storage_order()).reader(contents.bands)
            for tensor, _, _ in self.entries
            if (view := contents.leaves[tensor].view) and not view.place.in_c_order
        }

    def _flat(self, splicer: Splicer) -> bytes:
        pairs = []
        for index, (tensor, dtype, _) in enumerate(self.entries):
            storage = _new_storage(dtype, tensor.count)
            view = Strided.dense(tensor.shape)
            storage.views[view] = index
            pairs.append((tensor.local_name, Node(*_rebuilding(storage, view, False))))
        return splicer.new(Node(DICT, pairs=pairs))

    def _edited(self, origin: Origin, splicer: Splicer) -> bytes:
        archive, contents = origin
        if archive.constants:
            raise InputError(
                f"{self.source.path}: this is a TorchScript archive, whose code may depend on its "
                "types; write its weights with -o weights.safetensors, or --drop it from a folder"
            )
        dropped = set(self.source.dropped)
        if stuck := some_of(tensor.name for tensor in contents.leaves if tensor.name in dropped):
            raise UsageError(
                f"{self.source.path}: --drop cannot take out {stuck}, as no dict, list or module "
                "holds it; narrow the pattern, or write safetensors"
            )
        self._check_sharing(origin)
        pickle = archive.pickle
        storages: dict[object, NewStorage] = {}
        edits: dict[Span, Any] = {}
        for index, (tensor, dtype, changed) in enumerate(self.entries):
            leaf = contents.leaves[tensor]
            if not (view := leaf.view):
                continue
            if changed and leaf.call:
                # A negated view is written with its signs, so it cannot share the plain values.
                key = view.record, view.dtype, dtype, view.negated
                count = view.record.size * 8 // view.dtype.bits
                storage = storages.setdefault(key, _new_storage(dtype, count))
                function, args = _rebuilding(storage, view.place, leaf.call.requires_grad)
                edits.update(zip(_spans_of(leaf.call, pickle), (function, args), strict=True))
                for mention in leaf.dtype_mentions:
                    edits[pickle.span_of_item(*mention)] = Global("torch", dtype.name)
            else:
                storage = self._copy_of(view.record, view.dtype)
                if view.negated or view.conjugated:
                    continue
            if view.place.count:
                storage.views.setdefault(view.place, index)
        root = contents.root
        for container, position, is_pair, keeps_key in contents.pruned:
            if isinstance(container, Node) and id(container) not in pickle.extents:
                # `--key` made this dict, of the names that start alike.
                gone = container.pairs[position]
                root = Node(DICT, pairs=[pair for pair in root.pairs if pair is not gone])
            elif is_pair and isinstance(container, Node):
                name = container.pairs[position][0]
                kept = [name, None] if keeps_key and isinstance(name, str) else []
                edits[pickle.extents[id(container)].pairs[position]] = kept
            else:  # the later items keep their places
                edits[pickle.span_of_item(container, position)] = None
        return splicer.edited(pickle, archive.data, root, edits)

    def _check_sharing(self, origin: Origin) -> None:
        leaves = origin.contents.leaves
        sharers: dict[Record, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if view := leaves[entry.tensor].view:
                sharers[view.record].append(entry)
        for group in sharers.values():
            if len(group) == 1 or len({(entry.dtype, entry.changed) for entry in group}) == 1:
                continue
            names: dict[object, list[Entry]] = defaultdict(list)
            for entry in group:
                names[leaves[entry.tensor].call].append(entry)
            for same in names.values():
                if len({(entry.dtype, entry.changed) for entry in same}) > 1:
                    raise UsageError(
                        f"{self.source.path}: {some_of(entry.tensor.name for entry in same)} are "
                        "one tensor, and cannot have two formats; "
                        "match all of its names with --keep or --rule"
                    )
            if shared := some_of(entry.tensor.name for entry in group if entry.tensor.count):
                self.warnings.append(
                    f"{shared} shared memory, and no longer do as their formats differ"
                )

    def _copy_of(self, record: Record, dtype: DType) -> NewStorage:
        if record not in self._copies:
            self._copies[record] = NewStorage(dtype, record.size, record)
        return self._copies[record]

    def _persistent_id(self, value: Storage | NewStorage) -> tuple[Any, ...]:
        if isinstance(value, Storage):
            storage = self._copy_of(value.record, element_of(value.cls) or DTYPES["uint8"])
            cls, count = value.cls, value.count
        else:
            storage, cls = value, STORAGE_CLASSES.get(value.dtype.name, UNTYPED_STORAGE)
            count = value.size if cls is UNTYPED_STORAGE else value.size * 8 // value.dtype.bits
        return "storage", cls, self._keys.setdefault(storage, str(len(self._keys))), "cpu", count

    def open(self, path: Path) -> list[Write]:
        self._file = OutputFile(path, self.size)
        self.resources.callback(self._file.close)
        self._file.write(b"\0", self.size - 1)  # what no view shows then reads back as zeros
        patched = self.resources.enter_context(path.open("r+b", buffering=0))
        self._filler = Filler(self._file, patched)
        writes = dict(write for storage in self._keys for write in self._filler.writes(storage))
        return [writes.get(index, _skip) for index in range(len(self.entries))]

    def finish(self) -> None:
        crcs = [*map(crc32, self._small.values()), *map(self._filler.finish, self._keys)]
        self.source.verify()  # of the storages that were only copied
        for data, member in zip(self._small.values(), self._layout.members, strict=False):
            self._file.write(data, member.start)
        for data, offset in self._layout.framing(crcs):
            self._file.write(data, offset)


def _skip(start: int, words: object) -> None:
    """For an entry whose values get into the file another way."""


def _spans_of(call: Call, pickle: Pickle) -> tuple[Span, Span]:
    """Where the pickle has the function, and its arguments."""
    node = call.node
    if call.is_wrapped:
        return pickle.span_of_item(node.args, 0), pickle.span_of_item(node.args, 2)
    extents = pickle.extents[id(node)]
    return Span(extents.slot.start, extents.args.start), extents.args


def _new_storage(dtype: DType, count: int) -> NewStorage:
    return NewStorage(dtype, dtype.size_of(count))


def _rebuilding(
    storage: NewStorage, view: Strided, requires_grad: bool
) -> tuple[Global, tuple[Any, ...]]:
    """The call that `torch.save` would write. Newer types have no storage class of their own."""
    args = (storage, view.offset, view.shape, view.strides, requires_grad, Node(ORDERED_DICT))
    if storage.dtype.name in STORAGE_CLASSES:
        return Global("torch._utils", "_rebuild_tensor_v2"), args
    return Global("torch._utils", "_rebuild_tensor_v3"), (
        *args,
        Global("torch", storage.dtype.name),
    )
