"""What a model's configuration says of its quantisation, and removing that afterwards."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpconv.errors import InputError
from fpconv.models.jsonfile import objects_in, read_json_object
from fpconv.models.scaled.layouts import PER_ROW, PER_TENSOR, Block

CONFIG_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
COMFY_METADATA = "_quantization_metadata"

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "FP8_PER_CHANNEL_PER_TOKEN")


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    blocks: tuple[Block, ...] = ()  # those that its fp8 weights may have; empty if it does not say


def not_ours(where: object, scheme: str) -> InputError:
    return InputError(
        f"{where}: it is quantised with {scheme}, which fpconv does not decode; "
        "dequantise it with its own library, or use the original weights"
    )


def read_scheme(folder: Path) -> Scheme:
    for path, config in _configs(folder):
        try:
            return _scheme(path, config)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise InputError(
                f"{path}: its quantisation settings are malformed; restore the file"
            ) from error
    return Scheme()


def _configs(folder: Path) -> Iterator[tuple[Path, Any]]:
    if (path := folder / "config.json").is_file():
        for node in objects_in(read_json_object(path)):
            yield from ((path, node[key]) for key in CONFIG_KEYS if node.get(key))
    if (path := folder / MODELOPT_FILE).is_file():
        yield path, {"quant_method": "modelopt", **read_json_object(path)}


def _scheme(path: Path, config: dict[str, Any]) -> Scheme:
    config = config | config.get("quantization", {})
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    if method not in _METHODS:
        by_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        raise not_ours(path, method or ("bitsandbytes" if by_bitsandbytes else "an unnamed scheme"))
    if method == "modelopt" and config.get("quant_algo", "FP8") not in _MODELOPT_ALGORITHMS:
        raise not_ours(path, f"modelopt's {config['quant_algo']}")
    if method == "fp8" and "weight_block_size" in config:
        size = config["weight_block_size"]
        return Scheme(method, (_block(size) if size else PER_TENSOR,))
    if method == "compressed-tensors":
        return Scheme(method, tuple(_compressed_blocks(path, config)))
    return Scheme(method)


def _compressed_blocks(path: Path, config: dict[str, Any]) -> Iterator[Block]:
    if config.get("transform_config"):
        raise not_ours(path, "compressed-tensors' transforms")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise not_ours(path, f"compressed-tensors' {sparsity}")
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind != "float" or bits not in (4, 8):
            raise not_ours(path, f"compressed-tensors' {kind}{bits}")
        if weights.get("block_structure"):
            yield _block(weights["block_structure"])
        elif (weights.get("group_size") or 0) > 0:
            yield _block((1, weights["group_size"]))
        else:
            yield from {"tensor": [PER_TENSOR], "channel": [PER_ROW]}.get(
                weights.get("strategy"), [PER_TENSOR, PER_ROW]
            )


def _block(size: Any) -> Block:
    rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
    if min(rows, columns) < 1:
        raise ValueError(size)
    return rows, columns


def comfy_formats(path: Path, metadata: dict[str, str]) -> dict[str, str]:
    """The format of each layer, by ComfyUI's metadata."""
    if COMFY_METADATA not in metadata:
        return {}
    try:
        layers = json.loads(metadata[COMFY_METADATA])["layers"]
        return {
            layer: str(entry if isinstance(entry, str) else entry["format"])
            for layer, entry in layers.items()
        }
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: its {COMFY_METADATA} is malformed; download it again") from error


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
