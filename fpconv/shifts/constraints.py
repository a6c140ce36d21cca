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

from dataclasses import dataclass, field
from typing import NamedTuple

from fpconv.shifts.degree import ZERO, Degree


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
        """The degree of something other than a weight that can be shifted, such as an epsilon."""
        self.unknowns[name] = None
        return Degree.of(name)

    def weight(self, name: str, peak: float, typical: float = 0.0, offset: float = 0.0) -> Degree:
        """The degree of a weight that may be shifted. Any other constant has `ZERO`.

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
        """A value that must fit. `weights` are those to keep wide if it cannot be made to."""
        self.activations.append(Value(degree, site, peak, typical, weights))

    def tie(self, site: Site, first: Degree, *others: Degree) -> Degree:
        """These degrees must be equal. Returns one of them."""
        for other in others:
            if other != first:
                kind = self.ties if first and other else self.pins
                kind.setdefault(other - first, site)
        return min(first, *others, key=lambda degree: len(degree.terms)) if others else first

    def pin(self, site: Site, *degrees: Degree) -> Degree:
        """These values must stay as they are. Returns `ZERO`."""
        return self.tie(site, ZERO, *degrees)

    def norm(self, site: Site, variance: Degree, share: float, epsilon: Degree = ZERO) -> None:
        """An epsilon is added to a variance, whose degree is twice that of the norm's input.

        `share` is epsilon / (variance + epsilon) on the sample. `epsilon` is an `unknown` if
        the epsilon can be scaled too.
        """
        self.norms.append(Normalization(variance - epsilon, site, min(share, 1 - 1e-9)))
