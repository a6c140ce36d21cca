"""The interface for running a model, and how far two runs' outputs lie apart, in any runtime."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from fpconv.core.stats import Norm

Inputs = TypeVar("Inputs", contravariant=True)  # the arguments of one forward pass
Outputs = dict[str, Any]  # by name: arrays, or lists and maps of them

_BLOCK = 1 << 18  # values compared at once


class RunError(Exception):
    """A model raised, or its runtime refused it. The message is the cause, in one line."""


class Evaluator(Protocol[Inputs]):
    """A model that is ready to run: its code, its weights, and the format that it computes in.

    Whatever watches the run is given when the evaluator is made, as runtimes show different things.
    """

    def run(self, samples: Sequence[Inputs]) -> list[Outputs]:
        """Make one forward pass for each sample. Raise RunError if one fails."""


def worst_errors(expected: Sequence[Outputs], found: Sequence[Outputs]) -> dict[str, float | None]:
    """Give each output's largest `output_error` over the samples of two runs."""
    errors: dict[str, float | None] = {}
    for name in expected[0]:
        each = (output_error(a[name], b.get(name)) for a, b in zip(expected, found, strict=True))
        errors[name] = max((error for error in each if error is not None), default=None)
    return errors


def output_error(expected: Any, found: Any) -> float | None:
    """Measure the relative L2 error of floats, or the share of other values that differ.

    It is infinite if a shape differs, or if a number became NaN or infinite or the reverse.
    NaNs in `expected` are passed over. It is None if that leaves no value, or only floats that
    any format holds (zeros and infinities), as agreeing on those shows nothing.
    """
    wanted, got = list(arrays_in(expected)), list(arrays_in(found))
    if [array.shape for array in wanted] != [array.shape for array in got]:
        return inf
    errors, values, differing, count = [], [], 0, 0
    for want_array, got_array in zip(wanted, got, strict=True):
        if want_array.dtype.kind != "f":
            differing += int(np.count_nonzero(got_array != want_array))
            count += want_array.size
            continue
        flat = want_array.ravel(), got_array.ravel()
        for start in range(0, want_array.size, _BLOCK):
            want, have = (array[start : start + _BLOCK].astype(np.float64) for array in flat)
            if not (finite := np.isfinite(want)).all():
                if (have != want)[np.isinf(want)].any():
                    return inf
                want, have = want[finite], have[finite]
            if not np.isfinite(have).all():
                return inf
            errors.append(norm_of(have - want))
            values.append(norm_of(want))
    error, value = Norm.joined(errors), Norm.joined(values)
    if error.peak and not value.peak:
        return inf
    return max(error.over(value), differing / (count or 1)) if count or value.peak else None


def norm_of(values: NDArray[np.float64]) -> Norm:
    peak = float(np.abs(values).max(initial=0))
    return Norm(peak, float(np.square(values / peak).sum())) if peak else Norm()


def arrays_in(output: Any) -> Iterator[NDArray[Any]]:
    """List the arrays of an output, which may be a sequence, a map or an empty optional."""
    if isinstance(output, Mapping):
        yield np.array(list(output.values()))
    elif isinstance(output, list):
        for item in output:
            yield from arrays_in(item)
    elif output is not None:
        yield np.asarray(output)
