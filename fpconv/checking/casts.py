"""`cast --check`: judging a cast's output before it is published."""

from collections.abc import Mapping
from pathlib import Path

from fpconv.checking.advice import advise
from fpconv.checking.report import CheckReport
from fpconv.checking.sources import (
    RUNNABLE,
    list_files_not_run,
    loosest_tolerance,
    plan_comparisons,
    run_comparisons,
)
from fpconv.core.errors import UsageError
from fpconv.core.formats import FLOAT16
from fpconv.inference.saved import find_models, find_models_of
from fpconv.inference.text import read_text
from fpconv.options import Options
from fpconv.source.labels import command_line
from fpconv.source.model import Model

# --rescale checks too, and writes only safetensors.
_NOT_REPEATED = {"check", "container", "html", "resume", "scheduler", "executor", "progress"}


def require_runnable(source: Model, options: Options) -> None:
    """Raise InputError, before any work is done, for a source that cannot be run."""
    if any(model.adapter for model in find_models_of(source)) and options.rescale:
        raise UsageError(f"{source.label}: an adapter cannot be rescaled; merge it into its base")
    if options.text:
        read_text(options.text)


def check_cast(
    source: Model,
    staged: Path,
    label: str,
    options: Options,
    ways_out: Mapping[str, str] | None = None,
) -> CheckReport:
    """Judge the output in `staged`, which the user knows as `label`, against its source.

    The output runs as its loader loads it, but for what the loader would widen again.
    `ways_out` says, for each model that was rescaled, what to do if it overflows all the same.
    """
    models, tested = find_models_of(source), find_models(staged, label)
    is_scaled = any(model.quantisation or (model.file and options.schemes) for model in tested)
    is_dense = options.target in RUNNABLE and not is_scaled
    target = options.target if is_dense else None
    comparisons = plan_comparisons(models, [tested], target, options, is_cast=True)
    (checks,) = run_comparisons(comparisons)
    tolerance = loosest_tolerance(comparisons)
    report = CheckReport(source.label, label, options.to.name, tolerance, checks)
    for check in checks:
        skipped = check.plain_load and check.plain_load.skipped
        if skipped and not (is_dense or options.runtime or tested[0].file):
            check.warnings.append(f"transformers was not seen to load the output, as {skipped}")
    streamed = (weights for weights in source.sets if not weights.is_graph)  # a graph has its own
    report.files_not_run = list_files_not_run(streamed, models)
    advise(report, options, is_saved=True, can_rescale=not tested[0].file)
    if report.command and options.target == FLOAT16:
        report.command = _add_rescale(source, options) or report.command
    # More tracing lowers no attention scores.
    overflowing = (c.name for c in checks if c.overflow and not (c.ok or c.scores_peak))
    report.way_out = next(filter(None, map((ways_out or {}).get, overflowing)), None)
    return report


def _add_rescale(source: Model, options: Options) -> str | None:
    """Spell the user's own command with --rescale, if all of it can be pasted."""
    if options.schemes or any(isinstance(inputs, Mapping) for inputs in options.inputs):
        return None
    given = {name: value for name, value in options.given.items() if name not in _NOT_REPEATED}
    flags = {"to": "fp16", "rescale": True, "dst": options.output, **given}
    command = command_line("cast", [source], flags)
    return command if command and command.isprintable() else None
