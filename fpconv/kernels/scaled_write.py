"""Encoding rows of a weight as elements and block scales, and counting what it cost.

A tile of rows takes three passes over its strips of 16 values: find each amax, score the candidate
scales, and round. Each back end has its own passes, and `scaled_rules` chooses the scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import frexp
from typing import NamedTuple

import numpy as np

from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.core.stats import Norm, Stats
from fpconv.kernels.compiled import CompiledLoop, LoopSpec, compiled_loop
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.formulas import as_float
from fpconv.kernels.numpy_convert import norm_of, widen_words
from fpconv.kernels.scaled_rules import (
    CANDIDATES,
    QUOTIENT_SHIFT,
    QUOTIENTS,
    STRIP,
    ScaleRule,
    best_candidates,
    error_table,
    place_offset,
)
from fpconv.kernels.threads import scratch

LIMIT = 2.0**120  # a larger value could decode to infinity
TILE = 1 << 19  # values: enough to make little of the many calls that a tile takes
_SECONDS_SAVED = 5e-9  # for a value, by each compiled pass
_U1, _U2, _U4, _INDEX = map(np.dtype, (np.uint8, np.uint16, np.uint32, np.intp))
_ENTRY = np.dtype(f"V{2 * CANDIDATES}")


class UnscalableError(ValueError):
    """No scale suits one of the values. Its text says what that value is."""


def _check_amax(amax: float) -> float:
    if not amax < LIMIT:
        raise UnscalableError("NaN" if np.isnan(amax) else f"{amax:.3g}".replace("inf", "infinity"))
    return float(amax)


def find_amax(words: Words, source: Format) -> float:
    """Find the largest magnitude. Raise UnscalableError if no scale could hold it."""
    words, source = _to_natural(words, source)
    magnitudes = np.bitwise_and(words, source.code_mask, out=scratch("a", words.dtype, words.size))
    amax = widen_words(magnitudes.max(keepdims=True), source, FLOAT32)
    return _check_amax(amax.view(np.float32)[0])


def natural_format(source: Format) -> Format:
    """Return the format in which the passes read `source`: its own, or else float32."""
    return source if source in (BFLOAT16, FLOAT16) else FLOAT32


def _to_natural(words: Words, source: Format) -> tuple[Words, Format]:
    if source == natural_format(source):
        return words, source
    narrow = scratch("narrowed", np.dtype(np.float32), words.size)
    with np.errstate(all="ignore"):
        narrow[:] = as_float(widen_words(words, source, carrier_of(source)))
    return narrow.view(np.uint32), FLOAT32


class NumpyPasses:
    """The passes over one tile, in this thread's scratch. Scales and results go by strip."""

    def __init__(self, words: Words, source: Format, element: Format, quotient: Format) -> None:
        self.words, self.source, self.element, self.quotient = words, source, element, quotient
        self.magnitudes = self._buffer("magnitudes")
        np.bitwise_and(widen_words(words, source, FLOAT32), FLOAT32.code_mask, out=self.magnitudes)

    def _buffer(self, name: str, dtype: np.dtype[np.generic] = _U4) -> Words:
        return scratch(name, dtype, self.words.size)

    def _spread(self, divisors: Words) -> Words:
        """Repeat each strip's divisor for each of its values."""
        spread = self._buffer("divisors").view(np.float32)
        spread.reshape(-1, STRIP)[...] = divisors[:, None]
        return spread

    def amaxes(self) -> Words:
        amaxes = self.magnitudes
        while amaxes.size * STRIP > self.words.size:
            amaxes = np.maximum(amaxes[::2], amaxes[1::2])
        return amaxes.view(np.float32)

    def errors(self, divisors: Words, table: Words, rows: Words) -> Words:
        places = self._spread(divisors)
        places = np.divide(as_float(self.magnitudes), places, out=places).view(np.int32)
        places += place_offset(self.element)
        places >>= QUOTIENT_SHIFT
        places.clip(np.int32(0), np.int32(QUOTIENTS - 1), places)
        # A strip runs down a column, as sums across long rows are the quick ones.
        indices = self._buffer("indices", _INDEX).reshape(STRIP, -1)
        indices[...] = places.reshape(-1, STRIP).T
        indices += rows.astype(_INDEX) * QUOTIENTS
        found = self._buffer("entries", _ENTRY).reshape(STRIP, -1)
        table.view(_ENTRY).take(indices, out=found, mode="wrap")
        errors: Words = np.add.reduce(found.view(_U2), 0, _U2)
        return errors.reshape(-1, CANDIDATES)

    best = staticmethod(best_candidates)

    def round(self, divisors: Words, amax: float, codes: Words) -> Stats:
        """Fill `codes`, one to a byte. `amax` is the largest magnitude of all."""
        element, spread = self.element, self._spread(divisors)
        code, addend, after = map(self._buffer, ("a", "b", "after"))
        np.divide(as_float(self.magnitudes), spread, out=as_float(code))
        if dropped := FLOAT32.mantissa_bits - self.quotient.mantissa_bits:
            np.right_shift(code, dropped, out=addend)
            addend &= 1
            addend += (1 << dropped - 1) - 1
            code += addend
            code &= FLOAT32.code_mask >> dropped << dropped
        code.clip(np.uint32(0), np.float32(element.max).view(_U4), code)

        # Add a power of two whose last place is the element's: the FPU does the rounding.
        dropped = FLOAT32.mantissa_bits - element.mantissa_bits
        lowest, lift = np.float32(element.smallest_normal).view(_U4), dropped << 23
        np.bitwise_and(code, FLOAT32.max_code + 1, out=addend)
        addend.clip(lowest, np.uint32(FLOAT32.code_mask), addend)
        addend += lift
        np.add(as_float(code), as_float(addend), out=as_float(code))
        np.subtract(as_float(code), as_float(addend), out=as_float(after))
        # The sum's low byte counts steps. The binades below it give the rest of the code.
        addend >>= dropped
        code += addend
        codes[:] = code
        codes -= (int(lowest) + lift >> dropped) % 256

        errors = np.multiply(as_float(after), spread, out=as_float(after))
        errors -= as_float(self.magnitudes)
        stats = self._measure(codes, np.abs(errors, out=errors), amax)
        self._sign(codes)
        return stats

    def _measure(self, codes: Words, errors: Words, amax: float) -> Stats:
        flags, source = self._buffer("flags", np.dtype(np.bool_)), self.magnitudes
        left = int(np.count_nonzero(codes))
        nonzero = int(np.count_nonzero(np.not_equal(source, 0, out=flags)))
        normal = np.count_nonzero(np.greater_equal(codes, self.element.min_normal_code, out=flags))
        return Stats(
            source.size,
            underflow=nonzero - left,
            zeros=source.size - nonzero,
            subnormal=left - int(normal),
            inexact=int(np.count_nonzero(np.not_equal(errors, 0, out=flags))),
            max_abs=amax,
            value_norm=norm_of(as_float(source), amax),
            error_norm=norm_of(errors, float(errors.max())),
        )

    def _sign(self, codes: Words) -> None:
        # As in compressed-tensors, -0 keeps its sign in fp8 and loses it in fp4.
        first_negative = self.source.sign_mask + (self.element.bits < 8)
        flags = self._buffer("flags", np.dtype(np.bool_))
        signs = np.greater_equal(self.words, first_negative, out=flags).view(_U1)
        signs *= self.element.sign_mask
        codes |= signs


