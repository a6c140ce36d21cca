"""Choose the exponents. Each goal gives way to those before it:

1. Nothing overflows.
2. Each activation has a factor of 2 to spare. If that holds unshifted, nothing is shifted.
3. No precision is lost, to subnormals or to an epsilon that does not scale with its norm.
4. Each activation has a factor of 8 to spare.
5. The least shifting.

A weight that moves anyway is then lifted clear of the subnormals, if it lay among them, and an
epsilon that moves anyway follows its norms as closely as it can.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from heapq import heapify, heappop, heappush
from math import floor, inf, log2
from typing import NamedTuple

import numpy as np

from fpconv.core.errors import needs_extra
from fpconv.core.formats import Format
from fpconv.shifts.constraints import Constraints, Degree, Normalization, Site, Value

# For each degree, the most that it should be. Each bit beyond that costs 1.
Goal = Mapping[Degree, float]

MAX_EXPONENT = 40  # more than float16's whole range
SECONDS = 20  # for one goal; the best answer so far is taken then

HEALTHY_HEADROOM = 2
REPAIRED_HEADROOM = 8

Limits = Iterable[tuple[Degree, float]]


class Equations:
    """Degrees that are zero, in echelon form: each row defines an unknown by those left free."""

    def __init__(self, unknowns: list[str]) -> None:
        self._order = {unknown: position for position, unknown in enumerate(unknowns)}
        self._rows: dict[str, tuple[int, Degree]] = {}  # by the unknown it defines

    def add(self, degree: Degree, number: int) -> None:
        """Add the equation `degree = 0`. `number` names it, and grows from one to the next."""
        rest, _ = self.reduce(degree)
        if rest:
            # Defining the newest unknown keeps the rows short in a chain of layers.
            pivot, coefficient = max(rest.terms, key=lambda term: self._order[term[0]])
            self._rows[pivot] = number, rest * (1 / Fraction(coefficient))

    def reduce(self, degree: Degree) -> tuple[Degree, int]:
        """Express a degree in free unknowns, and give the last equation that this took, or -1."""
        total, last = dict(degree.terms), -1
        queue = [(self._rows[unknown][0], unknown) for unknown in total if unknown in self._rows]
        heapify(queue)
        while queue:  # a row holds only unknowns that later rows define
            number, pivot = heappop(queue)
            factor = total[pivot]
            if not factor:
                continue
            last = number
            for unknown, coefficient in self._rows[pivot][1].terms:
                if unknown not in total and unknown in self._rows:
                    heappush(queue, (self._rows[unknown][0], unknown))
                total[unknown] = total.get(unknown, 0) - factor * coefficient
        return Degree.from_terms(total), last

    def rows(self) -> list[Degree]:
        return [row for _, row in self._rows.values()]


def excess(goal: Goal, exponents: Mapping[str, int]) -> float:
    return sum(max(0.0, degree.at(exponents) - most) for degree, most in goal.items())


class Program:
    """An integer program over the exponents, with goals that are met in order of rank."""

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


class Stuck(NamedTuple):
    """A value that overflows even after the shifts."""

    site: Site
    peak: float
    pinned_by: Site | None  # None if no weight scales it, or if shrinking it grows another
    weights: tuple[str, ...]


@dataclass(frozen=True)
class Solution:
    exponents: dict[str, int]  # those that are not 0
    stuck: list[Stuck]  # in the order in which they were stated

    def peak(self, value: Value) -> float:
        """Give a value's peak after the shifts."""
        return float(value.peak * 2 ** value.degree.at(self.exponents))

    def change(self, norm: Normalization) -> float:
        """Give the relative change of a norm's output."""
        return float(
            abs((1 + norm.share * (2 ** -norm.mismatch.at(self.exponents) - 1)) ** -0.5 - 1)
        )


def solve(constraints: Constraints, target: Format) -> Solution:
    """Find the shifts that bring the values into `target`'s range, and the values that none can."""
    equations = Equations(list(constraints.unknowns))
    # Ties go first, so that the last equation to fix a degree is an operator that pins it.
    stated = [*constraints.ties.items(), *constraints.pins.items()]
    for number, (degree, _) in enumerate(stated):
        equations.add(degree, number)
    reduce = cache(equations.reduce)

    def goal(limits: Limits) -> Goal:
        tightest: dict[Degree, float] = {}
        for degree, most in limits:
            if free := reduce(degree)[0]:
                tightest[free] = min(floor(most), tightest.get(free, inf))
        return tightest

    weights, activations = list(constraints.weights.values()), constraints.activations
    values = weights + activations
    program = Program(constraints.unknowns, equations.rows())
    program.meet(goal(_below(values, target.max)))
    program.meet(goal(_below(activations, target.max / HEALTHY_HEADROOM)))
    if any(program.exponents.values()):
        no_worse = [(degree, max(most, 0)) for degree, most in _precise(values, target)]
        program.meet(goal([*no_worse, *_epsilons(constraints, target)]))
        program.meet(goal(_below(activations, target.max / REPAIRED_HEADROOM)))
        least = _equal_to({Degree.of(name): 0 for name in constraints.unknowns})
        program.meet(least, hold=False)
        before = program.exponents
        program.equations += [Degree.of(name) for name in before if not before[name]]
        program.meet(goal(_precise(weights, target)))
        if program.exponents != before:
            program.meet(least, hold=False)
        _match_epsilons(program, constraints)

    solution = Solution({name: k for name, k in program.exponents.items() if k}, [])
    for value in values:
        if (peak := solution.peak(value)) > target.max:
            free, last = reduce(value.degree)
            pinned_by = None if free or last < 0 else stated[last][1]
            solution.stuck.append(Stuck(value.site, peak, pinned_by, value.weights))
    return solution


def uneven_norms(
    constraints: Constraints, solution: Solution, target: Format
) -> list[Normalization]:
    """Find the norms that change by more than a rounding, as their epsilons did not scale too."""
    return [norm for norm in constraints.norms if solution.change(norm) > target.eps / 4]


def _match_epsilons(program: Program, constraints: Constraints) -> None:
    """With the weights as they are, bring each epsilon that moves in step with its norms."""
    at = program.exponents
    if any(at[name] for name in at if name not in constraints.weights):
        program.meet(_equal_to({Degree.of(name): at[name] for name in constraints.weights}))
        program.meet(_equal_to({norm.mismatch: 0 for norm in constraints.norms}))


def _equal_to(wanted: Goal) -> Goal:
    return {degree * sign: value * sign for degree, value in wanted.items() for sign in (1, -1)}


def _below(values: list[Value], limit: float) -> Limits:
    return [(value.degree, log2(limit / value.peak)) for value in values if 0 < value.peak < inf]


def _precise(values: list[Value], target: Format) -> Iterator[tuple[Degree, float]]:
    for value in values:
        if 0 < value.typical < inf:
            # Stored as w in offset + w, a value has no finer steps than those beside the offset.
            least = abs(value.offset) / 2 or target.smallest_normal * 2
            yield value.degree * -1, log2(value.typical / least)


def _epsilons(constraints: Constraints, target: Format) -> Iterator[tuple[Degree, float]]:
    """Keep each norm's change, about share * |2**-mismatch - 1| / 2, below a rounding's."""
    allowed = target.eps / 4
    for norm in constraints.norms:
        if norm.share > 0:
            room = 2 * allowed / norm.share
            yield norm.mismatch * -1, log2(1 + room)
            if room < 1:
                yield norm.mismatch, -log2(1 - room)
