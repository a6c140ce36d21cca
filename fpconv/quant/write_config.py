"""What tells a loader which layers are scaled, and how."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fpconv.core.schemes import E8M0, FP8_BLOCK, PER_ROW, PER_TENSOR, Scheme
from fpconv.quant.select_layers import EXPERT, OUTSIDE_LAYERS, ROUTER, TOWER
from fpconv.storage.jsonfile import DTYPE_KEYS, objects_in

_HEAD = "lm_head"  # when it is tied, it is in the model but not in the files
_RENAMED_TO_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)$")


def comfy_note(scheme: Scheme) -> bytes:
    """The content of a layer's `comfy_quant` tensor."""
    return json.dumps({"format": scheme.element.name}).encode()


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    for node in objects_in(config):
        node |= {key: dtype for key in DTYPE_KEYS if key in node}
    if not config.keys() & DTYPE_KEYS:  # transformers would take the type of a tensor
        config |= dict.fromkeys(DTYPE_KEYS, dtype)


def with_head(scaled: Mapping[str, Scheme]) -> dict[str, Scheme]:
    """A scaled head also goes by the name that transformers gives it on loading."""
    head = next(filter(_RENAMED_TO_HEAD.match, scaled), None)
    return {**scaled, _HEAD: scaled[head]} if head else dict(scaled)


def deepseek_settings(scaled: Mapping[str, Scheme], dense: Sequence[str]) -> dict[str, Any]:
    """`scaled` and `dense` are names of modules."""
    # A layer's experts are one module to transformers.
    modules = (re.sub(r"(?<=\.experts)\.\d+\..*", "", name) for name in (_HEAD, *dense))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK.block),
        "modules_to_not_convert": [name for name in dict.fromkeys(modules) if name not in scaled],
    }


def compressed_tensors_settings(
    scaled: Mapping[str, Scheme], dense: Sequence[str], named: Sequence[str]
) -> dict[str, Any]:
    """`named` are those of `scaled` that may not be Linear, and so must be targeted by name."""
    groups: dict[str, Any] = {}
    # The first group takes every Linear that no other names. transformers gives its scheme to all
    # experts, unless another group's targets hold the word "experts".
    for scheme, own in in_groups(scaled).items():
        targets = [] if groups else ["Linear"]
        listed = own if groups else [name for name in named if scaled[name] == scheme]
        others = [*dense, *(name for name in scaled if scaled[name] != scheme)]
        patterns = _patterns(listed, others)
        groups[f"group_{len(groups)}"] = {
            "targets": [*targets, *(p.replace("experts", "expert[s]") for p in patterns)],
            "format": _format(scheme),
            "weights": _weights(scheme),
        }
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": _ignored(dense, list(scaled)),
    }


def in_groups(scaled: Mapping[str, Scheme]) -> dict[Scheme, list[str]]:
    """The modules of each scheme, in the order of the config's groups."""
    by_scheme: dict[Scheme, list[str]] = {}
    for module, scheme in scaled.items():
        by_scheme.setdefault(scheme, []).append(module)
    return dict(sorted(by_scheme.items(), key=lambda item: _rank(item[1])))


def _rank(modules: Sequence[str]) -> tuple[bool, int]:
    return not any(map(EXPERT.match, modules)), -len(modules)


def _format(scheme: Scheme) -> str:
    if scheme.scale.bits > 8:
        return "float-quantized"
    return f"{scheme.name}{'-pack' if scheme.per_byte > 1 else ''}-quantized"


def _weights(scheme: Scheme) -> dict[str, Any]:
    common = {"num_bits": scheme.element.bits, "type": "float", "symmetric": True, "dynamic": False}
    if strategy := {PER_TENSOR: "tensor", PER_ROW: "channel"}.get(scheme.block):
        return common | {"strategy": strategy}
    if scheme.block[0] != 1:
        return common | {"strategy": "block", "block_structure": list(scheme.block)}
    return common | {
        "strategy": "tensor_group" if scheme.has_global_scale else "group",
        "group_size": scheme.block[1],
        "scale_dtype": f"torch.{'uint8' if scheme.scale == E8M0 else scheme.scale.name}",
    }


def _ignored(dense: Sequence[str], scaled: Sequence[str]) -> list[str]:
    """Whole regions where that is right, as a loader may add heads and rename the rest."""
    regions = [
        pattern
        for pattern in (OUTSIDE_LAYERS, TOWER, ROUTER)
        if any(re.match(pattern, name) for name in (_HEAD, *dense))
        and not any(re.match(pattern, name) for name in scaled)
    ]
    rest = [name for name in dense if not any(re.match(pattern, name) for pattern in regions)]
    head = [] if _HEAD in scaled else [_HEAD]
    return [*head, *(f"re:({pattern}).*" for pattern in regions), *_patterns(rest, scaled)]


def _patterns(modules: Sequence[str], others: Sequence[str]) -> list[str]:
    """For each module, the shortest ending of its name that none of `others` has.

    Loaders add, drop and rename the first parts of a name.
    """
    taken = {ending for name in others for ending in _endings(name)} if modules else set()
    shortest = (
        next((f"(.*\\.)?{end}" for end in _endings(name) if end not in taken), re.escape(name))
        for name in modules
    )
    return [f"re:{pattern}$" for pattern in dict.fromkeys(shortest)]


def _endings(module: str) -> Iterator[str]:
    """As regular expressions, shortest first: with any numbers, and then with the module's own."""
    parts = [re.escape(part) for part in module.split(".")]
    for spelled in ([r"\d+" if part.isdigit() else part for part in parts], parts):
        for first in reversed(range(len(parts))):
            if not parts[first].isdigit():
                yield r"\.".join(spelled[first:])
