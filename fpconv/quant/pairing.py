"""Presenting each weight and its scales, from any shard, as one tensor."""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import InputError, some_of
from fpconv.core.schemes import FP8_BLOCK
from fpconv.quant import modelopt, views
from fpconv.quant.arrange import arrange
from fpconv.quant.config import not_ours
from fpconv.quant.decode import Encoded, decoded, loop_chooser
from fpconv.quant.layouts import COMPANIONS, FOREIGN, MARKERS, SIGNS, module_of
from fpconv.quant.leftovers import check_leftovers
from fpconv.quant.llama4 import fused_experts, splits_experts
from fpconv.quant.matching import Match, Matcher


def _could_be_quantised(tensor: Tensor) -> bool:
    return (
        tensor.dtype.bits <= 8 or tensor.local_name.endswith(SIGNS) or "int32" in tensor.dtype.name
    )


def pair_scales(shards: Sequence[Checkpoint], folder: Path, where: Path, backend: str) -> None:
    """Replace each scaled weight with one logical tensor, and take its scales off the lists.

    `folder` holds the configs, and `where` is what messages name. Raises InputError for a scheme
    that is not ours to decode, and for parts that do not fit together.
    """
    tensors = (tensor for shard in shards for tensor in shard.tensors)
    if where.is_dir() or any(map(_could_be_quantised, tensors)):
        _Pairing(shards, folder, where, backend).apply()


class _Pairing:
    def __init__(
        self, shards: Sequence[Checkpoint], folder: Path, where: Path, backend: str
    ) -> None:
        self.shards, self.where = shards, where
        self.matcher = Matcher(shards, folder, where)
        self.by_name, self.settings = self.matcher.by_name, self.matcher.settings
        self.compiled = loop_chooser(backend, sum(tensor.count for tensor in self.by_name.values()))
        self.encoded: dict[Tensor, Encoded] = {}
        self.assumed_blocks = False
        self.maybe_padded: list[str] = []

    def apply(self) -> None:
        for scheme, endings in FOREIGN.items():
            if any(name.endswith(endings) for name in self.by_name):
                raise not_ours(self.where, scheme)
        matches = filter(None, map(self.matcher.match, self.by_name.values()))
        logical = [self._logical(match) for match in matches]
        if self.settings.method == "torchao" and self.where.is_dir() and not logical:
            raise not_ours(self.where, "torchao, in a form other than safetensors with metadata")
        self._replace(logical)
        if warnings := list(self._warnings(set(logical))):
            self.shards[0].warnings += warnings
        if logical and splits_experts(self.settings.method, self.settings.architecture):
            self._replace(fused_experts(self.where, self._tensors(), self.encoded, self.compiled))
        for tensor in self._tensors() if logical else ():
            tensor.marker = self._is_marker(tensor)

    def _tensors(self) -> list[Tensor]:
        return [tensor for shard in self.shards for tensor in shard.tensors]

    def _replace(self, logical: Sequence[Tensor]) -> None:
        """Each takes the place of whatever holds its first part."""
        places = {tensor.parts[0]: tensor for tensor in logical}
        used = {part for tensor in logical for part in tensor.parts}
        for shard in self.shards:
            firsts = [(*tensor.parts, tensor)[0] for tensor in shard.tensors]
            shard.tensors = [
                places.get(first, tensor)
                for first, tensor in zip(firsts, shard.tensors, strict=True)
                if first in places or first not in used
            ]

    def _warnings(self, logical: set[Tensor]) -> Iterator[str]:
        leftovers = [t for t in self._tensors() if not (t in logical or t in self.matcher.shared)]
        # ComfyUI loads a layer that it was told nothing of as it is, so there the two may mix.
        by_comfy = self.matcher.notes.comfy or any(
            name.endswith(("scaled_fp8", "comfy_quant")) for name in self.by_name
        )
        scaled = bool(self.settings.method or logical) and not by_comfy
        yield from check_leftovers(self.where, leftovers, scaled=scaled)
        if self.assumed_blocks:
            yield "no config.json gives weight_block_size, so blocks are taken as 128x128"
        if (order := self.matcher.order) and order.inferred:
            yield (
                "ModelOpt does not record whether it swizzled the NVFP4 scales; "
                f"their values show that it {'did' if order.swizzled else 'did not'}"
            )
        if self.maybe_padded:
            yield (
                f"{some_of(self.maybe_padded)}: the zeros at the end may be padding; "
                "they stay, as the file does not give the true shape"
            )

    def _is_marker(self, tensor: Tensor) -> bool:
        """With no config to vouch for it, a vector of such a name may be a learned parameter."""
        ending = tensor.name.rpartition(".")[2]
        vouched = self.settings.method or tensor.count == 1 or "scale" not in ending.split("_")
        return tensor in self.matcher.shared or bool(vouched and ending in (*MARKERS, *COMPANIONS))

    def _logical(self, match: Match) -> Tensor:
        weight = match.weight
        name = match.layout.dense_name(weight.name)
        if name != weight.name and name in self.by_name:
            raise InputError(f"{self.where}: it holds both {name} and {weight.name}; remove one")
        try:
            encoded = arrange(self.where, match, self.settings)
        except ValueError as error:
            raise InputError(
                f"{self.where}: {error}; check that its files and config belong together"
            ) from error
        if not (match.note.block or "fp8" in self.settings.blocks or match.scale.count == 1):
            self.assumed_blocks |= encoded.block == FP8_BLOCK.block
        values = self._in_dense_shape(decoded(encoded, self.compiled), match)
        parts = (weight, match.scale, match.global_scale, *match.companions.values())
        logical = Tensor(
            name,
            values.shape,
            values.dtype,
            values.read,
            local_name=match.layout.dense_name(weight.local_name),
            parts=tuple(part for part in parts if part and part not in self.matcher.shared),
            element=encoded.element.name,
        )
        self.encoded[logical] = encoded
        return logical

    def _in_dense_shape(self, values: Tensor, match: Match) -> Tensor:
        if match.element and match.element.bits == match.weight.dtype.bits:
            values = views.reshaped(values, *match.weight.shape)
        if match.global_scale and self.settings.flat_convolutions:
            shape = modelopt.convolution_shape(self.where, values, self.by_name, self.settings)
            return views.reshaped(views.cropped(values, prod(shape[1:])), *shape)
        if match.note.padded and len(values.shape) == 2 and values.count:
            return self._without_padding(values)
        return values

    def _without_padding(self, values: Tensor) -> Tensor:
        """Only a bias tells how many rows there were, and nothing how many columns."""
        rows, columns = values.shape
        bias = self.by_name.get(module_of(values.name) + "bias")
        if bias and max(rows - 32, 0) < bias.count < rows:
            rows = bias.count
        if not views.rows_of(values, rows - 1, rows).view(float)[0, -1]:
            tail = views.rows_of(values, max(rows - 64, 0), rows).view(float)
            if tail.any() and not ((bias or tail[-1].any()) and tail[:, -1].any()):
                self.maybe_padded.append(values.name)
        return views.reshaped(values, rows, columns)