class _Loops(NamedTuple):
    amaxes: CompiledLoop
    errors: CompiledLoop
    best: CompiledLoop
    round: CompiledLoop


@dataclass
class NumbaPasses:
    """The same passes as compiled loops."""

    words: Words
    loops: _Loops

    def __post_init__(self) -> None:
        self.strips = self.words.size // STRIP

    def _call(self, loop: CompiledLoop, *arguments: Words | int) -> None:
        loop(*(a if isinstance(a, int) else a.ctypes.data for a in (self.words, *arguments)))

    def amaxes(self) -> Words:
        amaxes = np.empty(self.strips, np.float32)
        self._call(self.loops.amaxes, amaxes, self.strips)
        return amaxes

    def errors(self, divisors: Words, table: Words, rows: Words) -> Words:
        errors = scratch("errors", np.dtype(np.uint16), self.strips * CANDIDATES)
        self._call(self.loops.errors, divisors, table, rows, errors, self.strips)
        return errors.reshape(-1, CANDIDATES)

    def best(self, errors: Words) -> Words:
        if len(errors) < self.strips:  # larger blocks, which are few
            return best_candidates(errors)
        best = np.empty(self.strips, np.uint8)
        self.loops.best(errors.ctypes.data, best.ctypes.data, self.strips)
        return best

    def round(self, divisors: Words, amax: float, codes: Words) -> Stats:
        unit = 2.0 ** -max(frexp(amax)[1], -126)  # keeps the squares within float32's range
        figures = np.array([unit, 0, 0, 0, 0, 0, 0, 0])
        self._call(self.loops.round, divisors, codes, self.strips, figures)
        max_error, zeros, vanished, tiny, inexact, values, errors = figures[1:].tolist()
        return Stats(
            self.words.size,
            underflow=int(vanished - zeros),
            zeros=int(zeros),
            subnormal=int(tiny - vanished),
            inexact=int(inexact),
            max_abs=amax,
            value_norm=Norm(amax, amax and values / (amax * unit) ** 2),
            error_norm=Norm(max_error, max_error and errors / (max_error * unit) ** 2),
        )


class ScaledRows(NamedTuple):
    elements: Words  # bytes, valid until this thread's next call
    scales: Words  # codes, by rows of blocks
    stats: Stats


