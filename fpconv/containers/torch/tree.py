"""Finding the tensors in a nested checkpoint, and their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

from fpconv.containers.torch.archive import Record, Storage, read_text
from fpconv.containers.torch.leaves import Leaf, Opaque, as_array, as_tensor, non_finite_value
from fpconv.containers.torch.limits import MAX_DEPTH, MAX_NAME_CHARACTERS, MAX_TENSORS, LimitError
from fpconv.containers.torch.pickles import Global, Node, is_dict

Keys = tuple[str, ...]
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_WRAPPERS = ("builtins.", "collections.", "torch.jit._pickle.")  # of the container that they get
_SCRIPTED = "__torch__"
_NESTED = (Node, tuple, Storage, Leaf, Opaque)
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\]\n)?", re.M
)


class Role(Flag):
    """What a value is to the objects above it."""

    PLAIN = 0
    IN_MODULE = auto()
    FOLLOWS = auto()  # its module only runs if this has the type of the other weights
    ASIDE = auto()  # `state_dict()` would not list it
    ATTACHED = auto()  # an attribute or a part of another tensor


class Location(NamedTuple):
    """Where a container has a value."""

    container: Node | tuple[Any, ...]
    position: int
    is_pair: bool = False
    keeps_key: bool = False  # without its value: a module runs with a bias of None

    @property
    def identity(self) -> tuple[int, int, bool]:
        return id(self.container), self.position, self.is_pair


class Edge(NamedTuple):
    key: str | None  # None adds nothing to a name
    value: Any
    role: Role = Role.PLAIN
    place: Location | None = None


class Found(NamedTuple):
    keys: Keys
    leaf: Leaf | Opaque
    role: Role


@dataclass(slots=True, eq=False)
class Branch:
    """An object that holds tensors. It is looked into once, however many names it has."""

    value: Any
    leaf: Leaf | Opaque | None = None
    edges: list[Edge] = field(default_factory=list)  # to branches
    others: list[Edge] = field(default_factory=list)  # to values that hold no tensor
    count: int = 0
    height: int = 0


def is_module(value: Any) -> bool:
    if not isinstance(value, Node) or value.state is None:
        return False
    attributes = value.attributes()
    is_script = value.name.startswith(_SCRIPTED)
    return is_script or all(is_dict(attributes.get(table)) for table in _MODULE_TABLES)


class Tree:
    """Walks a pickle's objects. `script` has the parameters and buffers of TorchScript classes."""

    def __init__(self, script: Mapping[Global, frozenset[str]]) -> None:
        self._script = script
        self._branches: dict[int, Branch | None] = {}  # by id; None while it is being walked
        self.pruned: dict[object, Location] = {}

    def prune(self, places: list[Location]) -> None:
        self.pruned.update((place.identity, place) for place in places)
        self._branches.clear()

    def branch(self, value: Any, depth: int = 0) -> Branch | None:
        if not isinstance(value, _NESTED):
            return None
        if id(value) not in self._branches:
            self._branches[id(value)] = None
            self._branches[id(value)] = self._grow(value, depth)
        branch = self._branches[id(value)]
        if branch and depth + branch.height > MAX_DEPTH:
            raise LimitError(MAX_DEPTH, "levels of nesting")
        return branch

    def _grow(self, value: Any, depth: int) -> Branch | None:
        leaf = value if isinstance(value, Leaf | Opaque) else as_tensor(value) or as_array(value)
        branch = Branch(value, leaf, count=bool(leaf))
        if isinstance(leaf, Leaf):
            edges = [Edge(key, part, Role.ASIDE | Role.ATTACHED) for key, part in leaf.attached]
        elif leaf:
            edges = []
        elif depth >= MAX_DEPTH:
            raise LimitError(MAX_DEPTH, "levels of nesting")
        else:
            edges = self.edges(value)
        for edge in edges:
            if below := self.branch(edge.value, depth + (not leaf)):
                branch.edges.append(Edge(edge.key, below, edge.role, edge.place))
                branch.count += below.count
                branch.height = max(branch.height, below.height + (not leaf))
            else:
                branch.others.append(edge)
        if branch.count > MAX_TENSORS:
            raise LimitError(MAX_TENSORS, "tensors")
        return branch if branch.count else None

    def edges(self, value: Any) -> list[Edge]:
        edges = self._all_edges(value)
        if self.pruned:
            return [e for e in edges if not (e.place and e.place.identity in self.pruned)]
        return edges

    def _all_edges(self, value: Any) -> list[Edge]:
        if isinstance(value, tuple):
            return _item_edges(value, value)
        if not isinstance(value, Node):
            return []
        edges = _item_edges(value.items, value) + _pair_edges(value)
        if value.name.startswith(_WRAPPERS):
            edges += (Edge(None, arg) for arg in value.args)
        elif value.args:
            edges += _item_edges(value.args, value.args)
        if value.state is None:
            return edges
        attributes = [edge for table in value.tables() for edge in _pair_edges(table)]
        if value.name.startswith(_SCRIPTED):
            return edges + list(self._script_edges(value, attributes or [Edge(None, value.state)]))
        if is_module(value):
            return edges + list(_module_edges(value, attributes))
        if is_dict(value):  # a state dict keeps its modules' version numbers there
            return edges + [edge for edge in attributes if edge.key != "_metadata"]
        return edges + (attributes or [Edge(None, value.state)])

    def _script_edges(self, module: Node, attributes: list[Edge]) -> Iterator[Edge]:
        listed = self._script.get(module.maker)
        for edge in attributes:
            counts = listed is None or edge.key in (None, *listed) or is_module(edge.value)
            yield edge._replace(role=Role.IN_MODULE if counts else Role.IN_MODULE | Role.ASIDE)


