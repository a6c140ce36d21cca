"""Finding each weight's scales, in any shard, and refusing what cannot be decoded."""

import json
from collections.abc import Sequence
from pathlib import Path

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.errors import InputError, some_of
from fpconv.formats import BY_NAME, Format, get_format
from fpconv.models.scaled.config import Settings, comfy_formats, not_ours, read_settings
from fpconv.models.scaled.decode import ScaledWeight, loop_chooser
from fpconv.models.scaled.layouts import COMPANIONS, FOREIGN, LAYOUTS, MARKERS, Layout
from fpconv.models.scaled.schemes import Block

_FP4 = get_format("e2m1")
_BYTES = ("uint8", "int8", "float4_e2m1fn_x2")
_SCALE_ENDINGS = (
    "weight_scale",
    "weight_scale_2",
    "_scale_inv",
    "scale_weight",
    "weight_global_scale",
)
_SIGNS = (
    *_SCALE_ENDINGS,
    *(e for endings in FOREIGN.values() for e in endings),
    "scaled_fp8",
    "comfy_quant",
)
_MAX_COMFY_NOTE = 10_000


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.dtype.name.startswith("float8") and tensor.dtype.name != "float8_e8m0fnu"


def _could_be_quantised(tensor: Tensor) -> bool:
    return (
        tensor.dtype.bits <= 8 or tensor.local_name.endswith(_SIGNS) or "int32" in tensor.dtype.name
    )


def pair_scales(shards: Sequence[Checkpoint], folder: Path, where: Path, backend: str) -> None:
    """Replace each scaled weight with one logical tensor, and take its scales off the lists."""
    tensors = (tensor for shard in shards for tensor in shard.tensors)
    if where.is_dir() or any(map(_could_be_quantised, tensors)):
        _Pairing(shards, folder, where, backend).apply()


