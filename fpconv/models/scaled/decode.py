"""Elements times scales, a range at a time.

Products are formed in float64, where they are exact, so the cast that follows is the only rounding.
(A quotient by a global scale is rounded, too finely to change any narrower result.)
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.formats import FLOAT64, Format, get_format
from fpconv.kernels import numba_calls
from fpconv.kernels.backends import compiled_loop
from fpconv.kernels.conversion import Words
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_loader import Loop
from fpconv.kernels.numpy_convert import widened
from fpconv.kernels.scratch import scratch
from fpconv.models.scaled.layouts import Layout
from fpconv.models.scaled.schemes import PER_TENSOR, Block

_E8M0 = get_format("e8m0")
_BYTE, _INDEX, _DOUBLE = np.dtype(np.uint8), np.dtype(np.intp), np.dtype(np.float64)
_expert = threading.local()


@cache
def _values_by_byte(element: Format) -> Words:
    """For fp4, each item is a pair: the low nibble's value, then the high one's."""
    byte = np.arange(256, dtype=np.uint8)
    codes = byte if element.bits == 8 else np.stack([byte & 15, byte >> 4], axis=1).reshape(-1)
    return widened(codes, element, FLOAT64).copy().view(f"V{64 // element.bits}")


def _looked_up(packed: Words, element: Format) -> Words:
    table = _values_by_byte(element)
    indices = scratch("indices", _INDEX, packed.size)
    indices.reshape(packed.shape)[...] = packed
    values = table.take(indices, out=scratch("decoded", table.dtype, packed.size), mode="wrap")
    return values.view(_DOUBLE)


def _floats(scale: Tensor, start: int, count: int) -> Words:
    words = scale.read(start, np.empty(count, scale.dtype.word))
    return widened(words, scale.dtype.format or _E8M0, FLOAT64, "scales").view(_DOUBLE).copy()


def loop_chooser(backend: str, elements: int) -> Callable[[Format], Loop | None]:
    """One choice of back end for a whole model's fp8 weights, made when the first is read."""

    @cache
    def choose(element: Format) -> Loop | None:
        return compiled_loop(
            LoopSpec("numba_scaled_read.scaling_loop", (element,)), backend, elements * 2e-9
        )

    return choose


