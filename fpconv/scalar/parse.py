"""From text to a number or a bit pattern, exactly: no step goes through a float."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from fpconv.core.errors import Error, UsageError
from fpconv.core.formats import CATALOGUE, Format, get_format
from fpconv.scalar.arithmetic import MAX_DECIMAL_EXPONENT, ZERO, is_negative
from fpconv.scalar.digits import Real
from fpconv.scalar.expression import Expression, evaluate, is_irrational, parse_expression
from fpconv.scalar.pasted import normalise, remove_separators
from fpconv.scalar.value import QUIET, Kind, Value

MAX_LENGTH = 20_000  # the longest exact value of any format has about 11,600 digits
USUAL_FORMATS = tuple(map(get_format, ("fp64", "fp32", "tf32", "fp16", "bf16")))

_HEX = re.compile(r"(?:0x|\d+'h)(?P<digits>[\da-f_' ]+)(?:u?l{0,2})")
_BINARY = re.compile(r"(?:0b|\d+'b)(?P<digits>[01_'|:,\s-]+)")
_FIELDS = re.compile(r"(?P<digits>[01][ |]+[01]{2,}[ |]+[01]+)")
_INFINITY = re.compile(r"(?P<sign>[-+]?) ?(?:\w*\.)?(?:inf|infinity|#inf0*)")
_NAN = re.compile(
    r"(?P<sign>[-+]?) ?(?:\w*\.)?(?:#?(?P<kind>[qs]?)nan|#ind)"
    r"(?:\((?:(?P<payload>0x[\da-f]+|0|[1-9]\d{0,40})|ind)\))?"
)


@dataclass(frozen=True)
class Number:
    """`value` is what gets rounded. Errors are measured from `real`, where there is one."""

    value: Value
    real: Real | None = None
    irrational: bool = False


@dataclass(frozen=True)
class Pattern:
    bits: int
    digits: int  # as typed, leading zeros included
    bits_per_digit: int
    fields: tuple[int, int] | None = None  # exponent and mantissa widths, if typed apart

    def fits(self, fmt: Format) -> bool:
        whole = self.fields is None or self.digits == fmt.bits
        return whole and self.bits.bit_length() <= fmt.bits

    def matching_formats(self, formats: Iterable[Format]) -> list[Format]:
        """Those of the formats that are written with the fewest digits, but no fewer than typed."""
        lengths = {fmt: -(-fmt.bits // self.bits_per_digit) for fmt in formats if self.fits(fmt)}
        fewest = min((n for n in lengths.values() if n >= self.digits), default=None)
        found = [fmt for fmt, length in lengths.items() if length == fewest]
        return [fmt for fmt in found if _fields(fmt) == self.fields] or found


def parse(text: str, fmt: Format) -> Number | Pattern:
    with errors_about(text):
        if pattern := find_pattern(text):
            _check_width(pattern, fmt)
            return pattern
        plain = normalise(text)
        return _special(plain, fmt) or value_of(_expression(plain, fmt))


def find_pattern(text: str) -> Pattern | None:
    """The bit pattern that the text spells, if it is one."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"longer than {MAX_LENGTH:,} characters; give fewer digits")
    text = normalise(text)
    if re.fullmatch(r"1 \d{3} \d{3}", text):  # 1 000 000 is a million
        return None
    found = _HEX.fullmatch(text) or _BINARY.fullmatch(text) or _FIELDS.fullmatch(text)
    if not found or not (groups := re.findall(r"[\da-f]+", found["digits"])):
        return None
    digits = "".join(groups)
    if found.re is _HEX:
        return Pattern(int(digits, 16), len(digits), 4)
    in_fields = len(groups) == 3 and len(groups[0]) == 1
    fields = (len(groups[1]), len(groups[2])) if in_fields else None
    return Pattern(int(digits, 2), len(digits), 1, fields)


def formats_for(text: str) -> Sequence[Format]:
    """The formats to show when none is named: for a bit pattern, those of its width."""
    with errors_about(text):
        if not (pattern := find_pattern(text)):
            return USUAL_FORMATS
        found = pattern.matching_formats(CATALOGUE)
        if pattern.fields and all(_fields(fmt) != pattern.fields for fmt in found):
            return [get_format("e{}m{}".format(*pattern.fields))]
    # With nothing found, the widest format either takes the pattern or says why not.
    return [fmt for fmt in found if fmt in USUAL_FORMATS] or found or USUAL_FORMATS[:1]


