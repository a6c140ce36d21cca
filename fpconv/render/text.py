"""Words and numbers for people. Whatever came from a file goes through `printable`."""


def printable(text: str) -> str:
    """Spell out control and invisible characters, so that no escape sequence takes effect."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, width: int) -> str:
    """Cut from the middle: both ends of a tensor's name matter."""
    text = printable(text)
    if len(text) <= width:
        return text
    head = (width - 1) // 3
    return f"{text[:head]}…{text[head + 1 - width :]}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def figure(value: float | None) -> str:
    """A measurement, to the three digits that it is good for."""
    return "-" if value is None else f"{value:.3g}"


def share(part: float, whole: float) -> str:
    """A percentage that never rounds some to none, or most to all."""
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 0.1:
        return "<0.1%"
    return ">99.9%" if 99.9 < percent < 100 else f"{percent:.3g}%"
