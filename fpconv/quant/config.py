"""What a model's configuration says of its quantisation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fpconv.core.errors import InputError
from fpconv.core.schemes import FP8_BLOCK, MXFP8, PER_ROW, PER_TENSOR, Block
from fpconv.storage.jsonfile import objects_in, read_json_object

CONFIG_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
MISTRAL_FILE = "params.json"
WAN_VAE = "AutoencoderKLWan"
MALFORMED = (TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError)

_METHODS = ("fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "modelopt", "torchao")
_MODELOPT_FP4 = (
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
)
_COMPRESSED_FORMATS = (
    "dense",
    "mixed-precision",
    "naive-quantized",
    "float-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)


@dataclass
class Settings:
    method: str | None = None
    # The blocks that each kind of weight may have: "fp8", "fp4", "int4" or "int8".
    blocks: dict[str, list[Block]] = field(default_factory=dict)
    exponent_scales: bool = False  # MXFP8's scales are E8M0 codes even if stored as floats
    flat_convolutions: bool = False  # NVFP4 weights may be Conv3d's, stored as matrices
    architecture: str = ""  # diffusers' _class_name, or transformers' model_type

    def allow(self, kind: str, *blocks: Block) -> None:
        self.blocks[kind] = list(dict.fromkeys((*self.blocks.get(kind, ()), *blocks)))


def not_ours(where: object, scheme: str) -> InputError:
    return InputError(
        f"{where}: it is quantised with {scheme}, which fpconv does not decode; "
        "dequantise it with its own library, or use the original weights"
    )


def read_settings(folder: Path, *, mistral: bool) -> Settings:
    """`mistral`: the weights are in Mistral's own format, which may lie beside transformers'."""
    for path in (folder / name for name in (MISTRAL_FILE, "config.json", MODELOPT_FILE)):
        if path.is_file() and (mistral or path.name != MISTRAL_FILE):
            document = read_json_object(path)
            for config in _configs_in(path.name, document):
                settings = parse_settings(path, config)
                settings.architecture = architecture_of(document)
                settings.flat_convolutions |= settings.architecture == WAN_VAE
                return settings
    return Settings()


def architecture_of(config: dict[str, Any]) -> str:
    return str(config.get("_class_name") or config.get("model_type") or "")


def _configs_in(file_name: str, document: dict[str, Any]) -> Iterator[Any]:
    if file_name == MODELOPT_FILE:
        yield {"quant_method": "modelopt", **document}
    if file_name == MISTRAL_FILE and document.get("quantization"):
        yield document["quantization"]
    for node in objects_in(document):
        yield from (node[key] for key in CONFIG_KEYS if node.get(key))


def parse_settings(path: Path, config: Any) -> Settings:
    try:
        return _settings(path, config | config.get("quantization", {}))
    except MALFORMED as error:
        raise InputError(
            f"{path}: its quantisation settings are malformed; restore the file"
        ) from error


def _settings(path: Path, config: dict[str, Any]) -> Settings:
    if "qformat_weight" in config:
        return _mistral(path, config)
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    if method not in _METHODS:
        by_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        raise not_ours(path, method or ("bitsandbytes" if by_bitsandbytes else "an unnamed scheme"))
    settings = Settings(method)
    if method == "modelopt":
        _add_modelopt(settings, path, config)
    elif method == "compressed-tensors":
        _add_compressed(settings, path, config)
    elif "weight_block_size" in config:
        size = config["weight_block_size"]
        settings.allow("fp8", block_of(size) if size else PER_TENSOR)
    if method == "mxfp8":
        settings.allow("fp8", MXFP8.block)
    return settings


def _mistral(path: Path, config: dict[str, Any]) -> Settings:
    if config["qformat_weight"] != "fp8_e4m3":
        raise not_ours(path, f"Mistral's {config['qformat_weight']}")
    if config.get("qscheme_weight") != "BLOCK":
        return Settings("fp8", {"fp8": [PER_TENSOR]})
    return Settings("fp8", {"fp8": [block_of((config["block_size_out"], config["block_size_in"]))]})


def _add_modelopt(settings: Settings, path: Path, config: dict[str, Any]) -> None:
    mixed = config.get("quant_algo") == "MIXED_PRECISION"
    for layer in config["quantized_layers"].values() if mixed else [config]:
        algorithm, size = layer.get("quant_algo") or "FP8", layer.get("group_size")
        if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            settings.allow("fp8", PER_TENSOR, PER_ROW)
        elif algorithm == "FP8_PB_WO":
            settings.allow("fp8", block_of((size, size)) if size else FP8_BLOCK.block)
        elif algorithm == "MXFP8":
            settings.allow("fp8", MXFP8.block)
        elif algorithm not in _MODELOPT_FP4:
            raise not_ours(path, f"ModelOpt's {algorithm}")
        elif size:
            settings.allow("fp4", block_of((1, size)))
    groups = (config.get("config_groups") or {}).values()
    settings.flat_convolutions = any("Conv3d" in group.get("targets", ()) for group in groups)


def _add_compressed(settings: Settings, path: Path, config: dict[str, Any]) -> None:
    if config.get("transform_config"):
        raise not_ours(path, "compressed-tensors' transforms")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise not_ours(path, f"compressed-tensors' {sparsity}")
    for group in (config.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind not in ("float", "int") or bits not in (4, 8):
            raise not_ours(path, f"compressed-tensors' {kind}{bits}")
        stored = group.get("format") or config.get("format") or "dense"
        if stored not in _COMPRESSED_FORMATS:
            raise not_ours(path, f"compressed-tensors' {stored}")
        settings.exponent_scales |= stored == "mxfp8-quantized"
        settings.allow(f"{'fp' if kind == 'float' else kind}{bits}", *_compressed_blocks(weights))


def _compressed_blocks(weights: dict[str, Any]) -> list[Block]:
    if weights.get("block_structure"):
        return [block_of(weights["block_structure"])]
    if (weights.get("group_size") or 0) > 0:
        return [block_of((1, weights["group_size"]))]
    by_strategy = {"tensor": [PER_TENSOR], "channel": [PER_ROW]}
    return by_strategy.get(weights.get("strategy", ""), [PER_TENSOR, PER_ROW])


def block_of(size: Any) -> Block:
    rows, columns = map(int, size.split("x") if isinstance(size, str) else size)
    if min(rows, columns) < 1:
        raise ValueError(size)
    return rows, columns
