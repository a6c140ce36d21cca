"""Pairing the tensors of two sources by name, and reading the pairs side by side."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from fpconv.containers.base import ReadOptions, Tensor
from fpconv.containers.detect import detect
from fpconv.jobs.diff.report import Difference, DiffReport, TensorDiff
from fpconv.jobs.diff.values import compare_chunk, is_numeric
from fpconv.kernels.conversion import Conversion
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.threads import map_on_threads
from fpconv.models.model import Model, is_folder, open_model
from fpconv.models.source import Source, StrPath, located
from fpconv.pipeline.options import Progress
from fpconv.pipeline.run import Tally

_SPAN = 16 * CHUNK
_NAMELESS = ("npy", "raw")


def compare(
    given: tuple[StrPath, StrPath],
    reading: tuple[ReadOptions, ReadOptions],
    backend: str,
    threads: int | None,
    progress: Progress | None,
) -> DiffReport:
    with located(given[0], reading[0]) as first, located(given[1], reading[1]) as second:
        a, b = _opened(first, second)
        left, right = ({t.name: t for t in model.tensors if not t.marker} for model in (a, b))
        if len(left) == len(right) == 1 and any(
            s.container in _NAMELESS for s in a.shards + b.shards
        ):
            right = dict(zip(left, right.values(), strict=True))
        pairs = {left[name]: right[name] for name in left if name in right}
        tensors = {tensor: _paired(tensor, other) for tensor, other in pairs.items()}
        comparable = {
            tensor: other for tensor, other in pairs.items() if not tensors[tensor].mismatch
        }
        for tensor, difference in _differences(
            a, b, comparable, backend, threads, progress
        ).items():
            tensors[tensor].difference = difference
    warnings = [
        f"{side.label}: {text}"
        for side, model in ((first, a), (second, b))
        for text in model.warnings
    ]
    only_a, only_b = [n for n in left if n not in right], [n for n in right if n not in left]
    return DiffReport(first.label, second.label, list(tensors.values()), only_a, only_b, warnings)


def _opened(*sides: Source) -> tuple[Model, Model]:
    """Two PyTorch files of one structure are compared whole. Otherwise, their weights are."""

    def both(flat: bool) -> tuple[Model, Model]:
        a, b = (open_model(s.path, replace(s.options, flat=flat), with_onnx=True) for s in sides)
        return a, b

    if all(
        s.path.is_file() and not is_folder(s.path) and detect(s.path, raw_allowed=True) == "torch"
        for s in sides
    ):
        a, b = both(flat=False)
        if {tensor.name for tensor in a.tensors} & {tensor.name for tensor in b.tensors}:
            return a, b
    return both(flat=True)


def _paired(a: Tensor, b: Tensor) -> TensorDiff:
    is_float = bool(a.dtype.format or b.dtype.format) or "complex" in a.dtype.name
    return TensorDiff(
        a.name, (a.shape, b.shape), (a.type_name, b.type_name), is_float, _mismatch(a, b)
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
    a: Model,
    b: Model,
    pairs: dict[Tensor, Tensor],
    backend: str,
    threads: int | None,
    progress: Progress | None,
) -> dict[Tensor, Difference]:
    sizes: Counter[Conversion | None] = Counter()
    for tensor, other in pairs.items():
        sizes[_rounding(tensor, other)] += tensor.count
    kernels = {
        conversion: Kernel(conversion, backend, size) if conversion else None
        for conversion, size in sizes.items()
    }
    tally = Tally(progress, sum(tensor.dtype.size_of(tensor.count) for tensor in pairs))

    def compare_span(task: tuple[Tensor, int]) -> Difference:
        tensor, first = task
        other, stop = pairs[tensor], min(first + _SPAN, tensor.count)
        rounder = kernels[_rounding(tensor, other)]
        chunks = [
            compare_chunk(tensor, other, rounder, at, min(CHUNK, stop - at))
            for at in range(first, stop, CHUNK)
        ]
        tally(tensor.dtype.size_of(stop - first))
        return Difference.total(chunks)

    in_order = any(shard.in_order for shard in a.shards + b.shards)
    parts = defaultdict(list)
    for shard in a.shards:
        tasks = [
            (t, start) for t in shard.tensors if t in pairs for start in range(0, t.count, _SPAN)
        ]
        try:
            results = map_on_threads(compare_span, tasks, 1 if in_order else threads)
        finally:
            a.release()
            b.release()
        for (tensor, _), result in zip(tasks, results, strict=True):
            parts[tensor].append(result)
    return {tensor: Difference.total(spans) for tensor, spans in parts.items()}
