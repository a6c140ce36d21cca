"""The stacked MXFP4 experts of gpt-oss, as OpenAI and as transformers name them."""

import re
from collections.abc import Iterator

from fpconv.containers.base import Tensor
from fpconv.core.formats import Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import MXFP4, Scheme
from fpconv.quant import views
from fpconv.quant.layouts import Json, Layout, Loading, Modules, Naming, StoredModel, StoredPart
from fpconv.quant.matching import match_all, misfit

_ORIGINAL = Naming((MXFP4,), ".blocks", ".scales", dense="")
_TRANSFORMERS = Naming((MXFP4,), "_blocks", "_scales", dense="")  # whose dense weight is [K, N]


class GptOss(Layout):
    methods = ("mxfp4",)
    keeps_stacks = True

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        for match in match_all(model, _TRANSFORMERS, _ORIGINAL):
            blocks, shape = match.blocks(), match.stored.shape
            if len(shape) < 3 or shape[-1] != 16:
                raise misfit(match.stored, "not [..., N, K/32, 16]")
            if match.scale.shape != shape[:-1]:
                raise misfit(match.scale, f"but its weight needs {list(shape[:-1])}")
            rows = views.reshaped(match.stored, *shape[:-2], shape[-2] * 16)
            if match.naming is _ORIGINAL:
                yield match.claim(match.fit(views.unpacked(rows, 4)))
                continue
            codes = views.unpacked_rows(views.transposed(rows, "codes"), 4)
            match.scales = views.transposed(match.scales, "scales")
            yield match.claim(match.fit(codes, [block[::-1] for block in blocks]))

    def obstacle(self, shape: tuple[int, ...], scheme: Scheme) -> Reason | None:
        if len(shape) == 2:
            return Reason(Kind.RUNTIME, "the gpt-oss layout scales only stacked experts")
        return None

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        groups = (*shape[:-1], shape[-1] // 32)
        return [
            StoredPart(name + _TRANSFORMERS.codes, (*groups, 16), views.BYTE, 1),
            StoredPart(name + _TRANSFORMERS.scale, groups, views.BYTE, 1),
        ]

    def config(self, modules: Modules, loading: Loading) -> Json:
        dense = (re.sub(r"\.\d+\.", ".*.", name) for name in (*modules.dense, "lm_head"))
        stated: Json = {
            "quant_method": self.methods[0],
            "modules_to_not_convert": [*dict.fromkeys(dense), *modules.dense_experts],
        }
        # transformers has packed experts for gpt-oss alone, but decodes those of any model.
        if loading.model_type != "gpt_oss":
            stated["dequantize"] = True
        return {"quantization_config": stated}


LAYOUT = GptOss()
