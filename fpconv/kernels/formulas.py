"""Conversion as branch-free formulas, written once for both back ends.

NumPy runs them on arrays. Run on `numba_ir`'s values, they become vector instructions with the
formats' constants folded in. A value is first widened, exactly, to a *carrier* (float32 or
float64), and then rounded once. A *code* is a bit pattern without its sign.

The rounding directions and overflow follow IEEE 754-2019, clauses 4.3 and 7.4. The 8-bit formats
and their saturation follow the OCP 8-bit Floating Point Specification (OFP8) 1.0, and the 6- and
4-bit ones the OCP Microscaling Formats (MX) Specification 1.0. Stochastic rounding adds random bits
below the last place and truncates, as in Croci et al., "Stochastic rounding: implementation, error
analysis and applications" (2022), https://doi.org/10.1098/rsos.211631.
"""

from typing import Any, NamedTuple

import numpy as np

from fpconv.core.formats import Format, Specials
from fpconv.core.rounding import Mode
from fpconv.kernels.conversion import Conversion, carrier_of, word_type

DRAW_BITS = 31
DRAW_FACTORS = (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9)


def as_float(words: Any) -> Any:
    """View words as the floats with the same bits."""
    return words.view(f"f{words.itemsize}")


def as_word(floats: Any) -> Any:
    return floats.view(f"u{floats.itemsize}")


def rebias(fmt: Format, carrier: Format) -> int:
    """Return what a normal value's code gains in the carrier, once their mantissas are lined up."""
    return carrier.bias - fmt.bias << carrier.mantissa_bits


def largest_code(conversion: Conversion) -> int:
    """Return the carrier's code for the target's largest value. Nothing up to it overflows."""
    target, carrier = conversion.target, conversion.carrier
    return rebias(target, carrier) + (target.max_code << conversion.dropped)


def _widen_code(code: Any, fmt: Format, carrier: Format) -> Any:
    """Turn a finite code of `fmt` into the carrier's code for the same magnitude."""
    code = code << carrier.mantissa_bits - fmt.mantissa_bits
    if fmt.min_exponent == carrier.min_exponent:
        return code
    smallest = np.dtype(carrier.name).type(fmt.smallest_normal)
    normal = code + rebias(fmt, carrier)
    if not fmt.has_zero:
        return np.where(code == 0, as_word(smallest), normal)
    # Read as a normal number, a subnormal lies halfway from its value to the smallest normal.
    # Doubling that distance lowers it to its value, and raises all that are normal.
    return np.minimum(normal, as_word(as_float(normal) + (as_float(normal) - smallest)))


def widen(bits: Any, fmt: Format, carrier: Format) -> Any:
    """Turn any pattern of `fmt` into the carrier's pattern for the same value."""
    word, pad = word_type(carrier).type, carrier.mantissa_bits - fmt.mantissa_bits
    bits = bits.astype(word)
    if fmt.has_infinity and (fmt.exponent_bits, fmt.bias) == (carrier.exponent_bits, carrier.bias):
        return bits << pad
    code, special = bits & fmt.code_mask, word(carrier.nan_bits)
    if fmt.has_infinity:
        special = (code & fmt.min_normal_code - 1) << pad | carrier.max_code + 1
    wide = np.where(code > fmt.max_code, special, _widen_code(code, fmt, carrier))
    wide = wide | (bits & fmt.sign_mask) << carrier.bits - fmt.bits
    if fmt.specials is Specials.SIGN_NAN:
        return np.where(bits == fmt.sign_mask, special, wide)
    return wide


def _round_code(code: Any, sign: Any, draws: Any, conversion: Conversion) -> Any:
    """Round the carrier's code to the target's, as if its exponent had no upper limit."""
    target, carrier, mode = conversion.target, conversion.carrier, conversion.rounding.mode
    word, widest = word_type(carrier).type, carrier.bits - 1
    shift = word(conversion.dropped)
    if target.bias != carrier.bias:
        # Re-bias. Below the target's normal range this leaves the bare significand, which loses
        # one more bit for each binade that it lies lower.
        first_normal = carrier.bias - target.bias + 1
        exponent = np.minimum(np.maximum(code >> carrier.mantissa_bits, 1), first_normal)
        code = code - (exponent - 1 << carrier.mantissa_bits)
        needed = conversion.dropped + first_normal - exponent
        shift = np.minimum(needed, widest)
        if mode is Mode.STOCHASTIC:
            code = code >> np.minimum(needed - shift, widest)

    # Each mode is a number to add before the low bits, which `mask` covers, are shifted out.
    mask = (word(1) << shift) - 1
    match mode:
        case Mode.NEAREST_EVEN:
            increment = (mask >> 1) + (code >> shift & (1 if conversion.dropped else mask & 1))
        case Mode.NEAREST_AWAY:
            increment = mask + 1 >> 1
        case Mode.TOWARD_ZERO:
            increment = 0
        case Mode.UP:
            increment = mask & (sign >> widest) - 1
        case Mode.DOWN:
            increment = mask & 0 - (sign >> widest)
        case Mode.STOCHASTIC:
            increment = draws.astype(word) << widest - DRAW_BITS >> widest - shift
    return code + increment >> shift


