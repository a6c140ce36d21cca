"""What to do next, as commands that work when pasted."""

from collections.abc import Iterator, Sequence

from fpconv.formats import BFLOAT16, FLOAT16, Format
from fpconv.jobs.cast.model import ModelCast
from fpconv.jobs.cast.request import Request
from fpconv.jobs.sources import check_command, command_line
from fpconv.models.scaled.schemes import SCHEMES
from fpconv.pipeline.gates import Gate
from fpconv.pipeline.options import as_tuple
from fpconv.pipeline.report import Report, Tip

MUCH_UNDERFLOW = Gate.parse("underflow>1%")  # a few tiny weights vanish in any model
_NOT_REPEATED = ("html", "resume", "scheduler", "executor", "progress")


def tips_for(report: Report, casts: Sequence[ModelCast], request: Request) -> Iterator[Tip]:
    models, options = [job.model for job in casts], request.options
    # A cast in place has used up its source.
    repeatable = not any(
        job.destination.path is None or (job.destination.in_place and report.output)
        for job in casts
    )
    repeatable &= not any(isinstance(sample, dict) for sample in request.onnx.inputs)

    def again(**changes: object) -> str | None:
        given = {name: value for name, value in request.given.items() if name not in _NOT_REPEATED}
        flags = {"to": options.short_name, "dst": request.output, **given, **changes}
        if report.output and (request.output or "to" not in changes):
            flags["force"] = True
        return command_line("cast", models, flags) if repeatable else None

    def keeping(gate: object) -> str | None:
        return again(keep_on=(*as_tuple(request.given.get("keep_on")), str(gate)))

    cast = [tensor for tensor in report.tensors if tensor.was_cast]
    overflowed = any(tensor.stats.overflow for tensor in cast)
    vanished = any(MUCH_UNDERFLOW.is_met(tensor.stats) for tensor in cast) and not options.scaling
    if overflowed or vanished:
        has_bfloat16 = all(BFLOAT16 in g.shards[0].origin for job in casts for g in job.graphs)
        by_target = any(
            t.target == options.name and (t.stats.overflow or t.stats.underflow) for t in cast
        )
        narrow = options.target.max_exponent < 32 and not (request.rescale or options.scaling)
        if has_bfloat16 and by_target and narrow:
            yield Tip(
                "bfloat16 has the range of float32:",
                again(
                    to="bf16",
                    **{"variant": "bf16"}
                    if request.arrangement.variant == options.short_name
                    else {},
                ),
            )
        what, gate = ("overflow", "overflow") if overflowed else ("lose values", MUCH_UNDERFLOW)
        yield Tip(f"--keep-on leaves the tensors that {what} as they are:", keeping(gate))
    if not options.scaling and any(len(tensor.shape) == 2 for tensor in cast):
        yield from _schemes(options.target)
    if any(tensor.stats.nan for tensor in report.tensors):
        reading = {name: request.given.get(name) for name in ("from_", "key")}
        where = command_line("stats", models, reading)
        yield Tip(
            "The NaNs were in the source already. This shows where:"
            if where
            else "The NaNs were in the source already.",
            where,
        )
    if options.target == FLOAT16 and not (request.check or report.graphs):
        yield from _activations(report, casts)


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
