"""Rounding a product's inputs to nvfp4, as a runtime does for a weight that has an input scale.

Each block's e4m3 scale comes from its largest value, under the stored global scale. See NVIDIA,
"Pretraining Large Language Models with NVFP4", arXiv:2509.25149, appendix B.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fpconv.containers.base import Tensor
from fpconv.core.formats import FLOAT32
from fpconv.core.schemes import NVFP4

_ENDING = ".input_global_scale"


def find_input_scales(tensors: Sequence[Tensor]) -> Mapping[str, float]:
    """Give the global scale of each scaled weight's inputs, where one is stored, by local name."""
    found: dict[str, float] = {}
    for tensor in tensors:
        own = [p for p in tensor.parts if p.name.endswith(_ENDING) and p.dtype.format == FLOAT32]
        if own:  # stacked experts take the scale of the one with the widest range
            found[tensor.local_name] = min(float(p.read_all().view(np.float32).min()) for p in own)
    return found


def round_to_nvfp4(rows: torch.Tensor, global_scale: float) -> torch.Tensor:
    blocks, top = rows.float().unflatten(-1, (-1, NVFP4.block[1])), NVFP4.element.max
    wanted = (blocks.abs().amax(-1, keepdim=True) / top * global_scale).clamp(max=NVFP4.scale.max)
    scales = wanted.to(torch.float8_e4m3fn).float() / global_scale
    quotients = torch.where(scales == 0, 0, blocks / scales).clamp(-top, top)
    steps = quotients.abs().clamp(min=1).log2().floor().exp2() / 2
    rounded: torch.Tensor = (quotients / steps).round() * steps * scales
    return rounded.flatten(-2).to(rows.dtype)
