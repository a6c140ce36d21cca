"""Tensors that rearrange another as it is read, so that every layout decodes as plain rows."""

import threading
from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.kernels.conversion import Words, spread_nibbles

BYTE = DType("uint8", 8)
TILE_ROWS, TILE_COLUMNS = 128, 4  # of cuBLAS's layout for block scales

Rows = Callable[[int, int], Words]  # (first, stop) -> those rows, counted through every matrix
_last_matrices = threading.local()


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def from_rows(name: str, shape: tuple[int, ...], dtype: DType, rows: Rows) -> Tensor:
    """Make a tensor of a function that gives whole rows."""

    def read(start: int, buffer: Words) -> Words:
        first, skipped = divmod(start, shape[-1])
        stop = -(-(start + buffer.size) // shape[-1])
        return rows(first, stop).reshape(-1)[skipped : skipped + buffer.size].view(buffer.dtype)

    return Tensor(name, shape, dtype, read)


def rows_of(tensor: Tensor, first: int, stop: int) -> Words:
    length = tensor.shape[-1]
    buffer = np.empty((stop - first) * length, tensor.dtype.word)
    return tensor.read(first * length, buffer).reshape(-1, length)


def by_matrix(first: int, stop: int, height: int) -> Iterator[tuple[int, slice, slice]]:
    """Split a range of rows: yield each matrix's index, its rows, and their place in the range."""
    for index in range(first // height, -(-stop // height)):
        top = index * height
        start, end = max(first, top), min(stop, top + height)
        yield index, slice(start - top, end - top), slice(start - first, end - first)


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    return Tensor(tensor.name, shape, tensor.dtype, tensor.read)


def sliced(tensor: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    """View the values from `offset` on, in C order, as a tensor of this shape."""
    return Tensor(tensor.name, shape, tensor.dtype, lambda at, out: tensor.read(offset + at, out))


def retyped(tensor: Tensor, dtype: DType) -> Tensor:
    return Tensor(tensor.name, tensor.shape, dtype, tensor.read)


def _mapped(tensor: Tensor, length: int, dtype: DType, change: Callable[[Words], Words]) -> Tensor:
    """Turn each row into one of `length` values."""
    shape = (*tensor.shape[:-1], length)
    return from_rows(tensor.name, shape, dtype, lambda *span: change(rows_of(tensor, *span)))


def picked_columns(tensor: Tensor, columns: Callable[[], Words], length: int) -> Tensor:
    """Pick columns by index. `columns` is called for each read, so no indices stay in memory."""
    return _mapped(tensor, length, tensor.dtype, lambda rows: rows.take(columns(), axis=1))


def cropped(tensor: Tensor, length: int) -> Tensor:
    """Drop the padding at the end of each row."""
    if length == tensor.shape[-1]:
        return tensor
    return _mapped(tensor, length, tensor.dtype, lambda rows: rows[:, :length].copy())


def whole_rows(tensor: Tensor) -> Tensor:
    """Read whole rows only, as a file's 4-bit values can only be read from a byte's edge."""
    return _mapped(tensor, tensor.shape[-1], BYTE, lambda rows: rows)


def unpacked(tensor: Tensor, bits: int, *, high_first: bool = False) -> Tensor:
    """Spread the 4-bit or 8-bit fields of each word one to a byte, the lowest first."""

    def split(rows: Words) -> Words:
        fields = rows.view(np.uint8)
        if bits == 4:
            return spread_nibbles(fields << 4 | fields >> 4 if high_first else fields)
        return fields

    return _mapped(tensor, tensor.shape[-1] * tensor.dtype.bits // bits, BYTE, split)


def unpacked_rows(tensor: Tensor, bits: int) -> Tensor:
    """Spread the fields of each word one to a byte, where they belong to successive rows."""
    *lead, height, length = tensor.shape
    per_word = tensor.dtype.bits // bits
    shifts = np.arange(0, tensor.dtype.bits, bits, dtype=tensor.dtype.word)[:, None]

    def rows(first: int, stop: int) -> Words:
        words = rows_of(tensor, first // per_word, -(-stop // per_word))
        fields: Words = (words[:, None] >> shifts & (1 << bits) - 1).astype(np.uint8, copy=False)
        return fields.reshape(-1, length)[first % per_word :][: stop - first]

    return from_rows(tensor.name, (*lead, height * per_word, length), BYTE, rows)


def first_rows(tensor: Tensor, height: int) -> Tensor:
    """Drop the padding below each matrix."""
    *lead, stored, length = tensor.shape
    flat = cropped(reshaped(tensor, *lead, stored * length), height * length)
    return reshaped(flat, *lead, height, length)


def transposed(tensor: Tensor, slot: str) -> Tensor:
    """Transpose each matrix. A thread keeps the one that it last read, under the name `slot`."""
    *lead, height, length = tensor.shape

    def matrix(index: int) -> Words:
        kept: dict[str, tuple[tuple[Tensor, int], Words]] = vars(_last_matrices)
        if slot not in kept or kept[slot][0] != (tensor, index):
            kept.pop(slot, None)
            kept[slot] = (tensor, index), rows_of(tensor, index * height, (index + 1) * height)
        return kept[slot][1]

    def rows(first: int, stop: int) -> Words:
        out = np.empty((stop - first, height), tensor.dtype.word)
        for index, columns, place in by_matrix(first, stop, length):
            out[place] = matrix(index)[:, columns].T
        return out

    return from_rows(tensor.name, (*lead, length, height), tensor.dtype, rows)


def unswizzled(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Read scales of this shape from padded tiles. Raise ValueError if they do not fit.

    The tiles are those of the cuBLAS manual's "1D Block Scaling Factors Layout".
    """
    bands = round_up(prod(shape[:-1]), TILE_ROWS) // TILE_ROWS
    tiles, rest = divmod(scale.count, max(bands, 1) * TILE_ROWS * TILE_COLUMNS)
    width = tiles * TILE_COLUMNS
    if rest or not shape[-1] <= width <= round_up(shape[-1], 16):
        raise ValueError(
            f"{scale.name} has the shape {list(scale.shape)}, which is not {list(shape)} in tiles"
        )
    stored = reshaped(scale, bands, TILE_ROWS * width)

    def rows(first: int, stop: int) -> Words:
        # A tile lists rows 0, 32, 64 and 96, then rows 1, 33, 65 and 97, and so on.
        read = rows_of(stored, first // TILE_ROWS, -(-stop // TILE_ROWS))
        plain = read.reshape(-1, tiles, 32, 4, TILE_COLUMNS).transpose(0, 3, 2, 1, 4)
        return plain.reshape(-1, width)[first % TILE_ROWS :][: stop - first, : shape[-1]].copy()

    return from_rows(scale.name, shape, scale.dtype, rows)


def stacked(name: str, matrices: list[list[Tensor]]) -> Tensor:
    """Stack matrices along a new first axis. Those of each inner list lie side by side."""
    (height, length), dtype = matrices[0][0].shape, matrices[0][0].dtype
    sides = len(matrices[0])

    def rows(first: int, stop: int) -> Words:
        out = np.empty((stop - first, sides, length), dtype.word)
        for index, within, place in by_matrix(first, stop, height):
            for side, matrix in enumerate(matrices[index]):
                out[place, side] = rows_of(matrix, within.start, within.stop)
        return out

    return from_rows(name, (len(matrices), height, sides * length), dtype, rows)
