"""From a layout's tensors to plain rows of codes and scales. ValueError says what does not fit."""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import Format
from fpconv.core.schemes import (
    E4M3,
    E8M0,
    MXFP8,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Block,
    Scheme,
    extents,
    grid,
)
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.config import Settings, not_ours
from fpconv.quant.decode import Encoded, Integer, floats
from fpconv.quant.layouts import Layout
from fpconv.quant.matching import Match


def arrange(where: Path, match: Match, settings: Settings) -> Encoded:
    if match.element is None:
        return _packed_integers(match, settings)
    if "weight_g_idx" in match.companions:
        raise not_ours(where, "floats in reordered groups (weight_g_idx)")
    if (zeros := match.companions.get("weight_zero_point")) and zeros.read_all().any():
        raise not_ours(where, "floats with zero points")
    return _floats(where, match, match.element, settings)


def _floats(where: Path, match: Match, element: Format, settings: Settings) -> Encoded:
    layout, note, _, weight, scale, overall, _ = match
    if scale.dtype.name == "uint8":
        scale = views.retyped(scale, DType.of(E4M3 if overall and note.element else E8M0))
    _check_type(scale, overall)
    schemes = _suited(layout, element, scale, overall)
    stated = [note.block] if note.block else settings.blocks.get(f"fp{element.bits}")
    blocks = stated or [scheme.block for scheme in schemes]
    if element.bits == 4:
        codes, scale, blocks = _fp4_codes(match._replace(scale=scale), blocks)
    else:
        codes = views.retyped(weight, DType.of(element))
        if layout.by_column:
            blocks = [PER_COLUMN] if layout.producer == "fbgemm" else [*blocks, PER_COLUMN]
    if note.swizzled:
        scale = views.unswizzled(scale, _grid(blocks[0], codes))
    elif note.padded and scale.shape[-1:] == (views.round_up(_grid(blocks[0], codes)[-1], 16),):
        scale = views.cropped(scale, _grid(blocks[0], codes)[-1])
    codes, block = _fitting(codes, scale, blocks, layout)
    # compressed-tensors puts an MX scale's code in whatever type its config's scale_dtype names.
    is_mx = not overall if element.bits == 4 else settings.exponent_scales and block == MXFP8.block
    if is_mx and layout.producer == "compressed-tensors" and scale.dtype.bits > 8:
        scale = _exponents(where, scale)
    if overall and overall.count not in (1, prod(codes.shape[:-2])):
        raise _misfit(overall, "not one value")
    return Encoded(codes, element, scale, block, overall, layout.divides)


def _suited(layout: Layout, element: Format, scale: Tensor, overall: Tensor | None) -> list[Scheme]:
    """The layout's schemes that parts of these types may belong to."""
    schemes = [scheme for scheme in layout.schemes if scheme.element.bits == element.bits]
    if element.bits == 8:  # with no config, only its type shows that a scale is MXFP8's
        return [s for s in schemes if s.scale != E8M0 or scale.dtype.format == E8M0]
    schemes = [s for s in schemes if (s.scale == E4M3) == (scale.dtype.format == E4M3)]
    if not schemes:
        cause = "its global scale is astray" if overall else "a global scale is missing"
        raise ValueError(f"{scale.name} is {scale.dtype.name}, so {cause}")
    return schemes


def _check_type(*scales: Tensor | None) -> None:
    for scale in filter(None, scales):
        if scale.dtype.format is None:
            raise ValueError(f"{scale.name} is {scale.dtype.name}, which is no type for a scale")


def _fp4_codes(match: Match, blocks: list[Block]) -> tuple[Tensor, Tensor, list[Block]]:
    """The codes, their scales and the possible blocks, all turned as the dense weight is."""
    layout, note, _, weight, scale, *_ = match
    shape, upright = weight.shape, [(columns, rows) for rows, columns in blocks]
    if len(shape) < 2 + layout.grouped or (layout.grouped and shape[-1] != 16):
        wanted = "[..., N, K/32, 16]" if layout.grouped else "a matrix's"
        raise ValueError(f"{weight.name} has the shape {list(shape)}, not {wanted}")
    if weight.dtype.bits == 4:
        return views.whole_rows(weight), scale, blocks
    if layout.grouped:
        if scale.shape != shape[:-1]:
            raise _misfit(scale, f"but its weight needs {list(shape[:-1])}")
        weight = views.reshaped(weight, *shape[:-2], shape[-2] * shape[-1])
    if layout.transposed:
        codes = views.unpacked_rows(views.transposed(weight, "codes"), 4)
        return codes, views.transposed(scale, "scales"), upright
    if layout.by_column and scale.shape[-1:] == shape[-1:]:
        return views.unpacked_rows(weight, 4), scale, upright
    return views.unpacked(weight, 4, high_first=note.high_first), scale, blocks


def _grid(block: Block, codes: Tensor) -> tuple[int, ...]:
    *lead, rows, columns = (1,) * (2 - len(codes.shape)) + codes.shape
    return (*lead, *grid(block, rows, columns))


def _misfit(scale: Tensor, cause: str) -> ValueError:
    return ValueError(f"{scale.name} has the shape {list(scale.shape)}, {cause}")


