"""The NumPy back end's tuned path: as few passes as can be, in place, on reused buffers.

It is right for values within the target's range. Any others go through the formulas afterwards.
"""

from functools import cache

import numpy as np

from fpconv.core.rounding import Mode
from fpconv.core.stats import Stats
from fpconv.kernels import formulas
from fpconv.kernels.conversion import Conversion, Words, word_type
from fpconv.kernels.formulas import DRAW_BITS, as_float
from fpconv.kernels.noise import Noise
from fpconv.kernels.numpy_convert import convert_drawn, norm_of, widened
from fpconv.kernels.scratch import scratch

BLOCK = 1 << 18  # with shorter passes, threads spend their time handing over the GIL
CACHED_BLOCK = 1 << 16  # quicker on one thread, as its buffers fit in a core's cache together

_FLAGS, _DRAW = np.dtype(np.bool_), np.dtype(np.uint32)
_SMALLEST_DOUBLE = 5e-324


class Tuned:
    def __init__(self, conversion: Conversion) -> None:
        target, carrier = conversion.target, conversion.carrier
        self.conversion, self.target, self.carrier = conversion, target, carrier
        self.mode = conversion.rounding.mode
        self.exact = target in (conversion.source, carrier)
        self.widened = conversion.stored != target
        self.dropped = conversion.dropped
        self.rebias = formulas.rebias(target, carrier)
        self.first_normal = self.rebias + carrier.min_normal_code
        self.largest = formulas.largest_code(conversion)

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
        """Rounding outwards needs the FPU's subnormals. torch.set_flush_denormal ends them."""
        return self.mode not in (Mode.UP, Mode.DOWN) or _SMALLEST_DOUBLE * 2 > 0

    def convert(self, words: Words, out: Words, noise: Noise | None, measure: bool) -> Stats:
        """Up to BLOCK values."""
        wide = widened(words, self.conversion.source, self.carrier)
        before = scratch("before", wide.dtype, wide.size)
        np.bitwise_and(wide, self.carrier.code_mask, out=before)
        draws = draws_from(noise, wide.size) if noise else None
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
        if self.rebias:
            return self._by_scaling(wide, before, draws, out, measure)
        return self._by_carry(wide, draws, out, measure)

    def _by_carry(self, wide: Words, draws: Words | None, out: Words, measure: bool) -> Words:
        """With the carrier's own exponent range, a pattern is the carrier's top bits."""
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
        if self.widened:
            np.bitwise_and(after, kept_bits | self.carrier.sign_mask, out=out)
        else:
            np.right_shift(after, dropped, out=out, casting="unsafe")
        if measure:
            after &= kept_bits
        return after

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
        if not self.widened:  # cancel the carrier's bias, in as many bits as `out` keeps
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
        if measure or self.widened:
            whole = np.subtract(steps, anchor, out=scratch("after", steps.dtype, wide.size))
            np.divide(whole, as_float(scale), out=as_float(after))
        if self.widened:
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
        if after.min() < self.first_normal:
            tiny = np.count_nonzero(np.less(after, self.first_normal, out=flags))
            zeros = np.count_nonzero(np.equal(after, 0, out=flags))
            stats.subnormal = int(tiny - zeros)
            if zeros:
                stats.underflow = int(zeros - np.count_nonzero(np.equal(before, 0, out=flags)))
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


def draws_from(noise: Noise, count: int) -> Words:
    """`formulas.draw`, in place."""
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
