"""Casting arrays and tensors in memory, under the rules and gates of a file's cast."""

import warnings
from collections import defaultdict
from typing import Any

from fpconv.arrays.casting import as_arrays, cast_array
from fpconv.arrays.trees import identity, map_tree
from fpconv.casting.plan import Planner, Step, unmatched
from fpconv.casting.report import Report
from fpconv.casting.shard import jobs_for, report_of
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.core.errors import UsageError, some_of
from fpconv.core.formats import Format
from fpconv.core.gates import keep_reason
from fpconv.core.stats import Stats
from fpconv.options import Options
from fpconv.source.loaders import Loader
from fpconv.source.memory import LABEL, PATH, described
from fpconv.stream.report import TensorReport
from fpconv.stream.runner import Runner


def cast_in_memory(data: Any, out: Any, options: Options) -> tuple[Any, Stats]:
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
    tensors = [tensor for names in tied.values() for tensor in names]
    report.warnings += unmatched("rule", (pattern for pattern, _ in options.rules), tensors)
    report.warnings += unmatched("keep", options.keep, tensors)
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=4)
    report.enforce(options.fail_on)
    return map_tree(data, lambda leaf, name: results[identity(leaf)]), report.totals


def _cast_leaf(leaf: Any, names: list[Tensor], options: Options) -> tuple[Any, TensorReport]:
    """Tied tensors stay tied, so a pattern that matches one of their names decides for all."""
    planner, tensor = Planner(options, {}), names[0]
    decisions = {planner.decide(name, Loader()) for name in names}
    asked = decisions - {options.target} or decisions
    if (
        len({d for d in asked if isinstance(d, Format)}) + any(isinstance(d, str) for d in asked)
        > 1
    ):
        raise UsageError(
            f"{some_of(t.name for t in names)} are one tensor, and cannot have two formats; "
            "give all of its names one rule"
        )
    decision = min(asked, key=str)
    if isinstance(decision, Format):
        speed: dict[str, Any] = {"backend": options.backend, "threads": options.threads}
        result, stats = cast_array(
            leaf, decision, options.rounding, name=tensor.name, seed=options.seed, **speed
        )
        if not (reason := str(keep_reason(options.keep_on, stats) or "")):
            return result, TensorReport(
                tensor.name, tensor.shape, tensor.type_name, decision.name, None, stats
            )
        decision = reason
    step = Step(tensor, Checkpoint(PATH, "memory", [tensor]), None, tensor.dtype, decision)
    (found,) = Runner(options.backend, options.threads).run(
        jobs_for([step], options.rounding, None)
    )
    return leaf, report_of(step, found.stats)
