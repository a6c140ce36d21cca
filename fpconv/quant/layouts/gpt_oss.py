"""The MXFP4 experts of gpt-oss, as OpenAI and as transformers name them."""

from collections.abc import Iterator

from fpconv.containers.base import Tensor
from fpconv.core.schemes import MXFP4
from fpconv.quant import views
from fpconv.quant.layouts import Layout, Naming, StoredModel
from fpconv.quant.matching import match_all, misfit

_ORIGINAL = Naming((MXFP4,), ".blocks", ".scales", dense="")
_TRANSFORMERS = Naming((MXFP4,), "_blocks", "_scales", dense="")  # whose dense weight is [K, N]


class GptOss(Layout):
    methods = ("mxfp4",)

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


LAYOUT = GptOss()
