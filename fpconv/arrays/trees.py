"""Dicts, lists and tuples that hold arrays and tensors."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from fpconv.core.errors import UsageError

MAX_DEPTH = 100
NUMPY_TYPES = (np.ndarray, np.generic)


def is_array(x: Any) -> bool:
    """Say whether `x` is a NumPy array or scalar, or a tensor."""
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return isinstance(x, NUMPY_TYPES) or (torch is not None and isinstance(x, torch.Tensor))


def is_scaled(x: Any) -> bool:
    """Say whether `x` is a `ScaledArray`, which is cast as the values that it decodes to."""
    return getattr(type(x), "is_scaled", False) is True


@cache
def tensors() -> Any:
    """Import our torch support. An import statement would slow each small cast by a fifth."""
    return import_module("fpconv.arrays.tensors")


def identity(leaf: Any) -> object:
    """Return a key that is equal for tied arrays, for as long as they are alive."""
    return id(leaf) if isinstance(leaf, NUMPY_TYPES) else tensors().view_key(leaf)


def map_tree(node: Any, change: Callable[[Any, str], Any], path: tuple[object, ...] = ()) -> Any:
    """Copy a tree, keeping its types, with each array replaced by `change(array, dotted name)`."""
    if is_array(node):
        return change(node, ".".join(map(str, path)))
    if is_scaled(node):
        return map_tree(np.asarray(node), change, path)
    if not isinstance(node, Mapping | list | tuple):
        return node
    if len(path) >= MAX_DEPTH:
        raise UsageError(f"the data is nested over {MAX_DEPTH} deep, or holds itself; flatten it")
    if isinstance(node, list | tuple):
        values = [map_tree(value, change, (*path, index)) for index, value in enumerate(node)]
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    items = {key: map_tree(value, change, (*path, key)) for key, value in node.items()}
    if not isinstance(node, MutableMapping):
        return items
    # A copy keeps attributes, such as a state_dict's _metadata.
    twin = copy.copy(node) if isinstance(node, dict) else _detached_copy(node)
    for key, value in items.items():
        twin[key] = value
    return twin


def _detached_copy(mapping: MutableMapping[Any, Any]) -> Any:
    """Copy a mapping but share its values. A shallow copy could share its inner dict too."""
    return copy.deepcopy(mapping, {id(value): value for value in mapping.values()})
