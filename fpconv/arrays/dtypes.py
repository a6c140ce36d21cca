"""Formats as NumPy dtypes. ml_dtypes is slow to import, so only what needs it does."""

from functools import lru_cache
from typing import Any

import numpy as np

from fpconv.core.formats import BY_NAME, CATALOGUE, Format
from fpconv.kernels.conversion import carrier_of

_WITHOUT_DTYPE = ("tfloat32", "float16_arm")


def has_dtype(fmt: Format) -> bool:
    return fmt in CATALOGUE and fmt.name not in _WITHOUT_DTYPE


def stored_as(fmt: Format) -> Format:
    """Return the format in which NumPy stores these values: their own, or a carrier."""
    return fmt if has_dtype(fmt) else carrier_of(fmt)


def numpy_dtype(fmt: Format) -> np.dtype[Any]:
    name = stored_as(fmt).name
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@lru_cache  # NumPy works out a dtype's name in Python, anew each time
def format_of(dtype: np.dtype[Any]) -> Format | None:
    """Return a dtype's format, or None for integers and whatever else is no format of ours."""
    return BY_NAME.get(dtype.name)


@lru_cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name
