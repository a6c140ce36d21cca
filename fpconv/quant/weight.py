"""A quantised weight, whatever its layout was, and its decoding a range at a time.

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
    """A signed integer element, which is stored with half its range added."""

    bits: int

    @property
    def name(self) -> str:
        return f"int{self.bits}"


LoopChooser = Callable[[Format | Integer], CompiledLoop | None]


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight's codes and scales as plain rows. Nothing is read until it is asked for."""

    codes: Tensor  # [..., N, K], one element to a byte
    element: Format | Integer
    scales: Tensor  # one for each block of each matrix, or just one
    block: Block
    global_scale: Tensor | None = None  # one for each matrix, or just one
    divides: bool = False  # the global scale is a divisor, and not a factor
    zero_points: Tensor | None = None  # codes, one for each scale

    def transposed(self, slot: str) -> "QuantizedWeight":
        """Transpose a single matrix. `slot` is as for `views.transposed`."""
        shape = (1, 1) if self.scales.count == 1 else grid(self.block, *self.codes.shape)
        zeros = self.zero_points
        return replace(
            self,
            codes=transposed(self.codes, f"{slot} codes"),
            scales=transposed(reshaped(self.scales, *shape), f"{slot} scales"),
            block=(self.block[1], self.block[0]),
            zero_points=zeros and transposed(reshaped(zeros, *shape), f"{slot} zeros"),
        )


@dataclass(slots=True, eq=False, kw_only=True)
class ScaledTensor(Tensor):
    """A quantised weight, presented as its decoded values."""

    weight: QuantizedWeight  # whose codes may have another shape, if they are padded or flattened


class QuantizedRows(NamedTuple):
    """Whole rows of a weight in one of our schemes, as words that a layout can pack."""

    codes: Words  # bytes; two fp4 codes of a row share one, the first in the low bits
    scales: Words  # by rows of blocks, or just one
    global_scale: Words | None = None  # one float32
    divides: bool = True  # the global scale is a divisor, and not a factor
    shape: tuple[int, ...] = ()  # of the whole weight, which a packer fills in

    @property
    def divisor(self) -> Words | None:
        return self.global_scale if self.divides else _reciprocal(self.global_scale)

    @property
    def factor(self) -> Words | None:
        return _reciprocal(self.global_scale) if self.divides else self.global_scale


def _reciprocal(words: Words | None) -> Words | None:
    return None if words is None else (1 / words.view(np.float32)).view(np.uint32)


@cache
def _values_by_code(element: Format | Integer) -> Words:
    codes = np.arange(256, dtype=np.uint8) & (1 << element.bits) - 1
    if isinstance(element, Integer):
        return codes - float(1 << element.bits - 1)
    return widen_words(codes, element, FLOAT64).view(_DOUBLE).copy()


def to_float64(words: Words, dtype: DType) -> Words:
    assert dtype.format
    wide = widen_words(words.reshape(-1), dtype.format, FLOAT64, "scales")
    return wide.view(_DOUBLE).reshape(words.shape).copy()


def loop_chooser(backend: str, elements: int) -> LoopChooser:
    """Choose one back end for a whole model's weights, when the first is read."""

    @cache
    def choose(element: Format | Integer) -> CompiledLoop | None:
        kind = element.bits if isinstance(element, Integer) else element
        spec = LoopSpec("numba_scaled.scaling_loop", (kind,), 7)
        return compiled_loop(spec, backend, elements * 2e-9)

    return choose


def decode(weight: QuantizedWeight, compiled: LoopChooser) -> Tensor:
    """View a weight as its float64 values."""
    codes = weight.codes
    if weight.scales.count == 1 and not (weight.zero_points or weight.global_scale):
        return Tensor(codes.name, codes.shape, DECODED, _Decoder(weight, compiled).any_range)
    return from_rows(codes.name, codes.shape, DECODED, _Decoder(weight, compiled).rows)


class _Decoder:
    def __init__(self, weight: QuantizedWeight, compiled: LoopChooser) -> None:
        self.weight, self.compiled = weight, compiled
        *_, self.height, self.length = (1, 1, *weight.codes.shape)
        block = weight.block
        if weight.scales.count == 1:  # it is shared by all the matrices
            block, self.height = PER_TENSOR, weight.codes.count // max(self.length, 1)
        self.block_height, self.block_width = extents(block, self.height, self.length)
        self.grid_rows, self.grid_columns = grid(block, self.height, self.length)

    def any_range(self, start: int, buffer: Words) -> Words:
        """Decode under a single scale, where a row may be far longer than a chunk."""
        codes = self.weight.codes.read(start, np.empty(buffer.size, np.uint8))
        scale = to_float64(self.weight.scales.read_all(), self.weight.scales.dtype)
        values = self._products(codes[None], codes.size, scale[None], np.zeros(1, _INDEX))
        return values.reshape(-1).view(buffer.dtype)

    def rows(self, first: int, stop: int) -> Words:
        weight = self.weight
        matrix, row = np.divmod(np.arange(first, stop), self.height)
        scale_rows = matrix * self.grid_rows + row // self.block_height
        span = int(scale_rows[0]), int(scale_rows[-1]) + 1
        scale_rows -= span[0]
        scales = to_float64(self._grid_rows(weight.scales, *span), weight.scales.dtype)
        codes = rows_of(weight.codes, first, stop)
        values = self._products(codes, self.block_width, scales, scale_rows)
        with np.errstate(all="ignore"):
            if weight.zero_points:
                zeros = self._grid_rows(weight.zero_points, *span)
                offsets = _values_by_code(weight.element)[zeros] * scales
                _by_block(np.subtract, values, self.block_width, offsets[scale_rows])
            if overall := weight.global_scale:
                factors = to_float64(overall.read_all(), overall.dtype)
                apply = np.divide if weight.divides else np.multiply
                apply(values, factors[matrix, None] if factors.size > 1 else factors, out=values)
        return values

    def _grid_rows(self, tensor: Tensor, first: int, stop: int) -> Words:
        flat = reshaped(tensor, tensor.count // self.grid_columns, self.grid_columns)
        return rows_of(flat, first, stop)

    def _products(self, codes: Words, width: int, scales: Words, scale_rows: Words) -> Words:
        """Multiply codes by scales. `scale_rows` gives the row of `scales` for each of `codes`."""
        element = self.weight.element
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
    """Apply in place, with an operand for each `width` values of a row or what is left of it."""
    whole = values.shape[1] // width
    blocks = values[:, : whole * width].reshape(len(values), whole, width)
    apply(blocks, operands[:, :whole, None], out=blocks)
    if whole < operands.shape[1]:
        rest = values[:, whole * width :]
        apply(rest, operands[:, whole:], out=rest)
