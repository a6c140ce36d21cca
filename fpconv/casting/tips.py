"""What to do next, as commands that work when pasted."""

from collections.abc import Iterator, Mapping, Sequence

from fpconv.casting.model import ModelCast
from fpconv.casting.report import Report, Tip
from fpconv.casting.request import Request
from fpconv.core.formats import BFLOAT16, FLOAT16, Format
from fpconv.core.gates import Gate
from fpconv.core.schemes import SCHEMES
from fpconv.source.labels import check_command, command_line
from fpconv.stream.report import TensorReport

OVERFLOW = Gate("overflow")
MUCH_UNDERFLOW = Gate.parse("underflow>1%")  # a few tiny weights vanish in any model
_NOT_REPEATED = ("force", "html", "resume", "scheduler", "executor", "progress")


def tips_for(report: Report, casts: Sequence[ModelCast], request: Request) -> Iterator[Tip]:
    options = request.options
    cast = [tensor for tensor in report.tensors if tensor.was_cast]
    yield from _remedies(report, cast, casts, request)
    if not options.schemes and any(len(tensor.shape) == 2 for tensor in cast):
        yield from _schemes(options.target)
    if any(tensor.stats.nan for tensor in report.tensors):
        reading = {name: request.given.get(name) for name in ("from_", "key")}
        where = command_line("stats", [job.model for job in casts], reading)
        yield Tip(
            "The NaNs were in the source already." + " This shows where:" * bool(where), where
        )
    if options.target == FLOAT16 and not (request.check or report.graphs):
        yield from _activations(report, casts)


def _remedies(
    report: Report, cast: Sequence[TensorReport], casts: Sequence[ModelCast], request: Request
) -> Iterator[Tip]:
    """Other ways to cast, for values out of the target's range."""
    options = request.options
    verdicts = zip(options.fail_on, report.gates, strict=False)
    failed = [gate for gate, verdict in verdicts if not verdict.passed]
    met = [gate for gate in (OVERFLOW, MUCH_UNDERFLOW) if any(gate.is_met(t.stats) for t in cast)]
    only_graphs = all(weights.is_graph for job in casts for weights in job.model.sets)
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
        and not (request.rescale or request.tolerance is not None)
        and all(BFLOAT16 in graph.shards[0].origin for job in casts for graph in job.graphs)
    ):
        variant = (
            {"variant": "bf16"} if request.arrangement.variant == options.to.short_name else {}
        )
        yield _again(
            "bfloat16 has the range of float32", report, casts, request, to="bf16", **variant
        )
    # transformers would narrow again whatever is kept for any reason but overflow.
    reloaded = any(part.by_default for job in casts for part in job.planned.parts.values())
    wanted = [gate if gate.is_share else Gate(gate.event) for gate in (*met[:1], *failed)]
    if by_range and not (reloaded and any(gate.event != "overflow" for gate in wanted)):
        keep_on = ",".join(map(str, dict.fromkeys((*options.keep_on, *wanted))))
        text = f"--keep-on leaves the tensors that {wanted[0].event} as they are"
        yield _again(text, report, casts, request, keep_on=keep_on)


def _again(
    text: str, report: Report, casts: Sequence[ModelCast], request: Request, **changes: str
) -> Tip:
    """The user's own command, with these changes. It has --force only for the same output."""
    given = {name: value for name, value in request.given.items() if name not in _NOT_REPEATED}
    flags = {"to": request.options.to.short_name, "dst": request.output, **given, **changes}
    if (report.output or request.force) and (request.output or "to" not in changes):
        flags["force"] = True
    command = command_line("cast", [job.model for job in casts], flags)
    # A cast in place has used up its source, and arrays in memory have no name.
    gone = any(not j.destination.path or (j.destination.in_place and report.output) for j in casts)
    if not command or gone or any(isinstance(sample, Mapping) for sample in request.options.inputs):
        return Tip(f"{text}.")
    return Tip(f"{text}:", command)


def _schemes(target: Format) -> Iterator[Tip]:
    if names := [name for name, scheme in SCHEMES.items() if scheme.element.bits == target.bits]:
        yield Tip(
            f"Plain {target} has no scales. For a model's weights, a scheme loses less, and its "
            f"output loads in transformers: --to {', '.join(names[:-1])} or {names[-1]}."
        )


def _activations(report: Report, casts: Sequence[ModelCast]) -> Iterator[Tip]:
    from_bfloat16 = any(t.source == "bfloat16" and t.was_cast for t in report.tensors)
    danger = (
        "A model trained in bfloat16 often has activations past float16's 65504."
        if from_bfloat16
        else "Activations can pass float16's 65504 even if every weight fits."
    )
    models = [job.model for job in casts]
    if command := check_command(models):
        yield Tip(f"{danger} This runs the model to see:", command)
    elif from_bfloat16:
        yield Tip(f"{danger} Its weights do not show that, so test it on real inputs.")
