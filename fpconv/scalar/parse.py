"""Reading text as a number or a bit pattern, exactly: no step goes through a float.

The text may be as it was pasted from code, a log, a paper or a spreadsheet.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from fpconv.core.errors import Error, UsageError
from fpconv.core.formats import CATALOGUE, Format, get_format
from fpconv.scalar.digits import Real
from fpconv.scalar.encode import QUIET, Category, ExactValue
from fpconv.scalar.expression import (
    MAX_DECIMAL_EXPONENT,
    ZERO,
    Expression,
    evaluate,
    is_irrational,
    is_negative,
    parse_expression,
)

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

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": "*", "⋅": "*", "÷": "/", "∞": "inf", "π": "pi", "ε": "eps"}
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | dict.fromkeys("“”", '"')
)

_WRAPPERS = [
    re.compile(pattern)
    for pattern in (
        r"(?:[=≈])(.+)",
        r"(.+)[,;]",
        r"\"(.+)\"",
        r"'(.+)'",
        r"`(.+)`",
        r"\[(.+)\]",
        # np.float32(3.14), float('inf'), tensor(3.1400, dtype=torch.bfloat16)
        r"(?:\w+\.)*(?:tensor|array|b?float\w*|half|double|decimal)\(([^,]+)(?:, *\w+=.*)?\)",
    )
]
_MOST_WRAPPERS = 10

_GROUPED = re.compile(
    r"""(?P<sign>[-+]?)
        (?P<whole>[1-9]\d{0,2} (?P<separator>[,. ]) (?:\d{3}(?P=separator))* \d{3}
                | [1-9]\d? (?:,\d\d)+ ,\d{3})  # lakhs and crores
        (?: (?!(?P=separator)) [.,] (?P<fraction>\d+) )?
        (?P<rest>e[-+]?\d+|%)?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    """A parsed number. `value` is what gets rounded, and errors are measured from `real`."""

    value: ExactValue
    real: Real | None = None
    irrational: bool = False


