"""Linear expressions of the unknown exponents, and what a set of equations makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from heapq import heapify, heappop, heappush

Number = int | Fraction


@dataclass(frozen=True, slots=True)
class Degree:
    """The power of two by which the shifts multiply a value. `Degree()` is none, and is false."""

    terms: frozenset[tuple[str, Number]] = frozenset()  # (unknown, coefficient)

    @staticmethod
    def of(unknown: str) -> "Degree":
        return Degree(frozenset({(unknown, 1)}))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "Degree") -> "Degree":
        if not (self and other):
            return self or other
        total = dict(self.terms)
        for unknown, coefficient in other.terms:
            total[unknown] = total.get(unknown, 0) + coefficient
        return _degree(total)

    def __sub__(self, other: "Degree") -> "Degree":
        return self + other * -1

    def __mul__(self, factor: float | Fraction) -> "Degree":
        exact = int(factor) if factor == int(factor) else Fraction(factor)
        return _degree({unknown: coefficient * exact for unknown, coefficient in self.terms})

    def at(self, exponents: Mapping[str, int]) -> float:
        """Its value. An unknown that is not listed is 0."""
        return float(sum(c * exponents.get(unknown, 0) for unknown, c in self.terms))


ZERO = Degree()


def _degree(coefficients: Mapping[str, Number]) -> Degree:
    return Degree(frozenset(term for term in coefficients.items() if term[1]))


class Equations:
    """Degrees that are zero, in echelon form: each row defines an unknown by those left free."""

    def __init__(self, unknowns: list[str]) -> None:
        self._order = {unknown: position for position, unknown in enumerate(unknowns)}
        self._rows: dict[str, tuple[int, Degree]] = {}  # by the unknown it defines

    def add(self, degree: Degree, number: int) -> None:
        """`number` names the equation, and grows from one to the next."""
        rest, _ = self.reduce(degree)
        if rest:
            # Defining the newest unknown keeps the rows short in a chain of layers.
            pivot, coefficient = max(rest.terms, key=lambda term: self._order[term[0]])
            self._rows[pivot] = number, rest * (1 / Fraction(coefficient))

    def reduce(self, degree: Degree) -> tuple[Degree, int]:
        """The same degree in free unknowns, and the last equation that this took (or -1)."""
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
        return _degree(total), last

    def rows(self) -> list[Degree]:
        return [row for _, row in self._rows.values()]
