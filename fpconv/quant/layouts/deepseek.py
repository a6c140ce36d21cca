"""DeepSeek's fp8 in blocks, which transformers, vLLM and SGLang know as `quant_method: fp8`."""

import re
from collections.abc import Iterator
from pathlib import Path

from fpconv.containers.base import Tensor
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import E8M0, FP8_BLOCK, FP8_TENSOR, MXFP4, MXFP8, PER_TENSOR, Scheme
from fpconv.quant.layouts import (
    Json,
    Layout,
    Loading,
    Modules,
    Naming,
    Settings,
    StoredModel,
    parse_block,
)
from fpconv.quant.matching import FP8_SCHEMES, Match, element_of, is_narrow, match_all

_FP8 = (FP8_BLOCK, FP8_TENSOR, MXFP8)
_NAMING = Naming(_FP8, "", "_scale_inv", dense="")  # despite its name, the scale multiplies
# These names prove too little, unless the config or the scale's type bears them out.
_AMBIGUOUS = (
    _NAMING._replace(schemes=(MXFP4,)),
    Naming((*_FP8, MXFP4), ".weight", ".scale", dense=".weight"),
)
_TABLE = Naming(FP8_SCHEMES, "weight", "weight_scale")
_TABLE_PIECE = re.compile(r"(.*\.)shard_\d+\.weight")  # the pieces of an embedding share a scale


class DeepSeek(Layout):
    methods = ("fp8", "mxfp8")
    written = (_NAMING,)
    rounds_activations = True
    scale_endings = (_NAMING.scale,)
    companions = ("activation_scale",)

    def parse_settings(self, path: Path, stated: Json) -> Settings:
        settings = Settings(stated["quant_method"])
        if "weight_block_size" in stated:
            size = stated["weight_block_size"]
            settings.allow("fp8", parse_block(size) if size else PER_TENSOR)
        if settings.method == "mxfp8":
            settings.allow("fp8", MXFP8.block)
        return settings

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        yield from (match.claim() for match in match_all(model, _NAMING))
        for match in match_all(model, *_AMBIGUOUS):
            if model.settings.method in self.methods or match.scale.dtype.format == E8M0:
                yield match.claim()
        for piece in list(filter(is_narrow, model.unclaimed)):
            table = _TABLE_PIECE.fullmatch(piece.name)
            scale = table and model.tensors.get(table[1] + _TABLE.scale)
            if scale and scale.count == 1 and (element := element_of(piece)):
                model.shared_scales.add(scale)
                yield Match(model, _TABLE, element, piece, scale).claim()

    def describes(self, settings: Settings, weight: Tensor, reader: Layout) -> bool:
        # transformers also takes Mistral's names, and an embedding with a `weight_scale`.
        is_foreign = weight.parts[1].name.endswith(_TABLE.scale) and "embed" not in weight.name
        return not is_foreign

    def obstacle(self, shape: tuple[int, ...], scheme: Scheme) -> Reason | None:
        height = scheme.block[0] or 1  # transformers would misread a partial block
        if shape[0] % height:
            return Reason(Kind.SHAPE, f"its height is no multiple of {height}")
        return None

    def config(self, modules: Modules, loading: Loading) -> Json:
        (scheme,) = set(modules.scaled.values())
        names = dict.fromkeys(("lm_head", *modules.dense, *modules.dense_experts))
        stated = {
            "quant_method": "mxfp8" if scheme == MXFP8 else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(scheme.block),
            "modules_to_not_convert": [name for name in names if name not in modules.scaled],
        }
        return {"quantization_config": stated | ({"scale_fmt": "ue8m0"} if scheme == MXFP8 else {})}


LAYOUT = DeepSeek()
