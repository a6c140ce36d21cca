"""What ModelOpt's exports do not record, worked out from what they do."""

import json
from collections import Counter
from collections.abc import Mapping
from math import prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.quant.config import MALFORMED, WAN_VAE, Settings, not_ours
from fpconv.quant.views import TILE_COLUMNS, TILE_ROWS, round_up, rows_of, unswizzled

HEADER_KEY = "quantization_config"
_GROUP = 16  # NVFP4's
_VOTERS, _FEWEST_VOTES, _MAJORITY = 64, 8, 10  # now and then one layer favours the wrong order
_SAMPLE_ROWS, _DEVIATIONS = 1024, 10
_WAN_KERNELS = {
    "conv_shortcut": (1, 1, 1),
    "quant_conv": (1, 1, 1),
    "post_quant_conv": (1, 1, 1),
    "time_conv": (3, 1, 1),
}


def header_config(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """ModelOpt copies its config into the header of a file that it pads, swizzles or merges."""
    try:
        config = json.loads(metadata.get(HEADER_KEY, "{}"))
        return config if config.get("quant_algo") else None
    except MALFORMED:
        return None


class ScaleOrder(NamedTuple):
    swizzled: bool
    inferred: bool = False  # from the scales' values, as their shapes did not tell


def scale_order(where: Path, by_name: Mapping[str, Tensor]) -> ScaleOrder:
    """The header is the same whether or not NVFP4's scales were swizzled."""
    scales = []
    for name in by_name:
        if not name.endswith("weight_scale_2"):
            continue
        weight, scale = by_name.get(name.removesuffix("_scale_2")), by_name.get(name[:-2])
        if not (weight and scale and len(weight.shape) == len(scale.shape) == 2 and scale.count):
            continue
        (rows, columns), groups = scale.shape, weight.shape[1] * 2 // _GROUP
        if rows % TILE_ROWS or columns % TILE_COLUMNS:
            return ScaleOrder(swizzled=False)
        # Padding alone keeps the rows equal, and brings the columns to a multiple of 16.
        if rows > weight.shape[0] or (columns > groups and columns % 16):
            return ScaleOrder(swizzled=True)
        scales.append(scale)
    votes = Counter(map(_looks_swizzled, scales[:: len(scales) // _VOTERS + 1]))
    for swizzled in (True, False):
        if votes[swizzled] >= max(_FEWEST_VOTES, _MAJORITY * votes[not swizzled]):
            return ScaleOrder(swizzled, inferred=True)
    raise InputError(
        f"{where}: ModelOpt may have swizzled its NVFP4 scales, and nothing in the file tells; "
        "export it without enable_swizzle_layout, padding or merging, or use the original weights"
    )


def _looks_swizzled(scale: Tensor) -> bool | None:
    """A trained weight's rows and columns have sizes of their own, which the wrong order mixes.

    None unless one order's row and column means explain far more than chance would.
    """
    rows, columns = min(scale.shape[0], _SAMPLE_ROWS), scale.shape[1]

    def unexplained(scales: Tensor) -> float:
        logs = rows_of(scales, 0, rows).astype(np.float64)  # a float's code is near its logarithm
        logs -= logs.mean(axis=0)
        logs -= logs.mean(axis=1, keepdims=True)
        return float(np.square(logs).sum())

    plain, tiled = unexplained(scale), unexplained(unswizzled(scale, scale.shape))
    by_chance = 2 * sqrt(rows + columns) * min(plain, tiled) / (rows * columns)  # one deviation
    return tiled < plain if abs(plain - tiled) > _DEVIATIONS * by_chance else None


def convolution_shape(
    where: Path, weight: Tensor, by_name: Mapping[str, Tensor], settings: Settings
) -> tuple[int, ...]:
    """The shape of a Conv3d that was flattened and padded. ModelOpt does that to Wan's VAE."""
    if settings.architecture != WAN_VAE:
        raise not_ours(where, f"ModelOpt's flattened Conv3d, in a model that is no {WAN_VAE}")
    parent, _, own = weight.name.removesuffix(".weight").rpartition(".")
    kernel = _WAN_KERNELS.get(own, (3, 3, 3))
    outputs, length = weight.shape[0], prod(weight.shape[1:])
    if own == "conv_shortcut":
        norm = by_name.get(f"{parent}.norm1.gamma")
        inputs = norm.count if norm else 0
    elif own == "time_conv":
        inputs = outputs // 2 if weight.name.startswith("decoder") else outputs
    else:  # the padding is less than one 3x3x3 kernel
        inputs = length // 27 if kernel == (3, 3, 3) else outputs
    if weight.shape != (outputs, round_up(inputs * prod(kernel), _GROUP)):
        raise not_ours(where, f"ModelOpt's flattened Conv3d, in an unknown shape ({weight.name})")
    return outputs, inputs, *kernel
