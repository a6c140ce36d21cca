"""`fpconv.stats`: opening the sources, and putting their report together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fpconv.casting.plan import Plan
from fpconv.core.errors import Error, UsageError
from fpconv.core.gates import Gate, Unread, Verdict, enforce
from fpconv.core.globs import Glob, unmatched
from fpconv.core.schemes import Target, get_target
from fpconv.core.stats import Stats
from fpconv.options import Need, Options, Use, takes
from fpconv.source.labels import idle_drops, label_of
from fpconv.source.model import Model
from fpconv.source.page import with_page
from fpconv.source.reading import read_side_files
from fpconv.source.source import Source, open_sources, read_options
from fpconv.survey.advice import advise
from fpconv.survey.measure import measure_tensors, plan_sources
from fpconv.survey.report import StatsReport, sort_key


@takes(Use.STATS)
def stats(src: Source, to: object = ("fp16", "bf16"), **flags: Any) -> StatsReport:
    """Report what `src` holds and what each format of `to` would cost, and advise on the choice.

    Args:
        src: What `cast_file` takes; or an array, a tensor, a torch module or a state dict.
        to: The formats or scaled schemes to try.
        progress: Called with the bytes done and the bytes in all, from any thread.
        The other keywords are the flags of `fpconv stats`, with `from_` for `--from`.

    Raises:
        UsageError, InputError, OutputError, MissingExtraError: As `cast_file` does.
        GateError: A gate of `fail_on` failed. Its `report` holds the evidence.
    """
    options = Options.parse(Use.STATS, flags)
    listed = to.split(",") if isinstance(to, str) else to if isinstance(to, list | tuple) else [to]
    targets = list(dict.fromkeys(map(get_target, listed)))
    if not targets:
        raise UsageError("no format to try; name one, such as fp16")
    if options.sort:
        sort_key(options.sort, [target.name for target in targets])  # to refuse it early
    reading = read_options(options, flat=False)
    with open_sources(src, reading, side_files=bool(options.fail_on)) as models:
        models[0].notices += options.idle_flags([Need.PAGE] if options.html is None else [])
        job = partial(_survey, models, targets, options)
        return with_page(options.html, options.force, job, models)


def _survey(models: Sequence[Model], targets: Sequence[Target], options: Options) -> StatsReport:
    sets = [weights for model in models for weights in model.sets]
    if options.fail_on:  # a gate passes only on what was read, so the other files are read too
        sets += (weights for m in models for weights in read_side_files(m, left_out=True))
    plans: dict[Target, Plan] = {}
    refusals = []
    for target in targets:
        try:
            plans[target] = plan_sources(models, target)
        except Error as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    tensors, exponents = measure_tensors(sets, plans, options)
    if options.fail_on and options.select and not tensors:
        raise UsageError(
            f"{label_of(models)}: --select matches no tensor, "
            "so --fail-on would check nothing; mend the pattern"
        )
    limits = {to: plan.scaling.limits() for to, plan in plans.items() if plan.scaling}
    warnings = [
        *(warning for model in models for warning in model.warnings),
        *unmatched("--select", options.select, [t.names for s in sets for t in s.tensors]),
        *idle_drops(models),
        *map(str, refusals),
        *(limit for found in limits.values() for limit in found),
    ]
    report = StatsReport(
        label_of(models),
        [target.name for target in plans],
        tensors,
        exponents,
        list(dict.fromkeys(warnings)),
        unread=[item for model in models for item in model.unread],
        dropped=[name for model in models for name in model.dropped],
        sorted_by=options.sort,
    )
    unloadable = [to for to in limits if limits[to]]
    report.decision = advise(report, models, unloadable, selected=bool(options.select))
    if options.sort:
        report.tensors.sort(key=sort_key(options.sort, report.targets))
    globs = list(map(Glob, options.select))
    unread = [u for u in report.unread if not globs or any(g.covers(u.name) for g in globs)]
    report.gates = [_judge(gate, report, unread) for gate in options.fail_on]
    enforce(report.gates, report, report.source)
    return report


def _judge(gate: Gate, report: StatsReport, unread: Sequence[Unread]) -> Verdict:
    """Judge a gate of --fail-on. An event counts if it would occur in any of the formats."""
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
