"""Casting arrays and tensors in memory, under the rules and gates of a file's cast."""

import warnings
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fpconv.arrays.casting import as_arrays, cast_array
from fpconv.arrays.dtypes import numpy_dtype
from fpconv.arrays.trees import identity, is_array, map_tree
from fpconv.casting.passes.select import Selector
from fpconv.casting.plan import Convert, Keep, Step
from fpconv.casting.report import Report
from fpconv.casting.write import scan_kept
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.containers.registry import MEMORY
from fpconv.core.errors import UsageError, some_of
from fpconv.core.gates import enforce, keep_reason
from fpconv.core.globs import unmatched
from fpconv.core.schemes import Scheme
from fpconv.core.stats import Stats
from fpconv.kernels.conversion import Words
from fpconv.options import Options
from fpconv.source.loaders import Loader
from fpconv.source.memory import LABEL, PATH, ScaledArray, described
from fpconv.source.model import WeightSet
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Job, Runner


def cast_in_memory(data: Any, out: Any, options: Options) -> tuple[Any, Stats]:
    """Cast each array in `data`, and return the same structure with the total cost."""
    if out is not None:
        raise UsageError(
            "out could be left half done by a rule, a gate or a scheme; leave out one or the other"
        )
    leaves: dict[object, Any] = {}
    tied: dict[object, list[Tensor]] = defaultdict(list)

    def gather(leaf: Any, name: str) -> Any:
        leaves.setdefault(identity(leaf), leaf)
        tied[identity(leaf)].append(described(name or "array", leaf))
        return leaf

    data = map_tree(as_arrays(data), gather)  # a copy, as a mapping may make its values on demand
    report, results = Report(LABEL, None, options.to.name), {}
    for key, names in tied.items():
        results[key], outcome = _cast_leaf(leaves[key], names, options, is_array(data))
        report.tensors.append(outcome)
    tensors = [tensor.names for names in tied.values() for tensor in names]
    report.warnings += unmatched("rule", (pattern for pattern, _ in options.rules), tensors)
    report.warnings += unmatched("keep", options.keep, tensors)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=4)
    report.gates = list(map(report.judge, options.fail_on))
    enforce(report.gates, report, LABEL, writes=True)
    return map_tree(data, lambda leaf, name: results[identity(leaf)]), report.totals


def _cast_leaf(
    leaf: Any, names: list[Tensor], options: Options, alone: bool
) -> tuple[Any, TensorReport]:
    """Cast or keep one array. If it has several names, a pattern for one decides for all."""
    selector, tensor = Selector(options), names[0]
    wish = next(filter(None, map(selector.asked, names)), options.to)
    if isinstance(wish, Scheme) and tensor.dtype.format and (len(tensor.shape) > 1 or alone):
        scaled, stats = _scale_leaf(tensor, wish, options)
        if not (reason := keep_reason(options.keep_on, stats)):
            types = tensor.type_name, wish.name
            return scaled, TensorReport(tensor.name, tensor.shape, *types, None, stats)
        return leaf, _scan_leaf(tensor, Keep(reason), options)
    actions = [selector.choose(name, Loader()) for name in names]
    asked = [a for a in actions if isinstance(a, Keep) or a.target != options.target] or actions
    if len({action.target if isinstance(action, Convert) else None for action in asked}) > 1:
        raise UsageError(
            f"{some_of(t.name for t in names)} are one tensor, and cannot have two formats; "
            "give all of its names one rule"
        )
    action = asked[0]
    if isinstance(action, Convert):
        speed: dict[str, Any] = {"backend": options.backend, "threads": options.threads}
        result, stats = cast_array(
            leaf, action.target, options.rounding, name=tensor.name, seed=options.seed or 0, **speed
        )
        if not (reason := keep_reason(options.keep_on, stats)):
            types = tensor.type_name, action.target.name
            return result, TensorReport(tensor.name, tensor.shape, *types, None, stats)
        action = Keep(reason)
    return leaf, _scan_leaf(tensor, action, options)


def _scan_leaf(tensor: Tensor, action: Keep, options: Options) -> TensorReport:
    shard = Checkpoint(PATH, MEMORY, [tensor])
    step = Step(tensor, shard, WeightSet(PurePosixPath(), [shard]), action)
    return scan_kept([step], shard, Runner(options.backend, options.threads))[0]


def _scale_leaf(tensor: Tensor, scheme: Scheme, options: Options) -> tuple[ScaledArray, Stats]:
    """Round one matrix to a scheme, into the parts that a file would hold for it."""
    from fpconv.quant.plan import Component, ScaledPlan
    from fpconv.quant.runtimes import FOR_ARRAYS

    own = replace(options, to=scheme, rules=(), runtime=FOR_ARRAYS)
    scaling = ScaledPlan(tensor.name, {PATH: Component([tensor], {})}, own, lambda tensor: None)
    encoder = scaling.encoder(tensor)
    assert encoder, "a plan with nothing to scale is refused"
    parts = {
        part.name.rpartition(".")[2]: np.empty(
            part.shape, numpy_dtype(part.dtype.format) if part.dtype.format else part.dtype.name
        )
        for part in encoder.parts(tensor)
    }

    def write(array: Any, start: int, words: Words) -> None:
        array.reshape(-1).view(words.dtype)[start : start + words.size] = words

    encode = partial(encoder.encode, writes=[partial(write, array) for array in parts.values()])
    job = Job(tensor, (), encode=encode, granule=encoder.granule)
    (measured,) = Runner(options.backend, options.threads).run([job], in_order=False)
    return ScaledArray(scheme.name, tensor.shape, parts), measured.stats[-1]
