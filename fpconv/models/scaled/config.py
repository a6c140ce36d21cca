"""What a model's configuration says of its quantisation."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpconv.errors import InputError
from fpconv.models.jsonfile import objects_in, read_json_object
from fpconv.models.scaled.schemes import PER_ROW, PER_TENSOR, Block

CONFIG_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
COMFY_METADATA = "_quantization_metadata"

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")
_MODELOPT_ALGORITHMS = ("FP8", "NVFP4", "FP8_PER_CHANNEL_PER_TOKEN")


@dataclass(frozen=True)
class Settings:
    method: str | None = None
    blocks: tuple[Block, ...] = ()  # those that its fp8 weights may have; empty if it does not say


def not_ours(where: object, scheme: str) -> InputError:
    return InputError(
        f"{where}: it is quantised with {scheme}, which fpconv does not decode; "
        "dequantise it with its own library, or use the original weights"
    )


def read_settings(folder: Path) -> Settings:
    for path, config in _configs(folder):
        try:
            return _settings(path, config)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise InputError(
                f"{path}: its quantisation settings are malformed; restore the file"
            ) from error
    return Settings()


def _configs(folder: Path) -> Iterator[tuple[Path, Any]]:
    if (path := folder / "config.json").is_file():
        for node in objects_in(read_json_object(path)):
            yield from ((path, node[key]) for key in CONFIG_KEYS if node.get(key))
    if (path := folder / MODELOPT_FILE).is_file():
        yield path, {"quant_method": "modelopt", **read_json_object(path)}


def _settings(path: Path, config: dict[str, Any]) -> Settings:
    config = config | config.get("quantization", {})
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    if method not in _METHODS:
        by_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        raise not_ours(path, method or ("bitsandbytes" if by_bitsandbytes else "an unnamed scheme"))
    if method == "modelopt" and config.get("quant_algo", "FP8") not in _MODELOPT_ALGORITHMS:
        raise not_ours(path, f"modelopt's {config['quant_algo']}")
    if method == "fp8" and "weight_block_size" in config:
        size = config["weight_block_size"]
        return Settings(method, (_block(size) if size else PER_TENSOR,))
    if method == "compressed-tensors":
        return Settings(method, tuple(_compressed_blocks(path, config)))
    return Settings(method)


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
