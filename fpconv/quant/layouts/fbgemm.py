"""The experts of fbgemm's fp8, which are stored [E, K, N] with a scale for each column.

Its Linear layers have the names that compressed-tensors reads.
"""

from collections.abc import Iterator

from fpconv.containers.base import Tensor
from fpconv.core.schemes import FP8_CHANNEL, PER_COLUMN
from fpconv.quant.layouts import Layout, Naming, StoredModel
from fpconv.quant.matching import match_all

_EXPERTS = Naming((FP8_CHANNEL,), "", "_scale", dense="")


class Fbgemm(Layout):
    methods = ("fbgemm_fp8",)
    companions = ("input_scale_ub",)

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        for match in match_all(model, _EXPERTS) if model.settings.method in self.methods else ():
            yield match.claim(match.fit(blocks=[PER_COLUMN], by_count=True))


LAYOUT = Fbgemm()