@dataclass(frozen=True)
class BitPattern:
    bits: int
    digits: int  # as typed, leading zeros included
    bits_per_digit: int
    fields: tuple[int, int] | None = None  # exponent and mantissa widths, if typed apart

    def fits(self, fmt: Format) -> bool:
        whole = self.fields is None or self.digits == fmt.bits
        return whole and self.bits.bit_length() <= fmt.bits

    def matching_formats(self, formats: Iterable[Format]) -> list[Format]:
        """Pick the formats written with the fewest digits, but no fewer than were typed."""
        lengths = {fmt: -(-fmt.bits // self.bits_per_digit) for fmt in formats if self.fits(fmt)}
        fewest = min((n for n in lengths.values() if n >= self.digits), default=None)
        found = [fmt for fmt, length in lengths.items() if length == fewest]
        return [fmt for fmt in found if _fields(fmt) == self.fields] or found


def parse(text: str, fmt: Format) -> Number | BitPattern:
    with errors_about(text):
        if pattern := find_pattern(text):
            _check_width(pattern, fmt)
            return pattern
        plain = normalise(text)
        return _special(plain, fmt) or value_of(_expression(plain, fmt))


def find_pattern(text: str) -> BitPattern | None:
    """Return the bit pattern that the text spells, if it is one."""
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
        return BitPattern(int(digits, 16), len(digits), 4)
    in_fields = len(groups) == 3 and len(groups[0]) == 1
    fields = (len(groups[1]), len(groups[2])) if in_fields else None
    return BitPattern(int(digits, 2), len(digits), 1, fields)


def formats_for(text: str) -> Sequence[Format]:
    """Choose the formats to show when none is named: for a bit pattern, those of its width."""
    with errors_about(text):
        if not (pattern := find_pattern(text)):
            return USUAL_FORMATS
        found = pattern.matching_formats(CATALOGUE)
        if pattern.fields and all(_fields(fmt) != pattern.fields for fmt in found):
            return [get_format("e{}m{}".format(*pattern.fields))]
    # With nothing found, the widest format either takes the pattern or says why not.
    return [fmt for fmt in found if fmt in USUAL_FORMATS] or found or USUAL_FORMATS[:1]


def ambiguity(text: str) -> str | None:
    """Return a warning if accepted text has a second reading."""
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


def _check_width(pattern: BitPattern, fmt: Format) -> None:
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
    """Parse a formula or a number. Return None for a bit pattern, an infinity or a NaN."""
    if find_pattern(text) or _special(normalise(text), fmt):
        return None
    return _expression(normalise(text), fmt)


def is_number(text: str, fmt: Format) -> bool:
    """Say whether the text reads as a number, and not as a bit pattern."""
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
    return Number(ExactValue(is_negative(real), magnitude), real or ZERO, irrational)


def _special(text: str, fmt: Format) -> Number | None:
    if found := _INFINITY.fullmatch(text):
        return Number(ExactValue(found["sign"] == "-", kind=Category.INFINITY))
    if found := _NAN.fullmatch(text):
        return Number(ExactValue(found["sign"] == "-", _nan_mantissa(found, fmt), Category.NAN))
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
    """Compute a NaN's quiet bit and the payload below it, as `ExactValue` holds them."""
    signalling = found["kind"] == "s"
    payload = int(found["payload"] or "0", 0)
    room = fmt.mantissa_bits - 1 if fmt.has_infinity else 0
    if payload.bit_length() > room:
        raise UsageError(f"the payload is too wide for {fmt}, which has {room} bits for it")
    if not payload:
        return QUIET / 2 if signalling else QUIET
    return Fraction(payload, 1 << fmt.mantissa_bits) + (0 if signalling else QUIET)


def normalise(text: str) -> str:
    """Bring text to lower case and plain symbols, without the quotes or call around it."""
    text = text.strip()
    if not text.isascii():
        text = re.sub("[⁺⁻]?[⁰¹²³⁴-⁹]+", lambda m: "^" + unicodedata.normalize("NFKC", m[0]), text)
        text = "".join(map(_plain, text)).translate(_SYMBOLS).strip()
    text = text.lower()
    if re.match(r"\S{40,} *\r?\n", text):  # one long number, as the terminal wrapped it
        text = "".join(text.split())
    for _ in range(_MOST_WRAPPERS):
        inner = next(filter(None, (wrapper.fullmatch(text) for wrapper in _WRAPPERS)), None)
        if not inner:
            break
        text = inner[1].strip()
    return text


def remove_separators(text: str) -> tuple[str, bool]:
    """Drop digit separators. Also say whether that took a guess, as 65,504 does."""
    if (found := _GROUPED.fullmatch(text)) and not re.fullmatch(r"[^.,]*\.[^.,]*", text):
        whole = re.sub(r"\D", "", found["whole"])
        guessed = len(found["whole"]) == len(whole) + 1 and not found["fraction"]
        fraction = f".{found['fraction']}" if found["fraction"] else ""
        return found["sign"] + whole + fraction + (found["rest"] or ""), guessed
    if re.fullmatch(r"[-+]?\d+( \d{3})*\.(\d{3,5} )*\d+(e[-+]?\d+)?", text):  # 3.141 592 65
        return text.replace(" ", ""), False
    if re.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+|%)?", text):
        point = f"write {text.replace(',', '.')}" if len(text) < 30 else "use a point"
        raise UsageError(
            f"the comma is ambiguous; {point} for a decimal, or give two values separately"
        )
    return re.sub(r"(?<=[\da-f])[_'](?=[\da-f])", "", text), False


def _plain(character: str) -> str:
    # NFKC on the whole text would turn 1½ into 11/2.
    category = unicodedata.category(character)
    if category == "Zs" or unicodedata.east_asian_width(character) == "F":
        return unicodedata.normalize("NFKC", character)
    return "" if category == "Cf" else character
