"""Trace one module, solve for its shifts, and try them."""

from math import isfinite

import torch
from torch import nn

from fpconv.checking.options import CheckOptions
from fpconv.checking.report import cause_of
from fpconv.checking.torch_models import given_sample, require_values, tolerance_of
from fpconv.core.errors import Error, InputError, counted, first_line, some_of
from fpconv.core.formats import Format
from fpconv.inference.judge import Judge
from fpconv.inference.samples.sample import Sample
from fpconv.rescaling.trace.search import Repair, Trace
from fpconv.shifts.report import Rescaled
from fpconv.shifts.solve import uneven_norms


def rescale_in_place(module: nn.Module, target: Format, options: CheckOptions) -> Rescaled:
    label = type(module).__name__
    require_values(module)
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    judges = [Judge(module, sample, label) for sample in samples]
    trace = traced(module, samples, label)
    repair = trace.repair(target, may_edit=lambda epsilon: True)
    result = described("", samples, trace, repair, target)
    try_out(result, trace, repair, judges, target, options)
    if not result.problem:
        trace.apply(repair)
    return result


def traced(module: nn.Module, samples: list[Sample], label: str) -> Trace:
    try:
        return Trace(module, samples)
    except (Error, MemoryError):
        raise
    except Exception as error:  # a model raises whatever its code does
        raise InputError(
            f"{label}: it does not run in 16 bits on {samples[0].description} "
            f"({first_line(error)}); see what `fpconv check` says of it"
        ) from error


def described(
    name: str, samples: list[Sample], trace: Trace, repair: Repair, target: Format
) -> Rescaled:
    result = Rescaled(name, [sample.description for sample in samples], repair.shifts)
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


def try_out(
    result: Rescaled,
    trace: Trace,
    repair: Repair,
    judges: list[Judge],
    target: Format,
    options: CheckOptions,
) -> None:
    """Run the shifted module against the original's outputs, and note how it did in `result`."""
    tolerance = tolerance_of(options)

    def worst_in(dtype: torch.dtype) -> tuple[float | None, str | None]:
        checks = [j.check(trace.module, dtype, tolerance, same_weights=False) for j in judges]
        errors = [output.found.error for check in checks for output in check.outputs]
        error = max(errors) if errors and isfinite(max(errors)) else None
        return error, next((cause_of(check) for check in checks if not check.ok), None)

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
