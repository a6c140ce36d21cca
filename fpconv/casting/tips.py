"""What to do next, as commands that work when pasted."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import ceil, log10

from fpconv.casting.plan import Plan
from fpconv.casting.report import Report, Tip
from fpconv.core.formats import BFLOAT16, FLOAT16, Format
from fpconv.core.gates import Gate
from fpconv.core.schemes import SCHEMES
from fpconv.options import Options
from fpconv.source.labels import command_line
from fpconv.stream.report import TensorReport

OVERFLOW = Gate("overflow")
_NOT_REPEATED = ("force", "html", "resume", "scheduler", "executor", "progress")


def find_tips(report: Report, plans: Sequence[Plan], options: Options) -> Iterator[Tip]:
    cast = [tensor for tensor in report.tensors if tensor.was_cast]
    yield from _remedies(report, cast, plans, options)
    if not options.schemes and any(len(tensor.shape) == 2 for tensor in cast):
        yield from _schemes(options.target)
    if any(tensor.stats.nan for tensor in report.tensors):
        reading = {name: options.given.get(name) for name in ("from_", "key")}
        where = command_line("stats", [plan.model for plan in plans], reading)
        yield Tip(
            "The NaNs were in the source already." + " This shows where:" * bool(where), where
        )
    if options.target == FLOAT16 and not (options.runs_model or report.graphs):
        yield from _activations(report, plans)


def _remedies(
    report: Report, cast: Sequence[TensorReport], plans: Sequence[Plan], options: Options
) -> Iterator[Tip]:
    """Other ways to cast, for values out of the target's range."""
    verdicts = zip(options.fail_on, report.gates, strict=False)
    failed = [gate for gate, verdict in verdicts if not verdict.passed]
    met = [OVERFLOW] * any(t.stats.overflow for t in cast) + _underflow_gate(cast)
    only_graphs = all(weights.is_graph for plan in plans for weights in plan.model.sets)
    if only_graphs and report.graphs and all(graph.verified for graph in report.graphs):
        met = [gate for gate in met if gate is OVERFLOW]  # it was run, and underflow did no harm
    if options.schemes or not (met or failed) or any(gate.is_about_source for gate in failed):
        return
    by_range = all(gate.event in ("overflow", "underflow") for gate in failed)
    by_target = any(
        t.target == options.to.name and (t.stats.overflow or t.stats.underflow) for t in cast
    )
    if (
        by_range
        and by_target
        and options.target.max_exponent < 32
        and not (options.rescale or options.tolerance is not None)
        and all(
            BFLOAT16 in graph.weights.shards[0].origin for plan in plans for graph in plan.graphs
        )
    ):
        variant = {"variant": "bf16"} if options.variant == options.to.short_name else {}
        yield _again(
            "bfloat16 has the range of float32", report, plans, options, to="bf16", **variant
        )
    # transformers would narrow again whatever is kept for any reason but overflow.
    reloaded = any(kind.is_obeyed for plan in plans for kind in plan.config_types.values())
    wanted = [gate if gate.is_share else Gate(gate.event) for gate in (*met[:1], *failed)]
    if by_range and not (reloaded and any(gate.event != "overflow" for gate in wanted)):
        keep_on = ",".join(map(str, dict.fromkeys((*options.keep_on, *wanted))))
        text = f"--keep-on leaves the tensors that {wanted[0].event} as they are"
        yield _again(text, report, plans, options, keep_on=keep_on)


def _underflow_gate(cast: Sequence[TensorReport]) -> list[Gate]:
    """Make the gate that each tensor with much underflow meets. Its share is of all the values."""
    shares = [t.stats.underflow / t.stats.elements for t in cast if t.stats.much_underflow]
    if not shares:
        return []
    percent = min(Fraction(10) ** (ceil(log10(100 * min(shares))) - 1), Fraction(1))
    return [Gate("underflow", percent, is_share=True)]


def _again(
    text: str, report: Report, plans: Sequence[Plan], options: Options, **changes: str
) -> Tip:
    """The user's own command, with these changes. It has --force only for the same output."""
    given = {name: value for name, value in options.given.items() if name not in _NOT_REPEATED}
    flags = {"to": options.to.short_name, "dst": options.output, **given, **changes}
    if (report.output or options.force) and (options.output or "to" not in changes):
        flags["force"] = True
    command = command_line("cast", [plan.model for plan in plans], flags)
    # A cast in place has used up its source, and arrays in memory have no name.
    gone = any(
        not plan.destination.path or (plan.destination.in_place and report.output) for plan in plans
    )
    if not command or gone or any(isinstance(sample, Mapping) for sample in options.inputs):
        return Tip(f"{text}.")
    return Tip(f"{text}:", command)


def _schemes(target: Format) -> Iterator[Tip]:
    if names := [name for name, scheme in SCHEMES.items() if scheme.element.bits == target.bits]:
        yield Tip(
            f"Plain {target} has no scales. For a model's weights, a scheme loses less, and its "
            f"output loads in transformers: --to {', '.join(names[:-1])} or {names[-1]}."
        )


def _activations(report: Report, plans: Sequence[Plan]) -> Iterator[Tip]:
    from_bfloat16 = any(t.source == "bfloat16" and t.was_cast for t in report.tensors)
    danger = (
        "A model trained in bfloat16 often has activations past float16's 65504."
        if from_bfloat16
        else "Activations can pass float16's 65504 even if every weight fits."
    )
    from fpconv.inference.saved import check_command

    models = [plan.model for plan in plans]
    if command := check_command(models):
        yield Tip(f"{danger} This runs the model to see:", command)
    elif from_bfloat16:
        yield Tip(f"{danger} Its weights do not show that, so test it on real inputs.")
