"""What to do after a cast: commands that work when pasted, and that mend what the cast met."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil, log10
from shlex import quote

from fpconv.casting.destination import find_destination, parse_output
from fpconv.casting.passes import plan_cast
from fpconv.casting.plan import Measurements, Plan, Quantize
from fpconv.casting.report import Report, Tip
from fpconv.core.errors import Error
from fpconv.core.formats import BFLOAT16, BY_NAME, FLOAT16
from fpconv.core.gates import Gate
from fpconv.core.schemes import FP8_CHANNEL, NVFP4
from fpconv.options import Options
from fpconv.source.labels import command_line
from fpconv.stream.report import TensorReport

_NOT_REPEATED = ("force", "html", "resume", "scheduler", "executor", "progress")
_SCHEME_BY_BITS = {8: FP8_CHANNEL, 4: NVFP4}


def find_tips(report: Report, plans: Sequence[Plan], options: Options) -> Iterator[Tip]:
    used_up = report.output and any(plan.destination.in_place for plan in plans)
    if not (options.schemes or used_up):
        yield from _range_tips(report, plans, options)
    if any(tensor.stats.nan for tensor in report.tensors):
        reading = {name: options.given.get(name) for name in ("from_", "key")}
        where = command_line("stats", [plan.model for plan in plans], reading)
        text = "The NaNs were in the source already." + " This shows where:" * bool(where)
        yield Tip(text, where)
    yield from _unverified_tips(report, plans)
    if options.scheme and options.scheme.element.bits < 8 and not (options.calibrates or used_up):
        yield from _calibration_tips(report, plans, options)
    if options.target == FLOAT16 and not (options.runs_model or report.graphs):
        yield from _activation_tips(report, plans)


def _range_tips(report: Report, plans: Sequence[Plan], options: Options) -> Iterator[Tip]:
    """Offer other ways to cast the tensors whose values are out of the target's range."""
    verdicts = [(gate, report.judge(gate)) for gate in options.fail_on]
    failed = [gate for gate, verdict in verdicts if not verdict.passed]
    if any(gate.event not in ("overflow", "underflow") for gate in failed):
        return  # no wider range would pass that gate
    failing = {name for _, verdict in verdicts for name in verdict.tensors}
    # A graph that was run has shown that its underflow does no harm.
    was_run = report.graphs and all(graph.verified for graph in report.graphs)
    minds_underflow = not was_run or any(plan.sets for plan in plans)
    harmed = [
        t
        for t in report.tensors
        if t.stats.is_ruined
        or t.name in failing
        or (minds_underflow and _suffers_underflow(t, options))
    ]
    cast = [tensor for tensor in report.tensors if tensor.was_cast]
    # A model gains from a scheme even in range, as that leaves its norms and embeddings alone.
    is_model = any(weights.loader.library for plan in plans for weights in plan.sets)
    to_scale = cast if is_model else harmed
    tip = to_scale and _scheme_tip(to_scale, report, plans, options)
    if tip := tip or (harmed and _bf16_tip(harmed, report, plans, options)):
        yield tip
    narrowed = [tensor for tensor in harmed if tensor.was_cast]
    met = [Gate("overflow")] * any(t.stats.overflow for t in narrowed) + _underflow_gate(narrowed)
    # transformers would narrow again whatever is kept for any reason but overflow.
    if any(kind.is_obeyed for plan in plans for kind in plan.config_types.values()):
        met = [gate for gate in met if gate.event == "overflow"]
        if any(gate.event != "overflow" for gate in failed):
            return
    wanted = [*met, *(gate if gate.is_share else Gate(gate.event) for gate in failed)]
    kept = [tensor for tensor in cast if any(gate.is_met(tensor.stats) for gate in wanted)]
    if kept and _is_minority(kept, cast):  # or the cast would do little but copy its source
        events = " or ".join(dict.fromkeys(gate.event for gate in wanted))
        keep_on = ",".join(map(str, dict.fromkeys((*options.keep_on, *wanted))))
        text = f"--keep-on leaves the tensors that {events} as they are"
        yield _again(text, report, plans, options, keep_on=keep_on)


def _is_minority(some: Sequence[TensorReport], tensors: Sequence[TensorReport]) -> bool:
    return 2 * sum(t.stats.elements for t in some) <= sum(t.stats.elements for t in tensors)


def _suffers_underflow(tensor: TensorReport, options: Options) -> bool:
    """Tell whether underflow harms a tensor. In 8 bits or fewer, some is part of the rounding."""
    target, stats = options.target, tensor.stats
    return stats.much_underflow and (target.bits > 8 or stats.relative_error > target.eps / 4)