class ScaledWeight:
    """Raises ValueError if the shapes and types do not fit together."""

    dtype = DType.of(FLOAT64)

    def __init__(
        self,
        weight: Tensor,
        element: Format,
        layout: Layout,
        scales: Sequence[Tensor],
        blocks: Sequence[Block],
        compiled: Callable[[Format], Loop | None],
    ) -> None:
        self.compiled = compiled
        self.weight, self.element, self.layout, self.scale = weight, element, layout, scales[0]
        self.per_byte = 8 // element.bits
        shape = weight.shape
        if layout.grouped_axis:
            if len(shape) < 3 or shape[-1] * self.per_byte != layout.group:
                raise ValueError(
                    f"{weight.name} has the shape {list(shape)}, not [..., N, K/32, 16]"
                )
            shape = (*shape[:-2], shape[-2] * shape[-1])
        *self.lead, self.rows, row_bytes = (1,) * (2 - len(shape)) + shape
        self.columns = row_bytes * self.per_byte
        matrix = (self.columns, self.rows) if layout.grouped_axis else (self.rows, self.columns)
        self.shape = (*self.lead, *matrix)[-len(shape) :] if shape else ()

        for scale in scales:
            if scale.dtype.format is None and scale.dtype.name != "uint8":
                raise ValueError(
                    f"{scale.name} is {scale.dtype.name}, which is no type for a scale"
                )
        if layout.group and (layout.group == 32) != (self.scale.dtype.name != "float8_e4m3fn"):
            raise ValueError(
                f"{self.scale.name} is {self.scale.dtype.name}, "
                "so a global scale is missing or astray"
            )
        self.block = self._fitting(blocks)
        self.global_scale = None
        if len(scales) > 1:
            if scales[1].count != 1:
                raise ValueError(
                    f"{scales[1].name} has the shape {list(scales[1].shape)}, not one value"
                )
            self.global_scale = _floats(scales[1], 0, 1)[0]

    def _extents(self, block: Block) -> tuple[int, int]:
        rows, columns = max(self.rows, 1), max(self.columns, 1)
        return min(block[0] or rows, rows), min(block[1] or columns, columns)

    def _grid(self, block: Block) -> tuple[int, ...]:
        rows, columns = self._extents(block)
        return (*self.lead, -(-self.rows // rows), -(-self.columns // columns))

    def _fitting(self, blocks: Sequence[Block]) -> Block:
        if self.scale.count == 1 and PER_TENSOR in blocks:
            return PER_TENSOR
        padded = self.scale.shape + (1,) * (len(self.lead) + 2 - len(self.scale.shape))
        fitting = {self._extents(block): block for block in blocks if self._grid(block) == padded}
        if len(fitting) != 1:
            wanted = " or ".join(dict.fromkeys(str(list(self._grid(block))) for block in blocks))
            cause = (
                "which fits several block sizes" if fitting else f"but its weight needs {wanted}"
            )
            raise ValueError(f"{self.scale.name} has the shape {list(self.scale.shape)}, {cause}")
        return fitting.popitem()[1]

    def read(self, start: int, buffer: Words) -> Words:
        if self.scale.count == 1 and not self.layout.group:
            values = _looked_up(self._bytes(start, buffer.size), self.element)
            return self._times(values, _floats(self.scale, 0, 1)).view(buffer.dtype)
        length = self.shape[-1]
        first, stop = start // length, -(-(start + buffer.size) // length)
        decode = self._transposed_rows if self.layout.grouped_axis else self._rows
        skipped = start - first * length
        return decode(first, stop).reshape(-1)[skipped : skipped + buffer.size].view(buffer.dtype)

    def _bytes(self, start: int, count: int) -> Words:
        return self.weight.read(start, scratch("packed", _BYTE, count))

    def _times(self, values: Words, scales: Words) -> Words:
        with np.errstate(all="ignore"):
            values *= scales
            if self.global_scale is not None:
                apply = np.divide if self.layout.divides else np.multiply
                apply(values, self.global_scale, out=values)
        return values

    def _rows(self, first: int, stop: int) -> Words:
        """Rows are counted through all the matrices."""
        row_bytes = self.columns // self.per_byte
        packed = self._bytes(first * row_bytes, (stop - first) * row_bytes)

        height, width = self._extents(self.block)
        *_, grid_rows, grid_columns = self._grid(self.block)
        matrix, row = np.divmod(np.arange(first, stop), self.rows)
        scale_rows = matrix * grid_rows + row // height
        lowest, count = int(scale_rows[0]), int(scale_rows[-1] - scale_rows[0]) + 1
        scales = _floats(self.scale, lowest * grid_columns, count * grid_columns)
        scales = scales.reshape(count, grid_columns)[scale_rows - lowest]

        if self.per_byte == 1 and (loop := self.compiled(self.element)):
            values = scratch("decoded", _DOUBLE, packed.size)
            numba_calls.scale_rows(loop, packed.reshape(-1, self.columns), values, width, scales)
            return values
        values = _looked_up(packed, self.element).reshape(-1, self.columns)
        whole = self.columns // width  # the last block of a row may be partial
        self._times(values[:, : whole * width].reshape(-1, whole, width), scales[:, :whole, None])
        if whole < grid_columns:
            self._times(values[:, whole * width :], scales[:, whole:])
        return values

    def _transposed_rows(self, first: int, stop: int) -> Words:
        """Each dense row is a column of a stored matrix."""
        group = self.layout.group or 1
        out = scratch("transposed", _DOUBLE, (stop - first) * self.rows).reshape(-1, self.rows)
        at = first
        while at < stop:
            matrix, column = divmod(at, self.columns)
            index, within = divmod(column, group)
            count = min(group - within, stop - at)
            packed, scales = self._stored_matrix(matrix)
            pairs = _looked_up(packed[:, index], self.element).reshape(self.rows, group)
            piece = out[at - first : at - first + count]
            piece[...] = pairs[:, within : within + count].T
            self._times(piece, scales[:, index])
            at += count
        return out

    def _stored_matrix(self, matrix: int) -> tuple[Words, Words]:
        """One expert's bytes and scales, which this thread keeps until it needs another's."""
        if getattr(_expert, "key", None) != (self, matrix):
            grid = self._grid(self.block)[-2:]
            size = self.rows * self.columns // self.per_byte
            packed = self.weight.read(matrix * size, scratch("expert", _BYTE, size))
            scales = _floats(self.scale, matrix * prod(grid), prod(grid))
            _expert.key, _expert.data = (
                (self, matrix),
                (packed.reshape(*grid, -1), scales.reshape(grid)),
            )
        data: tuple[Words, Words] = _expert.data
        return data
