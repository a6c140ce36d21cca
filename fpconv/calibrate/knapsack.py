"""Choosing one option from each group, for the least cost within a size."""

from collections.abc import Sequence

import numpy as np

_STEPS = 1 << 15  # into which the room is cut; each option's size is rounded up to one

Option = tuple[int, float]  # its size and its cost


class Knapsack:
    """The multiple-choice knapsack problem, solved for every size up to `room` at once.

    The room counts what is spent beyond each group's smallest option.
    """

    def __init__(self, groups: Sequence[Sequence[Option]], room: int) -> None:
        self.step = max(-(-room // _STEPS), 1)
        self.costs = np.zeros(room // self.step + 1)  # the least, by the steps that are spent
        self._tables = []
        for options in groups:
            least = min(size for size, _ in options)
            steps = [-(-(size - least) // self.step) for size, _ in options]
            tried = np.full((len(options), len(self.costs)), np.inf)
            for row, spent, (_, cost) in zip(tried, steps, options, strict=True):
                row[spent:] = self.costs[: max(len(row) - spent, 0)] + cost
            self.costs = tried.min(0)
            self._tables.append((steps, tried.argmin(0).astype(np.uint8)))

    def choose(self, room: int) -> list[int]:
        """Give the index of each group's option. Among equals, the first is taken."""
        left, chosen = min(room // self.step, len(self.costs) - 1), []
        for steps, best in reversed(self._tables):
            chosen.append(int(best[left]))
            left -= steps[chosen[-1]]
        return chosen[::-1]
