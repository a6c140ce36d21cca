"""Checking saved models: those that the user named, or the output of a cast."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fpconv.checking.advice import advise
from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.checking.report import CheckReport
from fpconv.core.errors import UsageError, needs_extra, shell_words, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.inference.saved import SavedModel, find_models
from fpconv.options import Options
from fpconv.report.progress import Progress
from fpconv.source.model import Model, WeightSet

RUNNABLE = (FLOAT16, BFLOAT16, FLOAT32)


def check_sources(
    source: Model, other: Model | None, target: Format | None, options: Options
) -> CheckReport:
    """Judge `other` against `source`, or else `source` in `target` against itself in float32."""
    if other and _is_onnx(source) != _is_onnx(other):
        raise UsageError(
            f"{other.label}: only one of it and {source.label} is ONNX; name two alike"
        )
    tolerance, not_run = Tolerance.of(options), []
    if _is_onnx(source):
        from fpconv.checking.graphs import check_graphs

        checks = check_graphs(source, other, target, options)
    else:
        tested = models = find_models(source.path, source.label)
        if other:
            tested = find_models(other.path, other.label)
            tolerance = Tolerance.of(options, (model.quantised_bits for model in models + tested))
        checks = check_saved(models, tested, target, tolerance, options)
        not_run = list_files_not_run((other or source).sets, tested)
    labels = source.label, other.label if other else None
    report = CheckReport(*labels, target.name if target else None, tolerance, checks)
    report.files_not_run = not_run
    advise(report, options, is_saved=True)
    # A plain cast often comes first, and has taken the name that a repair would get.
    if report.command and source.name and Path(f"{source.name}-fp16").exists():
        report.command += f" -o {shell_words(f'{source.name}-fp16-rescaled')}"
    return report


def check_saved(
    models: list[SavedModel],
    tested: list[SavedModel],
    target: Format | None,
    tolerance: Tolerance,
    options: Options,
    *,
    is_cast: bool = False,
) -> list[ModelCheck]:
    """Judge each of `tested` against its counterpart in `models`. This imports torch."""
    names, tested_names = ([model.name for model in side] for side in (models, tested))
    if names != tested_names:
        holds = (some_of(filter(None, side), 6) or "one model" for side in (tested_names, names))
        raise UsageError(
            "{}: it holds {}, and the source {}; compare their models one by one".format(
                tested[0].label.removesuffix(f"/{tested[0].name}"), *holds
            )
        )
    Progress.of(options.progress).stage("importing torch")
    with needs_extra("check", f"{models[0].label}: running it"):
        from fpconv.checking.torch_models import Pair, check_pairs

    pairs = [Pair(a, b, target, is_cast) for a, b in zip(models, tested, strict=True)]
    return check_pairs(pairs, tolerance, options)


def list_files_not_run(sets: Iterable[WeightSet], models: list[SavedModel]) -> list[str]:
    """List graphs, and the weights that lie apart from every model."""
    folders = {PurePosixPath(model.name) for model in models}
    return [str(s.name) for s in sets if s.is_graph or s.name.parent not in folders]


def _is_onnx(model: Model) -> bool:
    return all(weights.is_graph for weights in model.sets)
