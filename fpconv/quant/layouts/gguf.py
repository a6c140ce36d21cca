"""The blocks of ggml, in which each run of a row lies behind its own scales.

They follow `block_q8_0`, `block_mxfp4` and `block_nvfp4` in ggml's `src/ggml-common.h`. Under one
scale, the first half of the fp4 codes are the low nibbles and the second half the high ones.
nvfp4's global scale is a factor, in a tensor of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.reasons import Kind, Reason
from fpconv.core.schemes import MXFP4, NVFP4, Q8_0, Scheme
from fpconv.kernels.conversion import Words
from fpconv.quant import views
from fpconv.quant.layouts import Layout, StoredModel, StoredPart
from fpconv.quant.matching import check_scale_type, misfit
from fpconv.quant.weight import Integer, QuantizedRows, QuantizedWeight, ScaledTensor, decode

# A word of these types is a whole block.
BLOCKS = {
    MXFP4: DType(MXFP4.name, 17 * 8, block=32),
    NVFP4: DType(NVFP4.name, 36 * 8, block=64),
    Q8_0: DType(Q8_0.name, 34 * 8, block=32),
}
_SCHEME_OF = {dtype: scheme for scheme, dtype in BLOCKS.items()}


def scale_name(weight: str) -> str:
    """Name the tensor that holds a weight's global scale."""
    return weight.removesuffix(".weight") + ".scale"


def _scale_bytes(scheme: Scheme) -> int:
    """Count the bytes of a block that come before its codes."""
    return (BLOCKS[scheme].bits - BLOCKS[scheme].block * scheme.element.bits) // 8


def _halve_codes(codes: Words, width: int) -> Words:
    """Turn bytes of neighbouring fp4 codes into bytes of codes that lie half a `width` apart."""
    # Each run of eight codes is spread to a byte each, in one 64-bit word.
    spread = codes.view("<u4").astype("<u8")
    for shift, mask in ((16, 0x0000FFFF0000FFFF), (8, 0x00FF00FF00FF00FF), (4, 0x0F0F0F0F0F0F0F0F)):
        spread |= spread << shift
        spread &= mask
    halves = spread.reshape(-1, 2, width // 16)
    joined: Words = halves[:, 0] | halves[:, 1] << 4
    return joined.view(np.uint8)


def _negate_codes(codes: Words) -> Words:
    """Turn a sign and a magnitude into two's complement."""
    signs = codes.view(np.int8) >> 7
    whole: Words = ((codes & 0x7F).view(np.int8) ^ signs) - signs
    return whole.view(np.uint8)


def _view_weight(stored: Tensor, scheme: Scheme, global_scale: Tensor | None) -> QuantizedWeight:
    *lead, blocks = stored.shape
    head, length, width = _scale_bytes(scheme), blocks * stored.dtype.block, scheme.block[1]
    scale = DType.of(scheme.scale)
    assert width

    def read_blocks(first: int, stop: int) -> Words:
        return views.rows_of(stored, first, stop).view(np.uint8).reshape(-1, stored.dtype.bits // 8)

    def read_codes(first: int, stop: int) -> Words:
        codes = read_blocks(first, stop)[:, head:]
        if scheme == Q8_0:
            return (codes ^ 0x80).reshape(-1, length)
        codes = codes.reshape(-1, width // 2)
        return np.concatenate((codes & 0x0F, codes >> 4), axis=1).reshape(-1, length)

    def read_scales(first: int, stop: int) -> Words:
        return read_blocks(first, stop)[:, :head].copy().view(scale.word).reshape(stop - first, -1)

    return QuantizedWeight(
        views.from_rows(stored.name, (*lead, length), views.BYTE, read_codes),
        Integer(8) if scheme == Q8_0 else scheme.element,
        views.from_rows(stored.name, (*lead, length // width), scale, read_scales),
        scheme.block,
        global_scale,
    )


@dataclass
class GgufLayout(Layout):
    has_global_scale: bool = True  # if False, nvfp4's must be 1, and is not written

    def unpack(self, model: StoredModel) -> Iterator[Tensor]:
        for stored in [tensor for tensor in model.unclaimed if tensor.dtype in _SCHEME_OF]:
            scheme = _SCHEME_OF[stored.dtype]
            factor = model.tensors.get(scale_name(stored.name)) if scheme.has_global_scale else None
            check_scale_type(factor)
            if factor and factor.count not in (1, prod(stored.shape[:-2])):
                raise misfit(factor, "not one value for each matrix")
            weight = _view_weight(stored, scheme, factor)
            values = decode(weight, model.loop)
            del model.unclaimed[stored]
            yield ScaledTensor(
                stored.name,
                values.shape,
                values.dtype,
                values.read,
                parts=(stored, factor) if factor else (stored,),
                element=scheme.name,
                weight=weight,
            )

    def obstacle(self, shape: tuple[int, ...], scheme: Scheme) -> Reason | None:
        width = BLOCKS[scheme].block
        return (
            Reason(Kind.SHAPE, f"its width is no multiple of {width}")
            if shape[-1] % width
            else None
        )

    def parts(
        self, name: str, shape: tuple[int, ...], scheme: Scheme, scale: Format
    ) -> list[StoredPart]:
        dtype = BLOCKS[scheme]
        parts = [StoredPart(name, (*shape[:-1], shape[-1] // dtype.block), dtype, 1)]
        if scheme.has_global_scale and self.has_global_scale:
            parts.append(StoredPart(scale_name(name), (1,), DType.of(FLOAT32), None))
        return parts

    def pack(self, rows: QuantizedRows, scheme: Scheme) -> list[Words]:
        dtype, head, width = BLOCKS[scheme], _scale_bytes(scheme), scheme.block[1]
        assert width
        codes = np.ascontiguousarray(rows.codes).reshape(-1)
        codes = _negate_codes(codes) if scheme == Q8_0 else _halve_codes(codes, width)
        # A whole field is copied at once, which is far quicker than its bytes would be.
        fields = np.dtype([("scales", f"V{head}"), ("codes", f"V{dtype.bits // 8 - head}")])
        blocks = np.empty(codes.size // fields["codes"].itemsize, fields)
        blocks["scales"] = rows.scales.reshape(-1).view(fields["scales"])
        blocks["codes"] = codes.reshape(-1).view(fields["codes"])
        factor = [rows.factor] if rows.factor is not None and self.has_global_scale else []
        return [blocks.view(dtype.word), *factor]


LAYOUT, WITHOUT_GLOBAL_SCALE = GgufLayout(), GgufLayout(has_global_scale=False)