def _module_edges(module: Node, attributes: list[Edge]) -> Iterator[Edge]:
    """Yield a module's parts in the order of `state_dict()`, whose names skip the tables."""
    named = module.attributes()
    transient = _strings_in(named.get("_non_persistent_buffers_set"))
    for table in _MODULE_TABLES:
        for edge in _pair_edges(named[table]):
            role = Role.IN_MODULE | (Role.ASIDE if edge.key in transient else Role.PLAIN)
            # A class of the user's own may well compute with a float32 buffer.
            is_torchs = module.name.startswith("torch.") or str(edge.key).startswith("running_")
            if table == "_parameters" or (table == "_buffers" and is_torchs):
                role |= Role.FOLLOWS
            place = edge.place and edge.place._replace(keeps_key=True)
            yield edge._replace(role=role, place=place)
    for edge in attributes:
        if edge.key not in _MODULE_TABLES:
            yield edge._replace(role=Role.IN_MODULE | Role.ASIDE)


def _item_edges(values: Sequence[Any], container: Any) -> list[Edge]:
    return [
        Edge(str(index), value, Role.PLAIN, Location(container, index))
        for index, value in enumerate(values)
        if isinstance(value, _NESTED)
    ]


def _pair_edges(node: Node) -> list[Edge]:
    return [
        Edge(_spell_key(key, index), value, Role.PLAIN, Location(node, index, True))
        for index, (key, value) in enumerate(node.pairs)
    ]


def _spell_key(key: Any, index: int) -> str:
    """Spell a dict's key as part of a name. An object that serves as a key goes by its place."""
    if isinstance(key, str):
        return key
    parts = key if isinstance(key, tuple) else (key,)
    is_plain = len(parts) <= 16 and all(
        isinstance(part, int | float | Global | None)
        or (isinstance(part, str | bytes) and len(part) <= 1000)
        for part in parts
    )
    return str(key if is_plain else index)


def _strings_in(members: Any) -> set[str]:
    match members:
        case Node(args=(Node(items=items),)) | Node(items=items):
            return {item for item in items if isinstance(item, str)}
    return set()


def flatten(root: Branch | None) -> tuple[list[Found], list[Keys]]:
    """List each tensor under each of its names, and the largest branches that hold none."""
    found: list[Found] = []
    others: list[Keys] = []
    seen: set[Branch] = set()
    characters = 0

    def visit(branch: Branch, keys: Keys, length: int, role: Role) -> None:
        nonlocal characters
        if branch.leaf:
            found.append(Found(keys, branch.leaf, role))
            if (characters := characters + length) > MAX_NAME_CHARACTERS:
                raise LimitError(MAX_NAME_CHARACTERS, "characters in the names of its tensors")
        if branch.others and branch not in seen:
            seen.add(branch)
            others.extend((*keys, e.key) for e in branch.others if e.key is not None and not e.role)
        for key, below, own, _ in branch.edges:
            longer = keys if key is None else (*keys, key)
            visit(below, longer, length + len(key or "") + 1, role | own if own else role)

    if root:
        visit(root, (), 0, Role.PLAIN)
    return found, others


def state_names(code: Mapping[str, Record]) -> dict[Global, frozenset[str]]:
    """Find each TorchScript class's parameters and buffers. Its code is only searched."""
    return {
        Global(file.removeprefix("code/").removesuffix(".py").replace("/", "."), name): frozenset(
            re.findall(r'"([^"]*)"', parameters + buffers)
        )
        for file, record in code.items()
        for name, parameters, buffers in _CLASS.findall(read_text(record))
    }


def find_non_finite(tree: Tree, root: Any) -> dict[Keys, list[float]]:
    """Find NaNs and infinities among plain numbers. Those in a list go by the list's name."""
    found: dict[Keys, list[float]] = defaultdict(list)
    seen: set[int] = set()

    def visit(value: Any, keys: Keys) -> None:
        if (number := non_finite_value(value)) is not None:
            found[keys].append(number)
        elif isinstance(value, Node | tuple) and id(value) not in seen:
            seen.add(id(value))
            if (branch := tree.branch(value)) and branch.leaf:
                return
            for item in value if isinstance(value, tuple) else (*value.items, *value.args):
                if isinstance(item, float):
                    visit(item, keys)
            for key, child, _, _ in tree.edges(value):
                visit(child, keys if key is None else (*keys, key))

    visit(root, ())
    return found
