"""Choosing within a training checkpoint: the model's weights, --key and --drop."""

import re
from collections.abc import Callable, Iterable, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from fpconv.containers.torch.pickles import DICT, Node, is_dict
from fpconv.containers.torch.tree import Branch, Edge, Keys, Location, Tree, is_module
from fpconv.core.errors import UsageError, shell_words, some_of

WHOLE_TREE = "."

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "params")
_WRAPPER = re.compile(r"((module|_orig_mod)\.)+")
# What DataParallel, torch.compile, activation checkpointing and FSDP put into names.
ANY_WRAPPER = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_TRAINER_STATE = re.compile(
    r"(?i)(\w+_)?(optim(i[sz]er)?s?|(lr_)?schedulers?|(grad_)?scaler|rng)(_\w+|\d)?|opt(_\w|_state)?"
    r"|callbacks|loops|dataloader|train(er)?_state|random_states?"
    r"|(global_)?step|epoch|iter(ation)?|(best_|val_|train_)?(loss|acc|score)"
)


class WeightKeys(NamedTuple):
    """Where in a tree the model's weights are."""

    keys: Keys = ()
    without: frozenset[str] = frozenset()  # a trainer's subtrees that lie right beside them
    rivals: Keys = ()  # if they are several subtrees, of which none is plainly the model

    def hold(self, keys: Keys) -> bool:
        depth = len(self.keys)
        return keys[:depth] == self.keys and self.without.isdisjoint(keys[depth : depth + 1])


def find_weights(branch: Branch | None) -> WeightKeys:
    """Go down through dicts for as long as one entry is plainly the model.

    The top may also be a tuple, a list or any other object.
    """
    keys: Keys = ()
    while branch and not (branch.leaf or is_module(branch.value)):
        if keys and not _is_table(branch):
            break
        entries: dict[str, Branch] = dict(_entries(branch))
        subtrees = [key for key, below in entries.items() if not below.leaf]
        candidates = [key for key in entries if not _TRAINER_STATE.fullmatch(key[:200])]
        usual = [key for key in _WEIGHT_KEYS if key in subtrees]
        # Further down, `net` may be one part of a model, but `state_dict` never is.
        if usual and (not keys or "state" in usual[0]):
            chosen = usual[0]
        elif len(candidates) == 1 and _is_table(entries[candidates[0]]):
            chosen = candidates[0]
        else:
            without = frozenset(subtrees).difference(candidates) if candidates else frozenset()
            are_tables = all(_is_table(entries[key]) for key in candidates)
            return WeightKeys(keys, without, tuple(candidates) if are_tables else ())
        keys, branch = (*keys, chosen), entries[chosen]
    return WeightKeys(keys)


def _is_table(branch: Branch) -> bool:
    value = branch.value
    if branch.leaf or not isinstance(value, Node):
        return False
    return bool(value.pairs) or is_module(value) or any(map(is_dict, value.args))


def _entries(branch: Branch) -> Iterator[tuple[str, Branch]]:
    for key, below, _, _ in branch.edges:
        if key is None:
            yield from _entries(below)
        else:
            yield key, below


def subtree(tree: Tree, root: Any, key: str, where: object) -> Any:
    """Find what --key names. A key of the file's own may hold dots, and `key` may end at one."""
    value, rest = root, key
    while rest:
        children = dict(_children(tree, value))
        matching = [name for name in children if f"{rest}.".startswith(f"{name}.")]
        if not matching:
            start = f"{rest}."
            if pairs := [(n[len(start) :], v) for n, v in children.items() if n.startswith(start)]:
                return Node(DICT, pairs=pairs)
            above = key.removesuffix(rest)
            names = (above + n.partition(".")[0] for n, v in children.items() if tree.branch(v))
            raise UsageError(
                f"{where}: it has no subtree {key!r}; "
                f"give --key one of: {some_of(dict.fromkeys(names), 8) or 'none'}"
            )
        name = max(matching, key=len)
        value, rest = children[name], rest[len(name) + 1 :]
    return value


def _children(tree: Tree, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, child, _, _ in tree.edges(value):
        if key is not None:
            yield key, child
        elif not depth:
            yield from _children(tree, child, 1)


def drop(tree: Tree, root: Any, drops: Callable[..., bool]) -> list[str]:
    """Prune what --drop names, with or without the weights' wrapper, and return the names."""
    names: list[str] = []
    places: list[Location] = []
    seen: set[int] = set()

    def visit(edges: Iterable[Edge], keys: Keys, wrapper: Keys) -> None:
        for key, value, _, place in edges:
            path = keys if key is None else (*keys, key)
            local = path[len(wrapper) :] if path[: len(wrapper)] == wrapper else path
            if place and drops(".".join(path), ".".join(local or path)):
                names.append(".".join(path))
                places.append(place)
            elif isinstance(value, Branch):
                visit((*value.edges, *value.others), path, wrapper)
            elif id(value) not in seen and not tree.branch(value):
                seen.add(id(value))
                visit(tree.edges(value), path, wrapper)

    wrappers: set[Keys] = set()
    # Once `model` is gone, the weights may be those under `ema`.
    while (wrapper := find_weights(branch := tree.branch(root)).keys) not in wrappers:
        wrappers.add(wrapper)
        visit([Edge(None, branch or root)], (), wrapper)
        tree.prune(places)
    return names


def wrapper_warning(above: Keys, names: list[str]) -> list[str]:
    """Warn of a prefix such as `module.`, which is kept. `above` leads to the weights."""
    names = [name for name in names if name != "n_averaged"]  # AveragedModel's own counter
    if not (wrapper := _WRAPPER.match(commonprefix(names))):  # noqa: RUF071 (they are not paths)
        return []
    key = shell_words(".".join((*above, wrapper[0][:-1])))
    return [
        f"the names start with '{wrapper[0]}', which DataParallel, AveragedModel or torch.compile "
        f"adds; for the plain model's names, give --key {key}"
    ]


def left_out_warning(
    chosen: str, read: Iterable[Keys], tensors: list[Keys], others: list[Keys]
) -> list[str]:
    """Warn of what was left out, each by its largest branch of which nothing was read."""
    if not (tensors or others):
        return []
    in_use = {keys[:depth] for keys in read for depth in range(1, len(keys))}

    def shorten(keys: Keys) -> str:
        depth = next((n for n in range(1, len(keys)) if keys[:n] not in in_use), len(keys))
        return ".".join(keys[:depth])

    branches = dict.fromkeys(map(shorten, tensors))
    names = branches | dict.fromkeys(map(shorten, others))
    what = f"the tensors under {chosen}" if chosen else "the weights" if branches else "tensors"
    way_out = "; --key picks another subtree, and --key . takes all" if branches else ""
    return [f"only {what} were read, leaving out {some_of(names, 12)}{way_out}"]
