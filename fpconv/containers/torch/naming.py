"""From a tree of objects to the named tensors that a command sees."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from fpconv.containers.base import ReadOptions, Tensor
from fpconv.containers.detect import NoTensorsError
from fpconv.containers.torch.choice import (
    WHOLE_TREE,
    Weights,
    drop,
    find_weights,
    left_out_warning,
    subtree,
    wrapper_warning,
)
from fpconv.containers.torch.dtypes import holds_floats
from fpconv.containers.torch.leaves import Leaf, Opaque
from fpconv.containers.torch.limits import MAX_EXPANSION, MAX_SAME_NAME, LimitError
from fpconv.containers.torch.pickles import is_dict
from fpconv.containers.torch.quantised import fixed_by_quantisation
from fpconv.containers.torch.tree import Found, Keys, Place, Role, Tree, flattened
from fpconv.containers.torch.views import Bands
from fpconv.core.errors import UsageError, some_of
from fpconv.core.gates import Unread

_RUNS_IN_FLOAT32 = "DenseReluDense.wo.weight"  # T5 casts this layer's input to suit it


@dataclass
class Contents:
    root: Any  # the whole tree, or what `--key` named
    leaves: dict[Tensor, Leaf] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    pruned: list[Place] = field(default_factory=list)  # where those were
    bands: Bands = field(default_factory=Bands)
    records: set[object] = field(default_factory=set)  # those that the whole tree accounts for


def contents_of(path: Path, size: int, tree: Tree, root: Any, options: ReadOptions) -> Contents:
    """`size` is that of the files, in bytes."""
    contents = Contents(root)
    found, others = _narrowed(contents, path, tree, options)
    is_whole = options.key == WHOLE_TREE
    weights = Weights() if is_whole else find_weights(tree.branch(contents.root))
    wanted = [item for item in found if isinstance(item.leaf, Leaf)]
    if options.flat and not is_whole:
        wanted = _weights_among(wanted, weights)
    key = None if is_whole else options.key
    if not (wanted or contents.dropped) and (options.key or (options.flat and _is_filled(root))):
        raise NoTensorsError(
            f"{path}: {key or 'it'} holds no torch tensors; check the file and --key"
        )
    _note_the_rest(contents, found, others, wanted, weights, options)

    fixed = fixed_by_quantisation(found)
    names = _named(contents, (item.keys for item in wanted), weights, options, key or path.stem)
    for (keys, leaf, role), (name, local_name) in zip(wanted, names, strict=True):
        assert isinstance(leaf, Leaf)
        tensor = _describe(name, leaf, contents.bands)
        tensor.local_name, tensor.fixed = local_name, fixed.get(keys)
        tensor.follows_model = not (keys or key)  # the file's name says nothing about it
        if Role.ATTACHED in role:
            tensor.fixed = "an attribute or a part of another tensor"
        if not options.flat:
            tensor.fixed = tensor.fixed or leaf.fixed
            tensor.follows_model |= Role.FOLLOWS in role and not name.endswith(_RUNS_IN_FLOAT32)
        contents.leaves[tensor] = leaf
    _tie(contents.leaves)
    if options.flat and not is_whole:
        above = (key, *weights.keys) if key else weights.keys
        contents.warnings += wrapper_warning(above, [tensor.name for tensor in contents.leaves])
    shown = sum(part.count for tensor in contents.leaves for part in (tensor, *tensor.positions))
    if shown > MAX_EXPANSION * size + (1 << 32):  # strides of 0 could keep a pass busy for years
        raise LimitError(MAX_EXPANSION, "values for each byte stored")
    if shards := some_of(t.name for t, leaf in contents.leaves.items() if leaf.is_local_shard):
        contents.warnings.append(
            f"this file has only one rank's shard of each DTensor, and that was read: {shards}"
        )
    return contents


def _is_filled(root: Any) -> bool:
    return bool(root.pairs) if is_dict(root) else root is not None


def _narrowed(
    contents: Contents, path: Path, tree: Tree, options: ReadOptions
) -> tuple[list[Found], list[Keys]]:
    """What `--key` and `--drop` leave of the tree."""
    found, others = flattened(tree.branch(contents.root))
    for _, leaf, _ in found:
        view = leaf.view if isinstance(leaf, Leaf) else leaf
        contents.records.add(view and view.record)
    key = "" if options.key in (None, WHOLE_TREE) else f"{options.key}."
    if key:
        contents.root = subtree(tree, contents.root, key[:-1], path)

        def outside(paths: Iterable[Keys]) -> list[Keys]:
            return [keys for keys in paths if not f"{'.'.join(keys)}.".startswith(key)]

        paths = [item.keys for item in found]
        inside = set(paths).difference(outside(paths))
        contents.warnings += left_out_warning(key[:-1], inside, outside(paths), outside(others))
        found, others = flattened(tree.branch(contents.root))
    if options.drop:
        contents.dropped = drop(
            tree, contents.root, lambda name, local: options.drops(name, local, key + name)
        )
        contents.pruned = list(tree.pruned.values())
        before, (found, others) = found, flattened(tree.branch(contents.root))
        _check_only_dropped(path, before, found, set(contents.dropped))
    return _without_echoes(found), others


def _check_only_dropped(
    path: Path, before: list[Found], after: list[Found], dropped: set[str]
) -> None:
    """What is taken out of a dict with two names is gone under both."""
    left = {item.keys for item in after}
    for keys in (item.keys for item in before if item.keys not in left):
        if dropped.isdisjoint(accumulate(keys, "{}.{}".format)):
            raise UsageError(
                f"{path}: --drop would also take out {'.'.join(keys)}, whose dict or module has "
                "two names; drop one of those whole, or pick one with --key"
            )


def _without_echoes(found: list[Found]) -> list[Found]:
    """A tensor's attribute may just point to another tensor, which has a name of its own."""
    calls = [leaf.call if isinstance(leaf, Leaf) else None for _, leaf, _ in found]
    attached = [Role.ATTACHED in item.role for item in found]
    own = {call for call, is_attached in zip(calls, attached, strict=True) if not is_attached}
    return [
        item
        for item, call, is_attached in zip(found, calls, attached, strict=True)
        if not (is_attached and call and call in own)
    ]


