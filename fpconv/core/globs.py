"""Patterns for the names of tensors."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache


class Glob:
    """A shell pattern that covers a whole name. A name with brackets in it also matches itself."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self._match = re.compile(fnmatch.translate(pattern)).match

    def matches(self, *names: str) -> bool:
        return self.pattern in names or any(map(self._match, names))

    def covers(self, *names: str) -> bool:
        """Whether it matches a name, or a subtree or a folder in which that lies."""
        return self.matches(*names) or any(below.matches(*names) for below in _below(self.pattern))


@cache
def _below(pattern: str) -> tuple[Glob, Glob]:
    return Glob(f"{pattern}.*"), Glob(f"{pattern.rstrip('/')}/*")


def unmatched(flag: str, patterns: Iterable[str], tensors: Collection[Sequence[str]]) -> list[str]:
    """Warn of each pattern that matches nothing. A tensor is given as its names, full one first."""
    idle = [g.pattern for g in map(Glob, patterns) if not any(g.matches(*t) for t in tensors)]
    return no_match(flag, idle, [names[0] for names in tensors] if idle else ())


def no_match(flag: str, patterns: Iterable[str], names: Collection[str]) -> list[str]:
    """Word a warning for each of these patterns, which matched none of the names."""
    warnings = []
    for pattern in patterns:
        wider = Glob(f"*{pattern.strip('*')}*")
        hint = f"; a pattern covers the whole name, so try '{wider.pattern}'"
        warnings.append(f"{flag} '{pattern}' matches no tensor{hint * wider.matches(*names)}")
    return warnings
