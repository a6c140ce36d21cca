"""What a graph's operators demand of the shifts, and how large its values are.

| operator | what to state |
|---|---|
| reshape, gather, sum, mean, ReLU | nothing: the result has its operand's degree |
| product, matrix product, quotient | nothing: it has `a + b`, or `a - b` |
| power `p` | nothing: it has `a * p` |
| addition, concatenation, selection | `tie` the operands |
| norm | `norm`; the result has its own weight's degree |
| any other, and the graph's outputs | `pin` each operand; the result has `ZERO` |
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

Number = int | Fraction


@dataclass(frozen=True, slots=True)
class Degree:
    """The power of two by which the shifts multiply a value. `Degree()` is none, and is false."""

    terms: frozenset[tuple[str, Number]] = frozenset()  # (unknown, coefficient)

    @staticmethod
    def of(unknown: str) -> "Degree":
        return Degree(frozenset({(unknown, 1)}))

    @staticmethod
    def from_terms(coefficients: Mapping[str, Number]) -> "Degree":
        return Degree(frozenset(term for term in coefficients.items() if term[1]))

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: "Degree") -> "Degree":
        if not (self and other):
            return self or other
        total = dict(self.terms)
        for unknown, coefficient in other.terms:
            total[unknown] = total.get(unknown, 0) + coefficient
        return Degree.from_terms(total)

    def __sub__(self, other: "Degree") -> "Degree":
        return self + other * -1

    def __mul__(self, factor: float | Fraction) -> "Degree":
        exact = int(factor) if factor == int(factor) else Fraction(factor)
        return Degree.from_terms(
            {unknown: coefficient * exact for unknown, coefficient in self.terms}
        )

    def at(self, exponents: Mapping[str, int]) -> float:
        """Evaluate the degree. An unknown that is not listed is 0."""
        return float(sum(c * exponents.get(unknown, 0) for unknown, c in self.terms))


ZERO = Degree()


class Site(NamedTuple):
    """An operator in a model."""

    operator: str
    place: str  # its module or node

    def __str__(self) -> str:
        return f"{self.operator} in {self.place}" if self.place else self.operator


class Value(NamedTuple):
    """A weight or an activation that will be held in the target format."""

    degree: Degree
    site: Site
    peak: float
    typical: float  # its mean magnitude, or 0 if that is not known
    weights: tuple[str, ...] = ()  # those that made it
    offset: float = 0.0  # it is stored less this


class Normalization(NamedTuple):
    """A division by `sqrt(variance + epsilon)`."""

    mismatch: Degree  # the variance's degree less the epsilon's
    site: Site
    share: float  # epsilon / (variance + epsilon)


@dataclass
class Constraints:
    unknowns: dict[str, None] = field(default_factory=dict)  # in order of first use
    weights: dict[str, Value] = field(default_factory=dict)
    activations: list[Value] = field(default_factory=list)
    ties: dict[Degree, Site] = field(default_factory=dict)
    pins: dict[Degree, Site] = field(default_factory=dict)
    norms: list[Normalization] = field(default_factory=list)

    def unknown(self, name: str) -> Degree:
        """Add an unknown for something that is no weight but can be shifted, such as an epsilon."""
        self.unknowns[name] = None
        return Degree.of(name)

    def weight(self, name: str, peak: float, typical: float = 0.0, offset: float = 0.0) -> Degree:
        """Add a weight that may be shifted, and give its degree. Any other constant has `ZERO`.

        For one that is used only as `offset + w`, give the magnitudes of that sum.
        """
        degree = self.unknown(name)
        self.weights[name] = Value(degree, Site("weight", name), peak, typical, (name,), offset)
        return degree

    def activation(
        self,
        degree: Degree,
        site: Site,
        peak: float,
        typical: float = 0.0,
        weights: tuple[str, ...] = (),
    ) -> None:
        """Add a value that must fit. `weights` are those to keep wide if it cannot be made to."""
        self.activations.append(Value(degree, site, peak, typical, weights))

    def tie(self, site: Site, first: Degree, *others: Degree) -> Degree:
        """Demand that these degrees be equal, and return one of them."""
        for other in others:
            if other != first:
                kind = self.ties if first and other else self.pins
                kind.setdefault(other - first, site)
        return min(first, *others, key=lambda degree: len(degree.terms)) if others else first

    def pin(self, site: Site, *degrees: Degree) -> Degree:
        """Demand that these values stay as they are, and return `ZERO`."""
        return self.tie(site, ZERO, *degrees)

    def norm(self, site: Site, variance: Degree, share: float, epsilon: Degree = ZERO) -> None:
        """Add a norm: an epsilon beside a variance, whose degree is twice that of the input.

        `share` is epsilon / (variance + epsilon) on the sample. `epsilon` is an `unknown` if the
        epsilon can be scaled too.
        """
        self.norms.append(Normalization(variance - epsilon, site, min(share, 1 - 1e-9)))
