"""ComfyUI's single files, as its QUANTIZATION.md and `comfy/ops.py` describe them.

A layer's format is noted in a `comfy_quant` tensor or in the header's metadata. Older files have
only `scale_weight` beside each weight, and the marker `scaled_fp8`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import some_of
from fpconv.core.formats import BY_NAME, Format
from fpconv.core.schemes import E4M3, MXFP8, NVFP4, Block, Scheme
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.layouts import (
    MALFORMED,
    Json,
    Layout,
    Naming,
    StoredModel,
    StoredPart,
    malformed,
    unsupported,
)
from fpconv.quant.layouts.modelopt import header_settings
from fpconv.quant.matching import (
    FP8_SCHEMES,
    is_narrow_weight,
    match_all,
    match_names,
    missing_scale,
    parent_of,
    remove_padding,
)
from fpconv.quant.weight import QuantizedRows

_METADATA_KEY, _NOTE, _MARKER = "_quantization_metadata", "comfy_quant", "scaled_fp8"
_LONGEST_NOTE = 10_000
_FP8 = Naming(FP8_SCHEMES, "weight", "weight_scale")
_OLD = _FP8._replace(scale="scale_weight")
_NVFP4 = Naming((NVFP4,), "weight", "weight_scale", "weight_scale_2")


class ComfyUI(Layout):
    written = (_FP8,)
    one_file = True
    needs_config = False
    scale_endings = (_OLD.scale,)
    companions = ("scale_input", _NOTE)
    markers = (_MARKER,)

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        try:
            layers = dict(json.loads(model.metadata.get(_METADATA_KEY, '{"layers": {}}'))["layers"])
        except MALFORMED as error:
            raise malformed(model.where, f"its {_METADATA_KEY}") from error
        # ComfyUI loads a layer that it was told nothing of as it is.
        model.allows_unscaled = bool(layers) or any(
            n.endswith((_MARKER, _NOTE)) for n in model.tensors
        )
        by_modelopt = header_settings(model.metadata)  # which writes notes for ComfyUI too
        for stored in list(model.unclaimed):
            if not (note := _read_note(model, stored, layers)):
                continue
            if not by_modelopt:
                yield _unpack_noted(model, stored, *note)
            elif f"{stored.name}_scale_2" in model.tensors:
                raise unsupported(model.where, "NVFP4 marked as both ModelOpt's and ComfyUI's")
        yield from (match.claim() for match in match_all(model, _OLD))

    def check_unpaired(self, model: StoredModel, unpaired: Mapping[str, Tensor]) -> None:
        prefixes = tuple(name.removesuffix(_MARKER) for name in unpaired if name.endswith(_MARKER))
        if bare := [
            n for n, t in unpaired.items() if n.startswith(prefixes) and is_narrow_weight(t)
        ]:
            model.warnings.append(
                f"{some_of(bare)}: no scale, despite {_MARKER}; read unscaled, as ComfyUI would"
            )

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        codes, scales = super().parts(name, shape, scheme, scale)
        note = StoredPart(parent_of(name) + _NOTE, _make_note(scheme).shape, views.BYTE, None)
        return [codes, scales._replace(shape=()), note]

    def pack(self, rows: QuantizedRows, scheme: Scheme) -> list[Words]:
        return [rows.codes, rows.scales, _make_note(scheme)]

    def clean_metadata(
        self, metadata: dict[str, str], decoded: Sequence[str], kept: Sequence[str]
    ) -> None:
        if _METADATA_KEY not in metadata:
            return
        stated = json.loads(metadata.pop(_METADATA_KEY))
        gone = {layer for name in decoded for layer in _layer_names(name)}
        gone -= {layer for name in kept for layer in _layer_names(name)}
        stated["layers"] = {k: v for k, v in dict(stated["layers"]).items() if k not in gone}
        if stated["layers"]:
            metadata[_METADATA_KEY] = json.dumps(stated)


def _make_note(scheme: Scheme) -> Words:
    return np.frombuffer(json.dumps({"format": scheme.element.name}).encode(), np.uint8)


def _layer_names(weight: str) -> Iterator[str]:
    """Yield the names that the metadata may list a weight's layer under: it may omit a prefix."""
    layer = weight.removesuffix(".weight")
    return (layer.split(".", n)[-1] for n in range(layer.count(".") + 1))


def _read_note(
    model: StoredModel, stored: Tensor, layers: Json
) -> tuple[Format, Block | None] | None:
    """Give the element and the block that the file notes for a weight, if it has a note."""
    if stored.name.rpartition(".")[2] != "weight":
        return None
    try:
        if note := model.tensors.get(parent_of(stored.name) + _NOTE):
            if note.count > _LONGEST_NOTE:
                raise ValueError(note.count)
            entry = json.loads(note.read_all().tobytes())
        elif listed := next((name for name in _layer_names(stored.name) if name in layers), None):
            entry = layers[listed]
        else:
            return None
        entry = {"format": entry} if isinstance(entry, str) else entry
        name = entry["format"]
        if entry.get("convrot"):
            raise unsupported(model.where, f"ComfyUI's {name} with rotated weights")
        if scheme := {"nvfp4": NVFP4, "mxfp8": MXFP8}.get(name):
            return scheme.element, scheme.block
        if not name.startswith(("float8", "fp8")) or name not in BY_NAME:
            raise unsupported(model.where, f"ComfyUI's {name}")
        return BY_NAME[name], None
    except MALFORMED as error:
        raise malformed(model.where, f"its note on how {stored.name} is stored") from error


def _unpack_noted(
    model: StoredModel, stored: Tensor, element: Format, block: Block | None
) -> Tensor:
    if stored.dtype.bits != 8:
        raise unsupported(model.where, f"{element} stored as {stored.dtype.name}")
    if not (match := match_names(model, stored, (_NVFP4, _FP8, _OLD), element)):
        raise missing_scale(model, stored)
    if not block:
        return match.claim()
    # A weight in blocks is padded, and its scales lie in cuBLAS's tiles.
    match.block = block
    if match.global_scale and match.scale.dtype.name == "uint8":
        match.scales = views.retyped(match.scale, DType.of(E4M3))
    match.scales = views.unswizzled(match.scales, match.scale_shape())
    weight = match.claim(match.fit(match.codes(high_first=True)))
    remove_padding(model, weight)
    return weight


LAYOUT = ComfyUI()
