"""Checking saved models: those that the user named, or the output of a cast."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from fpconv.checking.advice import advise
from fpconv.checking.comparison import Comparison
from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.checking.report import CheckReport
from fpconv.core.errors import UsageError, needs_extra, shell_words, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.inference.saved import SavedModel, find_models_of
from fpconv.options import Options
from fpconv.report.progress import Progress
from fpconv.source.model import Model, WeightSet

RUNNABLE = (FLOAT16, BFLOAT16, FLOAT32)


def check_sources(
    source: Model, others: Sequence[Model], target: Format | None, options: Options
) -> CheckReport:
    """Judge each of `others` against `source`, or else `source` in `target` against itself."""
    for other in others:
        if _is_onnx(source) != _is_onnx(other):
            raise UsageError(
                f"{other.label}: only one of it and {source.label} is ONNX; name two alike"
            )
    not_run = []
    if _is_onnx(source):
        from fpconv.checking.graphs import check_graphs

        tolerance = Tolerance.of(options)
        checks = [check_graphs(source, other, target, options) for other in others]
        checks = checks or [check_graphs(source, None, target, options)]
    else:
        models = find_models_of(source)
        tested = [find_models_of(other) for other in others] or [models]
        comparisons = plan_comparisons(models, tested, target, options)
        tolerance, checks = loosest_tolerance(comparisons), run_comparisons(comparisons)
        for other, own in zip(others or [source], tested, strict=True):
            not_run += list_files_not_run(other.sets, own)
    report = CheckReport(
        source.label,
        ", ".join(other.label for other in others) or None,
        target.name if target else None,
        tolerance,
        [check for own in checks for check in own],
        files_not_run=list(dict.fromkeys(not_run)),
    )
    if others[1:]:
        report.rank(_size_of(source), [(other.label, _size_of(other)) for other in others], checks)
    advise(report, options, is_saved=True, can_rescale=not source.shards[0].container.holds_model)
    # A plain cast often comes first, and has taken the name that a repair would get.
    if report.command and source.name and Path(f"{source.name}-fp16").exists():
        report.command += f" -o {shell_words(f'{source.name}-fp16-rescaled')}"
    return report


def plan_comparisons(
    models: list[SavedModel],
    tested: list[list[SavedModel]],
    target: Format | None,
    options: Options,
    *,
    is_cast: bool = False,
) -> list[Comparison]:
    """Set each model of a source against its counterpart in each of the `tested` folders."""
    names = [model.name for model in models]
    for own in tested:
        if (own_names := [model.name for model in own]) != names:
            holds = (some_of(filter(None, side), 6) or "one model" for side in (own_names, names))
            raise UsageError(
                "{}: it holds {}, and the source {}; compare their models one by one".format(
                    own[0].label.removesuffix(f"/{own[0].name}"), *holds
                )
            )
    return [
        Comparison(model, candidates, target, options, is_cast)
        for model, *candidates in zip(models, *tested, strict=True)
    ]


def loosest_tolerance(comparisons: list[Comparison]) -> Tolerance:
    each = (c.tolerance(candidate) for c in comparisons for candidate in c.candidates)
    return max(each, key=lambda tolerance: tolerance.error)


def run_comparisons(comparisons: list[Comparison]) -> list[list[ModelCheck]]:
    """Return each candidate's checks. This imports torch."""
    first = comparisons[0]
    Progress.of(first.options.progress).stage("importing torch")
    with needs_extra("check", f"{first.source.label}: running it"):
        from fpconv.checking.torch_models import check_comparisons

    return check_comparisons(comparisons)


def _size_of(model: Model) -> int:
    return sum(map(model.size_of, model.shards))


def list_files_not_run(sets: Iterable[WeightSet], models: list[SavedModel]) -> list[str]:
    """List graphs, and the weights that lie apart from every model."""
    folders = {PurePosixPath(model.name) for model in models}
    folders |= {PurePosixPath(m.name, path) for m in models for _, path in m.sentence_modules}
    return [str(s.name) for s in sets if s.is_graph or s.name.parent not in folders]


def _is_onnx(model: Model) -> bool:
    return all(weights.is_graph for weights in model.sets)