def _beyond_range(code: Any, sign: Any, conversion: Conversion) -> Any:
    """Choose the target's code for a NaN, an infinity or an overflow."""
    target, carrier, rounding = conversion.target, conversion.carrier, conversion.rounding
    word, infinity = word_type(carrier).type, carrier.max_code + 1
    nan, largest, top = word(target.nan_bits), word(target.max_code), word(target.max_code + 1)
    past = top if target.has_infinity else nan
    saturates = rounding.saturates(target)
    for_infinity = largest if saturates and not target.has_infinity else past
    for_positive = largest if saturates or rounding.mode in (Mode.TOWARD_ZERO, Mode.DOWN) else past
    for_negative = largest if saturates or rounding.mode in (Mode.TOWARD_ZERO, Mode.UP) else past
    for_finite = np.where(sign == 0, for_positive, for_negative)
    if target.has_infinity:
        payload = code >> conversion.dropped & target.min_normal_code - 1
        nan = np.where(payload == 0, nan, payload | top)
    return np.where(code > infinity, nan, np.where(code == infinity, for_infinity, for_finite))


class Rounded(NamedTuple):
    """What became of a value. The magnitudes are carrier codes, which order as their values do."""

    bits: Any
    magnitude: Any
    beyond: Any  # a NaN, an infinity or an overflow
    vanished: Any  # the result is zero
    tiny: Any  # the result is zero or subnormal
    before: Any  # the magnitude, or zero if beyond
    after: Any  # the result's magnitude, or zero if beyond


def convert(bits: Any, draws: Any, conversion: Conversion, *, in_range: bool = False) -> Rounded:
    """Round patterns of the source to the target. Only stochastic rounding needs `draws`.

    `in_range` is quicker, but wrong for a NaN, an infinity or an overflow.
    """
    target, carrier = conversion.target, conversion.carrier
    flush = conversion.rounding.flush_subnormals
    wide = widen(bits, conversion.source, carrier)
    magnitude, sign = wide & carrier.code_mask, wide & carrier.sign_mask
    # If the pattern is the carrier's top bits, the sign can stay on: no carry reaches it.
    top_bits = (target.exponent_bits, target.bias) == (carrier.exponent_bits, carrier.bias)
    keeps_sign = in_range and top_bits and target.has_negative_zero and not flush
    result = _round_code(wide if keeps_sign else magnitude, sign, draws, conversion)
    code = result & target.code_mask if keeps_sign else result
    if flush:
        code = np.where(code < target.min_normal_code, 0, code)
    beyond, vanished, tiny = code > target.max_code, code == 0, code < target.min_normal_code
    before, after = magnitude, _widen_code(code, target, carrier)
    if not in_range:
        before, after = np.where(beyond, 0, before), np.where(beyond, 0, after)
        code = np.where(beyond, _beyond_range(magnitude, sign, conversion), code)
    if not target.has_negative_zero:
        sign = np.where(vanished, 0, sign)
    if not keeps_sign:
        result = code | sign >> carrier.bits - target.bits
    if conversion.stored != target:
        result = widen(result, target, carrier_of(target))
    return Rounded(result, magnitude, beyond, vanished, tiny, before, after)


def draw(index: Any, low_key: Any, high_key: Any) -> Any:
    """Hash an index and two 32-bit keys to DRAW_BITS uniform bits.

    This counter-based generator extends the finaliser of Appleby's MurmurHash3 (`fmix32`) by one
    round, with a key added before each of the first two.
    """
    first, second, golden = DRAW_FACTORS
    x = index * golden + low_key
    x = (x ^ x >> 16) * first
    x = ((x ^ x >> 13) + high_key) * second
    x = (x ^ x >> 16) * first
    return (x ^ x >> 15) >> 32 - DRAW_BITS
