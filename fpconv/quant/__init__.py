"""Reading and writing weights that are stored as fp8 or fp4 codes with scales.

This module lists the layouts, and tells whether a model may hold such weights. Every cast and
`--help` import it, so it imports neither NumPy nor the rest of the package.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fpconv.core.schemes import FP8_BLOCK, FP8_TENSOR, MXFP4, MXFP8, NVFP4, SCHEMES, Scheme

if TYPE_CHECKING:
    from fpconv.containers.base import Tensor


class Producer(NamedTuple):
    """What is known of a layout before its module is imported."""

    writes: tuple[Scheme, ...] = ()
    config_file: str | None = None  # a file of its own that holds its settings


# Each has a module of its name in layouts/. The first to recognise a weight reads it.
LAYOUTS = {
    "gguf": Producer(),  # written by a container of its own, and so by no --layout
    "gpt-oss": Producer(writes=(MXFP4,)),
    "mlx": Producer(writes=(MXFP8, MXFP4, NVFP4)),
    "torchao": Producer(),
    "comfyui": Producer(writes=(FP8_TENSOR,)),
    "modelopt": Producer(config_file="hf_quant_config.json"),
    "compressed-tensors": Producer(writes=tuple(SCHEMES.values())),
    "deepseek": Producer(writes=(FP8_BLOCK, MXFP8)),
    "arrays": Producer(writes=tuple(SCHEMES.values())),
    "mistral": Producer(config_file="params.json"),
    "fbgemm": Producer(),
}
# The most general comes first.
WRITTEN_LAYOUTS = sorted(
    (name for name in LAYOUTS if LAYOUTS[name].writes),
    key=lambda name: -len(LAYOUTS[name].writes),
)
RUNTIME_NAMES = ("transformers", "vllm", "sglang", "comfyui", "mlx", "fpconv")  # as in runtimes.py
CONFIG_FILES = ("config.json", *filter(None, (each.config_file for each in LAYOUTS.values())))
CONFIG_KEYS = ("quantization_config", "compression_config")

_SIGN = re.compile(r"(scale|quant|qweight|qzeros|absmax|SCB|bitsandbytes)[^.]*$")


def layouts_for(scheme: Scheme) -> list[str]:
    """Name the layouts in which fpconv writes a scheme."""
    return [name for name in WRITTEN_LAYOUTS if scheme in LAYOUTS[name].writes]


def may_hold_scales(tensors: Iterable["Tensor"], where: Path) -> bool:
    """Tell cheaply whether a file or folder may be quantised. It errs towards True."""
    for tensor in tensors:
        dtype = tensor.dtype
        if (dtype.bits <= 8 and dtype.name != "bool") or "int32" in dtype.name or dtype.block > 1:
            return True
        if _SIGN.search(tensor.local_name):
            return True
    configs = (where / name for name in CONFIG_FILES) if where.is_dir() else ()
    return any(_mentions_quantisation(path) for path in configs if path.is_file())


def _mentions_quantisation(path: Path) -> bool:
    from fpconv.storage.jsonfile import objects_in, read_json_object

    if path.name != CONFIG_FILES[0]:
        return True
    return any(node.get(key) for node in objects_in(read_json_object(path)) for key in CONFIG_KEYS)
