"""The shifts of the models in a folder, by the names that their tensors have there."""

import gc
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from fpconv.checking.options import CheckOptions
from fpconv.checking.torch_models import given_sample
from fpconv.core.errors import InputError, UsageError, counted, some_of
from fpconv.core.formats import Format
from fpconv.inference.judge import Judge
from fpconv.inference.loading import load
from fpconv.inference.samples.built_in import built_in_sample
from fpconv.inference.samples.sample import Sample
from fpconv.inference.saved import SavedModel
from fpconv.rescaling.repair import described, traced, try_out
from fpconv.rescaling.trace.epsilons import Epsilon
from fpconv.rescaling.trace.stored import StoredNames
from fpconv.shifts.report import Rescaled
from fpconv.source.model import Model


def shifts_of_saved(
    model: Model, saved: list[SavedModel], target: Format, options: CheckOptions
) -> list[Rescaled]:
    if options.inputs and len(saved) > 1:
        raise UsageError(
            f"{model.path}: each model of a pipeline takes other --inputs; "
            f"rescale them one by one, such as {saved[0].label}"
        )
    results = []
    for one in saved:
        results.append(_shifts_of(model, one, target, options))
        gc.collect()  # modules hold cycles, and the next model needs the room
    return results


def _shifts_of(model: Model, saved: SavedModel, target: Format, options: CheckOptions) -> Rescaled:
    def say(stage: str) -> None:
        options.say(f"{saved.name}: {stage}" if saved.name else stage)

    say("loading")
    module = load(saved)
    samples = _samples(saved, module, options)
    tensors = [
        t for shard in model.shards if shard.path.parent == saved.folder for t in shard.tensors
    ]
    names = StoredNames(module, {tensor.local_name: tensor.shape for tensor in tensors})
    say("tracing")
    trace = traced(module, samples, saved.label)
    say("finding shifts")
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
    result = described(saved.name, samples, trace, repair, target)
    if repair.is_in_doubt(target):
        say("trying the shifts")
        judges = [Judge(module, sample, saved.label) for sample in samples]
        try_out(result, trace, repair, judges, target, options)

    result.shifts = {t.name: shifts[t.local_name] for t in tensors if t.local_name in shifts}
    full = {tensor.local_name: tensor.name for tensor in reversed(tensors)}
    loaded = {source for sources in names.sources.values() for source in sources}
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


def _samples(saved: SavedModel, module: nn.Module, options: CheckOptions) -> list[Sample]:
    """The user's, and a built-in one too, as a few words may reach no high peak."""
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    if options.prompts and saved.library == "transformers":
        samples.append(built_in_sample(saved, module, 0, options.prompts))
    with suppress(*[InputError] * bool(samples)):
        samples.append(built_in_sample(saved, module, 0))
    return samples


def _is_in(config: Any, epsilon: Epsilon) -> bool:
    """An older config may lack the section that the loaded one has."""
    for section in epsilon.key[:-1]:
        config = config.get(section) if isinstance(config, dict) else None
    return isinstance(config, dict)
