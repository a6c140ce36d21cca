"""Ranges of an array's values in C order, whatever its strides and byte order."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fpconv.kernels.conversion import Words

Box = tuple[slice, ...]  # one slice for each axis
Move = Callable[[Words, int], object]  # a run of values, and the index of its first in the storage

_WINDOW = 1 << 19  # the most values of a storage that are held at once
_GAP = 2048  # reading this many values for nothing costs about as much as another call


def as_words(array: NDArray[Any]) -> Words:
    """View an array as unsigned integers, in its own byte order."""
    return array.view(f"{'>' if array.dtype.byteorder == '>' else '<'}u{array.itemsize}")


def is_plain(array: NDArray[Any]) -> bool:
    """Say whether a kernel can work on the array's own memory."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def read_range(array: Words, start: int, buffer: Words) -> Words:
    """Read `buffer.size` values from `start` on: as a view if possible, or else into `buffer`."""
    if is_plain(array):
        return array.reshape(-1)[start : start + buffer.size]
    for block, flat in _pair_blocks(array, start, buffer):
        flat[...] = block
    return buffer


def write_range(array: Words, start: int, words: Words) -> None:
    if is_plain(array):
        array.reshape(-1)[start : start + words.size] = words
        return
    for block, flat in _pair_blocks(array, start, words):
        block[...] = flat


def _pair_blocks(array: Words, start: int, flat: Words) -> Iterator[tuple[Words, Words]]:
    array = np.atleast_1d(array)
    return ((array[box], part) for box, part in boxes(array.shape, start, flat))


def boxes(shape: tuple[int, ...], start: int, flat: Words) -> Iterator[tuple[Box, Words]]:
    """Cut the range that `flat` covers into boxes, and yield each with its part of `flat`."""
    done = 0
    for box in _boxes(shape, start, start + flat.size):
        sides = [side.stop - side.start for side in box]
        yield box, flat[done : done + prod(sides)].reshape(sides)
        done += prod(sides)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Yield the rest of one row, some whole rows, and the start of another."""
    if start >= stop:
        return
    row_size = prod(shape[1:])
    first_whole, last = -(-start // row_size), stop // row_size
    if start % row_size:
        row = start // row_size
        for box in _boxes(shape[1:], start % row_size, min(stop - row * row_size, row_size)):
            yield slice(row, row + 1), *box
    if first_whole < last:
        yield slice(first_whole, last), *(slice(0, size) for size in shape[1:])
    if stop % row_size and first_whole <= last:
        for box in _boxes(shape[1:], 0, stop % row_size):
            yield slice(last, last + 1), *box


class Strided(NamedTuple):
    """Where an array lies in a storage that is not in memory. All are counted in values."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(shape: tuple[int, ...]) -> "Strided":
        sizes = [max(size, 1) for size in shape]
        return Strided(0, shape, tuple(prod(sizes[axis + 1 :]) for axis in range(len(shape))))

    @property
    def count(self) -> int:  # type: ignore[override]
        return prod(self.shape)

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def in_c_order(self) -> bool:
        expected = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    def in_storage_order(self) -> "Strided":
        """Rearrange the axes so that C order runs along the storage."""
        axes = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        return Strided(self.offset, *(tuple(part[axis] for axis in axes) for part in self[1:]))


def gather(fetch: Move, place: Strided, start: int, buffer: Words) -> Words:
    """Read a range of an array on disk into `buffer`, as `read_range` does in memory."""
    for _, _, stored, part in _fetch_runs(fetch, place, start, buffer):
        part[...] = stored
    return buffer


def scatter(fetch: Move, store: Move, place: Strided, start: int, words: Words) -> None:
    """Write a range of an array on disk. What lies between its values is written back."""
    for firsts, runs, stored, part in _fetch_runs(fetch, place, start, words):
        stored[...] = part
        for run, first in zip(runs, firsts, strict=True):
            store(run, first)


def _fetch_runs(
    fetch: Move, place: Strided, start: int, flat: Words
) -> Iterator[tuple[range, Words, Words, Words]]:
    """Read the runs of storage that hold a range, a window at a time.

    Yield where the runs start, the runs, a view of the array's values in them, and their part of
    `flat`.
    """
    axes = [axis for axis in zip(place.shape, place.strides, strict=True) if axis[0] > 1]
    shape, strides = zip(*axes or [(1, 1)], strict=True)
    for box, whole in boxes(shape, start, flat):
        offset = place.offset + sum(s.start * step for s, step in zip(box, strides, strict=True))
        for firsts, length, steps, part in _windows(offset, strides, whole):
            runs = np.empty((len(firsts), length), flat.dtype)
            for run, first in zip(runs, firsts, strict=True):
                fetch(run, first)
            in_bytes = [step * flat.itemsize for step in steps]
            yield firsts, runs, np.ndarray(part.shape, flat.dtype, runs, 0, in_bytes), part


def _windows(
    offset: int, strides: tuple[int, ...], part: Words
) -> Iterator[tuple[range, int, tuple[int, ...], Words]]:
    """Halve `part` until it lies in one run of the storage, or in one for each of its rows."""
    axis = max(range(part.ndim), key=lambda axis: (part.shape[axis] > 1, strides[axis]))
    rows, step = part.shape[axis], strides[axis]
    extent = Strided(0, part.shape, strides).end
    row = extent - (rows - 1) * step
    if row <= 4 * part.size // rows + _GAP:
        if step <= row + _GAP and extent <= _WINDOW:
            yield range(offset, offset + 1), extent, strides, part
            return
        if step > row + _GAP and rows * row <= _WINDOW:
            packed = (*strides[:axis], row, *strides[axis + 1 :])
            yield range(offset, offset + rows * step, step), row, packed, part
            return
    first, second = np.split(part, [rows // 2], axis)
    yield from _windows(offset, strides, first)
    yield from _windows(offset + rows // 2 * step, strides, second)
