"""From what the user named to a report."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fpconv.checking.advice import advise
from fpconv.checking.options import CheckOptions
from fpconv.checking.report import CheckReport
from fpconv.core.errors import Error, InputError, UsageError, needs_extra, some_of
from fpconv.core.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from fpconv.inference.findings import ModelCheck
from fpconv.inference.saved import PYTHON_CALL, SavedModel, find_models
from fpconv.source.model import Model, WeightSet
from fpconv.storage.jsonfile import CONFIG

RUNNABLE = (FLOAT16, BFLOAT16, FLOAT32)
# The error and the KL divergence. Weights that lost their scales give an error over 0.7.
_LIMITS_8_BITS, _LIMITS_4_BITS = (0.15, 0.15), (0.55, 1.0)


def can_check(source: Path) -> bool:
    """Whether this is a folder that transformers or diffusers would load. It reads only JSON."""
    try:
        models = runnable_models(source, str(source))
    except (Error, OSError):
        return False
    return not any("auto_map" in model.config for model in models)


def runnable_models(path: Path, label: str) -> list[SavedModel]:
    """Raises InputError, with the way out, for a source that cannot be run."""
    if not path.is_dir():
        beside = (path.parent / CONFIG).is_file()
        way_out = f"name its folder, {os.path.dirname(label) or '.'}" if beside else PYTHON_CALL  # noqa: PTH120
        raise InputError(f"{label}: weights alone do not say how a model is run; {way_out}")
    if (path / ".metadata").is_file():
        raise InputError(
            f"{label}: no loader runs a distributed checkpoint; cast it to "
            f"FOLDER/model.safetensors, put its {CONFIG} beside that, and check FOLDER"
        )
    return find_models(path, label)


def check_sources(
    source: Model, other: Model | None, target: Format | None, options: CheckOptions
) -> CheckReport:
    if other and _is_onnx(source) != _is_onnx(other):
        raise UsageError(
            f"{other.label}: only one of it and {source.label} is ONNX; name two alike"
        )
    not_run = []
    if _is_onnx(source):
        from fpconv.checking.graphs import check_graphs

        checks = check_graphs(source, other, target, options)
    else:
        tested = models = runnable_models(source.path, source.label)
        if other:
            tested = runnable_models(other.path, other.label)
            options = _allowing_for_scales(options, models + tested)
        checks = _check_saved(models, tested, target, options)
        not_run = files_not_run((other or source).sets, tested)
    report = _report(source.label, other.label if other else None, target, options, checks)
    report.files_not_run = not_run
    # A plain cast often comes first, and has taken the name that a repair would get.
    if report.command and source.name and Path(f"{source.name}-fp16").exists():
        report.command += f" -o {shlex.quote(f'{source.name}-fp16-rescaled')}"
    return report


def files_not_run(sets: Iterable[WeightSet], models: list[SavedModel]) -> list[str]:
    """Graphs, and weights that lie apart from every model, as a sentence embedder's last layer."""
    folders = {PurePosixPath(model.name) for model in models}
    return [str(s.name) for s in sets if s.is_graph or s.name.parent not in folders]


def _is_onnx(model: Model) -> bool:
    return all(weights.is_graph for weights in model.sets)


def check_output(
    source: Path, staged: Path, target: Format, options: CheckOptions, labels: tuple[str, str]
) -> CheckReport:
    """Judge a cast's output against its source in float32. `labels` name the two for the user.

    The output runs as its loader loads it in `target`, but for what the loader would widen again.
    """
    models, tested = runnable_models(source, labels[0]), runnable_models(staged, labels[1])
    options = _allowing_for_scales(options, tested)  # what the source lost is in the reference too
    computes_in = target if target in RUNNABLE and not any(m.quantisation for m in tested) else None
    checks = _check_saved(models, tested, computes_in, options, cast=True)
    return _report(*labels, target, options, checks)


def check_module(
    module: Any, other: Any, target: Format | None, options: CheckOptions
) -> CheckReport:
    """`module` is an nn.Module, and `other` another or None."""
    from fpconv.checking.torch_models import check_modules

    checks = check_modules(module, other, target, options)
    other_name = None if other is None else type(other).__name__
    return _report(type(module).__name__, other_name, target, options, checks, is_saved=False)


def _allowing_for_scales(options: CheckOptions, models: list[SavedModel]) -> CheckOptions:
    """Scaled weights are meant to lose something, so by default only a broken model fails."""
    bits = min(filter(None, (model.quantised_bits for model in models)), default=None)
    if bits is None:
        return options
    error, kl = _LIMITS_8_BITS if bits >= 8 else _LIMITS_4_BITS
    return replace(options, default_tolerance=error, default_kl=kl)


def _check_saved(
    models: list[SavedModel],
    tested: list[SavedModel],
    target: Format | None,
    options: CheckOptions,
    *,
    cast: bool = False,
) -> list[ModelCheck]:
    names, tested_names = ([model.name for model in side] for side in (models, tested))
    if names != tested_names:
        holds = (some_of(filter(None, side), 6) or "one model" for side in (tested_names, names))
        raise UsageError(
            "{}: it holds {}, and the source {}; compare their models one by one".format(
                tested[0].label.removesuffix(f"/{tested[0].name}"), *holds
            )
        )
    options.say("importing torch")
    with needs_extra("check", f"{models[0].label}: running it"):
        from fpconv.checking.torch_models import Pair, check_saved

    pairs = [Pair(a, b, target, cast) for a, b in zip(models, tested, strict=True)]
    return check_saved(pairs, options)


def _report(
    source: str,
    other: str | None,
    target: Format | None,
    options: CheckOptions,
    checks: list[ModelCheck],
    *,
    is_saved: bool = True,
) -> CheckReport:
    given = options.tolerance is not None
    name = target.name if target else None
    report = CheckReport(source, other, name, options.allowed_error, given, checks)
    advise(report, options, is_saved=is_saved)
    return report
