"""Rescaling one model, in memory or saved: trace it, solve for its shifts, and try them."""

import gc
from contextlib import suppress
from functools import partial
from math import isfinite
from typing import Any

import torch
from torch import nn

from fpconv.checking.findings import Tolerance
from fpconv.checking.judge import Reference
from fpconv.core.errors import Error, InputError, counted, first_line, some_of
from fpconv.core.formats import Format
from fpconv.inference.saved import SavedModel
from fpconv.inference.torch.loading import load, require_values
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.sample import Sample, given_sample
from fpconv.options import Options
from fpconv.report.progress import Progress
from fpconv.rescaling.report import RescaledModel
from fpconv.rescaling.trace.epsilons import Epsilon
from fpconv.rescaling.trace.search import Repair, Trace
from fpconv.rescaling.trace.stored import StoredNames
from fpconv.shifts.solve import uneven_norms
from fpconv.source.model import Model


def rescale_in_place(module: nn.Module, options: Options) -> RescaledModel:
    """Shift a module's weights, unless it would fail all the same."""
    label, target = type(module).__name__, options.target
    require_values(module)
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    references = [Reference(module, sample, label) for sample in samples]
    trace = _trace(module, samples, label)
    repair = trace.repair(target, may_edit=lambda epsilon: True)
    result = _describe("", samples, trace, repair, target)
    _try_shifts(result, trace, repair, references, options)
    if not result.problem:
        trace.apply(repair)
    return result


def rescale_saved(source: Model, saved: SavedModel, options: Options) -> RescaledModel:
    """Find the shifts of one model of a folder, by the names that its tensors have there."""
    if saved.name:
        gc.collect()  # the pipeline's last model holds cycles, and this one needs the room
    progress = Progress.of(options.progress)
    progress.stage(saved.about("loading"))
    module, target = load(saved).module, options.target
    samples = _choose_samples(saved, module, options)
    tensors = [t for shard in source.shards if shard.folder == saved.folder for t in shard.tensors]
    names = StoredNames(module, {tensor.local_name: tensor.shape for tensor in tensors})
    progress.stage(saved.about("tracing"))
    trace = _trace(module, samples, saved.label)
    progress.stage(saved.about("finding shifts"))
    while True:
        repair = trace.repair(target, partial(_is_in, saved.config))
        shifts, unstored = names.shifts(repair.shifts)
        if not unstored:
            break
        trace.weights.fixed |= {trace.weights.first_names[name] for name in unstored}
    if repair.shifts and not saved.class_name:  # a tied head would go unseen, and come out wrong
        raise InputError(
            f"{saved.label}: its config names no class, so its head cannot be traced; "
            'name the class that you load it with, under "architectures"'
        )
    repair.unused = [name for name in repair.unused if names.sources.get(name)]
    result = _describe(saved.name, samples, trace, repair, target)
    if repair.is_in_doubt(target):
        progress.stage(saved.about("trying the shifts"))
        references = [Reference(module, sample, saved.label) for sample in samples]
        _try_shifts(result, trace, repair, references, options)

    result.shifts = {t.name: shifts[t.local_name] for t in tensors if t.local_name in shifts}
    full = {tensor.local_name: tensor.name for tensor in reversed(tensors)}
    loaded = {name for stored in names.sources.values() for name in stored}
    # Old files also hold masks and tables, which no loader reads.
    passed_over = [name for name in full if name not in loaded and "weight" in name]
    if result.shifts and passed_over:
        result.warnings.append(
            f"{type(module).__name__} does not load {counted(len(passed_over), 'tensor')} "
            f"({some_of(passed_over, 2)}), so they were not shifted, and may no longer fit the "
            "rest; run the output only as that class"
        )
    result.stuck = [
        value._replace(
            weights=tuple(full[s] for w in value.weights for s in names.sources.get(w, ()))
        )
        for value in result.stuck
    ]
    return result


def _choose_samples(saved: SavedModel, module: nn.Module, options: Options) -> list[Sample]:
    """Take the user's, and a built-in one too, as a few words may reach no high peak."""
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    if options.prompts and saved.library == "transformers":
        samples.append(built_in_sample(saved, module, 0, options.prompts))
    with suppress(*[InputError] * bool(samples)):
        samples.append(built_in_sample(saved, module, 0))
    return samples


def _is_in(config: Any, epsilon: Epsilon) -> bool:
    """Say whether a config has an epsilon's section, which an older one may lack."""
    for section in epsilon.key[:-1]:
        config = config.get(section) if isinstance(config, dict) else None
    return isinstance(config, dict)


def _trace(module: nn.Module, samples: list[Sample], label: str) -> Trace:
    try:
        return Trace(module, samples)
    except (Error, MemoryError):
        raise
    except Exception as error:  # a model raises whatever its code does
        raise InputError(
            f"{label}: it does not run in 16 bits on {samples[0].description} "
            f"({first_line(error)}); see what `fpconv check` says of it"
        ) from error


def _describe(
    name: str, samples: list[Sample], trace: Trace, repair: Repair, target: Format
) -> RescaledModel:
    result = RescaledModel(name, [sample.description for sample in samples], repair.shifts)
    if activations := repair.constraints.activations:
        largest = max(activations, key=lambda value: value.peak)
        result.peak, result.peak_site = largest.peak, largest.site
        result.shifted_peak = max(map(repair.solution.peak, activations))
    result.cost, result.stuck = trace.cost(repair, target), repair.solution.stuck
    result.epsilons = {old.key: (old.value, new) for old, new in repair.epsilons.items()}
    if repair.shifts and repair.unused:
        result.warnings.append(
            f"the sample never reached {counted(len(repair.unused), 'tensor')} "
            f"({some_of(repair.unused, 2)}), so what they feed may be on another scale now; "
            "give inputs that use them"
        )
    return result


def _try_shifts(
    result: RescaledModel,
    trace: Trace,
    repair: Repair,
    references: list[Reference],
    options: Options,
) -> None:
    """Run the shifted module against the original's outputs, and note how it did in `result`."""
    tolerance, target = Tolerance.of(options), options.target

    def worst_in(dtype: torch.dtype) -> tuple[float | None, str | None]:
        checks = [r.judge(trace.module, dtype, tolerance, same_weights=False) for r in references]
        errors = [output.found.error for check in checks for output in check.outputs]
        error = max(errors) if errors and isfinite(max(errors)) else None
        return error, next((check.cause for check in checks if not check.ok), None)

    with trace.trying(repair):
        result.error, result.problem = worst_in(getattr(torch, target.name))
        if repair.shifts:
            result.drift, _ = worst_in(torch.float32)
    uneven = uneven_norms(repair.constraints, repair.solution, target)
    if uneven and result.drift is not None:
        worst = max(uneven, key=repair.solution.change).site
        result.warnings.append(
            f"the epsilon of {counted(len({norm.site for norm in uneven}), 'norm')} does not scale "
            f"(most of all {worst}), so the outputs move by {result.drift:.1e} even in float32"
        )
    if result.stuck and not result.problem:
        result.warnings.append(
            f"{result.stuck[0].site} still overflows, which did no harm on the sample"
        )
