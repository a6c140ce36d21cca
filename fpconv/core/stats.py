"""What a conversion cost, in a form that adds up across chunks and tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import sqrt

EVENTS = ("nan", "inf", "overflow", "underflow", "subnormal", "inexact")
COUNTS = ("elements", *EVENTS)
FIELDS = (*COUNTS, "max_abs", "max_abs_error", "relative_error")
MUCH_UNDERFLOW = 0.01  # of a tensor's nonzero values; a few tiny weights vanish in any model
BLURRED = 0.3  # an error, relative or against the spread, that leaves little of a tensor


class Norm(complex):
    """An L2 norm as `peak * sqrt(squares)`, which neither overflows nor underflows.

    A complex number holds the two in a third of a tuple's memory, and each tensor has two norms.
    """

    __slots__ = ()

    @property
    def peak(self) -> float:
        return self.real

    @property
    def squares(self) -> float:
        return self.imag

    @staticmethod
    def joined(norms: Iterable["Norm"]) -> "Norm":
        parts = [norm for norm in norms if norm.peak]
        peak = max((part.peak for part in parts), default=0.0)
        return Norm(peak, sum(part.squares * (part.peak / peak) ** 2 for part in parts))

    def over(self, other: "Norm") -> float:
        """This norm divided by another, or 0 if either is."""
        if not (self.peak and other.peak):
            return 0.0
        return self.peak / other.peak * sqrt(self.squares / other.squares)


@dataclass(slots=True)
class Stats:
    """Exact counts and error figures of a conversion. Add two with `+`, or many with `sum`."""

    elements: int = 0
    nan: int = 0
    inf: int = 0
    overflow: int = 0
    underflow: int = 0
    subnormal: int = 0
    inexact: int = 0
    max_abs: float = 0.0
    # The source's zeros. A kernel may skip this count where only float32's subnormals can vanish.
    zeros: int = field(default=0, repr=False, compare=False)
    # Both norms are over the finite values that did not overflow.
    value_norm: Norm = field(default=Norm(), repr=False)
    error_norm: Norm = field(default=Norm(), repr=False)

    @property
    def underflow_share(self) -> float:
        """The share that became zero, of the finite values that were not zero already."""
        return self.underflow / max(self.elements - self.nan - self.inf - self.zeros, 1)

    @property
    def much_underflow(self) -> bool:
        return self.underflow_share > MUCH_UNDERFLOW

    @property
    def vanishes(self) -> bool:
        """Whether most of the values' magnitude is lost at the small end of the range."""
        return bool(self.underflow or self.subnormal) and self.relative_error > 0.5

    @property
    def is_ruined(self) -> bool:
        """Whether the values do not survive the target's range, at one end or the other."""
        return bool(self.overflow) or self.vanishes

    @property
    def max_abs_error(self) -> float:
        return self.error_norm.peak

    @property
    def relative_error(self) -> float:
        return self.error_norm.over(self.value_norm)

    @staticmethod
    def total(parts: Iterable["Stats"]) -> "Stats":
        parts = list(parts)
        if len(parts) == 1:
            return replace(parts[0])
        whole = Stats(
            value_norm=Norm.joined([part.value_norm for part in parts]),
            error_norm=Norm.joined([part.error_norm for part in parts]),
        )
        for part in parts:
            whole.elements += part.elements
            whole.nan += part.nan
            whole.inf += part.inf
            whole.overflow += part.overflow
            whole.underflow += part.underflow
            whole.subnormal += part.subnormal
            whole.inexact += part.inexact
            whole.zeros += part.zeros
            whole.max_abs = max(whole.max_abs, part.max_abs)
        return whole

    def __add__(self, other: "Stats") -> "Stats":
        return Stats.total((self, other)) if isinstance(other, Stats) else NotImplemented

    def __radd__(self, other: int) -> "Stats":
        return replace(self) if other == 0 else NotImplemented

    def to_dict(self) -> dict[str, int | float]:
        return {name: getattr(self, name) for name in FIELDS}

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"
