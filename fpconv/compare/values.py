"""Reading pairs of tensors side by side, and measuring how their values differ."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from fpconv.compare.pairing import Located
from fpconv.compare.report import Difference
from fpconv.containers.base import Checkpoint, DType, Tensor
from fpconv.core.formats import FLOAT64
from fpconv.core.stats import Norm
from fpconv.kernels.conversion import Conversion, Words, carrier_of
from fpconv.kernels.formulas import as_float
from fpconv.kernels.kernel import CHUNK, Kernel
from fpconv.kernels.numpy_convert import norm_of, widen_words
from fpconv.kernels.threads import map_on_threads, scratch
from fpconv.options import Options
from fpconv.stream.runner import Tally

_SPAN = 16 * CHUNK  # one thread's share of a tensor at a time


def find_mismatch(a: Tensor, b: Tensor) -> str | None:
    """Say why the values of two tensors cannot be compared, if they cannot."""
    if a.shape != b.shape:
        return f"shape {list(a.shape)} became {list(b.shape)}"
    if a.layout != b.layout:
        return f"{a.layout} became {b.layout}"
    if a.layout in ("quantised", "nested"):
        return f"{a.layout} tensors cannot be compared"
    places = zip(a.positions, b.positions, strict=False)
    if a.count != b.count or not all(np.array_equal(x.read_all(), y.read_all()) for x, y in places):
        return "their sparse indices differ"
    if a.dtype != b.dtype and not (_is_numeric(a.dtype) and _is_numeric(b.dtype)):
        return f"{a.dtype.name} became {b.dtype.name}"
    return None


def measure_differences(
    pairs: Mapping[str, tuple[Located, Located]], options: Options
) -> dict[str, Difference]:
    """Read each pair once, on threads, with one file of each side open at a time."""
    sizes: Counter[Conversion | None] = Counter()
    spans_by_files: dict[tuple[Checkpoint, Checkpoint], list[tuple[str, int]]] = defaultdict(list)
    for name, (a, b) in pairs.items():
        sizes[_rounding(a.tensor, b.tensor)] += a.tensor.count
        spans_by_files[a.shard, b.shard] += [(name, at) for at in range(0, a.tensor.count, _SPAN)]
    kernels = {how: Kernel(how, options.backend, size) for how, size in sizes.items() if how}
    total = sum(a.tensor.dtype.size_of(a.tensor.count) for a, _ in pairs.values())
    tally = Tally(options.progress, total)

    def compare_span(span: tuple[str, int]) -> Difference:
        name, first = span
        (a, _), (b, _) = pairs[name]
        stop, how = min(first + _SPAN, a.count), _rounding(a, b)
        chunks = [
            _compare_chunk(a, b, kernels[how] if how else None, at, min(CHUNK, stop - at))
            for at in range(first, stop, CHUNK)
        ]
        tally(a.dtype.size_of(stop - first))
        return Difference.total(chunks)

    parts = defaultdict(list)
    for (ours, theirs), spans in spans_by_files.items():
        threads = 1 if ours.in_order or theirs.in_order else options.threads
        with ours.reading(), theirs.reading():
            results = map_on_threads(compare_span, spans, threads)
        for (name, _), result in zip(spans, results, strict=True):
            parts[name].append(result)
    return {name: Difference.total(parts[name]) for name in pairs}


def _rounding(a: Tensor, b: Tensor) -> Conversion | None:
    source, target = a.dtype.format, b.dtype.format
    return Conversion(source, target, target) if source and target and target.has_zero else None


def _is_numeric(dtype: DType) -> bool:
    return dtype.format is not None or (dtype.numpy is None and dtype.name in np.sctypeDict)


def _compare_chunk(
    a: Tensor, b: Tensor, rounder: Kernel | None, start: int, size: int
) -> Difference:
    """Compare one chunk. `rounder` converts from A's format to B's, if both have one."""
    left, right = _read(a, "left", start, size), _read(b, "right", start, size)
    if not _is_numeric(a.dtype):
        different = int(np.count_nonzero(left != right))
        return Difference(size, different, incomparable=different, is_rounding=not different)
    if rounder is None:
        result = _measure(_numbers(left, a.dtype), _numbers(right, b.dtype))
        if a.dtype == b.dtype and not a.dtype.format:  # float64 cannot tell large integers apart
            hidden = int(np.count_nonzero(left != right)) - result.different
            result.different += max(hidden, 0)
            result.incomparable += max(hidden, 0)
        result.is_rounding = not result.different
        return result

    rounded = scratch("rounded", rounder.out_type, size)
    cost = rounder.convert(left, rounded)
    same_bits = np.array_equal(rounded, right)
    if same_bits and not (cost.overflow or cost.nan or cost.inf):
        return Difference(
            size, cost.inexact, value_norm=cost.value_norm, error_norm=cost.error_norm
        )
    theirs = _numbers(right, b.dtype)
    result = _measure(_numbers(left, a.dtype), theirs)
    result.is_rounding = np.array_equal(_numbers(rounded, b.dtype), theirs, equal_nan=True)
    return result


def _read(tensor: Tensor, side: str, start: int, size: int) -> Words:
    """Read into this side's own buffer, as both sides' readers may share theirs."""
    buffer = scratch(side, tensor.dtype.word, size)
    if (words := tensor.read(start, buffer)) is not buffer:
        buffer[:] = words
    return buffer


def _numbers(words: Words, dtype: DType) -> Words:
    fmt = dtype.format
    values: Words = (
        as_float(widen_words(words, fmt, carrier_of(fmt))) if fmt else words.view(dtype.name)
    )
    with np.errstate(invalid="ignore"):
        return values.astype(np.result_type(values, np.float64))


def _measure(a: Words, b: Words) -> Difference:
    result = Difference(a.size)
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        odd_a, odd_b = a[~finite], b[~finite]
        changed = (odd_a != odd_b) & ~(np.isnan(odd_a) & np.isnan(odd_b))
        result.incomparable = int(np.count_nonzero(changed))
        result.new_nan = int(np.count_nonzero(changed & np.isnan(odd_b)))
        result.new_inf = int(np.count_nonzero(changed & np.isinf(odd_b)))
        a, b = a[finite], b[finite]
    with np.errstate(over="ignore"):
        error = np.abs(b - a).clip(max=FLOAT64.max)
    result.different = result.incomparable + int(np.count_nonzero(error))
    result.value_norm, result.error_norm = _norm(np.abs(a)), _norm(error)
    return result


def _norm(magnitudes: Words) -> Norm:
    return norm_of(magnitudes, float(magnitudes.max(initial=0)))
