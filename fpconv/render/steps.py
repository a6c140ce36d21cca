"""The steps of an expression, each with what rounding did to it."""

from collections.abc import Sequence

from rich.text import Text

from fpconv.core.rounding import Rounding
from fpconv.render.explain import abridged, what_rounding_did
from fpconv.report.columns import LABEL, folded
from fpconv.report.text import shortened
from fpconv.scalar.inspection import Step, format_of

_MOST_DIGITS = 24
_INDENT = "    "


def step_lines(steps: Sequence[Step], rounding: Rounding, width: int) -> list[Text]:
    lines = []
    for number, (unrounded, found) in enumerate(steps, start=1):
        fmt = format_of(found)
        why = None if found.rounded == "exact" else what_rounding_did(found, rounding, verb=True)
        stored = abridged(found.exact, fmt, _MOST_DIGITS)
        worked = f"{shortened(found.input, 2 * _MOST_DIGITS + 7)}"
        if unrounded != found.input:
            digits = abridged(unrounded, fmt, _MOST_DIGITS)
            worked += f" ≈ {digits[1:]}" if digits[0] == "≈" else f" = {digits}"
        worked += f", stored as {stored}" if why else ""
        for index, line in enumerate(folded(worked, width - len(_INDENT))):
            lines.append(Text(("" if index else f"{number}.").ljust(len(_INDENT)) + line))
        if why:
            lines += [Text(_INDENT + line, LABEL) for line in folded(why, width - len(_INDENT))]
    return lines
