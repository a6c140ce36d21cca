"""Advice in plain words, each point with its evidence, and the command that follows from it."""

import glob
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import frexp

from fpconv.core.errors import counted, some_of
from fpconv.core.formats import Format, get_format
from fpconv.core.rounding import Rounding
from fpconv.core.schemes import SCHEMES
from fpconv.core.stats import MUCH_UNDERFLOW, Stats
from fpconv.inference.saved import check_command
from fpconv.scalar.encode import ExactValue, encode
from fpconv.source.labels import command_line
from fpconv.source.model import Model
from fpconv.survey.report import StatsReport, TensorStats

NEARLY_EXACT = 1e-3  # of the values change
FEW_KEPT = 0.05  # of the values lie in tensors that change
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
    keeps_some: bool

    @staticmethod
    def of(report: StatsReport, name: str) -> "_Candidate":
        """It speaks of the tensors that a cast would narrow."""
        floats = [t for t in report.tensors if t.costs and name not in t.kept_in]
        inexact = [tensor for tensor in floats if tensor.costs[name].inexact]
        crowded = [
            tensor
            for tensor in inexact
            if (tensor.spread_error(name) or 0)
            > max(CROWDED, 4 * tensor.costs[name].relative_error)
        ]
        return _Candidate(
            get_format(name),
            Stats.total(tensor.costs[name] for tensor in floats),
            any(tensor.source != name for tensor in floats),
            inexact,
            [tensor for tensor in inexact if tensor.costs[name].overflow],
            [tensor for tensor in inexact if tensor.costs[name].much_underflow],
            sorted(crowded, key=lambda tensor: -(tensor.spread_error(name) or 0)),
            any(t.costs and name in t.kept_in for t in report.tensors),
        )

    @property
    def nearly_exact(self) -> bool:
        return not self.overflowing and self.cost.inexact <= NEARLY_EXACT * self.cost.elements

    @property
    def cheaply_exact(self) -> bool:
        """Keeping the tensors that would change still leaves most of the saving."""
        return sum(tensor.parameters for tensor in self.inexact) <= FEW_KEPT * self.cost.elements


def advise(
    report: StatsReport, models: Sequence[Model], *, partial: bool, doubtful: Container[str] = ()
) -> tuple[list[str], str | None]:
    """`partial`: only some of the tensors were read. `doubtful` schemes may not load."""
    if not report.totals.profile.elements:
        return ["There are no float values here, so a cast has nothing to change."], None
    advice = list(_broken_values(report))
    if not report.totals.profile.finite:
        return [*advice, "No value is finite, so no format is better than another."], None
    candidates = [_Candidate.of(report, name) for name in map(str, report.plain_targets)]
    for candidate in candidates:
        advice += _findings(report, candidate)
    scaled = any(tensor.parts for model in models for tensor in model.tensors)
    usable = [c for c in candidates if c.changes and (c.format.bits >= 16 or not scaled)]
    for graph in (s for model in models for s in model.sets if s.is_graph):
        for candidate in [c for c in usable if c.format not in graph.shards[0].origin]:
            if all(weights.is_graph for model in models for weights in model.sets):
                advice.append(
                    f"The operators of {graph.name} do not compute in {candidate.format}."
                )
                usable.remove(candidate)
    schemes = [name for name in report.targets if name in SCHEMES]
    advice += (_scheme_finding(report, name) for name in schemes)
    if not usable:
        closest = min(
            schemes,
            key=lambda to: (to in doubtful, report.totals.costs[to].relative_error),
            default=None,
        )
        command = closest and command_line("cast", models, {"to": closest, **_reading(models)})
        return [*advice, *filter(None, [command])], command

    wide = [t.name for t in report.tensors if t.name.endswith("DenseReluDense.wo.weight")]
    best = min(usable, key=lambda candidate: _rank(candidate, bool(wide)))
    if any(_has_small_range(candidate.format) for candidate in usable):
        known = f" T5's are known to, in {some_of(wide, 1)}." if wide else ""
        check = check_command(models)
        test = (
            f"`{check}` runs the model to see."
            if check
            else "Test on real inputs, or use bfloat16."
        )
        advice.append(
            "Weights cannot show activation overflow: activations may pass float16's 65504 even "
            f"if every weight fits.{known} {test}"
        )
    if any(not c.changes and c.format.bits <= best.format.bits for c in candidates):
        advice.append(f"A cast would save no space. Run this only if you need {best.format}.")
    kept = [t for t in report.tensors if t.costs and best.format.name in t.kept_in]
    unsaved = sum(tensor.size - tensor.size_as(best.format.name) for tensor in kept)
    if unsaved > FEW_KEPT * (smallest := report.size_as(best.format.name)):
        advice.append(
            f"A cast leaves {_names(kept)} as they are, so it gives "
            f"{(smallest + unsaved) / 1e6:,.1f} MB. --drop leaves out what you do not need."
        )
    if partial:
        advice.append("Only the selected tensors were read, but the command casts them all.")
    command = _command(report, models, best, partial)
    return [*advice, *filter(None, [command])], command


