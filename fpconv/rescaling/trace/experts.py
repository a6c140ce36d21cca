"""Mixtures of experts, of which a sample reaches only some."""

from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from string import digits
from typing import Any

from torch import Tensor, nn

from fpconv.shifts.constraints import Site

MAX_PASSES = 8
_CHOICES = ("topk", "argmax", "max")


class Routing:
    """Sees which experts each router chose, and in later passes sends tokens to the others."""

    def __init__(self, module: nn.Module) -> None:
        lists = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
        self._counts = {len(part) for part in module.modules() if isinstance(part, lists)}
        self._counts |= {len(weight) for weight in module.parameters() if weight.ndim == 3}
        self._unreached: dict[tuple[Site, int], set[int]] = {}
        self.is_steering = False

    @property
    def is_complete(self) -> bool:
        return not any(self._unreached.values())

    def steer(self, site: Site, args: dict[str, Any], result: Any) -> Any:
        """Return an operator's result, changed if it is a router's choice and this pass steers."""
        if site.operator not in _CHOICES or args.get("dim") is None:
            return result
        scores, chosen = args["self"], result if isinstance(result, Tensor) else result[1]
        is_last = args["dim"] in (-1, scores.ndim - 1) and scores.ndim > 0
        if not (is_last and scores.is_floating_point() and scores.shape[-1] in self._counts):
            return result
        count = scores.shape[-1]
        unreached = self._unreached.setdefault((site, count), set(range(count)))
        if self.is_steering and chosen.is_contiguous():
            rows = chosen.view(-1, args.get("k", 1))
            waiting = sorted(unreached.difference(rows.flatten().tolist()))[: len(rows)]
            if waiting:  # each takes the place of a token's last choice
                rows[-len(waiting) :, -1] = rows.new_tensor(waiting)
        unreached.difference_update(chosen.flatten().tolist())
        return result


def counterparts(weights: Mapping[str, Tensor], used: Collection[str]) -> dict[str, list[str]]:
    """Find, for each unused weight, the same weight of other experts: it must shift as they do.

    Its expert is the largest module around it that went unused, if that one has a number.
    """
    reached = {path for name in used for path in _paths(name)}
    by_role: dict[tuple[object, ...], list[str]] = {}

    def role(name: str, expert: str) -> tuple[object, ...]:
        return expert.rstrip(digits), name.removeprefix(expert), weights[name].shape

    for name in used:
        for path in _paths(name):
            if path[-1] in digits:
                by_role.setdefault(role(name, path), []).append(name)
    unused = (name for name in weights if name not in used)
    experts = {name: next(p for p in _paths(name) if p not in reached) for name in unused}
    return {name: by_role.get(role(name, expert), []) for name, expert in experts.items()}


def _paths(name: str) -> Iterator[str]:
    """List a, a.b and a.b.c for a.b.c."""
    return accumulate(name.split("."), "{}.{}".format)
