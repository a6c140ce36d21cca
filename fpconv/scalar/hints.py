"""Other readings of what was typed, which the user may have meant."""

import re
from collections.abc import Sequence
from contextlib import suppress

from fpconv.core.errors import Error
from fpconv.core.formats import Format, get_format
from fpconv.core.rounding import Rounding
from fpconv.scalar.dumps import Source, Word, find_bytes, read_words
from fpconv.scalar.expression import Operation
from fpconv.scalar.inspection import Inspection, format_of, inspect_bits
from fpconv.scalar.parse import find_expression, find_pattern, is_number
from fpconv.scalar.pasted import normalise
from fpconv.scalar.steps import inspect_steps

_LIKELY_FORMATS = tuple(map(get_format, ("fp32", "fp16", "fp64", "e4m3")))
_EVERYDAY_NUMBER = re.compile(
    r"""(?![01]{16})  # that many could only be bits
        (?: .*\..* | . | [1-9]\d{0,5} | [1-9]\d{0,2}0+ | [1-9]e[1-3]?\d
          | [1-9]\d (?:\W+[1-9]\d)+ )  # 10 20 is two numbers
    """,
    re.VERBOSE,
)
_EVERYDAY_SIZES = (1e-6, 1e6)
LONGEST_HINTED = 200


def as_bits(text: str, formats: Sequence[Format] = ()) -> Inspection | None:
    """What text with no 0x in front is as bits, if it looks like them. `formats` go first."""
    if len(text) > LONGEST_HINTED:
        return None
    plain = normalise(text)
    if _EVERYDAY_NUMBER.fullmatch(plain) or find_pattern(text):
        return None
    readings = [(fmt, _whole_words(text, fmt)) for fmt in (*formats, *_LIKELY_FORMATS)]
    fitting = [(fmt, words) for fmt, words in readings if len(words) == 1]
    if not is_number(text, _LIKELY_FORMATS[0]):  # a dump of several values
        fitting += [(fmt, words) for fmt, words in readings if words]
    if not fitting:
        return None
    fmt, words = fitting[0]
    found = inspect_bits(text, words[0].bits, fmt)
    # 40490000 is 3.14 as float32, and may be a dump. 16777216 is 2e-25, and is surely a number.
    if re.fullmatch(r"[1-9]\d*", plain) and not re.fullmatch("[01]+", plain):
        low, high = _EVERYDAY_SIZES
        return found if low < abs(float(found.exact)) < high else None
    return found


def _whole_words(text: str, fmt: Format) -> list[Word]:
    """Empty where the text has too few digits for the format."""
    digits = re.sub(r"\W|_", "", normalise(text))
    if not find_bytes(text):
        bits_per_digit = 1 if re.fullmatch("[01]{16,}", digits) else 4
        if len(digits) * bits_per_digit < fmt.bits:
            return []
    try:
        return read_words(text, Source(fmt)) or []
    except Error:
        return []


def is_calculation(text: str, fmt: Format) -> bool:
    try:
        return isinstance(find_expression(text, fmt), Operation)
    except Error:
        return False


def stepwise(found: Inspection, rounding: Rounding) -> Inspection | None:
    """The result of rounding each step of the input, if that is not the same."""
    if is_calculation(found.input, format_of(found)):
        with suppress(Error):
            other = inspect_steps(found.input, format_of(found), rounding)
            return other if other.bits != found.bits else None
    return None
