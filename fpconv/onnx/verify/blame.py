"""Finding the few suspects that cause most of an error, in a bounded number of runs.

Each run converts one group of suspects alone. Groups with too much error are halved, the largest
first, until the small errors of the rest add up to little. Independent errors add as squares.
The groups that cost least for their worth are then cleared together, and that is checked by a run.
"""

from collections.abc import Callable, Sequence
from math import hypot
from typing import Generic, NamedTuple, TypeVar

Suspect = TypeVar("Suspect")

MAX_SPLITS = 24  # of two runs each
MAX_CHECKS = 6


class _Group(NamedTuple, Generic[Suspect]):
    members: Sequence[Suspect]
    error: float


def clear(
    suspects: Sequence[Suspect],
    error_of: Callable[[Sequence[Suspect]], float],
    error: float,
    aim: float,
    worth: Callable[[Suspect], float],
) -> list[Suspect]:
    """As many suspects as can be converted within `aim`. `error` is that of converting all."""
    groups = [_Group(suspects, error)]
    for _ in range(MAX_SPLITS):
        divisible = [group for group in groups if len(group.members) > 1]
        if hypot(*(group.error for group in divisible)) <= aim:
            break
        # Beyond a few times the aim, more error says nothing about how many are to blame.
        group = max(
            divisible, key=lambda group: min(group.error, 2 * aim) ** 2 * len(group.members) ** 0.5
        )
        groups.remove(group)
        middle = len(group.members) // 2
        groups += [
            _Group(half, error_of(half))
            for half in (group.members[:middle], group.members[middle:])
        ]

    groups.sort(key=lambda group: min(group.error, 1e9) ** 2 / sum(map(worth, group.members)))
    groups = [group for group in groups if group.error <= aim]

    def members(count: int) -> list[Suspect]:
        return [suspect for group in groups[:count] for suspect in group.members]

    good, bad = 0, len(groups) + 1
    count = max(n for n in range(bad) if hypot(*(group.error for group in groups[:n])) <= aim)
    for _ in range(MAX_CHECKS):
        if good < count < bad:
            good, bad = (count, bad) if error_of(members(count)) <= aim else (good, count)
        count = (good + bad) // 2
    return members(good)
