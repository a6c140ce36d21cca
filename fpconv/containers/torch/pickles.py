"""Parsing a pickle into inert records. Nothing that it names is imported, called or hashed.

Each record knows which bytes made it, so that a writer can copy what it does not change. The
opcodes are those that Python's `pickletools` documents.
"""

import pickle
import pickletools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from fpconv.containers.torch.limits import (
    MAX_CLASS_NAME,
    MAX_DEPTH,
    MAX_OBJECTS,
    MAX_OPCODES,
    MAX_PICKLE_BYTES,
    MAX_PICKLE_DEPTH,
    MAX_STACK,
    MAX_TENSORS,
    LimitError,
    UnsupportedError,
)

_LARGE = 1 << 18  # opcodes, after which the rest are counted before they are parsed
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
PUTS = frozenset(("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"))
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_PYTHON_2_STRINGS = ("SHORT_BINSTRING", "BINSTRING")
_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg and opcode.stack_after and opcode.stack_after[0] is not pickletools.anyobject
)
_BLOCK = 1 << 14
_CODES = {opcode.name: ord(opcode.code) for opcode in pickletools.opcodes}
_MAKERS = [
    _CODES[name]
    for name in _CODES
    if re.fullmatch(r"TUPLE\d?|(EMPTY_)?(DICT|LIST)|\w+SET|REDUCE|INST|(NEW)?OBJ(_EX)?", name)
]
_PUTS = [_CODES[name] for name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")]
_LENGTH_BYTES = {pickletools.TAKEN_FROM_ARGUMENT1: 1, pickletools.TAKEN_FROM_ARGUMENT4U: 4}


@dataclass(frozen=True, slots=True)
class Global:
    """A class, a function or a constant, by name."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


DICT, LIST, SET = (Global("builtins", name) for name in ("dict", "list", "set"))
ORDERED_DICT = Global("collections", "OrderedDict")


class Utf8(str):
    """A string of Python 2, read as torch.load reads it. It may yet be a NumPy array's bytes."""

    __slots__ = ()


class Span(NamedTuple):
    start: int
    end: int


_NOWHERE = Span(0, 0)


@dataclass(slots=True, eq=False)
class Slot:
    """A value on the stack, and the bytes that put it there and filled it."""

    value: Any
    start: int
    end: int = 0
    depth: int = 0  # of what is nested in it, not counting what the memo gave


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A container or an object: `maker(*args)`, and what was then put in it."""

    maker: Any
    args: tuple[Any, ...] = ()
    items: Sequence[Any] = ()  # most have none, and an empty list each would double their size
    pairs: Sequence[tuple[Any, Any]] = ()
    state: Any = None

    @property
    def name(self) -> str:
        return str(self.maker) if isinstance(self.maker, Global) else ""

    def tables(self) -> "list[Node]":
        """Return an object's `__dict__` and slots, if that is what its state is."""
        is_pair = isinstance(self.state, tuple) and len(self.state) == 2
        tables = [
            table for table in (self.state if is_pair else (self.state,)) if table is not None
        ]
        return tables if all(map(is_dict, tables)) else []

    def attributes(self) -> dict[str, Any]:
        return {key: value for table in self.tables() for key, value in by_name(table).items()}

    def add_items(self, items: Iterable[Any]) -> None:
        self.items = _extend(self.items, items)

    def add_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.pairs = _extend(self.pairs, pairs)


def _extend(values: Sequence[Any], more: Iterable[Any]) -> list[Any]:
    values = values if isinstance(values, list) else []
    values += more
    return values


def is_dict(value: Any) -> bool:
    return isinstance(value, Node) and value.maker in (DICT, ORDERED_DICT)


def by_name(table: Any) -> dict[str, Any]:
    """Return a dict's entries whose keys are text, or nothing for what is no dict."""
    pairs = table.pairs if isinstance(table, Node) else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def sequence(value: Any) -> tuple[Any, ...]:
    """Return the items of a tuple, a list or a torch.Size."""
    match value:
        case tuple():
            return value
        case Node(name="torch.Size", args=(tuple() as items,)):
            return items
        case Node(name="builtins.list"):
            return tuple(value.items)
    raise TypeError("a list is not where it should be")


@dataclass(slots=True)
class Extents:
    """Where a pickle has a container or an object, and each of its parts."""

    slot: Slot
    args: Span = _NOWHERE
    items: dict[int, Span] = field(default_factory=dict)  # all of a tuple's; a list's containers
    pairs: list[Span] = field(default_factory=list)


@dataclass(eq=False)
class Pickle:
    """A parsed pickle. The fields after `persistent` are filled in only if it is to be edited."""

    root: Any = None
    span: Span = _NOWHERE
    protocol: int = 1
    persistent: list[tuple[Span, Any]] = field(default_factory=list)
    globals: dict[int, Global] = field(default_factory=dict)  # by position, as are the next two
    fetches: dict[int, int] = field(default_factory=dict)  # where what a GET fetches was PUT
    shared: dict[int, Slot] = field(default_factory=dict)  # the PUTs that are fetched
    extents: dict[int, Extents] = field(default_factory=dict)  # by id; not of plain values' tuples

    def span_of_item(self, container: Node | tuple[Any, ...], index: int) -> Span:
        return self.extents[id(container)].items[index]


_RECONSTRUCTOR = Global("copyreg", "_reconstructor")
_ALLOCATORS = (Global("builtins", "bytearray"), Global("builtins", "bytes"))
_EMPTY = {"EMPTY_DICT": DICT, "EMPTY_LIST": LIST, "EMPTY_SET": SET}


def parse(
    stream: IO[bytes], persistent: Callable[[Any], Any] | None = None, *, to_edit: bool = False
) -> Pickle:
    """Parse one pickle. `persistent` gives the value that stands for a persistent id."""
    return _PickleParser(persistent, to_edit).run(stream)


def _text(latin_1: str) -> str:
    """Decode a Python 2 string as UTF-8, or else leave it with one character for each byte."""
    try:
        return latin_1 if latin_1.isascii() else Utf8(latin_1.encode("latin-1"), "utf-8")
    except UnicodeDecodeError:
        return latin_1


class _PickleParser:
    def __init__(self, persistent: Callable[[Any], Any] | None, to_edit: bool) -> None:
        self.persistent, self.to_edit = persistent, to_edit
        self.pickle = Pickle()
        self.stack: list[Slot] = []
        self.marks: list[tuple[int, int]] = []  # the stack's height, and the position
        self.parts: dict[int, object] = {}  # the arguments and states so far, by id
        self.at = self.objects = 0
        self.depth = 0  # of a value that holds what this opcode took

    def run(self, stream: IO[bytes]) -> Pickle:
        pickle, stack, first = self.pickle, self.stack, stream.tell()
        memo: dict[int, Any] = {}
        puts: dict[int, tuple[int, Slot]] = {}
        opcodes: Iterator[tuple[Any, Any, Any]] = pickletools.genops(stream)
        for count, (opcode, argument, at) in enumerate(opcodes):
            name = opcode.name
            if name in _LITERALS:
                stack.append(Slot(_text(argument) if name in _PYTHON_2_STRINGS else argument, at))
            elif name in PUTS:
                index = len(memo) if argument is None else argument
                memo[index] = stack[-1].value
                if self.to_edit:
                    puts[index] = at, stack[-1]
            elif name == "MARK":
                self.marks.append((len(stack), at))
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(Slot(memo[argument], at))
                if self.to_edit:
                    put_at, slot = puts[argument]
                    pickle.fetches[at], pickle.shared[put_at] = put_at, slot
            elif name in _CONSTANTS:
                stack.append(Slot(_CONSTANTS[name], at))
            else:
                self.at, self.depth = at, 0
                self._step(name, argument)
                if stack and self.depth > stack[-1].depth and not name.startswith("POP"):
                    stack[-1].depth = self.depth
                    if self.depth > MAX_PICKLE_DEPTH:
                        raise LimitError(MAX_DEPTH, "levels of nesting")
            if not count & 0xFFFF:
                self._check_limits()
                if count == _LARGE and name != "STOP":
                    check_size(stream)
        pickle.span = Span(first, stream.tell())
        return pickle

    def _check_limits(self) -> None:
        if self.objects > MAX_OBJECTS:
            raise LimitError(MAX_OBJECTS, "objects")
        if len(self.stack) + len(self.marks) > MAX_STACK:
            raise LimitError(MAX_STACK, "values on a pickle's stack")
        if len(self.marks) > MAX_PICKLE_DEPTH:
            raise LimitError(MAX_DEPTH, "levels of nesting")

    def _step(self, name: str, argument: Any) -> None:
        match name:
            case "TUPLE":
                self._tuple(*self._take_marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                slots = self._take(int(name[-1]))
                self._tuple(slots, slots[0].start)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *keywords = self._take(3 if name == "NEWOBJ_EX" else 2)
                values = args.value if isinstance(args.value, tuple) else (args.value,)
                values += tuple(slot.value for slot in keywords)
                node = self._call(maker.value, values, maker.start)
                if extents := self.pickle.extents.get(id(node)):
                    extents.args = Span(args.start, args.end)
            case "BINPERSID" if self.persistent:
                (given,) = self._take(1)
                value = self.persistent(given.value)
                self.pickle.persistent.append((Span(given.start, self.at + 1), value))
                self.stack.append(Slot(value, given.start))
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                self._call(_EMPTY[name], (), self.at)
            case "SETITEM" | "SETITEMS":
                slots = self._take(2) if name == "SETITEM" else self._take_marked()[0]
                self._add_pairs(self._top(), slots)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                slots = self._take(1) if name == "APPEND" else self._take_marked()[0]
                self._add_items(self._top(), slots)
            case "BUILD":
                (state,) = self._take(1)
                self._top().state = state.value
                self._count_again(*self._top().tables())
            case "GLOBAL":
                self.stack.append(Slot(self._global(*argument.split(" ", 1)), self.at))
            case "STACK_GLOBAL":
                module, member = self._take(2)
                self.stack.append(Slot(self._global(module.value, member.value), module.start))
            case _:
                self._rare_step(name, argument)

    def _rare_step(self, name: str, argument: Any) -> None:
        match name:
            case "DICT":
                slots, start = self._take_marked()
                self._add_pairs(self._call(DICT, (), start), slots)
            case "LIST" | "FROZENSET":
                slots, start = self._take_marked()
                self._add_items(self._call(LIST if name == "LIST" else SET, (), start), slots)
            case "INST" | "OBJ":
                slots, start = self._take_marked()
                maker = self._global(*argument.split(" ", 1)) if argument else slots.pop(0).value
                self._call(maker, tuple(slot.value for slot in slots), start)
            case "POP" if not (self.marks and self.marks[-1][0] == len(self.stack)):
                self._take(1)
            case "POP" | "POP_MARK":
                self._take_marked()
            case "DUP":
                self.stack.append(Slot(self.stack[-1].value, self.at))
            case "PROTO":
                self.pickle.protocol = argument
            case "STOP":
                self.pickle.root = self._take(1)[0].value
                if self.stack or self.marks:
                    raise ValueError("its pickle stops half way")
            case "FRAME":
                pass
            case _:
                raise UnsupportedError(f"its pickle refers to data outside the file ({name})")

    def _take(self, count: int) -> list[Slot]:
        height = len(self.stack) - count
        if height < (self.marks[-1][0] if self.marks else 0):
            raise ValueError("its pickle uses a value that it never made")
        slots, end = self.stack[height:], self.at
        del self.stack[height:]
        for slot in reversed(slots):
            slot.end, end = end, slot.start
            if slot.depth >= self.depth:
                self.depth = slot.depth + 1
        return slots

    def _take_marked(self) -> tuple[list[Slot], int]:
        height, start = self.marks.pop()
        return self._take(len(self.stack) - height), start

    def _top(self) -> Node:
        if not isinstance(node := self.stack[-1].value, Node):
            raise TypeError("its pickle fills what is not a container")
        return node

    def _global(self, module: Any, name: Any) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("its pickle has a class with no name")
        if len(module) + len(name) > MAX_CLASS_NAME:
            raise LimitError(MAX_CLASS_NAME, "characters in a class's name")
        named = Global(_PYTHON_2_MODULES.get(module, module), name)
        if self.to_edit:
            self.pickle.globals[self.at] = named
        return named

    def _count_again(self, *parts: Any) -> None:
        """Count a part's size each time that it is used again, as each use costs a walk."""
        for part in parts:
            if id(part) in self.parts:
                size = len(part.pairs) + len(part.items) if isinstance(part, Node) else len(part)
                self.objects += size
            elif isinstance(part, Node | tuple):
                self.parts[id(part)] = part
        if self.objects > MAX_OBJECTS:
            raise LimitError(MAX_OBJECTS, "objects")

    def _tuple(self, slots: list[Slot], start: int) -> None:
        values = tuple([slot.value for slot in slots])
        self.objects += 1
        self.stack.append(Slot(values, start))
        if self.to_edit and any(isinstance(value, Node | tuple) for value in values):
            spans = {index: Span(slot.start, slot.end) for index, slot in enumerate(slots)}
            self.pickle.extents[id(values)] = Extents(self.stack[-1], items=spans)

    def _add_items(self, node: Node, slots: list[Slot]) -> None:
        if extents := self.pickle.extents.get(id(node)):
            for index, slot in enumerate(slots, len(node.items)):
                if isinstance(slot.value, Node | tuple):
                    extents.items[index] = Span(slot.start, slot.end)
        node.add_items(slot.value for slot in slots)

    def _add_pairs(self, node: Node, slots: list[Slot]) -> None:
        pairs = list(zip(slots[::2], slots[1::2], strict=True))
        if extents := self.pickle.extents.get(id(node)):
            extents.pairs += (Span(key.start, value.end) for key, value in pairs)
        node.add_pairs((key.value, value.value) for key, value in pairs)

    def _call(self, maker: Any, args: tuple[Any, ...], start: int) -> Node:
        node = Node(maker, args)
        self.stack.append(Slot(node, start))
        if self.to_edit:
            self.pickle.extents[id(node)] = Extents(self.stack[-1])
        match args:
            case (int(size),) if size > MAX_PICKLE_BYTES and maker in _ALLOCATORS:
                raise LimitError(MAX_PICKLE_BYTES, "bytes in one object")
            case (cls, _, content) if maker == _RECONSTRUCTOR:  # protocol 1's way to make objects
                node.maker, node.args = cls, content if isinstance(content, tuple) else (content,)
            case (Node(name="builtins.list", items=items) as listed,) if maker == ORDERED_DICT:
                self._count_again(listed)  # Python 2's way
                node.args, node.pairs = (), [(key, value) for key, value in map(sequence, items)]
                if extents := self.pickle.extents.get(id(node)):
                    extents.pairs += self.pickle.extents[id(listed)].items.values()
        self.objects += 1
        self._count_again(node.args)
        return node


def check_size(stream: IO[bytes]) -> None:
    """Refuse a huge pickle early, by counting the rest of its opcodes without parsing them."""
    start, counts = stream.tell(), np.zeros(256, np.int64)
    # Each of these puts the top of the stack inside another value, so a run of them is a nesting.
    nesting = bytes(_CODES[n] for n in _CODES if re.match("APPEND|SETITEM|TUPLE|REDUCE|BUILD", n))
    as_flags = bytes(code in nesting for code in range(256))
    for codes in _opcodes(stream):
        if b"\1" * MAX_PICKLE_DEPTH in codes.translate(as_flags, bytes(_PUTS)):
            raise LimitError(MAX_DEPTH, "levels of nesting")
        counts += np.bincount(np.frombuffer(codes, np.uint8), minlength=256)
        for used, limit, unit in (
            (counts.sum(), MAX_OPCODES, "pickle opcodes"),
            (max(counts[_MAKERS].sum(), counts[_PUTS].sum() // 2), MAX_OBJECTS, "objects"),
            (counts[_CODES["BINPERSID"]], MAX_TENSORS, "tensors"),
        ):
            if used > limit:
                raise LimitError(limit, unit)
    stream.seek(start)


def _opcodes(stream: IO[bytes]) -> Iterator[bytearray]:
    """Yield the opcodes without their arguments, many at a time."""
    whole, without_arguments = _patterns()
    codes = bytearray()
    while not codes.endswith(pickle.STOP):
        if len(codes) > _BLOCK:
            yield codes
            codes = bytearray()
        at, block = stream.tell(), stream.read(_BLOCK)
        end = found.end() if (found := whole.match(block)) else 0
        codes += b"".join(without_arguments.findall(block, 0, end))
        stream.seek(at + end)
        # The next is the last, or has a long argument, or is cut by the block's end.
        codes.append(ord(next(pickletools.genops(stream))[0].code))
    yield codes


@cache
def _patterns() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Build one pattern for a run of whole opcodes, and one that drops their arguments."""
    arguments = {size: b".{%d}" % size for size in (1, 2, 4, 8)}
    arguments[pickletools.UP_TO_NEWLINE] = rb"[^\n]*\n"
    for kind, width in _LENGTH_BYTES.items():
        lengths = (re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in range(256))
        arguments[kind] = b"(?:%b)" % b"|".join(lengths)
    codes: dict[int, bytes] = defaultdict(bytes)
    for opcode in pickletools.opcodes:
        if opcode.name not in ("STOP", "GLOBAL", "INST"):  # the last two take two lines
            codes[opcode.arg.n if opcode.arg else 0] += re.escape(opcode.code.encode("latin-1"))
    whole = b"|".join(b"[%b]%b" % (codes[kind], rest) for kind, rest in arguments.items())
    argument = b"|".join(b"(?<=[%b])%b" % (codes[kind], rest) for kind, rest in arguments.items())
    return (
        re.compile(b"(?s)(?:[%b]+|%b)+" % (codes[0], whole)),
        re.compile(b"(?s)([%b]*.?)(?:%b|)" % (codes[0], argument)),
    )
