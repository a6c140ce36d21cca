"""Ranges of an array's values in C order, whatever its strides and byte order."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.kernels.conversion import Words


def as_words(array: NDArray[Any]) -> Words:
    """The same memory as unsigned integers, in the array's byte order."""
    return array.view(f"{'>' if array.dtype.byteorder == '>' else '<'}u{array.itemsize}")


def is_plain(array: NDArray[Any]) -> bool:
    """Whether a kernel can work on the array's own memory."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def read_range(array: Words, start: int, buffer: Words) -> Words:
    """`buffer.size` values from `start` on: a view where that is possible, or else `buffer`."""
    if is_plain(array):
        return array.reshape(-1)[start : start + buffer.size]
    for block, flat in _paired(array, start, buffer):
        flat[...] = block
    return buffer


def write_range(array: Words, start: int, words: Words) -> None:
    if is_plain(array):
        array.reshape(-1)[start : start + words.size] = words
        return
    for block, flat in _paired(array, start, words):
        block[...] = flat


def _paired(array: Words, start: int, flat: Words) -> Iterator[tuple[Words, Words]]:
    done = 0
    for block in _blocks(np.atleast_1d(array), start, start + flat.size):
        yield block, flat[done : done + block.size].reshape(block.shape)
        done += block.size


def _blocks(array: Words, start: int, stop: int) -> Iterator[Words]:
    """The range as slices: the rest of one row, some whole rows, and the start of another."""
    if start >= stop:
        return
    row_size = prod(array.shape[1:])
    first_whole, last = -(-start // row_size), stop // row_size
    if start % row_size:
        row = start // row_size
        yield from _blocks(array[row], start % row_size, min(stop - row * row_size, row_size))
    if first_whole < last:
        yield array[first_whole:last]
    if stop % row_size and first_whole <= last:
        yield from _blocks(array[last], 0, stop % row_size)
