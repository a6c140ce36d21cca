"""Writing a PyTorch file: the source's own tree if it had one, or else a flat dict."""

import re
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from fpconv.arrays.strided import Strided, scatter
from fpconv.containers.base import Checkpoint, DType, Entry, Read, Tensor, Write, Writer
from fpconv.containers.torch.archive import (
    BLOCK,
    DTYPES,
    LOCAL_HEADER,
    STORAGE_CLASSES,
    UNTYPED_STORAGE,
    Checksum,
    Record,
    Storage,
    element_of,
    part_size,
    storages_in,
)
from fpconv.containers.torch.leaves import BAND, RebuildCall, StorageView
from fpconv.containers.torch.limits import explain_errors
from fpconv.containers.torch.pickles import DICT, ORDERED_DICT, Global, Node, Pickle, Span
from fpconv.containers.torch.reader import Origin
from fpconv.containers.torch.splice import Splicer
from fpconv.core.errors import InputError, UsageError, some_of
from fpconv.kernels.conversion import Words
from fpconv.storage.positional import OutputFile

_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
_ALIGNMENT = 64  # as torch has it, for mmap=True
_FULL = 0xFFFFFFFF  # in a 32-bit field: see the zip64 field
_ZIP64_FROM = _FULL
_VERSION, _DATE = 45, 0x21  # zip64; 1 January 1980, so that each run gives the same bytes
# What `torch.load` accepts with weights_only=True.
_PLAIN = re.compile(
    r"torch\.\w+|torch\._(utils|tensor)\._rebuild\w+|torch\.nn\.parameter\.Parameter"
    r"|torch\.(cuda|sparse|storage)\.\w+(Tensor|Storage)|torch\.serialization\._get_layout"
    r"|collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(bytearray|set|complex)"
)


class Member(NamedTuple):
    name: bytes
    size: int
    header_at: int
    start: int


class ZipLayout:
    """A zip of stored members, laid out by PKWARE's APPNOTE so that they fill in any order."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.members: list[Member] = []
        end = 0
        for name, size in sizes.items():
            start = end + LOCAL_HEADER.size + len(name) + len(_zip64(size, size)) + 4
            start += -start % _ALIGNMENT
            self.members.append(Member(name.encode("ascii"), size, end, start))
            end = start + size
        self._directory_at = end
        self.size = end + len(self._directory([0] * len(sizes)))

    def framing(self, crcs: Sequence[int]) -> Iterator[tuple[bytes, int]]:
        """Yield all but the members' own bytes, with offsets."""
        for (name, size, header_at, start), crc in zip(self.members, crcs, strict=True):
            extra, room = _zip64(size, size), start - header_at - LOCAL_HEADER.size - len(name)
            padding = room - len(extra) - 4
            extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
            fields = (_VERSION, 0, 0, 0, _DATE, crc, _short(size), _short(size), len(name), room)
            yield LOCAL_HEADER.pack(b"PK\3\4", *fields) + name + extra, header_at
        yield self._directory(crcs), self._directory_at

    def _directory(self, crcs: Sequence[int]) -> bytes:
        out = bytearray()
        for (name, size, header_at, _), crc in zip(self.members, crcs, strict=True):
            extra = _zip64(size, size, header_at)
            fields = (_VERSION, _VERSION, 0, 0, 0, _DATE, crc, _short(size), _short(size))
            places = (len(name), len(extra), 0, 0, 0, 0, _short(header_at))
            out += _DIRECTORY_ENTRY.pack(b"PK\1\2", *fields, *places) + name + extra
        count, size, at = len(self.members), len(out), self._directory_at
        out += struct.pack(
            "<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, at
        )
        out += struct.pack("<4sIQI", b"PK\6\7", 0, at + size, 1)
        count = min(count, 0xFFFF)
        out += struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, _short(size), _short(at), 0)
        return bytes(out)


def _short(number: int) -> int:
    return _FULL if number >= _ZIP64_FROM else number


