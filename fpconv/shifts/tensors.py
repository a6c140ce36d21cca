"""A shift, and a stored tensor as it reads once shifted."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fpconv.containers.base import DType, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import BFLOAT16
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.numpy_convert import widen_words
from fpconv.kernels.threads import scratch


class Shift(NamedTuple):
    """`offset + w` is multiplied by a power of two. The offset is 1 in a (1 + w) norm.

    A fused weight, such as a gate and an up projection in one, has an exponent for each band.
    The bands meet at `edges` along `axis`.
    """

    exponents: tuple[int, ...]
    edges: tuple[int, ...] = ()
    axis: int = 0
    offset: float = 0.0

    def __str__(self) -> str:
        return " | ".join(f"2^{exponent}" for exponent in self.exponents)

    def inverse(self) -> "Shift":
        return self._replace(exponents=tuple(-exponent for exponent in self.exponents))

    def simplified(self) -> "Shift":
        """With no edge between equal exponents."""
        kept = [i for i in range(len(self.edges)) if self.exponents[i] != self.exponents[i + 1]]
        exponents = (self.exponents[0], *(self.exponents[i + 1] for i in kept))
        edges = tuple(self.edges[i] for i in kept)
        return Shift(exponents, edges, self.axis if edges else 0, self.offset)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return not self.edges or (self.axis < len(shape) and self.edges[-1] < shape[self.axis])

    def along_axis(self, shape: tuple[int, ...]) -> Words:
        """The exponents, to be broadcast to `shape`."""
        if not self.edges:
            return np.array(self.exponents[0])
        widths = np.diff([0, *self.edges, shape[self.axis]])
        return np.repeat(self.exponents, widths).reshape(-1, *[1] * (len(shape) - self.axis - 1))

    def to_dict(self) -> dict[str, Any]:
        bands = {"edges": list(self.edges), "axis": self.axis} if self.edges else {}
        offset = {"offset": self.offset} if self.offset else {}
        return {"exponents": list(self.exponents), **bands, **offset}


def shifted(tensor: Tensor, *shifts: Shift) -> Tensor:
    """The tensor with each shift applied as it is read.

    Its type widens where the shifted values would not fit it: float16 becomes float32.
    """
    if not shifts:
        return tensor
    fmt = tensor.dtype.format
    if fmt is None or tensor.layout != "dense" or not all(s.fits(tensor.shape) for s in shifts):
        raise InputError(f"{tensor.name}: its shift was made for a tensor of another type or shape")
    carrier = carrier_of(fmt)
    stays_bfloat16 = fmt == BFLOAT16 and not any(shift.offset for shift in shifts)
    wide = DType.of(carrier).word
    steps = [(np.exp2(shift.along_axis(tensor.shape)).ravel(), shift) for shift in shifts]

    def read(start: int, out: Words) -> Words:
        words = tensor.read(start, scratch("unshifted", tensor.dtype.word, out.size))
        values = widen_words(words, fmt, carrier).view(f"f{wide.itemsize}")
        bits = scratch("shifted", wide, out.size) if stays_bfloat16 else out
        result = bits.view(values.dtype)
        for factors, shift in steps:
            if shift.edges:
                rows = np.arange(start, start + out.size) // prod(tensor.shape[shift.axis + 1 :])
                factors = factors[rows % factors.size]
            with np.errstate(all="ignore"):
                if shift.offset:  # in float64, so that it is rounded once
                    result[:] = values * factors + shift.offset * (factors - 1)
                else:
                    np.multiply(values, factors.astype(values.dtype), out=result)
            values = result
        if stays_bfloat16:
            np.right_shift(bits, 16, out=out, casting="unsafe")
        return out

    dtype = tensor.dtype if stays_bfloat16 else DType.of(carrier)
    element = tensor.element if dtype == tensor.dtype else tensor.type_name
    return replace(tensor, read=read, dtype=dtype, element=element)


def shifted_all(tensors: list[Tensor], shifts: Mapping[str, Sequence[Shift]]) -> list[Tensor]:
    """Each tensor with the shifts under its name. Tied tensors stay tied if they shift alike."""
    result = {id(tensor): shifted(tensor, *shifts.get(tensor.name, ())) for tensor in tensors}
    for tensor in tensors:
        if (first := tensor.tied_to) and (first.name in shifts or tensor.name in shifts):
            alike = shifts.get(first.name) == shifts.get(tensor.name)
            tied_to = result.get(id(first)) if alike else None
            result[id(tensor)] = replace(result[id(tensor)], tied_to=tied_to)
    return list(result.values())
