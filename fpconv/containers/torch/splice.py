"""Writing a pickle: the source's own opcodes, with new ones in place of some spans.

What was not understood is thus copied exactly, whichever pickler wrote it.
"""

import io
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from fpconv.containers.torch.limits import LimitError
from fpconv.containers.torch.pickles import PUTS, Global, Node, Pickle, Span

_MAX_GROWTH = 100


class Splicer:
    """Writes a pickle. `persistent_id` gives the id of each value that is not plain data."""

    def __init__(self, persistent_id: Callable[[Any], tuple[Any, ...]]) -> None:
        self._persistent_id = persistent_id
        self._out = bytearray()
        self._memo: dict[int | Global, int] = {}  # a source's PUT by its position, or a global
        self._source, self._data = Pickle(), b""
        self._cuts: dict[int, list[tuple[int, Any]]] = {}  # by their start, the longest first
        self.globals: set[Global] = set()  # those that the result names

    def new(self, root: Node) -> bytes:
        self._out += pickle.PROTO + b"\2"
        self._value(root)
        return bytes(self._out + pickle.STOP)

    def edit(self, source: Pickle, data: bytes, root: Any, edits: dict[Span, Any]) -> bytes:
        """Write `root`, which is the source's or a part of it, with `edits` made.

        `edits` has the new value for each span. For a dict's entry, it has [key, value] or [].
        """
        self._source, self._data = source, data
        for (start, end), value in (*source.persistent, *edits.items()):
            takes_one = value == [] and data[end : end + 1] in (pickle.SETITEM, pickle.APPEND)
            cuts = self._cuts.setdefault(start, [])
            cuts.append((end + takes_one, value))
            cuts.sort(key=lambda cut: -cut[0])
        if root is source.root:
            self._copy(*source.span)
            return bytes(self._out)
        self._out += pickle.PROTO + bytes([max(source.protocol, 2)])
        self._value(root)
        return bytes(self._out + pickle.STOP)

    def _copy(self, start: int, end: int) -> None:
        source, out, stream = self._source, self._out, io.BytesIO(self._data)
        if len(out) > _MAX_GROWTH * len(self._data):
            raise LimitError(_MAX_GROWTH, "copies of one object")
        stream.seek(start)
        opcodes: Iterator[tuple[Any, Any, Any]] = pickletools.genops(stream)
        for opcode, _, at in opcodes:
            if at >= end:
                break
            cuts = self._cuts.get(at)
            # A span that is copied for its own sake is wanted, even if it was cut from its place.
            if cuts and (cut := next((c for c in cuts if at > start or c[0] < end), None)):
                self._value(cut[1])
                stream.seek(cut[0])
            elif opcode.name in PUTS:
                if at in source.shared:
                    self._put(at)
            elif at in source.fetches:
                self._fetch(source.fetches[at])
            elif opcode.name != "FRAME":  # frames are optional, and their sizes would be wrong
                out += self._data[at : stream.tell()]
                if at in source.globals:
                    self.globals.add(source.globals[at])

    def _put(self, key: int | Global) -> None:
        index = self._memo.setdefault(key, len(self._memo))
        self._out += pickle.LONG_BINPUT + struct.pack("<I", index)

    def _fetch(self, key: int | Global) -> None:
        """Refer to an earlier value. One that was made in a span that is gone is made here."""
        if (index := self._memo.get(key)) is not None:
            short = index < 256
            self._out += pickle.BINGET if short else pickle.LONG_BINGET
            self._out += struct.pack("<B" if short else "<I", index)
        elif isinstance(key, Global):
            self._out += pickle.GLOBAL + f"{key.module}\n{key.name}\n".encode()
            self.globals.add(key)
            self._put(key)
        else:
            slot = self._source.shared[key]
            self._copy(slot.start, slot.end)

    def _value(self, value: Any) -> None:
        out = self._out
        if isinstance(value, list):
            for part in value:
                self._value(part)
        elif isinstance(value, str):
            text = value.encode(errors="surrogatepass")
            out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        elif isinstance(value, int | float | None):
            out += pickle.dumps(value, 2)[2:-1]
        elif isinstance(value, bytes | bytearray):
            out += pickletools.optimize(pickle.dumps(value, 3))[2:-1]  # the memo is ours
        elif isinstance(value, Global):
            self._fetch(value)
        elif extents := self._source.extents.get(id(value)):
            self._copy(extents.slot.start, extents.slot.end)
        elif isinstance(value, tuple):
            self._write_marked(value, pickle.TUPLE)
        elif isinstance(value, Node) and value.name == "builtins.dict":
            out += pickle.EMPTY_DICT
            for pair in value.pairs:
                self._write_marked(pair, pickle.SETITEMS)
        elif isinstance(value, Node):
            self._value(value.maker)
            self._write_marked(value.args, pickle.TUPLE + pickle.REDUCE)
        else:
            self._write_marked(self._persistent_id(value), pickle.TUPLE + pickle.BINPERSID)

    def _write_marked(self, values: tuple[Any, ...], then: bytes) -> None:
        self._out += pickle.MARK
        for value in values:
            self._value(value)
        self._out += then
