"""`fpconv.diff`: opening two sources, and putting their report together."""

import filecmp
from dataclasses import replace
from typing import Any

from fpconv.compare.pairing import match_runtime_names, name_sides, read_matching_trees
from fpconv.compare.report import DiffReport, TensorDiff
from fpconv.compare.values import find_mismatch, measure_differences
from fpconv.containers.base import Tensor
from fpconv.options import Options, Use, takes
from fpconv.shifts.tensors import read_records, shifts_between
from fpconv.source.labels import idle_drops
from fpconv.source.model import Model
from fpconv.source.source import Source, open_source, read_options


@takes(Use.DIFF)
def diff(a: Source, b: Source, **flags: Any) -> DiffReport:
    """Compare the values of two sources. Errors are relative to `a`.

    Args:
        a, b: Each is a path or an address, or an array, a tensor, a torch module or a state dict.
        tolerance: The relative error that each tensor may have.
        The other keywords are the flags of `fpconv diff`.

    Raises:
        UsageError, InputError, MissingExtraError: As `cast_file` does.
        GateError: They differ by more than `tolerance`. Its `report` holds the evidence.
    """
    options = Options.parse(Use.DIFF, flags)
    reading_a = read_options(replace(options, source_format=options.from_a, key=options.key_a))
    reading_b = read_options(replace(options, source_format=options.from_b, key=options.key_b))
    gated = options.tolerance is not None
    with (
        open_source(a, reading_a, side_files=gated) as first,
        open_source(b, reading_b, side_files=gated) as second,
    ):
        report = _compare(first, second, options)
        if options.tolerance is not None:
            report.enforce(options.tolerance)
    return report


def _compare(a: Model, b: Model, options: Options) -> DiffReport:
    read_matching_trees(a, b)
    match_runtime_names(a, b)
    shifts = shifts_between(read_records(a.shards), read_records(b.shards))
    left, right = name_sides(a, b, shifts)
    tensors = [_describe(n, left[n].tensor, right[n].tensor) for n in left if n in right]
    pairs = {t.name: (left[t.name], right[t.name]) for t in tensors if not t.mismatch}
    differences = measure_differences(pairs, options)
    for tensor in tensors:
        tensor.difference = differences.get(tensor.name, tensor.difference)
    warnings = [f"{model.label}: {text}" for model in (a, b) for text in model.warnings]
    unread = {item.name: item for item in a.unread + b.unread}
    on_both_sides = {item.name for item in a.unread} & {item.name for item in b.unread}
    return DiffReport(
        a.label,
        b.label,
        tensors,
        only_in_a=[name for name in left if name not in right and name not in unread],
        only_in_b=[name for name in right if name not in left and name not in unread],
        half_read=[name for name in unread if (name in left) != (name in right)],
        warnings=warnings + idle_drops([a, b]),
        unread=list(unread.values()),
        uncompared=[unread[n] for n in unread if n in on_both_sides and not _is_same_file(a, b, n)],
        dropped=list(dict.fromkeys(a.dropped + b.dropped)),
        index_faults=b.index_faults,
        rescaled=sum(name in left and name in right for name in shifts),
    )


def _describe(name: str, a: Tensor, b: Tensor) -> TensorDiff:
    is_float = bool(a.dtype.format or b.dtype.format) or "complex" in a.dtype.name
    shapes, formats = (a.shape, b.shape), (a.type_name, b.type_name)
    return TensorDiff(name, shapes, formats, is_float, find_mismatch(a, b), scaled=bool(b.parts))


def _is_same_file(a: Model, b: Model, name: str) -> bool:
    if not (a.folder and b.folder):
        return False
    ours, theirs = a.folder.root / name, b.folder.root / name
    return ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)
