"""Other readings of what was typed, each with the command that reads it that way."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from fpconv.core.errors import Error, shell_words
from fpconv.core.formats import CATALOGUE, Format, get_format
from fpconv.core.rounding import Mode
from fpconv.scalar.describe import Inspector, Result
from fpconv.scalar.dumps import DumpedWord, Packing, find_bytes, read_words
from fpconv.scalar.expression import Operation
from fpconv.scalar.inspection import Inspection, inspect_bits
from fpconv.scalar.parse import find_expression, find_pattern, is_number, normalise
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
_LONGEST_HINTED = 200


class Hint(NamedTuple):
    text: str
    command: str
    doubtful: bool = False  # the reading that was taken may well be the wrong one


def other_readings(text: str, result: Result, inspector: Inspector) -> Iterator[Hint]:
    plain, source = normalise(text), inspector.source
    if not source:
        if found := as_bits(text, inspector.formats):
            note = f"{text} was read as a decimal number. As {found.format} bits it is"
            yield Hint(f"{note} {found.shortest}:", _command_from(found, inspector), doubtful=True)
    elif re.fullmatch(r"[1-9]\d{0,7}", plain):
        options = f"--from {source.format.short_name}{_targets(inspector)}"
        if read_words(text, source):
            note = f"{text} was read as bits. For the decimal number:"
            yield Hint(note, _command(f"{plain}.0", options, inspector))
        elif 4 * len(plain) < source.format.bits:
            note = f"{text} was read as a decimal number, being too short for a pattern. For hex:"
            yield Hint(note, _command(f"0x{plain}", options, inspector))
    if not (inspector.steps or source) and len(result) == 1:
        yield from _steps_hint(result[0], inspector)


def _steps_hint(found: Inspection, inspector: Inspector) -> Iterator[Hint]:
    with suppress(Error):
        if is_calculation(found.input, found.fmt):
            other = inspect_steps(found.input, found.fmt, inspector.rounding)
            if other.bits != found.bits:
                note = "That is the exact result, rounded once. Rounding each step gives"
                command = _command(found.input, f"-f {other.fmt.short_name} --steps", inspector)
                yield Hint(f"{note} {other.shortest}:", command)


def refusal(text: str, inspector: Inspector, error: Error) -> str:
    """Return the error's message, or a better one where the text looks like bits."""
    if inspector.source or len(text) > _LONGEST_HINTED:
        return str(error)
    if (pattern := find_pattern(text)) and not all(map(pattern.fits, inspector.formats)):
        sources = pattern.matching_formats(CATALOGUE)
        if sources and pattern.fields is None:
            command = _command_from(inspect_bits(text, pattern.bits, sources[0]), inspector)
            return f"{error}: to convert it, run `{command}`"
    if not (found := as_bits(text, inspector.formats)):
        return str(error)
    return (
        f"{text!r}: not a number, but it looks like bits; name their format, "
        f"as in `{_command_from(found, inspector)}`"
    )


def _command_from(found: Inspection, inspector: Inspector) -> str:
    fmt = found.fmt
    targets = "" if list(inspector.formats) == [fmt] else _targets(inspector)
    return _command(found.input, f"--from {fmt.short_name}{targets}", inspector)


def _targets(inspector: Inspector) -> str:
    return "".join(f" --to {fmt.short_name}" for fmt in inspector.formats)


def _command(text: str, options: str, inspector: Inspector) -> str:
    rounding = inspector.rounding
    flags = {
        f"--rounding {rounding.mode}": rounding.mode is not Mode.NEAREST_EVEN,
        "--saturate": rounding.saturate,
        "--no-saturate": rounding.saturate is False,
        "--flush-subnormals": rounding.flush_subnormals,
    }
    given = (flag for flag, is_given in flags.items() if is_given)
    return " ".join(["fpconv inspect", shell_words(text), options, *given])


def as_bits(text: str, formats: Sequence[Format] = ()) -> Inspection | None:
    """Inspect text with no 0x in front as bits, if it looks like them. Try `formats` first."""
    if len(text) > _LONGEST_HINTED:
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


def _whole_words(text: str, fmt: Format) -> list[DumpedWord]:
    """Read the text as values of a format, or as none if it has too few digits for one."""
    digits = re.sub(r"\W|_", "", normalise(text))
    if not find_bytes(text):
        bits_per_digit = 1 if re.fullmatch("[01]{16,}", digits) else 4
        if len(digits) * bits_per_digit < fmt.bits:
            return []
    try:
        return read_words(text, Packing(fmt)) or []
    except Error:
        return []


def is_calculation(text: str, fmt: Format) -> bool:
    try:
        return isinstance(find_expression(text, fmt), Operation)
    except Error:
        return False
