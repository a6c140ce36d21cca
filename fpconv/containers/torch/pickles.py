"""A pickle as inert records. Each knows which bytes made it, so that the rest can be copied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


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
        """An object's `__dict__` and slots, if that is what its state is."""
        is_pair = isinstance(self.state, tuple) and len(self.state) == 2
        tables = [
            table for table in (self.state if is_pair else (self.state,)) if table is not None
        ]
        return tables if all(map(is_dict, tables)) else []

    def attributes(self) -> dict[str, Any]:
        return {key: value for table in self.tables() for key, value in by_name(table).items()}

    def add_items(self, items: Iterable[Any]) -> None:
        self.items = _extended(self.items, items)

    def add_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        self.pairs = _extended(self.pairs, pairs)


def _extended(values: Sequence[Any], more: Iterable[Any]) -> list[Any]:
    values = values if isinstance(values, list) else []
    values += more
    return values


def is_dict(value: Any) -> bool:
    return isinstance(value, Node) and value.maker in (DICT, ORDERED_DICT)


def by_name(table: Any) -> dict[str, Any]:
    """A dict's entries whose keys are text. Nothing, for what is no dict."""
    pairs = table.pairs if isinstance(table, Node) else ()
    return {key: value for key, value in pairs if isinstance(key, str)}


def sequence(value: Any) -> tuple[Any, ...]:
    """The items of a tuple, a list or a torch.Size."""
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
    """All that follows `persistent` is only filled in for a pickle that is to be edited."""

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
