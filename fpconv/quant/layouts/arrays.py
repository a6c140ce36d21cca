"""fpconv's own layout, for matrices that are no model's weights, such as a store of embeddings.

The names say all that a reader needs, so the parts survive any container. A matrix `x` in nvfp4 is
`x.nvfp4`, `x.nvfp4_scale`, `x.nvfp4_global_scale` (a divisor) and `x.nvfp4_shape`. Its leading axes
are flattened, and its rows are padded with zeros to a whole number of groups.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import PER_ROW, SCHEMES, Scheme
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.layouts import Layout, Naming, StoredModel, StoredPart
from fpconv.quant.matching import Match, match_all, misfit
from fpconv.quant.weight import QuantizedRows

_SHAPE, _INT64 = "_shape", DType("int64", 64)
_NAMINGS = tuple(
    Naming((s,), f".{s}", f".{s}_scale", f".{s}_global_scale" if s.has_global_scale else None, "")
    for s in SCHEMES.values()
)


class Arrays(Layout):
    written = _NAMINGS
    needs_config = False
    mixes_schemes = True
    takes_any_matrix = True
    scale_endings = tuple(naming.scale for naming in _NAMINGS)

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        for match in match_all(model, *_NAMINGS):
            match.block = match.naming.schemes[0].block
            stated, shape = _read_shape(match)
            weight = replace(match.fit(views.cropped(match.codes(), shape[-1])), divides=True)
            tensor = match.claim(weight)
            tensor.shape, tensor.count, tensor.parts = shape, prod(shape), (*tensor.parts, stated)
            yield tensor

    def obstacle(self, shape: tuple[int, ...], scheme: Scheme) -> Reason | None:
        bits = _flatten(shape, scheme)[1] * scheme.bits + (32 if scheme.block == PER_ROW else 0)
        if bits >= 16 * shape[-1]:
            return Reason(Kind.SHAPE, "its rows are too short to gain from scales")
        return None

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        parts = super().parts(name, _flatten(shape, scheme), scheme, scale)
        return [*parts, StoredPart(parts[0].name + _SHAPE, (len(shape),), _INT64, None)]

    def pack(self, rows: QuantizedRows, scheme: Scheme) -> list[Words]:
        return [*super().pack(rows, scheme), np.array(rows.shape, np.uint64)]


def _flatten(shape: tuple[int, ...], scheme: Scheme) -> tuple[int, int]:
    return prod(shape[:-1]), views.round_up(shape[-1], scheme.block[1] or 1)


def _read_shape(match: Match) -> tuple[Tensor, tuple[int, ...]]:
    """Find the tensor that holds a matrix's true shape, and read that."""
    stated = match.model.tensors.get(match.stored.name + _SHAPE)
    if not (stated and stated.dtype.name == _INT64.name and 2 <= stated.count <= 64):
        raise ValueError(f"{match.stored.name} has no {match.stored.name}{_SHAPE} beside it")
    shape = tuple(stated.read_all().view(np.int64).tolist())
    if min(shape) < 1 or _flatten(shape, match.naming.schemes[0]) != match.codes().shape:
        raise misfit(match.stored, f"which is not that of {list(shape)}")
    return stated, shape


LAYOUT = Arrays()
