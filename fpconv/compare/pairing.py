"""Pairing the tensors of two sources by name, though their containers spell names differently."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.shifts.tensors import Shift, shift_tensors
from fpconv.source.model import Model
from fpconv.source.reading import read_weights

# In a name such as ema.pt/w, all that --container changes.
_CONTAINER = re.compile(r"\bpytorch_(?=model\.[^/]*/)|\.(safetensors|bin|pth?|ckpt|npz)(?=[^/]*/)")


class Located(NamedTuple):
    tensor: Tensor
    shard: Checkpoint  # the file that it is read from


Side = dict[str, Located]


def name_sides(a: Model, b: Model, shifts: Mapping[str, Sequence[Shift]]) -> tuple[Side, Side]:
    """List the tensors of each source, under the same name where they pair. A's take `shifts`."""
    left = {
        tensor.name: Located(tensor, shard)
        for shard in a.shards
        for tensor in shift_tensors(shard.tensors, shifts)
        if not tensor.marker
    }
    right = {t.name: Located(t, shard) for shard in b.shards for t in shard.tensors if not t.marker}
    if a.folder and b.folder:
        right = _pair_by(left, right, _names_by_file(a), _names_by_file(b))
    right = _rename_like(left, right, a.shards + b.shards)
    _add_tied_names(left, right)
    _add_tied_names(right, left)
    return left, right


def read_matching_trees(a: Model, b: Model) -> None:
    """Read PyTorch files of one structure whole. Of others, only the weights are compared."""
    trees = [[shard for shard in m.shards if shard.container.holds_trees] for m in (a, b)]
    beside = [{item.name for shard in shards for item in shard.unread} for shards in trees]
    lone = all(m.shards[0].path == m.path for m in (a, b))
    if all(trees) and (lone or beside[0] & beside[1]):
        for flat in (False, True):
            read_weights(a, flat=flat)
            read_weights(b, flat=flat)
            if {tensor.name for tensor in a.tensors} & {tensor.name for tensor in b.tensors}:
                return


def match_runtime_names(a: Model, b: Model) -> None:
    """Where one is a GGUF file and the other a model's folder, read the first as the second."""
    for file, source in ((a, b), (b, a)):
        if source.folder and file.shards[0].container.holds_model:
            from fpconv.llamacpp.tensors import read_hyperparameters, rename_unread, view_like

            (shard,), settings = file.shards, read_hyperparameters(source)
            viewed, rest = view_like(shard.tensors, source.tensors, settings)
            shard.tensors = viewed + rest
            shard.unread = rename_unread(shard.unread, source.tensors, settings)


def _names_by_file(model: Model) -> dict[str, str]:
    """Spell each tensor of a folder by its file and its name there, whatever the container is."""
    return {
        tensor.name: _CONTAINER.sub("", f"{weights.name}/")
        + tensor.name.removeprefix(weights.prefix)
        for weights in model.sets
        if not weights.shards[0].container.one_array
        for tensor in weights.tensors
    }


def _pair_by(left: Side, right: Side, ours: dict[str, str], theirs: dict[str, str]) -> Side:
    """Give B's unpaired tensors A's names, where the other spellings of the two are the same."""
    unpaired = {ours[name]: name for name in left if name in ours and name not in right}
    return {
        name if name in left else unpaired.pop(theirs.get(name, ""), name): located
        for name, located in right.items()
    }


def _rename_like(left: Side, right: Side, shards: list[Checkpoint]) -> Side:
    """Give B's tensors A's names, where the two spell them differently but clearly mean one."""
    if left.keys() & right.keys():
        bare = {name: _CONTAINER.sub("", name) for name in (*left, *right)}
        return _pair_by(left, right, bare, bare)
    if len(left) == len(right) == 1 and any(map(_is_nameless, shards)):
        return dict(zip(left, right.values(), strict=True))
    # A file's tensors lack the subfolder that they have in their folder.
    names = {tensor.local_name: name for name, (tensor, _) in left.items()}
    renamed = {
        names.get(located.tensor.local_name, name): located for name, located in right.items()
    }
    return renamed if (len(names), len(renamed)) == (len(left), len(right)) else right


def _is_nameless(shard: Checkpoint) -> bool:
    by_stem = [tensor.name for tensor in shard.tensors] == [shard.path.stem]
    return by_stem or shard.container.one_array


def _add_tied_names(side: Side, other: Side) -> None:
    """Add each second name of a tensor that this side writes only under its first."""
    for name, (tensor, _) in other.items():
        if name not in side and tensor.tied_to and tensor.tied_to.name in side:
            side[name] = side[tensor.tied_to.name]
