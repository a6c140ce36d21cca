"""The page of `check`."""

from collections.abc import Iterator

from fpconv.checking.report import CheckReport
from fpconv.core.formats import FLOAT16
from fpconv.inference.findings import ModelCheck
from fpconv.render.check import NOT_MODELLED, output_table, peak_table, summary, verdict
from fpconv.render.html import frame, tables
from fpconv.render.html.charts import by_layer
from fpconv.render.html.tables import Column

_MOST_PEAKS = 8
_PEAKS = "The largest magnitude in each module's output, in the order in which they run."
_ERRORS = "The relative error of each module's output, estimated from a sample of its values."


def check_page(report: CheckReport) -> str:
    title = f"{report.other} against {report.source}" if report.other else report.source
    return frame.page("check", title, check_parts(report))


def check_parts(report: CheckReport) -> Iterator[str]:
    if report.ok:
        yield frame.banner("Passes", verdict(report), "passed")
    else:
        yield frame.banner("Fails", verdict(report), "failed")
    if report.warnings:
        yield frame.banner("Warnings", report.warnings)
    yield frame.section(
        "What to do next",
        frame.bullets(report.advice),
        frame.command(report.command) if report.command else "",
    )
    for model in sorted(report.models, key=lambda model: model.ok):
        yield from _model_parts(model, report)
    yield frame.note(NOT_MODELLED)


def _model_parts(model: ModelCheck, report: CheckReport) -> Iterator[str]:
    def titled(title: str) -> str:
        return f"{model.name}: {title.lower()}" if model.name else title

    outputs = tables.plain(*output_table(model, None)) if model.outputs else ""
    yield frame.section(titled("Outputs"), frame.facts(summary(model)), outputs)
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
    title = titled("Peak activation by layer")
    yield frame.section(
        title,
        frame.note(_PEAKS),
        by_layer(title, names, peaks, limit if model.format == FLOAT16.name else None),
        tables.plain(*peak_table(model, report, _MOST_PEAKS)),
    )
    errors = [layer.error for layer in model.layers]
    if any(errors):
        title = titled("Error by layer")
        yield frame.section(title, frame.note(_ERRORS), by_layer(title, names, {tested: errors}))
    columns = [
        Column("module", "name"),
        Column("type", "choice"),
        Column(f"peak in {reference}", "figure"),
        Column(f"peak in {tested}", "figure"),
        Column("relative error", "figure"),
    ]
    rows = ((x.name, x.kind, x.peak, x.target_peak, x.error) for x in model.layers)
    yield frame.section(titled("Modules"), tables.sortable("module", columns, rows))