def _weights_among(tensors: list[Found], weights: Weights) -> list[Found]:
    """What `load_state_dict` would want. Only where there is none of that does the rest count."""
    inside = [item for item in tensors if weights.hold(item.keys)]
    strict = [
        item
        for item in inside
        if Role.ASIDE not in item.role and isinstance(item.leaf, Leaf) and not item.leaf.is_array
    ]
    return strict or inside


def _note_the_rest(
    contents: Contents,
    found: list[Found],
    others: list[Keys],
    wanted: list[Found],
    weights: Weights,
    options: ReadOptions,
) -> None:
    taken = set(map(id, wanted))
    rest = [item for item in found if id(item) not in taken]
    for keys, leaf, _ in rest:
        if isinstance(leaf, Opaque) or holds_floats(leaf.dtype):
            reason = leaf.reason if isinstance(leaf, Opaque) else "not among the model's weights"
            contents.unread.append(Unread(".".join(keys), reason, left_out=options.flat))
    if not options.flat:
        return
    chosen = ".".join(weights.keys)
    tensors = [keys for keys, leaf, _ in rest if isinstance(leaf, Leaf)]
    opaque = [keys for keys, leaf, _ in rest if isinstance(leaf, Opaque)]
    contents.warnings += left_out_warning(
        chosen, (i.keys for i in wanted), tensors, opaque + others
    )
    if weights.rivals and not options.key:
        choices = some_of((".".join((*weights.keys, key)) for key in weights.rivals), 8)
        contents.warnings.append(
            "several subtrees hold weights, so each name starts with its subtree's; "
            f"for one alone, give --key one of: {choices}"
        )


def _named(
    contents: Contents, paths: Iterable[Keys], weights: Weights, options: ReadOptions, bare: str
) -> Iterable[tuple[str, str]]:
    """Each tensor's name, and its name within the weights."""
    taken: set[str] = set()
    for keys in paths:
        local = ".".join(keys[len(weights.keys) :] if weights.hold(keys) else keys) or bare
        name = first = local if options.flat or not keys else ".".join(keys)
        while name in taken:  # {"a.b": ..., "a": {"b": ...}}
            name = local = f"{name}~"
            if len(name) - len(first) >= MAX_SAME_NAME:
                raise LimitError(MAX_SAME_NAME, "tensors of one name")
        if name != first:
            contents.warnings.append(
                f"two tensors have one dotted name, so the second is called {name}"
            )
        taken.add(name)
        yield name, local


def _describe(name: str, leaf: Leaf, bands: Bands) -> Tensor:
    tensor = Tensor(name, leaf.shape, leaf.dtype, lambda start, buffer: buffer, layout=leaf.layout)
    if leaf.view:
        tensor.read, tensor.count = leaf.view.reader(bands), leaf.view.place.count
    elif leaf.read:
        tensor.read = leaf.read
    else:
        tensor.count = 0
    tensor.positions = tuple(_describe(name, index, bands) for index in leaf.indices)
    return tensor


def _tie(leaves: dict[Tensor, Leaf]) -> None:
    """The names of one tensor share what is known of it."""
    names: dict[object, list[Tensor]] = {}
    for tensor, leaf in leaves.items():
        is_plain = leaf.view and tensor.count and leaf.layout == "dense"
        names.setdefault(leaf.view if is_plain else leaf, []).append(tensor)
    for first, *later in names.values():
        for tensor in later:
            first.fixed = first.fixed or tensor.fixed
            first.follows_model |= tensor.follows_model
        for tensor in later:
            tensor.tied_to = first
            tensor.fixed, tensor.follows_model = first.fixed, first.follows_model
