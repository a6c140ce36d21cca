"""Pairing the tensors of two sources by name, and reading the pairs side by side."""

import filecmp
import re
from collections import Counter, defaultdict
from itertools import groupby

import numpy as np

from fpconv.compare.report import Difference, DiffReport, TensorDiff
from fpconv.compare.values import compare_chunk, is_numeric
from fpconv.containers.base import Checkpoint, Tensor
from fpconv.containers.registry import CONTAINERS
from fpconv.core.gates import Unread
from fpconv.kernels.conversion import Conversion
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.threads import map_on_threads
from fpconv.options import Progress
from fpconv.shifts.checkpoints import between, recorded
from fpconv.shifts.tensors import shifted_all
from fpconv.source.labels import idle_drops
from fpconv.source.model import Model
from fpconv.source.reading import TREES, read_weights
from fpconv.stream.runner import Tally

_SPAN = 16 * CHUNK
# In a name such as ema.pt/w, all that --container changes.
_CONTAINER = re.compile(r"\bpytorch_(?=model\.[^/]*/)|\.(safetensors|bin|pth?|ckpt|npz)(?=[^/]*/)")

Held = tuple[Tensor, Checkpoint]


def compare(
    a: Model, b: Model, backend: str, threads: int | None, progress: Progress | None
) -> DiffReport:
    _read_whole_trees(a, b)
    shifts = between(recorded(a.shards), recorded(b.shards))
    left = {
        tensor.name: (tensor, shard)
        for shard in a.shards
        for tensor in shifted_all(shard.tensors, shifts)
        if not tensor.marker
    }
    right = {t.name: (t, shard) for shard in b.shards for t in shard.tensors if not t.marker}
    right = _renamed(right, left, a.shards + b.shards)
    _add_tied_names(left, right)
    _add_tied_names(right, left)
    tensors = {name: _paired(left[name][0], right[name][0]) for name in left if name in right}
    pairs = {name: (left[name], right[name]) for name in tensors if not tensors[name].mismatch}
    for name, difference in _differences(pairs, backend, threads, progress).items():
        tensors[name].difference = difference
    for name, tensor in tensors.items():
        tensor.name = name
    warnings = [f"{model.label}: {text}" for model in (a, b) for text in model.warnings]
    only_a, only_b = [n for n in left if n not in right], [n for n in right if n not in left]
    report = DiffReport(a.label, b.label, list(tensors.values()), only_a, only_b, warnings)
    report.warnings += idle_drops([a, b])
    report.index_faults = b.index_faults
    report.rescaled = sum(name in tensors for name in shifts)
    report.dropped = list(dict.fromkeys(a.dropped + b.dropped))
    report.unread = list({item.name: item for item in a.unread + b.unread}.values())
    on_both_sides = {item.name for item in a.unread} & {item.name for item in b.unread}
    report.uncompared = [
        item
        for item in report.unread
        if item.name in on_both_sides and not _is_same_file(a, b, item)
    ]
    return report


def _read_whole_trees(a: Model, b: Model) -> None:
    """PyTorch files of one structure are compared whole. Otherwise, their weights are."""
    trees = [[shard for shard in m.shards if shard.container in TREES] for m in (a, b)]
    beside = [{item.name for shard in shards for item in shard.unread} for shards in trees]
    lone = all(m.shards[0].path == m.path for m in (a, b))
    if all(trees) and (lone or beside[0] & beside[1]):
        for flat in (False, True):
            read_weights(a, flat=flat)
            read_weights(b, flat=flat)
            if {tensor.name for tensor in a.tensors} & {tensor.name for tensor in b.tensors}:
                return


def _renamed(
    right: dict[str, Held], left: dict[str, Held], shards: list[Checkpoint]
) -> dict[str, Held]:
    """Under A's names, where the two sides spell them differently but clearly hold the same."""
    if left.keys() & right.keys():
        unpaired = {_CONTAINER.sub("", name): name for name in left if name not in right}
        return {
            name if name in left else unpaired.pop(_CONTAINER.sub("", name), name): held
            for name, held in right.items()
        }
    if len(left) == len(right) == 1 and any(map(_is_nameless, shards)):
        return dict(zip(left, right.values(), strict=True))
    # A file's tensors lack the subfolder that they have in their folder.
    names = {tensor.local_name: name for name, (tensor, _) in left.items()}
    renamed = {names.get(held[0].local_name, name): held for name, held in right.items()}
    return renamed if (len(names), len(renamed)) == (len(left), len(right)) else right


