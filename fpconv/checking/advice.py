"""What to do about a check's findings."""

import os
from math import inf

from fpconv.checking.findings import ModelCheck
from fpconv.checking.report import CheckReport
from fpconv.core.errors import counted, shell_words, some_of
from fpconv.core.formats import FLOAT16
from fpconv.options import Options
from fpconv.source.source import is_path

_HEADROOM = 2  # a peak within this factor of the limit may pass it on other inputs


def advise(report: CheckReport, options: Options, *, is_saved: bool) -> None:
    """Fill in a report's advice, and the command that it ends in."""
    failed = [model for model in report.models if not model.ok]
    points = [point for model in failed for point in _other_ways(model, not report.other)]
    overflows = any(m.overflow and m.format == FLOAT16.name and not m.graph for m in failed)
    if overflows and not options.rescale:
        points.append("To run it in float16, rescale its weights by powers of two:")
        if is_saved:
            report.command = _rescale_command(report.source, options)
        else:
            points[-1] += ' call fpconv.rescale(module, inputs, to="fp16").'
    elif diverging := [output for m in failed for output in m.outputs if output.diverges]:
        if (beside := diverging[0].bfloat16) and beside.kl is not None:
            points.append(f"The source in plain bfloat16 has a KL divergence of {beside.kl:.3g}.")
        points.append("To judge the relative error alone, give --tolerance.")
    elif any(_is_only_inexact(model) for model in failed):
        points.append("Nothing overflows. If this error is fine for your use, raise --tolerance.")
    elif not failed and any(map(_is_near_limit, report.models)):
        points.append(
            "A peak is over half the limit, so other inputs may overflow. Check it on your own."
        )
    elif not failed and any(model.graph and model.kept_wide for model in report.models):
        points.append("This is the model that `fpconv cast` makes, which keeps those nodes wide.")
    if any(model.graph and model.graph["inputs"] == "made up" for model in report.models):
        points.insert(0, "Real inputs are a better test: give them with --inputs sample.npz.")
    report.advice = list(dict.fromkeys(points))


def _other_ways(model: ModelCheck, is_same_model: bool) -> list[str]:
    it, points = model.name or "it", []
    if model.as_loaded and model.as_loaded.ok:
        kept = model.as_loaded.kept_wide
        owners = some_of(dict.fromkeys(name.split(".")[-2:][0] for name in kept))
        points.append(
            f"Its own loader keeps {counted(len(kept), 'tensor')} ({owners}) in float32, and then "
            f"{it} passes. That does not hold after .half(), or in other runtimes."
        )
    worst = model.worst
    blames_format = is_same_model or model.overflow
    if blames_format and worst and worst.bfloat16 and worst.bfloat16.error < worst.found.error:
        error = f"{worst.bfloat16.error:.2e}"
        points.append(f"In bfloat16 {it} is off by {error}: use that if your hardware has it.")
    if model.problem and model.format and model.layers and not (model.outputs or model.graph):
        code = f"The code of {model.name}" if model.name else "Its code"
        points.append(f"{code} must change before every tensor can be {model.format}.")
    return points


def _is_only_inexact(model: ModelCheck) -> bool:
    broken = any(output.found.error == inf for output in model.outputs)
    return not (model.problem or model.overflow or broken)


def _is_near_limit(model: ModelCheck) -> bool:
    peaks = (layer.target_peak or 0 for layer in model.layers)
    return model.format == FLOAT16.name and max(peaks, default=0) > FLOAT16.max / _HEADROOM


def _rescale_command(source: str, options: Options) -> str:
    words = ["fpconv", "cast", f"./{source}" if source.startswith("-") else source]
    words += ["--to", "fp16", "--rescale"]
    if options.tolerance is not None:
        words += ["--tolerance", str(options.tolerance)]
    for given in options.inputs:
        if is_path(given):
            words += ["--inputs", os.fspath(given)]
    for prompt in options.prompts:
        words += ["--prompt", prompt] if prompt.isprintable() else []  # or it would not paste
    return shell_words(*words)
