"""Mixtures of experts, of which a sample reaches only some."""

import re
from collections.abc import Collection, Mapping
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
        """An operator's result, changed if it is a router's choice and this pass steers."""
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
    """For each unused weight, the used ones that differ from it only in their last number.

    They are the same weight of other experts, so it must shift as they do.
    """

    def role(name: str) -> tuple[object, ...]:
        return re.sub(r"(^|[._])\d+(?=(\.\D\w*)*$)", r"\1#", name), weights[name].shape

    by_role: dict[tuple[object, ...], list[str]] = {}
    for name in used:
        by_role.setdefault(role(name), []).append(name)
    return {name: by_role.get(role(name), []) for name in weights if name not in used}
