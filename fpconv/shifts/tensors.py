"""Shifting stored tensors as they are read, and the record of that in a file's metadata.

The record lists each tensor's shifts since the original, oldest first, under the name that the
tensor has in that file:

    {"version": 1, "shifts": {"wo.weight": [{"exponents": [-5]}]}}
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from fpconv.containers.base import Checkpoint, DType, Tensor
from fpconv.core.errors import InputError
from fpconv.core.formats import BFLOAT16
from fpconv.kernels.conversion import Words, carrier_of
from fpconv.kernels.numpy_convert import widen_words
from fpconv.kernels.threads import scratch

KEY = "fpconv.shifts"
VERSION = 1

History = dict[str, list["Shift"]]  # by `Tensor.name`


class Shift(NamedTuple):
    """A power of two for a tensor: `offset + w` is multiplied by it. A (1 + w) norm has offset 1.

    A fused weight, such as a gate and an up projection in one, has an exponent for each band. The
    bands meet at `edges` along `axis`.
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
        """Drop the edges between equal exponents."""
        kept = [i for i in range(len(self.edges)) if self.exponents[i] != self.exponents[i + 1]]
        exponents = (self.exponents[0], *(self.exponents[i + 1] for i in kept))
        edges = tuple(self.edges[i] for i in kept)
        return Shift(exponents, edges, self.axis if edges else 0, self.offset)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return not self.edges or (self.axis < len(shape) and self.edges[-1] < shape[self.axis])

    def along_axis(self, shape: tuple[int, ...]) -> Words:
        """Lay the exponents out so that they broadcast to `shape`."""
        if not self.edges:
            return np.array(self.exponents[0])
        widths = np.diff([0, *self.edges, shape[self.axis]])
        return np.repeat(self.exponents, widths).reshape(-1, *[1] * (len(shape) - self.axis - 1))

    def to_dict(self) -> dict[str, Any]:
        bands = {"edges": list(self.edges), "axis": self.axis} if self.edges else {}
        offset = {"offset": self.offset} if self.offset else {}
        return {"exponents": list(self.exponents), **bands, **offset}


def shift_tensor(tensor: Tensor, *shifts: Shift) -> Tensor:
    """Wrap a tensor so that each shift is applied as it is read.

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


def shift_tensors(tensors: list[Tensor], shifts: Mapping[str, Sequence[Shift]]) -> list[Tensor]:
    """Wrap each tensor with the shifts under its name. Ties hold where both sides shift alike."""
    result = {id(tensor): shift_tensor(tensor, *shifts.get(tensor.name, ())) for tensor in tensors}
    for tensor in tensors:
        if (first := tensor.tied_to) and (first.name in shifts or tensor.name in shifts):
            alike = shifts.get(first.name) == shifts.get(tensor.name)
            tied_to = result.get(id(first)) if alike else None
            result[id(tensor)] = replace(result[id(tensor)], tied_to=tied_to)
    return list(result.values())


def apply_shifts(checkpoint: Checkpoint, shifts: Mapping[str, Shift]) -> Checkpoint:
    """Shift a file's tensors, and add these shifts to its record."""
    own = {t.name: [shifts[t.name]] for t in checkpoint.tensors if t.name in shifts}
    if not own:
        return checkpoint
    history = read_records([checkpoint])
    for name, added in own.items():
        history[name] = history.get(name, []) + added
    result = replace(checkpoint, tensors=shift_tensors(checkpoint.tensors, own))
    return _write_record(result, history)


def merge_records(merged: Checkpoint, shards: Iterable[Checkpoint]) -> Checkpoint:
    """Give a file that holds tensors of these shards the record of just those tensors."""
    metadata = {key: value for key, value in merged.metadata.items() if key != KEY}
    return _write_record(replace(merged, metadata=metadata), read_records(shards))


def _write_record(checkpoint: Checkpoint, history: History) -> Checkpoint:
    """Give a file this record in place of its own."""
    listed = {
        tensor.local_name: [shift.to_dict() for shift in history[tensor.name]]
        for tensor in checkpoint.tensors
        if tensor.name in history
    }
    if not listed:
        return checkpoint
    text = json.dumps({"version": VERSION, "shifts": listed}, separators=(",", ":"))
    return replace(checkpoint, metadata={**checkpoint.metadata, KEY: text})


def read_records(checkpoints: Iterable[Checkpoint]) -> History:
    """Read the shifts that these files' tensors have had."""
    history = {}
    for checkpoint in checkpoints:
        if KEY in checkpoint.metadata:
            listed = _parse_record(checkpoint)
            for tensor in checkpoint.tensors:
                if tensor.local_name in listed:
                    history[tensor.name] = listed[tensor.local_name]
    return history


def shifts_between(start: History, end: History) -> History:
    """Find the shifts that take tensors from one scale to the other."""
    steps = {}
    for name in start.keys() | end.keys():
        undo, redo = start.get(name, []), end.get(name, [])
        while undo and redo and undo[0] == redo[0]:
            undo, redo = undo[1:], redo[1:]
        if undo or redo:
            steps[name] = [shift.inverse() for shift in reversed(undo)] + redo
    return steps


def _parse_record(checkpoint: Checkpoint) -> dict[str, list[Shift]]:
    try:
        record = json.loads(checkpoint.metadata[KEY])
        if record["version"] > VERSION:
            raise InputError(
                f"{checkpoint.path}: a newer fpconv rescaled it; run pip install --upgrade fpconv"
            )
        return {name: list(map(_parse_shift, shifts)) for name, shifts in record["shifts"].items()}
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{checkpoint.path}: its {KEY} metadata is damaged; rescale the original again"
        ) from error


def _parse_shift(fields: dict[str, Any]) -> Shift:
    exponents, edges = tuple(fields["exponents"]), tuple(fields.get("edges", ()))
    shift = Shift(exponents, edges, fields.get("axis", 0), float(fields.get("offset", 0)))
    if not (
        all(type(number) is int for number in (*exponents, *edges, shift.axis))
        and len(exponents) == len(edges) + 1
        and max(map(abs, exponents)) < 127
        and all(left < right for left, right in zip((0, *edges), edges, strict=False))
        and shift.axis >= 0
        and isfinite(shift.offset)
    ):
        raise ValueError(fields)
    return shift
