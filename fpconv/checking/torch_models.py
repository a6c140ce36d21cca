"""Checking torch models: those in folders, and modules in memory."""

import gc
from collections.abc import Iterator

import torch
from torch import nn

from fpconv.checking.comparison import Comparison
from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.checking.judge import Reference, warn_of_unchecked
from fpconv.checking.language import check_language_model
from fpconv.checking.plain_load import try_plain_load
from fpconv.core.errors import InputError, UsageError
from fpconv.core.formats import Format
from fpconv.inference.saved import OwnCodeError, SavedModel
from fpconv.inference.torch.evaluator import torch_dtype
from fpconv.inference.torch.layerwise import NotLayerwiseError
from fpconv.inference.torch.loading import (
    Loaded,
    library_of,
    load,
    narrow_as_stored,
    quietly,
    require_loaded,
    require_values,
)
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.sample import Sample, given_sample
from fpconv.options import Options
from fpconv.report.progress import Progress


def check_comparisons(comparisons: list[Comparison]) -> list[list[ModelCheck]]:
    """Judge each model of a folder. Return each candidate's checks, of all its models."""
    first, *others = comparisons
    if first.options.inputs and others:
        raise UsageError(
            f"{first.source.folder.parent}: each model of a pipeline takes other --inputs; "
            f"name one of them, such as {first.source.label}"
        )
    checks: list[list[ModelCheck]] = [[] for _ in first.candidates]
    for comparison in comparisons:
        source = comparison.source
        if comparison is not first:
            gc.collect()  # modules hold cycles, and the next model needs the room
        try:
            with quietly(library_of(source), bars=False):
                found = _check_model(comparison)
        except InputError as error:
            if not others or isinstance(error, OwnCodeError):
                raise
            cause = f"not checked: {str(error).removeprefix(f'{source.label}: ')}"
            found = [[ModelCheck("", source.class_name, problem=cause)] for _ in checks]
        for own, new in zip(checks, found, strict=True):
            for check in new:
                check.name = source.name
            own += new
    return checks


def _check_model(comparison: Comparison) -> list[list[ModelCheck]]:
    try:
        if comparison.source.name:  # a pipeline takes a text encoder's states, not its logits
            raise NotLayerwiseError(f"{comparison.source.label}: it is part of a pipeline")
        return check_language_model(comparison)
    except NotLayerwiseError as error:
        if comparison.options.text:
            raise UsageError(f"{error}, so --text has no use; give --prompt or --inputs") from error
    return list(_check_whole(comparison))


def _check_whole(comparison: Comparison) -> Iterator[list[ModelCheck]]:
    """Load the source and then each candidate, one at a time, and compare all their outputs."""
    source = comparison.source
    comparison.say("loading")
    wide = torch.float32 if comparison.target or comparison.is_cast else None
    loaded = load(source, wide)
    require_loaded(source, loaded)
    samples = _choose_samples(source, loaded.module, comparison.options)
    references = [Reference(loaded.module, s, source.label, wide, comparison.say) for s in samples]
    samples[0].warnings += warn_of_unchecked(loaded, [reference.run for reference in references])
    if comparison.candidates[0] is source:
        yield _judge_whole(comparison, source, loaded, references)
        return
    made_up = loaded.missing
    for candidate in comparison.candidates:
        del loaded
        gc.collect()
        try:
            loaded = load(candidate, torch_dtype(comparison.loaded_in))
            require_loaded(candidate, loaded, made_up)
        except InputError as error:
            yield [comparison.judge_unloadable(candidate, error)]
            return
        yield _judge_whole(comparison, candidate, loaded, references)


def _judge_whole(
    comparison: Comparison, candidate: SavedModel, loaded: Loaded, references: list[Reference]
) -> list[ModelCheck]:
    module, dtype, forced = loaded.module, *map(torch_dtype, (comparison.target, comparison.forced))
    if dtype and not forced:
        narrow_as_stored(module, dtype)
    tolerance, same = comparison.tolerance(candidate), candidate is comparison.source
    checks = [each.judge(module, forced, tolerance, same_weights=same) for each in references]
    keeps_wide = getattr(module, "_keep_in_fp32_modules", None)
    for reference, check in zip(references, checks, strict=True):
        if candidate.quantisation:  # scales are meant to be wide
            check.kept_wide = [n for n in check.kept_wide if "scale" not in n.rpartition(".")[2]]
        elif keeps_wide and dtype and not check.ok:
            as_loaded = load(candidate, dtype).module
            check.as_loaded = reference.judge(as_loaded, None, tolerance, same_weights=same)
    # Other libraries' models have just been loaded by their one way, and called by their one call.
    is_new = comparison.is_cast or (candidate.quantisation and not same)
    if is_new and checks[0].ok and candidate.library == "transformers":
        size = sum(value.nbytes for value in module.parameters())
        checks[0].plain_load = try_plain_load(comparison, candidate, size, references[0].sample)
    return checks


def _choose_samples(source: SavedModel, module: nn.Module, options: Options) -> list[Sample]:
    """Take the user's, or else the first built-in one. A repair saw both, so it gets the second."""
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    if options.prompts or not (samples or options.rescale):
        samples.append(built_in_sample(source, module, 0, options.prompts))
    if options.rescale:
        try:
            samples.append(built_in_sample(source, module, 1))
        except InputError:
            if not samples:
                raise
            samples[0].warnings.append("it was checked only on inputs that the repair saw")
    return samples


def check_modules(
    module: nn.Module, other: nn.Module | None, target: Format | None, options: Options
) -> list[ModelCheck]:
    label, dtype, tolerance = type(module).__name__, torch_dtype(target), Tolerance.of(options)
    tested = module if other is None else other
    require_values(module)
    require_values(tested)
    wide = torch.float32 if dtype else None
    samples = (given_sample(inputs, module) for inputs in options.inputs)
    say = Progress.of(options.progress).stage
    references = [Reference(module, sample, label, wide, say) for sample in samples]
    runs = [reference.run for reference in references]
    references[0].sample.warnings += warn_of_unchecked(Loaded(module, [], []), runs)
    return [each.judge(tested, dtype, tolerance, same_weights=other is None) for each in references]