def _scheme_tip(
    harmed: Sequence[TensorReport], report: Report, plans: Sequence[Plan], options: Options
) -> Tip | None:
    """Offer the scheme of the target's width, if it would scale most of what was harmed."""
    scheme = _SCHEME_BY_BITS.get(options.target.bits)
    if not scheme:
        return None
    # The output may need another container, and so another name, to hold the scales.
    for output in dict.fromkeys((options.output, None)):
        try:
            other = replace(options, to=scheme, output=output)
            spec, alone = parse_output(other), len(plans) == 1
            places = [(p.model, find_destination(p.model, other, spec, alone=alone)) for p in plans]
            planned = [plan_cast(*place, other, Measurements()) for place in places]
        except Error:
            continue
        steps = (step for plan in planned for step in plan.steps)
        scaled = {step.tensor.name for step in steps if isinstance(step.action, Quantize)}
        is_finite = not any(t.stats.nan or t.stats.inf for t in report.tensors if t.name in scaled)
        is_model = any(step.weights.loader.library for plan in planned for step in plan.steps)
        if is_finite and (
            is_model or _is_minority([t for t in harmed if t.name not in scaled], harmed)
        ):
            text = f"{scheme} is as narrow, and with its scales it loses less"
            return _again(text, report, plans, other, to=scheme.name)
    return None


def _bf16_tip(
    harmed: Sequence[TensorReport], report: Report, plans: Sequence[Plan], options: Options
) -> Tip | None:
    """Offer bfloat16, if the harmed tensors are wider than that and within its range."""
    helps = all(
        t.source in BY_NAME
        and BY_NAME[t.source].bits > 16
        and t.stats.max_abs <= BFLOAT16.max
        and (t.kept or t.target == options.to.name)
        for t in harmed
    )
    graphs = (graph.weights.shards[0] for plan in plans for graph in plan.graphs)
    if (
        not helps
        or options.target.max_exponent >= BFLOAT16.max_exponent
        or options.rescale
        or options.tolerance is not None
        or not all(BFLOAT16 in graph.origin for graph in graphs)
    ):
        return None
    variant = {"variant": "bf16"} if options.variant == options.to.short_name else {}
    text = "bfloat16 has the range of float32"
    return _again(text, report, plans, options, to="bf16", saturate=None, **variant)


def _underflow_gate(cast: Sequence[TensorReport]) -> list[Gate]:
    """Make the gate that each tensor with much underflow meets. Its share is of all the values."""
    shares = [t.stats.underflow / t.stats.elements for t in cast if t.stats.much_underflow]
    if not shares:
        return []
    percent = min(Fraction(10) ** (ceil(log10(100 * min(shares))) - 1), Fraction(1))
    return [Gate("underflow", percent, is_share=True)]


def _again(
    text: str, report: Report, plans: Sequence[Plan], options: Options, **changes: object
) -> Tip:
    """Repeat the user's command with these changes. It has --force only for the same output."""
    given = {name: value for name, value in options.given.items() if name not in _NOT_REPEATED}
    flags = {"to": options.to.short_name, "dst": options.output, **given, **changes}
    if (report.output or options.force) and (options.output or "to" not in changes):
        flags["force"] = True
    command = command_line("cast", [plan.model for plan in plans], flags)
    is_piped = any(not plan.destination.path for plan in plans)
    if not command or is_piped or any(isinstance(sample, Mapping) for sample in options.inputs):
        return Tip(f"{text}.")
    return Tip(f"{text}:", command)


def _unverified_tips(report: Report, plans: Sequence[Plan]) -> Iterator[Tip]:
    """Offer to compare a lone graph with its source, if --no-verify left that undone."""
    (plan, *others), output = plans, report.output
    if others or plan.model.folder or plan.destination.in_place or not plan.destination.path:
        return
    if output and any(graph.unverified == "--no-verify" for graph in report.graphs):
        check = command_line("check", [plan.model], {})
        path = f"./{output}" if output.startswith("-") else output
        yield Tip("This runs both graphs, to compare them:", check and f"{check} {quote(path)}")


def _calibration_tips(report: Report, plans: Sequence[Plan], options: Options) -> Iterator[Tip]:
    """Offer --calibrate for a language model whose weights were rounded plainly."""
    from fpconv.calibrate import SLOW_TO_WRITE
    from fpconv.inference.saved import is_causal

    (plan, *others), text = plans, "Calibration about halves what 4 bits cost a language model"
    rounded = sum(encoder.tensor.count for encoder in plan.encoders if encoder.rounds)
    if others or not (rounded and report.output and is_causal(plan.model)):
        return
    if rounded > SLOW_TO_WRITE:
        yield Tip(f"{text}: add --calibrate-on FILE, with some text of your own.")
    else:
        yield _again(text, report, plans, options, calibrate=True)


def _activation_tips(report: Report, plans: Sequence[Plan]) -> Iterator[Tip]:
    from_bfloat16 = any(t.source == "bfloat16" and t.was_cast for t in report.tensors)
    danger = (
        "A model trained in bfloat16 often has activations past float16's 65504."
        if from_bfloat16
        else "Activations can pass float16's 65504 even if every weight fits."
    )
    models, command = [plan.model for plan in plans], None
    if models[0].folder:
        from fpconv.inference.saved import check_command

        command = check_command(models)
    if command:
        yield Tip(f"{danger} This runs the model to see:", command)
    elif from_bfloat16:
        yield Tip(f"{danger} Its weights do not show that, so test it on real inputs.")
