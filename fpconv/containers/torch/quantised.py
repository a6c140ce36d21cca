"""The float tensors of torch's own quantised layers, which load and run in float32 only."""

import re
from collections.abc import Sequence

from fpconv.containers.torch.leaves import Leaf
from fpconv.containers.torch.tree import Found, Keys, Role

_PACKED = re.compile(r"(?:^|\.)(?:_packed_params|_all_weight_values)(?:\.|$)")


def fixed_by_quantisation(found: Sequence[Found]) -> dict[Keys, str]:
    """The reason, by the tensor's keys."""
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
