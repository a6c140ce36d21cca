"""What to do about a check's findings."""

import os
from collections.abc import Iterator
from math import inf

from fpconv.checking.findings import ModelCheck
from fpconv.checking.report import CheckReport
from fpconv.core.errors import counted, shell_words, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16
from fpconv.options import Options
from fpconv.source.source import is_path

_HEADROOM = 2  # a peak within this factor of the limit may pass it on other inputs


def advise(
    report: CheckReport, options: Options, *, is_saved: bool, can_rescale: bool = True
) -> None:
    """Fill in a report's advice, and the command that it ends in."""
    failed = [model for model in report.models if not model.ok]
    points = [point for model in failed for point in _other_ways(model, not report.other)]
    # No shift lowers attention's scores, as softmax needs them as they are.
    overflows = any(
        m.overflow and m.format == FLOAT16.name and not (m.graph or m.scores_peak) for m in failed
    )
    if overflows and not can_rescale:
        points.append("Use bfloat16, which has the range of float32.")
    elif overflows and not options.rescale:
        points.append("To run it in float16, rescale its weights by powers of two:")
        if is_saved:
            report.command = _rescale_command(report.source, options)
        else:
            points[-1] += ' call fpconv.rescale(module, inputs, to="fp16").'
    elif diverging := [m for m in failed if m.worst and m.worst.diverges and not m.overflow]:
        points += _explain_divergence(diverging[0])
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
    if model.plain_load and model.plain_load.failure:
        points.append("Its weights are sound. If it is for another runtime, name that with --for.")
    if model.scores_peak and model.overflow:
        points.append(
            f"Its attention scores reach {model.scores_peak:,.0f}. A fused kernel holds those in "
            "float32, but eager attention and other runtimes overflow. To judge it with fused "
            "attention alone, cast it and run `fpconv check SRC OUTPUT`."
        )
    worst = model.worst
    blames_format = is_same_model or model.overflow
    floor = worst.bfloat16 if worst else None
    is_sound = worst and floor and (floor.kl or 0) <= (worst.allowed_kl or inf)
    if blames_format and worst and floor and floor.error < worst.found.error and is_sound:
        error = f"{floor.error:.2e}"
        points.append(f"In bfloat16 {it} is off by {error}: use that if your hardware has it.")
    if model.problem and model.format and model.layers and not (model.outputs or model.graph):
        code = f"The code of {model.name}" if model.name else "Its code"
        points.append(f"{code} must change before every tensor can be {model.format}.")
    return points


def _explain_divergence(model: ModelCheck) -> Iterator[str]:
    assert model.worst
    found, floor = model.worst.found.kl or 0, model.worst.bfloat16
    if model.format == BFLOAT16.name and floor and 2 * (floor.kl or 0) > found:
        yield (
            f"The source has a KL divergence of {floor.kl:.3g} in plain bfloat16, so it needs more "
            "precision than that has. Try float16."
        )
    yield "If this loss is fine for your use, give a higher --max-kl."


def _is_only_inexact(model: ModelCheck) -> bool:
    errors = [output.found.error for output in model.outputs if not output.ok]
    return bool(errors) and max(errors) < inf and not (model.problem or model.overflow)


def _is_near_limit(model: ModelCheck) -> bool:
    peaks = (layer.target_peak or 0 for layer in model.layers)
    is_near = FLOAT16.max / _HEADROOM < max(peaks, default=0)
    return model.format == FLOAT16.name and is_near and not model.scores_peak  # that has a warning


def _rescale_command(source: str, options: Options) -> str:
    words = ["fpconv", "cast", f"./{source}" if source.startswith("-") else source]
    words += ["--to", "fp16", "--rescale"]
    if options.tolerance is not None:
        words += ["--tolerance", str(options.tolerance)]
    if options.max_kl is not None:
        words += ["--max-kl", str(options.max_kl)]
    if options.text:
        words += ["--text", os.fspath(options.text)]
    for given in options.inputs:
        if is_path(given):
            words += ["--inputs", os.fspath(given)]
    for prompt in options.prompts:
        words += ["--prompt", prompt] if prompt.isprintable() else []  # or it would not paste
    return shell_words(*words)
