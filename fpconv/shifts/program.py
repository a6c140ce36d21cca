"""An integer program over the exponents, with goals that are met in order of rank."""

from collections.abc import Iterable, Mapping

import numpy as np

from fpconv.core.errors import needs_extra
from fpconv.shifts.degree import Degree

# For each degree, the most that it should be. Each bit beyond that costs 1.
Goal = Mapping[Degree, float]

MAX_EXPONENT = 40  # more than float16's whole range
SECONDS = 20  # for one goal; the best answer so far is taken then


def excess(goal: Goal, exponents: Mapping[str, int]) -> float:
    return sum(max(0.0, degree.at(exponents) - most) for degree, most in goal.items())


class Program:
    def __init__(self, unknowns: Iterable[str], equations: Iterable[Degree]) -> None:
        self.exponents = dict.fromkeys(unknowns, 0)
        self.equations = list(equations)
        self._held: list[Goal] = []

    def meet(self, goal: Goal, *, hold: bool = True) -> None:
        """Come as near to `goal` as the goals held so far allow."""
        if excess(goal, self.exponents):
            found = self._search(goal)
            if found and excess(goal, found) < excess(goal, self.exponents):
                self.exponents = found
        if hold:
            at = self.exponents
            self._held.append({degree: max(most, degree.at(at)) for degree, most in goal.items()})

    def _search(self, goal: Goal) -> dict[str, int] | None:
        with needs_extra("check", "rescaling"):
            from scipy.optimize import Bounds, LinearConstraint, milp
            from scipy.sparse import coo_array

        # Columns: the exponents, then the excess of each of the goal's rows.
        column = {unknown: index for index, unknown in enumerate(self.exponents)}
        rows = [(degree, -np.inf, most) for g in (goal, *self._held) for degree, most in g.items()]
        rows += [(degree, 0, 0) for degree in self.equations]
        cells = [(-1.0, row, len(column) + row) for row in range(len(goal))]
        for row, (degree, _, _) in enumerate(rows):
            cells += sorted((float(c), row, column[unknown]) for unknown, c in degree.terms)
        values, *positions = zip(*cells, strict=True)
        matrix = coo_array((values, np.array(positions, np.int32)))
        _, lows, highs = zip(*rows, strict=True)
        is_excess = np.arange(len(column) + len(goal)) >= len(column)
        result = milp(
            is_excess.astype(float),
            constraints=LinearConstraint(matrix, lows, highs),
            integrality=~is_excess,
            bounds=Bounds(
                np.where(is_excess, 0, -MAX_EXPONENT), np.where(is_excess, np.inf, MAX_EXPONENT)
            ),
            options={"time_limit": SECONDS},
        )
        if result.x is None:
            return None
        return {unknown: round(result.x[index]) for unknown, index in column.items()}
