"""How far one output is from another."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpconv.core.stats import Norm

_BLOCK = 1 << 20


def output_error(got: Any, want: Any) -> float | None:
    """The relative L2 error of floats, or the share of other values that differ.

    It is infinite if a shape differs, or if a number became NaN or infinite or the reverse.
    The source's NaNs are passed over. It is None if that leaves no value, or only floats that
    any format holds (zeros and infinities), as agreeing on those shows nothing.
    """
    gots, wants = list(_arrays(got)), list(_arrays(want))
    if [array.shape for array in gots] != [array.shape for array in wants]:
        return inf
    errors, values, differing, count = [], [], 0, 0
    for got_array, want_array in zip(gots, wants, strict=True):
        if want_array.dtype.kind != "f":
            differing += int(np.count_nonzero(got_array != want_array))
            count += want_array.size
            continue
        for start in range(0, want_array.size, _BLOCK):
            a = got_array.ravel()[start : start + _BLOCK].astype(np.float64)
            b = want_array.ravel()[start : start + _BLOCK].astype(np.float64)
            if not (finite := np.isfinite(b)).all():
                if (a != b)[np.isinf(b)].any():
                    return inf
                a, b = a[finite], b[finite]
            if not np.isfinite(a).all():
                return inf
            errors.append(norm_of(a - b))
            values.append(norm_of(b))
    error, value = Norm.joined(errors), Norm.joined(values)
    if error.peak and not value.peak:
        return inf
    return max(error.over(value), differing / (count or 1)) if count or value.peak else None


def is_all_nan(output: Any) -> bool:
    arrays = [array for array in _arrays(output) if array.size]
    return bool(arrays) and all(a.dtype.kind == "f" and np.isnan(a).all() for a in arrays)


def norm_of(values: NDArray[np.float64]) -> Norm:
    peak = float(np.abs(values).max(initial=0))
    return Norm(peak, float(np.square(values / peak).sum())) if peak else Norm()


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, Mapping):
        yield np.array(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)
    elif value is not None:
        yield np.asarray(value)
