"""The NumPy back end's tuned path: ties to even, for a chunk with no NaN, infinity or overflow.

It works in place on reused buffers, in a quarter of the general path's steps.
"""

import numpy as np

from fpconv.kernels.conversion import Conversion, Words
from fpconv.kernels.numpy_convert import ARRAYS, norm_of, widened
from fpconv.kernels.scratch import scratch
from fpconv.kernels.stats import Norm, Stats
from fpconv.rounding import Mode

_FLAGS = np.dtype(np.bool_)
as_float = ARRAYS.as_float


class NearestEven:
    def __init__(self, conversion: Conversion) -> None:
        self.source, self.target = conversion.source, conversion.target
        self.carrier = carrier = conversion.carrier
        self.widened = conversion.stored != self.target
        self.dropped = carrier.mantissa_bits - self.target.mantissa_bits
        self.sign_shift = carrier.bits - self.target.bits
        self.rebias = carrier.bias - self.target.bias << carrier.mantissa_bits
        self.first_normal = self.rebias + carrier.min_normal_code
        self.largest = self.rebias + (self.target.max_code << self.dropped)
        if self.rebias:  # room for the addend of `_round_by_addition`
            self.largest = min(
                self.largest, carrier.max_code - (self.dropped + 1 << carrier.mantissa_bits)
            )

    @staticmethod
    def suits(conversion: Conversion) -> bool:
        target, carrier, rounding = conversion.target, conversion.carrier, conversion.rounding
        return (
            (rounding.mode is Mode.NEAREST_EVEN or target == carrier)
            and not rounding.flush_subnormals
            and target.has_negative_zero
            and conversion.stored in (target, carrier)
            and (target.mantissa_bits < carrier.mantissa_bits or target == carrier)
        )

    def convert(self, words: Words, out: Words, measure: bool) -> Stats | None:
        """None if the chunk needs the general path."""
        wide = widened(words, self.source, self.carrier)
        before = scratch("before", wide.dtype, wide.size)
        np.bitwise_and(wide, self.carrier.code_mask, out=before)
        peak = before.max(keepdims=True)
        if peak[0] > self.largest:
            return None
        if self.target in (self.source, self.carrier):
            out[:] = words if self.target == self.source else wide
            after = before
        elif self.rebias:
            after = self._round_by_addition(wide, before, out)
        else:
            after = self._round_by_carry(wide, out)
        return self._measure(before, after, float(as_float(peak)[0])) if measure else Stats()

    def _round_by_carry(self, wide: Words, out: Words) -> Words:
        """With the carrier's own exponent range, a pattern is the carrier's top bits."""
        after = np.right_shift(wide, self.dropped, out=scratch("after", wide.dtype, wide.size))
        after &= 1
        after += (1 << self.dropped - 1) - 1  # just under a half, or a half if odd
        after += wide
        kept_bits = self.carrier.code_mask >> self.dropped << self.dropped
        if self.widened:
            np.bitwise_and(after, kept_bits | self.carrier.sign_mask, out=out)
        else:
            np.right_shift(after, self.dropped, out=out, casting="unsafe")
        after &= kept_bits
        return after

    def _round_by_addition(self, wide: Words, before: Words, out: Words) -> Words:
        """Add a power of two whose last place is the target's, and the FPU does the rounding.

        The sum's mantissa then counts the target's steps, for normals and subnormals alike.
        """
        carrier = self.carrier
        addend, code, after = (scratch(n, wide.dtype, wide.size) for n in ("a", "b", "after"))
        np.bitwise_and(before, carrier.max_code + 1, out=addend)
        addend.clip(wide.dtype.type(self.first_normal), wide.dtype.type(carrier.code_mask), addend)
        addend += self.dropped << carrier.mantissa_bits
        np.add(as_float(before), as_float(addend), out=as_float(code))
        np.subtract(as_float(code), as_float(addend), out=as_float(after))
        if self.widened:
            np.copysign(as_float(after), as_float(wide), out=as_float(out))
            return after
        code -= addend
        addend >>= self.dropped
        code += addend
        code -= self.first_normal + (self.dropped << carrier.mantissa_bits) >> self.dropped
        sign = np.right_shift(wide, self.sign_shift, out=addend)
        sign &= self.target.sign_mask
        code |= sign
        out[:] = code
        return after

    def _measure(self, before: Words, after: Words, peak: float) -> Stats:
        flags = scratch("flags", _FLAGS, before.size)
        stats = Stats(before.size, max_abs=peak, value_norm=norm_of(as_float(before), peak))
        if tiny := np.count_nonzero(np.less(after, self.first_normal, out=flags)):
            zeros = np.count_nonzero(np.equal(after, 0, out=flags))
            stats.subnormal = int(tiny - zeros)
            if zeros:
                stats.underflow = int(zeros - np.count_nonzero(np.equal(before, 0, out=flags)))
        if after is not before:
            stats.inexact = int(np.count_nonzero(np.not_equal(before, after, out=flags)))
        if stats.inexact:
            stats.error_norm = _norm_of_difference(before, after)
        return stats


def _norm_of_difference(before: Words, after: Words) -> Norm:
    error = np.subtract(as_float(after), as_float(before), out=as_float(after))
    np.abs(error, out=error)
    return norm_of(error, float(as_float(after.max(keepdims=True))[0]))