class ScalingKernel:
    """Encodes weights of one format as one kind of element.

    `elements` is the size of the whole job, by which `auto` picks the back end.

    A value over its scale is rounded to the precision of `quotient` before it is rounded to
    `element`. Only float32 is right; the others repeat what torch does in a 16-bit model.
    """

    def __init__(
        self, source: Format, element: Format, quotient: Format, backend: str, elements: int
    ) -> None:
        self.source, self.element, self.quotient = source, element, quotient
        natural = natural_format(source)
        loops = [
            compiled_loop(spec, backend, elements * _SECONDS_SAVED)
            for spec in (
                LoopSpec("numba_scaled.amax_loop", (natural,), 3),
                LoopSpec("numba_scaled.errors_loop", (natural, element), 6),
                LoopSpec("numba_scaled.best_loop", (), 3),
                LoopSpec("numba_scaled.round_loop", (natural, element, quotient), 5),
            )
        ]
        self._loops = _Loops(*filter(None, loops)) if all(loops) else None

    def scale(
        self,
        rows: Words,
        block: tuple[int, int],
        rule: ScaleRule,
        *,
        search: bool,
        amax: float | None = None,
    ) -> ScaledRows:
        """Scale whole rows, from the top of a block. Raises UnscalableError.

        A block's width divides a row's, and is all of it or a multiple of STRIP. With `amax`,
        every block takes that for its own.
        """
        height, width = block
        length = rows.shape[1]
        if padding := -length % STRIP:
            padded = np.pad(rows, ((0, 0), (0, padding)))
            done = self.scale(padded, (height, width + padding), rule, search=search, amax=amax)
            elements = done.elements.reshape(padded.shape)[:, :length].reshape(-1)
            return ScaledRows(elements, done.scales, replace(done.stats, elements=rows.size))

        codes = scratch("codes", _U1, rows.size).reshape(rows.shape)
        scales, stats = [], []
        for tile in _tiles(rows.shape, block, TILE if self._loops else TILE // 4):
            part, whole = rows[tile], codes[tile].flags.c_contiguous
            out = codes[tile].reshape(-1) if whole else scratch("tile", _U1, part.size)
            tile_scales, tile_stats = self._scale_tile(
                part, (min(height, len(part)), width), rule, search, amax, out
            )
            if not whole:
                codes[tile] = out.reshape(part.shape)
            scales.append(tile_scales)
            stats.append(tile_stats)
        return ScaledRows(self._pack(codes.reshape(-1)), np.concatenate(scales), Stats.total(stats))

    def _scale_tile(
        self,
        tile: Words,
        block: tuple[int, int],
        rule: ScaleRule,
        search: bool,
        amax: float | None,
        out: Words,
    ) -> tuple[Words, Stats]:
        words, source = _to_natural(
            np.require(tile, requirements=("C", "A")).reshape(-1), self.source
        )
        passes = (
            NumbaPasses(words, self._loops)
            if self._loops
            else NumpyPasses(words, source, self.element, self.quotient)
        )
        blocks = _Blocks(block)
        # As integers, NaN is the largest magnitude of all.
        amaxes = blocks.reduce(np.maximum, passes.amaxes().view(np.uint32)).view(np.float32)
        largest = _check_amax(amaxes.max())
        scales = rule.plain(amaxes if amax is None else np.full_like(amaxes, amax))
        with np.errstate(under="ignore"):
            if search and rule.ratios:
                table = error_table(self.element, rule.ratios)
                divisors, rows = map(
                    blocks.spread, (rule.divisors(scales), rule.ratio_rows(scales))
                )
                errors = blocks.reduce(np.add, passes.errors(divisors, table, rows))
                scales = rule.candidate(scales, passes.best(errors))
            return scales, passes.round(blocks.spread(rule.divisors(scales)), largest, out)

    def _pack(self, codes: Words) -> Words:
        """Pack fp4 codes two to a byte, the first in the low bits."""
        if self.element.bits == 8:
            return codes
        pairs = codes.view("<u2")
        pairs |= np.right_shift(pairs, 4, out=scratch("a", pairs.dtype, pairs.size))
        packed = scratch("tile", _U1, pairs.size)
        packed[:] = pairs
        return packed


def _tiles(
    shape: tuple[int, ...], block: tuple[int, int], size: int
) -> Iterator[tuple[slice, slice]]:
    """Cut rows into pieces that fit the cache: whole rows, or part of a row of blocks."""
    (rows, length), (height, width) = shape, block
    across = max(size // (height * width), 1) * width
    down = max(across // length, 1) if height == 1 else height
    for top in range(0, rows, down):
        for left in range(0, length, across):
            yield slice(top, top + down), slice(left, left + across)


class _Blocks:
    """Converts between an item for each strip of a tile and an item for each block."""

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
