"""What configs and metadata should say once scaled weights are decoded.

`decoded` and `kept` are the local names of a model's scaled weights, by what the cast does to them.
"""

import copy
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fpconv.core.errors import UsageError
from fpconv.quant.config import CONFIG_KEYS, MISTRAL_FILE, MODELOPT_FILE, architecture_of
from fpconv.quant.llama4 import splits_experts
from fpconv.quant.modelopt import HEADER_KEY, header_config
from fpconv.quant.notes import COMFY_METADATA, TORCHAO_NAMES, TORCHAO_PLAIN, endings, torchao_names
from fpconv.quant.select_layers import EXPERT
from fpconv.storage.jsonfile import objects_in

CONFIG_FILES = ("config.json", MODELOPT_FILE, MISTRAL_FILE)

# Loaders make one module of a layer's experts, and one of the pieces of an embedding.
_FUSED = re.compile(r"(?:^|.*?\.)experts(?=\.)|.*(?=\.shard_\d+\.weight$)")
# transformers prefers the first of these, and vLLM the second.
_EXEMPTIONS = ("modules_to_not_convert", "ignored_layers")


def config_after(
    file_name: str, document: dict[str, Any], decoded: Sequence[str], kept: Sequence[str]
) -> dict[str, Any] | None:
    """A copy of one of CONFIG_FILES to suit the output, or None if the file is to be dropped.

    Raises UsageError if no config can describe that mixture of decoded and kept weights.
    """
    document = copy.deepcopy(document)
    if not decoded:
        return document
    if file_name == MODELOPT_FILE:
        if not kept:
            return None
        _exempt(document.get("quantization", document), decoded, kept, "exclude_modules")
        return document
    if kept and _experts_load_only_scaled(document, decoded):
        raise UsageError(
            f"{kept[0]} would stay quantised, and then the decoded experts would not load; "
            "add --keep '*.experts.*', or keep no scaled weight"
        )
    keys = (*CONFIG_KEYS, "quantization") if file_name == MISTRAL_FILE else CONFIG_KEYS
    for node in objects_in(document):
        for key in keys:
            if not kept:
                node.pop(key, None)
            elif node.get(key) and file_name == MISTRAL_FILE:
                raise UsageError(
                    f"{kept[0]} would stay quantised and {decoded[0]} would not, "
                    f"which {MISTRAL_FILE} cannot say; keep all the scaled weights or none"
                )
            elif isinstance(node.get(key), dict):
                _exempt(node[key], decoded, kept)
    return document


def _experts_load_only_scaled(document: dict[str, Any], decoded: Sequence[str]) -> bool:
    """transformers takes no notice of `ignore` for these, while the settings stay."""
    for node in objects_in(document):
        method = node.get("quant_method")
        if splits_experts(method, architecture_of(document)):
            return any(".experts." in name for name in decoded)
        if method == "compressed-tensors" and any(map(EXPERT.match, decoded)):
            return _packs_experts(list((node.get("config_groups") or {}).values()))
    return False


def _packs_experts(groups: Sequence[dict[str, Any]]) -> bool:
    """Whether the group that transformers takes for the experts' is other than fp8."""

    def rank(group: dict[str, Any]) -> int:
        targets = [str(target) for target in group.get("targets") or ()]
        patterns = [target for target in targets if target.startswith("re:")]
        return 2 if any("experts" in p for p in patterns) else int(patterns != targets)

    weights = max(groups, key=rank, default={}).get("weights")
    return bool(weights and (weights.get("type"), weights.get("num_bits")) != ("float", 8))


def runs_in_bfloat16_only(config: dict[str, Any]) -> bool:
    """compressed-tensors decodes MX and NVFP4 weights to bfloat16, whatever the model is."""
    return any(
        node.get("type") == "float" and node.get("strategy") in ("group", "tensor_group")
        for settings in objects_in(config)
        if settings.get("quant_method") == "compressed-tensors"
        for node in objects_in(settings)
    )


def _module(name: str) -> str:
    fused = _FUSED.match(name)
    return fused[0] if fused else name.removesuffix(".weight")


def _exempt(
    settings: dict[str, Any], decoded: Sequence[str], kept: Sequence[str], key: str = "ignore"
) -> None:
    """Add the decoded modules to the settings' list of those that are not quantised."""
    modules = dict.fromkeys(map(_module, decoded))
    if split := next((name for name in kept if _module(name) in modules), None):
        raise UsageError(
            f"{split} would stay quantised and the rest of {_module(split)} would not, "
            f"though they load as one; add --keep '{_module(split)}.*', or keep none of them"
        )
    if settings.get("quant_method", "modelopt") in ("compressed-tensors", "modelopt"):
        # These name each expert's layers, where the checkpoint has them.
        layers = [name.removesuffix(".weight") for name in decoded if name.endswith(".weight")]
        modules |= dict.fromkeys(layers)
        lists = {key: settings.get(key) or []}
        for module in modules:
            (settings.get("quantized_layers") or {}).pop(module, None)
    else:
        lists = {key: settings[key] for key in _EXEMPTIONS if settings.get(key) is not None}
        # With no list, transformers exempts the head by itself.
        lists = lists or {_EXEMPTIONS[0]: [] if "lm_head.weight" in kept else ["lm_head"]}
    for name, listed in lists.items():
        settings[name] = [*listed, *(module for module in modules if module not in listed)]


def metadata_after(
    metadata: dict[str, str], decoded: Iterable[str], kept: Iterable[str] = ()
) -> dict[str, str]:
    """A safetensors header's metadata, without what it says of the weights that were decoded."""
    decoded, kept, metadata = list(decoded), list(kept), dict(metadata)
    if not decoded:
        return metadata
    if COMFY_METADATA in metadata:
        settings = json.loads(metadata.pop(COMFY_METADATA))
        gone = {ending for name in decoded for ending in endings(name.removesuffix(".weight"))}
        gone -= {ending for name in kept for ending in endings(name.removesuffix(".weight"))}
        settings["layers"] = {k: v for k, v in dict(settings["layers"]).items() if k not in gone}
        if settings["layers"]:
            metadata[COMFY_METADATA] = json.dumps(settings)
    if config := header_config(metadata):
        del metadata[HEADER_KEY]
        if kept:
            _exempt(config, decoded, kept)
            metadata[HEADER_KEY] = json.dumps(config)
    if described := set(torchao_names(metadata)):
        if kept:
            plain = json.dumps(TORCHAO_PLAIN)
            return metadata | {name: plain for name in decoded if name in described}
        return {k: v for k, v in metadata.items() if k not in described and k != TORCHAO_NAMES}
    return metadata