def _is_nameless(shard: Checkpoint) -> bool:
    container = CONTAINERS.get(shard.container)
    by_stem = [tensor.name for tensor in shard.tensors] == [shard.path.stem]
    return by_stem or bool(container and container.one_array)


def _add_tied_names(side: dict[str, Held], other: dict[str, Held]) -> None:
    """A tensor that the other side has under two names may be written here under one."""
    for name, (tensor, _) in other.items():
        if name not in side and tensor.tied_to and tensor.tied_to.name in side:
            side[name] = side[tensor.tied_to.name]


def _is_same_file(a: Model, b: Model, item: Unread) -> bool:
    paths = [model.folder.root / item.name for model in (a, b) if model.folder]
    return (
        len(paths) == 2
        and all(p.is_file() for p in paths)
        and filecmp.cmp(paths[0], paths[1], shallow=False)
    )


def _paired(a: Tensor, b: Tensor) -> TensorDiff:
    is_float = bool(a.dtype.format or b.dtype.format) or "complex" in a.dtype.name
    return TensorDiff(
        a.name,
        (a.shape, b.shape),
        (a.type_name, b.type_name),
        is_float,
        _mismatch(a, b),
        bool(b.parts),
    )


def _mismatch(a: Tensor, b: Tensor) -> str | None:
    if a.shape != b.shape:
        return f"shape {list(a.shape)} became {list(b.shape)}"
    if a.layout != b.layout:
        return f"{a.layout} became {b.layout}"
    if a.layout in ("quantised", "nested"):
        return f"{a.layout} tensors cannot be compared"
    same_places = map(
        np.array_equal, map(Tensor.read_all, a.positions), map(Tensor.read_all, b.positions)
    )
    if a.count != b.count or not all(same_places):
        return "their sparse indices differ"
    if a.dtype != b.dtype and not (is_numeric(a.dtype) and is_numeric(b.dtype)):
        return f"{a.dtype.name} became {b.dtype.name}"
    return None


def _rounding(a: Tensor, b: Tensor) -> Conversion | None:
    source, target = a.dtype.format, b.dtype.format
    return Conversion(source, target, target) if source and target and target.has_zero else None


def _differences(
    pairs: dict[str, tuple[Held, Held]],
    backend: str,
    threads: int | None,
    progress: Progress | None,
) -> dict[str, Difference]:
    sizes: Counter[Conversion | None] = Counter()
    for (tensor, _), (other, _) in pairs.values():
        sizes[_rounding(tensor, other)] += tensor.count
    kernels = {
        conversion: Kernel(conversion, backend, size) if conversion else None
        for conversion, size in sizes.items()
    }
    tally = Tally(progress, sum(t.dtype.size_of(t.count) for (t, _), _ in pairs.values()))

    def compare_span(task: tuple[str, int]) -> Difference:
        name, first = task
        (tensor, _), (other, _) = pairs[name]
        stop, rounder = min(first + _SPAN, tensor.count), kernels[_rounding(tensor, other)]
        chunks = [
            compare_chunk(tensor, other, rounder, at, min(CHUNK, stop - at))
            for at in range(first, stop, CHUNK)
        ]
        tally(tensor.dtype.size_of(stop - first))
        return Difference.total(chunks)

    by_shards = defaultdict(list)
    for name, ((_, shard), (_, theirs)) in pairs.items():
        by_shards[shard, theirs].append(name)
    differences = {}
    for (shard, theirs), names in by_shards.items():
        tasks = [(name, at) for name in names for at in range(0, pairs[name][0][0].count, _SPAN)]
        with shard.reading(), theirs.reading():
            results = map_on_threads(
                compare_span, tasks, 1 if shard.in_order or theirs.in_order else threads
            )
        for name, spans in groupby(zip(tasks, results, strict=True), lambda done: done[0][0]):
            differences[name] = Difference.total(result for _, result in spans)
    return differences