def ambiguity(text: str) -> str | None:
    """A warning for accepted text that has a second reading."""
    if find_pattern(text):
        return None
    plain, guessed = remove_separators(normalise(text))
    if integer := re.search(r"0x[\da-f]++(?![.p])", plain):
        return f"read {integer[0]} as an integer: a bit pattern has no sign or arithmetic"
    return f"read {text!r} as {plain}, with a thousands separator" if guessed else None


@contextmanager
def errors_about(text: str) -> Iterator[None]:
    """Put the text at the front of any error about it."""
    try:
        yield
    except Error as error:
        shown = text if len(text) <= 40 else text[:37] + "..."
        raise type(error)(f"{shown!r}: {error}") from None


def _fields(fmt: Format) -> tuple[int, int]:
    return fmt.exponent_bits, fmt.mantissa_bits


def _check_width(pattern: Pattern, fmt: Format) -> None:
    if pattern.fits(fmt):
        return
    width = pattern.digits if pattern.fields else pattern.bits.bit_length()
    cause = "too wide" if width > fmt.bits else "too narrow"
    fitting = pattern.matching_formats(CATALOGUE)
    if pattern.fields:
        way_out = "its fields fit the format e{}m{}".format(*pattern.fields)
    else:
        way_out = (
            f"it fits {fitting[0]}"
            if fitting
            else "check its digits, or name a wider format, such as e15m112"
        )
    raise UsageError(
        f"a pattern of {width} bits is {cause} for {fmt}, which has {fmt.bits}; {way_out}"
    )


def find_expression(text: str, fmt: Format) -> Expression | None:
    """None for a bit pattern, an infinity or a NaN."""
    if find_pattern(text) or _special(normalise(text), fmt):
        return None
    return _expression(normalise(text), fmt)


def is_number(text: str, fmt: Format) -> bool:
    """Whether the text reads as one, and not as a bit pattern."""
    try:
        return isinstance(parse(text, fmt), Number)
    except Error:
        return False


def value_of(expression: Expression) -> Number:
    return as_number(evaluate(expression), is_irrational(expression))


def as_number(real: Real, irrational: bool = False) -> Number:
    if real and isinstance(real, Decimal):
        # Every format rounds this stand-in just as it would the number itself.
        magnitude = Fraction(10) ** (MAX_DECIMAL_EXPONENT * (1 if real.adjusted() > 0 else -1))
    else:
        magnitude = abs(Fraction(real))
    return Number(Value(is_negative(real), magnitude), real or ZERO, irrational)


def _special(text: str, fmt: Format) -> Number | None:
    if found := _INFINITY.fullmatch(text):
        return Number(Value(found["sign"] == "-", kind=Kind.INFINITY))
    if found := _NAN.fullmatch(text):
        return Number(Value(found["sign"] == "-", _nan_mantissa(found, fmt), Kind.NAN))
    return None


def _expression(text: str, fmt: Format) -> Expression:
    if re.search(r"[\x00\ufffd]", text):
        raise UsageError("not UTF-8 text; save it as UTF-8")
    if re.fullmatch(r"\d{4}([-/])\d\d\1\d\d|\d\d?([-/])\d\d?\2(19|20)\d\d", text):
        raise UsageError("looks like a date; for arithmetic, put spaces around the operators")
    try:
        return parse_expression(remove_separators(text)[0], fmt)
    except UsageError:
        if re.fullmatch(r"(?=.*\d)(?=.*[a-f])(?:[\da-f]{4}){1,4}", text):
            raise UsageError(f"not a number; for a bit pattern, write 0x{text}") from None
        raise


def _nan_mantissa(found: re.Match[str], fmt: Format) -> Fraction:
    """The quiet bit and the payload below it, as `Value` holds them."""
    signalling = found["kind"] == "s"
    payload = int(found["payload"] or "0", 0)
    room = fmt.mantissa_bits - 1 if fmt.has_infinity else 0
    if payload.bit_length() > room:
        raise UsageError(f"the payload is too wide for {fmt}, which has {room} bits for it")
    if not payload:
        return QUIET / 2 if signalling else QUIET
    return Fraction(payload, 1 << fmt.mantissa_bits) + (0 if signalling else QUIET)
