"""The report of a check, alone or as a section of a cast's."""

from collections.abc import Iterator
from functools import partial
from math import inf
from operator import attrgetter

from fpconv.checking.findings import Layer, ModelCheck, OutputDifference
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
from fpconv.report.text import share

_MOST_PEAKS = 5
_MOST_OUTPUTS = 4
_NOT_MODELLED = "Not modelled: a GPU's fused kernels, and sums kept in 16 bits."
_PEAKS = "The largest magnitude in each module's output, in the order in which they run."
_ERRORS = "The relative error of each module's output, estimated from a sample of its values."


def check_document(report: CheckReport) -> Document:
    blocks: list[Block] = [_model_section(model, report) for model in report.models]
    if report.ok:
        blocks.append(Banner("Passes", [_why_it_passes(report), _NOT_MODELLED], "passed"))
    else:
        failed = (model for model in report.models if not model.ok)
        causes = [model.about(model.cause) for model in failed]
        blocks.append(Banner("Fails", causes, "failed"))
    blocks.append(
        Steps("Advice", [*((text, None) for text in report.advice), ("", report.command)])
    )
    subject = f"{report.other} against {report.source}" if report.other else report.source
    return Document("check", subject, blocks, report.warnings)


def _model_section(model: ModelCheck, report: CheckReport) -> Section:
    title = model.about(model.architecture)
    if model.format:
        title += f" in {model.format}, against {model.reference}"
    kept, noun = model.kept_wide, "node" if model.graph else "tensor"
    blocks: list[Block] = [
        Fact("Model", [title]),
        Fact("Kept", [f"{counted(len(kept), noun)} in float32: {some_of(kept, 1)}"] * bool(kept)),
        Fact("Sample", [model.sample] if model.sample else []),
        Fact("Overflow", _overflows(model), alarm=model.overflow is not None),
        Fact("Drift", _drift(model)),
        _output_table(model),
        _peak_table(model, report),
        Detail(partial(_layer_sections, model, report)),
    ]
    return Section(model.name or "The model", blocks)


def _layer_sections(model: ModelCheck, report: CheckReport) -> Iterator[Section]:
    if not model.layers:
        return
    names = [layer.name for layer in model.layers]
    reference, tested = model.reference, model.format
    if report.other:
        reference, tested = f"the source ({reference})", f"the other ({tested})"
    peaks = {reference: [layer.peak for layer in model.layers]}
    if any(layer.target_peak for layer in model.layers):
        peaks[tested] = [layer.target_peak for layer in model.layers]
    limit = (f"float16's limit, {FLOAT16.max:,.0f}", FLOAT16.max)
    title = "Peak activation by layer"
    chart = LayerChart(title, names, peaks, limit if model.format == FLOAT16.name else None)
    yield Section(title, [chart], _PEAKS)
    if any(errors := [layer.error for layer in model.layers]):
        yield Section(
            "Error by layer", [LayerChart("Error by layer", names, {tested: errors})], _ERRORS
        )
    columns = [
        Column("module", "name", attrgetter("name")),
        Column("type", "choice", attrgetter("kind")),
        Column(f"peak in {reference}", "figure", attrgetter("peak")),
        Column(f"peak in {tested}", "figure", attrgetter("target_peak")),
        Column("relative error", "figure", attrgetter("error")),
    ]
    yield Section("Modules", [Table(columns, model.layers, "module")])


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


def _output_table(model: ModelCheck) -> Table:
    has_logits = any(output.found.top1 is not None for output in model.outputs)
    rows, most = [], 0
    for number, output in enumerate(sorted(model.outputs, key=lambda output: output.ok)):
        verdict = "ok" if output.ok else "FAILS"
        rows.append([output.name, model.format, *_figures(output.found, has_logits), verdict])
        if output.bfloat16 and output.bfloat16 != output.found:
            whose = "the source" if model.format == "bfloat16" else ""
            rows.append([whose, "bfloat16", *_figures(output.bfloat16, has_logits), ""])
        most = len(rows) if number < _MOST_OUTPUTS else most
    headings = ["output", "in", "error", *["top-1", "KL"] * has_logits, ""]
    return Table.of_text(headings, rows, most=most)


def _figures(found: OutputDifference, has_logits: bool) -> list[str]:
    error = "not finite" if found.not_finite else _scientific(found.error)
    logits = ["-" if found.top1 is None else share(found.top1, 1), _scientific(found.kl)]
    return [error, *logits * has_logits]


def _scientific(value: float | None) -> str:
    return "-" if value is None else "broken" if value == inf else f"{value:.2e}" if value else "0"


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
    # One of several that passes needs no more room.
    top = [] if model.ok and len(report.models) > 1 else rows[:_MOST_PEAKS]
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
    within = f"Every output is within {report.tolerance.error:g}"
    if all(output.found.error <= report.tolerance.error for output in outputs):
        return f"{within}."
    return f"{within}, or about as close as in bfloat16. For a fixed limit, give --tolerance."
