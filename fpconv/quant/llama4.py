"""compressed-tensors stores Llama 4's experts one by one. The dense model only loads them fused."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.decode import Encoded, LoopChooser, decoded

_EXPERT = re.compile(r"(.*\.experts\.)(\d{1,6})\.(gate|up|down)_proj\.weight")
_FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def splits_experts(method: object, architecture: str) -> bool:
    return method == "compressed-tensors" and architecture.startswith("llama4")


def fused_experts(
    where: Path, tensors: Sequence[Tensor], encoded: Mapping[Tensor, Encoded], loop: LoopChooser
) -> list[Tensor]:
    """For each layer, two tensors [experts, inputs, outputs]. `encoded` has the scaled weights."""
    layers: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if found := _EXPERT.fullmatch(tensor.name):
            layers[found[1]][int(found[2]), found[3]] = tensor

    def turned(weight: Tensor, slot: str) -> Tensor:
        if weight in encoded:
            return decoded(encoded[weight].transposed(slot), loop)
        return views.transposed(weight, slot)

    fused = []
    for prefix, weights in layers.items():
        experts = range(max(number for number, _ in weights) + 1)
        for name, kinds in _FUSED.items():
            members = [weights.get((number, kind)) for number in experts for kind in kinds]
            whole = list(filter(None, members))
            forms = {(weight.shape, weight.dtype) for weight in whole}
            if len(whole) < len(members) or len(forms) != 1 or len(whole[0].shape) != 2:
                raise InputError(
                    f"{where}: {prefix}* are incomplete or unlike; cast the whole folder"
                )
            matrices = [[turned(weights[n, kind], kind) for kind in kinds] for n in experts]
            tensor = _stacked(prefix + name, matrices)
            tensor.parts = tuple(part for weight in whole for part in weight.parts or (weight,))
            tensor.element = whole[0].element
            fused.append(tensor)
    return fused


def _stacked(name: str, matrices: list[list[Tensor]]) -> Tensor:
    """Each inner list's matrices lie side by side."""
    (height, length), dtype = matrices[0][0].shape, matrices[0][0].dtype
    sides = len(matrices[0])

    def rows(first: int, stop: int) -> Words:
        out = np.empty((stop - first, sides, length), dtype.word)
        for index, within, place in views.by_matrix(first, stop, height):
            for side, matrix in enumerate(matrices[index]):
                out[place, side] = views.rows_of(matrix, within.start, within.stop)
        return out

    return views.from_rows(name, (len(matrices), height, sides * length), dtype, rows)
