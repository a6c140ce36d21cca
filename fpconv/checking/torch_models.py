"""Checking torch models: those in folders, and modules in memory."""

import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fpconv.arrays.bridge import to_torch
from fpconv.checking.options import CheckOptions, Inputs
from fpconv.core.errors import InputError, UsageError, counted, did_you_mean, some_of
from fpconv.core.formats import Format
from fpconv.inference.findings import ModelCheck
from fpconv.inference.judge import Judge, Tolerance
from fpconv.inference.loading import (
    library_of,
    load,
    missing_weights,
    narrow_as_stored,
    quietly,
    unloaded_weights,
)
from fpconv.inference.samples.built_in import built_in_sample
from fpconv.inference.samples.sample import Sample
from fpconv.inference.saved import OwnCodeError, SavedModel
from fpconv.source.load import read_arrays as load_arrays
from fpconv.source.source import is_path, open_source


@dataclass(frozen=True)
class Pair:
    """With `target`, all of `tested` is cast to it. Without, it runs as its loader loads it.

    A cast's output keeps in float32 what both the cast and the loader do, unless it was rescaled.
    If it does not load, that is a verdict.
    """

    source: SavedModel
    tested: SavedModel
    target: Format | None
    is_cast: bool = False


def check_saved(pairs: list[Pair], options: CheckOptions) -> list[ModelCheck]:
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
                found = list(_check_pair(pair, options))
        except InputError as error:
            if len(pairs) == 1 or isinstance(error, OwnCodeError):
                raise
            cause = str(error).removeprefix(f"{pair.source.label}: ")
            found = [ModelCheck("", pair.source.class_name, problem=f"not checked: {cause}")]
        for check in found:
            check.name = pair.source.name
        checks += found
    return checks


def _check_pair(pair: Pair, options: CheckOptions) -> Iterator[ModelCheck]:
    source, tested, dtype = pair.source, pair.tested, _dtype(pair.target)

    def say(stage: str) -> None:
        options.say(f"{source.name}: {stage}" if source.name else stage)

    say("loading")
    wide = torch.float32 if dtype or pair.is_cast else None
    forced = None if pair.is_cast and not options.rescaled else dtype
    module = load(source, wide)
    made_up = missing_weights(module)
    if 2 * len(made_up) > len(module.state_dict()):
        raise InputError(
            f"{source.label}: its files lack most of {type(module).__name__}'s tensors, such as "
            f"{made_up[0]}; see that its config belongs to them"
        )
    samples = _samples(source, module, options)
    judges = [Judge(module, sample, source.label, wide, say) for sample in samples]
    for judge in judges:
        if read := some_of(filter(judge.reads, made_up)):
            judge.sample.warnings.append(f"its files lack {read}, which the loader made up")
        if unloaded := some_of(unloaded_weights(module), 2):
            judge.sample.warnings.append(
                f"unchecked, as {type(module).__name__} does not load them: {unloaded}"
            )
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
    tolerance, same = tolerance_of(options), tested is source
    checks = [judge.check(module, forced, tolerance, same_weights=same) for judge in judges]
    keeps_wide = getattr(module, "_keep_in_fp32_modules", None)
    del module
    for judge, check in zip(judges, checks, strict=True):
        if keeps_wide and not check.ok and dtype and not tested.quantisation:
            gc.collect()
            check.as_loaded = judge.check(load(tested, dtype), None, tolerance, same_weights=same)
        if tested.quantisation:  # scales are meant to be wide
            check.kept_wide = [n for n in check.kept_wide if "scale" not in n.rpartition(".")[2]]
        yield check


def _samples(source: SavedModel, module: nn.Module, options: CheckOptions) -> list[Sample]:
    """The user's, or else the first built-in one. A repair saw both, so it gets the second."""
    samples = [given_sample(inputs, module) for inputs in options.inputs]
    if options.prompts or not (samples or options.rescaled):
        samples.append(built_in_sample(source, module, 0, options.prompts))
    if options.rescaled:
        try:
            samples.append(built_in_sample(source, module, 1))
        except InputError:
            if not samples:
                raise
            samples[0].warnings.append("it was checked only on inputs that the repair saw")
    return samples


def _load_tested(saved: SavedModel, dtype: torch.dtype | None, made_up: list[str]) -> nn.Module:
    module = load(saved, dtype)
    if lost := [name for name in missing_weights(module) if name not in made_up]:
        raise InputError(
            f"{saved.label}: its loader finds no values for {counted(len(lost), 'tensor')} "
            f"({some_of(lost, 2)}); see that its config belongs to its weights"
        )
    return module


def check_modules(
    module: nn.Module, other: nn.Module | None, target: Format | None, options: CheckOptions
) -> list[ModelCheck]:
    label, dtype = type(module).__name__, _dtype(target)
    tested = module if other is None else other
    require_values(module)
    require_values(tested)
    wide = torch.float32 if dtype else None
    judges = (
        Judge(module, given_sample(x, module), label, wide, options.say) for x in options.inputs
    )
    tolerance = tolerance_of(options)
    return [judge.check(tested, dtype, tolerance, same_weights=other is None) for judge in judges]


def require_values(module: nn.Module) -> None:
    if any(p.is_meta or isinstance(p, nn.UninitializedParameter) for p in module.parameters()):
        raise InputError(
            f"{type(module).__name__}: some of its weights have no values yet; load them first"
        )


def _dtype(target: Format | None) -> torch.dtype | None:
    return getattr(torch, target.name) if target else None


def tolerance_of(options: CheckOptions) -> Tolerance:
    strict = options.tolerance is not None
    return Tolerance(options.allowed_error, strict, None if strict else options.default_kl)


def given_sample(inputs: Inputs, module: nn.Module) -> Sample:
    return read_sample(inputs, module) if is_path(inputs) else Sample.of(inputs)


def read_sample(path: str | os.PathLike[str], module: nn.Module) -> Sample:
    """Arrays by argument, where a.b is the entry b of the dict a; or arrays with no names."""
    label = os.fspath(path)
    with open_source(path) as source:
        arrays = load_arrays(source)
    if not arrays or any(array.dtype.kind in "OSUMm" for array in arrays.values()):
        raise InputError(f"{label}: it must hold arrays of numbers; save one for each argument")
    tensors = {name: to_torch(np.array(array)) for name, array in arrays.items()}
    if Path(path).suffix == ".npy" or all(name.startswith("arr_") for name in tensors):
        return Sample(label, tuple(tensors.values()))
    takes = signature(module.forward).parameters
    known = [name for name, p in takes.items() if p.kind is not Parameter.VAR_KEYWORD]
    named: dict[str, Any] = {}
    for name, tensor in tensors.items():
        argument, _, key = name.partition(".")
        # transformers' models take any keyword, and would pass over a misspelt one in silence.
        if argument not in known and any(
            takes[k].kind is not Parameter.VAR_POSITIONAL for k in known
        ):
            raise InputError(
                f"{label}: {type(module).__name__} has no argument {argument!r}"
                f"{did_you_mean(argument, known)}; it takes {some_of(known, 6)}"
            )
        named[argument] = named.get(argument, {}) | {key: tensor} if key else tensor
    if "use_cache" in takes:
        named.setdefault("use_cache", False)
    return Sample(label, kwargs=named)
