"""What configs and metadata should say once scaled weights are decoded."""

import copy
import json
from collections.abc import Iterable, Sequence
from typing import Any

from fpconv.models.jsonfile import objects_in
from fpconv.models.scaled.config import COMFY_METADATA, CONFIG_KEYS, MODELOPT_FILE

CONFIG_FILES = ("config.json", MODELOPT_FILE, "params.json")


def config_after(
    file_name: str, document: dict[str, Any], decoded: Sequence[str], kept: Sequence[str]
) -> dict[str, Any] | None:
    """A copy of one of CONFIG_FILES to suit the output, or None if the file is to be dropped.

    `decoded` and `kept` are the local names of the scaled weights that lie beside the file.
    """
    document = copy.deepcopy(document)
    if not decoded:
        return document
    if file_name != MODELOPT_FILE:
        update_config(document, list(decoded), bool(kept))
    elif not kept:
        return None
    elif isinstance(settings := document.get("quantization"), dict):
        modules = [name.removesuffix(".weight") for name in decoded]
        settings["exclude_modules"] = [*(settings.get("exclude_modules") or ()), *modules]
    return document


def metadata_after(metadata: dict[str, str], decoded: Iterable[str]) -> dict[str, str]:
    """ComfyUI's metadata without the weights that were decoded."""
    gone = {name.removesuffix(".weight") for name in decoded}
    if COMFY_METADATA not in metadata or not gone:
        return metadata
    settings = json.loads(metadata[COMFY_METADATA])
    # Layers may be listed without the prefix that their tensors have.
    endings = {layer.split(".", n)[-1] for layer in gone for n in range(layer.count(".") + 1)}
    settings["layers"] = {k: v for k, v in settings["layers"].items() if k not in endings}
    rest = {key: value for key, value in metadata.items() if key != COMFY_METADATA}
    return rest | {COMFY_METADATA: json.dumps(settings)} if settings["layers"] else rest


def update_config(config: dict[str, Any], decoded: list[str], any_kept: bool) -> None:
    """Drop the quantisation settings or, if some weights still need them, exempt the others."""
    modules = [name.removesuffix(".weight") for name in decoded]
    for node in objects_in(config):
        for key in CONFIG_KEYS:
            if not any_kept:
                node.pop(key, None)
            elif settings := node.get(key):
                by_transformers = settings.get("quant_method") in ("fp8", "mxfp4")
                exempt = "modules_to_not_convert" if by_transformers else "ignore"
                # With no list, transformers exempts the head by itself.
                usual = ["lm_head"] if by_transformers else []
                settings[exempt] = [*(settings.get(exempt) or usual), *modules]
