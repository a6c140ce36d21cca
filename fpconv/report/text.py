"""Words and numbers for people. Whatever came from a file goes through `printable`."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence

_WORD = re.compile(r"([^\W_]{1,16}|.)([\W_]?)")  # and the separator after it
_MOST_ROUNDS = 6


def printable(text: str) -> str:
    """Spell out control and invisible characters, so that no escape sequence takes effect."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shortened(text: str, width: int) -> str:
    """Shorten a name from its middle: both ends matter."""
    text = printable(text)
    if len(text) <= width:
        return text
    head = (width - 1) // 3
    return f"{text[:head]}…{text[head + 1 - width :]}"


def shortened_apart(names: Iterable[str], width: int) -> list[str]:
    """Shorten the names of one table, and keep in each the words that tell it from the others."""
    names = list(map(printable, names))
    words = {name: _WORD.findall(name) for name in names if len(name) > width}
    telling: dict[str, list[int]] = {name: [] for name in words}
    short = {name: _abridged(words[name], [], width) for name in words}
    for _ in range(_MOST_ROUNDS):
        alike = defaultdict(list)
        for name, text in short.items():
            alike[text].append(name)
        for group in (group for group in alike.values() if len(group) > 1):
            places = list(zip(*(words[name] for name in group), strict=False))
            first = next((i for i, here in enumerate(places) if len(set(here)) > 1), len(places))
            for name in group:
                telling[name].append(min(first, len(words[name]) - 1))
                short[name] = _abridged(words[name], telling[name], width)
    return [short.get(name, name) for name in names]


def _abridged(words: Sequence[tuple[str, str]], telling: list[int], width: int) -> str:
    """Keep the telling words, then numbers, the last words, the first, and more of the end."""
    backwards = range(len(words) - 1, -1, -1)
    numbers = [i for i, (word, _) in enumerate(words) if word.isdigit()]
    kept: set[int] = set()
    room = width - 1  # a word takes one column more than its letters, for a separator or a "…"
    for run in (*([i] for i in (*telling, *numbers)), backwards[:3], [0], backwards):
        for index in (i for i in run if i not in kept):
            cost = len(words[index][0]) + (index != backwards[0] or bool(words[index][1]))
            if cost > room:
                break
            kept.add(index)
            room -= cost
    parts = (
        word + separator * (i + 1 in kept or i == backwards[0]) if i in kept else "…"
        for i, (word, separator) in enumerate(words)
    )
    return re.sub("…+", "…", "".join(parts))


def layer_of(name: str) -> str:
    """Cut a name after its first number, as in encoder.layers.3. One with none stays whole."""
    numbered = re.match(r"(.*?[./])?\d+(?=[./]|$)", name)
    return numbered[0] if numbered else name


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def figure(value: float | None) -> str:
    """Spell a measurement to the three digits that it is good for."""
    return "-" if value is None else f"{value:.3g}"


def share(part: float, whole: float) -> str:
    """Spell a percentage that never rounds some to none, or most to all."""
    percent = 100 * part / whole if whole else 0
    if 0 < percent < 0.1:
        return "<0.1%"
    return ">99.9%" if 99.9 < percent < 100 else f"{percent:.3g}%"


def print_json(document: object) -> None:
    """Print strict JSON on standard output."""
    # Indenting turns off the C encoder, so it is for eyes only.
    indent = 2 if sys.stdout.isatty() else None
    print(json.dumps(document, allow_nan=False, indent=indent))