def _scheme_finding(report: StatsReport, name: str) -> str:
    scaled = [tensor for tensor in report.tensors if tensor.costs and name not in tensor.kept_in]
    if broken := [tensor for tensor in scaled if tensor.profile.nan or tensor.profile.inf]:
        return f"A cast to {name} would stop at {_names(broken)}: a scale needs finite values."
    return (
        f"{name} scales {len(scaled):,} of {counted(len(report.tensors), 'tensor')}, with a "
        f"relative error of {report.totals.costs[name].relative_error:.3g} in those."
    )


def _has_small_range(fmt: Format) -> bool:
    return fmt.max_exponent < 32


def _rank(candidate: _Candidate, large_activations: bool) -> tuple[object, ...]:
    harmed = candidate.overflowing + candidate.underflowing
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
    which = " that a cast narrows" if candidate.keeps_some else ""
    error = f"The relative error is {cost.relative_error:.3g}."
    if not cost.elements:
        yield f"A cast to {fmt} would keep every tensor as it is."
    elif not candidate.changes:
        yield f"It is already {fmt}."
    elif not cost.inexact:
        yield (
            f"{fmt} loses nothing: "
            f"each of the {cost.elements:,} values{which} is exactly a {fmt} value."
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
            f"nothing{which} overflows (the largest magnitude is {cost.max_abs:.3g}). {error}"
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
            f"{worst.spread_error(fmt.name):.0%} of their standard deviation, "
            f"at a relative error of only {worst.costs[fmt.name].relative_error:.2g}."
        )


def _names(tensors: list[TensorStats]) -> str:
    return some_of((tensor.name for tensor in tensors), 1)


def _scale(report: StatsReport, candidate: _Candidate) -> str:
    """The largest power of two that overflows nothing saves the most."""
    fmt, peak = candidate.format, candidate.cost.max_abs
    power = fmt.max_exponent - (frexp(peak)[1] - 1)
    if encode(ExactValue(False, Fraction(peak) * Fraction(2) ** power), fmt, Rounding()).overflow:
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


def _command(
    report: StatsReport, models: Sequence[Model], best: _Candidate, partial: bool
) -> str | None:
    keep_on, keep = [], []
    if best.cheaply_exact and not partial:
        keep_on = ["inexact"] if best.cost.inexact else []
    else:
        if best.overflowing or (partial and _has_small_range(best.format)):
            keep_on = ["overflow"]
        harmed = {tensor.name: None for tensor in best.underflowing + best.crowded}
        if partial or len(harmed) < len(report.tensors):
            keep = [glob.escape(name) for name in harmed]
        if len(keep) > _MOST_KEEPS:  # one pattern for the same tensor of every layer
            keep = list(dict.fromkeys(re.sub(r"\d+", "*", pattern) for pattern in keep))
    flags = {"to": best.format, **_reading(models), "keep_on": keep_on, "keep": keep}
    return command_line("cast", models, flags)


def _reading(models: Sequence[Model]) -> dict[str, object]:
    reading = models[0].options
    return {
        "from_": reading.source_format,
        "key": reading.key,
        "drop": [pattern.pattern for pattern in reading.drop],
    }