class _Pairing:
    def __init__(
        self, shards: Sequence[Checkpoint], folder: Path, where: Path, backend: str
    ) -> None:
        self.shards, self.where = shards, where
        self.by_name = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
        self.comfy = {
            layer: name
            for shard in shards
            for layer, name in comfy_formats(where, shard.metadata).items()
        }
        signs = any(name.endswith(_SIGNS) for name in self.by_name)
        try:
            self.settings = read_settings(folder)
        except InputError:
            # A file that only lies beside a config may have nothing to do with it.
            if signs or where.is_dir():
                raise
            self.settings = Settings()
        self.compiled = loop_chooser(backend, sum(tensor.count for tensor in self.by_name.values()))
        self.assumed: set[Block] = set()

    def apply(self) -> None:
        for scheme, endings in FOREIGN.items():
            if any(name.endswith(endings) for name in self.by_name):
                raise not_ours(self.where, scheme)
        logical = {
            tensor: paired
            for tensor in self.by_name.values()
            if tensor.dtype.bits == 8 and (paired := self._pair(tensor))
        }
        used = {part for paired in logical.values() for part in paired.parts}
        self._check_leftovers(
            [tensor for tensor in self.by_name.values() if tensor not in used], bool(used)
        )
        for shard in self.shards:
            shard.tensors = [
                logical.get(t, t) for t in shard.tensors if t in logical or t not in used
            ]
            for tensor in shard.tensors:
                tensor.marker = bool(used) and self._is_marker(tensor)
        for rows, columns in self.assumed:
            self.shards[0].warnings.append(
                f"no config.json gives weight_block_size, so blocks are taken as {rows}x{columns}"
            )

    def _is_marker(self, tensor: Tensor) -> bool:
        """With no config to vouch for it, a vector of such a name may be a learned parameter."""
        ending = tensor.name.rpartition(".")[2]
        vouched = (
            bool(self.settings.method) or tensor.count == 1 or "scale" not in ending.split("_")
        )
        return vouched and ending in (*MARKERS, *COMPANIONS)

    def _pair(self, weight: Tensor) -> Tensor | None:
        for layout in LAYOUTS:
            if not weight.name.endswith(layout.elements):
                continue
            stem = weight.name.removesuffix(layout.elements)
            wanted = [layout.scale, *filter(None, [layout.global_scale])]
            scales = [self.by_name.get(stem + ending) for ending in wanted]
            if all(scales) and (element := self._element_format(weight, layout)):
                return self._logical(weight, element, layout, stem, list(filter(None, scales)))
        return None

    def _element_format(self, weight: Tensor, layout: Layout) -> Format | None:
        if layout.methods and self.settings.method not in layout.methods:
            return None
        if stated := self._comfy_format(weight):
            if not stated.startswith("float8") or stated not in BY_NAME:
                raise not_ours(self.where, f"ComfyUI's {stated}")
            return None if layout.group else BY_NAME[stated]
        if layout.group:
            return _FP4 if weight.dtype.name in _BYTES else None
        return weight.dtype.format if _is_fp8(weight) else None

    def _comfy_format(self, weight: Tensor) -> str | None:
        layer, dot, _ = weight.name.rpartition(".")
        if note := self.by_name.get(f"{layer}{dot}comfy_quant"):
            try:
                return str(json.loads(note.read_all()[:_MAX_COMFY_NOTE].tobytes())["format"])
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise InputError(
                    f"{self.where}: {note.name} is malformed; download it again"
                ) from error
        endings = (layer.split(".", n)[-1] for n in range(layer.count(".") + 1))
        return next((self.comfy[ending] for ending in endings if ending in self.comfy), None)

    def _logical(
        self, weight: Tensor, element: Format, layout: Layout, stem: str, scales: list[Tensor]
    ) -> Tensor:
        name = stem + layout.dense
        if name != weight.name and name in self.by_name:
            raise InputError(f"{self.where}: it holds both {name} and {weight.name}; remove one")
        blocks = (
            ((1, layout.group),)
            if layout.group
            else self.settings.blocks or tuple(s.block for s in layout.schemes[:2])
        )
        try:
            scaled = ScaledWeight(weight, element, layout, scales, blocks, self.compiled)
        except ValueError as error:
            raise InputError(
                f"{self.where}: {error}; check that its files and config belong together"
            ) from error
        if not (layout.group or self.settings.blocks) and None not in scaled.block:
            self.assumed.add(scaled.block)
        module = "".join(weight.name.rpartition(".")[:2])
        beside = (self.by_name.get(module + ending) for ending in COMPANIONS)
        companions = list(filter(None, beside)) if name == f"{module}weight" else []
        if any(t.name.endswith("zero_point") and t.read_all().any() for t in companions):
            raise not_ours(self.where, "zero points")
        local_name = weight.local_name.removesuffix(layout.elements) + layout.dense
        parts = (weight, *scales, *companions)
        return Tensor(
            name,
            scaled.shape,
            scaled.dtype,
            scaled.read,
            local_name=local_name,
            parts=parts,
            element=element.name,
        )

    def _check_leftovers(self, leftovers: list[Tensor], any_paired: bool) -> None:
        names = {tensor.name for tensor in leftovers}
        scaled = bool(any_paired or self.settings.method or self.comfy)
        scaled = scaled or any(name.endswith(("scaled_fp8", "comfy_quant")) for name in names)
        for tensor in leftovers:
            name = tensor.name
            module = "".join(name.rpartition(".")[:2])
            if name.endswith(("weight", "weight_packed")) and "int" in tensor.dtype.name:
                if f"{module}weight_scale_2" in names:
                    raise not_ours(self.where, "an NVFP4 layout that no modelopt config confirms")
                if names & {
                    module + e for e in ("weight_scale", "weight_scale_inv", "scales", "scale")
                }:
                    raise not_ours(self.where, f"an integer scheme ({name} is {tensor.dtype.name})")
            if _is_fp8(tensor) and len(tensor.shape) > 1:
                beside = (
                    module + "scale",
                    module + "scales",
                    module + "_scale",
                    f"{name}.scale",
                    f"{name}_scale",
                )
                for scale in names.intersection(beside):
                    if not _is_fp8(self.by_name[scale]):  # or it was cast along with the rest
                        raise not_ours(self.where, f"a layout that no config explains ({scale})")
            packed = tensor.dtype.name in _BYTES and (
                name.endswith("weight_packed") or (scaled and name.endswith(("weight", "_blocks")))
            )
            if packed or (
                scaled
                and _is_fp8(tensor)
                and len(tensor.shape) > 1
                and "scale" not in name[len(module) :]
            ):
                raise InputError(
                    f"{self.where}: {name} is quantised, but its scale is missing; "
                    "if this is one shard, cast the whole folder"
                )
        idle = [t.name for t in leftovers if t.name.endswith(_SCALE_ENDINGS)]
        orphans = [n for n in idle if "".join(n.rpartition(".")[:2]) + "weight" not in names]
        if orphans and scaled:
            raise InputError(
                f"{self.where}: {orphans[0]} is a scale whose weight is missing; "
                "cast the whole folder, with every shard"
            )
        if idle:
            self.shards[0].warnings.append(
                f"{some_of(idle)}: scales with no fp8 or fp4 weight beside them, so not applied"
            )
