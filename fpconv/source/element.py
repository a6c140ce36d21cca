"""Reading single elements of the tensors in a file, for `fpconv inspect`."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from fpconv.containers.base import ReadOptions, Tensor
from fpconv.core.errors import InputError, UsageError, did_you_mean, shell_words, some_of
from fpconv.core.formats import FLOAT64, Format
from fpconv.scalar.inspection import Inspection, inspect_bits
from fpconv.source.source import open_source

_ELEMENT = re.compile(r"(?P<name>.*)\[(?P<index>[^\[\]]*)\]", re.DOTALL)
_INTEGER = re.compile(r"\s*-?[0-9]{1,20}\s*")


def read_elements(given: str, wanted: Sequence[str], raw_format: Format | None) -> list[Inspection]:
    """Read each `name[3, 7]`. The name may be left out where there is one tensor."""
    options = ReadOptions(raw_format, flat=False)  # as `stats` names them
    with open_source(given, options) as model, ExitStack() as stack:
        for shard in model.shards:
            stack.callback(shard.release)
        tensors = {tensor.name: tensor for tensor in model.tensors}
        return [_read(model.label, *_find(model.label, tensors, text)) for text in wanted]


def _find(label: str, tensors: dict[str, Tensor], text: str) -> tuple[Tensor, list[str]]:
    written = None if text in tensors else _ELEMENT.fullmatch(text)
    name, index = written.groups() if written else (text, "")
    if not name and len(tensors) == 1:
        (name,) = tensors
    if name not in tensors:
        cause = (
            f"it has no tensor {name!r}{did_you_mean(name, tensors)}" if name else "name a tensor"
        )
        raise UsageError(f"{label}: {cause}; it holds {some_of(tensors) or 'none'}")
    return tensors[name], index.split(",") if index.strip() else []


def _read(label: str, tensor: Tensor, typed: list[str]) -> Inspection:
    fmt = FLOAT64 if tensor.parts else tensor.dtype.format
    if not fmt:
        raise InputError(
            f"{label}: {tensor.name} holds {tensor.type_name}, which is not a float format; "
            "name a tensor of floats"
        )
    # A sparse tensor's values are counted as they are stored, as `stats` counts them.
    shape = tensor.shape if tensor.layout == "dense" else (tensor.count,)
    index = _index(label, tensor, shape, typed)
    start = int(np.ravel_multi_index(index, shape)) if shape else 0
    bits = int(tensor.read(start, np.empty(1, tensor.dtype.word))[0])
    found = inspect_bits(f"{tensor.name}{index or ''}", bits, fmt)
    if tensor.parts:
        return replace(found, reading=f"a {tensor.type_name} value times its scale")
    return found if tensor.layout == "dense" else replace(found, reading="among the stored values")


def _index(label: str, tensor: Tensor, shape: tuple[int, ...], typed: list[str]) -> list[int]:
    if not tensor.count:
        raise InputError(f"{label}: {tensor.name} is empty; name a tensor that has values")
    if not typed and tensor.count == 1:
        return [0] * len(shape)
    if len(typed) == len(shape) and all(map(_INTEGER.fullmatch, typed)):
        pairs = list(zip(map(int, typed), shape, strict=True))
        if all(-size <= place < size for place, size in pairs):
            return [place % size for place, size in pairs]
    last = f"{tensor.name}{[size - 1 for size in shape]}"
    raise UsageError(
        f"{label}: {tensor.name} has the shape {list(shape)}; give an index within it for each "
        f"axis, as in {shell_words(last)}"
    )
