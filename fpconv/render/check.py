"""A check's report, for a terminal."""

from math import inf

from rich.text import Text

from fpconv.checking.report import CheckReport, cause_of
from fpconv.core.errors import counted, some_of
from fpconv.core.formats import FLOAT16
from fpconv.inference.findings import Difference, Layer, ModelCheck
from fpconv.report.terminal import INDENT, and_more, named_table, section
from fpconv.report.text import printable, share

_MOST_PEAKS = 5
_MOST_OUTPUTS = 4
NOT_MODELLED = "Not modelled: a GPU's fused kernels, and sums kept in 16 bits."


def check_lines(report: CheckReport, width: int = 80, *, verbose: bool = False) -> list[Text]:
    lines = []
    for model in report.models:
        lines += _model_lines(model, report, width, verbose=verbose)
        lines.append(Text())
    lines += section(
        "Passes" if report.ok else "Fails", verdict(report), width, alarm=not report.ok
    )
    lines += section("", [NOT_MODELLED] * report.ok, width)
    lines += section("Advice", report.advice, width)
    if report.command:  # on one line, however long, so that it can be pasted
        lines.append(Text(" " * INDENT + printable(report.command), "bold"))
    return lines


def _model_lines(
    model: ModelCheck, report: CheckReport, width: int, *, verbose: bool
) -> list[Text]:
    lines = []
    for label, paragraphs in summary(model).items():
        alarm = label == "Overflow" and model.overflow is not None
        lines += section(label, paragraphs, width, alarm=alarm)
    if model.outputs:
        headings, rows = output_table(model, None if verbose else _MOST_OUTPUTS)
        lines += [Text(), *named_table(headings, rows, width)]
        lines += and_more(0 if verbose else len(model.outputs) - _MOST_OUTPUTS)
    # One of several that passes needs no more room.
    if verbose or not model.ok or len(report.models) == 1:
        headings, rows = peak_table(model, report, None if verbose else _MOST_PEAKS)
        lines += [Text(), *named_table(headings, rows, width)] if rows else []
    return lines


def summary(model: ModelCheck) -> dict[str, list[str]]:
    title = f"{model.name}: {model.architecture}" if model.name else model.architecture
    if model.format:
        title += f" in {model.format}, against {model.reference}"
    kept = model.kept_wide
    noun = "node" if model.graph else "tensor"
    return {
        "Model": [title],
        "Kept": [f"{counted(len(kept), noun)} in float32: {some_of(kept, 1)}"] if kept else [],
        "Sample": [model.sample] if model.sample else [],
        "Overflow": _overflows(model),
        "Drift": _drift(model),
    }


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


def output_table(model: ModelCheck, most: int | None) -> tuple[list[str], list[list[str]]]:
    has_logits = any(output.found.top1 is not None for output in model.outputs)
    rows = []
    for output in sorted(model.outputs, key=lambda output: output.ok)[:most]:
        verdict = "ok" if output.ok else "FAILS"
        rows.append([output.name, model.format, *_figures(output.found, has_logits), verdict])
        if output.bfloat16 and output.bfloat16 != output.found:
            whose = "the source" if model.format == "bfloat16" else ""
            rows.append([whose, "bfloat16", *_figures(output.bfloat16, has_logits), ""])
    return ["output", "in", "error", *["top-1", "KL"] * has_logits, ""], rows


def _figures(found: Difference, has_logits: bool) -> list[str]:
    error = "not finite" if found.not_finite else _scientific(found.error)
    logits = ["-" if found.top1 is None else share(found.top1, 1), _scientific(found.kl)]
    return [error, *logits * has_logits]


def _scientific(value: float | None) -> str:
    return "-" if value is None else "broken" if value == inf else f"{value:.2e}" if value else "0"


def peak_table(
    model: ModelCheck, report: CheckReport, most: int | None
) -> tuple[list[str], list[list[str]]]:
    """Highest first, without the modules that only pass on another's peak."""
    peaks = ((peak_of(layer, report), layer) for layer in reversed(model.layers))
    firsts = {peak: layer for peak, layer in peaks if peak}
    has_limit = model.format == FLOAT16.name
    rows = [
        [firsts[value].name, magnitude(value), *[_of_limit(value)] * has_limit]
        for value in sorted(firsts, reverse=True)[:most]
    ]
    return ["highest activations", "peak", *[f"of {FLOAT16.max:,.0f}"] * has_limit], rows


def peak_of(layer: Layer, report: CheckReport) -> float | None:
    """Another model may be on another scale, so its own peaks are the ones that count."""
    own = layer.target_peak if report.other and layer.target_peak != inf else None
    return own or layer.peak


def magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _of_limit(peak: float) -> str:
    return f"{peak / FLOAT16.max:.3g}×" if peak > FLOAT16.max else share(peak, FLOAT16.max)


def verdict(report: CheckReport) -> list[str]:
    failed = [model for model in report.models if not model.ok]
    if failed:
        return [f"{m.name}: {cause_of(m)}" if m.name else cause_of(m) for m in failed]
    outputs = [output for model in report.models for output in model.outputs]
    within = f"Every output is within {report.tolerance:g}"
    if all(output.found.error <= report.tolerance for output in outputs):
        return [f"{within}."]
    return [f"{within}, or about as close as in bfloat16. For a fixed limit, give --tolerance."]
