"""Casting arrays and tensors in memory, under the rules and gates of a file's cast."""

import warnings
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from fpconv.arrays.casting import as_arrays, cast_array
from fpconv.arrays.trees import identity, map_tree
from fpconv.casting.passes.select import Selector
from fpconv.casting.plan import Convert, Keep, Step
from fpconv.casting.report import Report
from fpconv.casting.write import scan_kept
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.containers.registry import MEMORY
from fpconv.core.errors import UsageError, some_of
from fpconv.core.gates import enforce, keep_reason
from fpconv.core.globs import unmatched
from fpconv.core.stats import Stats
from fpconv.options import Options
from fpconv.source.loaders import Loader
from fpconv.source.memory import LABEL, PATH, described
from fpconv.source.model import WeightSet
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Runner


def cast_in_memory(data: Any, out: Any, options: Options) -> tuple[Any, Stats]:
    """Cast each array in `data`, and return the same structure with the total cost."""
    if options.schemes:
        raise UsageError(
            f"{options.schemes[0]} is for a checkpoint's weights, not for arrays in memory; "
            "cast a safetensors or PyTorch file or folder"
        )
    if out is not None:
        raise UsageError(
            "out could be left half done by a rule or a gate; leave out one or the other"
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
        results[key], outcome = _cast_leaf(leaves[key], names, options)
        report.tensors.append(outcome)
    tensors = [tensor.names for names in tied.values() for tensor in names]
    report.warnings += unmatched("rule", (pattern for pattern, _ in options.rules), tensors)
    report.warnings += unmatched("keep", options.keep, tensors)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=4)
    report.gates = list(map(report.judge, options.fail_on))
    enforce(report.gates, report, LABEL, writes=True)
    return map_tree(data, lambda leaf, name: results[identity(leaf)]), report.totals


def _cast_leaf(leaf: Any, names: list[Tensor], options: Options) -> tuple[Any, TensorReport]:
    """Cast or keep one array. If it has several names, a pattern for one decides for all."""
    selector, tensor = Selector(options), names[0]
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
    shard = Checkpoint(PATH, MEMORY, [tensor])
    step = Step(tensor, shard, WeightSet(PurePosixPath(), [shard]), action)
    return leaf, scan_kept([step], shard, Runner(options.backend, options.threads))[0]
