"""Elements times scales, a range at a time.

Products are formed in float64, where they are exact, so the cast that follows is the only rounding.
(A quotient by a global scale is rounded, too finely to change any narrower result.)
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import FLOAT64, Format
from fpconv.core.schemes import PER_TENSOR, Block, extents, grid
from fpconv.kernels.compiled import CompiledLoop, LoopSpec, compiled_loop
from fpconv.kernels.conversion import Words
from fpconv.kernels.numpy_convert import widen_words
from fpconv.kernels.threads import scratch
from fpconv.quant.views import from_rows, reshaped, rows_of, transposed

_INDEX, _DOUBLE = np.dtype(np.intp), np.dtype(np.float64)
DECODED = DType.of(FLOAT64)


class Integer(NamedTuple):
    """Signed, and stored with half its range added."""

    bits: int

    @property
    def name(self) -> str:
        return f"int{self.bits}"


LoopChooser = Callable[[Format | Integer], CompiledLoop | None]


@dataclass(frozen=True)
class Encoded:
    """A weight's parts as plain rows, whatever their layout was."""

    codes: Tensor  # [..., N, K], one element to a byte
    element: Format | Integer
    scales: Tensor  # one for each block of each matrix, or just one
    block: Block
    global_scale: Tensor | None = None  # one for each matrix, or just one
    divides: bool = False
    zero_points: Tensor | None = None  # codes, one for each scale

    def transposed(self, slot: str) -> "Encoded":
        """For a single matrix."""
        shape = (1, 1) if self.scales.count == 1 else grid(self.block, *self.codes.shape)
        zeros = self.zero_points
        return replace(
            self,
            codes=transposed(self.codes, f"{slot} codes"),
            scales=transposed(reshaped(self.scales, *shape), f"{slot} scales"),
            block=(self.block[1], self.block[0]),
            zero_points=zeros and transposed(reshaped(zeros, *shape), f"{slot} zeros"),
        )


@cache
def _values_by_code(element: Format | Integer) -> Words:
    codes = np.arange(256, dtype=np.uint8) & (1 << element.bits) - 1
    if isinstance(element, Integer):
        return codes - float(1 << element.bits - 1)
    return widen_words(codes, element, FLOAT64).view(_DOUBLE).copy()


def floats(words: Words, dtype: DType) -> Words:
    assert dtype.format
    wide = widen_words(words.reshape(-1), dtype.format, FLOAT64, "scales")
    return wide.view(_DOUBLE).reshape(words.shape).copy()


def loop_chooser(backend: str, elements: int) -> LoopChooser:
    """One choice of back end for a whole model's weights, made when the first is read."""

    @cache
    def choose(element: Format | Integer) -> CompiledLoop | None:
        kind = element.bits if isinstance(element, Integer) else element
        spec = LoopSpec("numba_scaled.scaling_loop", (kind,), 7)
        return compiled_loop(spec, backend, elements * 2e-9)

    return choose


def decoded(encoded: Encoded, compiled: LoopChooser) -> Tensor:
    codes = encoded.codes
    if encoded.scales.count == 1 and not (encoded.zero_points or encoded.global_scale):
        return Tensor(codes.name, codes.shape, DECODED, _Decoder(encoded, compiled).any_range)
    return from_rows(codes.name, codes.shape, DECODED, _Decoder(encoded, compiled).rows)


class _Decoder:
    def __init__(self, encoded: Encoded, compiled: LoopChooser) -> None:
        self.encoded, self.compiled = encoded, compiled
        *_, self.height, self.length = (1, 1, *encoded.codes.shape)
        block = encoded.block
        if encoded.scales.count == 1:  # it is shared by all the matrices
            block, self.height = PER_TENSOR, encoded.codes.count // max(self.length, 1)
        self.block_height, self.block_width = extents(block, self.height, self.length)
        self.grid_rows, self.grid_columns = grid(block, self.height, self.length)

    def any_range(self, start: int, buffer: Words) -> Words:
        """With one scale, rows do not matter, and one may be far longer than a chunk."""
        codes = self.encoded.codes.read(start, np.empty(buffer.size, np.uint8))
        scale = floats(self.encoded.scales.read_all(), self.encoded.scales.dtype)
        values = self._products(codes[None], codes.size, scale[None], np.zeros(1, _INDEX))
        return values.reshape(-1).view(buffer.dtype)

    def rows(self, first: int, stop: int) -> Words:
        encoded = self.encoded
        matrix, row = np.divmod(np.arange(first, stop), self.height)
        scale_rows = matrix * self.grid_rows + row // self.block_height
        span = int(scale_rows[0]), int(scale_rows[-1]) + 1
        scale_rows -= span[0]
        scales = floats(self._grid_rows(encoded.scales, *span), encoded.scales.dtype)
        codes = rows_of(encoded.codes, first, stop)
        values = self._products(codes, self.block_width, scales, scale_rows)
        with np.errstate(all="ignore"):
            if encoded.zero_points:
                zeros = self._grid_rows(encoded.zero_points, *span)
                offsets = _values_by_code(encoded.element)[zeros] * scales
                _by_block(np.subtract, values, self.block_width, offsets[scale_rows])
            if overall := encoded.global_scale:
                factors = floats(overall.read_all(), overall.dtype)
                apply = np.divide if encoded.divides else np.multiply
                apply(values, factors[matrix, None] if factors.size > 1 else factors, out=values)
        return values

    def _grid_rows(self, tensor: Tensor, first: int, stop: int) -> Words:
        flat = reshaped(tensor, tensor.count // self.grid_columns, self.grid_columns)
        return rows_of(flat, first, stop)

    def _products(self, codes: Words, width: int, scales: Words, scale_rows: Words) -> Words:
        """`scale_rows` says which row of `scales` each row of `codes` uses."""
        element = self.encoded.element
        values = scratch("decoded", _DOUBLE, codes.size).reshape(codes.shape)
        if loop := self.compiled(element):
            starts = scale_rows.astype(np.int64) * scales.shape[1]
            arrays = (np.ascontiguousarray(codes), scales, starts, values)
            loop(*(array.ctypes.data for array in arrays), *codes.shape, width)
            return values
        table = _values_by_code(element)  # first, as making it uses the same scratch
        indices = scratch("indices", _INDEX, codes.size).reshape(codes.shape)
        indices[...] = codes
        table.take(indices, out=values, mode="wrap")
        with np.errstate(all="ignore"):
            _by_block(np.multiply, values, width, scales[scale_rows])
        return values


def _by_block(apply: np.ufunc, values: Words, width: int, operands: Words) -> None:
    """In place, with an operand for each `width` values of a row. The last few may be fewer."""
    whole = values.shape[1] // width
    blocks = values[:, : whole * width].reshape(len(values), whole, width)
    apply(blocks, operands[:, :whole, None], out=blocks)
    if whole < operands.shape[1]:
        rest = values[:, whole * width :]
        apply(rest, operands[:, whole:], out=rest)
