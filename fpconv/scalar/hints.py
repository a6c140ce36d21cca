"""Other readings of what was typed, which the user may have meant."""

import re
from collections.abc import Sequence
from contextlib import suppress

from fpconv.errors import Error
from fpconv.formats import Format, get_format
from fpconv.rounding import Rounding
from fpconv.scalar.dumps import Source, find_bytes, read_words
from fpconv.scalar.expression import Operation
from fpconv.scalar.inspection import Inspection, format_of, inspect_bits
from fpconv.scalar.parse import find_expression, find_pattern, is_number
from fpconv.scalar.pasted import normalise
from fpconv.scalar.steps import inspect_steps

_LIKELY_FORMATS = tuple(map(get_format, ("fp32", "fp16", "fp64", "e4m3")))
_EVERYDAY_NUMBER = re.compile(r"[1-9]\d{0,5}|[1-9]\d{0,2}0+|[1-9]e[1-3]?\d")
_EVERYDAY_SIZES = (1e-6, 1e6)


def as_bits(text: str, formats: Sequence[Format] = ()) -> Inspection | None:
    """What text with no 0x in front is as bits, if it looks like them. `formats` go first."""
    plain = normalise(text)
    if not re.fullmatch(r"[^.]{2,200}", plain) or re.fullmatch(r"[1-9]\d(\W+[1-9]\d)+", plain):
        return None
    is_binary = re.fullmatch("[01]{16,}", plain)
    if find_pattern(text) or (_EVERYDAY_NUMBER.fullmatch(plain) and not is_binary):
        return None
    readings = []
    for fmt in (*formats, *_LIKELY_FORMATS):
        with suppress(Error):
            words = read_words(text, Source(fmt))
            typed = len(find_bytes(text) or b"") * 2 or len(re.sub(r"\W|_", "", plain))
            if words and ((typed * 4 >= fmt.bits and not is_binary) or typed == fmt.bits):
                readings.append((len(words), inspect_bits(text, words[0].bits, fmt)))
    if not readings:
        return None
    count, found = min(readings, key=lambda reading: reading[0] > 1)
    if count > 1 and is_number(text, format_of(found)):
        return None
    # 40490000 is 3.14 as float32, and may be a dump. 16777216 is 2e-25, and is surely a number.
    if re.fullmatch(r"[1-9]\d*", plain) and not re.fullmatch("[01]+", plain):
        low, high = _EVERYDAY_SIZES
        return found if low < abs(float(found.exact)) < high else None
    return found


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
