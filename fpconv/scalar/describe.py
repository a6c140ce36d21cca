"""Inspecting a value in several formats: the body of `fpconv inspect` and `fpconv.inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from struct import pack
from typing import Any, SupportsFloat

from fpconv.core.errors import UsageError, counted
from fpconv.core.formats import FLOAT64, Format, get_format
from fpconv.core.rounding import Mode, Rounding, get_mode
from fpconv.scalar.digits import all_digits, exact, hex_bits
from fpconv.scalar.dumps import Packing, get_packing, read_words
from fpconv.scalar.encode import decode
from fpconv.scalar.inspection import (
    Inspection,
    inspect_bits,
    inspect_number,
    inspect_text,
    number_in,
)
from fpconv.scalar.parse import errors_about, formats_for
from fpconv.scalar.steps import inspect_steps

__all__ = ["MODES", "Inspection", "Inspector", "Result", "deterministic_rounding", "inspect"]

MODES = tuple(mode for mode in Mode if mode is not Mode.STOCHASTIC)
MAX_LISTED_BITS = 8

Result = list[Inspection]  # one value in each format; the source's comes first


@dataclass(frozen=True)
class Inspector:
    """Inspects text in `formats`. With a `source`, it reads the text in that format first."""

    formats: Sequence[Format] = ()
    rounding: Rounding = field(default_factory=Rounding)
    source: Packing | None = None
    steps: bool = False

    def inspect(self, text: str) -> list[Result]:
        """Return a result for each value that the text holds."""
        if not self.source:
            return [[self.in_format(text, fmt) for fmt in self.formats or formats_for(text)]]
        return [self.with_conversions(found) for found in self.in_source(text, self.source)]

    def in_format(self, text: str, fmt: Format) -> Inspection:
        return (inspect_steps if self.steps else inspect_text)(text, fmt, self.rounding)

    def in_source(self, text: str, source: Packing) -> list[Inspection]:
        with errors_about(text):
            words = read_words(text, source)
        if words:
            return [
                replace(inspect_bits(text, word.bits, source.format), reading=word.reading)
                for word in words
            ]
        # The rounding options are those of the conversion, if there is one.
        reader = replace(self, rounding=Rounding()) if self.formats else self
        return [reader.in_format(text, source.format)]

    def with_conversions(self, found: Inspection) -> Result:
        return [found, *(self.convert(found, fmt) for fmt in self.formats)]

    def convert(self, found: Inspection, fmt: Format) -> Inspection:
        number = number_in(found.bits, found.fmt)
        with errors_about(found.input):
            result = inspect_number(found.input, number, fmt, self.rounding)
        return replace(result, from_=found.format, reading=found.reading)

    def every_value(self, fmt: Format) -> list[Result]:
        """Inspect each pattern of a small format. A NaN skips the formats that have none."""
        if fmt.bits > MAX_LISTED_BITS:
            raise UsageError(
                f"{fmt} has {fmt.bits} bits, too many to list its values; "
                f"name a format of {MAX_LISTED_BITS} bits or fewer, such as e4m3 or fp4"
            )
        with_nan = replace(self, formats=[other for other in self.formats if other.has_nan])
        every = (inspect_bits(hex_bits(bits, fmt), bits, fmt) for bits in range(1 << fmt.bits))
        return [(with_nan if one.class_ == "nan" else self).with_conversions(one) for one in every]


def inspect(
    value: str | bytes | SupportsFloat,
    format: object,
    *,
    rounding: str = "nearest-even",
    saturate: bool | None = None,
    flush_subnormals: bool = False,
    from_: object = None,
    big_endian: bool = False,
    index: int | None = None,
    steps: bool = False,
) -> Inspection:
    """See what `value` becomes in `format`.

    Args:
        value: Text is read as `fpconv inspect` reads it, so "0.1" is one tenth and "0x4049" is a
            bit pattern. A number is taken at its exact value, so 0.1 is the float64 nearest to
            one tenth. Bytes are those of a value in `from_`, or else in `format`.
        format: A name such as "bf16", a dtype or a `Format`.
        rounding, saturate, flush_subnormals: As for `cast`, but for stochastic rounding.
        from_: Read the value in this format, then convert it. Text may then be bare hex, a bit
            string, a byte dump or a packed word, as of "half2".
        big_endian: The bytes start with the most significant.
        index: Which value to take, where the bits hold several. 0 is the lowest, or the first.
        steps: Round each step of an expression, and list those in the result's `steps`.

    Raises:
        UsageError: The value, a format or an option cannot be understood.
        InputError: The value is NaN, and the format has none.
    """
    fmt, rules = get_format(format), deterministic_rounding(rounding, saturate, flush_subnormals)
    is_bytes = isinstance(value, bytes | bytearray | memoryview)
    if from_ is not None:
        inspector = Inspector([fmt], rules, get_packing(from_, big_endian), steps)
    elif is_bytes:
        inspector = Inspector([], rules, Packing(fmt, big_endian=big_endian))
    elif big_endian:
        raise UsageError("big_endian is for bytes; give bytes, or name their format with from_")
    else:
        inspector = Inspector([fmt], rules, None, steps)
    text = _as_text(value)
    if from_ is not None and not (is_bytes or isinstance(value, str)) and text.isalnum():
        text = f"+{text}"  # or its digits could be read as hex
    results = inspector.inspect(text)
    count = len(results)
    if (count > 1) if index is None else not -count <= index < count:
        raise UsageError(f"{text!r} holds {counted(count, 'value')}; give an index below {count}")
    return results[index or 0][-1]


def deterministic_rounding(
    mode_name: str, saturate: bool | None, flush_subnormals: bool
) -> Rounding:
    mode = get_mode(mode_name)
    if mode not in MODES:
        raise UsageError(f"{mode} rounding has no single result; choose from {', '.join(MODES)}")
    return Rounding(mode, saturate, flush_subnormals)


def _as_text(value: Any) -> str:
    if isinstance(value, str | Decimal):
        return str(value).strip()
    if isinstance(value, bytes | bytearray | memoryview):
        return repr(bytes(value))
    if isinstance(value, Rational):
        top, bottom = Decimal(int(value.numerator)), Decimal(int(value.denominator))
        return f"{top}" if bottom == 1 else f"{top}/{bottom}"
    try:
        near = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"cannot inspect a value of type {type(value).__name__}; give one number, or its text"
        ) from None
    if near == near and near != value and hasattr(value, "as_integer_ratio"):  # a long double
        return all_digits(Fraction(*value.as_integer_ratio()))
    return exact(decode(int.from_bytes(pack(">d", near)), FLOAT64))
