"""Checking torch models: those in folders, and modules in memory."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from fpconv.checking.findings import ModelCheck, Tolerance
from fpconv.checking.judge import Reference
from fpconv.core.errors import InputError, UsageError, counted, some_of
from fpconv.core.formats import Format
from fpconv.inference.saved import OwnCodeError, SavedModel
from fpconv.inference.torch.evaluator import torch_dtype
from fpconv.inference.torch.loading import (
    library_of,
    load,
    narrow_as_stored,
    quietly,
    require_values,
)
from fpconv.inference.torch.samples.built_in import built_in_sample
from fpconv.inference.torch.samples.sample import Sample, given_sample
from fpconv.options import Options
from fpconv.report.progress import Progress


@dataclass(frozen=True)
class Pair:
    """A saved model, and the one to judge against it, which may be itself.

    With `target`, all of `tested` is cast to it. Without, it runs as its loader loads it.
    A cast's output keeps in float32 what both the cast and the loader do, unless it was rescaled.
    If it does not load, that is a verdict.
    """

    source: SavedModel
    tested: SavedModel
    target: Format | None
    is_cast: bool = False


def check_pairs(pairs: list[Pair], tolerance: Tolerance, options: Options) -> list[ModelCheck]:
    if options.inputs and len(pairs) > 1:
        raise UsageError(
            f"{pairs[0].source.folder.parent}: each model of a pipeline takes other --inputs; "
            f"name one of them, such as {pairs[0].source.label}"
        )
    checks: list[ModelCheck] = []
    for pair in pairs:
        if checks:
            gc.collect()  # modules hold cycles, and the next model needs the room
        try:
            with quietly(library_of(pair.source)):
                found = list(_check_pair(pair, tolerance, options))
        except InputError as error:
            if len(pairs) == 1 or isinstance(error, OwnCodeError):
                raise
            cause = str(error).removeprefix(f"{pair.source.label}: ")
            found = [ModelCheck("", pair.source.class_name, problem=f"not checked: {cause}")]
        for check in found:
            check.name = pair.source.name
        checks += found
    return checks


def _check_pair(pair: Pair, tolerance: Tolerance, options: Options) -> Iterator[ModelCheck]:
    source, tested, dtype = pair.source, pair.tested, torch_dtype(pair.target)

    def say(stage: str) -> None:
        Progress.of(options.progress).stage(source.about(stage))

    say("loading")
    wide = torch.float32 if dtype or pair.is_cast else None
    forced = None if pair.is_cast and not options.rescale else dtype
    module, made_up, unloaded = load(source, wide)
    kind = type(module).__name__
    if 2 * len(made_up) > len(module.state_dict()):
        raise InputError(
            f"{source.label}: its files lack most of {kind}'s tensors, such as "
            f"{made_up[0]}; see that its config belongs to them"
        )
    samples = _choose_samples(source, module, options)
    references = [Reference(module, sample, source.label, wide, say) for sample in samples]
    for sample, reference in zip(samples, references, strict=True):
        if read := some_of(name for name in made_up if name not in reference.run.unused):
            sample.warnings.append(f"its files lack {read}, which the loader made up")
        if unloaded:
            names = some_of(unloaded, 2)
            sample.warnings.append(f"unchecked, as {kind} does not load them: {names}")
    if tested is not source:
        del module
        gc.collect()
        try:
            module = _load_tested(tested, torch.float32 if forced else dtype, made_up)
        except InputError as error:
            if not pair.is_cast:
                raise
            cause = str(error).removeprefix(f"{tested.label}: ").rpartition("; ")[0]
            yield ModelCheck("", source.class_name, problem=cause)
            return
        if dtype and not forced:
            narrow_as_stored(module, dtype)
    same = tested is source
    checks = [each.judge(module, forced, tolerance, same_weights=same) for each in references]
    keeps_wide = getattr(module, "_keep_in_fp32_modules", None)
    del module
    for reference, check in zip(references, checks, strict=True):
        if keeps_wide and not check.ok and dtype and not tested.quantisation:
            gc.collect()
            module = load(tested, dtype).module
            check.as_loaded = reference.judge(module, None, tolerance, same_weights=same)
        if tested.quantisation:  # scales are meant to be wide
            check.kept_wide = [n for n in check.kept_wide if "scale" not in n.rpartition(".")[2]]
        yield check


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


def _load_tested(saved: SavedModel, dtype: torch.dtype | None, made_up: list[str]) -> nn.Module:
    module, missing, _ = load(saved, dtype)
    if lost := [name for name in missing if name not in made_up]:
        raise InputError(
            f"{saved.label}: its loader finds no values for {counted(len(lost), 'tensor')} "
            f"({some_of(lost, 2)}); see that its config belongs to its weights"
        )
    return module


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
    references = (Reference(module, sample, label, wide, say) for sample in samples)
    return [each.judge(tested, dtype, tolerance, same_weights=other is None) for each in references]