def _zip64(*numbers: int) -> bytes:
    large = [number for number in numbers if number >= _ZIP64_FROM]
    return struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""


@dataclass(slots=True, eq=False)
class NewStorage:
    """A storage of the output, and the views through which its values arrive."""

    dtype: DType
    size: int
    copy_of: Record | None = None
    views: dict[Strided, int] = field(default_factory=dict)  # with the entry that writes each
    shown: list[StorageView] | None = None  # if only these parts of `copy_of` may be copied
    start: int = 0
    checksum: Checksum = field(default_factory=Checksum)

    def settle(self) -> None:
        """Keep only the views that must be written: one is enough if it shows all in order."""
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
    """Writes values into storages through any view. `patched` is the output, to read back."""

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
        """Write what no entry did, and return the storage's CRC."""
        while self._bands:
            self._scatter(self._bands.popitem()[1])
        if storage.shown is not None and not storage.views:
            for view in storage.shown:
                for start in range(0, view.place.count, BAND):
                    words = np.empty(min(BAND, view.place.count - start), view.dtype.word)
                    words = view.reader()(start, words)
                    self._scatter(_Band(storage, view.place, start, words, words.size))
        elif (old := storage.copy_of) and not storage.views:
            for offset in range(0, storage.size, BLOCK):
                block = np.empty(min(BLOCK, storage.size - offset), np.uint8)
                old.read_into(block, offset)
                if old.big_endian:
                    size = part_size(storage.dtype)
                    block[: block.size // size * size].view(f"u{size}").byteswap(inplace=True)
                self.write_run(storage, 0, offset, block)
        read_back = partial(self._move, self._patched.readinto, storage.start)
        return storage.checksum.finish(storage.size, read_back)


class TorchWriter(Writer):
    def __init__(self, entries: Sequence[Entry], source: Checkpoint) -> None:
        super().__init__(entries, source)
        origin = source.origin if isinstance(source.origin, Origin) else None
        self.holds_sparse = self.keeps_ties = origin is not None
        self._origin = origin
        self._keys: dict[NewStorage, str] = {}  # those that the pickle mentions, in its order
        self._copies: dict[Record, NewStorage] = {}
        self._mentions: set[Storage] = set()  # those of the source that the pickle still has
        splicer = Splicer(self._persistent_id)
        with explain_errors(source.path):
            pickle = self._edit_pickle(origin, splicer) if origin else self._flat(splicer)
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
        """Read and write transposed views along their storage, as their strides are kept."""
        if not self._origin:
            return {}
        for storage in self._keys:
            storage.views = {view.in_storage_order(): n for view, n in storage.views.items()}
        self._settle()
        origin = self._origin
        return {
            tensor: replace(view, place=view.place.in_storage_order()).reader(origin.bands)
            for tensor, _, _ in self.entries
            if (view := origin.leaves[tensor].view) and not view.place.in_c_order
        }

    def _flat(self, splicer: Splicer) -> bytes:
        pairs = []
        for index, (tensor, dtype, _) in enumerate(self.entries):
            storage = _new_storage(dtype, tensor.count)
            view = Strided.dense(tensor.shape)
            storage.views[view] = index
            pairs.append((tensor.local_name, Node(*_rebuild_call(storage, view, False))))
        return splicer.new(Node(DICT, pairs=pairs))

    def _edit_pickle(self, origin: Origin, splicer: Splicer) -> bytes:
        archive = origin.archive
        if archive.constants:
            raise InputError(
                f"{self.source.path}: this is a TorchScript archive, whose code may depend on its "
                "types; write its weights with -o weights.safetensors, or --drop it from a folder"
            )
        dropped = set(self.source.dropped)
        if stuck := some_of(tensor.name for tensor in origin.leaves if tensor.name in dropped):
            raise UsageError(
                f"{self.source.path}: --drop cannot take out {stuck}, as no dict, list or module "
                "holds it; narrow the pattern, or write safetensors"
            )
        self._check_sharing(origin)
        pickle = archive.pickle
        storages: dict[object, NewStorage] = {}
        edits: dict[Span, Any] = {}
        for index, (tensor, dtype, changed) in enumerate(self.entries):
            leaf = origin.leaves[tensor]
            if not (view := leaf.view):
                continue
            if leaf.call and (changed or not leaf.storage):
                # A negated view is written with its signs, so it cannot share the plain values.
                key = view.record, view.dtype, dtype, view.negated
                count = view.record.size * 8 // view.dtype.bits
                storage = storages.setdefault(key, _new_storage(dtype, count))
                function, args = _rebuild_call(storage, view.place, leaf.call.requires_grad)
                edits.update(zip(_spans_of(leaf.call, pickle), (function, args), strict=True))
                for mention in leaf.dtype_mentions:
                    edits[pickle.span_of_item(*mention)] = Global("torch", dtype.name)
            else:
                storage = self._copy_of(view.record, view.dtype)
                if view.negated or view.conjugated:
                    continue
            if view.place.count:
                storage.views.setdefault(view.place, index)
        root = origin.root
        for container, position, is_pair, keeps_key in origin.pruned:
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
        edited = splicer.edit(pickle, archive.data, root, edits)
        if origin.is_narrowed:
            self._copy_only_what_shows(origin)
        return edited

    def _copy_only_what_shows(self, origin: Origin) -> None:
        """Keep what --drop or --key left out from going along in a storage that it shares."""
        leaves = (part for leaf in origin.leaves.values() for part in (leaf, *leaf.indices))
        views = {leaf.storage: leaf.view for leaf in leaves}
        thinned = {s.record for s in storages_in(origin.archive.pickle) if s not in self._mentions}
        for mention in self._mentions:
            if mention.record not in thinned:
                continue
            if not (view := views.get(mention)):
                raise UsageError(
                    f"{self.source.path}: what is left out may share memory with a quantised "
                    "tensor or a bare storage, and so stay in the file; --drop that too, or write "
                    "safetensors"
                )
            storage = self._copies[mention.record]
            storage.shown = storage.shown or []
            storage.shown.append(replace(view, negated=False, conjugated=False))

    def _check_sharing(self, origin: Origin) -> None:
        leaves = origin.leaves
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
            self._mentions.add(value)
        else:
            storage, cls = value, STORAGE_CLASSES.get(value.dtype.name, UNTYPED_STORAGE)
            count = value.size if cls is UNTYPED_STORAGE else value.size * 8 // value.dtype.bits
        return "storage", cls, self._keys.setdefault(storage, str(len(self._keys))), "cpu", count

    def open(self, path: Path) -> list[Write]:
        self._file = self.create(path)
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
    """Write nothing, for an entry whose values get into the file another way."""


def _spans_of(call: RebuildCall, pickle: Pickle) -> tuple[Span, Span]:
    """Find where the pickle has a call's function, and its arguments."""
    node = call.node
    if call.is_wrapped:
        return pickle.span_of_item(node.args, 0), pickle.span_of_item(node.args, 2)
    extents = pickle.extents[id(node)]
    return Span(extents.slot.start, extents.args.start), extents.args


def _new_storage(dtype: DType, count: int) -> NewStorage:
    return NewStorage(dtype, dtype.size_of(count))


def _rebuild_call(
    storage: NewStorage, view: Strided, requires_grad: bool
) -> tuple[Global, tuple[Any, ...]]:
    """Return the call that `torch.save` would write. Newer types have no storage class."""
    args = (storage, view.offset, view.shape, view.strides, requires_grad, Node(ORDERED_DICT))
    if storage.dtype.name in STORAGE_CLASSES:
        return Global("torch._utils", "_rebuild_tensor_v2"), args
    return Global("torch._utils", "_rebuild_tensor_v3"), (
        *args,
        Global("torch", storage.dtype.name),
    )
