"""Reading a PyTorch file: from its tree of objects to the named tensors that a command sees."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fpconv.arrays.strided import read_range
from fpconv.containers.base import Checkpoint, ReadOptions, Tensor
from fpconv.containers.detect import NoTensorsError
from fpconv.containers.registry import TORCH, Container
from fpconv.containers.torch.archive import (
    DTYPES,
    Archive,
    ArchiveFile,
    holds_floats,
    load,
    storages_in,
)
from fpconv.containers.torch.choice import (
    ANY_WRAPPER,
    WHOLE_TREE,
    WeightKeys,
    drop,
    find_weights,
    left_out_warning,
    subtree,
    wrapper_warning,
)
from fpconv.containers.torch.leaves import Bands, Leaf, Opaque, may_hold_floats
from fpconv.containers.torch.limits import MAX_EXPANSION, MAX_SAME_NAME, LimitError, explain_errors
from fpconv.containers.torch.pickles import DICT, Node, is_dict, sequence
from fpconv.containers.torch.tree import (
    Found,
    Keys,
    Location,
    Role,
    Tree,
    find_non_finite,
    flatten,
    state_names,
)
from fpconv.core.errors import InputError, UsageError, some_of
from fpconv.core.gates import Unread
from fpconv.storage.positional import Reader

_RUNS_IN_FLOAT32 = "DenseReluDense.wo.weight"  # T5 casts this layer's input to suit it
_PACKED = re.compile(r"(?:^|\.)(?:_packed_params|_all_weight_values)(?:\.|$)")


def read(path: Path, options: ReadOptions) -> Checkpoint:
    with closing(ArchiveFile(Reader(path))) as file, explain_errors(path):
        archive = load(file, 0, path.stat().st_size, to_edit=not options.flat)
        tree = Tree(state_names(archive.code))
        shard, origin = read_tree(path, TORCH, [file], tree, _root(archive), options)
    if options.key in (None, WHOLE_TREE):
        # A tensor may also be a dict's key, or be handed to a function and be in no container.
        floats = {s.record: None for s in storages_in(archive.pickle) if may_hold_floats(s)}
        shard.unread += (
            Unread(f"storage {record.name}", "no tensor with a name uses it", options.flat)
            for record in floats
            if record.size and record not in origin.records
        )
    if options.flat and archive.constants:
        names = (tensor.name for tensor in shard.tensors)
        if constants := some_of(name for name in names if name.startswith("CONSTANTS.")):
            shard.warnings.append(
                f"TorchScript's constants are only numbered ({constants}), so load_state_dict "
                "will not know them; if the module was frozen, use the one from before"
            )
    if not options.flat:
        shard.origin, origin.archive = origin, archive
    return shard


def _root(archive: Archive) -> Any:
    """Return the tree with TorchScript's constants, which are all of a frozen module's weights."""
    root = archive.pickle.root
    if archive.constants and isinstance(root, Node) and isinstance(root.state, Node):
        values = sequence(archive.constants.root)
        constants = Node(DICT, pairs=[(f"c{index}", value) for index, value in enumerate(values)])
        root.state.add_pairs([("CONSTANTS", constants)])  # as the code calls them
    return root


@dataclass
class Origin:
    """What the writer needs to keep the structure of the file that was read."""

    root: Any  # the whole tree, or what --key named
    archive: Archive = field(init=False)
    leaves: dict[Tensor, Leaf] = field(default_factory=dict)
    is_narrowed: bool = False  # by --key or --drop
    pruned: list[Location] = field(default_factory=list)  # where --drop took something out
    bands: Bands = field(default_factory=Bands)
    records: set[object] = field(default_factory=set)  # those that the whole tree accounts for


def read_tree(
    path: Path,
    container: Container,
    files: list[ArchiveFile],
    tree: Tree,
    root: Any,
    options: ReadOptions,
) -> tuple[Checkpoint, Origin]:
    """Choose, name and describe the tensors of a tree whose values lie in `files`."""
    origin, shard = Origin(root), Checkpoint(path, container, [], {"format": "pt"})
    found, others = _apply_key_and_drop(shard, origin, tree, options)
    is_whole = options.key == WHOLE_TREE
    weights = WeightKeys() if is_whole else find_weights(tree.branch(origin.root))
    wanted = [item for item in found if isinstance(item.leaf, Leaf)]
    if options.flat and not is_whole:
        wanted = _weights_among(wanted, weights)
    key = None if is_whole else options.key
    if not (wanted or shard.dropped) and (options.key or (options.flat and _is_filled(root))):
        raise NoTensorsError(
            f"{path}: {key or 'it'} holds no torch tensors; check the file and --key"
        )
    _note_the_rest(shard, found, others, wanted, weights, options)
    if not options.flat:
        wanted += _non_finite_numbers(tree, origin.root)

    fixed = fixed_by_quantisation(found)
    names = _name_tensors(shard, (item.keys for item in wanted), weights, options, key or path.stem)
    for (keys, leaf, role), (name, local_name) in zip(wanted, names, strict=True):
        assert isinstance(leaf, Leaf)
        tensor = _describe(name, leaf, origin.bands)
        tensor.local_name, tensor.fixed = local_name, fixed.get(keys)
        tensor.follows_model = not (keys or key)  # the file's name says nothing about it
        if Role.ATTACHED in role:
            tensor.fixed = "an attribute or a part of another tensor"
        if not options.flat:
            tensor.fixed = tensor.fixed or leaf.fixed
            tensor.follows_model |= Role.FOLLOWS in role and not name.endswith(_RUNS_IN_FLOAT32)
        origin.leaves[tensor] = leaf
    _tie(origin.leaves)
    if options.flat and not is_whole:
        above = (key, *weights.keys) if key else weights.keys
        shard.warnings += wrapper_warning(above, [tensor.name for tensor in origin.leaves])
    shown = sum(part.count for tensor in origin.leaves for part in (tensor, *tensor.positions))
    size = sum(file.path.stat().st_size for file in files)
    if shown > MAX_EXPANSION * size + (1 << 32):  # strides of 0 could keep a pass busy for years
        raise LimitError(MAX_EXPANSION, "values for each byte stored")
    if shards := some_of(t.name for t, leaf in origin.leaves.items() if leaf.is_local_shard):
        if options.flat:
            raise InputError(
                f"{path}: it has only one rank's part of {shards}, which would pass for the whole; "
                "cast it to a .pt file, or save all ranks with torch.distributed.checkpoint"
            )
        shard.warnings.append(
            f"this file has only one rank's shard of each DTensor, and that was read: {shards}"
        )

    def release() -> None:
        for file in files:
            file.close()
        origin.bands.clear()

    def verify() -> None:
        for file in files:
            file.verify()

    shard.tensors, shard.release, shard.verify = list(origin.leaves), release, verify
    return shard, origin


def _non_finite_numbers(tree: Tree, root: Any) -> Iterable[Found]:
    """Present plain NaNs and infinities, such as a diverged loss, as tensors that gates see."""
    for keys, numbers in find_non_finite(tree, root).items():
        read = partial(read_range, np.array(numbers).view(np.uint64))
        shape, why = (len(numbers),) if numbers[1:] else (), "a Python number, which is copied"
        yield Found(keys, Leaf(shape, DTYPES["float64"], read=read, fixed=why), Role.PLAIN)


def _is_filled(root: Any) -> bool:
    return bool(root.pairs) if is_dict(root) else root is not None


def _apply_key_and_drop(
    shard: Checkpoint, origin: Origin, tree: Tree, options: ReadOptions
) -> tuple[list[Found], list[Keys]]:
    """Return what --key and --drop leave of the tree, as `flatten` lists it."""
    found, others = flatten(tree.branch(origin.root))
    for _, leaf, _ in found:
        view = leaf.view if isinstance(leaf, Leaf) else leaf
        origin.records.add(view and view.record)
    key = "" if options.key in (None, WHOLE_TREE) else f"{options.key}."
    if key:
        origin.root = subtree(tree, origin.root, key[:-1], shard.path)

        def outside(paths: Iterable[Keys]) -> list[Keys]:
            return [keys for keys in paths if not f"{'.'.join(keys)}.".startswith(key)]

        paths = [item.keys for item in found]
        inside = set(paths).difference(outside(paths))
        shard.warnings += left_out_warning(key[:-1], inside, outside(paths), outside(others))
        found, others = flatten(tree.branch(origin.root))
    if options.drop:
        shard.dropped = drop(
            tree, origin.root, lambda name, local: options.drops(name, local, key + name)
        )
        origin.pruned = list(tree.pruned.values())
        before, (found, others) = found, flatten(tree.branch(origin.root))
        _check_only_dropped(shard.path, before, found, set(shard.dropped))
    origin.is_narrowed = bool(key or shard.dropped)
    return _without_echoes(found), others


def _check_only_dropped(
    path: Path, before: list[Found], after: list[Found], dropped: set[str]
) -> None:
    """Refuse a --drop in a dict with two names, as it would take effect under both."""
    left = {item.keys for item in after}
    for keys in (item.keys for item in before if item.keys not in left):
        if dropped.isdisjoint(accumulate(keys, "{}.{}".format)):
            raise UsageError(
                f"{path}: --drop would also take out {'.'.join(keys)}, whose dict or module has "
                "two names; drop one of those whole, or pick one with --key"
            )


def _without_echoes(found: list[Found]) -> list[Found]:
    """Leave out attributes that only point to another tensor, which has a name of its own."""
    calls = [leaf.call if isinstance(leaf, Leaf) else None for _, leaf, _ in found]
    attached = [Role.ATTACHED in item.role for item in found]
    own = {call for call, is_attached in zip(calls, attached, strict=True) if not is_attached}
    return [
        item
        for item, call, is_attached in zip(found, calls, attached, strict=True)
        if not (is_attached and call and call in own)
    ]


def _weights_among(tensors: list[Found], weights: WeightKeys) -> list[Found]:
    """Pick what `load_state_dict` would want. Only where there is none does the rest count."""
    inside = [item for item in tensors if weights.hold(item.keys)]
    strict = [
        item
        for item in inside
        if Role.ASIDE not in item.role and isinstance(item.leaf, Leaf) and not item.leaf.is_array
    ]
    return strict or inside


def _note_the_rest(
    shard: Checkpoint,
    found: list[Found],
    others: list[Keys],
    wanted: list[Found],
    weights: WeightKeys,
    options: ReadOptions,
) -> None:
    """Record what was found but is not wanted, as unread or in a warning."""
    taken = set(map(id, wanted))
    rest = [item for item in found if id(item) not in taken]
    for keys, leaf, _ in rest:
        if isinstance(leaf, Opaque) or holds_floats(leaf.dtype):
            reason = leaf.reason if isinstance(leaf, Opaque) else "not among the model's weights"
            shard.unread.append(Unread(".".join(keys), reason, left_out=options.flat))
    if not options.flat:
        return
    chosen = ".".join(weights.keys)
    tensors = [keys for keys, leaf, _ in rest if isinstance(leaf, Leaf)]
    opaque = [keys for keys, leaf, _ in rest if isinstance(leaf, Opaque)]
    shard.warnings += left_out_warning(chosen, (i.keys for i in wanted), tensors, opaque + others)
    if weights.rivals and not options.key:
        choices = some_of((".".join((*weights.keys, key)) for key in weights.rivals), 8)
        if options.unwrap:
            raise UsageError(
                f"{shard.path}: several subtrees hold weights, and its config loads only one; "
                f"give --key one of: {choices}"
            )
        shard.warnings.append(
            "several subtrees hold weights, so each name starts with its subtree's; "
            f"for one alone, give --key one of: {choices}"
        )


def _name_tensors(
    shard: Checkpoint, paths: Iterable[Keys], weights: WeightKeys, options: ReadOptions, bare: str
) -> Iterable[tuple[str, str]]:
    """Yield each tensor's name, and its name within the weights."""
    taken: set[str] = set()
    for keys in paths:
        local = ".".join(keys[len(weights.keys) :] if weights.hold(keys) else keys) or bare
        local = ANY_WRAPPER.sub("", local) if options.unwrap and options.flat else local
        name = first = local if options.flat or not keys else ".".join(keys)
        while name in taken:  # {"a.b": ..., "a": {"b": ...}}
            name = local = f"{name}~"
            if len(name) - len(first) >= MAX_SAME_NAME:
                raise LimitError(MAX_SAME_NAME, "tensors of one name")
        if name != first:
            shard.warnings.append(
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
    """Link the names of one tensor, and let them share what is known of it."""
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


def fixed_by_quantisation(found: Sequence[Found]) -> dict[Keys, str]:
    """Give the reason to keep each tensor of torch's quantised layers, which need float32."""
    names = [".".join(keys) for keys, _, _ in found]
    layers, in_module = set(), False
    for name, (_, leaf, role) in zip(names, found, strict=True):
        if packed := _PACKED.search(name):
            layers.add(name[: packed.start()])
        elif isinstance(leaf, Leaf) and leaf.layout == "quantised":
            if name.rpartition(".")[2] == "weight":
                layers.add(name.rpartition(".")[0])
        else:
            continue
        in_module |= Role.IN_MODULE in role
    if not (layers or in_module):
        return {}
    layers.update(name.rpartition(".")[0] for name in names if name.endswith("zero_point"))
    reasons = {}
    for name, (keys, _, role) in zip(names, found, strict=True):
        if name.rpartition(".")[0] in layers or _PACKED.search(name):
            reasons[keys] = "part of a quantised layer, which only loads float32"
        elif in_module and Role.IN_MODULE in role:
            reasons[keys] = "its module has quantised layers, which only run on float32"
    return reasons
