"""NVIDIA ModelOpt's exports, with what they do not record worked out from what they do.

Its fp8 Linear layers have the names that compressed-tensors reads.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod, sqrt
from pathlib import Path

import numpy as np

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.core.schemes import (
    E8M0,
    FP8_BLOCK,
    MXFP4,
    MXFP8,
    NVFP4,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
)
from fpconv.quant import LAYOUTS, views
from fpconv.quant.layouts import (
    MALFORMED,
    Json,
    Layout,
    Naming,
    Settings,
    StoredModel,
    decoded_modules,
    extend_list,
    parse_block,
    read_settings,
    unsupported,
)
from fpconv.quant.matching import FP8_SCHEMES, Match, match_all, remove_padding
from fpconv.quant.views import TILE_COLUMNS, TILE_ROWS, round_up
from fpconv.quant.weight import QuantizedWeight
from fpconv.storage.jsonfile import read_json_object

_FILE, _HEADER_KEY = str(LAYOUTS["modelopt"].config_file), "quantization_config"
_LINEAR = (
    Naming((NVFP4,), "weight", "weight_scale", "weight_scale_2"),
    Naming((MXFP4,), "weight", "weight_scale"),
)
_EXPERTS = (  # stored [E, K, N], so their scales may run down the columns
    Naming((NVFP4,), "", "_weight_scale", "_weight_scale_2", dense=""),
    Naming((*FP8_SCHEMES, MXFP4), "", "_weight_scale", dense=""),
)
_FP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_GROUP = 16  # NVFP4's
_VOTERS, _FEWEST_VOTES, _MAJORITY = 64, 8, 10  # now and then one layer favours the wrong order
_SAMPLE_ROWS, _DEVIATIONS = 1024, 10
_WAN_VAE = "AutoencoderKLWan"
_WAN_KERNELS = {
    "conv_shortcut": (1, 1, 1),
    "quant_conv": (1, 1, 1),
    "post_quant_conv": (1, 1, 1),
    "time_conv": (3, 1, 1),
}


class ModelOpt(Layout):
    methods = ("modelopt",)
    scale_endings = ("weight_scale_2",)

    def recognises(self, stated: Json) -> bool:
        return super().recognises(stated) or (
            "quant_algo" in stated and not stated.get("quant_method")
        )

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        settings, mixed = Settings("modelopt"), stated.get("quant_algo") == "MIXED_PRECISION"
        for layer in stated["quantized_layers"].values() if mixed else [stated]:
            algorithm, size = layer.get("quant_algo") or "FP8", layer.get("group_size")
            if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
                settings.allow("fp8", PER_TENSOR, PER_ROW)
            elif algorithm == "FP8_PB_WO":
                settings.allow("fp8", parse_block((size, size)) if size else FP8_BLOCK.block)
            elif algorithm == "MXFP8":
                settings.allow("fp8", MXFP8.block)
            elif algorithm not in _FP4:
                raise unsupported(path, f"ModelOpt's {algorithm}")
            elif size:
                settings.allow("fp4", parse_block((1, size)))
        _targets_conv3d(stated)  # so that a fault in the groups is reported as the config's
        return settings

    def find_settings(self, model: StoredModel) -> Settings | None:
        path, method = model.folder / _FILE, model.settings.method
        if not method and path.is_file():
            document = read_json_object(path)
            return read_settings(path, {"quant_method": "modelopt", **document}, document)
        header = header_settings(model.metadata)
        if header and model.has_scale_names and method not in self.methods:
            return read_settings(model.where, header, {})
        return None

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        settings, swizzled = model.settings, None
        has_header = header_settings(model.metadata) is not None
        for match in match_all(model, *_LINEAR, *_EXPERTS):
            # With no config, only types that mean microscaling by themselves are proof.
            is_typed = match.stored.dtype.bits == 4 and match.scale.dtype.format == E8M0
            if not (settings.method in self.methods or is_typed):
                continue
            if padded := has_header and match.naming is _LINEAR[0]:
                swizzled = _is_swizzled(model) if swizzled is None else swizzled
                shape = match.scale_shape()
                if swizzled:
                    match.scales = views.unswizzled(match.scales, shape)
                elif match.scale.shape[-1:] == (round_up(shape[-1], 16),):
                    match.scales = views.cropped(match.scales, shape[-1])
            weight = match.claim(_fit_experts(match) if match.naming in _EXPERTS else None)
            if match.global_scale and (
                settings.architecture == _WAN_VAE or _targets_conv3d(settings.stated)
            ):
                _restore_convolution(model, weight)
            elif padded:
                remove_padding(model, weight)
            yield weight

    def check_unpaired(self, model: StoredModel, unpaired: Mapping[str, Tensor]) -> None:
        stems = (
            name.removesuffix("_packed") for name, t in unpaired.items() if "int" in t.dtype.name
        )
        if any(f"{s}_scale_2" in unpaired or f"{s}_weight_scale_2" in unpaired for s in stems):
            raise unsupported(model.where, "an NVFP4 layout that no modelopt config confirms")

    def exempt(
        self, stated: Json, decoded: Sequence[str], kept: Sequence[str], key: str = "ignore"
    ) -> None:
        modules = decoded_modules(decoded, kept, each_expert=True)
        extend_list(stated, key, modules)
        for module in modules:
            (stated.get("quantized_layers") or {}).pop(module, None)

    def clean_file(self, document: Json, decoded: Sequence[str], kept: Sequence[str]) -> bool:
        if kept:
            self.exempt(document.get("quantization", document), decoded, kept, "exclude_modules")
        return bool(kept)

    def clean_metadata(
        self, metadata: dict[str, str], decoded: Sequence[str], kept: Sequence[str]
    ) -> None:
        if stated := header_settings(metadata):
            del metadata[_HEADER_KEY]
            if kept:
                self.exempt(stated, decoded, kept)
                metadata[_HEADER_KEY] = json.dumps(stated)


def header_settings(metadata: Mapping[str, str]) -> Json | None:
    """Read the settings that ModelOpt puts in the header of a file it pads, swizzles or merges."""
    try:
        stated = json.loads(metadata.get(_HEADER_KEY, "{}"))
        return stated if stated.get("quant_algo") else None
    except MALFORMED:
        return None


def _targets_conv3d(stated: Json) -> bool:
    groups = (stated.get("config_groups") or {}).values()
    return any("Conv3d" in group.get("targets", ()) for group in groups)


def _fit_experts(match: Match) -> QuantizedWeight:
    blocks, stored = match.blocks(), match.stored
    if match.element.bits == 8:
        return match.fit(blocks=[*blocks, PER_COLUMN], by_count=True)
    if (
        stored.dtype.bits == 8
        and len(stored.shape) > 1
        and match.scale.shape[-1:] == stored.shape[-1:]
    ):
        return match.fit(views.unpacked_rows(stored, 4), [block[::-1] for block in blocks])
    return match.fit()


def _is_swizzled(model: StoredModel) -> bool:
    """Tell whether NVFP4's scales lie in cuBLAS's tiles. The header is the same either way."""
    scales, tensors = [], model.tensors
    for name in tensors:
        if not name.endswith("weight_scale_2"):
            continue
        weight, scale = tensors.get(name.removesuffix("_scale_2")), tensors.get(name[:-2])
        if not (weight and scale and len(weight.shape) == len(scale.shape) == 2 and scale.count):
            continue
        (rows, columns), groups = scale.shape, weight.shape[1] * 2 // _GROUP
        if rows % TILE_ROWS or columns % TILE_COLUMNS:
            return False
        # Padding alone keeps the rows equal, and brings the columns to a multiple of 16.
        if rows > weight.shape[0] or (columns > groups and columns % 16):
            return True
        scales.append(scale)
    votes = Counter(map(_looks_swizzled, scales[:: len(scales) // _VOTERS + 1]))
    for swizzled in (True, False):
        if votes[swizzled] >= max(_FEWEST_VOTES, _MAJORITY * votes[not swizzled]):
            model.warnings.append(
                "ModelOpt does not record whether it swizzled the NVFP4 scales; "
                f"their values show that it {'did' if swizzled else 'did not'}"
            )
            return swizzled
    raise InputError(
        f"{model.where}: ModelOpt may have swizzled its NVFP4 scales, and nothing in the file "
        "tells; export it without enable_swizzle_layout, padding or merging, or use the original "
        "weights"
    )


def _looks_swizzled(scale: Tensor) -> bool | None:
    """Judge the order of one weight's scales by their values, or return None if it is unclear.

    A trained weight's rows and columns have sizes of their own, which the wrong order mixes. So
    in the right order, the means of the rows and columns explain far more than chance would.
    """
    rows, columns = min(scale.shape[0], _SAMPLE_ROWS), scale.shape[1]

    def unexplained(scales: Tensor) -> float:
        logs = views.rows_of(scales, 0, rows).astype(np.float64)  # a code is near its logarithm
        logs -= logs.mean(axis=0)
        logs -= logs.mean(axis=1, keepdims=True)
        return float(np.square(logs).sum())

    plain, tiled = unexplained(scale), unexplained(views.unswizzled(scale, scale.shape))
    by_chance = 2 * sqrt(rows + columns) * min(plain, tiled) / (rows * columns)  # one deviation
    return tiled < plain if abs(plain - tiled) > _DEVIATIONS * by_chance else None


def _restore_convolution(model: StoredModel, weight: Tensor) -> None:
    """Give its shape back to a Conv3d of Wan's VAE, which ModelOpt flattens and pads."""
    flattened = "ModelOpt's flattened Conv3d"
    if model.settings.architecture != _WAN_VAE:
        raise unsupported(model.where, f"{flattened}, in a model that is no {_WAN_VAE}")
    parent, _, own = weight.name.removesuffix(".weight").rpartition(".")
    kernel = _WAN_KERNELS.get(own, (3, 3, 3))
    outputs, length = weight.shape[0], prod(weight.shape[1:])
    if own == "conv_shortcut":
        norm = model.tensors.get(f"{parent}.norm1.gamma")
        inputs = norm.count if norm else 0
    elif own == "time_conv":
        inputs = outputs // 2 if weight.name.startswith("decoder") else outputs
    else:  # the padding is less than one 3x3x3 kernel
        inputs = length // 27 if kernel == (3, 3, 3) else outputs
    if weight.shape != (outputs, round_up(inputs * prod(kernel), _GROUP)):
        raise unsupported(model.where, f"{flattened}, in an unknown shape ({weight.name})")
    whole = views.cropped(views.reshaped(weight, *weight.shape), inputs * prod(kernel))
    weight.shape, weight.count, weight.read = (outputs, inputs, *kernel), whole.count, whole.read


LAYOUT = ModelOpt()
