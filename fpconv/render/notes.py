"""What else a typed value may have meant, with the command that reads it that way."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from fpconv.core.errors import Error
from fpconv.core.formats import CATALOGUE
from fpconv.core.rounding import Mode
from fpconv.scalar.describe import Inspector, Result
from fpconv.scalar.dumps import read_words
from fpconv.scalar.hints import LONGEST_HINTED, as_bits, stepwise
from fpconv.scalar.inspection import Inspection, format_of, inspect_bits
from fpconv.scalar.parse import find_pattern
from fpconv.scalar.pasted import normalise


class Note(NamedTuple):
    text: str
    command: str
    doubtful: bool = False  # the reading that was taken may well be the wrong one


def other_readings(text: str, result: Result, inspector: Inspector) -> Iterator[Note]:
    plain, source = normalise(text), inspector.source
    if not source:
        if found := as_bits(text, inspector.formats):
            note = f"{text} was read as a decimal number. As {found.format} bits it is"
            yield Note(f"{note} {found.shortest}:", _from(found, inspector), doubtful=True)
    elif re.fullmatch(r"[1-9]\d{0,7}", plain):
        options = f"--from {source.format.short_name}{_targets(inspector)}"
        if read_words(text, source):
            note = f"{text} was read as bits. For the decimal number:"
            yield Note(note, _command(f"{plain}.0", options, inspector))
        elif 4 * len(plain) < source.format.bits:
            note = f"{text} was read as a decimal number, being too short for a pattern. For hex:"
            yield Note(note, _command(f"0x{plain}", options, inspector))
    if not (inspector.steps or source) and len(result) == 1:
        yield from _each_step(result[0], inspector)


def _each_step(found: Inspection, inspector: Inspector) -> Iterator[Note]:
    if other := stepwise(found, inspector.rounding):
        note = f"That is the exact result, rounded once. Rounding each step gives {other.shortest}:"
        options = f"-f {format_of(other).short_name} --steps"
        yield Note(note, _command(found.input, options, inspector))


def refusal(text: str, inspector: Inspector, error: Error) -> str:
    """The error's message, or a better one where the text looks like bits."""
    if inspector.source or len(text) > LONGEST_HINTED:
        return str(error)
    if (pattern := find_pattern(text)) and not all(map(pattern.fits, inspector.formats)):
        sources = pattern.matching_formats(CATALOGUE)
        if sources and pattern.fields is None:
            command = _from(inspect_bits(text, pattern.bits, sources[0]), inspector)
            return f"{error}: to convert it, run `{command}`"
    if not (found := as_bits(text, inspector.formats)):
        return str(error)
    return (
        f"{text!r}: not a number, but it looks like bits; name their format, "
        f"as in `{_from(found, inspector)}`"
    )


def _from(found: Inspection, inspector: Inspector) -> str:
    fmt = format_of(found)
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
    return " ".join(["fpconv inspect", shlex.quote(text), options, *given])
