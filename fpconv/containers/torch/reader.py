"""A loaded PyTorch file as a Checkpoint."""

from pathlib import Path
from typing import NamedTuple

import torch

from fpconv.arrays.strided import read_range
from fpconv.arrays.tensors import sparse_indices, stored_values, type_name, view_key, words_of
from fpconv.containers.base import Checkpoint, DType, Read, ReadOptions, Tensor
from fpconv.containers.torch.loader import load
from fpconv.containers.torch.tree import Keys, Tree
from fpconv.errors import InputError, some_of
from fpconv.formats import BY_NAME

WHOLE_TREE = "."
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))  # not worth listing as left out


class Origin(NamedTuple):
    tree: Tree
    natives: dict[Tensor, torch.Tensor]


def read(path: Path, options: ReadOptions) -> Checkpoint:
    tree = Tree(path, *load(path))
    warnings = []
    if options.key not in (None, WHOLE_TREE):
        chosen = Tree(path, tree.subtree(str(options.key)), tree.recipes)
        warnings += _left_out(tree, str(options.key))
        tree = chosen
    if not tree.tensors and (options.key or (options.flat and tree.root)):
        held = f", only objects of {some_of(sorted(tree.foreign))}" if tree.foreign else ""
        raise InputError(
            f"{path}: {options.key or 'it'} holds no torch tensors{held}; check the file and --key"
        )
    weights = () if options.key == WHOLE_TREE else tree.weights()
    if options.flat:
        warnings += _left_out(tree, ".".join(weights))

    natives: dict[Tensor, torch.Tensor] = {}
    first_names: dict[object, Tensor] = {}
    taken: set[str] = set()
    for keys, native in tree.tensors:
        inside = keys[: len(weights)] == weights
        if options.flat and not inside:
            continue
        local = ".".join(keys[len(weights) :] if inside else keys) or options.key or path.stem
        name = local if options.flat or not keys else ".".join(keys)
        while name in taken:  # {"a.b": ..., "a": {"b": ...}}
            name = local = f"{name}~"
            warnings.append(f"two tensors have one dotted name, so the second is called {name}")
        taken.add(name)
        tensor = _describe(name, native)
        tensor.local_name = local
        if (first := first_names.setdefault(view_key(native), tensor)) is not tensor:
            tensor.tied_to = first
        natives[tensor] = native
    origin = None if options.flat else Origin(tree, natives)
    return Checkpoint(path, "torch", list(natives), {"format": "pt"}, warnings, origin=origin)


def _left_out(tree: Tree, chosen: str) -> list[str]:
    """What does not make it into a flat list of the tensors under `chosen`."""
    prefix = f"{chosen}." if chosen else ""
    depth = prefix.count(".")

    def outside(keys: Keys) -> bool:
        return not f"{'.'.join(keys)}.".startswith(prefix)

    branches = [keys[:depth] for keys, _ in tree.tensors if outside(keys)]
    values = [
        keys[:depth] if outside(keys) else keys
        for keys in tree.others
        if keys and keys[-1] not in _MODULE_BOOKKEEPING
    ]
    names = dict.fromkeys(".".join(keys) for keys in (*branches, *values))
    if not names:
        return []
    read = f"only the tensors under {chosen} were read" if chosen else "only tensors were read"
    way_out = "; --key picks another subtree, and --key . takes all" if branches else ""
    return [f"{read}, leaving out {some_of(names, 12)}{way_out}"]


def _describe(name: str, native: torch.Tensor) -> Tensor:
    kind = type_name(native.dtype)
    if native.is_meta or native.is_quantized or native.is_nested:
        layout = "meta" if native.is_meta else "nested" if native.is_nested else "quantised"
        shape = () if native.is_nested else tuple(native.shape)
        return Tensor(name, shape, DType(kind, 8), lambda start, buffer: buffer, 0, layout)
    dtype = DType.of(BY_NAME[kind]) if kind in BY_NAME else DType(kind, 8 * native.itemsize)
    values = stored_values(native)
    tensor = Tensor(name, tuple(native.shape), dtype, _reader(values), values.numel())
    if native.layout != torch.strided:
        tensor.layout = str(native.layout).removeprefix("torch.")
        tensor.positions = tuple(_describe(name, index) for index in sparse_indices(native))
    return tensor


def _reader(values: torch.Tensor) -> Read:
    words = words_of(values)
    return lambda start, buffer: read_range(words, start, buffer)
