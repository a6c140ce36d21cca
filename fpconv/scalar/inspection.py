"""What a number becomes in a format: the facts behind `fpconv inspect`."""

from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from fpconv.core.errors import UsageError
from fpconv.core.formats import Format
from fpconv.core.rounding import Rounding
from fpconv.scalar.digits import (
    ROUNDED_DIGITS,
    all_digits,
    decimal_context,
    exact,
    hex_bits,
    hex_float,
    shortest,
    to_decimal,
    to_digits,
)
from fpconv.scalar.encode import QUIET, Category, ExactValue, StoredBits, decode, encode, floor_log2
from fpconv.scalar.parse import BitPattern, Number, errors_about, parse


class RoundingStep(NamedTuple):
    """One rounding in an expression. The result's `input` is the operation, such as 2048 + 1."""

    unrounded: str
    result: "Inspection"


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """One value in one format. Numbers are strings, since a float could not hold them all.

    A fact that does not apply, such as the error of a NaN, is None.
    """

    input: str
    format: str
    bits: int
    class_: str  # zero, subnormal, normal, infinity or nan
    sign: int
    exponent: int  # the field as stored, with its bias
    mantissa: int
    exact: str
    shortest: str
    hex_float: str
    rounded: str | None  # exact, up or down, along the number line
    tie: bool  # the input lay halfway between two values
    overflow: bool
    underflow: bool
    error: str | None  # stored minus input
    relative_error: str | None
    ulp_error: str | None
    ulp: str | None  # what the last mantissa bit is worth
    previous: str | None
    next: str | None
    quiet: bool | None
    payload: int | None
    from_: str | None = None  # the format that it was converted from
    reading: str | None = None  # which part of the input it is, and in what byte order
    steps: tuple[RoundingStep, ...] | None = None  # if each step was rounded
    fmt: Format = field(repr=False)  # what `format` names

    @property
    def hex_bits(self) -> str:
        return hex_bits(self.bits, self.fmt)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `fpconv inspect --json` prints."""
        facts = {name.rstrip("_"): fact for name, fact in vars(self).items() if name != "fmt"}
        if self.steps is not None:
            facts["steps"] = [
                {"unrounded": step.unrounded, **step.result.to_dict()} for step in self.steps
            ]
        absent = [key for key in ("from", "reading", "steps") if facts[key] is None]
        facts["bits"] = self.hex_bits
        return {key: fact for key, fact in facts.items() if key not in absent}


def inspect_text(text: str, fmt: Format, rounding: Rounding) -> Inspection:
    source = parse(text, fmt)
    if isinstance(source, BitPattern):
        return inspect_bits(text, source.bits, fmt)
    with errors_about(text):
        return inspect_number(text, source, fmt, rounding)


def inspect_bits(text: str, bits: int, fmt: Format) -> Inspection:
    return describe_bits(text, number_in(bits, fmt), StoredBits(bits), fmt)


def inspect_number(text: str, number: Number, fmt: Format, rounding: Rounding) -> Inspection:
    return describe_bits(text, number, _store(number.value, fmt, rounding), fmt)


def describe_bits(text: str, source: Number, encoded: StoredBits, fmt: Format) -> Inspection:
    """Gather every fact about the pattern that `source` was stored as."""
    bits = encoded.bits
    stored = decode(bits, fmt)
    exponent, mantissa = divmod(bits & fmt.code_mask, 1 << fmt.mantissa_bits)
    ulp = Fraction(2) ** ulp_exponent(exponent, fmt)
    adjacent = (neighbour(bits, fmt, step) for step in (-1, 1))
    below, above = (None if near is None else decode(near, fmt) for near in adjacent)
    has_payload = stored.kind is Category.NAN and fmt.has_infinity
    return Inspection(
        input=text,
        format=fmt.name,
        bits=bits,
        class_=_class_of(stored, fmt),
        sign=int(bool(bits & fmt.sign_mask)),
        exponent=exponent,
        mantissa=mantissa,
        exact=exact(stored),
        shortest=shortest(bits, fmt),
        hex_float=hex_float(stored),
        tie=_halfway(source, stored, below) or _halfway(source, stored, above),
        overflow=encoded.overflow,
        underflow=encoded.underflow,
        **_error_figures(source, stored, ulp)._asdict(),
        ulp=all_digits(ulp) if stored.kind is Category.FINITE else None,
        previous=None if below is None else exact(below),
        next=None if above is None else exact(above),
        quiet=stored.magnitude >= QUIET if has_payload else None,
        payload=mantissa % (1 << fmt.mantissa_bits - 1) if has_payload else None,
        fmt=fmt,
    )


def number_in(bits: int, fmt: Format) -> Number:
    value = decode(bits, fmt)
    return Number(value, _signed(value) if value.kind is Category.FINITE else None)


def ulp_exponent(exponent_field: int, fmt: Format) -> int:
    return max(exponent_field - fmt.bias, fmt.min_exponent) - fmt.mantissa_bits


def neighbour(bits: int, fmt: Format, step: int) -> int | None:
    """Find the pattern one step up (1) or down (-1) the number line. Both zeros are one stop."""
    value = decode(bits, fmt)
    code = bits & fmt.code_mask
    place = (-code if value.negative else code) + step
    last = fmt.max_code + fmt.has_infinity
    if value.kind is Category.NAN or not (-last if fmt.signed else 0) <= place <= last:
        return None
    negative = place < 0 or (place == 0 and value.negative and fmt.has_negative_zero)
    return abs(place) | (fmt.sign_mask if negative else 0)


def _store(value: ExactValue, fmt: Format, rounding: Rounding) -> StoredBits:
    if fmt.has_zero:
        return encode(value, fmt, rounding)
    # Nothing is rounded to a format of pure powers of two, but its own values can be looked up.
    if value.kind is Category.NAN:
        return StoredBits(fmt.nan_bits)
    code = floor_log2(value.magnitude) + fmt.bias if value.magnitude else -1
    if 0 <= code <= fmt.max_code and decode(code, fmt) == value:
        return StoredBits(code)
    raise UsageError(
        f"{fmt} is decoded only: fpconv never rounds to it, as libraries disagree on how; "
        f"give a bit pattern, or a power of two from 2^{fmt.min_exponent} to 2^{fmt.max_exponent}"
    )


class _ErrorFigures(NamedTuple):
    rounded: str | None = None
    error: str | None = None
    relative_error: str | None = None
    ulp_error: str | None = None


def _error_figures(source: Number, stored: ExactValue, ulp: Fraction) -> _ErrorFigures:
    """Measure how far the stored value is from the input."""
    if stored.kind is Category.NAN:
        return _ErrorFigures()
    if stored == source.value or (
        source.real == 0 and stored.kind is Category.FINITE and not stored.magnitude
    ):
        return _ErrorFigures("exact", "0", "0", "0")
    if stored.kind is Category.INFINITY or source.real is None:
        upward = stored.negative != (stored.kind is Category.INFINITY)
        return _ErrorFigures("up", "inf") if upward else _ErrorFigures("down", "-inf")
    if isinstance(source.real, Decimal):
        error = decimal_context().subtract(to_decimal(_signed(stored)), source.real)
        spelled = to_digits(error, ROUNDED_DIGITS)
    else:
        difference = _signed(stored) - source.real
        error = to_decimal(difference)
        spelled = to_digits(error, ROUNDED_DIGITS) if source.irrational else all_digits(difference)
    relative, in_ulps = (
        to_digits(decimal_context().divide(error, to_decimal(unit).copy_abs()), ROUNDED_DIGITS)
        if unit
        else None
        for unit in (source.real, ulp)
    )
    return _ErrorFigures("up" if error > 0 else "down", spelled, relative, in_ulps)


def _halfway(source: Number, one: ExactValue, other: ExactValue | None) -> bool:
    if other is None or not (one.kind is other.kind is Category.FINITE):
        return False
    return isinstance(source.real, Fraction) and 2 * source.real == _signed(one) + _signed(other)


def _signed(value: ExactValue) -> Fraction:
    return -value.magnitude if value.negative else value.magnitude


def _class_of(value: ExactValue, fmt: Format) -> str:
    if value.kind is not Category.FINITE:
        return value.kind.value
    if not value.magnitude:
        return "zero"
    return "subnormal" if value.magnitude < fmt.magnitude(fmt.min_normal_code) else "normal"
