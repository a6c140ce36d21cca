"""What ComfyUI and torchao say of each weight, inside the file that holds it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fpconv.containers.base import Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import BY_NAME, Format
from fpconv.core.schemes import E2M1, MXFP8, NVFP4, Block
from fpconv.quant.config import MALFORMED, block_of, not_ours

COMFY_METADATA = "_quantization_metadata"
TORCHAO_NAMES = "tensor_names"
TORCHAO_PLAIN = {"_type": "Tensor"}
_MAX_COMFY_NOTE = 10_000


class Note(NamedTuple):
    method: str | None
    element: Format | None = None  # None: as the tensor's type says
    block: Block | None = None
    swizzled: bool = False  # the scales lie in cuBLAS's tiles
    high_first: bool = False  # the even column is the high nibble
    padded: bool = False  # the weight may have been given more rows or columns, of zeros


def endings(layer: str) -> Iterator[str]:
    """ComfyUI's metadata may list a layer without the prefix that its tensors have."""
    return (layer.split(".", n)[-1] for n in range(layer.count(".") + 1))


def torchao_names(metadata: Mapping[str, str]) -> list[str]:
    """The tensors that torchao's metadata describes. Empty if the key is someone else's."""
    try:
        names = json.loads(metadata.get(TORCHAO_NAMES, "[]"))
        return names if all("_type" in json.loads(metadata[name]) for name in names) else []
    except MALFORMED:
        return []


class Notes:
    def __init__(
        self, where: Path, metadata: Mapping[str, str], by_name: Mapping[str, Tensor]
    ) -> None:
        self.where, self.metadata, self.by_name = where, metadata, by_name
        try:
            self.comfy = dict(json.loads(metadata.get(COMFY_METADATA, '{"layers": {}}'))["layers"])
        except MALFORMED as error:
            raise self._malformed(f"its {COMFY_METADATA}") from error

    def of(self, weight: Tensor) -> Note | None:
        """Raises InputError if the note names a scheme that is not ours."""
        layer, dot, own = weight.name.rpartition(".")
        try:
            if own.startswith("_") and own.endswith("_qdata"):
                entry = self.metadata.get(layer + dot + own[1:].removesuffix("_qdata"))
                return self._torchao(json.loads(entry)) if entry else None
            if own != "weight":
                return None
            if note := self.by_name.get(f"{layer}{dot}comfy_quant"):
                if note.count > _MAX_COMFY_NOTE:
                    raise ValueError(note.count)
                return self._comfy(json.loads(note.read_all().tobytes()))
            listed = (self.comfy[ending] for ending in endings(layer) if ending in self.comfy)
            return next(map(self._comfy, listed), None)
        except MALFORMED as error:
            raise self._malformed(f"its note on how {weight.name} is stored") from error

    def _malformed(self, what: str) -> InputError:
        return InputError(f"{self.where}: {what} is malformed; download it again")

    def _comfy(self, entry: Any) -> Note:
        entry = {"format": entry} if isinstance(entry, str) else entry
        name = entry["format"]
        if entry.get("convrot"):
            raise not_ours(self.where, f"ComfyUI's {name} with rotated weights")
        if name == "nvfp4":
            return Note("comfyui", E2M1, NVFP4.block, swizzled=True, high_first=True, padded=True)
        if name == "mxfp8":
            return Note("comfyui", MXFP8.element, MXFP8.block, swizzled=True, padded=True)
        if not name.startswith(("float8", "fp8")) or name not in BY_NAME:
            raise not_ours(self.where, f"ComfyUI's {name}")
        return Note("comfyui", BY_NAME[name])

    def _torchao(self, entry: Any) -> Note:
        kind, data = entry["_type"], entry["_data"]
        if kind == "Float8Tensor":
            size = data["block_size"]
            return Note("torchao", block=block_of(size[-2:]) if size else None)
        if kind == "MXTensor":
            name = data["elem_dtype"]
            name = name if isinstance(name, str) else name["_data"]
            if not name.startswith(("float8", "float4")):
                raise not_ours(self.where, f"torchao's MX {name}")
        elif kind != "NVFP4Tensor":
            raise not_ours(self.where, f"torchao's {kind}")
        block = block_of((1, data["block_size"]))
        return Note("torchao", block=block, swizzled=bool(data["is_swizzled_scales"]))
