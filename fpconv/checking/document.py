"""The report of a check, alone or as a section of a cast's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import zip_longest
from math import inf
from operator import attrgetter, itemgetter
from textwrap import wrap

from fpconv.checking.findings import Layer, ModelCheck, OutputCheck, OutputDifference
from fpconv.checking.report import CheckReport
from fpconv.core.errors import counted, some_of
from fpconv.core.formats import FLOAT16
from fpconv.report.document import (
    Banner,
    Block,
    Column,
    Detail,
    Document,
    Fact,
    LayerChart,
    Section,
    Steps,
    Table,
)
from fpconv.report.text import figure, printable, share, shortened, size

_MOST_PEAKS = 5
_MOST_OUTPUTS = 4
_NAME = 28  # characters of a model's name in a heading
_COLUMN = 38  # characters in each of two texts that stand side by side
_BAR = 30  # characters in the longest bar
_NOT_MODELLED = "Not modelled: a GPU's own kernels, and sums kept in 16 bits."
_ERROR = "The error is the size of an output's change, as a share of the size of the output."
_PREDICTIONS = (
    "KL is how far the predicted probabilities moved, in nats: 0 is not at all. Top-1 is how often "
    "the likeliest answer stayed the same."
)
_PERPLEXITY = (
    "± is the standard error of KL's mean, and one token in 100 is past its 99th percentile. "
    "Perplexity is how surprised a model is by the text: lower is better. The noise floor is what "
    "the source itself loses in bfloat16."
)
_RANKING = "Smallest first. One is beaten by another that is no larger and closer to the source."
_GENERATION = "Each always takes its likeliest token, so good models too part at a close call."
_ADDED = (
    "How much each layer changes the error that it is given, as a share of its output. A tall "
    "point is a layer that loses much itself, or that magnifies what earlier ones lost."
)
_PEAKS = "The largest magnitude in each module's output, in the order in which they run."
_ERRORS = "The relative error of each module's output, estimated from a sample of its values."


def check_document(report: CheckReport) -> Document:
    if report.ranking:
        blocks: list[Block] = [_ranking_section(report)]
        blocks += [*map(_added_error_table, report.models), *_generations(report.models)]
        blocks.append(Detail(lambda: (_model_section(model, report) for model in report.models)))
    else:
        blocks = [_model_section(model, report) for model in report.models]
    if report.ok:
        blocks.append(Banner("Passes", [_why_it_passes(report), _NOT_MODELLED], "passed"))
    else:
        failed = (model for model in report.models if not model.ok)
        blocks.append(Banner("Fails", [model.about(model.cause) for model in failed], "failed"))
    blocks.append(
        Steps("Advice", [*((text, None) for text in report.advice), ("", report.command)])
    )
    subject = f"{report.other} against {report.source}" if report.other else report.source
    return Document("check", subject, blocks, report.warnings)


def _sides(model: ModelCheck, report: CheckReport) -> tuple[str, str]:
    """Name the reference and the model that was judged against it."""
    if not report.other:
        return model.reference, model.format
    name = model.name if report.ranking else report.other
    return "the source", shortened(name.rstrip("/"), _NAME)


def _model_section(model: ModelCheck, report: CheckReport) -> Section:
    title = model.about(model.architecture)
    if model.format:
        title += f" in {model.format}, against {model.reference}"
    kept, noun = model.kept_wide, "node" if model.graph else "tensor"
    worst = model.worst
    is_language = worst is not None and worst.found.perplexity is not None
    has_logits = any(output.allowed_kl is not None for output in model.outputs)
    blocks: list[Block] = [
        Fact("Model", [title]),
        Fact("Kept", [f"{counted(len(kept), noun)} in float32: {some_of(kept, 1)}"] * bool(kept)),
        Fact("Sample", [model.sample] if model.sample else []),
        Fact("Allowed", _limits(model)),
        Fact("Loaded", _plain_load(model), alarm=bool(model.plain_load and not model.ok)),
        Fact("Overflow", _overflows(model), alarm=model.overflow is not None),
        Fact("Drift", _drift(model)),
        _prediction_table(worst, model, report) if worst and is_language else _output_table(model),
        _peak_table(model, report),
        *(() if report.ranking else _language_blocks(model, report)),
        Detail(partial(_layer_sections, model, report)),
    ]
    notes = [_ERROR, *[_PREDICTIONS] * has_logits, *[_PERPLEXITY] * is_language]
    return Section(model.name or "The model", blocks, " ".join(notes) if model.outputs else "")


def _limits(model: ModelCheck) -> list[str]:
    errors = sorted({output.allowed for output in model.outputs} - {inf})
    limits = [f"a KL of {o.allowed_kl:g}" for o in model.outputs if o.allowed_kl is not None][:1]
    if errors:
        span = dict.fromkeys(map(figure, (errors[0], errors[-1])))
        limits.append(f"an error of {' to '.join(span)}")
    return [", and ".join(limits)] if limits else []


def _plain_load(model: ModelCheck) -> list[str]:
    if (plain := model.plain_load) is None:
        return []
    if plain.skipped:
        return [f"not tried the plain way, as {plain.skipped}"]
    return [f"{plain.calls}: {'FAILS' if plain.failure else 'works'}"]


def _overflows(model: ModelCheck) -> list[str]:
    found = []
    if first := model.overflow:
        operator = f", at {first.operator}" if first.operator else ""
        found.append(f"first in {first.module} ({first.kind}{operator})")
    if harmless := model.harmless_overflows:
        operators = some_of(dict.fromkeys(str(overflow.operator) for overflow in harmless))
        found.append(f"harmless in {counted(len(harmless), 'module')} (at {operators})")
    return found


def _drift(model: ModelCheck) -> list[str]:
    output = model.worst
    if model.ok or model.overflow or model.problem or output is None or output.diverges:
        return []
    past = (layer for layer in model.layers if (layer.error or 0) > output.allowed)
    first = next(past, None)
    return [f"the error first passes {output.allowed:.3g} in {first.name}"] if first else []


def _prediction_table(output: OutputCheck, model: ModelCheck, report: CheckReport) -> Table:
    reference, tested = _sides(model, report)
    rows = [
        [reference, "", "", "", "", _perplexity(output.found.reference_perplexity), ""],
        [tested, "ok" if output.ok else "FAILS", *_predictions(output.found)],
    ]
    if output.bfloat16 and output.bfloat16 != output.found:
        rows.append(["noise floor", "", *_predictions(output.bfloat16)])
    return Table.of_text(["", "", "KL", "99th", "top-1", "perplexity", "error"], rows)


def _predictions(found: OutputDifference) -> list[str]:
    kl = figure(found.kl) + (f" ± {found.kl_error:.1g}" if found.kl_error else "")
    top1 = "-" if found.top1 is None else share(found.top1, 1)
    return [kl, figure(found.kl_p99), top1, _perplexity(found.perplexity), _error(found)]


def _perplexity(value: float | None) -> str:
    return f"{value:.2f}" if value and value < 1000 else figure(value)


def _ranking_section(report: CheckReport) -> Section:
    found = [candidate.difference or OutputDifference(inf) for candidate in report.ranking]
    perplexity = next(filter(None, (each.reference_perplexity for each in found)), None)
    headings = ["", "", "size", "KL", "99th", "top-1", "perplexity", "error"]
    verdicts = ("FAILS" if not c.ok else "beaten" if c.beaten_by else "ok" for c in report.ranking)
    rows = [
        [candidate.name, verdict, size(candidate.size), *_predictions(each)]
        for candidate, verdict, each in zip(report.ranking, verdicts, found, strict=True)
    ]
    rows.append(["the source", "", size(report.source_size or 0), "", "", ""])
    rows[-1] += [_perplexity(perplexity), ""]
    left_out = {"99th", "error" if perplexity else "perplexity"}
    left_out |= {"KL", "top-1"} if all(each.kl is None for each in found) else set()
    shown = [at for at, heading in enumerate(headings) if heading not in left_out]
    headings, *rows = ([row[at] for at in shown] for row in (headings, *rows))
    first = report.models[0]
    floor = first.worst and first.worst.bfloat16
    beaten = [f"{c.name}, by {c.beaten_by}" for c in report.ranking if c.ok and c.beaten_by]
    blocks: list[Block] = [
        Fact("Sample", list(dict.fromkeys(model.sample for model in report.models))),
        Fact(
            "Noise",
            [f"the source in bfloat16 has a KL of {floor.kl:.3g}"] if floor and floor.kl else [],
        ),
        Fact("Allowed", _of_each(report.models, _limits)),
        Fact("Loaded", _of_each(report.models, _plain_load)),
        Table.of_text(headings, rows),
        Fact("Beaten", beaten),
    ]
    return Section("The candidates", blocks, f"{_RANKING} {_PREDICTIONS}")


def _of_each(models: list[ModelCheck], describe: Callable[[ModelCheck], list[str]]) -> list[str]:
    """Say a thing once if it holds for all the models, or else for each by name."""
    if len({tuple(describe(model)) for model in models}) == 1:
        return describe(models[0])
    return [model.about(line) for model in models for line in describe(model)]


def _output_table(model: ModelCheck) -> Table:
    has_logits = any(output.found.top1 is not None for output in model.outputs)
    rows, most = [], 0
    for number, output in enumerate(sorted(model.outputs, key=lambda output: output.ok)):
        verdict = "ok" if output.ok else "FAILS"
        rows.append([output.name, verdict, model.format, *_figures(output.found, has_logits)])
        if output.bfloat16 and output.bfloat16 != output.found:
            whose = "the source" if model.format == "bfloat16" else ""
            rows.append([whose, "", "bfloat16", *_figures(output.bfloat16, has_logits)])
        most = len(rows) if number < _MOST_OUTPUTS else most
    headings = ["output", "", "in", "error", *["top-1", "KL"] * has_logits]
    return Table.of_text(headings, rows, most=most)


def _figures(found: OutputDifference, has_logits: bool) -> list[str]:
    logits = ["-" if found.top1 is None else share(found.top1, 1), figure(found.kl)]
    return [_error(found), *logits * has_logits]


def _error(found: OutputDifference) -> str:
    return (
        "not finite"
        if found.not_finite
        else "broken"
        if found.error == inf
        else figure(found.error)
    )


def _language_blocks(model: ModelCheck, report: CheckReport) -> Iterator[Block]:
    """Show which layers add the error, and what each model writes, side by side."""
    yield _added_error_table(model)
    if written := model.generation:
        sides = (wrap(_on_one_line(text), _COLUMN) for text in (written.reference, written.tested))
        lines = [_sides(model, report), *zip_longest(*sides, fillvalue="")]
        headings, *rows = ([left, right.ljust(_COLUMN)] for left, right in lines)
        columns = [Column(title, "name", itemgetter(at)) for at, title in enumerate(headings)]
        blocks: list[Block] = [Fact("Prompt", [written.prompt]), Table(columns, rows)]
        yield Section("What each writes", blocks, _GENERATION)


def _generations(models: list[ModelCheck]) -> Iterator[Section]:
    """Show what several candidates write, under what their source does."""
    if written := [(model, model.generation) for model in models if model.generation]:
        blocks: list[Block] = [
            Fact("Prompt", [written[0][1].prompt]),
            Fact("Source", [_on_one_line(written[0][1].reference)]),
            Fact("Candidates", [model.about(_on_one_line(own.tested)) for model, own in written]),
        ]
        yield Section("What each writes", blocks, _GENERATION)


def _on_one_line(text: str) -> str:
    return printable(text.replace("\n", "↵"))


def _added_error_table(model: ModelCheck) -> Table:
    """Plot in text which layers add the error. Only --verbose shows it, as a page has a chart."""
    added = {layer.name: layer.added_error for layer in model.layers if layer.added_error}
    most = max((error for error in added.values() if error < inf), default=1)
    rows = [
        [name, figure(error), ("█" * round(_BAR * min(error / most, 1))).ljust(_BAR)]
        for name, error in added.items()
    ]
    return Table.of_text([model.about("layer"), "error added", ""], rows, notable=lambda row: False)


def _layer_sections(model: ModelCheck, report: CheckReport) -> Iterator[Section]:
    if not model.layers:
        return
    reference, tested = _sides(model, report)
    if added := {layer.name: layer.added_error for layer in model.layers if layer.added_error}:
        title = "Which layers add the error"
        yield Section(title, [LayerChart(title, list(added), {tested: [*added.values()]})], _ADDED)
    names = [layer.name for layer in model.layers]
    peaks = {reference: [layer.peak for layer in model.layers]}
    if any(layer.target_peak for layer in model.layers):
        peaks[tested] = [layer.target_peak for layer in model.layers]
    limit = (f"float16's limit, {FLOAT16.max:,.0f}", FLOAT16.max)
    title = "Peak activation by layer"
    chart = LayerChart(title, names, peaks, limit if model.format == FLOAT16.name else None)
    yield Section(title, [chart], _PEAKS)
    if any(errors := [layer.error for layer in model.layers]):
        title = "Error by layer"
        yield Section(title, [LayerChart(title, names, {tested: errors})], _ERRORS)
    columns = [
        Column("module", "name", attrgetter("name")),
        Column("relative error", "figure", attrgetter("error")),
        Column(f"peak in {reference}", "figure", attrgetter("peak")),
        Column(f"peak in {tested}", "figure", attrgetter("target_peak")),
        Column("type", "choice", attrgetter("kind")),
    ]
    yield Section("Modules", [Table(columns, model.layers, "module")])


def _peak_table(model: ModelCheck, report: CheckReport) -> Table:
    """List the peaks, highest first, without the modules that only pass on another's."""
    peaks = ((_peak_of(layer, report), layer) for layer in reversed(model.layers))
    firsts = {peak: layer for peak, layer in peaks if peak}
    has_limit = model.format == FLOAT16.name
    rows = [
        [firsts[value].name, _magnitude(value), *[_of_limit(value)] * has_limit]
        for value in sorted(firsts, reverse=True)
    ]
    headings = ["highest activations", "peak", *[f"of {FLOAT16.max:,.0f}"] * has_limit]
    # Only float16 has a limit to come near, and one of several that passes needs no more room.
    top = rows[:_MOST_PEAKS] if has_limit and not (model.ok and report.models[1:]) else []
    return Table.of_text(headings, rows, notable=top.__contains__)


def _peak_of(layer: Layer, report: CheckReport) -> float | None:
    """Another model may be on another scale, so its own peaks are the ones that count."""
    own = layer.target_peak if report.other and layer.target_peak != inf else None
    return own or layer.peak


def _magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _of_limit(peak: float) -> str:
    return f"{peak / FLOAT16.max:.3g}×" if peak > FLOAT16.max else share(peak, FLOAT16.max)


def _why_it_passes(report: CheckReport) -> str:
    outputs = [output for model in report.models for output in model.outputs]
    if report.ranking:
        return "Each is within the limits for its width."
    found = outputs[0].found
    if not outputs[1:] and found.perplexity and found.reference_perplexity:
        change = found.perplexity / found.reference_perplexity - 1
        return f"Its KL is {figure(found.kl)}, and its perplexity changes by {change:+.1%}."
    within = f"Every output is within {report.tolerance.error:g}"
    if all(output.found.error <= report.tolerance.error for output in outputs):
        return f"{within}."
    if report.tolerance.kl_is_given:
        return "Every output is within what is allowed."
    return f"{within}, or about as close as in bfloat16. For a fixed limit, give --tolerance."
