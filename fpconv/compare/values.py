"""Comparing one chunk of two tensors."""

import numpy as np

from fpconv.compare.report import Difference
from fpconv.containers.base import DType, Tensor
from fpconv.core.formats import FLOAT64
from fpconv.core.stats import Norm
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.formulas import as_float
from fpconv.kernels.kernel import Kernel
from fpconv.kernels.numpy_convert import norm_of, widen_words
from fpconv.kernels.threads import scratch


def is_numeric(dtype: DType) -> bool:
    return dtype.format is not None or (dtype.numpy is None and dtype.name in np.sctypeDict)


def compare_chunk(
    a: Tensor, b: Tensor, rounder: Kernel | None, start: int, size: int
) -> Difference:
    """`rounder` converts from A's format to B's, if both have one."""
    left, right = _read(a, "left", start, size), _read(b, "right", start, size)
    if not is_numeric(a.dtype):
        different = int(np.count_nonzero(left != right))
        return Difference(size, different, incomparable=different, is_rounding=not different)
    if rounder is None:
        result = _measured(_numbers(left, a.dtype), _numbers(right, b.dtype))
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
    result = _measured(_numbers(left, a.dtype), theirs)
    result.is_rounding = np.array_equal(_numbers(rounded, b.dtype), theirs, equal_nan=True)
    return result


def _read(tensor: Tensor, side: str, start: int, size: int) -> Words:
    """Into this side's own buffer, as both sides' readers may share theirs."""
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


def _measured(a: Words, b: Words) -> Difference:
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
