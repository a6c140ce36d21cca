"""Finding the tensors in a nested checkpoint, and the subtree that holds the weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fpconv.containers.torch.stand_ins import ForeignClass, Recipes
from fpconv.errors import InputError, UsageError, some_of

MAX_DEPTH = 100
MAX_TENSORS = 1_000_000

Keys = tuple[str, ...]
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "params")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # a state_dict's names skip these


class Tree:
    def __init__(self, path: Path, root: Any, recipes: Recipes) -> None:
        self.path, self.root, self.recipes = path, root, recipes
        self.tensors: list[tuple[Keys, torch.Tensor]] = []
        self.others: list[Keys] = []  # the largest branches that hold no tensor
        self.foreign = {str(recipe.foreign.named) for recipe in recipes.values()}
        self._walk(root, (), 0, set())

    def children(self, node: Any) -> Iterator[tuple[Keys, Any]]:
        if isinstance(node, dict):
            for key, child in node.items():
                yield () if key in _MODULE_TABLES else (self._spelled(key),), child
        elif isinstance(node, list | tuple | set):
            yield from (((str(index),), child) for index, child in enumerate(node))
        if recipe := self.recipes.get(id(node)):
            yield from (((), part) for part in (recipe.args, *recipe.states))

    def _spelled(self, key: Any) -> str:
        recipe = self.recipes.get(id(key))
        return recipe.foreign.named.name if recipe else str(key)

    def _walk(self, node: Any, keys: Keys, depth: int, closed: set[int]) -> None:
        """`closed` holds the nodes above this one, and those known to hold no tensor."""
        if isinstance(node, torch.Tensor):
            self.tensors.append((keys, node))
            return
        if depth > MAX_DEPTH or len(self.tensors) > MAX_TENSORS:
            raise InputError(
                f"{self.path}: it is past the limits of {MAX_DEPTH} levels of nesting and "
                f"{MAX_TENSORS:,} tensors; save a plain state_dict"
            )
        if isinstance(node, ForeignClass):
            self.foreign.add(str(node.named))
        tensors_before, others_before = len(self.tensors), len(self.others)
        if id(node) not in closed and not isinstance(node, str | int | float):
            closed.add(id(node))
            for key, child in self.children(node):
                self._walk(child, keys + key, depth + 1, closed)
        if len(self.tensors) > tensors_before:
            closed.discard(id(node))
        else:
            self.others[others_before:] = [keys]

    def weights(self) -> Keys:
        """Where a training checkpoint keeps the model. The root, for anything else."""
        if isinstance(self.root, dict):
            branches = {keys[0] for keys, _ in self.tensors if len(keys) > 1}
            for key in _WEIGHT_KEYS:
                if key in branches:
                    return (key,)
        return ()

    def subtree(self, key: str) -> Any:
        node, rest = self.root, key
        while rest:
            branches = dict(self._named_children(node))
            matching = [name for name in branches if f"{rest}.".startswith(f"{name}.")]
            if not matching:
                raise UsageError(
                    f"{self.path}: it has no subtree {key!r}; "
                    f"give --key one of: {some_of(branches, 8) or 'none'}"
                )
            name = max(matching, key=len)
            node, rest = branches[name], rest[len(name) + 1 :]
        return node

    def _named_children(self, node: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
        for keys, child in self.children(node):
            if keys:
                yield keys[0], child
            elif depth < 2:  # an object's state, then a module's tables
                yield from self._named_children(child, depth + 1)
