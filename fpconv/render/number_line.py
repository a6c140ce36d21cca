"""The input, to scale, among the stored value and its two neighbours."""

from decimal import Decimal

from rich.text import Text

from fpconv.core.formats import Format
from fpconv.render.explain import abridged
from fpconv.report.columns import LABEL
from fpconv.scalar.digits import decimal_context
from fpconv.scalar.inspection import Inspection

_MARGIN = 3
_INPUT = "bold magenta"


def number_line(found: Inspection, fmt: Format, width: int) -> list[Text]:
    """Three lines: the input's marker, the axis, and the values. A NaN has no place on it."""
    if found.class_ == "nan":
        return [Text(), Text("NaN has no place on the number line".center(width), LABEL), Text()]
    below, above = _gap(found.previous, found.exact), _gap(found.next, found.exact)
    longest = max(filter(None, (below, above)), default=Decimal(1))
    middle = width // 2
    reach = middle - _MARGIN

    def column(offset: Decimal) -> int:
        """A point beyond the ends of the axis goes in its margin."""
        share = decimal_context().divide(offset, longest)
        if share.copy_abs() > 1:
            return 0 if share < 0 else width - 1
        return middle + round(float(share) * reach)

    places = {
        "previous": column((below or longest).copy_negate()),
        "stored": middle,
        "next": column(above or longest),
    }

    axis = ["─"] * width
    values = Text()
    labels = _labels(found, fmt, room=width // 3 - 1)
    for name, label in labels.items():
        place = places[name]
        axis[place] = "●" if place == middle else "┼"
        end = middle - len(labels["stored"]) // 2 - 1 if name == "previous" else width
        start = min(max(place - len(label) // 2, len(values) + bool(values)), end - len(label))
        values.pad_right(start - len(values))
        values.append(label, "bold" if place == middle else LABEL)

    offset = Decimal(found.error or 0).copy_negate()
    if offset.is_infinite() and found.class_ == "infinity":
        # Anything that overflowed lies between the largest value and infinity.
        offset = decimal_context().divide(longest.copy_sign(offset), 2)
    return [_marker(column(offset), width), Text("".join(axis)), values]


def _labels(found: Inspection, fmt: Format, room: int) -> dict[str, str]:
    """The values, or just their names if too few digits fit to tell them apart."""
    values = {"previous": found.previous, "stored": found.exact, "next": found.next}
    labels = {name: abridged(value, fmt, room) for name, value in values.items() if value}
    distinct = len({label.lstrip("≈") for label in labels.values()}) == len(labels)
    return labels if distinct else {name: name for name in labels}


def _gap(neighbour: str | None, stored: str) -> Decimal | None:
    if neighbour is None:
        return None
    gap = decimal_context().subtract(Decimal(neighbour), Decimal(stored)).copy_abs()
    return gap if gap.is_finite() else None


def _marker(column: int, width: int) -> Text:
    if column in (0, width - 1):
        return Text("◀ input" if column == 0 else "input ▶".rjust(width), _INPUT)
    if column > width // 2:
        return Text("input ▼".rjust(column + 1), _INPUT)
    return Text(" " * column + "▼ input", _INPUT)
