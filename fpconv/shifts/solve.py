"""Choose the exponents. Each goal gives way to those before it:

1. Nothing overflows.
2. Each activation has a factor of 2 to spare. If that holds unshifted, nothing is shifted.
3. No precision is lost, to subnormals or to an epsilon that does not scale with its norm.
4. Each activation has a factor of 8 to spare.
5. The least shifting.

A weight that moves anyway is then lifted clear of the subnormals, if it lay among them, and an
epsilon that moves anyway follows its norms as closely as it can.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from math import floor, inf, log2
from typing import NamedTuple

from fpconv.core.formats import Format
from fpconv.shifts.constraints import Constraints, Norm, Site, Value
from fpconv.shifts.degree import Degree, Equations
from fpconv.shifts.program import Goal, Program

HEALTHY_HEADROOM = 2
REPAIRED_HEADROOM = 8

Limits = Iterable[tuple[Degree, float]]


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
        """A value's peak after the shifts."""
        return float(value.peak * 2 ** value.degree.at(self.exponents))

    def change(self, norm: Norm) -> float:
        """The relative change of a norm's output."""
        return float(
            abs((1 + norm.share * (2 ** -norm.mismatch.at(self.exponents) - 1)) ** -0.5 - 1)
        )


def solve(constraints: Constraints, target: Format) -> Solution:
    """The shifts that bring the values into `target`'s range, and the values that none can."""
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


def uneven_norms(constraints: Constraints, solution: Solution, target: Format) -> list[Norm]:
    """The norms that change by more than a rounding, as their epsilons did not scale with them."""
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
