"""torchao's tensor subclasses in safetensors, whose metadata says how each weight is stored."""

import json
from collections.abc import Iterator, Mapping, Sequence

from fpconv.containers.base import Tensor
from fpconv.core.schemes import MXFP4, NVFP4, Block
from fpconv.quant import views
from fpconv.quant.layouts import (
    MALFORMED,
    Json,
    Layout,
    Naming,
    StoredModel,
    malformed,
    parse_block,
    unsupported,
)
from fpconv.quant.matching import FP8_SCHEMES, match_names, missing_scale, parent_of

_NAMES_KEY = "tensor_names"
_NAMINGS = (
    Naming((NVFP4,), "_qdata", "_scale", "_per_tensor_scale", dense=""),
    Naming((*FP8_SCHEMES, MXFP4, NVFP4), "_qdata", "_scale", dense=""),
)


class Torchao(Layout):
    methods = ("torchao",)
    companions = ("act_per_tensor_scale",)

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        # Its config is not enough: only the metadata tells whether the scales are swizzled.
        described = [
            t for t in model.unclaimed if _is_codes(t) and _dense_name(t.name) in model.metadata
        ]
        if model.settings.method in self.methods and model.where.is_dir() and not described:
            raise unsupported(
                model.where, "torchao, in a form other than safetensors with metadata"
            )
        for stored in described:
            try:
                entry = json.loads(model.metadata[_dense_name(stored.name)])
                block, swizzled = _parse_entry(model, entry)
            except MALFORMED as error:
                raise malformed(model.where, f"its note on how {stored.name} is stored") from error
            if not (match := match_names(model, stored, _NAMINGS)):
                raise missing_scale(model, stored)
            match.block = block
            if swizzled:
                match.scales = views.unswizzled(match.scales, match.scale_shape())
            yield match.claim(rename=_dense_name)

    def check_unpaired(self, model: StoredModel, unpaired: Mapping[str, Tensor]) -> None:
        if stray := next(filter(_is_codes, unpaired.values()), None):
            raise unsupported(
                model.where, f"a torchao layout that no metadata explains ({stray.name})"
            )

    def clean_metadata(
        self, metadata: dict[str, str], decoded: Sequence[str], kept: Sequence[str]
    ) -> None:
        described = _described_names(metadata)
        if kept:
            metadata |= dict.fromkeys(set(decoded) & set(described), '{"_type": "Tensor"}')
        elif described:
            for key in {*described, _NAMES_KEY}:
                del metadata[key]


def _is_codes(tensor: Tensor) -> bool:
    own = tensor.name.rpartition(".")[2]
    return own.startswith("_") and own.endswith("_qdata")


def _dense_name(codes: str) -> str:
    """Name the weight of these codes: `fc._weight_qdata` belongs to `fc.weight`."""
    module = parent_of(codes)
    return module + codes[len(module) + 1 :].removesuffix("_qdata")


def _described_names(metadata: Mapping[str, str]) -> list[str]:
    """List the tensors that the metadata describes, or none if its key is someone else's."""
    try:
        names = json.loads(metadata.get(_NAMES_KEY, "[]"))
        return names if all("_type" in json.loads(metadata[name]) for name in names) else []
    except MALFORMED:
        return []


def _parse_entry(model: StoredModel, entry: Json) -> tuple[Block | None, bool]:
    """Give a weight's block, and whether its scales are swizzled."""
    kind, data = entry["_type"], entry["_data"]
    if kind == "Float8Tensor":
        return parse_block(data["block_size"][-2:]) if data["block_size"] else None, False
    if kind == "MXTensor":
        name = data["elem_dtype"]
        name = name if isinstance(name, str) else name["_data"]
        if not name.startswith(("float8", "float4")):
            raise unsupported(model.where, f"torchao's MX {name}")
    elif kind != "NVFP4Tensor":
        raise unsupported(model.where, f"torchao's {kind}")
    return parse_block((1, data["block_size"])), bool(data["is_swizzled_scales"])


LAYOUT = Torchao()
