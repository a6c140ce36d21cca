"""Rows of a weight in; its elements, its scales and `Stats` out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import frexp
from typing import NamedTuple

import numpy as np

from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.stats import Norm, Stats
from fpconv.kernels.backends import compiled_loop
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.formulas import as_float
from fpconv.kernels.numba_cache import LoopSpec
from fpconv.kernels.numba_loader import Loop
from fpconv.kernels.numpy_convert import widened
from fpconv.kernels.numpy_scaled_write import NumpyPasses
from fpconv.kernels.scaled_rules import ScaleRule
from fpconv.kernels.scaled_search import CANDIDATES, STRIP, best_candidates, error_table
from fpconv.kernels.scratch import scratch

LIMIT = 2.0**120  # a larger value could decode to infinity
TILE = 1 << 19  # values: enough to make little of the many calls that a tile takes
_SECONDS_SAVED = 5e-9  # for a value, by each compiled pass
_BYTE = np.dtype(np.uint8)


class UnscalableError(ValueError):
    """No scale suits one of the values. Its text says what that value is."""


def checked_peak(peak: float) -> float:
    if not peak < LIMIT:
        raise UnscalableError("NaN" if np.isnan(peak) else f"{peak:.3g}".replace("inf", "infinity"))
    return float(peak)


def peak_of(words: Words, source: Format) -> float:
    """The largest magnitude. Raises UnscalableError."""
    words, source = _natural(words, source)
    magnitudes = np.bitwise_and(words, source.code_mask, out=scratch("a", words.dtype, words.size))
    peak = widened(magnitudes.max(keepdims=True), source, FLOAT32)
    return checked_peak(peak.view(np.float32)[0])


def natural_format(source: Format) -> Format:
    return source if source in (BFLOAT16, FLOAT16) else FLOAT32


def _natural(words: Words, source: Format) -> tuple[Words, Format]:
    """The passes take the three formats that weights come in, and the rest as float32."""
    if source == natural_format(source):
        return words, source
    narrow = scratch("narrowed", np.dtype(np.float32), words.size)
    with np.errstate(all="ignore"):
        narrow[:] = as_float(widened(words, source, carrier_of(source)))
    return narrow.view(np.uint32), FLOAT32


class Loops(NamedTuple):
    peaks: Loop
    errors: Loop
    round: Loop


@dataclass
class NumbaPasses:
    """`NumpyPasses`, compiled."""

    words: Words
    loops: Loops

    def __post_init__(self) -> None:
        self.strips = self.words.size // STRIP

    def _call(self, loop: Loop, *arguments: Words | int) -> None:
        loop(*(a if isinstance(a, int) else a.ctypes.data for a in (self.words, *arguments)))

    def peaks(self) -> Words:
        peaks = np.empty(self.strips, np.float32)
        self._call(self.loops.peaks, peaks, self.strips)
        return peaks

    def errors(self, divisors: Words, table: Words, rows: Words) -> Words:
        errors = scratch("errors", np.dtype(np.uint16), self.strips * CANDIDATES)
        self._call(self.loops.errors, divisors, table, rows, errors, self.strips)
        return errors.reshape(-1, CANDIDATES)

    def round(self, divisors: Words, peak: float, codes: Words) -> Stats:
        unit = 2.0 ** -max(frexp(peak)[1], -126)  # keeps the squares within float32's range
        figures = np.array([unit, 0, 0, 0, 0, 0, 0, 0])
        self._call(self.loops.round, divisors, codes, self.strips, figures)
        error_peak, zeros, vanished, tiny, inexact, values, errors = figures[1:].tolist()
        return Stats(
            self.words.size,
            underflow=int(vanished - zeros),
            subnormal=int(tiny - vanished),
            inexact=int(inexact),
            max_abs=peak,
            value_norm=Norm(peak, peak and values / (peak * unit) ** 2),
            error_norm=Norm(error_peak, error_peak and errors / (error_peak * unit) ** 2),
        )


class Scaled(NamedTuple):
    elements: Words  # bytes, valid until this thread's next call
    scales: Words  # codes, by rows of blocks
    stats: Stats


class ScalingKernel:
    """`elements` is the size of the whole job, by which `auto` picks the back end.

    A value over its scale is rounded to the precision of `quotient` before it is rounded to
    `element`. Only float32 is right; the others repeat what torch does in a 16-bit model.
    """

    def __init__(
        self, source: Format, element: Format, quotient: Format, backend: str, elements: int
    ) -> None:
        self.source, self.element, self.quotient = source, element, quotient
        natural = natural_format(source)
        peaks, errors, rounding = (
            compiled_loop(spec, backend, elements * _SECONDS_SAVED)
            for spec in (
                LoopSpec("numba_scaled_write.peaks_loop", (natural,), 3),
                LoopSpec("numba_scaled_write.errors_loop", (natural, element), 6),
                LoopSpec("numba_scaled_write.round_loop", (natural, element, quotient), 5),
            )
        )
        self._loops = Loops(peaks, errors, rounding) if peaks and errors and rounding else None

    def scale(
        self,
        rows: Words,
        block: tuple[int, int],
        rule: ScaleRule,
        *,
        search: bool,
        peak: float | None = None,
    ) -> Scaled:
        """Scale whole rows, from the top of a block. Raises UnscalableError.

        A block's width divides a row's, and is all of it or a multiple of STRIP. With `peak`,
        every block takes that for its own.
        """
        height, width = block
        length = rows.shape[1]
        if padding := -length % STRIP:
            padded = np.pad(rows, ((0, 0), (0, padding)))
            done = self.scale(padded, (height, width + padding), rule, search=search, peak=peak)
            elements = done.elements.reshape(padded.shape)[:, :length].reshape(-1)
            return Scaled(elements, done.scales, replace(done.stats, elements=rows.size))

        codes = scratch("codes", _BYTE, rows.size).reshape(rows.shape)
        scales, stats = [], []
        for tile in _tiles(rows.shape, block, TILE if self._loops else TILE // 4):
            part, whole = rows[tile], codes[tile].flags.c_contiguous
            out = codes[tile].reshape(-1) if whole else scratch("tile", _BYTE, part.size)
            tile_scales, tile_stats = self._scale_tile(
                part, (min(height, len(part)), width), rule, search, peak, out
            )
            if not whole:
                codes[tile] = out.reshape(part.shape)
            scales.append(tile_scales)
            stats.append(tile_stats)
        return Scaled(self._packed(codes.reshape(-1)), np.concatenate(scales), Stats.total(stats))

    def _scale_tile(
        self,
        tile: Words,
        block: tuple[int, int],
        rule: ScaleRule,
        search: bool,
        peak: float | None,
        out: Words,
    ) -> tuple[Words, Stats]:
        words, source = _natural(np.require(tile, requirements=("C", "A")).reshape(-1), self.source)
        passes = (
            NumbaPasses(words, self._loops)
            if self._loops
            else NumpyPasses(words, source, self.element, self.quotient)
        )
        blocks = _Blocks(block)
        # As integers, NaN is the largest magnitude of all.
        peaks = blocks.reduce(np.maximum, passes.peaks().view(np.uint32)).view(np.float32)
        largest = checked_peak(peaks.max())
        scales = rule.plain(peaks if peak is None else np.full_like(peaks, peak))
        with np.errstate(under="ignore"):
            if search and rule.ratios:
                table = error_table(self.element, rule.ratios)
                divisors, rows = map(
                    blocks.spread, (rule.divisors(scales), rule.ratio_rows(scales))
                )
                errors = blocks.reduce(np.add, passes.errors(divisors, table, rows))
                scales = rule.candidate(scales, best_candidates(errors))
            return scales, passes.round(blocks.spread(rule.divisors(scales)), largest, out)

    def _packed(self, codes: Words) -> Words:
        """Two fp4 codes to a byte, the first in the low bits."""
        if self.element.bits == 8:
            return codes
        pairs = codes.view("<u2")
        pairs |= np.right_shift(pairs, 4, out=scratch("a", pairs.dtype, pairs.size))
        packed = scratch("tile", _BYTE, pairs.size)
        packed[:] = pairs
        return packed


def _tiles(
    shape: tuple[int, ...], block: tuple[int, int], size: int
) -> Iterator[tuple[slice, slice]]:
    """Pieces that fit the cache, in their blocks' order: whole rows, or part of a row of blocks."""
    (rows, length), (height, width) = shape, block
    across = max(size // (height * width), 1) * width
    down = max(across // length, 1) if height == 1 else height
    for top in range(0, rows, down):
        for left in range(0, length, across):
            yield slice(top, top + down), slice(left, left + across)


class _Blocks:
    """Between an item for each strip of a tile, and one for each block."""

    def __init__(self, block: tuple[int, int]) -> None:
        self.height, self.strips = block[0], block[1] // STRIP

    def reduce(self, operation: np.ufunc, items: Words) -> Words:
        rest = items.shape[1:]
        if self.height > 1:
            items = operation.reduce(items.reshape(self.height, -1, *rest), 0, np.uint32)
        items = items.reshape(-1, self.strips, *rest)
        while (count := items.shape[1]) % 2 == 0:  # by halves, as `reduce` is slow on short axes
            items = operation(items[:, : count // 2], items[:, count // 2 :], dtype=np.uint32)
        reduced: Words = operation.reduce(items, 1, np.uint32) if count > 1 else items[:, 0]
        return reduced

    def spread(self, items: Words) -> Words:
        row = items.repeat(self.strips) if self.strips > 1 else items
        return np.tile(row, self.height) if self.height > 1 else row
