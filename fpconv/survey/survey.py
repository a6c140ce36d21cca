"""One read of the sources, through every candidate format's kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from fpconv.casting.passes.select import Selector
from fpconv.casting.plan import Keep
from fpconv.containers.base import Tensor
from fpconv.core.errors import UsageError
from fpconv.core.formats import FLOAT64, Format
from fpconv.core.gates import Gate, Unread, Verdict, enforce
from fpconv.core.globs import Glob, unmatched
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Conversion
from fpconv.kernels.profile import Profile
from fpconv.options import Options
from fpconv.source.labels import idle_drops, label_of
from fpconv.source.model import Model, WeightSet
from fpconv.source.reading import read_side_files
from fpconv.stream.other_floats import scan
from fpconv.stream.runner import Job, Measured, Runner, Tally
from fpconv.survey.advice import advise
from fpconv.survey.report import StatsReport, TensorStats, sort_key
from fpconv.survey.scaled import SchemeCosts


def survey(models: Sequence[Model], casts: Sequence[Options], options: Options) -> StatsReport:
    sets = [weights for model in models for weights in model.sets]
    # A gate passes only on what was read, so it reads the files beside the weights too.
    beside = (
        [s for m in models for s in read_side_files(m, left_out=True)] if options.fail_on else []
    )
    first = casts[0]
    runner = Runner(first.backend, first.threads, profile=True)
    schemes = SchemeCosts(
        replace(models[0], label=label_of(models), sets=sets),
        [cast for cast in casts if cast.scheme],
    )
    casts = [cast for cast in casts if cast.to.name not in schemes.refused]
    if not casts:
        raise schemes.refused[first.to.name]
    tensors = _measure(sets, beside, casts, options, runner, schemes)

    everything = [tensor.names for weights in (*sets, *beside) for tensor in weights.tensors]
    warnings = [*dict.fromkeys(warning for model in models for warning in model.warnings)]
    warnings += unmatched("--select", options.select, everything) + idle_drops(models)
    warnings += schemes.warnings
    names = [cast.to.name for cast in casts]
    report = StatsReport(label_of(models), names, tensors, dict(runner.take_exponents()), warnings)
    report.unread = [item for model in models for item in model.unread]
    report.dropped = [name for model in models for name in model.dropped]
    if options.fail_on and options.select and not tensors:
        raise UsageError(
            f"{report.source}: --select matches no tensor, "
            "so --fail-on would check nothing; mend the pattern"
        )
    report.advice, report.command = advise(
        report, models, partial=bool(options.select), doubtful=schemes.limits
    )
    if options.sort:
        report.sorted_by = options.sort
        report.tensors.sort(key=sort_key(options.sort, names))
    globs = list(map(Glob, options.select))
    unread = [u for u in report.unread if not globs or any(g.covers(u.name) for g in globs)]
    report.gates = [_judge(gate, report, unread) for gate in options.fail_on]
    enforce(report.gates, report, report.source)
    return report


def _measure(
    sets: list[WeightSet],
    beside: list[WeightSet],
    casts: Sequence[Options],
    options: Options,
    runner: Runner,
    schemes: SchemeCosts,
) -> list[TensorStats]:
    casts = [cast for cast in casts if not cast.scheme]
    globs, selectors = list(map(Glob, options.select)), [Selector(cast) for cast in casts]
    names = [cast.to.name for cast in casts]

    @cache
    def conversions(source: Format | None) -> tuple[Conversion, ...]:
        targets = [cast.target for cast in casts] or [FLOAT64]  # a profile comes with a conversion
        return tuple(Conversion(source, target, target) for target in targets) if source else ()

    def is_selected(tensor: Tensor) -> bool:
        return not tensor.marker and (not globs or any(g.matches(*tensor.names) for g in globs))

    lots = [
        (
            weights,
            shard,
            [Job(t, conversions(t.dtype.format)) for t in shard.tensors if is_selected(t)],
        )
        for weights in (*sets, *beside)
        for shard in weights.shards
    ]
    floats = [job for *_, jobs in lots for job in jobs if job.conversions]
    runner.advance = Tally(
        options.progress, sum(job.tensor.size * (1 + schemes.passes(job.tensor)) for job in floats)
    )
    runner.prepare(floats)
    described: list[TensorStats] = []
    copied = set(beside)
    for weights, shard, jobs in lots:
        with shard.reading():
            results = iter(
                runner.run([job for job in jobs if job.conversions], in_order=shard.in_order)
            )
            lot = {}
            for tensor, has_format, *_ in jobs:
                found = next(results) if has_format else Measured((), scan(tensor))
                kept = tuple(
                    name
                    for name, selector in zip(names, selectors, strict=True)
                    if weights in copied
                    or isinstance(selector.choose(tensor, weights.loader), Keep)
                )
                lot[tensor] = TensorStats(
                    tensor.name,
                    tensor.shape,
                    tensor.type_name,
                    tensor.count,
                    tensor.size,
                    found.profile or Profile(),
                    dict(zip(names, found.stats, strict=False)),
                    sparse=tensor.layout != "dense",
                    kept_in=kept,
                )
            schemes.add_to(lot, runner, shard.in_order)
        described += lot.values()
    return described


def _judge(gate: Gate, report: StatsReport, unread: Sequence[Unread]) -> Verdict:
    """An event counts if it would occur in any of the formats."""
    if gate.is_about_source:
        counts = (
            (t.name, Stats(t.parameters, t.profile.nan, t.profile.inf)) for t in report.tensors
        )
        return gate.judge(counts, unread)
    verdicts = [
        gate.judge(
            ((t.name, t.costs[to]) for t in report.tensors if to in t.costs),
            unread,
            f" when cast to {to}",
        )
        for to in report.targets
    ]
    return max(verdicts, key=lambda verdict: len(verdict.tensors))
