"""One matrix in a scheme, held in memory: its plain rounding, and the values that it stands for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import FLOAT32, Format
from fpconv.core.schemes import Scheme, extents, grid
from fpconv.kernels.conversion import Words, carrier_of, join_nibbles, spread_nibbles
from fpconv.kernels.formulas import as_float
from fpconv.kernels.kernel import CHUNK
from fpconv.kernels.numpy_convert import widen_words
from fpconv.quant import views
from fpconv.quant.encode import Amax, WeightEncoder

_FLOAT32 = DType.of(FLOAT32)


def to_float32(words: Words, fmt: Format) -> Words:
    values, flat = np.empty(words.size, np.float32), words.reshape(-1)
    for at in range(0, words.size, CHUNK):  # so that the scratch stays small
        wide = widen_words(flat[at : at + CHUNK], fmt, carrier_of(fmt), "calibration")
        values[at : at + CHUNK] = as_float(wide)
    return values.reshape(words.shape)


@cache
def _code_by_leading_bits(fmt: Format) -> Words:
    codes, table = np.arange(1 << fmt.bits, dtype=np.uint8), np.zeros(1 << 16, np.uint8)
    table[to_float32(codes, fmt).view(np.uint32) >> 16] = codes
    return table


def encode_exactly(values: Words, fmt: Format) -> Words:
    """Give the codes of float32 values that a format of up to 8 bits holds."""
    return _code_by_leading_bits(fmt).take(values.view(np.uint32) >> 16)


def pack(elements: Words, scheme: Scheme) -> Words:
    return elements if scheme.per_byte == 1 else join_nibbles(elements)


def unpack(packed: Words, scheme: Scheme) -> Words:
    return packed if scheme.per_byte == 1 else spread_nibbles(packed)


@dataclass(frozen=True)
class Codes:
    """A value is its element times its block's scale, over the divisor."""

    scheme: Scheme
    elements: Words  # [outputs, inputs], one to a byte
    scales: Words  # by rows of blocks
    scale_format: Format
    divisor: float  # the global scale, or 1

    @property
    def block(self) -> tuple[int, int]:
        return extents(self.scheme.block, *self.elements.shape)

    def transposed(self) -> "Codes":
        scheme = replace(self.scheme, block=self.scheme.block[::-1])
        return replace(self, scheme=scheme, elements=self.elements.T, scales=self.scales.T)

    def spread(self, rows: slice | Words) -> Words:
        """Give each element of some rows its block's scale."""
        (height, width), (outputs, inputs) = self.block, self.elements.shape
        scales = to_float32(self.scales[np.arange(outputs)[rows] // height], self.scale_format)
        return scales.repeat(width, axis=1)[:, :inputs]

    def values(self, rows: slice | Words) -> Words:
        element = self.scheme.element
        table = to_float32(np.arange(1 << element.bits, dtype=np.uint8), element)
        values: Words = table.take(self.elements[rows])
        values *= self.spread(rows)
        values /= np.float32(self.divisor)
        return values


def count_matrices(encoder: WeightEncoder) -> int:
    """Count the matrices that a tensor is written as. An expert may be two: gate and up."""
    return encoder.tensor.count // prod(encoder.packer.shape[-2:])


class PlainRounder:
    """Rounds matrices as a cast without calibration does. `change` gives tensors other values."""

    def __init__(self, change: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        self._change = change
        self._amax_of = cache(lambda where, tensor: Amax(where, change(tensor))())

    def round(self, encoder: WeightEncoder, expert: int) -> Iterator[tuple[int, Words, Codes]]:
        """Yield each matrix of one expert, or a plain weight: its number, values and codes."""
        scheme, tensor, (height, width) = encoder.scheme, encoder.tensor, encoder.tensor.shape[-2:]
        assert tensor.dtype.format
        own = views.sliced(self._change(tensor), expert * height * width, (height, width))
        if encoder.stack:
            amax = Amax(encoder.where, own)()
        else:
            amax = max(self._amax_of(encoder.where, each) for each in (tensor, *encoder.fused))
        words = views.rows_of(own, 0, height)
        upright = words.T if encoder.stack and encoder.stack.transposed else words
        matrices = np.split(np.ascontiguousarray(upright), len(upright) // encoder.packer.shape[-2])
        for number, matrix in enumerate(matrices, expert * len(matrices)):
            rows, _ = encoder.quantize(matrix, 0, amax)
            codes = Codes(
                scheme,
                unpack(rows.codes.reshape(len(matrix), -1).copy(), scheme),
                rows.scales.reshape(grid(scheme.block, *matrix.shape)).copy(),
                encoder.packer.scale_format,
                1.0 if rows.divisor is None else float(rows.divisor.view(np.float32)[0]),
            )
            yield number, to_float32(matrix, tensor.dtype.format), codes


def view_decoded(encoder: WeightEncoder, codes_of: Callable[[int], Codes]) -> Tensor:
    """View the values of a tensor's matrices, which are got by number, in the tensor's shape."""
    height, tensor = encoder.packer.shape[-2], encoder.tensor

    def rows(first: int, stop: int) -> Words:
        spans = views.by_matrix(first, stop, height)
        return np.concatenate([codes_of(number).values(own) for number, own, _ in spans])

    if encoder.stack and encoder.stack.transposed:
        experts, inputs, outputs = tensor.shape
        upright = views.from_rows(tensor.name, (experts, outputs, inputs), _FLOAT32, rows)
        return views.transposed(upright, "calibrated")
    return views.from_rows(tensor.name, tensor.shape, _FLOAT32, rows)
