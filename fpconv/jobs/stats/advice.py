"""Advice in plain words, each point with its evidence, and the command that follows from it."""

import glob
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import frexp

from fpconv.containers.base import ReadOptions
from fpconv.errors import counted, some_of
from fpconv.formats import BFLOAT16, FLOAT16, Format, get_format
from fpconv.jobs.stats.report import StatsReport, TensorStats
from fpconv.kernels.stats import Stats
from fpconv.pipeline.fragile import fragility
from fpconv.rounding import Rounding
from fpconv.scalar.encode import encode
from fpconv.scalar.value import Value

NEARLY_EXACT = 1e-3  # of the values change
FEW_KEPT = 0.05  # of the values lie in tensors that change
MUCH_UNDERFLOW = 0.01  # of a tensor's values that are not zero
CROWDED = 0.1  # error against the spread
_MOST_KEEPS = 4


@dataclass
class _Candidate:
    format: Format
    cost: Stats
    changes: bool  # some tensor is in another format now
    inexact: list[TensorStats]
    overflowing: list[TensorStats]
    underflowing: list[TensorStats]
    crowded: list[TensorStats]

    @staticmethod
    def of(report: StatsReport, name: str) -> "_Candidate":
        floats = [tensor for tensor in report.tensors if tensor.costs]
        inexact = [tensor for tensor in floats if tensor.costs[name].inexact]
        crowded = [
            tensor
            for tensor in inexact
            if (tensor.spread_error(name) or 0)
            > max(CROWDED, 4 * tensor.costs[name].relative_error)
        ]
        return _Candidate(
            get_format(name),
            report.totals.costs[name],
            any(tensor.source != name for tensor in floats),
            inexact,
            [tensor for tensor in inexact if tensor.costs[name].overflow],
            [
                t
                for t in inexact
                if t.costs[name].underflow > MUCH_UNDERFLOW * (t.profile.finite - t.profile.zeros)
            ],
            sorted(crowded, key=lambda tensor: -(tensor.spread_error(name) or 0)),
        )

    @property
    def nearly_exact(self) -> bool:
        return not self.overflowing and self.cost.inexact <= NEARLY_EXACT * self.cost.elements

    @property
    def cheaply_exact(self) -> bool:
        """Keeping the tensors that would change still leaves most of the saving."""
        return sum(tensor.parameters for tensor in self.inexact) <= FEW_KEPT * self.cost.elements

    def unprotected(self, tensors: list[TensorStats]) -> list[TensorStats]:
        return [tensor for tensor in tensors if not fragility(tensor.name, self.format)]


def advise(
    report: StatsReport, reading: ReadOptions, *, scaled: bool
) -> tuple[list[str], str | None]:
    if not report.totals.profile.elements:
        return ["There are no float values here, so a cast has nothing to change."], None
    advice = list(_broken_values(report))
    if not report.totals.profile.finite:
        return [*advice, "No value is finite, so no format is better than another."], None
    candidates = [_Candidate.of(report, name) for name in report.targets]
    for candidate in candidates:
        advice += _findings(report, candidate)
    usable = [c for c in candidates if c.changes and (c.format.bits >= 16 or not scaled)]
    if not usable:
        return advice, None

    wo = [
        t.name
        for t in report.tensors
        if fragility(t.name, FLOAT16) and not fragility(t.name, BFLOAT16)
    ]
    best = min(usable, key=lambda candidate: _rank(candidate, bool(wo)))
    if any(_has_small_range(candidate.format) for candidate in usable):
        known = f" T5's are known to, in {some_of(wo, 1)}." if wo else ""
        advice.append(
            "Weights cannot show activation overflow: activations may pass float16's 65504 even "
            f"if every weight fits.{known} Test on real inputs, or use bfloat16."
        )
    if any(not c.changes and c.format.bits <= best.format.bits for c in candidates):
        advice.append(f"A cast would save no space. Run this only if you need {best.format}.")
    command = _command(report, reading, best)
    return [*advice, command], command


def _has_small_range(fmt: Format) -> bool:
    return fmt.max_exponent < 32


def _rank(candidate: _Candidate, large_activations: bool) -> tuple[object, ...]:
    harmed = candidate.unprotected(candidate.overflowing + candidate.underflowing)
    return (
        bool(harmed) or (large_activations and _has_small_range(candidate.format)),
        not candidate.cheaply_exact,
        (candidate.format.bits, candidate.cost.inexact)
        if candidate.cheaply_exact
        else candidate.cost.relative_error,
        _has_small_range(candidate.format),
    )


