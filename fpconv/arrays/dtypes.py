"""Formats as NumPy dtypes. ml_dtypes is slow to import, so only what needs it does."""

from typing import Any

import numpy as np

from fpconv.formats import BY_NAME, Format
from fpconv.kernels.conversion import carrier_of

_WITHOUT_DTYPE = ("tfloat32", "float16_arm")


def has_dtype(fmt: Format) -> bool:
    return fmt.name in BY_NAME and fmt.name not in _WITHOUT_DTYPE


def stored_as(fmt: Format) -> Format:
    """The format that an array of these values has."""
    return fmt if has_dtype(fmt) else carrier_of(fmt)


def numpy_dtype(fmt: Format) -> np.dtype[Any]:
    name = stored_as(fmt).name
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def format_of(dtype: np.dtype[Any]) -> Format | None:
    """None for integers and whatever else is not a format of ours."""
    return BY_NAME.get(dtype.name)


def is_other_float(type_name: str) -> bool:
    """A float type, such as float128, that we can only pass along."""
    return "float" in type_name and type_name not in BY_NAME
