"""Which layout a weight is in, by its neighbours' names and what the model says of itself."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import Format
from fpconv.core.schemes import E2M1, E8M0
from fpconv.quant import modelopt
from fpconv.quant.config import Settings, not_ours, parse_settings, read_settings
from fpconv.quant.layouts import (
    COMPANIONS,
    FP8_WEIGHT_SCALE,
    LAYOUTS,
    PACKED_INTEGERS,
    SIGNS,
    Layout,
    module_of,
)
from fpconv.quant.leftovers import BYTES, is_narrow, missing_scale
from fpconv.quant.notes import Note, Notes

_TABLE_PIECE = re.compile(r"(.*\.)shard_\d+\.weight")  # the pieces of an embedding share a scale


class Match(NamedTuple):
    layout: Layout
    note: Note
    element: Format | None  # None for packed integers
    weight: Tensor
    scale: Tensor
    global_scale: Tensor | None
    companions: dict[str, Tensor]  # by their endings


class Matcher:
    def __init__(self, shards: Sequence[Checkpoint], folder: Path, where: Path) -> None:
        self.where = where
        self.by_name = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
        metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
        self.notes = Notes(where, metadata, self.by_name)
        self.modelopt_header = modelopt.header_config(metadata)
        self.shared: set[Tensor] = set()  # the scales found so far that serve several weights
        self.order: modelopt.ScaleOrder | None = None  # once a weight has needed it

        signs = any(name.endswith(SIGNS) for name in self.by_name)
        mistral = signs and shards[0].path.name.startswith("consolidated")
        mistral |= any(name.endswith("qscale_weight") for name in self.by_name)
        try:
            self.settings = read_settings(folder, mistral=mistral)
        except InputError:
            # A file that only lies beside a config may have nothing to do with it.
            if signs or where.is_dir():
                raise
            self.settings = Settings()
        if self.modelopt_header and signs and self.settings.method != "modelopt":
            self.settings = parse_settings(where, self.modelopt_header)

    def match(self, weight: Tensor) -> Match | None:
        is_packed = weight.dtype.name == "int32"
        if weight.layout != "dense" or not (is_packed or weight.dtype.bits <= 8):
            return None
        note = self._note(weight)
        if note.element and weight.dtype.bits != 8:
            raise not_ours(self.where, f"{note.element} stored as {weight.dtype.name}")
        element = note.element or (weight.dtype.format if is_narrow(weight) else None)
        element = element or (E2M1 if weight.dtype.name in BYTES else None)
        for layout in [PACKED_INTEGERS] if is_packed else _layouts_for(element):
            scales = self._scales(weight, layout)
            if scales and _is_confirmed(layout, note, weight, scales[0]):
                return Match(layout, note, element, weight, *scales, self._beside(weight, layout))
        if is_narrow(weight) and (piece := _TABLE_PIECE.fullmatch(weight.name)):
            scale = self.by_name.get(piece[1] + "weight_scale")
            if scale and scale.count == 1:
                self.shared.add(scale)
                return Match(FP8_WEIGHT_SCALE, note, element, weight, scale, None, {})
        if note.element or note.block:
            raise missing_scale(self.where, weight)
        return None

    def _note(self, weight: Tensor) -> Note:
        """What the file says of this weight, or else what its config says of all."""
        note = self.notes.of(weight)
        if self.modelopt_header and f"{weight.name}_scale_2" in self.by_name:
            if note:
                raise not_ours(self.where, "NVFP4 marked as both ModelOpt's and ComfyUI's")
            self.order = self.order or modelopt.scale_order(self.where, self.by_name)
            return Note("modelopt", swizzled=self.order.swizzled, padded=True)
        if note and not self.modelopt_header:
            return note
        # torchao's config is not enough: only its metadata tells whether scales are swizzled.
        return Note(None if self.settings.method == "torchao" else self.settings.method)

    def _scales(self, weight: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None] | None:
        if not weight.name.endswith(layout.elements):
            return None
        stem = weight.name.removesuffix(layout.elements)
        scale = self.by_name.get(stem + layout.scale)
        overall = self.by_name.get(stem + layout.global_scale) if layout.global_scale else None
        return (scale, overall) if scale and (overall or not layout.global_scale) else None

    def _beside(self, weight: Tensor, layout: Layout) -> dict[str, Tensor]:
        """Companions are named after the layer or, where it has several weights, the weight."""
        prefix = module_of(weight.name)
        if layout.private or layout.dense_name(weight.name) != f"{prefix}weight":
            prefix = weight.name.removesuffix(layout.elements) + "_"
        return {e: self.by_name[prefix + e] for e in COMPANIONS if prefix + e in self.by_name}


@cache
def _layouts_for(element: Format | None) -> list[Layout]:
    bits = element.bits if element else 0
    return [each for each in LAYOUTS if any(s.element.bits == bits for s in each.schemes)]


def _is_confirmed(layout: Layout, note: Note, weight: Tensor, scale: Tensor) -> bool:
    if not layout.methods or note.method in layout.methods:
        return True
    # Types that mean microscaling by themselves need no config.
    typed = layout.producer == "deepseek" or (weight.dtype.bits == 4 and not layout.private)
    return typed and scale.dtype.format == E8M0