def _broken_values(report: StatsReport) -> Iterator[str]:
    for event, word, note in (
        ("nan", "NaN", "No cast mends that"),
        ("inf", "infinite", "That is fine in a mask"),
    ):
        if tensors := [tensor for tensor in report.tensors if getattr(tensor.profile, event)]:
            first = tensors[0]
            place = first.place(getattr(first.profile, f"first_{event}"))
            count = getattr(report.totals.profile, event)
            yield (
                f"{counted(count, 'value')} in {counted(len(tensors), 'tensor')} "
                f"{'is' if count == 1 else 'are'} already {word}, "
                f"first at {first.name}{place}. {note}."
            )


def _findings(report: StatsReport, candidate: _Candidate) -> Iterator[str]:
    fmt, cost = candidate.format, candidate.cost
    error = f"The relative error is {cost.relative_error:.3g}."
    if not candidate.changes:
        yield f"It is already {fmt}."
    elif not cost.inexact:
        yield (
            f"{fmt} loses nothing: "
            f"every one of the {cost.elements:,} values is exactly a {fmt} value."
        )
    elif candidate.nearly_exact:
        yield (
            f"{fmt} is exact for all but {counted(cost.inexact, 'value')}, "
            f"in {_names(candidate.inexact)}. "
            + ("With --keep-on inexact it loses nothing." if candidate.cheaply_exact else error)
        )
    elif not (candidate.overflowing or candidate.underflowing):
        yield (
            f"{fmt} has the range: "
            f"nothing overflows (the largest magnitude is {cost.max_abs:.3g}). {error}"
        )
    if candidate.overflowing:
        yield (
            f"{fmt} would overflow {counted(cost.overflow, 'value')} in "
            f"{_names(candidate.overflowing)}: "
            f"they reach {cost.max_abs:.3g}, and its limit is {fmt.max:.5g}."
        )
    if candidate.underflowing:
        yield (
            f"{fmt} would underflow {counted(cost.underflow, 'value')} to zero, over "
            f"{MUCH_UNDERFLOW:.0%} of those in "
            f"{_names(candidate.underflowing)}.{_scale(report, candidate)}"
        )
    if candidate.crowded:
        worst = candidate.crowded[0]
        yield (
            f"{fmt} blurs values that crowd together, in {_names(candidate.crowded)}: "
            "the error is up to "
            f"{worst.spread_error(fmt.name):.0%} of their spread, at a relative error of only "
            f"{worst.costs[fmt.name].relative_error:.2g}."
        )


def _names(tensors: list[TensorStats]) -> str:
    return some_of((tensor.name for tensor in tensors), 1)


def _scale(report: StatsReport, candidate: _Candidate) -> str:
    """The largest power of two that overflows nothing saves the most."""
    fmt, peak = candidate.format, candidate.cost.max_abs
    power = fmt.max_exponent - (frexp(peak)[1] - 1)
    if encode(Value(False, Fraction(peak) * Fraction(2) ** power), fmt, Rounding()).overflow:
        power -= 1
    lowest = fmt.min_exponent - fmt.mantissa_bits - 1  # half the smallest subnormal
    still_lost = sum(
        count for exponent, count in report.exponents.items() if exponent + power < lowest
    )
    saved = candidate.cost.underflow - still_lost
    if power <= 0 or saved <= 0:
        return ""
    factor = f" ({2**power:,})" if power <= 40 else ""
    return (
        f" If they are gradients or the like, scale by 2^{power}{factor} first: "
        f"that saves {saved:,} of them, without overflow."
    )


def _command(report: StatsReport, reading: ReadOptions, best: _Candidate) -> str:
    words = ["fpconv", "cast", report.source, "--to", best.format.short_name]
    if reading.source_format:
        words += ["--from", reading.source_format.short_name]
    if reading.key is not None:
        words += ["--key", reading.key]
    if best.cheaply_exact:
        return shlex.join(words + (["--keep-on", "inexact"] if best.cost.inexact else []))
    if best.unprotected(best.overflowing):
        words += ["--keep-on", "overflow"]
    harmed = {tensor.name: None for tensor in best.unprotected(best.underflowing + best.crowded)}
    if len(harmed) < len(report.tensors):
        for name in list(harmed)[:_MOST_KEEPS]:
            words += ["--keep", glob.escape(name)]
    return shlex.join(words)
