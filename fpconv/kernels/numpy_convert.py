"""The NumPy back end's conversions.

The general path runs the formulas, on any values and on many small tensors at once.
`InPlaceConverter` is several times quicker for large runs, but only within the target's range.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from fpconv.core.formats import Format
from fpconv.core.rounding import Mode
from fpconv.core.stats import Norm, Stats
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, Noise, Words, word_type
from fpconv.kernels.formulas import DRAW_BITS, as_float
from fpconv.kernels.threads import scratch

BLOCK = 1 << 18  # with shorter passes, threads spend their time handing over the GIL
CACHED_BLOCK = 1 << 16  # quicker on one thread, as its buffers fit in a core's cache together
_FORMULA_BLOCK = 1 << 13  # the formulas' temporaries stay in cache, and the allocator reuses them
_FLAGS, _DRAW = np.dtype(np.bool_), np.dtype(np.uint32)
_SMALLEST_DOUBLE = 5e-324
_ONE_SEGMENT = np.zeros(1, np.intp)


@cache
def _widened_patterns(fmt: Format, carrier: Format) -> Words:
    patterns = np.arange(1 << 8 * word_type(fmt).itemsize, dtype=word_type(carrier))
    with np.errstate(all="ignore"):
        table: Words = formulas.widen(patterns, fmt, carrier)
    return table


def widen_words(words: Words, fmt: Format, carrier: Format, buffer: str = "widened") -> Words:
    """Turn words into the carrier's, exactly. The result may be this thread's scratch `buffer`."""
    if fmt == carrier:
        return words
    wide = scratch(buffer, word_type(carrier), words.size)
    if fmt.has_infinity and (fmt.exponent_bits, fmt.bias) == (carrier.exponent_bits, carrier.bias):
        wide[:] = words
        wide <<= carrier.bits - fmt.bits
    elif fmt.bits <= 16:
        indices = scratch("indices", np.dtype(np.intp), words.size)
        indices[:] = words
        _widened_patterns(fmt, carrier).take(indices, out=wide, mode="wrap")
    else:
        wide[:] = formulas.widen(words, fmt, carrier)
    return wide


def convert_drawn(conversion: Conversion, words: Words, out: Words, draws: Words | None) -> Stats:
    """Convert any values by the formulas, given their draws if the rounding is stochastic."""
    parts = []
    for start in range(0, words.size, _FORMULA_BLOCK):
        block = slice(start, start + _FORMULA_BLOCK)
        some = None if draws is None else draws[block]
        parts += _convert(conversion, words[block], out[block], _ONE_SEGMENT, some)
    return Stats.total(parts)


def convert_segments(
    conversion: Conversion,
    words: Words,
    out: Words,
    starts: Sequence[int],
    noises: Sequence[Noise] | None,
) -> list[Stats]:
    """Convert segments that lie end to end, none empty, and give each its own statistics."""
    edges = np.array(starts)
    draws = _draws(noises, edges, np.diff(edges, append=words.size)) if noises else None
    return _convert(conversion, words, out, edges, draws)


def _convert(
    conversion: Conversion, words: Words, out: Words, edges: Words, draws: Words | None
) -> list[Stats]:
    carrier, sizes = conversion.carrier, np.diff(edges, append=words.size)
    with np.errstate(all="ignore"):
        result = formulas.convert(words, draws, conversion)
    out[:] = result.bits

    count = partial(count_segments, edges)
    infinity = carrier.max_code + 1
    nan, inf = count(result.magnitude > infinity), count(result.magnitude == infinity)
    overflow = count(result.beyond) - nan - inf
    inexact = count(result.before != result.after) + overflow
    finite = result.magnitude * (result.magnitude < infinity)
    max_abs = as_float(np.maximum.reduceat(finite, edges))
    before, after = as_float(result.before), as_float(result.after)
    vanished, zeros = count(result.vanished), count(result.magnitude == 0)
    underflow, subnormal = vanished - zeros, count(result.tiny) - vanished
    columns = (sizes, nan, inf, overflow, underflow, subnormal, inexact, max_abs, zeros)
    norms = (_norms(before, edges, sizes), _norms(np.abs(after - before), edges, sizes))
    return list(map(Stats, *(column.tolist() for column in columns), *norms))


def count_segments(edges: Words, flags: Words) -> Any:
    """Count the true flags in each segment. `edges` are where the segments start."""
    if len(edges) == 1:
        return np.array([np.count_nonzero(flags)])
    return np.add.reduceat(flags, edges, dtype=np.int64)


def _draws(noises: Sequence[Noise], edges: Words, sizes: Words) -> Words:
    first, low_key, high_key = np.repeat(np.array(noises, np.uint32).T, sizes, axis=1)
    within = np.arange(first.size) - np.repeat(edges, sizes)
    draws: Words = formulas.draw(first + within.astype(np.uint32), low_key, high_key)
    return draws


def _norms(magnitudes: Words, edges: Words, sizes: Words) -> list[Norm]:
    peaks = np.maximum.reduceat(magnitudes, edges)
    units = np.where(peaks > 0, peaks, 1)
    with np.errstate(under="ignore"):
        squares = np.square(magnitudes / (units if len(edges) == 1 else np.repeat(units, sizes)))
    return list(map(Norm, peaks.tolist(), np.add.reduceat(squares, edges).tolist()))


def norm_of(values: Words, peak: float) -> Norm:
    """Compute the L2 norm of finite values whose largest magnitude is `peak`."""
    if not peak:
        return Norm()
    with np.errstate(under="ignore"):
        if not 2.0**-30 < peak < 2.0**30:  # the squares could leave float32's range
            values = values / values.dtype.type(peak)
            return Norm(peak, _sum_of_squares(values))
        return Norm(peak, _sum_of_squares(values) / peak**2)


def _sum_of_squares(values: Words) -> float:
    # Short rows keep float32 sums accurate, and BLAS from starting threads.
    whole = values.size - values.size % 4096
    rows, rest = values[:whole].reshape(-1, 4096), values[whole:]
    return float(np.vecdot(rows, rows).sum(dtype=np.float64)) + float(rest @ rest)


class InPlaceConverter:
    """Converts in as few passes as can be, on reused buffers.

    Values past the target's range are then done again, by the formulas.
    """

    def __init__(self, conversion: Conversion) -> None:
        target, carrier = conversion.target, conversion.carrier
        self.conversion, self.target, self.carrier = conversion, target, carrier
        self.mode = conversion.rounding.mode
        self.exact = target in (conversion.source, carrier)
        self.stores_carrier = conversion.stored != target
        self.dropped = conversion.dropped
        self.rebias = formulas.rebias(target, carrier)
        self.first_normal = self.rebias + carrier.min_normal_code
        self.largest = formulas.largest_code(conversion)
        self.adds = (
            self.mode is Mode.NEAREST_EVEN
            and bool(self.rebias)
            and not (self.exact or self.stores_carrier)
            and target.max_exponent + self.dropped <= carrier.max_exponent
        )

    @staticmethod
    def suits(conversion: Conversion) -> bool:
        target, carrier, stored = conversion.target, conversion.carrier, conversion.stored
        if conversion.rounding.flush_subnormals or stored not in (target, carrier):
            return False
        if target.bias == carrier.bias:
            shape = (target.exponent_bits, target.has_negative_zero)
            narrower = target.mantissa_bits < carrier.mantissa_bits
            return target == carrier or (narrower and shape == (carrier.exponent_bits, True))
        # What `_by_scaling` needs room for.
        if target.mantissa_bits - target.min_exponent + DRAW_BITS >= carrier.max_exponent:
            return False
        if stored == carrier:
            return target.has_negative_zero and target.mantissa_bits + 2 <= carrier.mantissa_bits
        return 8 * word_type(target).itemsize < carrier.mantissa_bits

    def can_run(self) -> bool:
        """Say whether the FPU keeps subnormals, if the mode needs them. torch can turn them off."""
        return self.mode not in (Mode.UP, Mode.DOWN) or _SMALLEST_DOUBLE * 2 > 0

    def convert(self, words: Words, out: Words, noise: Noise | None, measure: bool) -> Stats:
        """Convert up to BLOCK values into `out`."""
        wide = widen_words(words, self.conversion.source, self.carrier)
        before = scratch("before", wide.dtype, wide.size)
        np.bitwise_and(wide, self.carrier.code_mask, out=before)
        draws = draw_chunk(noise, wide.size) if noise else None
        peak = before.max(keepdims=True)
        if peak[0] <= self.largest:
            after = self._round(words, wide, before, draws, out, measure)
            return self._measure(before, after, peak) if measure else Stats()

        places = np.flatnonzero(before > self.largest)
        patch = np.empty(places.size, out.dtype)
        theirs = None if draws is None else draws[places]
        patched = convert_drawn(self.conversion, words[places], patch, theirs)
        before[places] = 0
        with np.errstate(all="ignore"):
            after = self._round(words, wide, before, draws, out, measure)
        out[places] = patch
        if not measure:
            return Stats()
        after[places] = 0
        stats = self._measure(before, after, before.max(keepdims=True))
        stats.elements -= places.size
        stats.zeros -= places.size
        return stats + patched

    def _round(
        self,
        words: Words,
        wide: Words,
        before: Words,
        draws: Words | None,
        out: Words,
        measure: bool,
    ) -> Words:
        """Fill `out`. If `measure`, give the results' magnitudes as the carrier's codes."""
        if self.exact:
            out[:] = wide if self.conversion.stored == self.carrier else words
            return before
        if self.adds:
            return self._by_addition(wide, before, out, measure)
        if self.rebias:
            return self._by_scaling(wide, before, draws, out, measure)
        return self._by_carry(wide, draws, out, measure)

    def _by_carry(self, wide: Words, draws: Words | None, out: Words, measure: bool) -> Words:
        """Round to a target with the carrier's exponents, by keeping the carrier's top bits."""
        after, dropped = scratch("after", wide.dtype, wide.size), self.dropped
        mask, half = (1 << dropped) - 1, 1 << dropped - 1
        if draws is not None:
            shift = np.right_shift if dropped <= DRAW_BITS else np.left_shift
            shift(draws, abs(DRAW_BITS - dropped), out=after, dtype=wide.dtype)
        elif self.mode is Mode.NEAREST_EVEN:
            np.right_shift(wide, dropped, out=after)
            after &= 1
            after += half - 1  # just under a half, or a half if odd
        elif self.mode in (Mode.UP, Mode.DOWN):
            np.right_shift(wide, self.carrier.bits - 1, out=after)
            after ^= self.mode is Mode.UP
            after *= mask
        else:
            after[:] = half if self.mode is Mode.NEAREST_AWAY else 0
        after += wide
        kept_bits = self.carrier.code_mask & ~mask
        if self.stores_carrier:
            np.bitwise_and(after, kept_bits | self.carrier.sign_mask, out=out)
        else:
            np.right_shift(after, dropped, out=out, casting="unsafe")
        if measure:
            after &= kept_bits
        return after

    def _by_addition(self, wide: Words, before: Words, out: Words, measure: bool) -> Words:
        """Round to nearest even by adding a number whose last place is the target's step.

        The addend's low bits hold the code at which the value's binade starts, so the sum's low
        bits are the result's code, normal or subnormal.
        """
        target, carrier, word = self.target, self.carrier, wide.dtype.type
        addend, total = scratch("a", wide.dtype, wide.size), scratch("b", wide.dtype, wide.size)
        lowest = self.first_normal >> carrier.mantissa_bits
        np.right_shift(before, carrier.mantissa_bits, out=addend)
        addend.clip(word(lowest), word(carrier.code_mask), addend)
        addend *= carrier.min_normal_code + target.min_normal_code
        addend += (self.dropped << carrier.mantissa_bits) - (lowest << target.mantissa_bits)
        np.add(as_float(before), as_float(addend), out=as_float(total))
        codes = scratch("result codes", out.dtype, out.size)
        codes[:] = total
        if measure:
            np.subtract(as_float(total), as_float(addend), out=as_float(total))
        out[:] = np.greater_equal(wide, carrier.sign_mask, out=scratch("flags", _FLAGS, out.size))
        out *= target.sign_mask
        out |= codes
        if not target.has_negative_zero:
            out *= out != target.sign_mask
        return total

    def _by_scaling(
        self, wide: Words, before: Words, draws: Words | None, out: Words, measure: bool
    ) -> Words:
        """Scale each value so that the target's step is one, and round it to a whole number.

        Adding `anchor`, whose last place is one, does so with ties to even. The sum's low bits are
        then the number of steps, and with the binade they make the code, normal or subnormal.
        """
        target, carrier, word = self.target, self.carrier, wide.dtype.type
        binade, scale = scratch("a", wide.dtype, wide.size), scratch("b", wide.dtype, wide.size)
        code = scratch("c", wide.dtype, wide.size) if measure else before
        np.bitwise_and(before, carrier.max_code + 1, out=binade)
        binade.clip(word(self.first_normal), word(carrier.code_mask), binade)
        inverse = 2 * carrier.bias + target.mantissa_bits << carrier.mantissa_bits
        np.subtract(inverse, binade, out=scale)
        anchor = 1 << carrier.mantissa_bits
        if not self.stores_carrier:  # cancel the carrier's bias, in as many bits as `out` keeps
            anchor += -(self.first_normal >> self.dropped) % (1 << 8 * out.itemsize)

        steps = as_float(code)
        if self.mode in (Mode.UP, Mode.DOWN):
            np.multiply(as_float(wide), as_float(scale), out=steps)
            (np.ceil if self.mode is Mode.UP else np.floor)(steps, out=steps)
            np.abs(steps, out=steps)
        else:
            np.multiply(as_float(before), as_float(scale), out=steps)
        whole = steps
        if draws is not None:
            whole = np.floor(steps, out=scratch("after", steps.dtype, wide.size))
            _draw_against(np.subtract(steps, whole, out=steps), draws)
        elif self.mode is Mode.TOWARD_ZERO:
            np.floor(steps, out=steps)
        elif self.mode is Mode.NEAREST_AWAY:
            code |= 1  # this only moves a tie, to just above
        np.add(whole, anchor, out=steps)
        if draws is not None:
            code += draws

        after = scale
        if measure or self.stores_carrier:
            whole = np.subtract(steps, anchor, out=scratch("after", steps.dtype, wide.size))
            np.divide(whole, as_float(scale), out=as_float(after))
        if self.stores_carrier:
            np.bitwise_and(wide, carrier.sign_mask, out=code)
            np.bitwise_or(after, code, out=out)
            return after
        binade >>= self.dropped
        code += binade
        sign = np.right_shift(wide, carrier.bits - target.bits, out=binade)
        sign &= target.sign_mask
        code |= sign
        out[:] = code
        if not target.has_negative_zero:
            out *= out != target.sign_mask
        return after

    def _measure(self, before: Words, after: Words, peak: Words) -> Stats:
        flags, max_abs = scratch("flags", _FLAGS, before.size), float(as_float(peak)[0])
        stats = Stats(before.size, max_abs=max_abs, value_norm=norm_of(as_float(before), max_abs))
        codes, first_normal = after, self.first_normal
        if self.adds:  # it left the target's own codes, which are narrower and so quicker
            codes = scratch("result codes", word_type(self.target), before.size)
            first_normal = self.target.min_normal_code
        if (least := codes.min()) < first_normal:
            tiny = np.count_nonzero(np.less(codes, first_normal, out=flags))
            zeros = 0 if least else np.count_nonzero(np.equal(codes, 0, out=flags))
            stats.subnormal = int(tiny - zeros)
            if zeros:
                stats.zeros = int(np.count_nonzero(np.equal(before, 0, out=flags)))
                stats.underflow = int(zeros) - stats.zeros
        if after is not before:
            stats.inexact = int(np.count_nonzero(np.not_equal(before, after, out=flags)))
        if stats.inexact:
            error = np.subtract(as_float(after), as_float(before), out=as_float(after))
            stats.error_norm = norm_of(error, float(max(error.max(), -error.min())))
        return stats


def _draw_against(chances: Words, draws: Words) -> None:
    """Make each draw 1 with its chance, and otherwise 0."""
    chances *= 1 << DRAW_BITS
    chance = scratch("chances", np.dtype(np.int32), draws.size)
    chance[:] = chances
    draws += chance.view(_DRAW)
    draws >>= DRAW_BITS


def draw_chunk(noise: Noise, count: int) -> Words:
    """Compute `formulas.draw` for a run of values, in scratch buffers."""
    first, second, golden = formulas.DRAW_FACTORS
    x, shifted = scratch("draws", _DRAW, count), scratch("after", _DRAW, count)
    np.add(_ramp()[:count], (noise.first * golden + noise.low_key) % (1 << 32), out=x)
    x ^= np.right_shift(x, 16, out=shifted)
    x *= first
    x ^= np.right_shift(x, 13, out=shifted)
    x += noise.high_key
    x *= second
    x ^= np.right_shift(x, 16, out=shifted)
    x *= first
    x ^= np.right_shift(x, 15, out=shifted)
    x >>= 32 - DRAW_BITS
    return x


@cache
def _ramp() -> Words:
    return np.arange(BLOCK, dtype=_DRAW) * _DRAW.type(formulas.DRAW_FACTORS[2])