def _fitting(
    codes: Tensor, scale: Tensor, blocks: Sequence[Block], layout: Layout
) -> tuple[Tensor, Block]:
    """The one block that explains the scales' shape, and the codes as matrices of such blocks."""
    rows, columns = (1, 1, *codes.shape)[-2:]
    is_fp8 = codes.dtype.format is not None
    for fitting in _candidates(codes, scale, blocks, layout):
        if len({extents(block, rows, columns) for block in fitting}) > 1:
            raise _misfit(scale, "which fits several block sizes")
        if fitting:
            return codes, fitting[0]
    if is_fp8:  # one scale, or one for each index of the first axis, needs no config
        if scale.count == 1:
            return codes, PER_TENSOR
        if codes.shape and scale.shape[0] == scale.count == codes.shape[0]:
            return views.reshaped(codes, scale.count, prod(codes.shape[1:])), PER_ROW
    wanted = dict.fromkeys(str(list(_grid(block, codes))) for block in blocks)
    raise _misfit(scale, f"but its weight needs {' or '.join(wanted)}")


def _candidates(
    codes: Tensor, scale: Tensor, blocks: Sequence[Block], layout: Layout
) -> Iterator[list[Block]]:
    """The blocks that fit, by each way of fitting, the strictest first."""
    padded = scale.shape + (1,) * (max(len(codes.shape), 2) - len(scale.shape))
    yield [block for block in blocks if _grid(block, codes) == padded]
    if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's blocks
        yield [block for block in blocks if _grid(block, codes) == scale.shape[::2]]
    if codes.dtype.format and layout.by_column:  # the right order, in the transposed weight's shape
        yield [block for block in blocks if prod(_grid(block, codes)) == scale.count]
    if codes.name.endswith("gate_up_proj") and len(codes.shape) == 3 and padded[1] == 2:
        # transformers fuses two projections, and each half has at least one row of scales.
        half = -(-codes.shape[1] // 2)
        halves = [(half, width) for height, width in blocks if (height or half) >= half]
        yield [block for block in halves if _grid(block, codes) == padded]


def _exponents(where: Path, scale: Tensor) -> Tensor:
    def read(start: int, buffer: Words) -> Words:
        values = floats(scale.read(start, np.empty(buffer.size, scale.dtype.word)), scale.dtype)
        with np.errstate(invalid="ignore"):
            codes = values.astype(np.uint8)
        if (codes != values).any():
            raise InputError(
                f"{where}: {scale.name} should hold exponents from 0 to 255, and does not; "
                "check that its files and config belong together"
            )
        return codes

    return Tensor(scale.name, scale.shape, DType.of(E8M0), read)


def _packed_integers(match: Match, settings: Settings) -> Encoded:
    """compressed-tensors' pack-quantized."""
    layout, _, _, weight, scale, _, beside = match
    _check_type(scale)
    stated = beside.get("weight_shape")
    if not stated or stated.count != len(weight.shape) or stated.count < 2:
        raise ValueError(f"{weight.name} has no weight_shape beside it that fits")
    *outer, length = _integers(stated).tolist()
    widths = [
        bits
        for bits in (4, 8)
        if f"int{bits}" in settings.blocks and (*outer, -(-length * bits // 32)) == weight.shape
    ]
    if len(widths) != 1:
        raise _misfit(weight, f"which is not {[*outer, length]} in the config's integers")
    element = Integer(widths[0])
    codes = views.cropped(views.unpacked(weight, element.bits), length)
    _, block = _fitting(codes, scale, settings.blocks[element.name], layout)
    shape = _grid(block, codes)
    scale = views.reshaped(scale, *shape)
    zeros = beside.get("weight_zero_point")
    zeros = _zero_points(zeros, element, shape) if zeros else None
    if order := beside.get("weight_g_idx"):
        scale, zeros, block = _reordered(order, scale, zeros, block, length)
    return Encoded(codes, element, scale, block, zero_points=zeros)


def _integers(tensor: Tensor) -> Words:
    if not tensor.dtype.name.startswith("int"):
        raise ValueError(f"{tensor.name} is {tensor.dtype.name}, and should hold integers")
    return tensor.read_all().view(tensor.dtype.name)


def _zero_points(zeros: Tensor, element: Integer, shape: tuple[int, ...]) -> Tensor:
    """As codes. They are packed down the columns or, in older files, not at all."""
    *lead, rows, columns = shape
    packed = (*lead, -(-rows * element.bits // 32), columns)
    if zeros.dtype.name == "int32" and zeros.shape == packed:
        return views.first_rows(views.unpacked_rows(zeros, element.bits), rows)
    if zeros.dtype.name != "int8" or zeros.count != prod(shape):
        raise _misfit(zeros, f"but its weight needs {list(packed)}")
    plain = views.reshaped(zeros, *shape)
    offset = np.uint8(1 << element.bits - 1)
    return views.from_rows(
        zeros.name, shape, views.BYTE, lambda *span: views.rows_of(plain, *span) + offset
    )


def _reordered(
    order: Tensor, scale: Tensor, zeros: Tensor | None, block: Block, length: int
) -> tuple[Tensor, Tensor | None, Block]:
    """`order` gives each column's group, so each value gets a scale of its own."""
    groups = _integers(order)
    if (groups == -1).all():  # never set
        return scale, zeros, block
    if groups.size != length or groups.min() < 0 or groups.max() >= scale.shape[-1]:
        raise ValueError(f"{order.name} does not give each column one of the groups")
    scale = views.picked_columns(scale, lambda: _integers(order), length)
    zeros = views.picked_columns(zeros, lambda: _integers(order), length) if zeros else None
    return scale, zeros, (block[0], 1)
